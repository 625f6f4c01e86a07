"""Writes that other processes see whole or not at all."""

import os
import uuid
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
