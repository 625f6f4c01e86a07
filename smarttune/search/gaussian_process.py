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

# The log-normal priors of the hyperparameters, for inputs with a range of about 1 and for standardised targets. A sigma
# is the standard deviation of the logarithm.
LENGTH_SCALE_SIGMA = 0.8
SIGNAL_MEDIAN = 1.5
SIGNAL_SIGMA = 1.0
NOISE_MEDIAN = 0.01
NOISE_SIGMA = 1.2
# A fit never leaves these bounds.
LOG_HYPERPARAMETER_RANGE = (-9.0, 5.0)
# Keeps standardising from magnifying the noise among nearly equal times.
MIN_TARGET_STD = 0.02
# Rprop's steps in the logarithm of a hyperparameter. One shrinks when its gradient changes sign, and else it grows.
FIT_STEPS = 8
FIRST_STEP = 0.2
STEP_SHRINK = 0.5
STEP_GROWTH = 1.2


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


def student_cdf(z: Floats) -> Floats:
    """The distribution function of Student's t with four degrees of freedom."""
    x = z / np.sqrt(4 + z * z)
    return np.asarray(0.5 + x * (3 - x * x) / 4)


def student_improvement(mean: Floats, scale: Floats, best: float) -> Floats:
    """E[max(best - f, 0)] for an f that has Student's t distribution with four degrees of freedom.

    A process's errors on run times have such heavy tails: most configs are close to the prediction, and a few are many
    standard deviations off. Under a normal distribution, a search soon takes every config for hopeless.
    """
    z = np.maximum((best - mean) / scale, -1e3)
    spread = 4 + z * z
    return np.asarray(scale * (z * student_cdf(z) + 4 / (spread * np.sqrt(spread))))


@dataclass(frozen=True)
class Posterior:
    """The posterior of f at each row of a table X*, in the units of the targets. See `GaussianProcess` for notation."""

    mean: Floats
    variance: Floats
    noise: float
    signal: float
    roughness: float  # The mean leave-one-out error of the third of the targets that the others predict to be lowest.
    scaled: NDArray[np.float32]  # X* / l
    v: NDArray[np.float32]  # L⁻¹ k(X, X*) / √signal, so that the posterior covariance is k(X*, X*) - signal * vᵀv.

    def variance_after(self, rows: Rows, pending: list[int]) -> Floats:
        """The variance of the rows once the pending rows have been observed, which does not depend on the outcome."""
        if not pending:
            return self.variance[rows]
        both = np.concatenate([pending, rows])
        prior = _matern(_distances(self.scaled[pending], self.scaled[both]))
        covariance = self.signal * (prior - self.v[:, pending].T @ self.v[:, both]).astype(float)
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

    def __init__(self, dimensions: int, constants: SearchConstants, groups: Rows | None = None) -> None:
        """Inputs with the same number in `groups` share their length scale."""
        self._groups = np.arange(dimensions) if groups is None else groups
        medians = [constants.length_scale_median] * dimensions + [SIGNAL_MEDIAN, NOISE_MEDIAN]
        sigmas = [LENGTH_SCALE_SIGMA] * dimensions + [SIGNAL_SIGMA, NOISE_SIGMA]
        self._prior_mean = np.log(medians)
        self._prior_std = np.array(sigmas)
        self.hyperparameters = self._prior_mean.copy()

    def fit(self, inputs: Floats, targets: Floats, steps: int = FIT_STEPS) -> None:
        """Move the hyperparameters towards their MAP estimate by Rprop, which follows only the gradient's sign."""
        theta = self.hyperparameters
        y = (targets - targets.mean()) / _std(targets)
        step = np.full(len(theta), FIRST_STEP)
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
            by_group = np.bincount(self._groups, by_length)[self._groups]
            gradient = np.append(by_group, [(by_k * kernel).sum(), noise * np.trace(by_k)])
            direction = np.sign(gradient - (theta - self._prior_mean) / self._prior_std**2)
            step *= np.where(direction * previous < 0, STEP_SHRINK, STEP_GROWTH)
            theta = np.clip(theta + step * direction, *LOG_HYPERPARAMETER_RANGE)
            previous = direction
        self.hyperparameters = theta

    def posterior(self, inputs: Floats, targets: Floats, table: Floats) -> Posterior:
        conditioned = Conditioned(self, table)
        conditioned.add(inputs)
        return conditioned.posterior(targets)

    def correlation(self, inputs: Floats, table: Floats) -> Floats:
        """k(X, X*) / signal, in single precision."""
        scale = np.exp(-self.hyperparameters[:-2])
        return _matern(_distances((inputs * scale).astype(np.float32), (table * scale).astype(np.float32)))

    def variances(self, targets: Floats) -> tuple[float, float]:
        """`signal` and `noise` in the units of these targets."""
        signal, noise = np.exp(self.hyperparameters[-2:]) * _std(targets) ** 2
        return float(signal), float(noise)


class Conditioned:
    """A process over a table, given the inputs that have been observed so far. It serves until the next fit.

    One more input adds a row to L⁻¹ and to v, and leaves the others as they are. The targets may all change.
    """

    def __init__(self, process: GaussianProcess, table: Floats) -> None:
        self._process = process
        self._scale = np.exp(-process.hyperparameters[:-2])
        # Everything here is in units in which `signal` is 1.
        self._noise = float(np.exp(process.hyperparameters[-1] - process.hyperparameters[-2])) + 1e-5
        # Single precision halves the time of the large products.
        self._table = (table * self._scale).astype(np.float32)
        self._known = np.empty((0, table.shape[1]))
        self._l_inverse = np.empty((0, 0))
        self._v = np.empty((0, len(table)), dtype=np.float32)
        self._variance = np.ones(len(table))

    def add(self, inputs: Floats) -> None:
        new = inputs * self._scale
        # L grows by the rows [below, corner].
        below = _matern(_distances(new, self._known)) @ self._l_inverse.T
        rest = _matern(_distances(new, new)) + self._noise * np.eye(len(new)) - below @ below.T
        corner_inverse = np.linalg.inv(np.linalg.cholesky(rest))
        across = _matern(_distances(new.astype(np.float32), self._table)) - below.astype(np.float32) @ self._v
        v = corner_inverse.astype(np.float32) @ across
        self._l_inverse = np.block(
            [[self._l_inverse, np.zeros(below.T.shape)], [-corner_inverse @ (below @ self._l_inverse), corner_inverse]]
        )
        self._known = np.vstack([self._known, new])
        self._v = np.vstack([self._v, v])
        self._variance -= np.einsum("ij,ij->j", v, v)

    def posterior(self, targets: Floats) -> Posterior:
        """The targets are in the order in which their inputs were added."""
        # The generalised least squares estimate, in which a cluster of similar configs counts little more than one.
        ones = self._l_inverse.sum(axis=1)
        level = ones @ (self._l_inverse @ targets) / (ones @ ones)
        signal, noise = self._process.variances(targets)
        whitened = self._l_inverse @ (targets - level)
        mean = level + whitened.astype(np.float32) @ self._v
        errors = whitened @ self._l_inverse / np.einsum("ij,ij->j", self._l_inverse, self._l_inverse)
        roughness = float(np.abs(errors[np.argsort(targets - errors)[: len(targets) // 3 + 1]]).mean())
        variance = signal * np.maximum(self._variance, 1e-5)
        return Posterior(mean.astype(float), variance, noise, signal, roughness, self._table, self._v)


def _std(targets: Floats) -> float:
    return max(float(targets.std()), MIN_TARGET_STD)


def _distances(first: NDArray[np.floating], second: NDArray[np.floating]) -> Floats:
    """r for each pair of rows, which have been divided by the length scales already."""
    squares = (-6 * first) @ second.T
    squares += 3 * (first**2).sum(axis=1)[:, None]
    squares += 3 * np.einsum("ij,ij->i", second, second)
    return np.asarray(np.sqrt(np.maximum(squares, 0, out=squares), out=squares))


def _matern(r: Floats) -> Floats:
    return (1 + r) * np.exp(-r)
