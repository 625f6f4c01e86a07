"""Compiling before any search asks for it. The binaries go into the compiler's cache, where that search finds them."""

import threading
import time
from collections import deque
from collections.abc import Iterable

from smarttune.core.backend import Role, Task
from smarttune.workers.interface import Slot
from smarttune.workers.pool import Pool

# A task that takes longer is killed. A search that wants its binary can try again, with a deadline of its own.
MAX_SECONDS = 5.0
# How soon the thread notices that the program has ended.
POLL_SECONDS = 0.1


class CompileAhead:
    """A queue of tasks whose answers nobody reads, and the thread that runs them while there are any.

    It shares the compile workers with running searches, as one more search would.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._queue: deque[tuple[object, Task]] = deque()
        self._thread: threading.Thread | None = None

    def add(self, topic: object, tasks: Iterable[Task], role: Role, workers: int) -> None:
        """All tasks in the queue must suit the same role."""
        with self._lock:
            self._queue.extend((topic, task) for task in tasks)
            if self._thread is None and self._queue:
                self._thread = threading.Thread(target=self._work, args=(role, workers), name="smarttune ahead")
                self._thread.start()
        self._pool.wake()

    def cancel(self, topic: object) -> None:
        """Forget the topic's tasks that have not started."""
        with self._lock:
            self._queue = deque(entry for entry in self._queue if entry[0] is not topic)

    def wait(self) -> None:
        if (thread := self._thread) is not None:
            thread.join()

    def _work(self, role: Role, workers: int) -> None:
        started: dict[Slot, float] = {}
        try:
            with self._pool.lease(role, workers, None, time.perf_counter(), "ahead") as lease:
                while threading.main_thread().is_alive() and self._goes_on(is_busy=bool(started)):
                    for slot in lease.compilers:
                        if slot not in started and self._queue and slot.ready() and (task := self._next()):
                            slot.submit(task)
                            started[slot] = lease.now()
                    lease.sleep(lease.now() + POLL_SECONDS)
                    for running, since in list(started.items()):
                        if running.poll() is not None:
                            del started[running]
                        elif lease.now() > since + MAX_SECONDS:
                            running.kill()
                            del started[running]
        except (KeyboardInterrupt, OSError):
            pass  # Ctrl-C was passed on to all leases, or no worker could start. A search reports that.
        finally:
            with self._lock:
                if self._thread is threading.current_thread():
                    self._thread = None
                    self._queue = deque()

    def _next(self) -> Task | None:
        with self._lock:
            return self._queue.popleft()[1] if self._queue else None

    def _goes_on(self, *, is_busy: bool) -> bool:
        """Once it has said no, the next `add` starts a new thread."""
        with self._lock:
            if not (is_busy or self._queue):
                self._thread = None
            return self._thread is not None
