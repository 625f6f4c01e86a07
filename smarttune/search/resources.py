"""Predicting which configs will spill registers or run out of shared memory, from the binaries so far."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smarttune.core.trial import Status, Trial
from smarttune.search.constants import SearchConstants
from smarttune.search.features import TILE_FEATURES, Features, Floats
from smarttune.search.gaussian_process import normal_cdf

# On both vendors' GPUs, a block's warps share this many registers for each of their lanes.
REGISTERS_PER_LANE = 2048
_TILE_PER_WARP, _WARPS = TILE_FEATURES.index("tile_per_warp"), TILE_FEATURES.index("warps")


class Estimate(NamedTuple):
    """A regression's prediction of log2 of a resource for each row of the table, and its typical error."""

    mean: Floats
    std: float


class ResourceModel:
    """Ridge regressions of registers and shared memory over a table of configs, of which `trials` are at `rows`.

    Each starts from the guess that the two largest sizes fill the resource, and learns every parameter's share from
    there, so it blames whichever size does cause the pressure.
    """

    def __init__(self, table: Features, rows: list[int], trials: Sequence[Trial], constants: SearchConstants) -> None:
        self._table, self._constants = table, constants
        self._observed = list(zip(rows, trials, strict=True))

    def registers(self) -> Estimate | None:
        """The registers that each config's tiles need, spilled ones included. None until a binary has reported any."""
        constants = self._constants
        known = [(row, t.registers + (t.spills or 0)) for row, t in self._observed if t.registers is not None]
        if not known:
            return None
        needed = np.log2([max(count - constants.base_registers, constants.min_tile_registers) for _, count in known])
        least, most = constants.register_weight_range
        weights = np.clip(needed - constants.register_weight_offset, least, most) / most
        tile = self._table.tiles[:, _TILE_PER_WARP]
        return self._regress(tile, constants.register_slope, [row for row, _ in known], needed, weights)

    def spill_probability(self, max_registers: int) -> Floats:
        constants, tiles, needed = self._constants, self._table.tiles, self.registers()
        probability = np.zeros(len(tiles))
        if needed is not None:
            limit = np.minimum(max_registers, REGISTERS_PER_LANE / 2 ** tiles[:, _WARPS])
            available = np.log2(np.maximum(limit - constants.base_registers, constants.min_tile_registers))
            probability = normal_cdf((needed.mean - available) / needed.std)
        for row, trial in self._observed:
            if trial.spills is not None:
                probability[row] = float(trial.spills > 0)
        return probability

    def overflow_probability(self) -> Floats:
        """The probability of needing too much shared memory, whose limit lies between what fitted and what did not."""
        constants, tiles = self._constants, self._table.tiles
        known = [(row, trial) for row, trial in self._observed if trial.shared_bytes]
        over = [math.log2(t.shared_bytes or 1) for _, t in known if t.status is Status.OUT_OF_RESOURCES and not t.built]
        if not over:
            return np.zeros(len(tiles))
        sizes = np.log2([trial.shared_bytes or 1 for _, trial in known])
        limit = (min(over) + max(sizes[sizes < min(over)], default=min(over) - 1)) / 2
        tile = tiles[:, _TILE_PER_WARP] + tiles[:, _WARPS]
        needed = self._regress(
            tile, constants.shared_memory_slope, [row for row, _ in known], sizes, np.ones(len(sizes))
        )
        return normal_cdf((needed.mean - limit) / needed.std)

    def _regress(self, tile: Floats, slope: float, rows: list[int], targets: Floats, weights: Floats) -> Estimate:
        """Weighted ridge regression of what the guess `slope * tile` leaves unexplained."""
        basis, guess = np.column_stack([tile, self._table.logs]), slope * tile
        errors = targets - guess[rows]
        level, centre = np.average(errors, weights=weights), np.average(basis[rows], axis=0, weights=weights)
        known = basis[rows] - centre
        gram = known.T @ (known * weights[:, None]) + self._constants.resource_ridge * np.eye(basis.shape[1])
        slopes = np.linalg.solve(gram, known.T @ (weights * (errors - level)))
        residuals, imagined = errors - level - known @ slopes, self._constants.pseudo_residuals
        std = math.sqrt((weights @ residuals**2 + imagined) / (weights.sum() + imagined))
        return Estimate(guess + level + (basis - centre) @ slopes, std)
