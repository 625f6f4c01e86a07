"""Compiling before any search asks for it. A search then finds the build running, or its binary in the cache."""

import threading
from collections import deque
from collections.abc import Iterable

from smarttune.core.backend import Role, Task
from smarttune.engine.builds import Build
from smarttune.engine.engine import Engine
from smarttune.engine.job import Job, Priority, Steps

# A build that takes longer is given up. It goes on if a search wants it by then, under that search's deadline.
MAX_SECONDS = 5.0


class CompileAhead:
    """A queue of tasks whose answers nobody reads, and the job that builds them while there are any."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._queue: deque[tuple[object, Task]] = deque()
        self.job: Job[None] | None = None

    def add(self, topic: object, tasks: Iterable[Task], role: Role, workers: int) -> None:
        """All tasks in the queue must suit the same role."""
        with self._lock:
            self._queue.extend((topic, task) for task in tasks)
            if self.job is None or self.job.done():
                self.job = self._engine.start_behind(lambda job: self._steps(job, role, workers), Priority.AHEAD)
            else:
                self.job.wake()

    def cancel(self, topic: object) -> None:
        """Forget the topic's tasks that have not started."""
        with self._lock:
            self._queue = deque(entry for entry in self._queue if entry[0] is not topic)

    def _steps(self, job: Job[None], role: Role, workers: int) -> Steps[None]:
        builds: list[Build] = []
        with self._engine.compilers(job, role, workers, workers) as compilers:
            while True:
                for build in list(builds):
                    if build.result is not None or compilers.seconds_of(build) >= MAX_SECONDS:
                        compilers.give_up(build)
                        builds.remove(build)
                with self._lock:
                    if not (builds or self._queue):
                        self.job = None
                        return
                    tasks = [self._queue.popleft()[1] for _ in range(min(compilers.room(), len(self._queue)))]
                    compilers.lacks_room = bool(self._queue)
                builds += map(compilers.want, tasks)
                yield MAX_SECONDS - max(map(compilers.seconds_of, builds), default=0.0)
