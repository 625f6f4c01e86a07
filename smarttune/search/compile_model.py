"""Predicting compile time: the prior, corrected by a regressor for this kernel and this host."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smarttune.search.features import TILE_FEATURES, Encoder, Features, Floats
from smarttune.search.space import Point

# With fewer observations, only the prior's level is corrected.
MIN_COMPILATIONS = 6
# The model is fitted again once more than one observation in so many is new.
REFIT_DIVISOR = 10
# About how much longer a compilation that was killed would have taken, in the natural logarithm of seconds.
BEYOND_THE_KILL = 0.4
# The weight of an earlier search's observation, when the host may have been busier.
EARLIER_WEIGHT = 0.5
# The regression's L2 penalty, and the scale of the parameters' own terms, which weakens that penalty on them.
RIDGE = 1.0
PARAMETER_SCALE = 2.0
# Larger residuals lose weight in each round of reweighting, so that one moment of a busy host cannot bend a fit.
HUBER_THRESHOLD = 0.25
HUBER_ROUNDS = 2


class Ramp(NamedTuple):
    """The hinge function `weight * max(feature - knot, 0)` of one of the `TILE_FEATURES`."""

    feature: str
    knot: float
    weight: float = 1.0

    def __call__(self, tiles: Floats) -> Floats:
        return self.weight * np.maximum(tiles[:, TILE_FEATURES.index(self.feature)] - self.knot, 0.0)


@dataclass(frozen=True)
class Prior:
    """A pretrained model of compile time, in which the logarithm of the seconds is `level` plus the ramps."""

    level: float
    ramps: tuple[Ramp, ...]

    def log_seconds(self, tiles: Floats) -> Floats:
        total = np.full(len(tiles), self.level)
        for ramp in self.ramps:
            total += ramp(tiles)
        return total


def read_priors() -> dict[str, Any]:
    """All that `models/train.py` has fitted."""
    return dict(json.loads(resources.files("smarttune.search").joinpath("prior.json").read_text()))


@functools.cache
def load_prior(*, for_replay: bool = False) -> Prior:
    """Replay has a prior of its own, trained on no kernel that a recorded landscape has."""
    chosen = read_priors()["replay" if for_replay else "tuning"]
    return Prior(chosen["level"], tuple(Ramp(*ramp) for ramp in chosen["ramps"]))


@dataclass(frozen=True)
class Observation:
    """How long a config took to compile."""

    point: Point
    seconds: float
    lower_bound: bool = False  # The compilation was killed after `seconds`.
    earlier: bool = False  # An earlier search measured it.


class Correction(NamedTuple):
    """What is added to the prior's log seconds: a level, and a weight for each term of the regression, if any."""

    level: float = 0.0
    # The prior's mean, around which the terms are taken.
    centre: float = 0.0
    weights: Floats | None = None


@dataclass(frozen=True)
class Regression:
    """A robust ridge regression of the prior's errors, with kills as censored data. It is plain data, for a worker."""

    basis: Floats
    errors: Floats
    is_lower_bound: NDArray[np.bool_]
    trust: Floats
    start: Correction

    def solve(self) -> Correction:
        from sklearn import config_context
        from sklearn.linear_model import ridge_regression

        bound = self.is_lower_bound
        fitted = np.full(len(self.errors), self.start.level)
        weights = self.trust
        with config_context(assume_finite=True, skip_parameter_validation=True):
            for _ in range(HUBER_ROUNDS):
                targets = np.where(bound, np.maximum(self.errors + BEYOND_THE_KILL, fitted), self.errors)
                # The `Ridge` class gives the same, and spends 2 ms on checking its input.
                centre = np.average(self.basis, axis=0, weights=weights)
                level = np.average(targets, weights=weights)
                root = np.sqrt(weights)
                inputs = (self.basis - centre) * root[:, None]
                slopes = ridge_regression(inputs, (targets - level) * root, RIDGE, check_input=False)
                fitted = (self.basis - centre) @ slopes + level
                outlier = np.maximum(np.abs(targets - fitted) / HUBER_THRESHOLD, 1.0)
                weights = self.trust / np.where(bound, 1.0, outlier)
        return Correction(float(level - centre @ slopes), self.start.centre, slopes)


# Solves a regression, now or later, and hands the result to the function.
Fitter = Callable[[Regression, Callable[[Correction], None]], None]


def fit_here(regression: Regression, on_fit: Callable[[Correction], None]) -> None:
    on_fit(regression.solve())


class CompileModel:
    """Predicts compile time as the prior plus a correction. Until there is a fit, only the level is corrected."""

    def __init__(
        self,
        encode: Encoder,
        prior: Prior,
        fitter: Fitter | None = fit_here,
        from_source: Mapping[Point, float] | None = None,
    ) -> None:
        """`from_source` has every point's seconds as predicted from the kernel's source. They replace the prior's."""
        self.encode = encode
        self._prior = prior
        self._from_source = from_source
        # It grows whenever the predictions change.
        self.version = 0
        self._fitter = fitter
        self._observations: dict[Point, Observation] = {}
        self._new_observations = 0
        self._correction = Correction()

    def observe(self, observation: Observation) -> None:
        known = self._observations.get(observation.point)
        is_better = known is None or not observation.lower_bound or observation.seconds > known.seconds
        if is_better and observation != known:
            self._observations[observation.point] = observation
            self._new_observations += 1

    def refit(self) -> None:
        """Fit the correction again, if enough observations are new."""
        if self._new_observations <= len(self._observations) // REFIT_DIVISOR:
            return
        self._new_observations = 0
        seen = list(self._observations.values())
        features = self.encode([each.point for each in seen])
        prior = self.prior_log_seconds(features)
        errors = np.log([max(each.seconds, 1e-3) for each in seen]) - prior
        bound = np.array([each.lower_bound for each in seen])
        level = float(np.median(errors[~bound])) if not bound.all() else max(float(errors.max()), 0.0)
        start = Correction(level, float(prior.mean()))
        if self._correction.weights is None:
            self._adopt(start)
        if self._fitter is not None and len(seen) >= MIN_COMPILATIONS:
            trust = np.array([EARLIER_WEIGHT if each.earlier else 1.0 for each in seen])
            basis = self._basis(features, prior - start.centre)
            self._fitter(Regression(basis, errors, bound, trust, start), self._adopt)

    def predict(self, features: Features) -> Floats:
        level, centre, weights = self._correction
        prior = self.prior_log_seconds(features)
        terms = 0.0 if weights is None else self._basis(features, prior - centre) @ weights
        return np.exp(np.clip(prior + level + terms, -7.0, 12.0))

    def prior_log_seconds(self, features: Features) -> Floats:
        if self._from_source:
            return np.log([self._from_source[point] for point in features.points])
        return self._prior.log_seconds(features.tiles)

    def _adopt(self, correction: Correction) -> None:
        self._correction = correction
        self.version += 1

    def _basis(self, features: Features, centred_prior: Floats) -> Floats:
        """Terms that change the prior's slope, and give each parameter a linear, a square and an interaction term."""
        ranks = features.ranks - 0.5
        prior_term = centred_prior[:, None]
        return np.hstack([prior_term, PARAMETER_SCALE * ranks, PARAMETER_SCALE * ranks**2, ranks * prior_term])
