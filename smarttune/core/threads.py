"""Threads and locks that keep working after a fork, and after the main thread has ended."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
# The name of the threads in which background searches run.
SEARCH_THREAD = "smarttune search"


def fork_safe_lock(wait_seconds: float = 1.0) -> "threading.RLock":
    """A reentrant lock that a forked child finds free, although the thread that held it is not in the child.

    A fork first waits up to `wait_seconds` for the holder, so that the child seldom sees its work half done.
    """
    lock = threading.RLock()
    forking = threading.local()

    def before() -> None:
        forking.holds = lock.acquire(timeout=wait_seconds)

    def after(*, in_child: bool) -> None:
        if getattr(forking, "holds", False):
            lock.release()
        elif in_child:
            lock._at_fork_reinit()  # type: ignore[attr-defined]

    os.register_at_fork(
        before=before, after_in_parent=lambda: after(in_child=False), after_in_child=lambda: after(in_child=True)
    )
    return lock


def in_thread(function: Callable[..., T], *args: object, is_daemon: bool | None = None) -> "Future[T]":
    """Call a function in a new thread. A `ThreadPoolExecutor` would refuse once the main thread has ended."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=is_daemon).start()
    return future
