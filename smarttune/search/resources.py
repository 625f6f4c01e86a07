"""Learning which configs will spill registers or run out of shared memory, from the binaries so far."""

import math
from collections.abc import Sequence

import numpy as np

from smarttune.core.trial import Status, Trial
from smarttune.search.features import TILE_FEATURES, Features, Floats
from smarttune.search.gaussian_process import normal_cdf

# Registers that any kernel uses, whatever its tiles.
BASE_REGISTERS = 20
_TILE_PER_WARP, _WARPS = TILE_FEATURES.index("tile_per_warp"), TILE_FEATURES.index("warps")


def pressure(table: Features, rows: Sequence[int], trials: Sequence[Trial]) -> tuple[Floats, float] | None:
    """The logarithm of the registers that each row would like, and its error. None before any binary was read.

    The fit starts from "the two largest sizes fill the registers" and learns each parameter's share from there, so it
    blames whichever size does cause the pressure.
    """
    known = [(row, trial) for row, trial in zip(rows, trials, strict=True) if trial.registers is not None]
    if not known:
        return None
    wanted = np.log2([max((t.registers or 0) + (t.spills or 0) - BASE_REGISTERS, 4) for _, t in known])
    # Small kernels all sit near the base, and tell little about the slope.
    weights = np.clip(wanted - 3.5, 0.2, 3.0) / 3
    tile = table.tiles[:, _TILE_PER_WARP]
    return _regress(np.column_stack([tile, table.logs]), 0.6 * tile, [row for row, _ in known], wanted, weights)


def spill_chance(table: Features, rows: Sequence[int], trials: Sequence[Trial], most_registers: int) -> Floats:
    found = pressure(table, rows, trials)
    chance = np.zeros(len(table.tiles))
    if found is not None:
        # On both vendors' GPUs, a block's warps share 2,048 registers for each of their lanes.
        limit = np.minimum(most_registers, 2048 / 2 ** table.tiles[:, _WARPS])
        chance = normal_cdf((found[0] - np.log2(np.maximum(limit - BASE_REGISTERS, 4))) / found[1])
    for row, trial in zip(rows, trials, strict=True):
        if trial.spills is not None:
            chance[row] = float(trial.spills > 0)
    return chance


def overflow_chance(table: Features, rows: Sequence[int], trials: Sequence[Trial]) -> Floats:
    """The chance of needing too much shared memory. The limit is taken to lie between what fitted and what did not."""
    known = [(row, trial) for row, trial in zip(rows, trials, strict=True) if trial.shared_bytes]
    over = [math.log2(t.shared_bytes or 1) for _, t in known if t.status is Status.OUT_OF_RESOURCES and not t.built]
    if not over:
        return np.zeros(len(table.tiles))
    sizes = np.log2([trial.shared_bytes or 1 for _, trial in known])
    limit = (min(over) + max(sizes[sizes < min(over)], default=min(over) - 1)) / 2
    weights = 1 / (1 + (sizes - limit) ** 2 / 2)
    tile = table.tiles[:, _TILE_PER_WARP] + table.tiles[:, _WARPS]
    fitted, error = _regress(np.column_stack([tile, table.logs]), 0.8 * tile, [row for row, _ in known], sizes, weights)
    return normal_cdf((fitted - limit) / error)


def _regress(basis: Floats, guess: Floats, rows: list[int], targets: Floats, weights: Floats) -> tuple[Floats, float]:
    """Weighted ridge regression around a guess: values for all rows, and their typical error."""
    errors = targets - guess[rows]
    level, centre = np.average(errors, weights=weights), np.average(basis[rows], axis=0, weights=weights)
    known = basis[rows] - centre
    gram = known.T @ (known * weights[:, None]) + np.eye(basis.shape[1])
    slopes = np.linalg.solve(gram, known.T @ (weights * (errors - level)))
    misses = errors - level - known @ slopes
    # Two imagined misses of one octave keep a few lucky points from making the fit sure.
    error = math.sqrt((weights @ misses**2 + 2.0) / (weights.sum() + 2))
    return guess + level + (basis - centre) @ slopes, error
