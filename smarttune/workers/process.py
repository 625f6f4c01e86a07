"""One worker process that can be killed without harm to the others."""

import contextlib
import os
import pickle
import queue
import shutil
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import connection

import cloudpickle

from smarttune.core.backend import Task
from smarttune.core.errors import LOGGER, describe, warn_once
from smarttune.core.host import NeedsFork, is_host_trouble
from smarttune.workers.interface import TaskResult
from smarttune.workers.spawning import MAX_RESTARTS, Forked, Spawned, Spawner
from smarttune.workers.worker_loop import OUTPUT_FILE


class _Worker:
    """A process, and the thread that sends it tasks and receives their results."""

    def __init__(self, process: Spawned | Forked, on_news: Callable[[], None]) -> None:
        self.process, self.folder = process, process.folder
        self.tasks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.done: TaskResult | None = None
        self.thread = threading.Thread(target=self._talk, args=(on_news,), name="smarttune worker", daemon=True)
        self.thread.start()

    def send(self, task: Task) -> None:
        self.done = None
        self.tasks.put(cloudpickle.dumps((task.function, task.args)))

    def has_died(self) -> bool:
        return bool(connection.wait([self.process.sentinel], 0))

    def kill(self) -> None:
        self.process.kill()
        self.tasks.put(None)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _talk(self, on_news: Callable[[], None]) -> None:
        self.process.wait_until_started()
        with self.process.pipe:
            while (task := self.tasks.get()) is not None:
                began = time.perf_counter()
                self.done = replace(self._ask(task), seconds=time.perf_counter() - began)
                on_news()
            self.process.join()

    def _ask(self, task: bytes) -> TaskResult:
        pipe = self.process.pipe
        with contextlib.suppress(EOFError, OSError):
            pipe.send_bytes(task)
            if pipe in connection.wait(list({pipe, self.process.sentinel})):
                reply = pipe.recv_bytes()
                try:
                    done: TaskResult = pickle.loads(reply)
                except Exception as error:
                    return TaskResult(crash=describe(error))
                return done
        code, output = self.process.join(5.0), ""
        cause = f" ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})" if code is not None else ""
        with contextlib.suppress(OSError), (self.folder / OUTPUT_FILE).open(errors="replace") as file:
            # The rest is Python's stack dump, which says nothing about the user's kernel.
            output = file.read(1 << 20).split("Fatal Python error")[0].strip()[-1000:]
        crash = f"the worker died{cause}" + (f": {output}" if output else "")
        return TaskResult(crash=crash, by_alarm=code == -signal.SIGALRM)


class ProcessSlot:
    """A place for one worker, which is replaced whenever it dies or is killed."""

    def __init__(self, spawner: Spawner, on_news: Callable[[], None]) -> None:
        self._role, self._spawner, self._on_news = spawner.role, spawner, on_news
        self._worker: _Worker | None = None
        # The submitted task, and the fork of the caller that has taken it over from the worker.
        self._task: Task | None = None
        self._fork: _Worker | None = None
        self.busy = self._is_starting = False
        self._start_failure: str | None = None
        self._restarts = 0

    @property
    def pid(self) -> int | None:
        return None if self._worker is None else self._worker.process.pid

    def start(self) -> None:
        if self._worker is None:
            self._worker = _Worker(self._spawner.start(), self._on_news)
            self._worker.send(self._role.warm_up)
            self._is_starting = True

    def ready(self) -> bool:
        if self.busy:
            return False
        if self._start_failure is not None:
            return True
        if self._worker is not None and not self._is_starting and self._worker.has_died():
            self.kill()  # It died while idle, which is no config's fault.
        self.start()
        assert self._worker is not None
        if self._is_starting and (done := self._worker.done) is not None:
            self._is_starting = False
            if done.crash is not None:
                self.kill()
                if is_host_trouble(done.crash) and self._restarts < MAX_RESTARTS:
                    self._restarts += 1
                    return self.ready()
                self._start_failure = f"a {self._role.name} worker could not start: {done.crash}"
            self._restarts = 0
        return not self._is_starting

    def submit(self, task: Task) -> None:
        if self._start_failure is None:
            assert self._worker is not None
            with contextlib.suppress(OSError):
                os.truncate(self._worker.folder / OUTPUT_FILE, 0)
            self._worker.send(task)
            self._task = task
        else:
            self._on_news()
        self.busy = True

    def poll(self) -> TaskResult | None:
        if not self.busy:
            return None
        if self._worker is None or self._start_failure is not None:
            done, self._start_failure = TaskResult(crash=self._start_failure, started=False), None
        elif (answered := (self._fork or self._worker).done) is None:
            return None
        elif isinstance(answered.answer, NeedsFork):
            self._hand_to_fork(answered.answer)
            return None
        else:
            done = answered
        self.busy = False
        self._end_task()
        if done.crash is not None:
            self.kill()
        return done

    def _hand_to_fork(self, need: NeedsFork) -> None:
        assert self._task is not None and self._fork is None, "a fork has all that the caller has"
        warn_once(need.reason, f"forks of this process stand in for the workers, since {need.reason}", LOGGER.info)
        need.prepare()
        self._fork = _Worker(self._spawner.fork_caller(), self._on_news)
        self._fork.send(self._task)

    def _end_task(self) -> None:
        fork, self._fork, self._task = self._fork, None, None
        if fork is not None:
            fork.kill()

    def kill(self) -> None:
        self._end_task()
        worker, self._worker = self._worker, None
        self.busy = self._is_starting = False
        if worker is not None:
            worker.kill()
            if self._role.holds_device:
                worker.thread.join()
