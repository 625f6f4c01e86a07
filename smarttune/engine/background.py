"""The queue of searches that run behind the caller, each in a thread of its own."""

import abc
import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from smarttune.core.threads import SEARCH_THREAD
from smarttune.search.libraries import find_blas
from smarttune.workers.priority import Allowance, Priority

# The most keys that hold a snapshot, whether they wait or are being searched.
MAX_KEYS = 128
# The most searches that the queue runs at once. Those of one kernel mostly need the same binaries, and each learns from
# the ones before it, so only a few of them run together.
MAX_RUNNING = 8
MAX_PER_KERNEL = 2
# A key takes the place of one that waits only if it has been called so many times as often.
DISPLACING_FACTOR = 2
# At exit, a search gets so long to store its trials. Only a user's own function, or an import, can hold it up.
EXIT_SECONDS = 3.0
# A thread that wants the interpreter gets it after this long, and not after Python's 5 ms. The caller's thread lets go
# of it in every torch operation, and would wait that long each time.
SWITCH_SECONDS = 0.0002


class Job(abc.ABC):
    """One key's search, as the queue sees it. It may be queued again after it has ended without a result."""

    def __init__(self, kernel: Hashable) -> None:
        self.kernel = kernel
        self.calls = 1
        # Its snapshot's device and bytes, and the most bytes for all snapshots there.
        self.device = ""
        self.size = 0
        self.cap = 0
        # Whether a warm start shortens its search. If so, it waits for its kernel's first search to end.
        self.learns_from_others = False

    @abc.abstractmethod
    def run(self, priority: Priority) -> None:
        """Search, in a new thread. It raises nothing, and has freed its snapshot when it returns."""

    @abc.abstractmethod
    def drop(self) -> None:
        """Free the snapshot, since the search will not run."""


class Background:
    """The background searches of one process. A job is first reserved, then queued, and then running."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` makes every search look again at what it may do."""
        self.allowance = Allowance()
        self._wake = wake
        self._changed = threading.Condition()
        self._reserved: set[Job] = set()
        self._queued: list[Job] = []
        self._running: dict[Job, Priority] = {}
        self._bytes: Counter[str] = Counter()
        # How many jobs have ended or were withdrawn.
        self.departures = 0
        self._pid: int | None = None
        self._is_closed = False
        self._callers_switch_seconds = sys.getswitchinterval()

    def holds(self, job: Job) -> bool:
        return job in self._reserved

    def has_room(self, job: Job) -> bool:
        with self._changed:
            return self._displaced_by(job) is not None

    def reserve(self, job: Job) -> bool:
        """Make room for the job's snapshot, if need be by dropping those of keys that are called far less often."""
        with self._changed:
            displaced = self._displaced_by(job)
            if displaced is None:
                return False
            for other in displaced:
                self.withdraw(other)
            self._reserved.add(job)
            self._bytes[job.device] += job.size
            return True

    def withdraw(self, job: Job) -> None:
        """Take back a job that has not started."""
        with self._changed:
            if job in self._reserved and job not in self._running:
                self._queued = [each for each in self._queued if each is not job]
                job.drop()
                self._forget(job)

    def enqueue(self, job: Job) -> None:
        self._prepare_process()
        with self._changed:
            if job in self._reserved:
                self._queued.append(job)
                self._start_next()

    def start_for_caller(self, job: Job) -> Priority | None:
        """Start a job that a caller waits for, past the queue. None if the process is exiting."""
        self._prepare_process()
        with self._changed:
            if job not in self._reserved:
                job.size = 0
                self._reserved.add(job)
            return self._start(job, is_awaited=True)

    def cancel(self, job: Job) -> None:
        """End a job, and wait for that."""
        with self._changed:
            self.withdraw(job)
            if job in self._running:
                self._running[job].is_cancelled = True
        self._wake()
        with self._changed:
            self._changed.wait_for(lambda: job not in self._running, EXIT_SECONDS)

    @contextlib.contextmanager
    def hurried(self) -> Iterator[None]:
        """Meanwhile someone waits, so background searches take all workers and never rest."""
        with self.allowance.lifted():
            self._wake()
            with self._changed:
                self._changed.notify_all()
            yield

    def rest(self, priority: Priority) -> None:
        """Hold a search that has no workers yet back, until background work owes no time."""
        with self._changed:
            while not (priority.is_awaited or priority.is_cancelled) and (seconds := self.allowance.rest_seconds()):
                self._changed.wait(seconds)
        priority.raise_if_cancelled()

    def wait(self, timeout: float | None) -> bool:
        """Whether all jobs have ended."""
        if timeout == 0:
            return not self._reserved
        with self.hurried(), self._changed:
            return self._changed.wait_for(lambda: not self._reserved, timeout)

    def cancel_all(self) -> None:
        with self._changed:
            for job in list(self._queued):
                self.withdraw(job)
            for priority in self._running.values():
                priority.is_cancelled = True
            self._changed.notify_all()
        self._wake()
        with self._changed:
            self._changed.wait_for(lambda: not self._running, EXIT_SECONDS)

    def _displaced_by(self, job: Job) -> list[Job] | None:
        """The waiting jobs that have to go for this one to fit, or None if it cannot fit."""
        if self._is_closed or job.size > job.cap:
            return None
        excess = self._bytes[job.device] + job.size - job.cap
        displaced = list[Job]()
        if excess <= 0 and len(self._reserved) < MAX_KEYS:
            return displaced
        if job.calls <= DISPLACING_FACTOR:
            return None
        colder = [other for other in self._queued if DISPLACING_FACTOR * other.calls < job.calls]
        for other in sorted(colder, key=lambda other: other.calls):
            if excess <= 0 or other.device == job.device:
                displaced.append(other)
                excess -= other.size
                if excess <= 0:
                    return displaced
        return None

    def _start_next(self) -> None:
        while True:
            busy = Counter(job.kernel for job in self._running)
            # A search that was raced for is its kernel's first.
            firsts = {job.kernel: priority for job, priority in self._running.items() if priority.was_awaited}
            ready = []
            for job in self._queued:
                if job.learns_from_others and job.kernel in firsts:
                    firsts[job.kernel].has_followers = True
                elif busy[job.kernel] < MAX_PER_KERNEL:
                    ready.append(job)
            if not ready or len(self._running) >= MAX_RUNNING:
                return
            job = max(ready, key=lambda job: job.calls)
            self._queued.remove(job)
            self._start(job, is_awaited=False)

    def _start(self, job: Job, *, is_awaited: bool) -> Priority | None:
        priority = Priority(self.allowance, is_awaited=is_awaited)
        thread = threading.Thread(target=self._run, args=(job, priority), name=SEARCH_THREAD, daemon=True)
        # Python 3.12 starts no thread once the interpreter shuts down.
        with contextlib.suppress(RuntimeError):
            if not self._is_closed:
                thread.start()
                if not self._running:
                    self._callers_switch_seconds = sys.getswitchinterval()
                    sys.setswitchinterval(min(SWITCH_SECONDS, self._callers_switch_seconds))
                self._running[job] = priority
                return priority
        self.withdraw(job)
        return None

    def _run(self, job: Job, priority: Priority) -> None:
        priority.own_this_thread()
        try:
            job.run(priority)
        finally:
            priority.charge()
            with self._changed:
                del self._running[job]
                if not self._running:
                    sys.setswitchinterval(self._callers_switch_seconds)
                self._forget(job)
                self._start_next()

    def _forget(self, job: Job) -> None:
        self._reserved.remove(job)
        self.departures += 1
        self._bytes[job.device] -= job.size
        self._changed.notify_all()

    def _prepare_process(self) -> None:
        if self._pid is None:
            self._pid = os.getpid()
            find_blas()
            # A daemon thread that is inside torch when Python shuts down aborts the process. A child of multiprocessing
            # runs no `atexit`, and there this must come before the pool's own finaliser.
            atexit.register(self._close)
            multiprocessing.util.Finalize(None, self._close, exitpriority=200)

    def _close(self) -> None:
        if self._pid == os.getpid() and not self._is_closed:
            self._is_closed = True
            self.cancel_all()

    def restore_after_fork(self) -> None:
        """In a child, which has none of the searches' threads."""
        if self._running:
            sys.setswitchinterval(self._callers_switch_seconds)
