"""Temporary folders that do not pile up, even when their process is killed with its whole group."""

import contextlib
import errno
import os
import shutil
import socket
import tempfile
import weakref
from pathlib import Path

from smarttune.core.config import digest

# A named pipe that the folder's process holds open. Unlike a process id, it means the same in every container.
_OWNER = ".owner"


class ScratchFolder:
    """A temporary folder that is removed with this object. Making one also removes those of killed processes."""

    def __init__(self) -> None:
        # Hosts may share a temporary folder, and a pipe says nothing of a process on another host.
        prefix = f"smarttune-{digest(socket.gethostname())[:8]}-"
        for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
            if _is_abandoned(folder):
                shutil.rmtree(folder, ignore_errors=True)
        self.path = Path(tempfile.mkdtemp(prefix=prefix))
        # The pipe gets its name only once it is open, or another process could take the folder for abandoned.
        draft = self.path / f"{_OWNER}.new"
        os.mkfifo(draft)
        self.remove = weakref.finalize(self, _remove, self.path, os.open(draft, os.O_RDWR), os.getpid())
        draft.rename(self.path / _OWNER)


def _is_abandoned(folder: Path) -> bool:
    try:
        if folder.lstat().st_uid == os.getuid():
            os.close(os.open(folder / _OWNER, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
    except OSError as error:
        return error.errno == errno.ENXIO  # Nobody has the pipe open for reading.
    return False


def _remove(folder: Path, pipe: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's folder alone.
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.close(pipe)
