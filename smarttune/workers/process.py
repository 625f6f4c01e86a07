"""One worker process that can be killed without harm to the others: from joblib's loky, or a fork of such a one."""

import contextlib
import multiprocessing.process
import multiprocessing.resource_tracker
import os
import pickle
import queue
import select
import shutil
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing import connection, reduction
from pathlib import Path

import cloudpickle
from joblib.externals.loky.backend import resource_tracker
from joblib.externals.loky.backend.process import LokyProcess

from smarttune.core.backend import Role, Task
from smarttune.core.errors import LOGGER, describe, warn_once
from smarttune.core.host import INSTALL_VARIABLE, NeedsFork, is_host_trouble, working_folder
from smarttune.core.threads import fork_safe_lock
from smarttune.workers.interface import TaskResult
from smarttune.workers.worker_loop import LIFELINE_FILE, OUTPUT_FILE, serve, serve_as_fork, serve_forks

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# loky starts Python with -m or -c, which would let a random.py in the working directory hide the standard library's.
_SAFE_PATH = "PYTHONSAFEPATH"
# How often a worker is restarted if the host kills it while it starts.
MAX_RESTARTS = 2
_starting_lock = fork_safe_lock()


class Spawned:
    """A new process of joblib's loky backend, with a folder of its own and a pipe to it.

    loky's executors would not do: they refuse work once the main thread has ended, fail every task when one worker is
    killed, and make named semaphores that outlive a killed process group.
    """

    def __init__(self, role: Role, home: Path, target: Callable[..., None] = serve) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=home))
        self.pipe, theirs = connection.Pipe()
        environment = {**_ONE_THREAD, _SAFE_PATH: "1", INSTALL_VARIABLE: "", **role.environment}
        with theirs, _children_allowed(), _in_some_folder(self.folder):
            args = theirs, str(self.folder), str(home / LIFELINE_FILE)
            self._process = _forked(target, args) if role.inherits else _started(target, args, environment)
            # Hidden from `active_children()`, so that neither the caller nor a forked child waits for it at exit.
            multiprocessing.process._children.discard(self._process)  # type: ignore[attr-defined]
        self.pid: int | None = self._process.pid
        # It becomes readable when the process ends.
        self.sentinel = self._process.sentinel

    @property
    def is_alive(self) -> bool:
        return self._process.exitcode is None

    def wait_until_started(self) -> None:
        return

    def kill(self) -> None:
        _kill_group(self._process.pid, is_alive=self.is_alive)

    def join(self, timeout: float | None = None) -> int | None:
        """The exit code, if the process has ended by then."""
        self._process.join(timeout)
        code: int | None = self._process.exitcode
        return code

    def close(self) -> None:
        """Clear up after a process that has been killed."""
        self._process.join()
        self.pipe.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class ForkServer:
    """A spawned process that has done a role's start-up work, and from then on only forks workers and reaps them.

    A compile worker takes over a second to import and hash Triton, and some milliseconds to be forked.
    """

    def __init__(self, role: Role, home: Path) -> None:
        self._process = Spawned(role, home, serve_forks)
        self._lock = threading.Lock()
        self._reaping = threading.Lock()
        self._process.pipe.send(role.warm_up)
        # The workers that have not been reaped. While the server lives, no other process can get their pids.
        self.children: set[int] = set()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive

    def fork(self, folder: Path) -> tuple[int | None, connection.Connection]:
        """The new worker's pid and pipe, once the server is warm. If the server has died, that pipe is at its end."""
        with self._lock, contextlib.suppress(EOFError, OSError):
            self._process.pipe.send(str(folder))
            self.children.add(pid := int(self._process.pipe.recv()))
            return pid, connection.Connection(reduction.recv_handle(self._process.pipe))
        # What the server has printed says why the worker could not start.
        with contextlib.suppress(OSError):
            shutil.copy(self._process.folder / OUTPUT_FILE, folder / OUTPUT_FILE)
        return None, connection.Pipe()[0]

    def reap(self, pid: int | None) -> int | None:
        """The exit code of a worker that has been killed. If the server has died, its own stands in."""
        with self._reaping, self._lock:
            if pid in self.children:
                self.children.remove(pid)
                with contextlib.suppress(EOFError, OSError):
                    self._process.pipe.send(pid)
                    return int(self._process.pipe.recv())
            elif pid is not None:
                return None
            self._process.kill()
            return self._process.join()

    def close(self) -> None:
        """Its workers must have been killed. They are reaped first, since a container may have no init to do that."""
        for pid in list(self.children):
            self.reap(pid)
        # Another thread may be reaping one. The pipe's lock would not do, since it is held while the server warms up.
        with self._reaping:
            self._process.kill()
        with self._lock:
            self._process.close()


class Forked:
    """A worker's process that a `ForkServer` makes. It is like a `Spawned`, but gets its pid and pipe only later."""

    pipe: connection.Connection
    sentinel: connection.Connection

    def __init__(self, server: ForkServer, home: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=home))
        self._server = server
        self.pid: int | None = None
        self._is_killed = False

    def wait_until_started(self) -> None:
        self.pid, self.pipe = self._server.fork(self.folder)
        self.sentinel = self.pipe
        if self._is_killed:
            self.kill()

    def kill(self) -> None:
        self._is_killed = True
        if self.pid in self._server.children:
            # Without its server, a worker that has died is reaped by init, and its pid may be another process's.
            with contextlib.suppress(OSError):
                if self._server.is_alive or not self._has_closed_pipe():
                    _kill_group(self.pid, is_alive=True)

    def join(self, timeout: float | None = None) -> int | None:
        """A worker that has closed its pipe is of no more use, so it is killed in case it is not dying already."""
        self.kill()
        return self._server.reap(self.pid)

    def _has_closed_pipe(self) -> bool:
        poller = select.poll()
        poller.register(self.pipe, select.POLLHUP)
        return bool(poller.poll(0))


class Spawner:
    """The source of one role's processes."""

    def __init__(self, role: Role, home: Path) -> None:
        self.role = role
        self._home = home
        self._server: ForkServer | None = None
        self._lock = threading.Lock()

    def start(self) -> Spawned | Forked:
        if not self.role.forks:
            return Spawned(self.role, self._home)
        with self._lock:
            if self._server is None or not self._server.is_alive:
                self._server = ForkServer(self.role, self._home)
            return Forked(self._server, self._home)

    def fork_caller(self) -> Spawned:
        """A process with the caller's objects as they are now."""
        return Spawned(replace(self.role, forks=False, inherits=True), self._home, serve_as_fork)

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.close()


def _kill_group(pid: int, *, is_alive: bool) -> None:
    """A worker that is still starting has no group yet, and a dead one may have left ptxas in its group."""
    with contextlib.suppress(ProcessLookupError):
        if is_alive:
            os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _started(
    target: Callable[..., None], args: tuple[object, ...], environment: dict[str, str], retries: int = MAX_RESTARTS
) -> LokyProcess:
    """loky copies `os.environ`, which raises a KeyError if another thread removes a variable just then."""
    process = LokyProcess(target=target, name=target.__name__, args=args, env=environment)
    try:
        process.start()
    except KeyError:
        if not retries:
            raise
        return _started(target, args, environment, retries - 1)
    return process


def _forked(target: Callable[..., None], args: tuple[object, ...]) -> LokyProcess:
    process = multiprocessing.get_context("fork").Process(target=target, name=target.__name__, args=args)
    with warnings.catch_warnings():
        # Python warns that another thread may hold a lock. Whoever uses such a role must give its tasks a deadline.
        warnings.simplefilter("ignore", DeprecationWarning)
        process.start()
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
def _in_some_folder(folder: Path) -> Iterator[None]:
    """loky cannot start a process if the working directory has been deleted. This folder then stands in for it."""
    with contextlib.ExitStack() as stack:
        if working_folder() is None:
            deleted = os.open(".", os.O_PATH)
            stack.callback(os.close, deleted)
            stack.callback(os.chdir, deleted)
            os.chdir(folder)
        yield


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


class _Worker:
    """A process, and the thread that sends it tasks and receives their results."""

    def __init__(self, process: Spawned | Forked, on_news: Callable[[], None]) -> None:
        self.process = process
        self.folder = process.folder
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
        code = self.process.join(5.0)
        output = ""
        cause = f" ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})" if code is not None else ""
        with contextlib.suppress(OSError), (self.folder / OUTPUT_FILE).open(errors="replace") as file:
            # The rest is Python's stack dump, which says nothing about the user's kernel.
            output = file.read(1 << 20).split("Fatal Python error")[0].strip()[-1000:]
        crash = f"the worker died{cause}" + (f": {output}" if output else "")
        return TaskResult(crash=crash, by_alarm=code == -signal.SIGALRM)


class ProcessSlot:
    """A place for one worker, which is replaced whenever it dies or is killed."""

    def __init__(self, spawner: Spawner, on_news: Callable[[], None]) -> None:
        self._role = spawner.role
        self._spawner = spawner
        self._on_news = on_news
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
            done = TaskResult(crash=self._start_failure, started=False)
            self._start_failure = None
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
