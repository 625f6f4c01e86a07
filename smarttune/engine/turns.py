"""Taking turns on each GPU, and which jobs' copies stay loaded in its timing worker between their turns."""

import math
from typing import Any

from smarttune.core.backend import Role, Task
from smarttune.engine.job import Job, Priority
from smarttune.workers.interface import Slot, TaskResult
from smarttune.workers.pool import Pool


class Timer:
    """One job's access to a GPU. The job keeps its turn for as long as it gives the GPU one task after another."""

    def __init__(self, turns: "Turns", job: Job[Any], device: str, role: Role | None) -> None:
        """With no `role`, tasks run in the caller's process."""
        self.job = job
        self.device = device
        self.role = role
        self.slot: Slot | None = turns.pool.slots(role, 1)[0] if role else None
        self.is_busy = False
        self.result: TaskResult | None = None
        # Since when it has waited for its turn, and when it last had one.
        self.waiting_since = math.inf
        self.last_turn = 0.0
        # The name and the size of its copies, while the worker has them.
        self.copies: tuple[str, float] | None = None
        # Whether another job has launched since they were loaded. A stray write may have reached them then.
        self.is_exposed = False
        self._turns = turns

    def ready(self) -> bool:
        """Take the turn if a task could start at once. If not, the job is woken when one can."""
        with self._turns.lock:
            return not self.is_busy and self._turns.take(self)

    def submit(self, task: Task, *, launches: bool = True) -> None:
        if task.in_caller or self.slot is None:
            # The trial needs the memory that the worker holds.
            self.kill()
            self.slot = None
            self.result = TaskResult(task())
            self.is_busy = True
            self.job.wake()
            return
        with self._turns.lock:
            for other in self.neighbours():
                other.is_exposed |= launches
            self.slot.submit(task)
            self.is_busy = True

    def poll(self) -> TaskResult | None:
        """The end of the submitted task, once."""
        with self._turns.lock:
            result, self.result = self.result, None
            if result is not None:
                self.is_busy = False
            return result

    def kill(self) -> None:
        """End the worker with its task and everyone's copies, unless it is another job's turn."""
        with self._turns.lock:
            self.is_busy = False
            self.result = None
            if self.slot is not None and self._turns.holders.get(self.device, self) is self:
                self.unload_all()
                self.slot.kill()

    def neighbours(self) -> list["Timer"]:
        """The other jobs whose copies are in the same worker, the one with the latest turn first."""
        others = (each for each in self._turns.on(self.device) if each is not self and each.slot is self.slot)
        return sorted((each for each in others if each.copies), key=lambda each: -each.last_turn)

    def keep_within(self, budget: float) -> list[str]:
        """Unload the neighbours that do not fit into so many bytes. Gives the names of the copies that stay."""
        kept = []
        with self._turns.lock:
            for other in self.neighbours():
                assert other.copies is not None
                name, size = other.copies
                budget -= size
                if budget >= 0:
                    kept.append(name)
                else:
                    other.copies = None
        return kept

    def unload_all(self) -> None:
        self.keep_within(-1)
        self.copies = None


class Turns:
    """The record of whose turn it is on each device. It goes to the most urgent job, and then to the longest waiter."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.lock = pool.lock
        self.holders: dict[str, Timer] = {}
        # What the tasks of background jobs have taken, until the engine charges it.
        self.background_seconds = 0.0
        self._timers: list[Timer] = []

    def join(self, job: Job[Any], device: str, role: Role | None) -> Timer:
        self._timers.append(Timer(self, job, device, role))
        return self._timers[-1]

    def leave(self, timer: Timer) -> None:
        """A job that ends early has a task running, or its copies loaded. Neighbours free those with their own."""
        if timer.is_busy or (timer.copies and not timer.neighbours()):
            timer.kill()
        self._release(timer)
        self._timers.remove(timer)
        if timer.role is not None:
            self.end_when_idle(timer.role)

    def end_when_idle(self, role: Role) -> None:
        if all(timer.role is None or timer.role.name != role.name for timer in self._timers):
            self.pool.end_when_idle(role)

    def on(self, device: str) -> list[Timer]:
        return [timer for timer in list(self._timers) if timer.device == device]

    def take(self, timer: Timer) -> bool:
        if self.holders.get(timer.device, timer) is not timer or not self._can_have_turn(timer):
            timer.waiting_since = min(timer.waiting_since, self.pool.now())
            return False
        self.holders[timer.device] = timer
        timer.waiting_since = math.inf
        timer.last_turn = self.pool.now()
        return True

    def before_step(self, job: Job[Any]) -> None:
        """A job that still wants the GPU asks again."""
        for timer in self._timers:
            if timer.job is job:
                timer.waiting_since = math.inf

    def after_step(self, job: Job[Any]) -> None:
        for timer in list(self.holders.values()):
            if timer.job is job and not timer.is_busy:
                self._release(timer)

    def advance(self) -> None:
        """Wake the jobs whose task has ended, and those whose turn it is."""
        for timer in self.holders.values():
            if timer.is_busy and timer.result is None and timer.slot is not None:
                timer.result = timer.slot.poll()
                if timer.result is not None:
                    timer.job.wake()
                    if timer.job.priority is Priority.BACKGROUND:
                        self.background_seconds += timer.result.seconds
        waiting = [each for each in self._timers if each.waiting_since < math.inf and each.device not in self.holders]
        # One job of each thread is woken, since a thread may be busy with something else.
        woken = set()
        for timer in sorted(waiting, key=lambda timer: (timer.job.priority, timer.waiting_since)):
            place = timer.device, timer.job.news
            if place not in woken and self._can_have_turn(timer):
                woken.add(place)
                timer.job.wake()

    def _can_have_turn(self, timer: Timer) -> bool:
        """A background job also stands back for a blocking one that has nothing to time just now."""
        if timer.job.is_paused:
            return False
        own = timer.job.priority
        for other in self.on(timer.device):
            is_blocked = own is Priority.BACKGROUND and other.job.priority is Priority.BLOCKING
            if is_blocked or (other.job.priority < own and other.waiting_since < math.inf):
                return False
        return timer.slot is None or timer.slot.ready()

    def _release(self, timer: Timer) -> None:
        if self.holders.get(timer.device) is timer:
            del self.holders[timer.device]
