"""Launching the finalists again and again, because a config with a race may have passed its one check by luck."""

from collections.abc import Sequence

from smarttune.core.trial import Trial
from smarttune.scheduler.recorder import TrialRecorder
from smarttune.scheduler.timing_queue import TimingQueue
from smarttune.scheduler.vote import Verdict
from smarttune.search.search import Search
from smarttune.workers.interface import Steps

# If so many configs in a row give another output on each launch, the cause is taken to be the kernel.
MOST_UNSTABLE = 20


class RepeatCheck:
    """The check that rejects finalists whose outputs change from launch to launch, unless every config's do."""

    def __init__(self, search: Search, timing: TimingQueue, recorder: TrialRecorder) -> None:
        self._search, self._timing, self._recorder = search, timing, recorder
        self._passed: set[Trial] = set()
        self._unstable: dict[Trial, Verdict] = {}

    def all_pass(self, finalists: Sequence[Trial]) -> Steps[bool]:
        for trial in finalists:
            if trial not in self._passed:
                yield from self._check(trial)
        if not self._passed and (len(self._unstable) >= MOST_UNSTABLE or not self._search.ranking()):
            self._stop_checking()
        return self._passed.issuperset(finalists)

    def _check(self, trial: Trial) -> Steps[None]:
        measurement = yield from self._timing.repeat(trial)
        if measurement is None:
            return
        verdict = self._recorder.vote.verdict_on_repeats(measurement)
        if verdict is None:
            self._passed.add(trial)
            return
        self._recorder.rejected(trial, verdict)
        if verdict.outputs and measurement.mismatch is None:
            self._unstable[trial] = verdict

    def _stop_checking(self) -> None:
        vote = self._recorder.vote
        outputs = {name for verdict in self._unstable.values() for name in verdict.outputs}
        vote.unstable = sorted({*vote.unstable, *outputs})
        for trial in self._unstable:
            self._recorder.reinstated(trial)
        self._unstable.clear()
