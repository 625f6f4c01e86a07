"""An Optuna journal file that survives a killed writer."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.storages.journal._file import BaseJournalFileLock, get_lock_file


def open_journal(path: Path) -> JournalStorage:
    path.parent.mkdir(parents=True, exist_ok=True)
    return JournalStorage(_UnsyncedFile(str(path), _Lock(path)))


class _UnsyncedFile(JournalFileBackend):
    """Optuna makes the GPU wait for the disk after each trial, which guards only against a loss of power."""

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with get_lock_file(self._lock), Path(self._file_path).open("ab") as file:
            file.write("".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs).encode())


class _Lock(BaseJournalFileLock):
    """Optuna's lock files outlive a killed process and block the next for 30 s. The kernel drops this one."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, -1

    def acquire(self) -> bool:
        file = os.open(self._path, os.O_RDWR)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            # Appending to half a line would make the whole journal unreadable.
            size = os.fstat(file).st_size
            if size and os.pread(file, 1, size - 1) != b"\n":
                os.ftruncate(file, self._path.read_bytes().rfind(b"\n") + 1)
        except BaseException:
            os.close(file)
            raise
        self._file = file
        return True

    def release(self) -> None:
        # Unlocked outright: a child forked meanwhile would keep the lock through its copy of the descriptor.
        fcntl.flock(self._file, fcntl.LOCK_UN)
        os.close(self._file)
