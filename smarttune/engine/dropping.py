"""Dropping the configs of a list that cannot win, before or while they compile, and taking them back."""

import math

from smarttune.core.trial import Status, Trial
from smarttune.engine.call import Call
from smarttune.engine.compile_queue import CompileQueue
from smarttune.engine.recorder import TrialRecorder
from smarttune.search.pruning import Limit
from smarttune.search.search import Search


class Dropper:
    """Applies the search's pruning rule, as long as the vote can do without the configs that it drops."""

    def __init__(self, search: Search, call: Call, compiling: CompileQueue, recorder: TrialRecorder) -> None:
        self._search = search
        self._call = call
        self._compiling = compiling
        self._recorder = recorder
        self._vote_allows = False
        self._cached: set[Trial] = set()
        # Each dropped config, with the fastest config at that time.
        self.dropped: dict[Trial, Trial] = {}
        # When a running compilation will reach its limit.
        self.next_check = math.inf

    def review(self, now: float, *, more_voters: bool) -> None:
        """Drop the configs that have compiled for as long as the latest results allow."""
        self._vote_allows = self._recorder.vote.can_spare_voters(more_to_come=more_voters)
        self.next_check = math.inf
        for trial, seconds in self._compiling.unfinished().items():
            limit = self._limit(trial)
            if seconds < limit.seconds:
                self.next_check = min(self.next_check, now + limit.seconds - seconds)
            elif not self._is_cached(trial) and trial in self._compiling.unfinished():
                self._compiling.drop(trial)
                self._record(trial, limit)

    def drop_unstarted(self, trial: Trial) -> bool:
        """Drop a new config if it is not worth starting. Says whether that was so."""
        limit = self._limit(trial)
        if limit.seconds > 0 or self._is_cached(trial):
            return False
        self._record(trial, limit)
        return True

    def take_back(self) -> list[Trial]:
        """The dropped configs that are needed after all, because their rival has failed or the outputs are disputed."""
        allows = self._vote_allows
        needed = [trial for trial, rival in self.dropped.items() if rival.status is not Status.OK or not allows]
        for trial in needed:
            del self.dropped[trial]
        return needed

    def _limit(self, trial: Trial) -> Limit:
        return self._search.pruning_limit(trial) if self._vote_allows and trial not in self._cached else Limit()

    def _is_cached(self, trial: Trial) -> bool:
        if self._search.has_binary(trial) or self._call.is_cached(trial.config):
            self._cached.add(trial)
        return trial in self._cached

    def _record(self, trial: Trial, limit: Limit) -> None:
        self.dropped[trial] = self._search.ranking()[0]
        self._recorder.skipped(trial, f"dropped: {limit.reason}")
