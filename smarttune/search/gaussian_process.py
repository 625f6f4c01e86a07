"""A small Gaussian process, and the limit that keeps its BLAS from competing with the compile workers.

Optuna's takes 100 ms a proposal and imports torch, and scikit-learn's fits take as long. A proposal here has a few ms.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from smarttune.core.threads import fork_safe_lock
from smarttune.search.constants import SearchConstants
from smarttune.search.features import Floats, Rows

_lock = fork_safe_lock()
# Each running search has a function here that undoes its limit. The first one restores the caller's own.
_restorers: list[Callable[[], None]] = []
# Tables over the standard normal distribution, because numpy has no error function.
_Z = np.linspace(-8.0, 8.0, 801)
_CDF = np.array([0.5 * math.erfc(-z / math.sqrt(2)) for z in _Z])
_IMPROVEMENT = _Z * _CDF + np.exp(-(_Z**2) / 2) / math.sqrt(2 * math.pi)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Meanwhile, BLAS has one thread."""
    with _lock:
        _restorers.append(find_blas().limit(limits=1, user_api="blas").restore_original_limits)
    try:
        yield
    finally:
        with _lock:
            _restorers.pop()()


@functools.cache
def find_blas() -> ThreadpoolController:
    """Looking for BLAS while another thread loads a library can deadlock, so it is done once, before ours start."""
    return ThreadpoolController()


def normal_cdf(z: Floats) -> Floats:
    return np.asarray(np.interp(z, _Z, _CDF))


def expected_improvement(mean: Floats, std: Floats, best: float) -> Floats:
    """E[max(best - f, 0)] for a normally distributed f."""
    z = (best - mean) / std
    return np.asarray(std * np.where(z > _Z[-1], z, np.interp(z, _Z, _IMPROVEMENT, left=0.0)))


@dataclass(frozen=True)
class Posterior:
    """The posterior of f at each row of a table X*, in the units of the targets. See `GaussianProcess` for notation."""

    mean: Floats
    variance: Floats
    noise: float
    signal: float
    scaled: Floats  # X* / l
    v: Floats  # L⁻¹ k(X, X*), so that the posterior covariance is k(X*, X*) - vᵀv.

    def variance_after(self, rows: Rows, pending: list[int]) -> Floats:
        """The variance of the rows once the pending rows have been observed, which does not depend on the outcome."""
        if not pending:
            return self.variance[rows]
        both = np.concatenate([pending, rows])
        covariance = self.signal * _matern(_distances(self.scaled[pending], self.scaled[both]))
        covariance -= self.v[:, pending].T @ self.v[:, both]
        among = covariance[:, : len(pending)]
        across = covariance[:, len(pending) :]
        solved = np.linalg.solve(among + (self.noise + 1e-4 * self.signal) * np.eye(len(pending)), across)
        return np.asarray(np.maximum(self.variance[rows] - (across * solved).sum(axis=0), 1e-12))


class GaussianProcess:
    """Gaussian process regression with a Matérn 3/2 kernel and a length scale for each input (ARD).

    The targets at the inputs X are y = f(X) + e, where the noise e has the variance `noise`, and f has the covariance
    k(x, x') = signal * (1 + r) * exp(-r), with r = √3 * |(x - x') / l| for the length scales l. K is k(X, X) plus the
    noise, and L its Cholesky factor. The hyperparameters are the logarithms of l, `signal` and `noise`, in that order.
    """

    def __init__(self, dimensions: int, constants: SearchConstants) -> None:
        self._constants = constants
        medians = [constants.length_scale_median] * dimensions + [constants.signal_median, constants.noise_median]
        sigmas = [constants.length_scale_sigma] * dimensions + [constants.signal_sigma, constants.noise_sigma]
        self._prior_mean = np.log(medians)
        self._prior_std = np.array(sigmas)
        self.hyperparameters = self._prior_mean.copy()

    def fit(self, inputs: Floats, targets: Floats, steps: int) -> None:
        """Move the hyperparameters towards their MAP estimate by Rprop, which follows only the gradient's sign."""
        constants = self._constants
        theta = self.hyperparameters
        y = (targets - targets.mean()) / self._std(targets)
        step = np.full(len(theta), constants.first_step)
        previous = np.zeros(len(theta))
        for _ in range(steps):
            signal, noise = np.exp(theta[-2:])
            scaled = inputs * np.exp(-theta[:-2])
            r = _distances(scaled, scaled)
            kernel = signal * _matern(r)
            inverse = np.linalg.inv(kernel + (noise + 1e-6) * np.eye(len(y)))
            alpha = inverse @ y
            # The gradient of the log marginal likelihood by K, and from it by each hyperparameter.
            by_k = 0.5 * (np.outer(alpha, alpha) - inverse)
            by_pair = by_k * (3 * signal * np.exp(-r))
            by_length = 2 * (by_pair.sum(axis=1) @ scaled**2 - (scaled * (by_pair @ scaled)).sum(axis=0))
            gradient = np.append(by_length, [(by_k * kernel).sum(), noise * np.trace(by_k)])
            direction = np.sign(gradient - (theta - self._prior_mean) / self._prior_std**2)
            step *= np.where(direction * previous < 0, constants.step_shrink, constants.step_growth)
            theta = np.clip(theta + step * direction, *constants.log_hyperparameter_range)
            previous = direction
        self.hyperparameters = theta

    def posterior(self, inputs: Floats, targets: Floats, table: Floats) -> Posterior:
        level = targets.mean()
        signal, noise = np.exp(self.hyperparameters[-2:]) * self._std(targets) ** 2
        scale = np.exp(-self.hyperparameters[:-2])
        known = inputs * scale
        wanted = table * scale
        kernel = signal * _matern(_distances(known, known)) + (noise + 1e-5 * signal) * np.eye(len(targets))
        l_inverse = np.linalg.inv(np.linalg.cholesky(kernel))
        # Single precision halves the time of the one large product.
        across = _matern(_distances(known.astype(np.float32), wanted.astype(np.float32)))
        v = (signal * l_inverse).astype(np.float32) @ across
        mean = level + (l_inverse @ (targets - level)).astype(np.float32) @ v
        variance = np.maximum(signal - np.einsum("ij,ij->j", v, v), 1e-5 * signal)
        return Posterior(mean.astype(float), variance.astype(float), float(noise), float(signal), wanted, v)

    def correlation(self, inputs: Floats, table: Floats) -> Floats:
        """k(X, X*) / signal, with no length scale above its prior's median.

        An input that hardly affects the run time gets a long scale, yet it may decide whether a config fails.
        """
        scale = np.exp(-np.minimum(self.hyperparameters, self._prior_mean)[:-2])
        return _matern(_distances((inputs * scale).astype(np.float32), (table * scale).astype(np.float32)))

    def _std(self, targets: Floats) -> float:
        return max(float(targets.std()), self._constants.min_target_std)


def _distances(first: NDArray[np.floating], second: NDArray[np.floating]) -> Floats:
    """r for each pair of rows, which have been divided by the length scales already."""
    squares = first @ (-6 * second.T)
    squares += 3 * (first**2).sum(axis=1)[:, None]
    squares += 3 * (second**2).sum(axis=1)
    return np.asarray(np.sqrt(np.maximum(squares, 0, out=squares), out=squares))


def _matern(r: Floats) -> Floats:
    return (1 + r) * np.exp(-r)
