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
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants


def outliers(seconds: Sequence[float], constants: SearchConstants = DEFAULT_CONSTANTS) -> list[bool]:
    """Which configs of one list a search defers, given their predicted seconds."""
    limit = max(constants.costlier * statistics.median(seconds), constants.quick_compile_s) if seconds else 0.0
    return [each > limit for each in seconds]


class Limit(NamedTuple):
    """How long a config may compile before it is dropped, and why no longer."""

    seconds: float = math.inf
    reason: str = ""


class Pruner:
    """The rule for dropping the configs of one list."""

    def __init__(self, predicted: Mapping[str, float], constants: SearchConstants) -> None:
        """`predicted` has the seconds of every config, by its key."""
        self._predicted = predicted
        self._constants = constants
        self._outliers = dict(zip(predicted, outliers(list(predicted.values()), constants), strict=True))

    def is_outlier(self, key: str) -> bool:
        return self._outliers[key]

    def limit(self, trial: Trial, ranking: Sequence[Trial]) -> Limit:
        """`ranking` has the valid configs so far, the fastest first."""
        constants = self._constants
        if len(ranking) < constants.min_observations:
            return Limit()
        best = ranking[0]
        best_ms = best.ms or 0.0
        # Of the configs that are about as fast as the best, the costliest shows how far the good ones reach.
        leader = max((each for each in ranking if (each.ms or 0.0) <= constants.as_fast * best_ms), key=self._cost)
        cost = self._cost(trial)
        ratio = cost / self._cost(leader)
        if ratio <= constants.costlier:
            return Limit()
        cheaper = [each for each in ranking if self._cost(each) < cost]
        # Where the configs differ in many ways at once, their times say little about each other.
        if ratio <= constants.far_costlier and not any(_are_neighbours(each.config, trial.config) for each in cheaper):
            return Limit()
        why = f"predicted to compile {ratio:.1f} times as long as the fastest configs"
        beyond = [each for each in cheaper if self._cost(each) > constants.past_the_best * self._cost(leader)]
        if self.is_outlier(trial.key) and beyond:
            return Limit(0.0, f"{why}, and those in between run slower")
        slower = (each for each in beyond if (each.ms or 0.0) > constants.top_within * best_ms)
        if ratio > constants.spill_ratio and any((each.spills or 0) > (best.spills or 0) for each in slower):
            return Limit(0.0, f"{why}, and one in between spills registers and runs slower")
        if cost <= constants.quick_compile_s:
            return Limit()
        leader_s = self._cost(leader) if leader.cached else leader.compile_s or 0.0
        seconds = max(constants.overrun * leader_s, constants.min_overrun_s)
        return Limit(seconds, f"{why}, and still compiling after {seconds:.2g} s")

    def _cost(self, trial: Trial) -> float:
        return self._predicted[trial.key]


def _are_neighbours(first: Config, second: Config) -> bool:
    """Whether they differ in at most one parameter, besides the number of stages."""
    return sum(first.get(name) != second.get(name) for name in {*first, *second} - {"num_stages"}) <= 1
