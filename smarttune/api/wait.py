"""`smarttune.wait`."""

import numbers
import threading

from smarttune.core.errors import InputError, TuningError
from smarttune.engine.session import SESSION


def wait(timeout: float | None = None) -> bool:
    """Wait until the background searches have ended. Meanwhile they get all workers, and the whole GPU.

    A key that found no room for its snapshot has no search yet. It gets one at a later call.

    Parameters
    ----------
    timeout : float, optional
        The most seconds to wait. With 0, it only looks.

    Returns
    -------
    bool
        Whether all searches have ended.

    Examples
    --------
    >>> smarttune.install(mode="background")
    >>> model(batch)
    >>> smarttune.wait()
    True
    """
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not timeout >= 0):
        raise InputError(f"timeout must be None, or a number of seconds of at least 0; got {timeout!r}")
    if SESSION.is_searching():
        raise TuningError("wait() cannot be called from a search's grid, hook or constraint: it would wait for itself")
    return SESSION.background.wait(None if timeout is None else min(float(timeout), threading.TIMEOUT_MAX))
