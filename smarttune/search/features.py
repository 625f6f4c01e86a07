"""Configs as numbers for the models. A parameter's name matters only if it is one of Triton's own options."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smarttune.core.config import CONFIG_OPTIONS
from smarttune.search.space import Axis, Point, Space, is_number

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]

# What the compile-time prior knows of a config, all but the last as logarithms to base 2.
TILE_FEATURES = ("tile_per_warp", "volume_per_warp", "side_per_warp", "warps", "stages")
# The range of each kind of input to the Gaussian process, where a rank has 1. A short range makes a weak effect likely.
MINOR_RANGE = 0.2
OWN_VALUE_RANGE = 0.37
ALIGNMENT_RANGE = 0.55
UNALIGNED_RANGE = 0.75
PRODUCT_RANGE = 0.45
# A parameter with more values has no input and no condition for each of them.
MAX_OWN_VALUES = 32
# So many thresholds on the product of all sizes are among the conditions.
VOLUME_THRESHOLDS = 16


@dataclass(frozen=True)
class Features:
    """Configs as matrices, with a row for each config."""

    points: Sequence[Point]
    ranks: Floats  # Each parameter's rank from 0 to 1. An unordered parameter is one-hot encoded.
    logs: Floats  # The logarithm of each parameter that has one, else its rank.
    tiles: Floats  # The columns of `TILE_FEATURES`.
    inputs: Floats  # What the Gaussian process sees: ranks, single values, and the sizes' alignments and products.
    groups: Rows  # A number for each input. Those with the same number share a length scale.
    unaligned: Floats  # How many of the sizes are no power of two.
    conditions: NDArray[np.bool_]  # Whether a parameter has a value, or is above or below it, for each value.
    condition_shares: Floats  # For each condition, one over the number of its parameter's conditions.


def steps_from(space: Space, point: Point) -> list[Point]:
    """The neighbours, and the steps that move a size and `num_warps` together to keep each thread's share."""
    warps = [place for place, axis in enumerate(space.axes) if axis.name == "num_warps"]
    pairs = [(place, *warps) for place, axis in enumerate(space.axes) if warps and axis.is_size]
    return list(dict.fromkeys(space.neighbours(point) + [p for pair in pairs for p in space.in_step(point, pair)]))


class Encoder:
    """Turns the points of one space into `Features`."""

    def __init__(self, space: Space) -> None:
        self._axes = space.axes
        self._ranks = [_rank_columns(axis) for axis in space.axes]
        self._logs = [_log_columns(axis, ranks) for axis, ranks in zip(space.axes, self._ranks, strict=True)]
        blocks = [_input_blocks(axis) for axis in space.axes]
        self._inputs = list(map(np.hstack, blocks))
        self._block_widths = [block.shape[1] for each in blocks for block in each]
        self._conditions = [_condition_columns(axis) for axis in space.axes]
        counts = [table.shape[1] for table in self._conditions] + [VOLUME_THRESHOLDS]
        self._condition_shares = 1 / np.repeat(counts, counts)
        self._sizes = {place: np.log2(axis.values) for place, axis in enumerate(space.axes) if axis.is_size}
        self._size_ranges = [float(np.ptp(logs)) for logs in self._sizes.values()]
        self._tile_range = max(sum(self._size_ranges), 1.0)
        least_volume = sum(logs.min() for logs in self._sizes.values())
        self._volumes = least_volume + np.linspace(0, self._tile_range, VOLUME_THRESHOLDS, endpoint=False)

    def __call__(self, points: Sequence[Point]) -> Features:
        indices = np.array(points, dtype=np.intp).reshape(len(points), len(self._axes))

        def look_up(tables: Sequence[NDArray[Any]], *further: NDArray[Any]) -> NDArray[Any]:
            columns = [table[indices[:, at]] for at, table in enumerate(tables)]
            return np.column_stack([np.empty((len(points), 0), dtype=bool), *columns, *further])

        warps = np.log2(np.maximum(self._option("num_warps", indices), 1))
        sizes = [logs[indices[:, place]] for place, logs in self._sizes.items()]
        # The 0 serves a space without sizes.
        rising = np.sort(np.column_stack([np.zeros(len(points)), *sizes]), axis=1)
        # The tile is the product of the two largest sizes, the volume that of all, and the side is the largest.
        tile = rising[:, -2:].sum(axis=1)
        volume = rising.sum(axis=1)
        side = rising[:, -1]
        stages = self._option("num_stages", indices)
        tiles = np.column_stack([tile - warps, volume - warps, side - warps, warps, stages])
        derived = np.column_stack([volume, volume - warps, tile - warps]) / self._tile_range
        # Two sizes that are listed side by side are often the sides of one block.
        pairs = zip(itertools.pairwise(sizes), itertools.pairwise(self._size_ranges), strict=True)
        products = [PRODUCT_RANGE * (x + y) / max(sum(ranges), 1.0) for (x, y), ranges in pairs]
        unaligned = (rising % 1 > 0).sum(axis=1)
        inputs = look_up(self._inputs, derived, *products, UNALIGNED_RANGE * (unaligned > 0))
        widths = self._block_widths + [1] * (inputs.shape[1] - sum(self._block_widths))
        groups = np.repeat(np.arange(len(widths)), widths)
        conditions = look_up(self._conditions, volume[:, None] > self._volumes)
        ranks = look_up(self._ranks)
        logs = look_up(self._logs)
        return Features(points, ranks, logs, tiles, inputs, groups, unaligned, conditions, self._condition_shares)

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


def _input_blocks(axis: Axis) -> list[Floats]:
    """The rank, and inputs that let one value be fast or slow whatever the values beside it are."""
    columns = [_rank_columns(axis)]
    if axis.ordered and not axis.is_minor and 2 < len(axis) <= MAX_OWN_VALUES:
        columns.append(OWN_VALUE_RANGE * 0.5**0.5 * np.eye(len(axis)))
    if axis.is_size and len(axis) > 2 and any(value & (value - 1) for value in axis.values):
        # Among sizes such as 16, 32, 48 and 64, GPUs favour those with many factors of two.
        twos = np.log2([value & -value for value in axis.values])
        is_power = [value & (value - 1) == 0 for value in axis.values]
        columns.append(ALIGNMENT_RANGE * twos[:, None] / max(float(np.ptp(twos)), 1.0))
        columns.append(ALIGNMENT_RANGE * np.array(is_power)[:, None])
    return [each * (MINOR_RANGE if axis.is_minor else 1.0) for each in columns]


def _condition_columns(axis: Axis) -> NDArray[np.bool_]:
    places = np.arange(len(axis))[:, None]
    if not axis.ordered:
        return np.asarray(places == places.T)
    thresholds = np.arange(1, len(axis), 1 + len(axis) // MAX_OWN_VALUES)
    inner = np.arange(1, len(axis) - 1 if len(axis) <= MAX_OWN_VALUES else 0)
    return np.hstack([places >= thresholds, places < thresholds, places == inner])
