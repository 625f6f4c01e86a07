"""The functions that act on the process's session: `smarttune.load_winners` and `smarttune.wait`."""

import math
import numbers
import os
import threading
import time
from pathlib import Path

from smarttune.api.launch_hooks import follow_launches
from smarttune.core.errors import InputError, TuningError
from smarttune.core.libraries import once_imported
from smarttune.core.modes import own_sweep
from smarttune.engine.session import SESSION
from smarttune.store.exports import read_export


def load_winners(path: "str | os.PathLike[str]") -> int:
    """Use the winners in a file that `smarttune export` wrote, ahead of those in the store.

    A winner applies to the same kernel source, GPU model, Triton version, timer and key, and only if the kernel's
    live list of configs holds it. Keys that were already launched keep their config. A bundle also gives every
    Triton kernel its binaries. Those are code, so load only a bundle that you trust.

    Returns
    -------
    int
        How many winners the file has.

    Raises
    ------
    TuningError
        If the file cannot be read, or is no export.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must name a file, got {path!r}")
    file = Path(path).expanduser().absolute()
    SESSION.store.exports[file] = read_export(file)
    if SESSION.store.exports[file].bundle is not None:
        once_imported("triton", follow_launches)
    return len(SESSION.store.exports[file])


def wait(timeout: float | None = None) -> bool:
    """Wait until the background searches have ended. Meanwhile they get all workers, and the whole GPU.

    A key that found no room for its snapshot has no search yet. It gets one at a later call. In a sweep's function,
    this also waits for the searches of its shape.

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
    sweep = own_sweep()
    if sweep is not None and sweep.group is not None:
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        sweep.group.wait_until(lambda: all(each.job.done() for each in sweep.searches) or time.monotonic() >= end)
        if not all(each.job.done() for each in sweep.searches):
            return False
    return SESSION.background.wait(None if timeout is None else min(float(timeout), threading.TIMEOUT_MAX))
