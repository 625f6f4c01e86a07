"""Keeping BLAS, which the models use, from competing with the compile workers for cores."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from threadpoolctl import ThreadpoolController

from smarttune.core.threads import fork_safe_lock

_lock = fork_safe_lock()
# Each running search has a function here that undoes its limit. The first one restores the caller's own.
_restorers: list[Callable[[], None]] = []


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Meanwhile, BLAS has one thread."""
    with _lock:
        _restorers.append(find_blas().limit(limits=1, user_api="blas").restore_original_limits)
    try:
        yield
    finally:
        with _lock:
            _restorers.pop()()


@functools.cache
def find_blas() -> ThreadpoolController:
    """Looking for BLAS while another thread loads a library can deadlock, so it is done once, before ours start."""
    return ThreadpoolController()
