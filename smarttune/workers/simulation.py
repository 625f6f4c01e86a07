"""Workers on a simulated clock, for replay. The time that the search itself spends thinking is real, and counts."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from smarttune.core.backend import Role, Simulated, Task
from smarttune.workers.host_share import HostShare
from smarttune.workers.interface import TaskResult
from smarttune.workers.pool import Pool

# The measured time from a kill until a forked worker has answered its next task.
RESTART_SECONDS = 0.02


class SimulatedSlot:
    """A worker whose tasks answer at once, and whose answer is held back until the clock has reached its end."""

    pid = None

    def __init__(self, pool: "SimulatedPool") -> None:
        self._pool = pool
        self._answer: object = None
        self.busy = False
        self.next_news = 0.0

    def start(self) -> None:
        """It is always running."""

    def ready(self) -> bool:
        return not self.busy and self._pool.now() >= self.next_news

    def submit(self, task: Task) -> None:
        """A task that is not simulated, such as a model's fit, takes its worker as long as it really does."""
        with self._pool.off_the_clock() as seconds:
            answer = task()
            took = answer if isinstance(answer, Simulated) else Simulated(seconds(), answer)
        self.busy = True
        self._answer = took.answer
        self.next_news = self._pool.now() + took.seconds

    def poll(self) -> TaskResult | None:
        if not self.busy or self._pool.now() < self.next_news:
            return None
        self.busy = False
        return TaskResult(self._answer)

    def kill(self) -> None:
        self.busy = False
        self.next_news = self._pool.now() + RESTART_SECONDS


class SimulatedPool(Pool):
    """A pool that starts no process, with a clock that jumps ahead whenever all jobs wait."""

    def __init__(self, real_clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__()
        self.host = HostShare(None)
        self._real_clock = real_clock
        self._offset = -real_clock()
        self._last_sleep = 0.0
        self._simulated: list[SimulatedSlot] = []

    def now(self) -> float:
        return self._real_clock() + self._offset

    def sleep(self, news: threading.Event, seconds: float) -> None:
        now = self.now()
        coming = [slot.next_news for slot in self._simulated if slot.next_news > self._last_sleep]
        # A hair later, so that rounding cannot leave the clock just short of the event.
        self._offset += max(min([now + seconds, *coming]) + 1e-9 - now, 0.0)
        self._last_sleep = self.now()

    def end_when_idle(self, role: Role) -> None:
        """Its workers hold nothing."""

    def has_workers(self) -> bool:
        return True

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[Callable[[], float]]:
        """Around what a worker would do. Gives a function that says how long that has taken."""
        began = self._real_clock()
        yield lambda: self._real_clock() - began
        self._offset -= self._real_clock() - began

    def _new_slot(self, role: Role) -> SimulatedSlot:
        with self.off_the_clock():
            role.warm_up()
        self._simulated.append(SimulatedSlot(self))
        return self._simulated[-1]
