"""A trial as plain data, and back."""

from collections.abc import Mapping
from typing import Any

from smarttune.core.config import plain_config
from smarttune.core.trial import Status, Trial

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


def to_record(trial: Trial) -> dict[str, Any]:
    known = {name: getattr(trial, name) for name in _FIELDS if getattr(trial, name) is not None}
    differing = {"differing": list(trial.differing)} if trial.differing else {}
    return {"config": plain_config(trial.config), "status": trial.status.value, **known, **differing}


def from_record(record: Any) -> Trial | None:
    """The trial, or None if smarttune did not write this record, as when someone added a trial by hand."""
    try:
        known = {name: record[name] for name in _FIELDS if name in record}
        trial = Trial(dict(record["config"]), Status(record["status"]), resumed=True, **known)
        trial.differing = tuple(map(str, record.get("differing", ())))
    except (KeyError, TypeError, ValueError):
        return None
    if not all(isinstance(value, _FIELDS[name]) for name, value in known.items()):
        return None
    if trial.status is Status.OK:
        trial.ms = trial.reading_ms
    return trial if trial.status is not Status.OK or (trial.ms or 0) > 0 else None
