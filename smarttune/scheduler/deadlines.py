"""How long a compilation or a launch may take, and whether a compilation is worth its time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from smarttune.core.config import Config
from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Trial
from smarttune.search.search import Search

# Any config may take this many times what the leaders took to compile.
LEAST_FACTOR = 3.0
# A promising one may take longer: one more time for each such share of the leader's time that it is expected to save.
GAIN_PER_FACTOR = 0.0005
MOST_FACTOR = 20.0
# A kill costs a new worker, so it saves nothing on compilations shorter than that.
LEAST_SECONDS = 0.5
# A killed config is tried again only with at least this many times as long.
RETRY_FACTOR = 2.0

# Without `run_timeout`: the limit for one launch before there is a leader, and afterwards.
FIRST_RUN_SECONDS = 60.0
LEAST_RUN_SECONDS, RUN_FACTOR = 5.0, 100.0
# A kernel that waits for a peer never ends on copies. Where another tuner stands by, it gets these few tries.
FALLBACK_RUN_SECONDS, FALLBACK_TRIES = 3.0, 3


@dataclass(frozen=True)
class Payback:
    calls: float
    is_compiled: Callable[[Config], bool]
    # The time of another implementation, which is there to be used.
    rival_ms: float | None = None
    # How many valid configs are needed before the fastest is believed.
    least_results: int = 1

    def could_save(self, ranking: Sequence[Trial] = ()) -> float:
        """Seconds. Nothing is known of a config before it has run, so this is all the time that the calls take now."""
        own = ranking[0].ms if len(ranking) >= self.least_results else None
        return self.calls * min(self.rival_ms or math.inf, own or math.inf) / 1e3

    def objection(self, compile_s: float, ranking: Sequence[Trial] = ()) -> str | None:
        if compile_s <= self.could_save(ranking):
            return None
        return f"predicted to compile for {compile_s:.3g} s, and {self.explain(ranking)}"

    def explain(self, ranking: Sequence[Trial]) -> str:
        return f"it could save at most {self.could_save(ranking):.3g} s over {self.calls:,.0f} expected calls"


class Deadlines:
    """Deadlines move with every result, and apply to compilations that are already running."""

    def __init__(self, search: Search, settings: Settings, payback: Payback | None = None) -> None:
        self._search, self._settings, self._payback = search, settings, payback

    def compile_seconds(self, trial: Trial) -> float:
        search = self._search
        gain = None if search.is_exhaustive or search.is_contender(trial) else search.expected_improvement(trial)
        factor = MOST_FACTOR if gain is None else min(max(gain / GAIN_PER_FACTOR, LEAST_FACTOR), MOST_FACTOR)
        if trial.built:
            return self._settings.compile_timeout
        return min(self._scaled(factor), self._paying_seconds() if self._must_pay(trial) else math.inf)

    def soonest_kill(self) -> float:
        return min(self._scaled(LEAST_FACTOR), self._paying_seconds())

    def is_absolute(self, seconds: float) -> bool:
        return seconds >= self._settings.compile_timeout

    def explain_kill(self, seconds: float) -> str:
        limit = "compile_timeout" if self.is_absolute(seconds) else "far longer than the leading configs took"
        if self._payback and seconds >= self._paying_seconds():
            limit = self._payback.explain(self._search.ranking())
        return f"killed after {seconds:.3g} s of compiling ({limit})"

    def cannot_pay(self, trial: Trial) -> str | None:
        """Why the config is not worth compiling, if `expected_calls` says so."""
        if self._payback is None or not self._must_pay(trial):
            return None
        return self._payback.objection(self._search.predicted_compile_s(trial), self._search.ranking())

    def is_affordable(self, trial: Trial) -> bool:
        """Whether the config is expected to compile before its deadline. If not, it is deferred."""
        search, allowed = self._search, self.compile_seconds(trial)
        in_vain = search.killed_after(trial)
        # Until there are leaders, the deadline is the longest, and would be cut short once they are known.
        is_too_soon = not (search.ranking() or search.is_exhaustive or search.is_exhausted())
        if in_vain and (allowed < RETRY_FACTOR * in_vain or is_too_soon):
            return False
        if self.cannot_pay(trial):
            return False
        if self.is_absolute(self._scaled(LEAST_FACTOR)) or search.has_binary(trial):
            return True
        return search.predicted_compile_s(trial) <= allowed

    def run_seconds(self) -> float:
        if self._settings.run_timeout is not None:
            return self._settings.run_timeout
        leaders = self._search.ranking()
        if not leaders:
            return FALLBACK_RUN_SECONDS if self._settings.has_fallback else FIRST_RUN_SECONDS
        return max(RUN_FACTOR * (leaders[0].ms or 0.0) / 1e3, LEAST_RUN_SECONDS)

    def never_ends(self) -> bool:
        """Whether the kernel should be left to the tuner that stands by."""
        if not self._settings.has_fallback or self._search.ranking():
            return False
        return sum(trial.status is Status.RUN_TIMEOUT for trial in self._search.trials) >= FALLBACK_TRIES

    def _must_pay(self, trial: Trial) -> bool:
        return self._payback is not None and not (trial.built or self._payback.is_compiled(trial.config))

    def _paying_seconds(self) -> float:
        return max(self._payback.could_save(self._search.ranking()), LEAST_SECONDS) if self._payback else math.inf

    def _scaled(self, factor: float) -> float:
        search, limit = self._search, self._settings.compile_timeout
        # The author of a list chose every entry. And if nothing cheap works, the expensive ones are all that is left.
        if search.is_exhaustive or (search.is_exhausted() and not search.ranking()):
            return limit
        usual = search.usual_compile_s()
        return limit if usual is None else min(max(usual * factor, LEAST_SECONDS), limit)
