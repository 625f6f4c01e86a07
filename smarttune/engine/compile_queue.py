"""The compile workers: which binaries they build for which trials, and killing those that are past their deadline."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from smarttune.core.backend import Backend, Compiled, DroppableTask, Dropped, Failure, Incomplete, Task
from smarttune.core.errors import TuningError
from smarttune.core.host import is_host_trouble
from smarttune.core.trial import Span, Status, Trial
from smarttune.engine.deadlines import Deadlines
from smarttune.engine.recorder import TrialRecorder
from smarttune.workers.interface import Slot, Workers

# A function that reads a result after each launch needs a launch for each binary. One that needs more never settles.
MAX_LAUNCHES = 200


@dataclass(eq=False)
class _Build:
    """The compilation of one binary. It has no answer while it waits or runs, and `compile_timeout` after a kill."""

    task: Task
    answer: Compiled | Dropped | Failure | None = None
    start_s: float = 0.0
    end_s: float = 0.0

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s


class CompileQueue:
    """The compilations of one search, and the trials that wait for them.

    A kernel's config has one binary. A function's config first goes to the timing worker, where a launch finds the
    binaries that it lacks, and comes back through `add`. Those have names, and each is built once for all configs.
    """

    def __init__(self, backend: Backend, workers: Workers, recorder: TrialRecorder, deadlines: Deadlines) -> None:
        self._backend = backend
        self._workers = workers
        self._recorder = recorder
        self._deadlines = deadlines
        self._jobs: dict[Slot, _Build] = {}
        self._waiting: dict[Trial, list[_Build]] = {}
        # Trials that have stopped waiting, until the scheduler takes them.
        self._ready: list[Trial] = []
        self._killed: list[Trial] = []
        self._named: dict[str, _Build] = {}
        # For a function's trials: the binaries found so far, and the launches that it took.
        self._needs: dict[Trial, dict[str, _Build]] = {}
        self._launches: Counter[Trial] = Counter()
        # The builds that each has had to wait for. A trial that was built before keeps its record, and has no entry.
        self._paid_for: dict[Trial, list[_Build]] = {}
        # When a deadline must next be looked at.
        self.next_check = math.inf

    @property
    def running(self) -> list[Trial]:
        return [*self._waiting, *self._ready]

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def needs_launch(self, trial: Trial) -> bool:
        """Whether nothing is known yet of the trial's binaries."""
        return trial in self._needs and not self._launches[trial]

    def has_room(self, at_timer: Collection[Trial]) -> bool:
        """Whether a worker will be left without work, once the trials `at_timer` have found their binaries."""
        coming = sum(map(self.needs_launch, [*at_timer, *self._ready])) + len(self._pending())
        return len(self._jobs) + coming < len(self._workers.compilers)

    def idle_slot(self) -> Slot | None:
        return next((slot for slot in self._workers.compilers if slot not in self._jobs and slot.ready()), None)

    def start(self, slot: Slot, trial: Trial) -> None:
        self._recorder.started(trial)
        task = self._backend.compile_task(trial.config)
        if isinstance(task, Failure):
            self._recorder.failed(trial, task)
        elif isinstance(task, Incomplete):
            self._needs[trial] = {}
            self._launches[trial] = int(task.is_whole)
            self._recorder.binaries[trial] = {}
            if trial.built:
                self._paid_for.pop(trial, None)
            self._wait_for(trial, task)
        else:
            self._waiting[trial] = [build := _Build(task)]
            self._submit(slot, build)

    def add(self, trial: Trial, found: Incomplete) -> None:
        """Take a trial back from the timing worker, with the binaries that its launch has found missing."""
        self._launches[trial] += 1
        if self._launches[trial] > MAX_LAUNCHES:
            error = f"it still launched new kernels after {MAX_LAUNCHES} calls; each call must launch the same ones"
            self._recorder.failed(trial, Failure(Status.LAUNCH_ERROR, error))
        else:
            self._wait_for(trial, found)

    def _wait_for(self, trial: Trial, found: Incomplete) -> None:
        builds = {name: self._named.setdefault(name, _Build(task)) for name, task in found.compilations.items()}
        if not builds:
            self._ready.append(trial)
            return
        if trial in self._paid_for or not trial.built:
            trial.built = False
        due = [build for build in builds.values() if self._is_due(build, trial)]
        for build in due:
            build.answer = None
        if not trial.built:
            self._paid_for.setdefault(trial, []).extend(due)
        self._needs[trial] |= builds
        self._waiting[trial] = list(builds.values())

    def feed(self) -> None:
        """Start the builds that wait for a worker."""
        for build in self._pending():
            if (slot := self.idle_slot()) is None:
                return
            self._submit(slot, build)

    def collect(self) -> list[Trial]:
        """The trials that can now be launched."""
        for slot in list(self._jobs):
            done = slot.poll()
            if done is None:
                continue
            if not done.started:
                raise TuningError(done.crash)
            answer = done.answer if done.crash is None else Failure(Status.COMPILE_ERROR, done.crash)
            self._end(slot, {Failure: "failed", Dropped: "killed"}.get(type(answer), "ok")).answer = answer
        self._settle()
        ready, self._ready = self._ready, []
        return ready

    def kill_overdue(self) -> list[Trial]:
        """The trials that have lost a binary to a kill, or were dropped by their worker."""
        self.next_check, soonest = math.inf, self._deadlines.soonest_kill()
        for slot, build in list(self._jobs.items()):
            # A trial's own deadline takes time to predict, so the earliest possible one stands in until it is reached.
            allowed = soonest
            if self._workers.now() >= build.start_s + soonest:
                allowed = max(map(self._deadlines.compile_seconds, self._waiting_for(build)), default=soonest)
            if self._workers.now() < build.start_s + allowed:
                self.next_check = min(self.next_check, build.start_s + allowed)
                continue
            slot.kill()
            self._end(slot, "killed")
            build.answer = Failure(Status.COMPILE_TIMEOUT, self._deadlines.explain_kill(build.seconds))
            self._settle()
        if self._ready:
            self.next_check = self._workers.now()
        killed, self._killed = self._killed, []
        return killed

    def abandon(self) -> None:
        cut_short = list(self._jobs.values())
        for slot in list(self._jobs):
            slot.kill()
            self._end(slot, "abandoned")
        for trial in self.running:
            for build in (each for each in self._waiting.get(trial, ()) if each in cut_short):
                trial.start_s = build.start_s
                trial.end_s = build.end_s
                if trial.status is Status.SKIPPED:
                    trial.compile_s = build.seconds
            self._recorder.skipped(trial, "the search ended while it was compiling")
        self._waiting = {}
        self._ready = []

    def _is_due(self, build: _Build, trial: Trial) -> bool:
        """Whether it is still to be built, or deserves another try for this trial."""
        if isinstance(build.answer, Dropped):
            return self._deadlines.ir_limit(trial) >= build.answer.forecast.model_seconds
        if not isinstance(build.answer, Failure):
            return build.answer is None
        if build.answer.status is Status.COMPILE_TIMEOUT:
            return self._deadlines.may_retry(trial, build.seconds)
        return is_host_trouble(build.answer.error)

    def _pending(self) -> list[_Build]:
        wanted = dict.fromkeys(build for builds in self._waiting.values() for build in _up_to_a_failure(builds))
        return [build for build in wanted if build.answer is None and build not in self._jobs.values()]

    def _settle(self) -> None:
        """Let go of the trials whose builds have ended. Only the first build is sure to be needed, and can fail one."""
        for trial, builds in list(self._waiting.items()):
            if any(build.answer is None for build in _up_to_a_failure(builds)):
                continue
            del self._waiting[trial]
            first = builds[0]
            trial.start_s = first.start_s
            trial.end_s = first.end_s
            if isinstance(first.answer, Compiled):
                self._recorder.compiled(trial, self._as_one(trial) if trial in self._needs else first.answer)
                self._ready.append(trial)
            elif isinstance(first.answer, Dropped):
                self._recorder.dropped(trial, first.answer.forecast)
                self._killed.append(trial)
            elif first.answer is not None and first.answer.status is Status.COMPILE_TIMEOUT:
                self._recorder.killed(trial, first.seconds, first.answer.error)
                if self._deadlines.is_absolute(first.seconds):
                    self._recorder.announce(trial)
                self._killed.append(trial)
            elif first.answer is not None:
                trial.compile_s = first.seconds
                self._recorder.failed(trial, first.answer)

    def _as_one(self, trial: Trial) -> Compiled:
        """A function's binaries, with the most that any of them needs. They cost nothing if all were there already."""
        answers = {name: each.answer for name, each in self._needs[trial].items() if isinstance(each.answer, Compiled)}
        paid = [build for build in self._paid_for.get(trial, ()) if isinstance(build.answer, Compiled)]
        now = self._workers.now()
        trial.start_s = min((build.start_s for build in paid), default=now)
        trial.end_s = now
        is_cached = all(isinstance(build.answer, Compiled) and build.answer.cached for build in paid)
        shared_bytes, registers, spills = (
            max((count for each in answers.values() if (count := getattr(each, name)) is not None), default=None)
            for name in ("shared_bytes", "registers", "spills")
        )
        slowest = max(answers.values(), key=lambda each: each.seconds)
        seconds, forecast = (0.0, None) if is_cached else (slowest.seconds, slowest.forecast)
        binaries = {name: each.binary for name, each in answers.items()}
        # Further binaries mean that the real call has launched something else than the first task foresaw.
        program = slowest.program if len(self._needs[trial]) == 1 else None
        return Compiled(binaries, seconds, is_cached, shared_bytes, registers, spills, forecast, program)

    def _submit(self, slot: Slot, build: _Build) -> None:
        self._jobs[slot], build.start_s = build, self._workers.now()
        self.next_check = min(self.next_check, build.start_s + self._deadlines.soonest_kill())
        task = build.task
        if isinstance(task, DroppableTask):
            task = task.with_limit(max(map(self._deadlines.ir_limit, self._waiting_for(build))))
        slot.submit(task)

    def _waiting_for(self, build: _Build) -> list[Trial]:
        return [trial for trial, builds in self._waiting.items() if build in builds]

    def _end(self, slot: Slot, outcome: str) -> _Build:
        build = self._jobs.pop(slot)
        build.end_s = self._workers.now()
        self._recorder.spans.append(Span(self._workers.compilers.index(slot), build.start_s, build.end_s, outcome))
        return build


def _up_to_a_failure(builds: Sequence[_Build]) -> Sequence[_Build]:
    """The builds before the first that has failed. If the config does need that one, the later ones are of no use."""
    return builds[: next((at for at, build in enumerate(builds) if isinstance(build.answer, Failure)), len(builds))]
