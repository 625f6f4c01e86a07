"""Files: atomic writes, the files that a user names, and temporary folders that do not pile up."""

import contextlib
import errno
import os
import shutil
import socket
import sys
import tempfile
import uuid
import weakref
from pathlib import Path

from smarttune.core.config import digest
from smarttune.core.errors import InputError

MAX_BYTES = 100 << 20
# A parsed value takes up to 200 bytes, however short its text is.
MAX_JSON_VALUES = 4_000_000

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


def read_user_file(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size.
            size = os.fstat(file.fileno()).st_size
            content = b"" if size > limit else file.read((size or limit) + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    if max(size, len(content)) > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB: split it into smaller files")
    return content


def check_json_size(path: Path, content: str | bytes, limit: int = MAX_JSON_VALUES) -> None:
    """Refuse JSON that would fill the memory. A list or an object counts as two values, since it takes more."""
    commas, lists, objects = map(content.count, ",[{") if isinstance(content, str) else map(content.count, b",[{")
    if commas + 2 * (lists + objects) > limit:
        raise InputError(f"{path} has more than the limit of {limit:,} values: split it into smaller files")


def has_content(path: Path) -> bool:
    """Whether writing there would replace anything. A pipe or a device holds nothing."""
    with contextlib.suppress(OSError):
        return path.is_file() and path.stat().st_size > 0
    return False


def is_standard_output(path: Path) -> bool:
    """Whether it leads there, as /dev/stdout does. Opening it again would wipe a log that the shell appends to."""
    with contextlib.suppress(OSError, ValueError):
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    return False


def write_user_file(path: Path, content: bytes) -> None:
    """Write a file that a user names. One that exists keeps its permissions, its owner and its links."""
    try:
        if has_content(path):
            _rewrite(path.resolve(), content)
        elif path.exists():
            path.write_bytes(content)
        else:
            write_atomically(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _rewrite(path: Path, content: bytes) -> None:
    """Replace the file atomically if a new one can be just like it, and else write into it."""
    with path.open("r+b") as file:
        old = os.fstat(file.fileno())
        draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
        if old.st_nlink == 1:
            try:
                draft.touch(0o600)
                draft.write_bytes(content)
                os.chown(draft, old.st_uid, old.st_gid)
                shutil.copystat(path, draft)
                os.utime(draft)
                draft.replace(path)
                return
            except OSError:  # The file is someone else's or a mount point, or its folder cannot be written.
                with contextlib.suppress(OSError):
                    draft.unlink()
        # The new end comes first, so that a full disk leaves the old content whole.
        try:
            file.seek(old.st_size)
            file.write(content[old.st_size :])
            file.flush()
        except OSError:
            os.truncate(path, old.st_size)
            raise
        file.seek(0)
        file.write(content)
        file.truncate()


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
