"""The searches behind the caller: the queue of keys that wait for theirs."""

import abc
import functools
import sys
import threading
from collections import Counter
from collections.abc import Hashable

from smarttune.engine.engine import EXIT_SECONDS, Engine
from smarttune.engine.job import Job, Priority, Steps

# The most keys that hold a snapshot, whether they wait or are being searched, and the most that are searched at once.
MAX_KEYS = 128
MAX_RUNNING = 8
# Of those, so many may search the same large space. They divide one share of the time, so more would all end late.
MAX_PER_SPACE = 2
# A key takes the place of one that waits only if it has been called so many times as often.
DISPLACING_FACTOR = 2
# A thread that wants the interpreter gets it after this long, and not after Python's 5 ms. The caller's thread lets go
# of it in every torch operation, and would wait that long each time.
SWITCH_SECONDS = 0.0002


class QueuedKey(abc.ABC):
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
    def steps(self, job: Job[None]) -> Steps[None]:
        """The search."""

    @abc.abstractmethod
    def drop(self) -> None:
        """Free the snapshot, since the search has ended or will not run."""


class Background:
    """The background searches of one process. A key is first reserved, then queued, and then running."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._changed = threading.Condition()
        self._reserved: set[QueuedKey] = set()
        self._queued: list[QueuedKey] = []
        self._running: dict[QueuedKey, Job[None]] = {}
        # The running searches that a caller has waited for. Nothing was known of their kernels.
        self._first_searches: set[QueuedKey] = set()
        self._bytes: Counter[str] = Counter()
        # How many keys have ended or were withdrawn.
        self.departures = 0
        self._callers_switch_seconds = sys.getswitchinterval()

    def holds(self, key: QueuedKey) -> bool:
        return key in self._reserved

    def has_room(self, key: QueuedKey) -> bool:
        with self._changed:
            return self._displaced_by(key) is not None

    def reserve(self, key: QueuedKey) -> bool:
        """Make room for the key's snapshot, if need be by dropping those of keys that are called far less often."""
        with self._changed:
            displaced = self._displaced_by(key)
            if displaced is None:
                return False
            for other in displaced:
                self.withdraw(other)
            self._reserved.add(key)
            self._bytes[key.device] += key.size
            return True

    def withdraw(self, key: QueuedKey) -> None:
        """Take back a key whose search has not started."""
        with self._changed:
            if key in self._reserved and key not in self._running:
                self._queued = [each for each in self._queued if each is not key]
                self._forget(key)

    def enqueue(self, key: QueuedKey) -> None:
        with self._changed:
            if key in self._reserved:
                self._queued.append(key)
                self._start_next()

    def start_for_caller(self, key: QueuedKey) -> Job[None] | None:
        """Start a search whose first usable config a caller waits for, past the queue. None if the process exits."""
        with self._changed:
            if key not in self._reserved:
                key.size = 0
                self._reserved.add(key)
            self._first_searches.add(key)
            return self._start(key, Priority.FIRST_CONFIG)

    def cancel(self, key: QueuedKey) -> None:
        """End a key's search, and wait for that."""
        with self._changed:
            self.withdraw(key)
            if key in self._running:
                self._running[key].cancel()
            self._changed.wait_for(lambda: key not in self._running, EXIT_SECONDS)

    def cancel_all(self) -> None:
        with self._changed:
            for key in list(self._queued):
                self.withdraw(key)
            for job in self._running.values():
                job.cancel()
            self._changed.wait_for(lambda: not self._running, EXIT_SECONDS)

    def wait(self, timeout: float | None) -> bool:
        """Whether all searches have ended."""
        if timeout == 0:
            return not self._reserved
        with self._engine.hurried(), self._changed:
            return self._changed.wait_for(lambda: not self._reserved, timeout)

    def restore_after_fork(self) -> None:
        """In a child, which has none of the searches."""
        if self._running:
            sys.setswitchinterval(self._callers_switch_seconds)

    def _displaced_by(self, key: QueuedKey) -> list[QueuedKey] | None:
        """The waiting keys that have to go for this one to fit, or None if it cannot fit."""
        if key.size > key.cap:
            return None
        excess = self._bytes[key.device] + key.size - key.cap
        if excess <= 0 and len(self._reserved) < MAX_KEYS:
            return []
        if key.calls <= DISPLACING_FACTOR:
            return None
        displaced = []
        colder = [other for other in self._queued if DISPLACING_FACTOR * other.calls < key.calls]
        for other in sorted(colder, key=lambda other: other.calls):
            if excess <= 0 or other.device == key.device:
                displaced.append(other)
                excess -= other.size
                if excess <= 0:
                    return displaced
        return None

    def _start_next(self) -> None:
        while len(self._running) < MAX_RUNNING:
            ready = list(filter(self._may_start, self._queued))
            if not ready:
                return
            key = max(ready, key=lambda key: key.calls)
            self._queued.remove(key)
            self._start(key, Priority.BACKGROUND)

    def _may_start(self, key: QueuedKey) -> bool:
        relatives = [other for other in self._running if other.kernel == key.kernel]
        is_cold = not self._first_searches.isdisjoint(relatives)
        return not key.learns_from_others or not (is_cold or len(relatives) >= MAX_PER_SPACE)

    def _start(self, key: QueuedKey, priority: Priority) -> Job[None] | None:
        job = self._engine.start_behind(key.steps, priority, functools.partial(self._end, key))
        if job is None:
            self._forget(key)
            return None
        if not self._running:
            self._callers_switch_seconds = sys.getswitchinterval()
            sys.setswitchinterval(min(SWITCH_SECONDS, self._callers_switch_seconds))
        self._running[key] = job
        return job

    def _end(self, key: QueuedKey) -> None:
        with self._changed:
            del self._running[key]
            if not self._running:
                sys.setswitchinterval(self._callers_switch_seconds)
            self._forget(key)
            self._start_next()

    def _forget(self, key: QueuedKey) -> None:
        self._reserved.remove(key)
        key.drop()
        self._first_searches.discard(key)
        self.departures += 1
        self._bytes[key.device] -= key.size
        self._changed.notify_all()
