"""Files: writing one atomically, reading one that a user names, and temporary folders that do not pile up."""

import contextlib
import errno
import os
import shutil
import socket
import tempfile
import uuid
import weakref
from pathlib import Path

from smarttune.core.config import digest
from smarttune.core.errors import InputError

MAX_BYTES = 100 << 20

# A named pipe that the folder's process holds open. Unlike a process id, it means the same in every container.
_OWNER = ".owner"


def write_atomically(path: Path, content: str | bytes, *, replace: bool = True) -> None:
    """Write a file atomically. Without `replace`, raise `FileExistsError` if another writer came first."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        if not replace:
            try:
                os.link(draft, path)
                return
            except OSError:
                # Some file systems have no hard links.
                if path.exists():
                    raise FileExistsError(path) from None
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_user_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB: split it into smaller files")
    return content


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
