"""The GPU's side of a search: one launch at a time, a new worker after each crash, the repeat check and the finals."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from smarttune.core.backend import CompiledConfig, Failure, Measurement, Needs, Task, Timing, run_until_failure
from smarttune.core.errors import RunTimeout
from smarttune.core.trial import FAULTS, GPU_LANE, Span, Status, Trial
from smarttune.engine.call import Call
from smarttune.engine.deadlines import Deadlines
from smarttune.engine.job import Priority, Steps
from smarttune.engine.recorder import TrialRecorder
from smarttune.engine.turns import Timer
from smarttune.engine.vote import Verdict, lost_dispute
from smarttune.search.search import Search

# A worker enforces the limit on each launch itself. These bound a whole task, in case the worker cannot.
SPARE_SECONDS = 120.0
LAUNCHES_PER_CONFIG = 5
MAX_BATCH = 8
# If so many programs in a row give another output on each launch, the cause is taken to be the kernel.
MAX_UNSTABLE = 20


class TimingQueue:
    """The compiled configs that wait for the GPU, and the one task that the timing worker is running for them.

    Other searches may have their copies in the same worker, and a stray write of theirs could reach this one's. So no
    config is rejected, and none goes through the finals, on copies that another search has launched beside.
    """

    def __init__(self, call: Call, timer: Timer, recorder: TrialRecorder, deadlines: Deadlines) -> None:
        self._call = call
        self._timer = timer
        self._job = timer.job
        self._recorder = recorder
        self._deadlines = deadlines
        self.queue: list[Trial] = []
        self.running: list[Trial] = []
        # Trials whose launch has found that they lack binaries. The scheduler takes them away.
        self.lacking: list[tuple[Trial, Needs]] = []
        # A trial in the queue whose result was in doubt, and that goes first once the copies are fresh.
        self.doubted: Trial | None = None
        # Whether a timing worker has loaded this search's copies. They may have been unloaded since, to make room.
        self.is_open = False
        # When the task in the worker is given up, or infinity if there is none.
        self.deadline = math.inf
        # The task, when it began, how many configs it launches, and the most seconds for one launch.
        self._task: Task | None = None
        self._began = 0.0
        self._configs = 0
        self._limit = 0.0
        # Whether other searches could have caused a fault in it, by a stray write or by the memory that they take.
        self._has_company = False
        self._failed_opens = 0
        # The tasks of the running trials, if there are several.
        self._batch: list[Task] = []
        self._may_batch = True

    @property
    def busy(self) -> bool:
        return self.deadline < math.inf

    def can_start(self) -> bool:
        """Whether a trial could start now. If the worker lacks this search's copies, it begins to load them."""
        if self.busy or not self._timer.ready():
            return False
        if self._timer.copies is None:
            kept = self._timer.keep_within(self._call.room_for_others())
            self._timer.is_exposed = False
            self._submit(self._call.open_task(kept), 0)
        return not self.busy

    def open_early(self) -> None:
        """Load the copies while the first configs compile, unless that would push out another search's."""
        if not (self.is_open or self.busy):
            loaded = sum(other.copies[1] for other in self._timer.neighbours() if other.copies)
            if not loaded or loaded <= self._call.room_for_others():
                self.can_start()

    @property
    def batch_size(self) -> int:
        """How many trials may go to the worker together. A round trip takes half as long as a short kernel's trial."""
        is_alone = not (self._timer.is_exposed or self._timer.neighbours())
        is_waited_for = self._job.priority is Priority.BLOCKING
        may_keep_gpu = (is_alone and is_waited_for) or self._recorder.comes_in_rounds
        return MAX_BATCH if self._may_batch and may_keep_gpu and self._call.can_batch() else 1

    def start(self, trials: Sequence[Trial]) -> None:
        """Time these, one after another."""
        self.queue = [trial for trial in self.queue if trial not in trials]
        self.running = list(trials)
        self._limit = self._deadlines.run_seconds()
        self._call.best_ms = self._recorder.best_ms
        references = self._references()
        compiled = map(self._recorder.compiled_config, trials)
        tasks = [self._call.time_task(each, references, self._limit) for each in compiled]
        self._batch = tasks if len(tasks) > 1 else []
        # Only the caller can complete their answers, so that part stays here.
        together = Task(run_until_failure, ([Task(each.function, each.args) for each in tasks],))
        task = together if self._batch else tasks[0]
        self._submit(task, len(tasks) + len(references))

    def collect(self) -> None:
        """Record the worker's answer, if there is one."""
        ended, answer = self._poll()
        if not ended:
            return
        trials, self.running = self.running, []
        if not trials:
            self._opened(answer)
        elif self._batch:
            self._record_batch(trials, answer)
        else:
            self._record(trials[0], answer)

    def repeat(self, trial: Trial) -> Steps[Measurement | None]:
        """Check several launches of a finalist. None if one of them failed, and the config is then marked so."""
        if not self._call.checks_outputs:
            return Measurement(0.0)
        compiled = self._recorder.compiled_config(trial)
        references = self._references()
        answer: Measurement | Failure = yield from self._on_fresh_copies(
            lambda: self._call.repeat_task(compiled, references, self._limit), 2 + len(references)
        )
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

    def take_turn(self) -> Steps[None]:
        """Wait until this search has the GPU."""
        while not self._timer.ready():
            yield math.inf

    def close(self) -> Steps[None]:
        """Free the copies."""
        if self.busy and (yield from self._answer()) is None:
            self._opened(None)
        if self._timer.copies is not None:
            yield from self.take_turn()
            self._submit(self._call.close_task(self._timer.keep_within(math.inf)), 0)
            yield from self._answer()
            self._timer.copies = None

    def _record(self, trial: Trial, answer: Measurement | Needs | Failure) -> None:
        if isinstance(answer, Needs):
            self._note("ok")
            self.lacking.append((trial, answer))
        elif self._is_in_doubt(answer):
            self.queue.append(trial)
            self.doubted = trial
        elif isinstance(answer, Failure):
            self._note("killed" if answer.fatal else "failed")
            self._fail(trial, answer)
        else:
            self._note("ok")
            trial.timed_s = self._job.now()
            self._recorder.timed(trial, answer)

    def _record_batch(self, trials: list[Trial], answers: list[Any] | Failure) -> None:
        """Trials that have no answer go back to the queue, as do those that a new reference output has outdated."""
        tasks, self._batch = self._batch, []
        if isinstance(answers, Failure):
            # The worker has died, and only single trials can show of which config.
            self._may_batch = False
            answers = []
        self.queue += trials[len(answers) :]
        references = list(self._recorder.vote.references)
        for trial, task, answer in zip(trials, tasks, answers, strict=False):
            if isinstance(answer, Measurement) and self._recorder.vote.references != references:
                self.queue.append(trial)
            else:
                self._record(trial, self._completed(task, answer))
                self._began = self._job.now()

    def _opened(self, failure: Failure | None) -> None:
        self.is_open = failure is None
        if failure is None:
            self._failed_opens = 0
            self._timer.copies = self._call.copies()
        elif not self._is_in_doubt(failure):
            # A worker that died may have been killed from outside, so a second one gets its chance.
            self._failed_opens += 1 if failure.fatal else 2
            if self._failed_opens >= 2:
                self._call.cannot_open(failure.error)

    def _is_in_doubt(self, answer: object) -> bool:
        """Whether the task must be repeated on fresh copies, since its bad outcome may not be the config's fault."""
        if isinstance(answer, Failure) and self._has_company:
            self._timer.unload_all()
            return True
        if isinstance(answer, Measurement) and self._timer.is_exposed and not answer.is_flawless:
            self._timer.copies = None
            return True
        return False

    def _references(self) -> list[CompiledConfig]:
        return [self._recorder.compiled_config(reference) for reference in self._recorder.vote.references]

    def _time_in_turns(self, finalists: Sequence[Trial]) -> Steps[list[Timing] | Failure]:
        compiled = [self._recorder.compiled_config(trial) for trial in finalists]
        return self._on_fresh_copies(lambda: self._call.finals_task(compiled, self._limit), len(finalists))

    def _on_fresh_copies(self, make_task: Callable[[], Task], configs: int) -> Steps[Any]:
        """Run a task of the finals, and give its answer."""
        while True:
            if self._timer.is_exposed:
                self._timer.copies = None
            if not self.can_start():
                yield from self._job.wait(self.deadline)
                self.collect()
                continue
            self._limit = self._deadlines.run_seconds()
            self._submit(make_task(), configs)
            answer = yield from self._answer()
            self._note("finals")
            if not self._is_in_doubt(answer):
                return answer

    def _note(self, outcome: str) -> None:
        spans = self._recorder.spans
        began = self._began
        if outcome == "finals" and spans and spans[-1].outcome == "finals":
            began = spans.pop().start_s
        spans.append(Span(GPU_LANE, began, self._job.now(), outcome))

    def _answer(self) -> Steps[Any]:
        while True:
            ended, answer = self._poll()
            if ended:
                return answer
            yield from self._job.wait(self.deadline)

    def _submit(self, task: Task, configs: int) -> None:
        self._began = self._job.now()
        self._configs = configs
        self._has_company = self._timer.is_exposed or bool(self._timer.neighbours())
        self._go_on(task)

    def _go_on(self, task: Task) -> None:
        self._task = task
        self._timer.submit(task, launches=self._configs > 0)
        self.deadline = self._job.now() + SPARE_SECONDS + LAUNCHES_PER_CONFIG * self._configs * self._limit

    def _poll(self) -> tuple[bool, Any]:
        """Whether the task has ended, and its answer."""
        done = self._timer.poll() if self.busy else None
        answer: Any
        if done is not None and done.by_alarm:
            answer = Failure(Status.RUN_TIMEOUT, str(RunTimeout(self._limit)), fatal=True)
        elif done is not None:
            answer = done.answer if done.crash is None else Failure(Status.LAUNCH_ERROR, done.crash, fatal=True)
        elif self._job.now() >= self.deadline:
            answer = Failure(Status.RUN_TIMEOUT, "the timing worker stopped answering", fatal=True)
        else:
            return False, None
        self.deadline = math.inf
        assert self._task is not None
        answer = self._completed(self._task, answer)
        if isinstance(answer, Task):
            self._go_on(answer)
            return False, None
        return True, answer

    def _completed(self, task: Task, answer: Any) -> Any:
        """The answer with the caller's part of the checks, or a further task. A ruined worker is replaced."""
        is_fatal = isinstance(answer, Failure) and answer.fatal
        if isinstance(answer, Failure):
            # It may have written anywhere, so the other searches load their copies again.
            self._timer.keep_within(-1)
        if complete := task.otherwise if isinstance(answer, Failure) else task.then:
            answer = complete(answer)
        if is_fatal or (isinstance(answer, Failure | Needs) and answer.fatal):
            self._timer.kill()
            self.is_open = False
        return answer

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
