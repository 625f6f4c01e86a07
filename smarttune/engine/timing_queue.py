"""The GPU's side of a search: one launch at a time, a new worker after each crash, the repeat check and the finals."""

import math
from collections.abc import Sequence
from typing import Any

from smarttune.core.backend import Backend, CompiledConfig, Failure, Incomplete, Measurement, Task, Timing
from smarttune.core.errors import RunTimeout
from smarttune.core.trial import FAULTS, GPU_LANE, Span, Status, Trial
from smarttune.engine.deadlines import Deadlines
from smarttune.engine.recorder import TrialRecorder
from smarttune.engine.vote import Verdict, lost_dispute
from smarttune.search.search import Search
from smarttune.workers.interface import Steps, Workers

# A worker enforces the limit on each launch itself. These bound a whole task, in case the worker cannot.
SPARE_SECONDS = 120.0
LAUNCHES_PER_CONFIG = 5
# If so many programs in a row give another output on each launch, the cause is taken to be the kernel.
MAX_UNSTABLE = 20


class TimingQueue:
    """The compiled configs that wait for the GPU, and the one task that the timing worker is running."""

    def __init__(self, backend: Backend, workers: Workers, recorder: TrialRecorder, deadlines: Deadlines) -> None:
        self._backend = backend
        self._workers = workers
        self._recorder = recorder
        self._deadlines = deadlines
        self._slot = workers.timer
        self.queue: list[Trial] = []
        self.running: Trial | None = None
        # Whether the timing worker has loaded this search's copies.
        self.is_open = False
        self._limit = self._began = 0.0
        self._failed_opens = self._configs = 0
        self._task: Task | None = None
        # When the task in the worker is given up, or infinity if there is none.
        self.deadline = math.inf

    @property
    def busy(self) -> bool:
        return self.deadline < math.inf

    def can_start(self) -> bool:
        """Whether a trial could start now. If the worker lacks this search's copies, it begins to load them."""
        if self.busy or not self._slot.ready():
            return False
        if self._slot.was_evicted:
            self.is_open = self._slot.was_evicted = False
        if not self.is_open:
            self._submit(self._backend.open_task(), 0)
        return self.is_open

    def start(self, trial: Trial) -> None:
        self.queue.remove(trial)
        self.running, self._limit = trial, self._deadlines.run_seconds()
        compiled = self._recorder.compiled_config(trial)
        references = self._references()
        self._submit(self._backend.time_task(compiled, references, self._limit), 1 + len(references))

    def collect(self) -> tuple[Trial, Incomplete] | None:
        """Record the worker's answer, if there is one. Gives a trial that turned out to lack something."""
        ended, answer = self._poll()
        if not ended:
            return None
        trial, self.running = self.running, None
        if trial is None:
            self.is_open = answer is None
            # A worker that died may have been killed from outside, so a second one gets its chance.
            self._failed_opens = 0 if answer is None else self._failed_opens + (1 if answer.fatal else 2)
            if self._failed_opens >= 2:
                self._backend.cannot_open(answer.error)
        elif isinstance(answer, Failure):
            self._note("killed" if answer.fatal else "failed")
            self._fail(trial, answer)
        elif isinstance(answer, Incomplete):
            self._note("ok")
            return trial, answer
        else:
            self._note("ok")
            trial.timed_s = self._workers.now()
            self._recorder.timed(trial, answer)
        return None

    def repeat(self, trial: Trial) -> Steps[Measurement | None]:
        """Check several launches of a finalist. None if one of them failed, and the config is then marked so."""
        yield from self._wait_until_open()
        references = self._references()
        task = self._backend.repeat_task(self._recorder.compiled_config(trial), references, self._limit)
        if task is None:
            return Measurement(0.0)
        answer: Measurement | Failure = yield from self._finish(task, 2 + len(references))
        self._note("finals")
        if isinstance(answer, Failure):
            self._fail(trial, answer)
            return None
        return answer

    def finals(self, finalists: Sequence[Trial]) -> Steps[bool]:
        """Time them in turns, and say whether all succeeded. One that does not is marked as failed."""
        answer = yield from self._time_in_turns(finalists)
        if not isinstance(answer, Failure):
            for trial, timing in zip(finalists, answer, strict=True):
                trial.final_ms, trial.noise_ms, trial.timed_by = timing
            return True
        # One of them fails only now and then. Timing each alone shows which.
        for trial in finalists:
            alone = answer if len(finalists) == 1 else (yield from self._time_in_turns([trial]))
            if isinstance(alone, Failure):
                self._fail(trial, alone)
                return False
            trial.final_ms, trial.noise_ms, trial.timed_by = alone[0]
        return True

    def close(self) -> Steps[None]:
        """Free the copies."""
        if not self.is_open:
            self._slot.kill()
            return
        while not self._slot.ready():
            yield from self._workers.wait(self._workers.now() + 1.0)
        yield from self._finish(self._backend.close_task(), 0)

    def _references(self) -> list[CompiledConfig]:
        return [self._recorder.compiled_config(reference) for reference in self._recorder.vote.references]

    def _wait_until_open(self) -> Steps[None]:
        while not self.can_start():
            yield from self._workers.wait(min(self.deadline, self._workers.now() + 1.0))
            self.collect()
        self._limit = self._deadlines.run_seconds()

    def _time_in_turns(self, finalists: Sequence[Trial]) -> Steps[list[Timing] | Failure]:
        yield from self._wait_until_open()
        compiled = [self._recorder.compiled_config(trial) for trial in finalists]
        task = self._backend.finals_task(compiled, self._limit)
        answer: list[Timing] | Failure = yield from self._finish(task, len(finalists))
        self._note("finals")
        return answer

    def _note(self, outcome: str) -> None:
        spans = self._recorder.spans
        began = self._began
        if outcome == "finals" and spans and spans[-1].outcome == "finals":
            began = spans.pop().start_s
        spans.append(Span(GPU_LANE, began, self._workers.now(), outcome))

    def _finish(self, task: Task, configs: int) -> Steps[Any]:
        self._submit(task, configs)
        while True:
            ended, answer = self._poll()
            if ended:
                return answer
            yield from self._workers.wait(self.deadline)

    def _submit(self, task: Task, configs: int) -> None:
        self._began = self._workers.now()
        self._task = task
        self._configs = configs
        self._slot.submit(task)
        self.deadline = self._workers.now() + SPARE_SECONDS + LAUNCHES_PER_CONFIG * configs * self._limit

    def _poll(self) -> tuple[bool, Any]:
        done = self._slot.poll() if self.busy else None
        answer: Any
        if done is not None and done.by_alarm:
            answer = Failure(Status.RUN_TIMEOUT, str(RunTimeout(self._limit)), fatal=True)
        elif done is not None:
            answer = done.answer if done.crash is None else Failure(Status.LAUNCH_ERROR, done.crash, fatal=True)
        elif self._workers.now() >= self.deadline:
            answer = Failure(Status.RUN_TIMEOUT, "the timing worker stopped answering", fatal=True)
        else:
            return False, None
        self.deadline = math.inf
        assert self._task is not None
        is_fatal = isinstance(answer, Failure) and answer.fatal
        if complete := self._task.otherwise if isinstance(answer, Failure) else self._task.then:
            answer = complete(answer)
        if is_fatal or (isinstance(answer, Failure | Incomplete) and answer.fatal):
            self._slot.kill()
            self.is_open = False
        if isinstance(answer, Task):
            began = self._began
            self._submit(answer, self._configs)
            self._began = began
            return False, None
        return True, answer

    def _fail(self, trial: Trial, failure: Failure) -> None:
        trial.run_limit_s = self._limit if failure.status is Status.RUN_TIMEOUT else None
        self._recorder.failed(trial, failure)


class RepeatCheck:
    """The check that rejects finalists whose outputs change from launch to launch.

    If every config's do, none is better than another, so the baseline or the list's first config is kept.
    """

    def __init__(self, search: Search, timing: TimingQueue, recorder: TrialRecorder) -> None:
        self._search = search
        self._timing = timing
        self._recorder = recorder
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
        vote = self._recorder.vote
        unchecked = list(self._search.ranking())
        outputs = {name for verdict in self._unstable.values() for name in verdict.outputs}
        kept = vote.keep_one([*self._unstable, *filter(vote.has_output, unchecked)], outputs)
        self._recorder.reinstated(kept)
        for trial in (*self._unstable, *unchecked):
            if trial is not kept and (verdict := vote.verdict(trial)) is not None:
                self._recorder.rejected(trial, verdict)
        self._unstable.clear()
