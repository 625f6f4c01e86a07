"""Workers on a simulated clock, for replay. The time that the search itself spends thinking is real, and counts."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from smarttune.core.backend import Role, Simulated, Task
from smarttune.workers.interface import Steps, TaskResult
from smarttune.workers.pool import Pool

# The measured time from a kill until a forked worker has answered its next task.
RESTART_SECONDS = 0.02


class SimulatedSlot:
    """A worker whose tasks answer at once, and whose answer is held back until the clock has reached its end."""

    was_evicted = False

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._running: Simulated | None = None
        self.next_news = 0.0

    def claim(self) -> bool:
        return True

    def ready(self) -> bool:
        return self._running is None and self._now() >= self.next_news

    def submit(self, task: Task) -> None:
        self._running = task()
        self.next_news = self._now() + self._running.seconds

    def poll(self) -> TaskResult | None:
        if self._running is None or self._now() < self.next_news:
            return None
        took, self._running = self._running, None
        return TaskResult(took.answer)

    def kill(self) -> None:
        self._running, self.next_news = None, self._now() + RESTART_SECONDS


class SimulatedWorkers:
    """The workers of one search, with a clock that jumps ahead whenever the search waits."""

    def __init__(self, count: int, real_clock: Callable[[], float] = time.perf_counter) -> None:
        self._real_clock = real_clock
        self._offset = -real_clock()
        self._last_wait = 0.0
        self.compilers = [SimulatedSlot(self.now) for _ in range(count)]
        self.timer = SimulatedSlot(self.now)

    def now(self) -> float:
        return self._real_clock() + self._offset

    def wait(self, until: float) -> Steps[None]:
        news = (slot.next_news for slot in (*self.compilers, self.timer) if slot.next_news > self._last_wait)
        # A hair later, so that rounding cannot leave the clock just short of the event.
        self._offset += max(min(until, min(news, default=math.inf)) + 1e-9 - self.now(), 0.0)
        self._last_wait = self.now()
        yield 0.0


class SimulatedPool(Pool):
    """A pool that starts no process. Each search gets simulated workers of its own."""

    def __init__(self, real_clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__()
        self._real_clock = real_clock

    def lease(self, compiler: Role, count: int, *others: Any, **more: Any) -> Any:
        return contextlib.nullcontext(SimulatedWorkers(count, self._real_clock))

    def has_workers(self) -> bool:
        return True
