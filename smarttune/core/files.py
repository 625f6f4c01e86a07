"""Writing a file so that other processes see it whole or not at all, and reading one that a user names."""

import os
import uuid
from pathlib import Path

from smarttune.core.errors import InputError

MOST_BYTES = 100 << 20


def write_whole(path: Path, content: str | bytes, *, replace: bool = True) -> None:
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
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB: split it into smaller files")
    return content
