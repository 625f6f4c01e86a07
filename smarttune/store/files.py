"""Sharing files among processes: writes that are seen whole or not at all, and locks."""

import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


def write_whole(path: Path, content: str | bytes, *, replace: bool = True) -> None:
    """Raises `OSError`: without `replace`, `FileExistsError` if another writer came first."""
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


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """A lock that the kernel drops with its process, and that leaves no file. Where it cannot be had, there is none."""
    file = None
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        while file is None:
            file = _lock(path)
    try:
        yield
    finally:
        if file is not None:
            with contextlib.suppress(OSError):
                path.unlink()
            # Unlocked outright: a child forked meanwhile would keep the lock through its copy of the descriptor.
            fcntl.flock(file, fcntl.LOCK_UN)
            os.close(file)


def _lock(path: Path) -> int | None:
    """None if the last holder removed the file while this process waited for it."""
    file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    with contextlib.ExitStack() as unless_held:
        unless_held.callback(os.close, file)
        fcntl.flock(file, fcntl.LOCK_EX)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file), path.stat()):
                unless_held.pop_all()
                return file
    return None
