"""A small Gaussian process.

Optuna's takes 100 ms a proposal and imports torch; scikit-learn's refits take as long. A proposal here has a few.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from smarttune.search.features import Floats

# Log-normal priors: median and spread of the length scales, the signal's variance and the noise's, in that order.
_LENGTH, _SIGNAL, _NOISE = (0.8, 0.8), (1.5, 1.0), (0.01, 1.2)
_Z = np.linspace(-8.0, 8.0, 801)
_CDF = np.array([0.5 * math.erfc(-z / math.sqrt(2)) for z in _Z])
_IMPROVEMENT = _Z * _CDF + np.exp(-(_Z**2) / 2) / math.sqrt(2 * math.pi)


def normal_cdf(z: Floats) -> Floats:
    return np.asarray(np.interp(z, _Z, _CDF))


def expected_improvement(mean: Floats, deviation: Floats, best: float) -> Floats:
    """The mean of how far a normal value falls below `best`, counting 0 where it does not."""
    z = (best - mean) / deviation
    return np.asarray(deviation * np.where(z > _Z[-1], z, np.interp(z, _Z, _IMPROVEMENT, left=0.0)))


@dataclass(frozen=True)
class Posterior:
    """Beliefs about a table of points, in the units of the targets."""

    mean: Floats
    variance: Floats
    noise: float
    _scaled: Floats
    _explained: Floats
    _signal: float

    def shifted(self, trend: Floats) -> "Posterior":
        return replace(self, mean=self.mean + trend)

    def variance_after(self, rows: "np.typing.NDArray[np.intp]", pending: list[int]) -> Floats:
        """What will be left of the rows' variance once the pending rows have been measured."""
        if not pending:
            return self.variance[rows]
        both = np.concatenate([pending, rows])
        covariance = self._signal * _matern(_distances(self._scaled[pending], self._scaled[both]))
        covariance -= self._explained[:, pending].T @ self._explained[:, both]
        among, across = covariance[:, : len(pending)], covariance[:, len(pending) :]
        solved = np.linalg.solve(among + (self.noise + 1e-4 * self._signal) * np.eye(len(pending)), across)
        return np.asarray(np.maximum(self.variance[rows] - (across * solved).sum(axis=0), 1e-12))


class GaussianProcess:
    """A Matérn 3/2 kernel with a length scale for each input."""

    def __init__(self, dimensions: int) -> None:
        self._centre = np.log([_LENGTH[0]] * dimensions + [_SIGNAL[0], _NOISE[0]])
        self._spread = np.array([_LENGTH[1]] * dimensions + [_SIGNAL[1], _NOISE[1]])
        self.settings = self._centre.copy()

    def learn(self, inputs: Floats, targets: Floats, steps: int) -> None:
        """Climb the marginal likelihood from the present settings, by steps that follow only the gradient's sign."""
        y = (targets - targets.mean()) / _spread_of(targets)
        stride, previous = np.full(len(self.settings), 0.2), np.zeros(len(self.settings))
        for _ in range(steps):
            signal, noise = np.exp(self.settings[-2:])
            scaled = inputs * np.exp(-self.settings[:-2])
            distances = _distances(scaled, scaled)
            kernel = signal * _matern(distances)
            inverse = np.linalg.inv(kernel + (noise + 1e-6) * np.eye(len(y)))
            weights = inverse @ y
            slope = 0.5 * (np.outer(weights, weights) - inverse)
            pull = slope * (3 * signal * np.exp(-distances))
            by_length = 2 * (pull.sum(axis=1) @ scaled**2 - (scaled * (pull @ scaled)).sum(axis=0))
            gradient = np.append(by_length, [(slope * kernel).sum(), noise * np.trace(slope)])
            direction = np.sign(gradient - (self.settings - self._centre) / self._spread**2)
            stride *= np.where(direction * previous < 0, 0.5, 1.2)
            self.settings = np.clip(self.settings + stride * direction, -9.0, 5.0)
            previous = direction

    def posterior(self, inputs: Floats, targets: Floats, table: Floats) -> Posterior:
        level, spread = targets.mean(), _spread_of(targets)
        signal, noise = np.exp(self.settings[-2:]) * spread**2
        scale = np.exp(-self.settings[:-2])
        known, wanted = inputs * scale, table * scale
        kernel = signal * _matern(_distances(known, known)) + (noise + 1e-5 * signal) * np.eye(len(targets))
        whiten = np.linalg.inv(np.linalg.cholesky(kernel))
        # Single precision halves the time of the one large product.
        across = _matern(_distances(known.astype(np.float32), wanted.astype(np.float32)))
        explained = (signal * whiten).astype(np.float32) @ across
        mean = level + (whiten @ (targets - level)).astype(np.float32) @ explained
        variance = np.maximum(signal - np.einsum("ij,ij->j", explained, explained), 1e-5 * signal)
        return Posterior(mean.astype(float), variance.astype(float), float(noise), wanted, explained, float(signal))

    def closeness(self, inputs: Floats, table: Floats) -> Floats:
        """From 1 for equal points towards 0: a row for each input."""
        # An input that hardly moves the time may still decide whether a config fails.
        scale = np.exp(-np.minimum(self.settings, self._centre)[:-2])
        return _matern(_distances((inputs * scale).astype(np.float32), (table * scale).astype(np.float32)))


def _spread_of(targets: Floats) -> float:
    return max(float(targets.std()), 0.02)


def _distances(first: "np.typing.NDArray[np.floating]", second: "np.typing.NDArray[np.floating]") -> Floats:
    """Times the square root of 3, as the kernel takes them."""
    squares = first @ (-6 * second.T)
    squares += 3 * (first**2).sum(axis=1)[:, None]
    squares += 3 * (second**2).sum(axis=1)
    return np.asarray(np.sqrt(np.maximum(squares, 0, out=squares), out=squares))


def _matern(distances: Floats) -> Floats:
    return (1 + distances) * np.exp(-distances)
