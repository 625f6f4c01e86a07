"""`smarttune.load_winners`."""

import os
from pathlib import Path

from smarttune.core.errors import InputError
from smarttune.engine.session import SESSION
from smarttune.store.exports import read_export


def load_winners(path: "str | os.PathLike[str]") -> int:
    """Use the winners in a file that `smarttune export` wrote, ahead of those in the store.

    A winner applies to the same kernel source, GPU model, Triton version, timer and key, and only if the kernel's
    live list of configs holds it. Keys that were already launched keep their config.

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
    return len(SESSION.store.exports[file])
