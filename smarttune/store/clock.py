"""The store's own clock. Hosts that share a store may disagree about the time, but they see one file system."""

import os
import tempfile
import time
from pathlib import Path


def store_time(folder: Path) -> float:
    """The time that a new file in the folder gets, or this host's time if none can be made there."""
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return time.time()
