"""How long a compilation or a launch may take."""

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


class Deadlines:
    """Deadlines move with every result, and apply to compilations that are already running."""

    def __init__(self, search: Search, settings: Settings) -> None:
        self._search, self._settings = search, settings

    def compile_seconds(self, trial: Trial) -> float:
        search = self._search
        gain = None if search.in_full or search.is_contender(trial) else search.gain(trial)
        factor = MOST_FACTOR if gain is None else min(max(gain / GAIN_PER_FACTOR, LEAST_FACTOR), MOST_FACTOR)
        return self._settings.compile_timeout if trial.built else self._scaled(factor)

    def soonest_kill(self) -> float:
        return self._scaled(LEAST_FACTOR)

    def is_absolute(self, seconds: float) -> bool:
        return seconds >= self._settings.compile_timeout

    def explain_kill(self, seconds: float) -> str:
        limit = "compile_timeout" if self.is_absolute(seconds) else "far longer than the leading configs took"
        return f"killed after {seconds:.3g} s of compiling ({limit})"

    def is_affordable(self, trial: Trial) -> bool:
        """Whether the config is expected to compile before its deadline. If not, it is deferred."""
        search, allowed = self._search, self.compile_seconds(trial)
        if trial.status is Status.COMPILE_TIMEOUT and allowed < RETRY_FACTOR * (trial.compile_s or 0.0):
            return False
        if self.is_absolute(self.soonest_kill()) or search.has_binary(trial):
            return True
        return search.predicted_compile_s(trial) <= allowed

    def run_seconds(self) -> float:
        if self._settings.run_timeout is not None:
            return self._settings.run_timeout
        leaders = self._search.ranking()
        return max(RUN_FACTOR * (leaders[0].ms or 0.0) / 1e3, LEAST_RUN_SECONDS) if leaders else FIRST_RUN_SECONDS

    def _scaled(self, factor: float) -> float:
        search, limit = self._search, self._settings.compile_timeout
        # The author of a list chose every entry. And if nothing cheap works, the expensive ones are all that is left.
        if search.in_full or (search.is_spent() and not search.ranking()):
            return limit
        usual = search.usual_compile_s()
        return limit if usual is None else min(max(usual * factor, LEAST_SECONDS), limit)
