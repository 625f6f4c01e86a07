"""How long a compilation or a launch may take, and whether a compilation is worth its time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from smarttune.core.config import Config
from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Trial

if TYPE_CHECKING:
    from smarttune.search.search import Search

# Without `run_timeout`, one launch may take this long until a config has been timed.
FIRST_RUN_SECONDS = 60.0
# After that, it may take this many seconds or this many times the best time so far, whichever is longer.
MIN_RUN_SECONDS = 5.0
RUN_FACTOR = 100.0
# A kernel that waits for another GPU never ends on copied tensors. With a fallback tuner, it gets a few short tries.
FALLBACK_RUN_SECONDS = 3.0
FALLBACK_TRIES = 3
# A compilation may take at least this many times as long as those of the top configs.
MIN_DEADLINE_FACTOR = 3.0
# A kill saves too little on a shorter compilation.
MIN_DEADLINE_S = 0.5
# A killed config is tried again only with a deadline this many times as long.
RETRY_FACTOR = 2.0


@dataclass(frozen=True)
class Payback:
    """Weighs a compilation against the time that a faster config could save over the expected calls."""

    calls: float
    is_compiled: Callable[[Config], bool]
    rival_ms: float | None = None  # The time of another implementation that could be used instead.
    min_results: int = 1  # How many valid configs are needed before the best time so far is trusted.

    def could_save(self, ranking: Sequence[Trial] = ()) -> float:
        """The seconds that all calls take at the best time so far. No config can save more than that."""
        own = ranking[0].ms if len(ranking) >= self.min_results else None
        return self.calls * min(self.rival_ms or math.inf, own or math.inf) / 1e3

    def objection(self, compile_s: float, ranking: Sequence[Trial] = ()) -> str | None:
        if compile_s <= self.could_save(ranking):
            return None
        return f"predicted to compile for {compile_s:.3g} s, and {self.explain(ranking)}"

    def explain(self, ranking: Sequence[Trial]) -> str:
        return f"it could save at most {self.could_save(ranking):.3g} s over {self.calls:,.0f} expected calls"


class Deadlines:
    """The time limits of a search. They move with every result, and apply to compilations that are already running."""

    def __init__(self, search: "Search", settings: Settings, payback: Payback | None = None) -> None:
        self._search = search
        self._settings = settings
        self._payback = payback
        self._constants = search.constants
        self.longest_compile_seconds = settings.compile_timeout

    def compile_seconds(self, trial: Trial) -> float:
        search = self._search
        constants = self._constants
        gets_the_most = search.is_exhaustive or search.is_likely_finalist(trial)
        improvement = None if gets_the_most else search.expected_improvement(trial)
        earned = math.inf if improvement is None else improvement / constants.improvement_per_factor
        factor = min(max(earned, MIN_DEADLINE_FACTOR), constants.max_deadline_factor)
        if trial.built or search.is_prescribed(trial):
            return self._settings.compile_timeout
        return min(self._scaled(factor), self._paying_seconds() if self._must_pay(trial) else math.inf)

    def soonest_kill(self) -> float:
        return min(self._scaled(MIN_DEADLINE_FACTOR), self._paying_seconds())

    def is_absolute(self, seconds: float) -> bool:
        return seconds >= self._settings.compile_timeout

    def explain_kill(self, seconds: float) -> str:
        limit = "compile_timeout" if self.is_absolute(seconds) else "far longer than the fastest configs took"
        if self._payback and seconds >= self._paying_seconds():
            limit = self._payback.explain(self._search.ranking())
        return f"killed after {seconds:.3g} s of compiling ({limit})"

    def cannot_pay(self, trial: Trial) -> str | None:
        """Why the config is not worth compiling, if `expected_calls` says so."""
        if self._payback is None or not self._must_pay(trial):
            return None
        return self._payback.objection(self._search.predicted_compile_s(trial), self._search.ranking())

    def may_retry(self, trial: Trial, killed_after: float) -> bool:
        return self.compile_seconds(trial) >= RETRY_FACTOR * killed_after

    def is_affordable(self, trial: Trial) -> bool:
        """Whether the config is expected to compile before its deadline. If not, it is deferred."""
        search = self._search
        killed_after = self._search.killed_after(trial)
        # Until a config has been timed, the deadline is at its longest. A retry would be killed when it shrinks.
        is_too_soon = not (search.ranking() or search.is_exhaustive or search.is_exhausted())
        if killed_after and (is_too_soon or not self.may_retry(trial, killed_after)):
            return False
        if self.cannot_pay(trial):
            return False
        if self.is_absolute(self._scaled(MIN_DEADLINE_FACTOR)) or search.has_binary(trial):
            return True
        return search.predicted_compile_s(trial) <= self.compile_seconds(trial)

    def run_seconds(self) -> float:
        if self._settings.run_timeout is not None:
            return self._settings.run_timeout
        ranking = self._search.ranking()
        if not ranking:
            return FALLBACK_RUN_SECONDS if self._settings.has_fallback else FIRST_RUN_SECONDS
        return max(RUN_FACTOR * (ranking[0].ms or 0.0) / 1e3, MIN_RUN_SECONDS)

    def should_fall_back(self) -> bool:
        """Whether the kernel should be left as it is, because its baseline has failed or it keeps timing out."""
        if self._settings.needs_baseline:
            return any(t.is_baseline and t.status not in (Status.OK, Status.SKIPPED) for t in self._search.trials)
        if not self._settings.has_fallback or self._search.ranking():
            return False
        return sum(trial.status is Status.RUN_TIMEOUT for trial in self._search.trials) >= FALLBACK_TRIES

    def _must_pay(self, trial: Trial) -> bool:
        return self._payback is not None and not (trial.built or self._payback.is_compiled(trial.config))

    def _paying_seconds(self) -> float:
        could_save = self._payback.could_save(self._search.ranking()) if self._payback else math.inf
        return max(could_save, MIN_DEADLINE_S)

    def _scaled(self, factor: float) -> float:
        search = self._search
        limit = self._settings.compile_timeout
        if self._constants.fixed_deadline_s is not None:
            return self._constants.fixed_deadline_s
        # Every entry of a short list was chosen on purpose. And if nothing cheap works, only slow compilations remain.
        if search.is_exhaustive or (search.is_exhausted() and not search.ranking()):
            return limit
        usual = search.usual_compile_s()
        return limit if usual is None else min(max(usual * factor, MIN_DEADLINE_S), limit)
