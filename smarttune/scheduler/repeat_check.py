"""Launching each finalist several more times, to find faults that show only now and then."""

from collections.abc import Sequence

from smarttune.core.backend import Failure
from smarttune.core.trial import FAULTS, Status, Trial
from smarttune.scheduler.recorder import TrialRecorder
from smarttune.scheduler.timing_queue import TimingQueue
from smarttune.scheduler.vote import Verdict, lost_dispute
from smarttune.search.search import Search
from smarttune.workers.interface import Steps

# If so many programs in a row give another output on each launch, the cause is taken to be the kernel.
MAX_UNSTABLE = 20


class RepeatCheck:
    """The check that rejects finalists whose outputs change from launch to launch.

    If every config's do, none is better than another, so the baseline or the list's first config is kept.
    """

    def __init__(self, search: Search, timing: TimingQueue, recorder: TrialRecorder) -> None:
        self._search, self._timing, self._recorder = search, timing, recorder
        self._passed: set[Trial] = set()
        self._unstable: dict[Trial, Verdict] = {}

    def all_pass(self, finalists: Sequence[Trial]) -> Steps[bool]:
        for trial in finalists:
            if trial not in self._passed:
                yield from self._check(trial)
        if not self._search.ranking():
            self._recorder.vote.decide_among_losers()
            self._recorder.judge(more_voters=False)
        unstable = {trial.program or trial for trial in self._unstable}
        if unstable and not self._passed and (len(unstable) >= MAX_UNSTABLE or not self._search.ranking()):
            self._keep_one()
        return self._passed.issuperset(finalists)

    def _check(self, trial: Trial) -> Steps[None]:
        if self._fails_with_an_equal(trial):
            return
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

    def _fails_with_an_equal(self, trial: Trial) -> bool:
        """Give the trial the fault of any config that is the same program, so that a race gets no second chance."""
        equals = (each for each in self._search.trials if trial.program and each.program == trial.program)
        faulty = next((each for each in equals if each.status in FAULTS), None)
        # The baseline gives the reference output, so only its own repeats can speak against it.
        if faulty is None or trial.is_baseline or self._recorder.vote.unstable or lost_dispute(faulty):
            return False
        if faulty.status is not Status.WRONG_RESULT:
            trial.run_limit_s = faulty.run_limit_s
            self._recorder.failed(trial, Failure(faulty.status, faulty.error or ""))
            return True
        self._recorder.rejected(trial, verdict := Verdict(faulty.error or "", faulty.differing))
        if faulty in self._unstable:
            self._unstable[trial] = verdict
        return True

    def _keep_one(self) -> None:
        vote, unchecked = self._recorder.vote, list(self._search.ranking())
        outputs = {name for verdict in self._unstable.values() for name in verdict.outputs}
        kept = vote.keep_one([*self._unstable, *filter(vote.has_output, unchecked)], outputs)
        self._recorder.reinstated(kept)
        for trial in (*self._unstable, *unchecked):
            if trial is not kept and (verdict := vote.verdict(trial)) is not None:
                self._recorder.rejected(trial, verdict)
        self._unstable.clear()
