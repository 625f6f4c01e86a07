"""A lock between processes on any hosts. A long wait for it is announced, and has a time limit.

Creating a file takes the lock, and removing it releases the lock. `flock` is of no use here, since on many network file
systems it succeeds on each host separately. The file names its holder, so that the same host sees at once if that has
died. For other hosts the holder touches the file every second. They watch for a change, and compare no clocks.

filelock's `SoftFileLease` works alike, but cannot serve. It breaks Optuna's lock on a journal after 2 s, it takes a
killed process for alive until that is reaped, and it cannot tell `clean` whether a lock is held without taking it.
"""

import contextlib
import functools
import itertools
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from smarttune.core.config import stable_digest
from smarttune.core.errors import warn_or_log
from smarttune.store.format import store_time

HEARTBEAT_SECONDS = 1.0
ANNOUNCE_SECONDS = 10.0
# A holder that has not touched the file for this long is taken to be stopped or dead.
SILENCE_SECONDS = 20.0
PATIENCE_SECONDS = 600.0
# A lock that looks abandoned by the store's clock is watched for this many heartbeats, in case that clock misleads.
WATCHED_HEARTBEATS = 3


class Lock(Protocol):
    """What `wait_for` can wait for. It prints as a name for messages."""

    def try_take(self) -> bool: ...

    def state(self) -> Any:
        """What can be seen of its holder, which differs after each heartbeat. None if it is free."""

    def take_away(self, state: Any) -> None:
        """Free it, if it is still in this state."""


def wait_for(
    lock: Lock,
    purpose: str,
    *,
    gives_up: Callable[[], bool] | None = None,
    patience: float | None = None,
    silence: float | None = None,
) -> Iterator[float]:
    """Take the lock without blocking: yield the seconds to wait before each further try.

    It ends without the lock after `patience` seconds. With `gives_up`, the wait is silent and lasts until that function
    says so. `purpose` completes "another process, which is ...". A holder loses the lock after `silence` seconds
    without a heartbeat.
    """
    patience = math.inf if gives_up else patience or PATIENCE_SECONDS
    silence = silence or SILENCE_SECONDS
    began = last_change = time.monotonic()
    seen = None
    is_announced = gives_up is not None
    while not lock.try_take():
        if gives_up is not None and gives_up():
            return
        now = time.monotonic()
        waited = now - began
        if waited > patience:
            warn_or_log(f"going on without {lock}, after waiting {waited:.0f} s for its holder")
            return
        state = lock.state()
        if state != seen:
            seen = state
            last_change = now
        if state is not None and now - last_change > silence:
            warn_or_log(f"taking over {lock}: the process that was {purpose} is stopped or dead")
            lock.take_away(state)
            last_change = now
        elif waited > ANNOUNCE_SECONDS and not is_announced:
            warn_or_log(f"waiting for another process, which is {purpose} and has {lock}")
            is_announced = True
        yield min(0.001 + waited / 10, 0.05)


class _LockFile(NamedTuple):
    """A lock file, and the stack that releases it."""

    path: Path
    stack: contextlib.ExitStack

    def __str__(self) -> str:
        return f"the lock {self.path}"

    def try_take(self) -> bool:
        return _try_lock(self.path, self.stack)

    def state(self) -> "_State | None":
        return _state_of(self.path)

    def take_away(self, state: "_State") -> None:
        _break(self.path, state)


def acquire(path: Path, purpose: str, stack: contextlib.ExitStack, **options: Any) -> Iterator[float]:
    """`wait_for` a lock file, which `stack` releases. It ends without the lock if the store cannot be written."""
    with contextlib.suppress(OSError):
        yield from wait_for(_LockFile(path, stack), purpose, **options)


@contextlib.contextmanager
def exclusive(path: Path, purpose: str, **options: Any) -> Iterator[None]:
    """Wait for the lock, and hold it. The options are those of `wait_for`."""
    with contextlib.ExitStack() as stack:
        for seconds in acquire(path, purpose, stack, **options):
            time.sleep(seconds)
        yield


@contextlib.contextmanager
def searching_in(folder: Path) -> Iterator[None]:
    """Hold a lock that keeps `clean` out of a kernel's folder, and that no other search waits for.

    The folders that were made for the lock go with it, unless something was stored in them.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            for each in (*reversed(folder.parents[:2]), folder):
                if not each.exists():
                    stack.callback(remove_if_empty, each)
            for number in itertools.count():
                if _try_lock(folder / f"search-{number}.lock", stack):
                    break
        yield


class AbandonedLocks:
    """Those of some lock files whose holders had died when it was made. Making it may take a few seconds."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._states: dict[Path, _State] = {}
        for path in paths:
            state = _state_of(path)
            if state is None or state.is_alive:
                continue
            if state.is_alive is False or abs(store_time(path.parent) - state.modified) > SILENCE_SECONDS:
                self._states[path] = state
        if any(state.is_alive is None for state in self._states.values()):
            time.sleep(WATCHED_HEARTBEATS * HEARTBEAT_SECONDS)

    def is_held(self, path: Path) -> bool:
        """Whether a living process may have the lock now."""
        return _state_of(path) not in (None, self._states.get(path))

    def remove(self, path: Path) -> None:
        """Remove the lock's file, unless a living process has taken it meanwhile."""
        if path in self._states:
            _break(path, self._states[path])


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


class _State(NamedTuple):
    """What can be seen of a lock. It differs after each heartbeat, and for each holder."""

    holder: str
    inode: int
    modified: float

    @property
    def is_alive(self) -> bool | None:
        """Whether the holder lives, or None if it is not a process that this one can see."""
        host, _, process = self.holder.partition(" ")
        if host != _host() or not process.isdecimal():
            return None
        try:
            os.kill(int(process), 0)
            # A process that has died keeps its id until its parent has asked after it.
            return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
        except ProcessLookupError:
            return False
        except (OSError, OverflowError):
            return None


class _Heartbeat:
    """One thread that gives the signs of life of all this process's locks. It ends when there are none."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._beats: set[Callable[[], object]] = set()
        self._lock = threading.Lock()
        self._is_running = False

    def add(self, beat: Callable[[], object]) -> None:
        with self._lock:
            self._beats.add(beat)
            if not self._is_running:
                threading.Thread(target=self._run, daemon=True).start()
                self._is_running = True

    def remove(self, beat: Callable[[], object]) -> None:
        with self._lock:
            self._beats.discard(beat)

    def _run(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            with self._lock:
                if not self._beats:
                    self._is_running = False
                    return
                for beat in self._beats:
                    with contextlib.suppress(OSError):
                        beat()


def _try_lock(path: Path, stack: contextlib.ExitStack) -> bool:
    """Take the lock if it is free, or if its holder is known to have died."""
    while True:
        try:
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            break
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            state = _state_of(path)
            if state is None or state.is_alive is not False:
                return False
            _break(path, state)
    touch = functools.partial(os.utime, file)
    stack.callback(_release, path, file)
    stack.callback(HEARTBEAT.remove, touch)
    # On a full disk the holder has no name, and shows only by its heartbeats.
    with contextlib.suppress(OSError):
        os.write(file, f"{_host()} {os.getpid()}".encode())
    HEARTBEAT.add(touch)
    return True


def _release(path: Path, file: int) -> None:
    with contextlib.suppress(OSError):
        try:
            if os.path.samestat(os.fstat(file), path.lstat()):
                path.unlink()
        finally:
            os.close(file)


def _break(path: Path, state: _State) -> None:
    """Remove a dead holder's file. Waiters take turns at this, or a late one would remove the next holder's."""
    with exclusive(Path(f"{path}.break"), "taking over a lock"):
        if _state_of(path) == state:
            path.unlink(missing_ok=True)


def _state_of(path: Path) -> _State | None:
    """The lock's state, or None if it is free."""
    holder = b""
    # Opening the file makes NFS ask its server. Optuna's lock is a symbolic link, and names no holder.
    with contextlib.suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        holder = file.read(64)
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return _State(holder.decode(errors="replace"), status.st_ino, status.st_mtime)


@functools.cache
def _host() -> str:
    """A name shared by the processes that know each other by the same ids: one boot of one host, and one container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return stable_digest(socket.gethostname(), boot, Path("/proc/self/ns/pid").stat().st_ino)
    except OSError:
        return os.urandom(8).hex()


HEARTBEAT = _Heartbeat()
os.register_at_fork(after_in_child=HEARTBEAT.reset)
os.register_at_fork(after_in_child=_host.cache_clear)
