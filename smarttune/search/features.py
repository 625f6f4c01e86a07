"""Configs as numbers for the models. A parameter's name matters only if it is one of Triton's own options."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from smarttune.core.config import CONFIG_OPTIONS
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants
from smarttune.search.space import Axis, Point, Space, is_number

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]

# What the compile-time prior knows of a config, all but the last as logarithms to base 2.
TILE_FEATURES = ("tile_per_warp", "volume_per_warp", "side_per_warp", "warps", "stages")


@dataclass(frozen=True)
class Features:
    """Configs as matrices, with a row for each config."""

    points: Sequence[Point]
    ranks: Floats  # Each parameter's rank from 0 to 1. An unordered parameter is one-hot encoded.
    logs: Floats  # The logarithm of each parameter that has one, else its rank.
    tiles: Floats  # The columns of `TILE_FEATURES`.
    inputs: Floats  # What the Gaussian process sees: ranks and tile sizes, each over a range of about 1.


def steps_from(space: Space, point: Point) -> list[Point]:
    """The neighbours, and the steps that move a size and `num_warps` together to keep each thread's share."""
    warps = [place for place, axis in enumerate(space.axes) if axis.name == "num_warps"]
    pairs = [(place, *warps) for place, axis in enumerate(space.axes) if warps and axis.is_size]
    return list(dict.fromkeys(space.neighbours(point) + [p for pair in pairs for p in space.in_step(point, pair)]))


class Encoder:
    """Turns the points of one space into `Features`."""

    def __init__(self, space: Space, constants: SearchConstants = DEFAULT_CONSTANTS) -> None:
        self._axes = space.axes
        self._ranks = [_rank_columns(axis) for axis in space.axes]
        scales = (constants.minor_scale if axis.is_minor else 1.0 for axis in space.axes)
        self._scales = np.repeat(list(scales), [ranks.shape[1] for ranks in self._ranks])
        self._logs = [_log_columns(axis, ranks) for axis, ranks in zip(space.axes, self._ranks, strict=True)]
        self._alignments = [_alignment_columns(axis, constants.min_values_for_alignment) for axis in space.axes]
        self._sizes = [place for place, axis in enumerate(space.axes) if axis.is_size]
        corners = [tuple(0 for _ in space.axes), tuple(len(axis) - 1 for axis in space.axes)]
        self._tile_range = max(float(np.ptp(self._log_sizes(np.array(corners)).sum(axis=1))), 1.0)

    def __call__(self, points: Sequence[Point]) -> Features:
        indices = np.array(points, dtype=np.intp).reshape(len(points), len(self._axes))

        def look_up(tables: list[Floats]) -> Floats:
            return np.hstack([np.empty((len(points), 0))] + [table[indices[:, at]] for at, table in enumerate(tables)])

        ranks = look_up(self._ranks)
        warps = np.log2(np.maximum(self._option("num_warps", indices), 1))
        sizes = self._log_sizes(indices)
        # The tile is the product of the two largest sizes, the volume that of all, and the side is the largest.
        tile = sizes[:, -2:].sum(axis=1)
        volume = sizes.sum(axis=1)
        side = sizes[:, -1]
        stages = self._option("num_stages", indices)
        tiles = np.column_stack([tile - warps, volume - warps, side - warps, warps, stages])
        derived = np.column_stack([volume, volume - warps, tile - warps]) / self._tile_range
        inputs = np.hstack([ranks * self._scales, look_up(self._alignments), derived])
        return Features(points, ranks, look_up(self._logs), tiles, inputs)

    def _log_sizes(self, indices: NDArray[np.intp]) -> Floats:
        """The logarithms of each point's sizes in rising order, after a 0 that serves a space without sizes."""
        logs = [np.log2(self._axes[place].values)[indices[:, place]] for place in self._sizes]
        return np.sort(np.column_stack([np.zeros(len(indices)), *logs]), axis=1)

    def _option(self, name: str, indices: NDArray[np.intp]) -> Floats:
        for place, axis in enumerate(self._axes):
            if axis.name == name:
                values = [value if is_number(value) else CONFIG_OPTIONS[name] for value in axis.values]
                return np.array(values, dtype=float)[indices[:, place]]
        return np.full(len(indices), float(CONFIG_OPTIONS[name]))


def _rank_columns(axis: Axis) -> Floats:
    if len(axis) == 1:
        return np.empty((1, 0))
    return np.linspace(0, 1, len(axis))[:, None] if axis.ordered else np.eye(len(axis)) * 0.5**0.5


def _log_columns(axis: Axis, ranks: Floats) -> Floats:
    if len(axis) > 1 and all(is_number(value) and value > 0 for value in axis.values):
        logs = np.log2(np.array(axis.values, dtype=float))[:, None]
        return np.asarray(logs - logs.mean())
    return np.asarray(ranks - ranks.mean(axis=0))


def _alignment_columns(axis: Axis, min_values: int) -> Floats:
    """Among sizes such as 16, 32, 48 and 64, GPUs favour those with many factors of two."""
    if not axis.is_size or len(axis) < min_values or all(value & (value - 1) == 0 for value in axis.values):
        return np.empty((len(axis), 0))
    twos = np.log2([value & -value for value in axis.values])
    return np.column_stack([twos / max(float(np.ptp(twos)), 1.0), [value & (value - 1) == 0 for value in axis.values]])
