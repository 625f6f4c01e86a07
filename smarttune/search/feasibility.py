"""Whether a config will work: models of the resources that it needs, and of the rules behind other failures."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from smarttune.core.trial import Status, Trial
from smarttune.search.features import TILE_FEATURES, Features, Floats
from smarttune.search.gaussian_process import normal_cdf

# On both vendors' GPUs, a block's warps share this many registers for each of their lanes.
REGISTERS_PER_LANE = 2048
# Any kernel uses so many registers whatever its tiles, which are taken to use at least so many more.
BASE_REGISTERS = 20
MIN_TILE_REGISTERS = 4
# The first guesses at how log2 of the registers grows with the tile per warp, and that of shared memory with the tile.
REGISTER_SLOPE = 0.6
SHARED_MEMORY_SLOPE = 0.8
# A binary weighs log2(registers) less this offset, within these bounds: small ones say little of slopes.
REGISTER_WEIGHT_OFFSET = 3.5
REGISTER_WEIGHT_RANGE = (0.2, 3.0)
# The L2 penalty of both regressions, and imagined residuals of 1, which keep a few lucky points from making a fit sure.
RIDGE = 1.0
PSEUDO_RESIDUALS = 2.0
# The share of its expected improvement that a config keeps if it spills, and if it is sure to fail.
SPILL_DISCOUNT = 0.05
FAILURE_DISCOUNT = 0.002

# The chance that a config fails although no rule says so, and that it works although one says that it fails.
UNEXPLAINED = 0.03
EXCEPTION = 0.01
# The prior odds of one more rule about a single parameter, and about a pair.
SINGLE_ODDS = 1.0
PAIR_ODDS = 1.0
MAX_RULES = 12

_TILE_PER_WARP = TILE_FEATURES.index("tile_per_warp")
_WARPS = TILE_FEATURES.index("warps")


def success_probability(
    table: Features, rows: list[int], trials: Sequence[Trial], max_registers: int, avoids_spills: bool
) -> Floats:
    """For each row of the table, the probability that it fits, runs and is right, given the `trials` at `rows`."""
    resources = ResourceModel(table, rows, trials)
    # A failure gives no run time, so the model of those stays optimistic among failures. The square makes up for that.
    works = (1 - resources.overflow_probability()) * (1 - failure_probability(table, rows, trials)) ** 2
    probability = np.maximum(works, FAILURE_DISCOUNT)
    if avoids_spills:
        probability *= 1 - (1 - SPILL_DISCOUNT) * resources.spill_probability(max_registers)
    return np.asarray(probability)


def failure_probability(table: Features, rows: list[int], trials: Sequence[Trial]) -> Floats:
    """The probability of a failure that the resource models do not explain.

    Such failures mostly follow rules of one or two conditions, such as "`num_stages` is above 3 and `FLATTEN` is set".
    A rule's posterior weight grows with each failure that it covers, and falls with each success. The failures of the
    likeliest rule are then set aside, and the next rule is sought among the rest (sequential covering).

    Some rule can always be found for failures that are scattered at random, and it would keep the search from ever
    disproving it. So the rules count only as far as they explain the results better than one rate for all configs does.
    """
    ended = list(zip(rows, trials, strict=True))
    failed = table.conditions[[row for row, trial in ended if _follows_a_rule(trial)]]
    probability = np.zeros(len(table.points))
    relevant = failed.any(axis=0)
    if not relevant.any():
        return probability
    failed = failed[:, relevant].astype(np.float32)
    passed = table.conditions[[row for row, trial in ended if trial.status is Status.OK]][:, relevant]
    passed = passed.astype(np.float32)
    # A rule is a cell of a matrix with a row and a column for each condition. The diagonal has the single conditions.
    shares = table.condition_shares[relevant] / table.condition_shares.sum()
    prior = PAIR_ODDS * np.outer(shares, shares) + SINGLE_ODDS * np.diag(shares)
    before = (np.log(prior) + math.log(EXCEPTION) * (passed.T @ passed)).astype(np.float32)
    # The posterior weights, summed over the rules that are sought.
    expected = np.zeros_like(before)
    log_odds = _log_odds_of_rare_failures(len(failed), len(passed))
    for _ in range(MAX_RULES):
        covered = failed.T @ failed
        scores = np.where(covered > 0, before - math.log(UNEXPLAINED) * covered, -np.inf)
        first, second = np.unravel_index(np.argmax(scores), scores.shape)
        top = max(float(scores[first, second]), 0.0)
        weights = np.exp(np.maximum(scores - top, -30.0))
        total = float(weights.sum()) + math.exp(-top)
        expected += weights / total
        log_odds += top + math.log(total)
        failed = failed[failed[:, first] * failed[:, second] == 0]
        if not failed.any():
            break
    conditions = table.conditions[:, relevant].astype(np.float32)
    by_rules = np.minimum(np.einsum("ij,ij->i", conditions @ expected, conditions), 1.0)
    return np.asarray(by_rules / (1 + math.exp(min(-log_odds, 30.0))), dtype=float)


def _log_odds_of_rare_failures(failed: int, passed: int) -> float:
    """The likelihood of the rate `UNEXPLAINED`, over that of a rate about which nothing is known."""
    any_rate = math.lgamma(failed + 1) + math.lgamma(passed + 1) - math.lgamma(failed + passed + 2)
    return failed * math.log(UNEXPLAINED) + passed * math.log(1 - UNEXPLAINED) - any_rate


def _follows_a_rule(trial: Trial) -> bool:
    """The best configs lie just under the limit of shared memory, where a rule about two sizes would take them in."""
    return trial.status not in (Status.OK, Status.SKIPPED, Status.COMPILE_TIMEOUT) and not _overflows(trial)


def _overflows(trial: Trial) -> bool:
    return trial.status is Status.OUT_OF_RESOURCES and bool(trial.shared_bytes) and not trial.built


class Estimate(NamedTuple):
    """A regression's prediction of log2 of a resource for each row of the table, and its typical error."""

    mean: Floats
    std: float


class ResourceModel:
    """Ridge regressions of registers and shared memory over a table of configs, of which `trials` are at `rows`.

    Each starts from the guess that the two largest sizes fill the resource, and learns every parameter's share from
    there, so it blames whichever size does cause the pressure.
    """

    def __init__(self, table: Features, rows: list[int], trials: Sequence[Trial]) -> None:
        self._table = table
        self._observed = list(zip(rows, trials, strict=True))

    def registers(self) -> Estimate | None:
        """The registers that each config's tiles need, spilled ones included. None until a binary has reported any."""
        known = [(row, t.registers + (t.spills or 0)) for row, t in self._observed if t.registers is not None]
        if not known:
            return None
        needed = np.log2([max(count - BASE_REGISTERS, MIN_TILE_REGISTERS) for _, count in known])
        least, most = REGISTER_WEIGHT_RANGE
        weights = np.clip(needed - REGISTER_WEIGHT_OFFSET, least, most) / most
        tile = self._table.tiles[:, _TILE_PER_WARP]
        return self._regress(tile, REGISTER_SLOPE, [row for row, _ in known], needed, weights)

    def spill_probability(self, max_registers: int) -> Floats:
        tiles = self._table.tiles
        needed = self.registers()
        probability = np.zeros(len(tiles))
        if needed is not None:
            limit = np.minimum(max_registers, REGISTERS_PER_LANE / 2 ** tiles[:, _WARPS])
            available = np.log2(np.maximum(limit - BASE_REGISTERS, MIN_TILE_REGISTERS))
            probability = normal_cdf((needed.mean - available) / needed.std)
        for row, trial in self._observed:
            if trial.spills is not None:
                probability[row] = float(trial.spills > 0)
        return probability

    def overflow_probability(self) -> Floats:
        """The probability of needing too much shared memory, whose limit lies between what fitted and what did not."""
        tiles = self._table.tiles
        known = [(row, trial) for row, trial in self._observed if trial.shared_bytes]
        over = [math.log2(t.shared_bytes or 1) for _, t in known if _overflows(t)]
        if not over:
            return np.zeros(len(tiles))
        sizes = np.log2([trial.shared_bytes or 1 for _, trial in known])
        limit = (min(over) + max(sizes[sizes < min(over)], default=min(over) - 1)) / 2
        tile = tiles[:, _TILE_PER_WARP] + tiles[:, _WARPS]
        needed = self._regress(tile, SHARED_MEMORY_SLOPE, [row for row, _ in known], sizes, np.ones(len(sizes)))
        return normal_cdf((needed.mean - limit) / needed.std)

    def _regress(self, tile: Floats, slope: float, rows: list[int], targets: Floats, weights: Floats) -> Estimate:
        """Weighted ridge regression of what the guess `slope * tile` leaves unexplained."""
        basis = np.column_stack([tile, self._table.logs])
        guess = slope * tile
        errors = targets - guess[rows]
        level = np.average(errors, weights=weights)
        centre = np.average(basis[rows], axis=0, weights=weights)
        known = basis[rows] - centre
        gram = known.T @ (known * weights[:, None]) + RIDGE * np.eye(basis.shape[1])
        slopes = np.linalg.solve(gram, known.T @ (weights * (errors - level)))
        residuals = errors - level - known @ slopes
        std = math.sqrt((weights @ residuals**2 + PSEUDO_RESIDUALS) / (weights.sum() + PSEUDO_RESIDUALS))
        return Estimate(guess + level + (basis - centre) @ slopes, std)
