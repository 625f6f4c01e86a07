"""An Optuna journal file that survives a killed writer."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from smarttune.store.locks import exclusive


def open_journal(path: Path) -> JournalStorage:
    path.parent.mkdir(parents=True, exist_ok=True)
    return JournalStorage(_UnsyncedFile(str(path)))


@contextlib.contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    """The journal, for one writer at a time. Optuna's own lock outlives a killed process, and blocks the next."""
    with exclusive(Path(f"{path}.append"), "writing a study", is_brief=True), path.open("a+b") as file:
        # Appending to half a line would make the whole journal unreadable.
        size = os.fstat(file.fileno()).st_size
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        yield file


class _UnsyncedFile(JournalFileBackend):
    """Optuna makes the GPU wait for the disk after each trial, which guards only against a loss of power."""

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with appending(Path(self._file_path)) as file:
            file.write("".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs).encode())
