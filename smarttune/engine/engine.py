"""The engine: the one loop that advances all jobs of a process, on one table of builds and with turns on each GPU.

A job that a caller waits for is stepped by that caller's thread, because a user's grid, hooks and timer may depend on
its device, stream, grad mode and locks. All other jobs are stepped by one further thread, which runs the same loop.
"""

import atexit
import contextlib
import math
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from smarttune.core.backend import Role, Task
from smarttune.core.settings import DEFAULT_COMPILE_TIMEOUT, default_workers
from smarttune.core.threads import SEARCH_THREAD
from smarttune.engine.builds import Build, Builds, Compilers
from smarttune.engine.job import POLL_SECONDS, Job, Priority, Steps, T
from smarttune.engine.regressor import Regressor
from smarttune.engine.turns import Timer, Turns
from smarttune.search.gaussian_process import find_blas
from smarttune.workers.interface import TaskResult
from smarttune.workers.pool import Pool

# Background jobs together may keep the GPU or this process's interpreter busy for this share of the time.
TIME_SHARE = 0.1
# They may save up so many seconds while there is nothing to do, which lets a short search end without a rest.
BURST_SECONDS = 1.0
# A key's first call has the interpreter to itself for at most so long. One that takes longer is waiting for a binary.
FIRST_CALL_SECONDS = 0.03
# At exit, a job gets so long to store its trials. Only a user's own function, or an import, can hold it up.
EXIT_SECONDS = 3.0
# In a caller's own thread, only the searches of a sweep have these.
_OF_SWEEPS = Priority.FIRST_CONFIG, Priority.SWEEP


class TokenBucket:
    """The seconds that background jobs may still spend."""

    def __init__(self) -> None:
        self._seconds = BURST_SECONDS
        self._counted = time.monotonic()

    def spend(self, seconds: float) -> float:
        """Gives how long it now takes until nothing is owed."""
        now = time.monotonic()
        self._seconds = min(self._seconds + TIME_SHARE * (now - self._counted), BURST_SECONDS) - seconds
        self._counted = now
        return max(-self._seconds / TIME_SHARE, 0.0)

    def forgive(self) -> None:
        self._seconds = max(self._seconds, 0.0)


class _Thread(threading.local):
    """The event that wakes this thread's loop, and the jobs that are in the middle of a step here."""

    def __init__(self) -> None:
        self.news = threading.Event()
        self.stepping: list[Job[Any]] = []
        self.cpu_seconds = 0.0


class Engine:
    """The jobs of a process, and all that they share."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.lock = pool.lock
        self.now = pool.now
        self.builds = Builds(pool)
        self.turns = Turns(pool)
        self.regressor = Regressor(pool)
        self.bucket = TokenBucket()
        self._jobs: list[Job[Any]] = []
        self._thread = _Thread()
        # The thread behind the callers, which lives while it has jobs, and the event that wakes it.
        self._behind: threading.Thread | None = None
        self._news_behind = threading.Event()
        self._paused_until = -math.inf
        self._pid: int | None = None
        self._is_closed = False
        # The searches in the order of their start, each with whether others may run beside it.
        self._line: dict[Job[Any], bool] = {}
        pool.on_news = self._wake_threads

    def start(self, work: Callable[[Job[T]], Steps[T]], priority: Priority = Priority.BLOCKING) -> Job[T]:
        """Add a job that this thread will wait for. It advances whenever the thread waits for any job."""
        return self._add(Job(self, work, priority, self._thread.news, None))

    def start_behind(
        self, work: Callable[[Job[T]], Steps[T]], priority: Priority, on_end: Callable[[], None] | None = None
    ) -> Job[T] | None:
        """Add a job for the thread behind the callers. Gives None if the process is exiting."""
        self._close_at_exit()
        with self.lock:
            if self._is_closed:
                return None
            if self._behind is None:
                thread = threading.Thread(target=self._work_behind, name=SEARCH_THREAD, daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    return None  # Python 3.12 starts no thread once the interpreter shuts down.
                self._behind = thread
            return self._add(Job(self, work, priority, self._news_behind, on_end))

    def run_until(self, is_over: Callable[[], bool]) -> None:
        """Step this thread's jobs until the condition holds.

        If a sweep's searches are among them, they then finish their turn on the GPU, for the user's code to have it.
        """
        self._loop(is_over)
        if self._thread.stepping or self._thread.news is self._news_behind:
            return
        paused = [job for job in list(self._jobs) if job.news is self._thread.news and job.priority in _OF_SWEEPS]
        try:
            for job in paused:
                job.is_paused = True
            self._loop(lambda: not any(timer.job in paused for timer in list(self.turns.holders.values())))
        finally:
            for job in paused:
                job.is_paused = False

    def _loop(self, is_over: Callable[[], bool]) -> None:
        """The loop. It steps this thread's jobs, each when it is due and the most urgent first."""
        news = self._thread.news
        try:
            while not is_over():
                news.clear()
                with self.lock:
                    self.builds.advance()
                    self.turns.advance()
                    self.regressor.advance()
                    own = [job for job in self._jobs if job.news is news and job.can_step]
                    rest = self._rest_seconds() if news is self._news_behind else 0.0
                    resting = [job for job in own if rest and job.priority is Priority.BACKGROUND]
                    awake = [job for job in own if job not in resting or job.is_cancelled]
                    now = self.now()
                    longest = min(rest or 60.0, self.builds.poll_seconds, 60.0)
                    due = [job for job in awake if job.due <= now]
                if due:
                    self._step(min(due, key=lambda job: (job.priority, job.due)))
                    continue
                self.pool.sleep(news, min([longest, *(job.due - now for job in awake)]))
                for job in resting:
                    job.began += self.now() - now
        except BaseException:
            self._cancel_own_jobs()
            raise

    def current_job(self) -> Job[Any] | None:
        """The job from whose step this is called, as a user's hook is."""
        return next(reversed(self._thread.stepping), None)

    def wait_for_turn(
        self, job: Job[Any], device: str, stack: contextlib.ExitStack, *, overlap: bool, lacks_room: Callable[[], bool]
    ) -> Steps[None]:
        """A search without overlap runs alone. One with no room for its copies waits for the others on its GPU.

        A caller does not queue behind background searches, which stand back instead.
        """
        with self.lock:
            conflicts = [
                other
                for other, their_overlap in self._line.items()
                if not (overlap and their_overlap)
                and (
                    other.priority is Priority.BLOCKING or job.priority is Priority.BACKGROUND or other.news is job.news
                )
            ]
            self._line[job] = overlap
        stack.callback(self._leave_line, job)

        def may_get_room() -> bool:
            # A sweep's searches stand still while its function waits for this thread.
            others = (timer.job for timer in self.turns.on(device))
            return any(other.priority is not Priority.SWEEP or other.news is job.news for other in others)

        while any(other in self._line for other in conflicts) or (may_get_room() and lacks_room()):
            yield POLL_SECONDS

    @contextlib.contextmanager
    def compilers(self, job: Job[Any], role: Role, workers: int, at_once: int) -> Iterator[Compilers]:
        """Meanwhile the job can ask for builds."""
        with self.lock:
            user = self.builds.join(job, role, workers, at_once)
        try:
            yield user
        finally:
            with self.lock:
                self.builds.leave(user)
            self._wake_threads()

    @contextlib.contextmanager
    def timer(self, job: Job[Any], device: str, role: Role | None) -> Iterator[Timer]:
        """Meanwhile the job can take turns on the device. With no `role`, its tasks run in this process."""
        with self.lock:
            timer = self.turns.join(job, device, role)
        try:
            yield timer
        finally:
            with self.lock:
                self.turns.leave(timer)
            self._wake_threads()

    def start_early(self, role: Role) -> None:
        """Start one worker before any job needs it. If the role forks, the others then take no time."""
        with self.lock:
            if not self._jobs:
                self.pool.close_if_cleaned_away()
            self.pool.slots(role, 1)
            self.turns.end_when_idle(role)

    def has_ready_workers(self, role: Role) -> bool:
        """Whether any worker of the role has finished starting."""
        with self.lock:
            return any(slot.busy or slot.ready() for slot in self.pool.slots(role, 0))

    def run_task(self, role: Role, task: Task, seconds: float = math.inf) -> TaskResult:
        """Run one task in the role's first worker, which is killed if the task takes longer than `seconds`."""

        def steps(job: Job[TaskResult]) -> Steps[TaskResult]:
            with self.timer(job, role.name, role) as timer:
                while job.now() < seconds:
                    if (result := timer.poll()) is not None:
                        return result
                    if timer.ready():
                        timer.submit(task)
                    yield from job.wait(seconds)
                return TaskResult(crash=f"the worker did not answer in {seconds:.3g} s")

        return self.start(steps).result()

    def build_all(
        self, role: Role, tasks: Sequence[Task], on_progress: Callable[[int], object] = lambda done: None
    ) -> list[TaskResult]:
        """Run the tasks in the compile workers, before any builds that nobody waits for."""

        def steps(job: Job[list[TaskResult]]) -> Steps[list[TaskResult]]:
            workers = default_workers()
            waiting = list(enumerate(tasks))[::-1]
            builds: dict[int, Build] = {}
            results: dict[int, TaskResult] = {}
            with self.compilers(job, role, workers, min(workers, len(tasks))) as compilers:
                while waiting or builds:
                    while waiting and len(builds) <= workers:
                        place, task = waiting.pop()
                        builds[place] = compilers.want(task)
                    for place, build in list(builds.items()):
                        if build.result is not None or compilers.seconds_of(build) >= DEFAULT_COMPILE_TIMEOUT:
                            results[place] = build.result or TaskResult(crash="it took too long to compile")
                            compilers.give_up(builds.pop(place))
                            job.wake()
                    on_progress(len(results))
                    yield DEFAULT_COMPILE_TIMEOUT - max(map(compilers.seconds_of, builds.values()), default=0.0)
            return [results[place] for place in range(len(tasks))]

        return self.start(steps).result() if tasks else []

    @contextlib.contextmanager
    def hurried(self) -> Iterator[None]:
        """Meanwhile a caller waits for the background jobs, which take all workers and never rest."""
        with self.lock:
            self.builds.waiters += 1
        self._news_behind.set()
        try:
            yield
        finally:
            with self.lock:
                self.builds.waiters -= 1

    @contextlib.contextmanager
    def caller_first(self) -> Iterator[None]:
        """Meanwhile background jobs take no step. One that computes would halve the caller's speed."""
        self._paused_until = time.monotonic() + FIRST_CALL_SECONDS
        try:
            yield
        finally:
            self._paused_until = -math.inf
            self._news_behind.set()

    def interrupt(self) -> None:
        """Pass Ctrl-C on to the jobs that other threads wait for."""
        for job in list(self._jobs):
            if job.news is not self._news_behind:
                job.cancel(KeyboardInterrupt)

    def _add(self, job: Job[T]) -> Job[T]:
        with self.lock:
            if not self._jobs:
                self.pool.close_if_cleaned_away()
            self._jobs.append(job)
        self._news_behind.set()
        return job

    def _step(self, job: Job[Any]) -> None:
        with self.lock:
            self.turns.before_step(job)
        self._thread.stepping.append(job)
        try:
            job.step()
        finally:
            self._thread.stepping.pop()
            with self.lock:
                self.turns.after_step(job)
                if job.done():
                    self._jobs.remove(job)

    def _cancel_own_jobs(self) -> None:
        """Ctrl-C is meant for all of this thread's jobs, and for the workers if no other job is left."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._kill_workers_if_unused)
            for job in list(self._jobs):
                if job.news is self._thread.news and job.can_step:
                    job.cancel()
                    stack.callback(self._step, job)

    def _kill_workers_if_unused(self) -> None:
        with self.lock:
            if not self._jobs:
                self.pool.kill_workers()

    def _rest_seconds(self) -> float:
        """Charge the background jobs for their time, and say how long they must pause. It is free if a caller waits."""
        cpu_seconds = time.thread_time()
        spent = cpu_seconds - self._thread.cpu_seconds + self.turns.background_seconds
        self._thread.cpu_seconds = cpu_seconds
        self.turns.background_seconds = 0.0
        if self.builds.waiters or any(job.priority < Priority.BACKGROUND for job in self._jobs):
            self.bucket.forgive()
            return 0.0
        return max(self.bucket.spend(spent), self._paused_until - time.monotonic())

    def _leave_line(self, job: Job[Any]) -> None:
        with self.lock:
            del self._line[job]

    def _wake_threads(self) -> None:
        """Workers' threads call this, and so it must not wait for the lock."""
        for news in {job.news for job in list(self._jobs)}:
            news.set()

    def _work_behind(self) -> None:
        self._thread.news = self._news_behind

        def is_out_of_jobs() -> bool:
            with self.lock:
                if all(job.news is not self._news_behind for job in self._jobs):
                    self._behind = None
                    return True
                return False

        while True:
            # A user's hook may raise anything. The jobs are cancelled then, and later ones still need the thread.
            with contextlib.suppress(BaseException):
                self.run_until(is_out_of_jobs)
                return

    def _close_at_exit(self) -> None:
        if self._pid is None:
            self._pid = os.getpid()
            find_blas()
            # A daemon thread that is inside torch when Python shuts down aborts the process. A child of multiprocessing
            # runs no `atexit`, and there this must come before the pool's own finaliser.
            atexit.register(self._close)
            multiprocessing.util.Finalize(None, self._close, exitpriority=200)

    def _close(self) -> None:
        if self._pid != os.getpid() or self._is_closed:
            return
        self._is_closed = True
        for job in list(self._jobs):
            if job.news is self._news_behind:
                job.cancel()
        if (thread := self._behind) is not None:
            thread.join(EXIT_SECONDS)
