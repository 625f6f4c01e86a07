"""One search's share of the workers. Searches run side by side, and take turns on a GPU for each measurement."""

import math
import threading
import time
from collections.abc import Sequence

from smarttune.core.backend import Task
from smarttune.workers.interface import Slot, Steps, TaskResult
from smarttune.workers.priority import Priority
from smarttune.workers.process import ProcessSlot

# A search that someone waits for gets so many compile workers, whatever background searches are doing.
WORKERS_FOR_WAITER = 3
# A search that others wait for gets so many shares of the workers, so that those do not start when all else is done.
FIRST_SEARCH_WEIGHT = 4


class Sharing:
    """The record of which search holds each compile worker and each GPU.

    Blocking searches come first, then background searches that a caller waits for, and then all others.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.leases: list[Lease] = []
        # A compile worker, or the name of a GPU, and the search that has it.
        self.holders: dict[ProcessSlot | str, Lease] = {}

    def claim(self, slot: ProcessSlot, lease: "Lease") -> bool:
        """Take a compile worker if it is ready. A search gets more than its share only while no other is short."""
        # A search asks for one worker after another. Once refused, it need not take the lock for each that is held.
        if lease.has_asked and self.holders.get(slot, lease) is not lease:
            return False
        with self.lock:
            peers = [other for other in self.leases if other.is_behind == lease.is_behind]
            total = self._most_workers(lease.priority) if lease.priority and lease.is_behind else len(lease.compilers)
            share = math.ceil(total * lease.weight / max(sum(other.weight for other in peers), 1))
            within_share = len(self.compilers_of(lease)) < share
            others_are_short = any(other.is_short for other in peers if other is not lease)
            holder = self.holders.get(slot)
            lease.has_asked = holder is not lease and (
                holder is not None or (others_are_short and not within_share) or self._must_leave_workers(lease)
            )
            if lease.has_asked:
                lease.is_short = lease.was_refused = within_share
                return False
            if not slot.ready():
                return False
            self.holders[slot] = lease
            return True

    def release(self, held: ProcessSlot | str, lease: "Lease") -> None:
        with self.lock:
            if self.holders.get(held) is lease:
                self.wake(but=self.holders.pop(held))

    def compilers_of(self, lease: "Lease") -> list[ProcessSlot]:
        with self.lock:
            return [slot for slot, holder in self.holders.items() if holder is lease and not isinstance(slot, str)]

    def background_workers(self) -> int:
        with self.lock:
            return sum(holder.priority is not None for held, holder in self.holders.items() if type(held) is not str)

    def must_leave_gpu(self, lease: "Lease") -> bool:
        others = self.on_device(lease.timer.device) if lease.is_behind else ()
        return any(other.priority is None or (other.timer.was_refused and not other.is_behind) for other in others)

    def is_anyone_waiting(self) -> bool:
        return not all(lease.is_behind for lease in list(self.leases))

    def on_device(self, device: str) -> list["Lease"]:
        return [lease for lease in list(self.leases) if lease.timer.device == device]

    def wake(self, but: "Lease | None" = None) -> None:
        for lease in list(self.leases):
            if lease is not but:
                lease.news.set()

    def _most_workers(self, priority: Priority) -> int:
        """While a caller waits for a race, its cores are idle. Only some workers are then kept for its next kernel."""
        spare = priority.workers - WORKERS_FOR_WAITER if self.is_anyone_waiting() else 0
        return max(priority.most_workers, spare)

    def _must_leave_workers(self, lease: "Lease") -> bool:
        if lease.priority is None:
            return False
        is_full = self.background_workers() >= self._most_workers(lease.priority)
        if lease.priority.is_awaited:
            return is_full and len(self.compilers_of(lease)) >= WORKERS_FOR_WAITER
        return is_full or any(
            other.priority is None or (other.is_short and not other.is_behind) for other in self.leases
        )


class _SharedCompiler:
    """A compile worker, which a search holds from `ready` until its task has ended."""

    def __init__(self, process: ProcessSlot, lease: "Lease", sharing: Sharing) -> None:
        self._process = process
        self._lease = lease
        self._sharing = sharing
        self._done: TaskResult | None = None

    def ready(self) -> bool:
        return self._sharing.claim(self._process, self._lease)

    def submit(self, task: Task) -> None:
        if task.in_caller:
            self._done = TaskResult(task())
        else:
            self._process.submit(task)

    def poll(self) -> TaskResult | None:
        done = self._done or self._process.poll()
        self._done = None
        if done is not None:
            self._sharing.release(self._process, self._lease)
        return done

    def kill(self) -> None:
        self._process.kill()
        self._sharing.release(self._process, self._lease)


class _SharedTimer:
    """A GPU with its timing worker, or with the caller's own process for tasks that must run there."""

    def __init__(self, device: str, process: ProcessSlot | None, lease: "Lease", sharing: Sharing) -> None:
        self.device = device
        self.process = process
        self._lease = lease
        self._sharing = sharing
        self.done: TaskResult | None = None
        self.is_busy = self.was_evicted = False
        # Whether it has asked for the GPU while another search had it, and has not got it since.
        self.was_refused = False

    def claim(self) -> bool:
        with self._sharing.lock:
            if self._sharing.holders.setdefault(self.device, self._lease) is not self._lease:
                return False
            for other in self._sharing.on_device(self.device):
                other.timer.was_evicted |= other is not self._lease
            return True

    def ready(self) -> bool:
        with self._sharing.lock:
            self.was_refused = self._sharing.holders.get(self.device, self._lease) is not self._lease
            is_free = not (self.was_refused or self.is_busy or self._sharing.must_leave_gpu(self._lease))
            return is_free and (self.process is None or self.process.ready()) and self.claim()

    def submit(self, task: Task) -> None:
        if task.in_caller or self.process is None:
            # The trial needs the memory that the worker holds.
            self.kill()
            self.process = None
            self.done = TaskResult(task())
        else:
            self.process.submit(task)
        self.is_busy = True

    def poll(self) -> TaskResult | None:
        done = self.done or (self.process.poll() if self.process and self.is_busy else None)
        self.done = None
        self.is_busy &= done is None
        if done is not None:
            self._lease.charge(done.seconds)
        return done

    def kill(self) -> None:
        """A worker that other searches share is killed only by the search that has the GPU."""
        self.done = None
        self.is_busy = False
        sharing = self._sharing
        with sharing.lock:
            is_ours = sharing.holders.get(self.device) is self._lease or len(sharing.on_device(self.device)) == 1
            is_ours = is_ours and self.claim()
        if is_ours and self.process is not None:
            self.process.kill()


class Lease:
    """The real workers of one search, on the wall clock."""

    def __init__(
        self,
        sharing: Sharing,
        compilers: Sequence[ProcessSlot],
        device: str,
        timer: ProcessSlot | None,
        news: threading.Event,
        began: float,
        priority: Priority | None = None,
    ) -> None:
        """`news` wakes the thread that runs the search. `began` is on `time.perf_counter`'s clock."""
        self.priority = priority
        self.compilers = [_SharedCompiler(each, self, sharing) for each in compilers]
        self.timer = _SharedTimer(device, timer, self, sharing)
        self._sharing = sharing
        self.news = news
        self._began = began
        # Whether it has work for a compile worker and less than its share of them, and was refused one just now.
        self.is_short = self.was_refused = False
        # Whether its last request for a compile worker was refused, with no wait since.
        self.has_asked = False
        self.is_interrupted = False

    @property
    def is_behind(self) -> bool:
        """Whether it is a background search that no caller waits for."""
        return self.priority is not None and not self.priority.is_awaited

    @property
    def weight(self) -> int:
        return FIRST_SEARCH_WEIGHT if self.priority is not None and self.priority.has_followers else 1

    def now(self) -> float:
        """The rests of a background search do not count."""
        return time.perf_counter() - self._began

    def charge(self, gpu_seconds: float = 0.0) -> None:
        if self.priority is not None and not self._sharing.is_anyone_waiting():
            self.priority.charge(gpu_seconds)
        elif self.priority is not None:
            self.priority.waive()

    def wait(self, until: float) -> Steps[None]:
        sharing = self._sharing
        for slot in sharing.compilers_of(self):
            if not slot.busy:
                sharing.release(slot, self)
        if not self.timer.is_busy:
            sharing.release(self.timer.device, self)
        if self.is_short and not self.was_refused:
            self.is_short = False
            sharing.wake(but=self)
        self.was_refused = self.has_asked = False
        yield 0.0 if self.timer.done else max(until - self.now(), 0.0)
        if self.priority is not None:
            yield from self._rest(self.priority)
        if self.is_interrupted:
            raise KeyboardInterrupt

    def _rest(self, priority: Priority) -> Steps[None]:
        """A search that someone waits for ends the rest, since it may need a worker that this one still holds."""
        self.charge()
        began = time.perf_counter()
        while not (priority.is_cancelled or self._sharing.is_anyone_waiting()) and (
            seconds := priority.allowance.rest_seconds()
        ):
            yield seconds
        self._began += time.perf_counter() - began
        priority.raise_if_cancelled()

    def sleep(self, until: float) -> None:
        """The blocking form of `wait`, for work that is no search."""
        for seconds in self.wait(until):
            self.news.wait(seconds)
            self.news.clear()

    def run(self, slot: Slot, task: Task, seconds: float = math.inf) -> TaskResult:
        """Run one task, and wait for its result. The worker is killed if that takes longer than `seconds`."""
        deadline = self.now() + seconds
        is_submitted = False
        while self.now() < deadline:
            if not is_submitted and (is_submitted := slot.ready()):
                slot.submit(task)
            if is_submitted and (done := slot.poll()) is not None:
                return done
            self.sleep(min(self.now() + 1, deadline))
        slot.kill()
        return TaskResult(crash=f"the worker did not answer in {seconds:.3g} s")
