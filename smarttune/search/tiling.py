"""A kernel's timings at several shapes, which parameter tiles which size, and each launch's blocks and padding.

A tiling is a set of factors `cdiv(size, tile)`. The product of those in the grid is the number of blocks, and the
others are the lengths of loops. A beam search finds the tiling that best explains the grids, or else the times.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smarttune.core.config import TRITON_OPTIONS
from smarttune.core.trial import Status, Trial
from smarttune.search.features import Floats, Rows

# Sizes and parameters are cut off here, so that their products stay finite.
LARGEST = 2.0**62
# A shape with only its winner's time still shows that the other configs lost. They get this slowness.
UNTIMED_SLOWNESS = 0.2
# The beam is so wide that a step scores about this many tilings. For a matmul, that is a width of 6, which found the
# grid from the times at six shapes in 92% of the cases. A width of 3 found it in 73%.
TILINGS_PER_STEP = 128
# Grids are exact, so a sample of this many launches is enough. Times alone need all of them.
LAUNCHES_WITH_GRIDS = 300
# These bound the time. Attention has four factors: batch, heads, and the length in the grid and in a loop.
MAX_FACTORS = 4
MAX_SIZES = 6
MAX_TILES = 5
# A further factor must raise the score by this much. At 0.03, a row kernel's grid was missed a third of the time.
MIN_GAIN = 0.01
# What a constant factor of e in the grids costs a tiling that leaves it unexplained. It must exceed `MIN_GAIN`.
REST_PENALTY = 0.05
# The L2 penalty of the regression on the times. At 0.5, the grid was found in 74% of all cases instead of 80%.
RIDGE = 0.1

NO_TILE = -1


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


class _Factor(NamedTuple):
    """`cdiv(size, tile)`, by their columns in the table. With `NO_TILE`, it is the size itself."""

    size: int
    tile: int
    in_grid: bool


Tiling = tuple[_Factor, ...]
Singles = NDArray[np.float32]
# Scores tilings by their log blocks and log padding, with a row for each tiling and a column for each launch.
Score = Callable[[Singles, Singles], Singles]


class Processors(NamedTuple):
    """A GPU's multiprocessors. A wave is one block on each of them."""

    number: int
    # A wrong number puts the steps between waves in the wrong places, which is worse than having none.
    is_exact: bool

    def waves(self, blocks: NDArray[np.floating]) -> NDArray[np.floating]:
        return np.ceil(blocks / self.number) if self.is_exact else np.maximum(blocks / self.number, 1)


class Geometry(NamedTuple):
    """How each launch of a table covers its shape. Padding is the logarithm of the padded over the true size."""

    blocks: Floats
    # A column for each size.
    grid_padding: Floats
    # The sum over all loops.
    loop_padding: Floats


def geometry_of(table: LaunchTable, processors: Processors) -> Geometry:
    sample = table.thinned(LAUNCHES_WITH_GRIDS)
    if not sample.has_grids:
        return _geometry(table, _Factors(table).search((), (True, False), _FitToTimes(table, processors)))
    factors = _Factors(sample)
    fit_to_times = _FitToTimes(sample, processors)
    tiling = factors.search((), (True,), lambda log_blocks, _: _fit_to_grids(sample.blocks, log_blocks))
    log_blocks = np.log(_geometry(sample, tiling).blocks).astype(np.float32)[None]
    return _geometry(table, factors.search(tiling, (False,), lambda _, padding: fit_to_times(log_blocks, padding)))


def _geometry(table: LaunchTable, tiling: Tiling) -> Geometry:
    blocks = np.ones(len(table.shape))
    loop_padding = np.zeros(len(table.shape))
    grid_padding = np.zeros((len(table.shape), table.sizes.shape[1]))
    for factor, ratio in zip(tiling, _ratios(table, tiling), strict=True):
        padding = grid_padding[:, factor.size] if factor.in_grid else loop_padding
        padding += np.log(np.ceil(ratio) / ratio)
        blocks *= np.ceil(ratio) if factor.in_grid else 1
    # A grid may have factors that no size explains. A launch with no grid takes them from its config at the new shape.
    rest = table.blocks / blocks
    if np.isfinite(rest).any():
        rest = np.where(np.isnan(rest), rest[len(table.log_ms) :][table.config], rest)
        blocks *= np.where(np.isnan(rest), np.nanmean(rest), rest)
    return Geometry(np.clip(blocks.round(), 1, LARGEST), grid_padding, loop_padding)


def _ratios(table: LaunchTable, factors: Sequence[_Factor]) -> Floats:
    """The size over the tile, with a row for each factor and a column for each launch."""
    tiles = np.vstack([table.tiles.T, np.ones(len(table.tiles))])[[each.tile for each in factors]]
    return np.asarray(table.sizes.T[[each.size for each in factors]][:, table.shape] / tiles[:, table.config])


class _Factors:
    """All factors that a tiling may have, with their values at each launch."""

    def __init__(self, table: LaunchTable) -> None:
        # The columns are in rising order. The largest sizes tend to be strides, and the smallest parameters switches.
        sizes = range(table.sizes.shape[1])[:MAX_SIZES]
        tiles = range(table.tiles.shape[1])[-MAX_TILES:]
        factors = [_Factor(size, tile, in_grid) for in_grid in (True, False) for size in sizes for tile in tiles]
        factors += [_Factor(size, NO_TILE, True) for size in sizes]
        self._rows = {factor: row for row, factor in enumerate(factors)}
        ratios = _ratios(table, factors)
        self._log_blocks = np.log(np.ceil(ratios).astype(np.float32))
        self._padding = self._log_blocks - np.log(ratios.astype(np.float32))
        self._log_blocks[[not each.in_grid for each in factors]] = 0

    def search(self, start: Tiling, in_grid: Sequence[bool], score: Score) -> Tiling:
        """The best tiling that adds factors of the given kinds to `start`."""
        moves = [factor for factor in self._rows if factor.in_grid in in_grid]
        best = start
        beam = [start]
        to_beat = self._scores([start], score)[0] + MIN_GAIN
        for step in range(MAX_FACTORS - len(start)):
            longer = list(dict.fromkeys(each for tiling in beam for each in _extensions(tiling, moves)))
            if not longer:
                break
            scores = self._scores(longer, score)
            beam = [longer[at] for at in np.argsort(-scores, kind="stable")[: TILINGS_PER_STEP // len(moves)]]
            if scores.max() > to_beat:
                best = beam[0]
                to_beat = scores.max() + MIN_GAIN
            # A first factor may explain nothing without a second, as the blocks fill the GPU only with both.
            elif step or start:
                break
        return best

    def _scores(self, tilings: Sequence[Tiling], score: Score) -> Singles:
        """The tilings are all of one length."""
        chosen = np.zeros((len(tilings), len(self._rows)), dtype=np.float32)
        columns = np.array([self._rows[factor] for tiling in tilings for factor in tiling], dtype=np.intp)
        chosen[np.arange(len(tilings)).repeat(len(tilings[0])), columns] = 1
        return score(np.minimum(chosen @ self._log_blocks, np.float32(np.log(LARGEST))), chosen @ self._padding)


def _extensions(tiling: Tiling, moves: Sequence[_Factor]) -> list[Tiling]:
    """A parameter tiles one size. A size is split at most once by the grid, and once by a loop."""
    tiles = {each.tile for each in tiling} - {NO_TILE}
    splits = {(each.size, each.in_grid) for each in tiling}
    free = [each for each in moves if each.tile not in tiles and (each.size, each.in_grid) not in splits]
    return [tuple(sorted((*tiling, each))) for each in free]


def _fit_to_grids(blocks: Floats, log_blocks: Singles) -> Singles:
    """What a tiling leaves of the true number of blocks should be constant and at least 1, and at best 1."""
    known = np.isfinite(blocks)
    rest = np.log(blocks[known]).astype(np.float32) - log_blocks[:, known]
    return np.asarray(np.minimum(rest.min(axis=1), 0) - rest.std(axis=1) - REST_PENALTY * rest.mean(axis=1))


class _FitToTimes:
    """Scores a tiling by the share of the variance in log time that its idle multiprocessors and its padding explain.

    This is a weighted regression with a fixed effect for each shape and each config, so that only their interaction
    counts. Slow configs weigh less. Neither kind of waste may have a negative slope.
    """

    def __init__(self, table: LaunchTable, processors: Processors) -> None:
        self._timed = slice(len(table.log_ms))
        self._processors = processors
        shapes = table.shape[self._timed]
        configs = len(table.sizes) + table.config[self._timed]
        rows = np.arange(len(shapes))
        self._weights = (1 / (1 + 2 * table.slowness)).astype(np.float32)
        self._effects = np.zeros((len(rows), len(table.sizes) + len(table.tiles)), dtype=np.float32)
        self._effects[rows, shapes] = self._effects[rows, configs] = self._weights
        gram = np.zeros((self._effects.shape[1],) * 2)
        gram[shapes, configs] = gram[configs, shapes] = self._weights**2
        # The effects are collinear, hence the small term on the diagonal, and the double precision.
        self._inverse = np.linalg.inv(gram + np.diag(gram.sum(axis=0) + 1e-3))
        times = self._weights * table.slowness.astype(np.float32)
        times -= self._effects @ (times @ self._effects @ self._inverse).astype(np.float32)
        self._times = times / np.sqrt(times @ times + np.float32(1e-3))

    def __call__(self, log_blocks: Singles, padding: Singles) -> Singles:
        blocks = np.exp(log_blocks[:, self._timed]).round()
        share = self._processors.number / blocks
        # The last wave is not full, and with few blocks each, the multiprocessors cannot hide their latency.
        idle = np.log(self._processors.waves(blocks) * share * (1 + 2 * share))
        # The regressors are a and b, and their slopes are alpha and beta.
        a = idle * self._weights
        b = padding[:, self._timed] * self._weights
        a_sums = a @ self._effects
        b_sums = b @ self._effects
        a_effects = a_sums @ self._inverse
        b_effects = b_sums @ self._inverse
        aa = np.maximum(_dot(a, a) - _dot(a_sums, a_effects), 0) + RIDGE
        bb = np.maximum(_dot(b, b) - _dot(b_sums, b_effects), 0) + RIDGE
        ab = _dot(a, b) - _dot(a_sums, b_effects)
        ay = a @ self._times
        by = b @ self._times
        determinant = np.maximum(aa * bb - ab**2, RIDGE**2)
        alpha = (ay * bb - by * ab) / determinant
        beta = (by * aa - ay * ab) / determinant
        alone = np.maximum(np.maximum(ay, 0) ** 2 / aa, np.maximum(by, 0) ** 2 / bb)
        return np.asarray(np.where((alpha > 0) & (beta > 0), alpha * ay + beta * by, alone))


def _dot(first: Singles, second: Singles) -> Singles:
    return np.asarray(np.einsum("...j,...j->...", first, second))
