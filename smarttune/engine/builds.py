"""The process's table of builds. Each runs once for all the jobs that want it, and is killed when none does."""

import math
from dataclasses import dataclass, field
from typing import Any

from smarttune.core.backend import Role, Task
from smarttune.core.errors import describe
from smarttune.core.host import is_host_trouble
from smarttune.engine.job import Job, Priority
from smarttune.workers.host_share import PATIENCE_SECONDS, POLL_SECONDS
from smarttune.workers.interface import Slot, TaskResult
from smarttune.workers.pool import Pool

# Background jobs together may use this share of the compile workers.
BACKGROUND_SHARE = 0.5
# A caller who waits gets so many workers at once, even if background builds hold all the others for minutes.
WORKERS_FOR_WAITER = 3


@dataclass(eq=False)
class Build:
    """One task for a compile worker: a binary or a launcher."""

    task: Task
    # The job that asked first. For all others the build is as good as cached.
    owner: "Compilers"
    wanted_by: list["Compilers"] = field(default_factory=list)
    # When it started and ended on the pool's clock, and the number of its worker.
    began: float | None = None
    ended: float = math.inf
    worker: int = 0
    result: TaskResult | None = None
    # Since when it has waited for another process of this host, which is building the same.
    held_since: float = math.inf

    @property
    def priority(self) -> Priority:
        return min(each.job.priority for each in self.wanted_by)

    @property
    def gives_way(self) -> bool:
        return all(each.gives_way for each in self.wanted_by)


class Compilers:
    """One job's access to the compile workers."""

    def __init__(self, table: "Builds", job: Job[Any], role: Role, workers: int) -> None:
        self.job = job
        self.role = role
        self._most_workers = workers
        self.builds: set[Build] = set()
        self.unfinished: set[Build] = set()
        # Whether it has had work and found no room for it since it was last woken.
        self.lacks_room = False
        # Whether it only gets workers that would be idle, and gives them back when another job has work for them.
        self.gives_way = False
        self._table = table

    @property
    def workers(self) -> int:
        """The most builds that may run in the process for one of this job's to start."""
        return self._table.pool.host.limit(self._most_workers)

    def room(self) -> int:
        """How many more builds it should ask for now. A sampler chooses best if it chooses just in time."""
        with self._table.lock:
            return self._table.room_for(self)

    def want(self, task: Task) -> Build:
        """The build of the task's name, which may be new, running or finished. Its start and its end wake the job."""
        if task.in_caller:
            began = self._table.pool.now()
            result = TaskResult(task())
            self.job.wake()
            return Build(task, self, began=began, ended=self._table.pool.now(), result=result)
        with self._table.lock:
            return self._table.add(self, task)

    def give_up(self, build: Build) -> None:
        with self._table.lock:
            self._table.remove(self, build)

    def seconds_of(self, build: Build) -> float:
        """How long the build has run."""
        return 0.0 if build.began is None else min(build.ended, self._table.pool.now()) - build.began


class Builds:
    """Every build that some job wants, and the rule for which one an idle worker takes.

    A finished build stays for as long as a job that wanted it does. After that, the compiler's cache has it.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.lock = pool.lock
        # How many callers wait for all background jobs, which may then use every worker.
        self.waiters = 0
        self._users: list[Compilers] = []
        self._named: dict[tuple[str, str], Build] = {}
        self._queued: list[Build] = []
        self._running: dict[Build, Slot] = {}

    def join(self, job: Job[Any], role: Role, workers: int, at_once: int) -> Compilers:
        """`at_once` workers start now, side by side, and the others when a build finds none idle."""
        self.pool.host.announce(len(self._running))
        self.pool.slots(role, self.pool.host.limit(at_once))
        self._users.append(Compilers(self, job, role, workers))
        return self._users[-1]

    def leave(self, user: Compilers) -> None:
        for build in list(user.builds):
            self.remove(user, build)
        self._users.remove(user)
        self.pool.refresh(user.role)
        if all(other.role.name != user.role.name for other in self._users):
            self.pool.end_when_idle(user.role)

    @property
    def poll_seconds(self) -> float:
        """How soon `advance` is due without any news. Other processes send none."""
        return POLL_SECONDS if any(build.held_since < math.inf for build in self._queued) else math.inf

    def has(self, job: Job[Any]) -> bool:
        return any(user.job is job for user in self._users)

    def add(self, user: Compilers, task: Task) -> Build:
        build = self._named.get((user.role.name, task.name))
        if build is None:
            build = Build(task, user)
            self._queued.append(build)
            if task.name:
                self._named[user.role.name, task.name] = build
        if build not in user.builds:
            build.wanted_by.append(user)
            user.builds.add(build)
        if build.result is None:
            user.unfinished.add(build)
            self._start_queued()
        else:
            user.job.wake()
        return build

    def remove(self, user: Compilers, build: Build) -> None:
        if build not in user.builds:
            return
        user.builds.remove(build)
        user.unfinished.discard(build)
        build.wanted_by.remove(user)
        if build.wanted_by:
            return
        self._forget(build)
        if build in self._running:
            self._stop(build).kill()
        elif build in self._queued:
            self._queued.remove(build)

    def room_for(self, user: Compilers) -> int:
        """Each job may keep an equal share of the workers busy, and more while they would be idle.

        Compiling ahead gets its share too: its builds will be needed, while a search's further guesses may not.
        """
        limit = self._limit(user)
        if user.gives_way:
            return limit - len(self._running) - len(self._queued)
        is_behind = user.job.priority is Priority.BACKGROUND
        # A sweep's planner asks for no more than the workers can take, however many its searches.
        others = (each for each in self._users if not each.gives_way and each.job.priority is not Priority.SWEEP)
        peers = sum((other.job.priority is Priority.BACKGROUND) == is_behind for other in others) or 1
        queued = [build for build in self._queued if is_behind or build.priority is not Priority.BACKGROUND]
        taken = sum(not build.gives_way for build in [*self._running, *queued])
        return max(math.ceil(limit / peers) - len(user.unfinished), limit - taken)

    def advance(self) -> None:
        """Collect what has finished, start what waits, and wake the jobs that this concerns."""
        for build, slot in list(self._running.items()):
            if (result := slot.poll()) is not None:
                self._stop(build)
                self._finish(build, result)
        self._start_queued()
        for user in self._users:
            if user.lacks_room and self.room_for(user) > 0:
                user.lacks_room = False
                user.job.wake()

    def _limit(self, user: Compilers) -> int:
        """How many builds of this job's priority may run at once."""
        if user.job.priority is not Priority.BACKGROUND:
            return user.workers
        present = {other.job.priority for other in self._users}
        if Priority.BLOCKING in present:
            return 0
        if self.waiters:
            return user.workers
        # The cores of a caller who waits are idle, so only a few workers are kept for its next kernel.
        spare = user.workers - WORKERS_FOR_WAITER if Priority.FIRST_CONFIG in present else 0
        return max(int(user.workers * BACKGROUND_SHARE), spare, 1)

    def _may_start(self, build: Build) -> bool:
        user = min(build.wanted_by, key=lambda each: (each.job.priority, -each.workers))
        running = len(self._running)
        behind = sum(other.priority is Priority.BACKGROUND for other in self._running)
        if user.job.priority is Priority.BACKGROUND:
            return running < user.workers and behind < self._limit(user)
        is_owed_one = running - behind < min(WORKERS_FOR_WAITER, user.workers)
        return running < user.workers or (is_owed_one and running < 2 * user.workers + WORKERS_FOR_WAITER)

    def _start_queued(self) -> None:
        """The most urgent build goes first, then the one that most jobs want, and then the oldest."""
        for build in sorted(self._queued, key=lambda build: (build.priority, build.gives_way, -len(build.wanted_by))):
            if not (self._may_start(build) or self._make_way_for(build)):
                return
            if (found := self._idle_worker(build.owner.role)) is None or self._is_held(build):
                continue
            build.worker, slot = found
            build.began = self.pool.now()
            self._queued.remove(build)
            self._running[build] = slot
            self.pool.host.announce(len(self._running))
            try:
                slot.submit(build.task)
            except Exception as error:
                self._stop(build)
                self._finish(build, TaskResult(crash=describe(error)))
                continue
            for user in build.wanted_by:
                user.job.wake()

    def _is_held(self, build: Build) -> bool:
        """Whether another process is building it. If none is, the others now wait for this one."""
        if not build.task.fills_cache or self.pool.host.claim(build.task.name):
            return False
        build.held_since = min(build.held_since, self.pool.now())
        return self.pool.now() < build.held_since + PATIENCE_SECONDS

    def _stop(self, build: Build) -> Slot:
        slot = self._running.pop(build)
        self.pool.host.release(build.task.name)
        self.pool.host.announce(len(self._running))
        return slot

    def _make_way_for(self, build: Build) -> bool:
        """Put the youngest build that gives way back into the queue, if a caller needs this one. Says if it has."""
        stopped = next((other for other in reversed(self._running) if other.gives_way), None)
        if stopped is None or build.gives_way or build.priority is Priority.BACKGROUND:
            return False
        self._stop(stopped).kill()
        stopped.began = None
        self._queued.append(stopped)
        return True

    def _idle_worker(self, role: Role) -> tuple[int, Slot] | None:
        """A worker that is ready, with its number. If all are busy, one more is started."""
        busy = [slot for build, slot in self._running.items() if build.owner.role.name == role.name]
        slots = self.pool.slots(role, len(busy) + 1)
        return next(((number, slot) for number, slot in enumerate(slots) if slot not in busy and slot.ready()), None)

    def _finish(self, build: Build, result: TaskResult) -> None:
        build.result = result
        build.ended = self.pool.now()
        if result.crash is not None or is_host_trouble(getattr(result.answer, "error", None)):
            # The cause may pass, so whoever asks again gets a new try.
            self._forget(build)
        for user in build.wanted_by:
            user.unfinished.remove(build)
            user.job.wake()

    def _forget(self, build: Build) -> None:
        name = build.owner.role.name, build.task.name
        if self._named.get(name) is build:
            del self._named[name]
