"""Compiling ahead of need: builds that no search and no launch has asked for yet."""

import contextlib
import heapq
import itertools
import math
import threading
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from smarttune.core.backend import Role, Task
from smarttune.engine.builds import Build, Compilers
from smarttune.engine.engine import Engine
from smarttune.engine.job import Job, Priority, Steps

# A build ahead of need is given up after so long, unless it has its own limit. It goes on if a search wants it by then.
AHEAD_SECONDS = 5.0


@dataclass(eq=False)
class Expected:
    """A build that will probably be needed."""

    task: Task
    # How long it is predicted to take, and may take.
    seconds: float = 0.0
    limit: float | None = None
    # Whether its search may do without it, so that it waits for all others.
    is_deferred: bool = False


class CompileAhead:
    """A queue of expected builds, and the job that runs them while there are any.

    Groups of builds are added in the order in which they will be needed. A slow build starts so much earlier than its
    group that it ends with the others, if the predictions hold.
    """

    def __init__(self, engine: Engine, *, gives_way: bool = False) -> None:
        """If it `gives_way`, its builds are stopped whenever a caller waits for another and no worker is idle."""
        self._engine = engine
        self._gives_way = gives_way
        self._lock = threading.Lock()
        # A heap by the time at which each should start, on a clock that counts the predicted seconds of each worker.
        self._queue: list[tuple[tuple[bool, float, int], Expected]] = []
        self._clock = 0.0
        self._count = itertools.count()
        # For each build that is queued or started: who expects it. Those that have lost all topics are given up.
        self._topics: dict[Expected, set[Hashable]] = {}
        self._named: dict[str, Expected] = {}
        self._keepers = 0
        self.job: Job[None] | None = None
        # How many builds have been added, and how many of those have ended or were given up.
        self.added = self.ended = 0

    def add(self, topic: Hashable, group: Iterable[Expected], role: Role, workers: int) -> None:
        """All builds in the queue must suit the same role."""
        with self._lock:
            new = []
            for each in group:
                known = self._named.setdefault(each.task.name, each) if each.task.name else each
                self._topics.setdefault(known, set()).add(topic)
                new += [each] if known is each else []
            self.added += len(new)
            self._clock += sum(each.seconds for each in new if not each.is_deferred) / workers
            for each in new:
                heapq.heappush(self._queue, ((each.is_deferred, self._clock - each.seconds, next(self._count)), each))
            if self.job is not None and not self.job.done():
                self.job.wake()
            elif new:
                self.job = self._engine.start_behind(lambda job: self._steps(job, role, workers), Priority.AHEAD)

    def cancel(self, topic: Hashable) -> None:
        """Give up the builds that only this topic expects."""
        with self._lock:
            for topics in self._topics.values():
                topics.discard(topic)
            self._wake()

    def find(self, name: str) -> Task | None:
        found = self._named.get(name)
        return found.task if found else None

    @contextlib.contextmanager
    def keeping_answers(self) -> Iterator[None]:
        """Meanwhile finished builds stay in the table, so that their search need not ask a worker again."""
        with self._lock:
            self._keepers += 1
        try:
            yield
        finally:
            with self._lock:
                self._keepers -= 1
                self._wake()

    def _wake(self) -> None:
        if self.job is not None:
            self.job.wake()

    def _steps(self, job: Job[None], role: Role, workers: int) -> Steps[None]:
        running: dict[Expected, Build] = {}
        finished: dict[Expected, Build] = {}
        with self._engine.compilers(job, role, workers, workers) as compilers:
            compilers.gives_way = self._gives_way
            while True:
                with self._lock:
                    self._collect(compilers, running, finished)
                    while self._queue and (not self._topics[self._queue[0][1]] or compilers.room() > 0):
                        each = heapq.heappop(self._queue)[1]
                        if self._topics[each]:
                            running[each] = compilers.want(each.task)
                        else:
                            self.ended += 1
                            self._forget(each)
                    if not (running or finished or self._queue):
                        self.job = None
                        return
                    compilers.lacks_room = bool(self._queue)
                yield min((_seconds_left(compilers, *item) for item in running.items()), default=math.inf)

    def _collect(self, compilers: Compilers, running: dict[Expected, Build], finished: dict[Expected, Build]) -> None:
        for each, build in list(running.items()):
            if build.result is not None or not self._topics[each] or _seconds_left(compilers, each, build) <= 0:
                finished[each] = running.pop(each)
                self.ended += 1
        for each, build in list(finished.items()):
            if not (self._keepers and self._topics[each] and build.result is not None):
                compilers.give_up(finished.pop(each))
                self._forget(each)

    def _forget(self, expected: Expected) -> None:
        del self._topics[expected]
        self._named.pop(expected.task.name, None)


def _seconds_left(compilers: Compilers, expected: Expected, build: Build) -> float:
    return (expected.limit or AHEAD_SECONDS) - compilers.seconds_of(build)
