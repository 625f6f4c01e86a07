"""One model of a kernel's run time, over its configs and its shapes.

It is a Gaussian process that is solved for one shape s at a time, from the timings that say most about that shape:

    slowness(c, a) = f(c) + g_a(c) + noise

Here f is the slowness at s, and g_a is how shape a differs from s. Both are smooth in the config c, plus a part that
belongs to that config alone. The size of g_a is the dissimilarity of the two shapes. It is first guessed from their
sizes, and then measured on the configs that both have timed, so that shapes which behave alike pool their timings.
"""

import bisect
import functools
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smarttune.search.constants import SearchConstants
from smarttune.search.features import Features, Floats, Rows
from smarttune.search.gaussian_process import GaussianProcess, student_improvement

# Slowness is log(1 + log(time / best) / KNEE), which plays down the gaps among slow configs.
KNEE = 0.35
# A prediction reads so many of the most similar shapes, and one timing each of at most so many configs.
MAX_SHAPES = 12
MAX_CONFIGS = 100
# When those are picked, shapes that are less dissimilar than about this count as equally near.
NEAR = 0.02
# A shape's spread is the logarithm of the ratio of its tenth best time to its best, up to this limit.
SPREAD_AMONG = 10
MAX_SPREAD = 0.3
# The guess at the variance of g: this much for any other shape, and so much more for each doubling of a size.
LEAST_DISSIMILARITY = 0.003
DISSIMILARITY_PER_DOUBLING = 0.02
# Another specialisation counts as so many doublings.
OTHER_SPECIALISATION = 0.5
# The guess weighs as much as so many configs that both shapes have timed.
GUESS_WEIGHT = 6.0
# A config's weight in that measurement falls by a factor of e for each such step in its slowness.
SLOW = 1.0
# This share of g's variance is each config's own, as when its last wave is nearly empty.
OWN_SHARE = 0.5
# The standard deviation of the noise, and what it grows by with the slowness.
NOISE = 0.015
NOISE_PER_SLOWNESS = 0.05


class _Place(NamedTuple):
    """Where a shape lies among the others."""

    kind: str
    log_sizes: tuple[float, ...]

    def distance(self, other: "_Place") -> float:
        """The doublings between them. A size that several tensors have counts once."""
        if len(self.log_sizes) != len(other.log_sizes):
            return 10.0
        steps = {abs(ours - theirs) for ours, theirs in zip(self.log_sizes, other.log_sizes, strict=True)}
        return math.hypot(*steps) + OTHER_SPECIALISATION * (self.kind != other.kind)


@functools.lru_cache(maxsize=256)
def _distances(places: tuple[_Place, ...]) -> Floats:
    return np.array([[first.distance(second) for second in places] for first in places])


class Estimate(NamedTuple):
    """The posterior of each config's slowness at one shape, where 0 is the best time so far, or the best predicted."""

    mean: Floats
    std: Floats
    spread: float


def expected_gain(estimate: Estimate, chance: Floats, steps: Floats, fruitless: int) -> Floats:
    """The share of a shape's best time that each config is expected to save.

    `chance` is that of a config's success, and `steps` its distance from the best. The shape has had `fruitless`
    results since its last progress. The expected improvement alone promises seven times too much, mostly for configs
    that look slow and at shapes whose fastest configs tie. The correction is rounded from Poisson regressions on the
    true gains in replayed sweeps.
    """
    improvement = KNEE * student_improvement(estimate.mean, estimate.std, 0.0)
    correction = np.exp(-2.5 * np.maximum(estimate.mean, 0.0)) * chance**1.5
    return np.asarray(10 * improvement * correction * np.sqrt((estimate.spread + 0.005) / (steps * (1 + fruitless))))


class JointModel:
    """The timings of one kernel, as a matrix with a row for each shape and a column for each config."""

    def __init__(self, configs: Features, constants: SearchConstants) -> None:
        self._inputs = configs.inputs
        self._process = GaussianProcess(configs.inputs.shape[1], constants, configs.groups)
        self._shapes: list[_Place] = []
        self._log_ms: list[dict[int, float]] = []
        # By config: its correlation with all configs.
        self._correlations: dict[int, NDArray[np.float32]] = {}
        self._timed: set[int] = set()
        self._timed_at_fit = 0
        self._timed_shapes: set[int] = set()
        # By shape: the nearest of those, each after its distance.
        self._nearest: list[list[tuple[float, int]]] = []

    def add_configs(self, inputs: Floats) -> None:
        self._inputs = np.vstack([self._inputs, inputs])
        self._correlations = {}

    def add_shape(self, specialisation: str, sizes: Sequence[float]) -> int:
        """Gives the shape's number."""
        shape = len(self._shapes)
        kinds = [1 if size == 1 else 16 * (size % 16 == 0) for size in sizes]
        place = _Place(f"{specialisation} {kinds}", tuple(math.log2(max(abs(size), 1)) for size in sizes))
        self._shapes.append(place)
        self._log_ms.append({})
        others = ((place.distance(self._shapes[other]), other) for other in self._timed_shapes)
        self._nearest.append(heapq.nsmallest(MAX_SHAPES, others))
        return shape

    def observe(self, shape: int, config: int, ms: float | None) -> None:
        """With None, a time is taken back, as after the config's output was rejected."""
        if ms is None:
            self._log_ms[shape].pop(config, None)
            return
        self._log_ms[shape][config] = math.log(max(ms, 1e-9))
        self._timed.add(config)
        if shape not in self._timed_shapes:
            self._timed_shapes.add(shape)
            for other, nearest in enumerate(self._nearest):
                if other != shape:
                    bisect.insort(nearest, (self._shapes[shape].distance(self._shapes[other]), shape))
                    del nearest[MAX_SHAPES:]

    def fastest(self, shape: int) -> int | None:
        times = self._log_ms[shape]
        return min(times, key=times.__getitem__, default=None)

    def neighbours(self, shape: int) -> list[int]:
        """The nearest other shapes that have timings, the nearest first."""
        return [other for _, other in self._nearest[shape] if self._log_ms[other]]

    def correlation(self, config: int) -> Floats:
        return np.asarray(
            self._correlations[config] if config in self._correlations else self._correlations_of([config])[0]
        )

    def predict(self, shape: int, wanted: Rows) -> Estimate | None:
        """The posterior of the `wanted` configs. It is None until a few have been timed."""
        shapes = [shape, *self.neighbours(shape)]
        configs = np.array(sorted({config for each in shapes for config in self._log_ms[each]}), dtype=np.intp)
        if len(configs) < 3:
            return None
        slowness = self._slowness(shapes, configs)
        differences = self._differences(shapes, slowness)
        # Each config is known by its timing at the most similar shape that has one.
        dissimilarity = differences.diagonal()
        nearest = np.where(np.isnan(slowness), np.inf, dissimilarity[:, None]).argmin(axis=0)
        known = slowness[nearest, np.arange(len(configs))]
        ranked = np.argsort((dissimilarity[nearest] + NEAR) * (0.5 + known), kind="stable")
        kept = ranked[:MAX_CONFIGS]
        places = nearest[kept]
        mean, variance = self._posterior(configs[kept], known[kept], differences[np.ix_(places, places)], wanted)
        # The timing of a config that was left out corrects only that config's estimate.
        _, at, among = np.intersect1d(wanted, configs[ranked[MAX_CONFIGS:]], assume_unique=True, return_indices=True)
        left_out = ranked[MAX_CONFIGS:][among]
        weight = variance[at] / (variance[at] + 2 * dissimilarity[nearest[left_out]] + NOISE**2)
        mean[at] += weight * (known[left_out] - mean[at])
        variance[at] *= 1 - weight
        if not self._log_ms[shape]:
            mean -= mean.min(initial=np.inf)
        return Estimate(mean, np.sqrt(variance + 1e-9), self._spread(shape))

    def _posterior(self, timed: Rows, targets: Floats, differences: Floats, wanted: Rows) -> tuple[Floats, Floats]:
        """The mean and the variance of f. `differences` is the covariance of the g of the timings' shapes."""
        self._refit(timed, targets)
        signal, rough = self._process.variances(targets)
        across = self._correlations_of(timed.tolist())
        smooth = across[:, timed].astype(float)
        of_g = (1 - OWN_SHARE) * smooth / max(1 - float(smooth.mean()), 0.2) + OWN_SHARE * np.eye(len(timed)) + 1.0
        noise = rough + NOISE**2 + (NOISE_PER_SLOWNESS * targets) ** 2 + 1e-4 * signal
        l_inverse = np.linalg.inv(np.linalg.cholesky(signal * smooth + differences * of_g + np.diag(noise)))
        across = np.float32(signal) * across[:, wanted] + np.float32(rough) * (timed[:, None] == wanted)
        v = l_inverse.astype(np.float32) @ across
        level = float(targets.mean())
        mean = level + (l_inverse @ (targets - level)).astype(np.float32) @ v
        return mean.astype(float), np.maximum(signal + rough - np.einsum("ij,ij->j", v, v), NOISE**2).astype(float)

    def _spread(self, shape: int) -> float:
        fastest = sorted(self._log_ms[shape].values())[:SPREAD_AMONG]
        return min(fastest[-1] - fastest[0], MAX_SPREAD) if len(fastest) == SPREAD_AMONG else MAX_SPREAD

    def _correlations_of(self, configs: list[int]) -> NDArray[np.float32]:
        if new := list(set(configs) - self._correlations.keys()):
            self._correlations.update(zip(new, self._process.correlation(self._inputs[new], self._inputs), strict=True))
        return np.array([self._correlations[config] for config in configs])

    def _slowness(self, shapes: list[int], configs: Rows) -> Floats:
        """NaN where a config has not been timed."""
        log_ms = np.full((len(shapes), len(configs)), np.nan)
        for place, shape in enumerate(shapes):
            if times := self._log_ms[shape]:
                log_ms[place, np.searchsorted(configs, list(times))] = list(times.values())
                log_ms[place] -= min(times.values())
        return np.asarray(np.log1p(log_ms / KNEE))

    def _differences(self, shapes: list[int], slowness: Floats) -> Floats:
        """The covariance of the g of each pair of shapes. The first shape is the one that they differ from."""
        weights = np.nan_to_num(np.exp(-slowness / (2 * SLOW)))
        values = np.nan_to_num(slowness)
        # Over the configs that both have timed: the sum of the weights, and of the differences and their squares.
        total = weights @ weights.T
        sums = (weights * values) @ weights.T
        squares = (weights * values**2) @ weights.T
        squares = squares + squares.T - 2 * (weights * values) @ (weights * values).T
        squares -= (sums - sums.T) ** 2 / (total + 1)
        distances = _distances(tuple(self._shapes[each] for each in shapes))
        guess = LEAST_DISSIMILARITY + DISSIMILARITY_PER_DOUBLING * distances
        variogram = (squares + GUESS_WEIGHT * guess) / (total + GUESS_WEIGHT)
        np.fill_diagonal(variogram, 0.0)
        covariance = (variogram[0, :, None] + variogram[0] - variogram) / 2
        # Pairs were measured on different configs, so the matrix may lack the form of a covariance.
        eigenvalues, vectors = np.linalg.eigh(covariance)
        return np.asarray((vectors * np.maximum(eigenvalues, 0.0)) @ vectors.T)

    def _refit(self, configs: Rows, targets: Floats) -> None:
        if len(self._timed) >= 1.25 * self._timed_at_fit + 4:
            self._timed_at_fit = len(self._timed)
            self._process.fit(self._inputs[configs], targets)
            self._correlations = {}
