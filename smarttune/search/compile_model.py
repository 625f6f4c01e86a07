"""Predicting compile time: the prior, corrected by a regressor for this kernel and this host."""

import functools
import json
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from smarttune.search.features import TILE_FEATURES, Encoder, Features, Floats
from smarttune.search.libraries import has_regressor
from smarttune.search.space import Point

# With fewer observations, only the prior's level is corrected.
LEAST_TO_FIT = 6
# A compilation that was killed would have taken longer: about this much, in logarithms.
BEYOND_THE_KILL = 0.4
# How much an earlier search's observation counts. The host may have been busier then.
EARLIER_WEIGHT = 0.5
RIDGE = 1.0


@dataclass(frozen=True)
class Prior:
    """The logarithm of the seconds is `level` plus a sum of ramps: `weight * max(feature - knot, 0)`."""

    level: float
    ramps: tuple[tuple[str, float, float], ...]

    def log_seconds(self, tiles: Floats) -> Floats:
        total = np.full(len(tiles), self.level)
        for feature, knot, weight in self.ramps:
            total += weight * ramp(tiles, feature, knot)
        return total


def ramp(tiles: Floats, feature: str, knot: float) -> Floats:
    return np.maximum(tiles[:, TILE_FEATURES.index(feature)] - knot, 0.0)


@functools.cache
def load_prior(*, for_replay: bool = False) -> Prior:
    """Replay has a prior of its own, trained on no kernel that a recorded landscape has."""
    data = json.loads(resources.files("smarttune.search").joinpath("prior.json").read_text())
    chosen = data["replay" if for_replay else "tuning"]
    return Prior(chosen["level"], tuple((feature, knot, weight) for feature, knot, weight in chosen["ramps"]))


@dataclass(frozen=True)
class Observation:
    point: Point
    seconds: float
    # The compilation was killed after `seconds`.
    lower_bound: bool = False
    earlier: bool = False


class CompileModel:
    def __init__(self, encode: Encoder, prior: Prior) -> None:
        self._encode, self.prior = encode, prior
        self._observations: dict[Point, Observation] = {}
        self._news = 0
        self._had_regressor = False
        self._level = 0.0
        self._weights: Floats | None = None
        self._centre = 0.0
        self.version = 0

    def observe(self, observation: Observation) -> None:
        known = self._observations.get(observation.point)
        if known is None or not observation.lower_bound or observation.seconds > known.seconds:
            self._observations[observation.point] = observation
            self._news += 1

    def refit(self) -> None:
        """Does nothing until the observations have grown by a tenth."""
        arrived = has_regressor() != self._had_regressor and bool(self._observations)
        if self._news <= len(self._observations) // 10 and not arrived:
            return
        self._news, self._had_regressor = 0, has_regressor()
        self.version += 1
        seen = list(self._observations.values())
        features = self._encode([each.point for each in seen])
        prior = self.prior.log_seconds(features.tiles)
        errors = np.log([max(each.seconds, 1e-3) for each in seen]) - prior
        bound = np.array([each.lower_bound for each in seen])
        self._level = float(np.median(errors[~bound])) if not bound.all() else max(float(errors.max()), 0.0)
        self._centre, self._weights = float(prior.mean()), None
        if len(seen) >= LEAST_TO_FIT and has_regressor():
            trust = np.array([EARLIER_WEIGHT if each.earlier else 1.0 for each in seen])
            self._fit(self._basis(features, prior), errors, bound, trust)

    def predict(self, features: Features) -> Floats:
        prior = self.prior.log_seconds(features.tiles)
        correction = 0.0 if self._weights is None else self._basis(features, prior) @ self._weights
        return np.exp(np.clip(prior + self._level + correction, -7.0, 12.0))

    def _fit(self, basis: Floats, errors: Floats, bound: Any, trust: Floats) -> None:
        from sklearn import config_context
        from sklearn.linear_model import Ridge

        fitted, weights = np.full(len(errors), self._level), trust
        with config_context(assume_finite=True, skip_parameter_validation=True):
            for _ in range(2):
                targets = np.where(bound, np.maximum(errors + BEYOND_THE_KILL, fitted), errors)
                regressor = Ridge(alpha=RIDGE, solver="cholesky").fit(basis, targets, sample_weight=weights)
                fitted = basis @ regressor.coef_ + regressor.intercept_
                # One compilation that met a busy host should not bend the fit.
                weights = trust / np.where(bound, 1.0, np.maximum(np.abs(targets - fitted) / 0.25, 1.0))
        self._level, self._weights = float(regressor.intercept_), regressor.coef_

    def _basis(self, features: Features, prior: Floats) -> Floats:
        """Each parameter may shift the prior, bend it, and steepen it."""
        ranks, steep = features.ranks - 0.5, np.clip(prior - self._centre, -1.0, 2.0)[:, None]
        return np.hstack([steep, 2 * ranks, 2 * ranks**2, ranks * steep])
