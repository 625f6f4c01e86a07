"""The workers of one search. Searches on different GPUs run side by side, and share the compile workers."""

import math
import threading
import time
from collections.abc import Sequence

from smarttune.core.backend import Task
from smarttune.workers.interface import Slot, TaskResult
from smarttune.workers.process import ProcessSlot


class TimerSlot:
    """The timing worker, or the caller's own process for tasks that ask for it."""

    def __init__(self, process: ProcessSlot | None) -> None:
        self.process = process
        self._done: TaskResult | None = None

    def ready(self) -> bool:
        return self._done is None and (self.process is None or self.process.ready())

    def submit(self, task: Task) -> None:
        if task.in_caller or self.process is None:
            self.kill()
            self.process = None
            self._done = TaskResult(task())
        else:
            self.process.submit(task)

    def poll(self) -> TaskResult | None:
        done, self._done = self._done, None
        return done if self.process is None else self.process.poll()

    def kill(self) -> None:
        self._done = None
        if self.process is not None:
            self.process.kill()

    @property
    def answered(self) -> bool:
        return self._done is not None


class Sharing:
    """Which search holds each compile worker. One may hold more than its share while no other goes short."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.leases: list[Lease] = []
        self.holders: dict[ProcessSlot, Lease] = {}

    def claim(self, slot: ProcessSlot, lease: "Lease") -> bool:
        """Whether the worker is ready. It is then kept for the search, until it is released."""
        with self.lock:
            within_share = len(self.held_by(lease)) < math.ceil(len(lease.compilers) / len(self.leases))
            others_go_short = any(other.goes_short for other in self.leases if other is not lease)
            holder = self.holders.get(slot)
            if holder is not lease and (holder is not None or (others_go_short and not within_share)):
                lease.goes_short = lease.was_refused = within_share
                return False
            if not slot.ready():
                return False
            self.holders[slot] = lease
            return True

    def release(self, slot: ProcessSlot) -> None:
        with self.lock:
            self.wake(but=self.holders.pop(slot))

    def held_by(self, lease: "Lease") -> list[ProcessSlot]:
        with self.lock:
            return [slot for slot, holder in self.holders.items() if holder is lease]

    def wake(self, but: "Lease | None" = None) -> None:
        for lease in list(self.leases):
            if lease is not but:
                lease.news.set()


class _SharedSlot:
    def __init__(self, process: ProcessSlot, lease: "Lease", sharing: Sharing) -> None:
        self._process, self._lease, self._sharing = process, lease, sharing
        self._done: TaskResult | None = None

    def ready(self) -> bool:
        return self._sharing.claim(self._process, self._lease)

    def submit(self, task: Task) -> None:
        if task.in_caller:
            self._done = TaskResult(task())
        else:
            self._process.submit(task)

    def poll(self) -> TaskResult | None:
        done, self._done = self._done or self._process.poll(), None
        if done is not None:
            self._sharing.release(self._process)
        return done

    def kill(self) -> None:
        self._process.kill()
        self._sharing.release(self._process)


class Lease:
    """On the wall clock."""

    def __init__(self, sharing: Sharing, compilers: Sequence[ProcessSlot], timer: TimerSlot, began: float) -> None:
        self.compilers, self.timer = [_SharedSlot(each, self, sharing) for each in compilers], timer
        self._sharing, self._began = sharing, began
        self.news = threading.Event()
        # It has work for a worker, and less than its share of them.
        self.goes_short = self.was_refused = False
        self.is_interrupted = False

    def now(self) -> float:
        return time.perf_counter() - self._began

    def run(self, slot: Slot, task: Task) -> TaskResult:
        """For those with one task, and no deadline."""
        while not slot.ready():
            self.wait(self.now() + 1)
        slot.submit(task)
        while (done := slot.poll()) is None:
            self.wait(self.now() + 60)
        return done

    def wait(self, until: float) -> None:
        sharing = self._sharing
        for slot in sharing.held_by(self):
            if not slot.busy:
                sharing.release(slot)
        if self.goes_short and not self.was_refused:
            self.goes_short = False
            sharing.wake(but=self)
        self.was_refused = False
        if not self.timer.answered:
            self.news.wait(max(until - self.now(), 0.0))
        self.news.clear()
        if self.is_interrupted:
            raise KeyboardInterrupt
