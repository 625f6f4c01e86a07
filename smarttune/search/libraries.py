"""Keeping the models' libraries from slowing the search down."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

from smarttune.core.libraries import start_import
from smarttune.core.threads import fork_safe_lock

_REGRESSORS = "sklearn.linear_model"
_loader: threading.Thread | None = None
_lock = fork_safe_lock()
# One for each search that is running. The first knows the caller's own limits.
_limits: list[Any] = []


def load_regressor(*, wait: bool) -> None:
    """Importing scikit-learn takes as long as many a search, so a thread does it while the prior serves alone."""
    global _loader
    with _lock:
        if _loader is None:
            # Looking for BLAS while another thread loads a library can deadlock, so that is done first, and once.
            _controller()
            _loader = start_import(_REGRESSORS)
    if wait:
        _loader.join()


def has_regressor() -> bool:
    return _loader is not None and not _loader.is_alive() and _REGRESSORS in sys.modules


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """More threads would fight the workers for their cores."""
    with _lock:
        _limits.append(_controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            _limits.pop().restore_original_limits()


@functools.cache
def _controller() -> Any:
    return ThreadpoolController()
