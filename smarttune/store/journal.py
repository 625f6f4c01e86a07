"""What Optuna needs to store a study: a journal that survives a killed writer, and each parameter's distribution."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from smarttune.core.config import Plain
from smarttune.store.locks import exclusive

# For so long Optuna lets a writer keep a journal's lock.
OPTUNA_GRACE_SECONDS = 30.0


def open_journal(path: Path) -> JournalStorage:
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(ValueError):
        return JournalStorage(_UnsyncedFile(str(path)))
    # On NFS, what another host is just appending can read as zeros.
    with _locked(path):
        return JournalStorage(_UnsyncedFile(str(path)))


def _locked(path: Path) -> contextlib.AbstractContextManager[None]:
    """Hold Optuna's own lock on a journal: both of its kinds of lock count as held while this file exists."""
    lock = Path(f"{path}.lock")
    return exclusive(lock, "writing a study", patience=math.inf, silence=OPTUNA_GRACE_SECONDS, is_brief=True)


@contextlib.contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    """Open the journal for one writer at a time, whether smarttune or Optuna."""
    with _locked(path), path.open("a+b") as file:
        size = os.fstat(file.fileno()).st_size
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            _end_last_line(file, path.read_bytes().rpartition(b"\n")[2], size)
        yield file


def _end_last_line(file: BinaryIO, line: bytes, size: int) -> None:
    """Under the lock, half a line is a killed writer's. Appending to it would make the whole journal unreadable."""
    try:
        json.loads(line)
    except ValueError:
        file.truncate(size - len(line))
    else:
        file.write(b"\n")
        file.flush()


class _UnsyncedFile(JournalFileBackend):
    """A journal file that skips Optuna's fsync per trial, which idles the GPU and guards only against power loss."""

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with appending(Path(self._file_path)) as file:
            file.write("".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs).encode())


def distribution_for(values: Sequence[Plain], stored: BaseDistribution | None) -> BaseDistribution:
    """A parameter's distribution. Optuna lets a stored range grow, but its type, scale and choices cannot change."""
    whole = [value for value in values if type(value) is int]
    numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
    if isinstance(stored, IntDistribution | FloatDistribution):
        fitting = whole if isinstance(stored, IntDistribution) else numbers
        bounds = [stored.low, stored.high, *(value for value in fitting if value > 0 or not stored.log)]
        return type(stored)(min(bounds), max(bounds), log=stored.log)  # type: ignore[arg-type]
    if stored is not None:
        return stored
    if len(whole) == len(values):
        return IntDistribution(min(whole), max(whole), log=min(whole) > 0)
    if len(numbers) == len(values):
        return FloatDistribution(min(numbers), max(numbers))
    return CategoricalDistribution([False, True] if all(type(value) is bool for value in values) else values)


def holds(distribution: BaseDistribution, value: Plain) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    fits = type(value) is int or (type(value) is float and isinstance(distribution, FloatDistribution))
    return fits and isinstance(value, int | float) and distribution.low <= value <= distribution.high
