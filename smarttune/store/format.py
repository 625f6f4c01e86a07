"""The store's format, which `docs/storage.md` describes: where things lie, their names, and a trial's record."""

import functools
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from smarttune.core.config import plain_config, stable_digest
from smarttune.core.errors import describe, warn_once
from smarttune.core.keys import StoreKey
from smarttune.core.trial import Status, Trial

FORMAT = 1
WINNER_SUFFIX = ".winner.json"
REJECTED_SUFFIX = ".rejected.json"
PAST_SUFFIX = ".jsonl"
USE_SUFFIX = ".use"
# What reading a missing or damaged file can raise.
UNREADABLE = (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError)

_NUMBER = (int, float)
_FIELDS: Mapping[str, type | tuple[type, ...]] = {
    "error": str,
    "reading_ms": _NUMBER,
    "compile_s": _NUMBER,
    "predicted_compile_s": _NUMBER,
    "registers": int,
    "spills": int,
    "shared_bytes": int,
    "run_limit_s": _NUMBER,
    "built": bool,
    "cached": bool,
    "blind": bool,
}


def store_root() -> Path:
    chosen = os.environ.get("SMARTTUNE_DIR", "").strip()
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("smarttune")


def program_name() -> str:
    """A digest of the script's name, which tells apart the programs that share a store."""
    script = Path(sys.argv[0] if sys.argv else "")
    return stable_digest(script.parent.name if script.name == "__main__.py" else script.name)


def warn_unreadable(path: Path, error: Exception) -> None:
    warn_once(path, f"{path} cannot be read, and is left out; delete it if damaged: {describe(error)}")


def warn_unwritable(error: BaseException, place: object = None) -> None:
    place = place or store_root()
    warn_once(place, f"results cannot be stored, and stay in memory; set SMARTTUNE_DIR or storage=. {describe(error)}")


def kernel_place(key: StoreKey) -> Path:
    """Within the store, the folder for all shapes of one kernel, on one kind of device, with one compiler."""
    return _kernel_place(key.kernel, key.source, key.device, key.compiler)


@functools.lru_cache(maxsize=4096)
def _kernel_place(kernel: str, *provenance: str) -> Path:
    return Path(f"v{FORMAT}", f"{kernel[:80]}-{stable_digest(*provenance)}")


def study_id(key: StoreKey) -> str:
    return stable_digest(key.kernel, key.source, key.device, key.compiler, key.timer, key.key)


def study_name(key: StoreKey) -> str:
    scalars = [f"{name}={value}" for name, value in key.key.items() if isinstance(value, int)]
    shown = ", ".join(scalars or [f"{name}={value}" for name, value in key.key.items()])
    return f"{key.kernel[:80]}({shown[:120]}) {study_id(key)}"


def to_record(trial: Trial) -> dict[str, Any]:
    known = {name: getattr(trial, name) for name in _FIELDS if getattr(trial, name) is not None}
    differing = {"differing": list(trial.differing)} if trial.differing else {}
    grid = {"grid": list(trial.grid)} if trial.grid else {}
    return {"config": plain_config(trial.config), "status": trial.status.value, **known, **differing, **grid}


def from_record(record: Any) -> Trial | None:
    """The trial, or None if smarttune did not write this record, as when someone added a trial by hand."""
    try:
        known = {name: record[name] for name in _FIELDS if name in record}
        trial = Trial(dict(record["config"]), Status(record["status"]), resumed=True, **known)
        trial.differing = tuple(map(str, record.get("differing", ())))
        trial.grid = tuple(map(int, record.get("grid") or ())) or None
    except (KeyError, TypeError, ValueError):
        return None
    if not all(isinstance(value, _FIELDS[name]) for name, value in known.items()):
        return None
    if trial.status is Status.OK:
        trial.ms = trial.reading_ms
    return trial if trial.status is not Status.OK or (trial.ms or 0) > 0 else None


def store_time(folder: Path) -> float:
    """The time that a new file in the folder gets, or this host's time if none can be made there."""
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return time.time()
