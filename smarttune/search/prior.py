"""What a config is likely to cost to compile, before anything is known of its kernel. See `models/README.md`."""

import functools
import json
from dataclasses import dataclass
from importlib import resources

import numpy as np

from smarttune.search.features import TILE_FEATURES, Floats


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
