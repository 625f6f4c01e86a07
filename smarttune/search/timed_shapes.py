"""A kernel's timings at several shapes, as the arrays from which a new shape's times are predicted."""

import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smarttune.core.config import TRITON_OPTIONS
from smarttune.core.trial import Status, Trial
from smarttune.search.features import Floats, Rows

# Sizes and parameters are cut off here, so that their products stay finite.
LARGEST = 2.0**62
# A shape with only its winner's time still shows that the other configs lost. They get this slowness.
UNTIMED_SLOWNESS = 0.2


@dataclass(frozen=True)
class TimedShape:
    """What a search of the kernel measured at one shape. Configs are named by their `config_key`."""

    # By name, as in `KeyShape`.
    sizes: Mapping[str, float]
    winner: str
    # None for a config that failed there. An export has only its winner's time.
    ms: Mapping[str, float | None]
    # Empty where the grids were not stored.
    grids: Mapping[str, tuple[int, ...]]

    @classmethod
    def of(cls, sizes: Sequence[int], trials: Sequence[Trial], winner: Trial) -> "TimedShape":
        """A search's results as its stored winner has them, with the sizes named by their positions."""
        ms = {trial.key: trial.final_ms or trial.ms for trial in trials if trial.status is not Status.SKIPPED}
        return cls(by_position(sizes), winner.key, ms, {trial.key: trial.grid for trial in trials if trial.grid})

    @functools.cached_property
    def log_ms(self) -> dict[str, float]:
        """The logarithms of the usable times. None is below the winner's, which was measured with the most care."""
        logs = {key: math.log(ms) for key, ms in self.ms.items() if ms is not None and 0 < ms < math.inf}
        least = logs.get(self.winner, min(logs.values(), default=0.0))
        return {key: max(logs[key], least) for key in sorted(logs, key=logs.__getitem__)}

    @functools.cached_property
    def slowness(self) -> dict[str, float]:
        """The logarithm of each valid config's time over the winner's, the winner first."""
        least = min(self.log_ms.values(), default=0.0)
        return {self.winner: 0.0} | {key: log - least for key, log in self.log_ms.items()}

    @functools.cached_property
    def blocks(self) -> dict[str, float]:
        return {key: _blocks(grid) for key, grid in self.grids.items()}

    @functools.cached_property
    def failed(self) -> list[str]:
        return [key for key, ms in self.ms.items() if ms is None and key != self.winner]


@dataclass(frozen=True)
class LaunchTable:
    """Launches of a few configs, a row each: first those that were timed, and then every config at the new shape."""

    # A row for each shape, the new one last. Sizes that are equal in every shape share a column.
    sizes: Floats
    # A row for each config: the parameters that may be tile sizes, and all parameters as a model's inputs.
    tiles: Floats
    inputs: Floats
    # Each launch's shape and config, and the blocks in its grid, or NaN.
    shape: Rows
    config: Rows
    blocks: Floats
    # Of the timed launches only.
    log_ms: Floats
    slowness: Floats

    @classmethod
    def of(
        cls,
        known: Sequence[TimedShape],
        sizes: Mapping[str, float],
        keys: Sequence[str],
        grids: Sequence[Sequence[int] | None],
    ) -> "LaunchTable":
        """`grids` are those of the configs at the new shape."""
        slowness = _look_up([shape.slowness if shape.log_ms else {} for shape in known], keys)
        has_only_winner = [[len(shape.ms) == len(shape.log_ms) == 1] for shape in known]
        slowness[np.isnan(slowness) & has_only_winner] = UNTIMED_SLOWNESS
        timed = rows, places = np.nonzero(np.isfinite(slowness))
        least = np.array([next(iter(shape.log_ms.values()), 0.0) for shape in known])
        return cls(
            _size_columns([*(shape.sizes for shape in known), sizes]),
            *_parameter_columns([_parameters(key) for key in keys]),
            shape=np.append(rows, np.full(len(keys), len(known))),
            config=np.append(places, np.arange(len(keys))),
            blocks=np.append(_look_up([shape.blocks for shape in known], keys)[timed], list(map(_blocks, grids))),
            log_ms=least[rows] + slowness[timed],
            slowness=slowness[timed],
        )

    @property
    def has_grids(self) -> bool:
        return bool(np.isfinite(self.blocks).any())

    def thinned(self, launches: int) -> "LaunchTable":
        """About so many launches at most: those of every second config, or of every third, and so on."""
        step = math.ceil(len(self.shape) / launches)
        kept = self.config % step == 0
        timed = kept[: len(self.log_ms)]
        of_launches = self.shape[kept], self.config[kept] // step, self.blocks[kept]
        return LaunchTable(
            self.sizes, self.tiles[::step], self.inputs[::step], *of_launches, self.log_ms[timed], self.slowness[timed]
        )


def by_position(sizes: Sequence[int]) -> dict[str, float]:
    """Names for sizes that have none. Shapes with different numbers of sizes share no name."""
    return {f"{place} of {len(sizes)}": size for place, size in enumerate(sizes)}


def _look_up(mappings: Sequence[Mapping[str, float]], keys: Sequence[str]) -> Floats:
    """A row for each mapping and a column for each key, with NaN where there is no value."""
    values = itertools.chain.from_iterable(map(each.get, keys, itertools.repeat(math.nan)) for each in mappings)
    return np.fromiter(values, dtype=float).reshape(len(mappings), len(keys))


def _blocks(grid: Sequence[int] | None) -> float:
    return min(max(math.prod(grid), 1), LARGEST) if grid else math.nan


def _size_columns(shapes: Sequence[Mapping[str, float]]) -> Floats:
    """The sizes that the last shape has. Another shape that lacks one takes it from an equal size, or from the last."""
    distinct = {tuple([shape.get(name, math.nan) for shape in shapes]) for name in shapes[-1]}
    # Python's integers may be too large for a float, so they are cut off first.
    columns = [np.maximum([min(abs(size), LARGEST) for size in column], 1.0) for column in distinct]
    merged: list[Floats] = []
    # Sorting makes the result independent of the names and their order.
    for column in sorted(columns, key=lambda each: (np.isnan(each).sum(), np.fmax(each, 0).tolist())):
        same = next((other for other in merged if not (np.abs(other - column) > 0).any()), None)
        if same is not None:
            np.fmax(same, column, out=same)
        elif not math.isnan(column[-1]) and (column > 1).any():
            merged.append(column)
    table = np.array(merged).reshape(len(merged), len(shapes)).T
    return np.where(np.isnan(table), table[-1], table)


@functools.lru_cache(maxsize=4096)
def _parameters(key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(key))
    except (ValueError, TypeError):
        return {}


def _parameter_columns(configs: Sequence[Mapping[str, Any]]) -> tuple[Floats, Floats]:
    """A positive number is an input by its logarithm to base 2. Two values of any other kind lie 1 apart."""
    tiles: list[list[Any]] = []
    inputs: list[list[float]] = []
    for name in {name: None for config in configs for name in config}:
        values: list[Any] = [config.get(name) for config in configs]
        if all(type(value) in (int, float) and 0 < value < LARGEST for value in values):
            inputs.append(list(map(math.log2, values)))
            if name not in TRITON_OPTIONS and all(type(value) is int for value in values):
                tiles.append(values)
        else:
            texts = list(map(repr, values))
            inputs += [[(text == each) * 0.5**0.5 for text in texts] for each in dict.fromkeys(texts)]
    return _as_columns(tiles, len(configs)), _as_columns(inputs, len(configs))


def _as_columns(columns: list[list[float]], length: int) -> Floats:
    return np.array(sorted(columns), dtype=float).reshape(len(columns), length).T
