"""Keeping the trials, the search and the vote up to date with what the workers answer."""

import math
from collections.abc import Callable, Mapping

from smarttune.core.backend import Compiled, CompiledConfig, Failure, Measurement
from smarttune.core.host import is_host_trouble
from smarttune.core.trial import Span, Status, Trial
from smarttune.engine.vote import OutputVote, Verdict, lost_dispute
from smarttune.search.search import Search


class TrialRecorder:
    """Writes each event into its trial, and announces the trial once its result is final."""

    def __init__(self, search: Search, vote: OutputVote, on_result: Callable[[Trial], None]) -> None:
        self._search = search
        self.vote = vote
        self._on_result = on_result
        self.binaries: dict[Trial, Mapping[str, object]] = {}
        # The status that was last announced, or found in the study.
        self._announced = {trial: trial.status for trial in search.trials}
        self._provisional: list[Trial] = []  # Timed trials that the vote may still reject.
        self._decisions = 0  # How many of the vote's decisions have been applied.
        self._unreported: list[Trial] = []
        self._readings: dict[str, float] = {}  # By program.
        self._accepted: dict[str, Trial] = {}  # By program: the first trial whose output passed for good.
        self.spans: list[Span] = []

    @property
    def comes_in_rounds(self) -> bool:
        return self._search.is_planned or self._search.works_in_rounds

    @property
    def best_ms(self) -> float:
        """The best time of a config whose output has passed for good."""
        final = (trial.ms for trial in self._search.ranking() if trial.ms and trial not in self._provisional)
        return next(final, math.inf)

    def compiled_config(self, trial: Trial) -> CompiledConfig:
        return CompiledConfig(trial.config, self.binaries[trial])

    def started(self, trial: Trial) -> None:
        trial.had_host_trouble = False
        self._search.started(trial)
        self.vote.add_voter(trial)

    def compiled(self, trial: Trial, answer: Compiled) -> None:
        self.binaries[trial] = answer.binary
        trial.program = answer.program
        if not trial.built:
            trial.status = Status.SKIPPED
            trial.error = None
            trial.built = True
            trial.compile_s = answer.seconds
            trial.cached = answer.cached
            trial.shared_bytes = answer.shared_bytes
            trial.registers = answer.registers
            trial.spills = answer.spills
            self._search.compiled(trial)

    def killed(self, trial: Trial, seconds: float, reason: str) -> None:
        """A kill is not announced here, since the config may be tried again with a longer deadline."""
        trial.fail(Status.COMPILE_TIMEOUT, reason)
        trial.compile_s = seconds
        trial.built = False
        trial.cached = False
        trial.reading_ms = None
        self._search.compiled(trial)
        self._leave(trial)

    def skipped(self, trial: Trial, reason: str) -> None:
        """A trial keeps any result that it has from before."""
        if trial.status is Status.SKIPPED:
            trial.error = reason
        self._leave(trial)

    def failed(self, trial: Trial, failure: Failure) -> None:
        trial.had_host_trouble = is_host_trouble(failure.error)
        trial.exception = failure.exception
        trial.fail(Status.SKIPPED if trial.had_host_trouble else failure.status, failure.error)
        trial.reading_ms = None
        trial.shared_bytes = failure.shared_bytes or trial.shared_bytes
        self._leave(trial)
        if not trial.had_host_trouble:
            self.announce(trial)

    def rejected(self, trial: Trial, verdict: Verdict) -> None:
        trial.fail(Status.WRONG_RESULT, verdict.reason)
        trial.differing = verdict.outputs
        self._search.ended(trial)
        self.announce(trial)

    def reinstated(self, trial: Trial) -> None:
        trial.status = Status.OK
        trial.error = None
        trial.ms = trial.reading_ms
        trial.differing = tuple(self.vote.unstable)
        self._search.ended(trial)
        self.announce(trial)

    def timed(self, trial: Trial, measurement: Measurement) -> None:
        # A resumed trial is launched only for its output. It keeps its time, so the search goes on where it stopped.
        trial.reading_ms = trial.reading_ms or measurement.ms
        if trial.program is not None:
            # Noise between equal programs would pass for progress, and for an effect of their parameters.
            trial.reading_ms = self._readings.setdefault(trial.program, trial.reading_ms)
        trial.status = Status.OK
        trial.error = None
        trial.ms = trial.reading_ms
        trial.differing = ()
        trial.needs_vote = not measurement.needs_no_vote
        self.vote.record(trial, measurement)
        self._provisional.append(trial)
        self._search.ended(trial)

    def share_result(self, trial: Trial, now: float) -> bool:
        """Give the trial the result of an equal program that has passed, if there is one. That saves its launch.

        Like a resumed trial, it then has a time and no output, and is launched after all if it is among the fastest.
        """
        equal = self._accepted.get(trial.program) if trial.program else None
        if equal is None or equal.status is not Status.OK or trial.reading_ms:
            return False
        trial.status = Status.OK
        trial.error = None
        trial.timed_s = now
        trial.ms = trial.reading_ms = equal.ms
        self._leave(trial)
        self.announce(trial)
        return True

    def judge(self, *, more_voters: bool) -> None:
        """Apply the vote's verdicts so far."""
        self.vote.close_if_decided(more_to_come=more_voters)
        if self._decisions != self.vote.decisions and not self.vote.is_open:
            self._decisions = self.vote.decisions
            for trial in filter(lost_dispute, self._search.trials):
                if self.vote.has_output(trial) and self.vote.verdict(trial) is None:
                    self.reinstated(trial)
                    self._provisional.append(trial)
        for trial in list(self._provisional):
            verdict = self.vote.verdict(trial) if trial.status is Status.OK else None
            if verdict is not None:
                self.rejected(trial, verdict)
            if trial.status is not Status.OK or self.vote.is_final(trial):
                self._provisional.remove(trial)
                if trial.program is not None and trial.status is Status.OK:
                    self._accepted.setdefault(trial.program, trial)
                if not trial.had_host_trouble:
                    self.announce(trial)
            elif self.vote.is_proven(trial):
                self.announce(trial)

    def close(self) -> None:
        """Close the vote, and announce every trial that has not been announced yet."""
        self.vote.close()
        self.judge(more_voters=False)
        for trial in self._search.trials:
            self.announce(trial)
        self.report()

    def report(self) -> None:
        """Pass the announced trials to `on_result`. That takes time, so it waits until the GPU has work."""
        while self._unreported:
            self._on_result(self._unreported.pop(0))

    def announce(self, trial: Trial) -> None:
        if self._announced.get(trial) is not trial.status:
            if trial not in self._announced:
                self._search.tell(trial)
            self._announced[trial] = trial.status
            if trial not in self._unreported:
                self._unreported.append(trial)

    def _leave(self, trial: Trial) -> None:
        self.vote.remove_voter(trial)
        self._search.ended(trial)
