"""Finding out which parameter tiles which size, and from that each launch's blocks and padding.

A tiling is a set of factors `cdiv(size, tile)`. The product of those in the grid is the number of blocks, and the
others are the lengths of loops. A beam search finds the tiling that best explains the grids, or else the times.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smarttune.search.features import Floats
from smarttune.search.timed_shapes import LARGEST, LaunchTable

# The beam is so wide that a step scores about this many tilings. For a matmul, that is a width of 6, which found the
# grid from the times at six shapes in 92% of the cases. A width of 3 found it in 73%.
TILINGS_PER_STEP = 128
# Grids are exact, so a sample of this many launches is enough. Times alone need all of them.
LAUNCHES_WITH_GRIDS = 300
# These bound the time. Attention has four factors: batch, heads, and the length in the grid and in a loop.
MAX_FACTORS, MAX_SIZES, MAX_TILES = 4, 6, 5
# A further factor must raise the score by this much. At 0.03, a row kernel's grid was missed a third of the time.
MIN_GAIN = 0.01
# What a constant factor of e in the grids costs a tiling that leaves it unexplained. It must exceed `MIN_GAIN`.
REST_PENALTY = 0.05
# The L2 penalty of the regression on the times. At 0.5, the grid was found in 74% of all cases instead of 80%.
RIDGE = 0.1

NO_TILE = -1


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
    factors, fit_to_times = _Factors(sample), _FitToTimes(sample, processors)
    tiling = factors.search((), (True,), lambda log_blocks, _: _fit_to_grids(sample.blocks, log_blocks))
    log_blocks = np.log(_geometry(sample, tiling).blocks).astype(np.float32)[None]
    return _geometry(table, factors.search(tiling, (False,), lambda _, padding: fit_to_times(log_blocks, padding)))


def _geometry(table: LaunchTable, tiling: Tiling) -> Geometry:
    blocks, loop_padding = np.ones(len(table.shape)), np.zeros(len(table.shape))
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
        sizes, tiles = range(table.sizes.shape[1])[:MAX_SIZES], range(table.tiles.shape[1])[-MAX_TILES:]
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
        best, beam, to_beat = start, [start], self._scores([start], score)[0] + MIN_GAIN
        for step in range(MAX_FACTORS - len(start)):
            longer = list(dict.fromkeys(each for tiling in beam for each in _extensions(tiling, moves)))
            if not longer:
                break
            scores = self._scores(longer, score)
            beam = [longer[at] for at in np.argsort(-scores, kind="stable")[: TILINGS_PER_STEP // len(moves)]]
            if scores.max() > to_beat:
                best, to_beat = beam[0], scores.max() + MIN_GAIN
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
    tiles, splits = {each.tile for each in tiling} - {NO_TILE}, {(each.size, each.in_grid) for each in tiling}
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
        self._timed, self._processors = slice(len(table.log_ms)), processors
        shapes, configs = table.shape[self._timed], len(table.sizes) + table.config[self._timed]
        rows, self._weights = np.arange(len(shapes)), (1 / (1 + 2 * table.slowness)).astype(np.float32)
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
        a, b = idle * self._weights, padding[:, self._timed] * self._weights
        a_sums, b_sums = a @ self._effects, b @ self._effects
        a_effects, b_effects = a_sums @ self._inverse, b_sums @ self._inverse
        aa = np.maximum(_dot(a, a) - _dot(a_sums, a_effects), 0) + RIDGE
        bb = np.maximum(_dot(b, b) - _dot(b_sums, b_effects), 0) + RIDGE
        ab, ay, by = _dot(a, b) - _dot(a_sums, b_effects), a @ self._times, b @ self._times
        determinant = np.maximum(aa * bb - ab**2, RIDGE**2)
        alpha, beta = (ay * bb - by * ab) / determinant, (by * aa - ay * ab) / determinant
        alone = np.maximum(np.maximum(ay, 0) ** 2 / aa, np.maximum(by, 0) ** 2 / bb)
        return np.asarray(np.where((alpha > 0) & (beta > 0), alpha * ay + beta * by, alone))


def _dot(first: Singles, second: Singles) -> Singles:
    return np.asarray(np.einsum("...j,...j->...", first, second))
