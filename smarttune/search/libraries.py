"""Keeping the models' libraries from slowing the search down."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator

from threadpoolctl import ThreadpoolController

from smarttune.core.libraries import start_import
from smarttune.core.threads import fork_safe_lock

_REGRESSORS = "sklearn.linear_model"
_loader: threading.Thread | None = None
_lock = fork_safe_lock()
# Each running search has a function here that undoes its limit. The first one restores the caller's own.
_restorers: list[Callable[[], None]] = []


def load_regressor(*, wait: bool) -> None:
    """Import scikit-learn in a thread, since that can take as long as a search. Until then the prior predicts."""
    global _loader
    with _lock:
        if _loader is None:
            find_blas()
            _loader = start_import(_REGRESSORS)
    if wait:
        _loader.join()


def has_regressor() -> bool:
    return _loader is not None and not _loader.is_alive() and _REGRESSORS in sys.modules


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread, since more would compete with the compile workers for cores."""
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
