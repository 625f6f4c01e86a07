"""The compile workers: what each is doing, and killing those that are past their deadline."""

import math

from smarttune.core.backend import Backend, Failure
from smarttune.core.errors import TuningError
from smarttune.core.timeline import Span
from smarttune.core.trial import Status, Trial
from smarttune.scheduler.deadlines import Deadlines
from smarttune.scheduler.recorder import TrialRecorder
from smarttune.workers.interface import Slot, Workers


class CompileQueue:
    """The compilations that one search has running, each with its worker and its start time."""

    def __init__(self, backend: Backend, workers: Workers, recorder: TrialRecorder, deadlines: Deadlines) -> None:
        self._backend, self._workers, self._recorder, self._deadlines = backend, workers, recorder, deadlines
        self._jobs: dict[Slot, tuple[Trial, float]] = {}
        # When a deadline must next be looked at.
        self.next_check = math.inf

    @property
    def running(self) -> list[Trial]:
        return [trial for trial, _ in self._jobs.values()]

    def idle_slot(self) -> Slot | None:
        return next((slot for slot in self._workers.compilers if slot not in self._jobs and slot.ready()), None)

    def start(self, slot: Slot, trial: Trial) -> None:
        self._recorder.started(trial)
        task = self._backend.compile_task(trial.config)
        if isinstance(task, Failure):
            self._recorder.failed(trial, task)
        else:
            self._jobs[slot] = trial, self._workers.now()
            self.next_check = min(self.next_check, self._workers.now() + self._deadlines.soonest_kill())
            slot.submit(task)

    def collect(self) -> list[Trial]:
        """The trials that now have a binary."""
        built = []
        for slot in list(self._jobs):
            done = slot.poll()
            if done is None:
                continue
            if not done.started:
                raise TuningError(done.crash)
            answer = done.answer if done.crash is None else Failure(Status.COMPILE_ERROR, done.crash)
            trial, seconds = self._end(slot, "failed" if isinstance(answer, Failure) else "ok")
            if isinstance(answer, Failure):
                trial.compile_s = seconds
                self._recorder.failed(trial, answer)
            else:
                self._recorder.compiled(trial, answer)
                built.append(trial)
        return built

    def kill_overdue(self) -> list[Trial]:
        killed = []
        self.next_check, soonest = math.inf, self._deadlines.soonest_kill()
        for slot, (trial, began) in list(self._jobs.items()):
            # A trial's own deadline takes time to predict, so the earliest possible one stands in until it is reached.
            allowed = soonest if self._workers.now() < began + soonest else self._deadlines.compile_seconds(trial)
            if self._workers.now() < began + allowed:
                self.next_check = min(self.next_check, began + allowed)
                continue
            slot.kill()
            _, seconds = self._end(slot, "killed")
            self._recorder.killed(trial, seconds, self._deadlines.explain_kill(seconds))
            if self._deadlines.is_absolute(seconds):
                self._recorder.announce(trial)
            killed.append(trial)
        return killed

    def abandon(self) -> None:
        for slot in list(self._jobs):
            slot.kill()
            trial, seconds = self._end(slot, "abandoned")
            if trial.status is Status.SKIPPED:
                trial.compile_s = seconds
            self._recorder.skipped(trial, "the search ended while it was compiling")

    def _end(self, slot: Slot, outcome: str) -> tuple[Trial, float]:
        trial, began = self._jobs.pop(slot)
        trial.start_s, trial.end_s = began, self._workers.now()
        self._recorder.spans.append(Span(self._workers.compilers.index(slot), began, trial.end_s, outcome))
        return trial, trial.end_s - began
