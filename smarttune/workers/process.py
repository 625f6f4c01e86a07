"""One worker process that can be killed without harm to the others."""

import contextlib
import multiprocessing.process
import multiprocessing.resource_tracker
import os
import pickle
import queue
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing import connection
from pathlib import Path

import cloudpickle
from joblib.externals.loky.backend import resource_tracker
from joblib.externals.loky.backend.process import LokyProcess

from smarttune.core.backend import Role, Task
from smarttune.core.errors import describe
from smarttune.core.host import is_host_trouble
from smarttune.core.threads import fork_safe_lock
from smarttune.workers.interface import TaskResult
from smarttune.workers.worker_loop import OUTPUT_FILE, serve

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# loky starts Python with -m or -c, which would let a random.py in the working directory hide the standard library's.
_SAFE_PATH = "PYTHONSAFEPATH"
# How often a worker is restarted if the host kills it while it starts.
MAX_RESTARTS = 2
_starting_lock = fork_safe_lock()


class _Worker:
    """A process of joblib's loky backend, and the thread that sends it tasks and receives their results.

    loky's executors would not do: they refuse work once the main thread has ended, fail every task when one worker is
    killed, and make named semaphores that outlive a killed process group.
    """

    def __init__(self, role: Role, home: Path, lifeline: Path, on_news: Callable[[], None]) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=home))
        self._pipe, theirs = connection.Pipe()
        environment = {**_ONE_THREAD, _SAFE_PATH: "1", **role.environment}
        with theirs, _children_allowed():
            self.process = _started((theirs, str(self.folder), str(lifeline)), environment)
            # Hidden from `active_children()`, so that neither the caller nor a forked child waits for it at exit.
            multiprocessing.process._children.discard(self.process)  # type: ignore[attr-defined]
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
        # A worker that is still starting has no group yet, and a dead one may have left ptxas in its group.
        with contextlib.suppress(ProcessLookupError):
            if self.process.exitcode is None:
                os.kill(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.tasks.put(None)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _talk(self, on_news: Callable[[], None]) -> None:
        with self._pipe:
            while (task := self.tasks.get()) is not None:
                began = time.perf_counter()
                self.done = replace(self._ask(task), seconds=time.perf_counter() - began)
                on_news()
        self.process.join()

    def _ask(self, task: bytes) -> TaskResult:
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send_bytes(task)
            if self._pipe in connection.wait([self._pipe, self.process.sentinel]):
                reply = self._pipe.recv_bytes()
                try:
                    done: TaskResult = pickle.loads(reply)
                except Exception as error:
                    return TaskResult(crash=describe(error))
                return done
        self.process.join(5.0)
        code, output = self.process.exitcode, ""
        cause = f" ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})" if code is not None else ""
        with contextlib.suppress(OSError), (self.folder / OUTPUT_FILE).open(errors="replace") as file:
            # The rest is Python's stack dump, which says nothing about the user's kernel.
            output = file.read(1 << 20).split("Fatal Python error")[0].strip()[-1000:]
        crash = f"the worker died{cause}" + (f": {output}" if output else "")
        return TaskResult(crash=crash, by_alarm=code == -signal.SIGALRM)


class ProcessSlot:
    """A place for one worker, which is replaced whenever it dies or is killed."""

    def __init__(self, role: Role, home: Path, lifeline: Path, on_news: Callable[[], None]) -> None:
        self._role, self._home, self._lifeline, self._on_news = role, home, lifeline, on_news
        self._worker: _Worker | None = None
        self.busy = self._is_starting = False
        self._start_failure: str | None = None
        self._restarts = 0

    @property
    def pid(self) -> int | None:
        return None if self._worker is None else int(self._worker.process.pid)

    def start(self) -> None:
        if self._worker is None:
            self._worker = _Worker(self._role, self._home, self._lifeline, self._on_news)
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
        else:
            self._on_news()
        self.busy = True

    def poll(self) -> TaskResult | None:
        if not self.busy:
            return None
        if self._worker is None or self._start_failure is not None:
            done, self._start_failure = TaskResult(crash=self._start_failure, started=False), None
        elif self._worker.done is None:
            return None
        else:
            done = self._worker.done
        self.busy = False
        if done.crash is not None:
            self.kill()
        return done

    def kill(self) -> None:
        worker, self._worker = self._worker, None
        self.busy = self._is_starting = False
        if worker is not None:
            worker.kill()
            if self._role.holds_device:
                worker.thread.join()


def _started(args: tuple[object, ...], environment: dict[str, str], retries: int = MAX_RESTARTS) -> LokyProcess:
    """loky copies `os.environ`, which raises a KeyError if another thread removes a variable just then."""
    process = LokyProcess(target=serve, args=args, env=environment)
    try:
        process.start()
    except KeyError:
        if not retries:
            raise
        return _started(args, environment, retries - 1)
    return process


def start_resource_trackers() -> None:
    """Start the two tracker processes that loky needs. They inherit our environment, so it is changed meanwhile."""
    with _starting_lock, contextlib.ExitStack() as stack:
        if not os.environ.get(_SAFE_PATH):
            os.environ[_SAFE_PATH] = "1"
            stack.callback(os.environ.pop, _SAFE_PATH, None)
        resource_tracker.ensure_running()
        multiprocessing.resource_tracker.ensure_running()


@contextlib.contextmanager
def _children_allowed() -> Iterator[None]:
    """Let a daemonic process start workers. Python forbids it to avoid orphans, but ours die with the caller."""
    process = multiprocessing.current_process()
    config: dict[str, object] = process._config  # type: ignore[attr-defined]
    with _starting_lock:
        daemonic = process.daemon
        config["daemon"] = False
        try:
            yield
        finally:
            config["daemon"] = daemonic
