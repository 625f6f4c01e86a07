"""Predicting compile time: the prior, corrected by a regressor for this kernel and this host."""

import functools
import json
import math
import statistics
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smarttune.core.backend import IrForecast
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants
from smarttune.search.features import TILE_FEATURES, Encoder, Features, Floats
from smarttune.search.libraries import has_regressor
from smarttune.search.space import Point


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


@functools.cache
def load_prior(*, for_replay: bool = False) -> Prior:
    """Replay has a prior of its own, trained on no kernel that a recorded landscape has."""
    data = json.loads(resources.files("smarttune.search").joinpath("prior.json").read_text())
    chosen = data["replay" if for_replay else "tuning"]
    return Prior(chosen["level"], tuple(Ramp(*ramp) for ramp in chosen["ramps"]))


@dataclass(frozen=True)
class Observation:
    """How long a config took to compile."""

    point: Point
    seconds: float
    lower_bound: bool = False  # The compilation was killed after `seconds`.
    earlier: bool = False  # An earlier search measured it.


class CompileModel:
    """Predicts compile time as the prior plus a robust ridge regression of its errors, with kills as censored data."""

    def __init__(self, encode: Encoder, prior: Prior, constants: SearchConstants = DEFAULT_CONSTANTS) -> None:
        self.encode = encode
        self.prior = prior
        self._constants = constants
        self._observations: dict[Point, Observation] = {}
        self._new_observations = self.version = 0
        self._had_regressor = False
        self._level = self._centre = 0.0
        self._weights: Floats | None = None

    def observe(self, observation: Observation) -> None:
        known = self._observations.get(observation.point)
        if known is None or not observation.lower_bound or observation.seconds > known.seconds:
            self._observations[observation.point] = observation
            self._new_observations += 1

    def refit(self) -> None:
        """Does nothing unless enough observations are new, or scikit-learn has finished loading."""
        constants = self._constants
        can_fit = constants.uses_regressor and has_regressor()
        arrived = can_fit != self._had_regressor and bool(self._observations)
        if self._new_observations <= len(self._observations) // constants.compile_refit_divisor and not arrived:
            return
        self._new_observations = 0
        self._had_regressor = can_fit
        self.version += 1
        seen = list(self._observations.values())
        features = self.encode([each.point for each in seen])
        prior = self.prior.log_seconds(features.tiles)
        errors = np.log([max(each.seconds, 1e-3) for each in seen]) - prior
        bound = np.array([each.lower_bound for each in seen])
        self._level = float(np.median(errors[~bound])) if not bound.all() else max(float(errors.max()), 0.0)
        self._centre = float(prior.mean())
        self._weights = None
        if len(seen) >= constants.min_compilations and can_fit:
            trust = np.array([constants.earlier_weight if each.earlier else 1.0 for each in seen])
            self._fit(self._basis(features, prior), errors, bound, trust)

    def predict(self, features: Features) -> Floats:
        prior = self.prior.log_seconds(features.tiles)
        correction = 0.0 if self._weights is None else self._basis(features, prior) @ self._weights
        return np.exp(np.clip(prior + self._level + correction, -7.0, 12.0))

    def _fit(self, basis: Floats, errors: Floats, bound: NDArray[np.bool_], trust: Floats) -> None:
        from sklearn import config_context
        from sklearn.linear_model import ridge_regression

        constants = self._constants
        fitted = np.full(len(errors), self._level)
        weights = trust
        with config_context(assume_finite=True, skip_parameter_validation=True):
            for _ in range(constants.huber_rounds):
                targets = np.where(bound, np.maximum(errors + constants.beyond_the_kill, fitted), errors)
                # The `Ridge` class gives the same, and spends 2 ms on checking its input.
                centre = np.average(basis, axis=0, weights=weights)
                level = np.average(targets, weights=weights)
                root = np.sqrt(weights)
                inputs = (basis - centre) * root[:, None]
                outputs = (targets - level) * root
                slopes = ridge_regression(inputs, outputs, constants.compile_ridge, check_input=False)
                fitted = (basis - centre) @ slopes + level
                outlier = np.maximum(np.abs(targets - fitted) / constants.huber_threshold, 1.0)
                weights = trust / np.where(bound, 1.0, outlier)
        self._level = float(level - centre @ slopes)
        self._weights = slopes

    def _basis(self, features: Features, prior: Floats) -> Floats:
        """Terms that change the prior's slope, and give each parameter a linear, a square and an interaction term."""
        ranks = features.ranks - 0.5
        scale = self._constants.parameter_scale
        prior_term = (prior - self._centre)[:, None]
        return np.hstack([prior_term, scale * ranks, scale * ranks**2, ranks * prior_term])


class IrPace:
    """Converts between the IR model's seconds and this host's, by how its predictions for this kernel turned out."""

    def __init__(self) -> None:
        self._ratios: list[float] = []

    def observe(self, forecast: IrForecast, seconds: float) -> None:
        self._ratios.append(max(seconds - forecast.seconds_so_far, 1e-3) / forecast.model_seconds)

    def seconds(self, forecast: IrForecast) -> float:
        """The whole compilation's time. At least one must have been observed."""
        return forecast.seconds_so_far + statistics.median(self._ratios) * forecast.model_seconds

    def model_seconds(self, seconds: float) -> float:
        """Infinity until a compilation has been observed."""
        return seconds / statistics.median(self._ratios) if self._ratios else math.inf
