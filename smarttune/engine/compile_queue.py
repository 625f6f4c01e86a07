"""The compilers' side of a search: which builds its trials wait for, and giving up those past their deadline."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from smarttune.core.backend import Compiled, Failure, Needs, Task
from smarttune.core.errors import TuningError
from smarttune.core.host import is_host_trouble
from smarttune.core.trial import Span, Status, Trial
from smarttune.engine.builds import Build, Compilers
from smarttune.engine.call import Call
from smarttune.engine.deadlines import Deadlines
from smarttune.engine.recorder import TrialRecorder

# A function that reads a result after each launch needs a launch for each binary. One that needs more never settles.
MAX_LAUNCHES = 200


@dataclass(eq=False)
class _Binary:
    """One binary, as this search sees it. It has no answer while it is awaited, and a timeout once it is given up."""

    task: Task
    answer: Compiled | Failure | None = None
    # When this search asked for it or its compilation started, whichever was later, and when that ended.
    start_s: float = 0.0
    end_s: float = 0.0
    seconds: float = 0.0
    # Whether this search has had to compile it, and neither the cache nor another search had it.
    was_paid_for: bool = False


class CompileQueue:
    """The builds that one search wants, and the trials that wait for them.

    A function's config first goes to the timing worker, where a launch finds the binaries that it lacks, and comes back
    through `add`.
    """

    def __init__(self, call: Call, compilers: Compilers, recorder: TrialRecorder, deadlines: Deadlines) -> None:
        self._call = call
        self._compilers = compilers
        self._now = compilers.job.now
        self._recorder = recorder
        self._deadlines = deadlines
        self._binaries: dict[str, _Binary] = {}
        self._launchers: dict[str, Build] = {}
        # The binaries that have been asked for, and have no answer yet.
        self._wanted: dict[_Binary, Build] = {}
        self._waiting: dict[Trial, list[_Binary]] = {}
        # Trials that have stopped waiting, until the scheduler takes them.
        self._ready: list[Trial] = []
        self._killed: list[Trial] = []
        # For each trial: its binaries so far, and the launches that it took to find them.
        self._needs: dict[Trial, dict[str, _Binary]] = {}
        self._launches: Counter[Trial] = Counter()
        # The binaries that each has had to wait for. A trial that was built before keeps its record, and has no entry.
        self._waited_for: dict[Trial, list[_Binary]] = {}
        # When a deadline must next be looked at.
        self.next_check = math.inf

    @property
    def running(self) -> list[Trial]:
        return [*self._waiting, *self._ready]

    @property
    def is_busy(self) -> bool:
        return bool(self._wanted) or self.lacks_launchers

    @property
    def lacks_launchers(self) -> bool:
        return any(map(self._is_awaited, self._launchers.values()))

    def needs_launch(self, trial: Trial) -> bool:
        """Whether nothing is known yet of the trial's binaries."""
        return trial in self._needs and not self._launches[trial]

    def has_room(self, at_timer: Collection[Trial]) -> bool:
        """Whether a worker will be left without work, once the trials `at_timer` have found their binaries."""
        coming = sum(map(self.needs_launch, [*at_timer, *self._ready])) + len(self._unasked())
        room = self._compilers.room()
        self._compilers.lacks_room = room <= 0
        return coming < room

    def start(self, trial: Trial) -> None:
        self._recorder.started(trial)
        needs = self._call.builds(trial.config)
        if isinstance(needs, Failure):
            self._recorder.failed(trial, needs)
            return
        self._needs[trial] = {}
        self._launches[trial] = int(needs.is_whole)
        self._recorder.binaries[trial] = {}
        if trial.built:
            self._waited_for.pop(trial, None)
        self._wait_for(trial, needs)
        self.feed()

    def add(self, trial: Trial, needs: Needs) -> None:
        """Take a trial back from the timing worker, with the binaries that its launch has found missing."""
        self._launches[trial] += 1
        if self._launches[trial] > MAX_LAUNCHES:
            error = f"it still launched new kernels after {MAX_LAUNCHES} calls; each call must launch the same ones"
            self._recorder.failed(trial, Failure(Status.LAUNCH_ERROR, error))
        else:
            self._wait_for(trial, needs)

    def feed(self) -> None:
        """Ask for the binaries that trials wait for."""
        for binary in self._unasked():
            binary.start_s = self._now()
            self._wanted[binary] = self._compilers.want(binary.task)

    def collect(self) -> list[Trial]:
        """The trials that can now be launched."""
        for binary, build in list(self._wanted.items()):
            if (result := build.result) is None:
                continue
            if not result.started:
                raise TuningError(result.crash)
            answer = result.answer if result.crash is None else Failure(Status.COMPILE_ERROR, result.crash)
            self._end(binary, "failed" if isinstance(answer, Failure) else "ok")
            binary.answer = answer
            binary.was_paid_for = build.owner is self._compilers and isinstance(answer, Compiled) and not answer.cached
        self._settle()
        if self._call.waits_for_launchers and self.lacks_launchers:
            return []
        ready, self._ready = self._ready, []
        return ready

    def kill_overdue(self) -> list[Trial]:
        """Give up the builds that are past their deadline. Gives the trials that have lost a binary so."""
        soonest = self._deadlines.soonest_kill()
        left = [self._seconds_left(build) for build in self._launchers.values() if self._is_awaited(build)]
        for binary, build in list(self._wanted.items()):
            if build.began is None or build.result is not None:
                continue
            seconds = self._compilers.seconds_of(build)
            # A trial's own deadline takes time to predict, so the earliest possible one stands in until it is reached.
            allowed = soonest
            if seconds >= soonest:
                allowed = max(map(self._deadlines.compile_seconds, self._waiting_for(binary)), default=soonest)
            if seconds < allowed:
                left.append(allowed - seconds)
                continue
            self._give_up(binary, "killed")
            binary.answer = Failure(Status.COMPILE_TIMEOUT, self._deadlines.explain_kill(binary.seconds))
            self._settle()
        if self._ready and not self.lacks_launchers:
            left.append(0.0)
        self.next_check = self._now() + min(left, default=math.inf)
        killed, self._killed = self._killed, []
        return killed

    def unfinished(self) -> dict[Trial, float]:
        """The trials that wait for one binary, each with the seconds for which that has been compiling."""
        builds = {trial: self._wanted.get(each[0]) for trial, each in self._waiting.items() if len(each) == 1}
        return {trial: self._compilers.seconds_of(each) for trial, each in builds.items() if each and not each.result}

    def drop(self, trial: Trial) -> None:
        """Stop waiting for the binary of one of the `unfinished` trials. It may be started again."""
        (binary,) = self._waiting.pop(trial)
        trial.compile_s = self._compilers.seconds_of(self._wanted[binary]) or None
        if not self._waiting_for(binary):
            self._give_up(binary, "killed")
            trial.start_s = binary.start_s
            trial.end_s = binary.end_s

    def abandon(self) -> None:
        """Stop waiting for all binaries."""
        cut_short = [binary for binary, build in self._wanted.items() if build.began is not None]
        for binary in list(self._wanted):
            self._give_up(binary, "abandoned")
        for trial in self.running:
            for binary in (each for each in self._waiting.get(trial, ()) if each in cut_short):
                trial.start_s = binary.start_s
                trial.end_s = binary.end_s
                if trial.status is Status.SKIPPED:
                    trial.compile_s = binary.seconds
            self._recorder.skipped(trial, "the search ended while it was compiling")
        self._waiting = {}
        self._ready = []

    def _wait_for(self, trial: Trial, needs: Needs) -> None:
        for task in needs.launchers:
            if task.name not in self._launchers:
                self._launchers[task.name] = self._compilers.want(task)
        binaries = {name: self._binaries.setdefault(name, _Binary(task)) for name, task in needs.binaries.items()}
        if not binaries:
            self._ready.append(trial)
            return
        if trial in self._waited_for:
            trial.built = False
        due = [binary for binary in binaries.values() if self._is_due(binary, trial)]
        for binary in due:
            binary.answer = None
        if not trial.built:
            self._waited_for.setdefault(trial, []).extend(due)
        self._needs[trial] |= binaries
        self._waiting[trial] = list(binaries.values())

    def _is_due(self, binary: _Binary, trial: Trial) -> bool:
        """Whether it is still to be built, or deserves another try for this trial."""
        if not isinstance(binary.answer, Failure):
            return binary.answer is None
        if binary.answer.status is Status.COMPILE_TIMEOUT:
            return self._deadlines.may_retry(trial, binary.seconds)
        return is_host_trouble(binary.answer.error)

    def _is_awaited(self, launcher: Build) -> bool:
        return launcher.result is None and self._seconds_left(launcher) > 0

    def _seconds_left(self, launcher: Build) -> float:
        return self._deadlines.longest_compile_seconds - self._compilers.seconds_of(launcher)

    def _unasked(self) -> list[_Binary]:
        needed = dict.fromkeys(each for binaries in self._waiting.values() for each in _up_to_a_failure(binaries))
        return [binary for binary in needed if binary.answer is None and binary not in self._wanted]

    def _settle(self) -> None:
        """Let go of the trials whose builds have ended. Only the first is sure to be needed, and can fail one."""
        for trial, binaries in list(self._waiting.items()):
            if any(binary.answer is None for binary in _up_to_a_failure(binaries)):
                continue
            del self._waiting[trial]
            first = binaries[0]
            trial.start_s = first.start_s
            trial.end_s = first.end_s
            if not isinstance(first.answer, Failure):
                self._recorder.compiled(trial, self._as_one(trial))
                self._ready.append(trial)
            elif first.answer.status is Status.COMPILE_TIMEOUT:
                self._recorder.killed(trial, first.seconds, first.answer.error)
                if self._deadlines.is_absolute(first.seconds):
                    self._recorder.announce(trial)
                self._killed.append(trial)
            else:
                trial.compile_s = first.seconds
                self._recorder.failed(trial, first.answer)

    def _as_one(self, trial: Trial) -> Compiled:
        """A trial's binaries, with the most that any of them needs. They cost nothing if all were there already."""
        answers = {name: each.answer for name, each in self._needs[trial].items() if isinstance(each.answer, Compiled)}
        awaited = [binary for binary in self._waited_for.get(trial, ()) if isinstance(binary.answer, Compiled)]
        trial.end_s = max((binary.end_s for binary in awaited), default=self._now())
        trial.start_s = min((binary.start_s for binary in awaited), default=trial.end_s)
        is_cached = not any(binary.was_paid_for for binary in awaited)
        slowest = max(answers.values(), key=lambda each: each.seconds)

        def most(resource: str) -> int | None:
            counts = [getattr(each, resource) for each in answers.values()]
            return max((count for count in counts if count is not None), default=None)

        return Compiled(
            binary={name: each.binary for name, each in answers.items()},
            seconds=trial.end_s - trial.start_s if is_cached else slowest.seconds,
            cached=is_cached,
            shared_bytes=most("shared_bytes"),
            registers=most("registers"),
            spills=most("spills"),
            # Further binaries mean that the real call has launched something else than the first task foresaw.
            program=slowest.program if len(self._needs[trial]) == 1 else None,
        )

    def _waiting_for(self, binary: _Binary) -> list[Trial]:
        return [trial for trial, binaries in self._waiting.items() if binary in binaries]

    def _give_up(self, binary: _Binary, outcome: str) -> None:
        self._compilers.give_up(self._end(binary, outcome))

    def _end(self, binary: _Binary, outcome: str) -> Build:
        build = self._wanted.pop(binary)
        binary.seconds = self._compilers.seconds_of(build)
        binary.end_s = max(min(build.ended - self._compilers.job.began, self._now()), binary.start_s)
        binary.start_s = max(binary.end_s - binary.seconds, binary.start_s)
        if binary.end_s > binary.start_s:
            self._recorder.spans.append(Span(build.worker, binary.start_s, binary.end_s, outcome))
        return build


def _up_to_a_failure(binaries: Sequence[_Binary]) -> list[_Binary]:
    """The binaries before the first that has failed. If the config does need that one, the later ones are of no use."""
    return list(itertools.takewhile(lambda binary: not isinstance(binary.answer, Failure), binaries))
