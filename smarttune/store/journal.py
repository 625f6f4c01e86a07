"""What Optuna needs to store a study: a journal that survives a killed writer, and each parameter's distribution."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from smarttune.core.config import Plain
from smarttune.store.locks import exclusive


def open_journal(path: Path) -> JournalStorage:
    path.parent.mkdir(parents=True, exist_ok=True)
    return JournalStorage(_UnsyncedFile(str(path)))


@contextlib.contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    """Open the journal for one writer at a time. Optuna's own lock would outlive a killed writer and block others."""
    with exclusive(Path(f"{path}.append"), "writing a study", is_brief=True), path.open("a+b") as file:
        # Appending to half a line would make the whole journal unreadable.
        size = os.fstat(file.fileno()).st_size
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        yield file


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
