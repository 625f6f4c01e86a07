"""Which configs of a list are compiled last, and when the times so far say that one of them cannot win.

A config's predicted compile time grows with the elements that each thread holds, and so do its registers. As that
number rises, a kernel gets faster up to a point, and then slower. A config well beyond that point is dropped. Its
cost is always its prediction, which does not depend on the host. Measured compile times pick out losers less well.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from smarttune.core.config import Config
from smarttune.core.trial import Trial

# A longer list has only the prior of its configs' values, since predictions from the source cost time.
LONGEST_LIST = 64
# Nothing is dropped until so many configs have been timed.
MIN_RESULTS = 3
# Up to this prediction a config is no outlier. A matmul's best tiles are just below.
QUICK_COMPILE_S = 0.6
# An outlier costs this many medians, and a dropped config this many times the leader.
COSTLIER = 1.25
# The leader is the costliest config that runs for at most this many times the best time.
AS_FAST = 1.03
# A config that costs this many times the leader shows that the times rise again.
PAST_THE_BEST = 1.1
# Up to this many times the leader, a config is dropped only if a neighbour is timed.
FAR_COSTLIER = 3.0
# Any config that costs SPILL_RATIO times the leader is dropped once a cheaper one spills and runs SLOWER than the best.
SPILL_RATIO = 1.5
SLOWER = 1.1
# Other costlier configs may compile for this many times what the leader took, and for at least so many seconds.
OVERRUN = 1.5
MIN_OVERRUN_S = 1.0


def outliers(seconds: Sequence[float]) -> list[bool]:
    """Which configs of one list a search defers, given their predicted seconds."""
    limit = max(COSTLIER * statistics.median(seconds), QUICK_COMPILE_S) if seconds else 0.0
    return [each > limit for each in seconds]


class Limit(NamedTuple):
    """How long a config may compile before it is dropped, and why no longer."""

    seconds: float = math.inf
    reason: str = ""


class Pruner:
    """The rule for dropping the configs of one list."""

    def __init__(self, predicted: Mapping[str, float]) -> None:
        """`predicted` has the seconds of every config, by its key."""
        self._predicted = predicted
        self._outliers = dict(zip(predicted, outliers(list(predicted.values())), strict=True))

    def is_outlier(self, key: str) -> bool:
        return self._outliers[key]

    def limit(self, trial: Trial, ranking: Sequence[Trial]) -> Limit:
        """`ranking` has the valid configs so far, the fastest first."""
        if len(ranking) < MIN_RESULTS:
            return Limit()
        best = ranking[0]
        best_ms = best.ms or 0.0
        # Of the configs that are about as fast as the best, the costliest shows how far the good ones reach.
        leader = max((each for each in ranking if (each.ms or 0.0) <= AS_FAST * best_ms), key=self._cost)
        cost = self._cost(trial)
        ratio = cost / self._cost(leader)
        if ratio <= COSTLIER:
            return Limit()
        cheaper = [each for each in ranking if self._cost(each) < cost]
        # Where the configs differ in many ways at once, their times say little about each other.
        if ratio <= FAR_COSTLIER and not any(_are_neighbours(each.config, trial.config) for each in cheaper):
            return Limit()
        why = f"predicted to compile {ratio:.1f} times as long as the fastest configs"
        beyond = [each for each in cheaper if self._cost(each) > PAST_THE_BEST * self._cost(leader)]
        if self.is_outlier(trial.key) and beyond:
            return Limit(0.0, f"{why}, and those in between run slower")
        slower = (each for each in beyond if (each.ms or 0.0) > SLOWER * best_ms)
        if ratio > SPILL_RATIO and any((each.spills or 0) > (best.spills or 0) for each in slower):
            return Limit(0.0, f"{why}, and one in between spills registers and runs slower")
        if cost <= QUICK_COMPILE_S:
            return Limit()
        leader_s = self._cost(leader) if leader.cached else leader.compile_s or 0.0
        seconds = max(OVERRUN * leader_s, MIN_OVERRUN_S)
        return Limit(seconds, f"{why}, and still compiling after {seconds:.2g} s")

    def _cost(self, trial: Trial) -> float:
        return self._predicted[trial.key]


def _are_neighbours(first: Config, second: Config) -> bool:
    """Whether they differ in at most one parameter, besides the number of stages."""
    return sum(first.get(name) != second.get(name) for name in {*first, *second} - {"num_stages"}) <= 1
