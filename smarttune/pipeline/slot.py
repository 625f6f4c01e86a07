"""One loky worker that can be killed without harm to the others."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing import connection
from pathlib import Path
from typing import Any

from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from smarttune.core.backend import Role, Task
from smarttune.core.errors import describe
from smarttune.pipeline.worker_setup import OUTPUT_FILE, enter_worker
from smarttune.pipeline.workers import Done

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_ending_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
_ending_lock, _daemon_flag_lock = threading.Lock(), threading.Lock()


class ProcessSlot:
    """A single-worker executor, because killing one worker of a shared loky pool fails every task in it."""

    def __init__(self, role: Role, home: Path, lifeline: Path, on_news: Callable[[], None]) -> None:
        self._role, self._home, self._lifeline, self._on_news = role, home, lifeline, on_news
        self._executor: Any = None
        self._process: Any = None
        self._folder = home
        self._starting: Future[Any] | None = None
        self._running: Future[Any] | None = None
        self._start_failure: str | None = None

    @property
    def pid(self) -> int | None:
        return None if self._process is None else int(self._process.pid)

    @property
    def busy(self) -> bool:
        return self._running is not None

    def start(self) -> None:
        if self._executor is not None:
            return
        self._folder = Path(tempfile.mkdtemp(dir=self._home))
        self._executor = ProcessPoolExecutor(
            max_workers=1,
            initializer=enter_worker,
            initargs=(str(self._folder), str(self._lifeline)),
            env={**_ONE_THREAD, **self._role.environment},
        )
        with _children_allowed():
            self._starting = self._send(self._role.warm_up)
        self._process = next(iter(self._executor._processes.values()), None)

    def ready(self) -> bool:
        if self._running is not None:
            return False
        if self._start_failure is not None:
            return True
        if self._process is not None and self._starting is None and connection.wait([self._process.sentinel], 0):
            self.kill()  # It died while idle, which is no config's fault.
        self.start()
        if self._starting is not None and self._starting.done():
            error, self._starting = self._starting.exception(), None
            if error is not None:
                self._start_failure = f"a {self._role.name} worker could not start: {self._explain(error)}"
                self.kill()
        return self._starting is None

    def submit(self, task: Task) -> None:
        if self._start_failure is None:
            os.truncate(self._folder / OUTPUT_FILE, 0)
            self._running = self._send(task)
        else:
            self._running = _failed(StartFailure(self._start_failure))
            self._start_failure = None
            self._on_news()

    def poll(self) -> Done | None:
        if self._running is None or not self._running.done():
            return None
        future, self._running = self._running, None
        error = future.exception()
        if error is None:
            return Done(future.result())
        crash = str(error) if isinstance(error, StartFailure) else self._explain(error)
        by_alarm = self._process is not None and self._process.exitcode == -signal.SIGALRM
        self.kill()
        return Done(crash=crash, started=not isinstance(error, StartFailure), by_alarm=by_alarm)

    def kill(self) -> None:
        _wait_until_handed_over(self._running or self._starting)
        self._starting = self._running = None
        executor, process, self._executor, self._process = self._executor, self._process, None, None
        if executor is None:
            return
        if process is not None:
            # A worker that is still starting has no group yet, and a dead one may have left ptxas in its group.
            with contextlib.suppress(ProcessLookupError):
                if process.exitcode is None:
                    os.kill(process.pid, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        threads = executor._executor_manager_thread, getattr(executor._call_queue, "_thread", None)
        with _ending_lock:
            _ending_threads.update(filter(None, threads))
        executor.shutdown(wait=self._role.holds_device, kill_workers=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _send(self, task: Task) -> "Future[Any]":
        future: Future[Any]
        try:
            future = self._executor.submit(task.function, *task.args)
        except BrokenProcessPool as error:
            future = _failed(error)
        future.add_done_callback(lambda _: self._on_news())
        return future

    def _explain(self, error: BaseException) -> str:
        if not isinstance(error, BrokenProcessPool):
            return describe(error)
        code = None
        if self._process is not None:
            self._process.join(1.0)
            code = self._process.exitcode
        cause = f" ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})" if code is not None else ""
        output = ""
        with contextlib.suppress(OSError), (self._folder / OUTPUT_FILE).open(errors="replace") as file:
            # What follows is Python's dump of the stack, which says nothing about the kernel.
            output = file.read(1 << 20).split("Fatal Python error")[0].strip()[-1000:]
        return f"the worker died{cause}" + (f": {output}" if output else "")


def _wait_until_handed_over(future: "Future[Any] | None") -> None:
    """loky's thread dies with a traceback if it is shut down between a task's submission and its taking it up."""
    deadline = time.monotonic() + 0.5
    while future is not None and not (future.running() or future.done()) and time.monotonic() < deadline:
        time.sleep(0.0005)


def wait_for_killed_executors() -> None:
    """Their daemon threads free their semaphores. Cut short by the exit, they make loky warn of a leak."""
    deadline = time.monotonic() + 2.0
    with _ending_lock:
        threads = list(_ending_threads)
    # A manager may still be starting its feeder, which cannot be joined until then.
    for thread in sorted(threads, key=lambda thread: not thread.is_alive()):
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0.0))


class StartFailure(Exception):
    """Stands for the answer of a task whose worker never came up."""


def _failed(error: BaseException) -> "Future[Any]":
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


@contextlib.contextmanager
def _children_allowed() -> Iterator[None]:
    """Python forbids a daemonic process children lest they be orphaned. Ours die with the caller."""
    process = multiprocessing.current_process()
    config: dict[str, Any] = process._config  # type: ignore[attr-defined]
    with _daemon_flag_lock:
        daemonic = process.daemon
        config["daemon"] = False
        try:
            yield
        finally:
            config["daemon"] = daemonic
