"""A lock between processes. A long wait for it is announced, and has a time limit.

The lock is `flock` on a file, which the system releases if the holder dies. On a file system without `flock`, creating
the file takes the lock. The holder touches the file every second, so that waiters can tell slow from stopped or dead.
"""

import contextlib
import fcntl
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from smarttune.core.errors import warn_or_log

HEARTBEAT_SECONDS = 1.0
ANNOUNCE_SECONDS = 10.0
# A holder that has not touched the file for this long is taken to be stopped or dead.
SILENCE_SECONDS = 20.0
PATIENCE_SECONDS = 600.0


@contextlib.contextmanager
def exclusive(
    path: Path,
    purpose: str,
    *,
    patience: float | None = None,
    is_brief: bool = False,
    gives_up: Callable[[], bool] | None = None,
) -> Iterator[None]:
    """Hold the lock, or go on without it if it cannot be taken within `patience` seconds.

    `purpose` completes "another process, which is ...". A brief hold starts no heartbeat thread. With `gives_up`, the
    wait is silent and lasts until that function says so.
    """
    with contextlib.ExitStack() as stack:
        file = None
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = _acquire(path, purpose, math.inf if gives_up else patience or PATIENCE_SECONDS, gives_up)
        if file is not None:
            stack.callback(_release, path, file)
            if not is_brief:
                stack.enter_context(_heartbeat(file))
        yield


@contextlib.contextmanager
def searching_in(folder: Path) -> Iterator[None]:
    """Hold a lock that keeps `clean` out of a kernel's folder, and that no other search waits for.

    The folders that were made for the lock go with it, unless something was stored in them.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            for made in reversed([each for each in (folder, *folder.parents[:2]) if not each.exists()]):
                stack.callback(_remove_if_empty, made)
            for number in itertools.count():
                folder.mkdir(parents=True, exist_ok=True)
                if (file := _try_lock(path := folder / f"search-{number}.lock")) is not None:
                    stack.callback(_release, path, file)
                    stack.enter_context(_heartbeat(file))
                    break
        yield


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def is_held(path: Path) -> bool:
    """Whether a living process has the lock. Nothing is written."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # The file is gone or is another user's, or this file system has no `flock`.
        with contextlib.suppress(OSError):
            return time.time() - path.stat().st_mtime < SILENCE_SECONDS
    return False


def remove_if_free(path: Path) -> None:
    """Remove the file of a lock whose holder has died. Holding the lock meanwhile keeps a new holder's file safe."""
    if (file := _try_lock(path)) is not None:
        try:
            path.unlink()
        finally:
            _release(path, file)
    elif not is_held(path):
        path.unlink(missing_ok=True)


def _acquire(path: Path, purpose: str, patience: float, gives_up: Callable[[], bool] | None) -> int | None:
    began = last_sign = time.monotonic()
    seen, is_announced = None, gives_up is not None
    while (file := _try_lock(path)) is None:
        if gives_up is not None and gives_up():
            return None
        now = time.monotonic()
        with contextlib.suppress(FileNotFoundError):
            found = path.stat()
            if seen != (seen := (found.st_ino, found.st_mtime_ns)):
                last_sign = now
        if now - began > patience:
            warn_or_log(
                f"going on without the lock {path}, after waiting {now - began:.0f} s for the process that has it"
            )
            return None
        if now - last_sign > SILENCE_SECONDS:
            warn_or_log(f"taking over the lock {path}: the process that was {purpose} is stopped or dead")
            path.unlink(missing_ok=True)
            last_sign = now
        elif now - began > ANNOUNCE_SECONDS and not is_announced:
            warn_or_log(f"waiting for another process, which is {purpose} and has the lock {path}")
            is_announced = True
        time.sleep(min(0.001 + (now - began) / 10, 0.05))
    return file


def _try_lock(path: Path) -> int | None:
    try:
        file, is_new = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666), True
    except FileExistsError:
        try:
            file, is_new = os.open(path, os.O_RDWR), False
        except FileNotFoundError:
            return None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the file meanwhile.
        is_held = _is_at(path, file)
    except BlockingIOError:
        is_held = False
    except OSError:  # This file system has no `flock`.
        is_held = is_new
    if not is_held:
        os.close(file)
    return file if is_held else None


def _release(path: Path, file: int) -> None:
    with contextlib.suppress(OSError):
        if _is_at(path, file):
            path.unlink()
    with contextlib.suppress(OSError):
        # Closing is not enough: a child forked meanwhile would keep the lock through its copy of the descriptor.
        fcntl.flock(file, fcntl.LOCK_UN)
    os.close(file)


def _is_at(path: Path, file: int) -> bool:
    try:
        return os.path.samestat(os.fstat(file), path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def _heartbeat(file: int) -> Iterator[None]:
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(file)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
