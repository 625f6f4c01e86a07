"""The settings of one search, checked and completed from the environment."""

import numbers
import os
import re
from dataclasses import dataclass

from smarttune.core.errors import InputError, SettingError
from smarttune.core.host import room_for_workers
from smarttune.core.modes import read_effort

TIMERS = ("device", "wall")
DEFAULT_COMPILE_TIMEOUT = 120.0
DEFAULT_TOP_K = 5
THOROUGH_TOP_K = 10
# By default, snapshots may take this share of a device's memory.
SNAPSHOT_SHARE = 0.1
FLAGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Settings:
    """The options of one search. `resolve_settings` makes them from a user's arguments."""

    workers: int
    overlap: bool = True
    timer: str = "device"
    top_k: int = DEFAULT_TOP_K
    max_trials: int | None = None
    max_seconds: float | None = None
    compile_timeout: float = DEFAULT_COMPILE_TIMEOUT
    run_timeout: float | None = None
    seed: int | None = None
    expected_calls: float | None = None
    effort: str = "default"
    exhaustive: bool = False  # Try every config, however many there are.
    has_fallback: bool = False  # Triton's tuner can take over, so a kernel that hangs on copies is given up sooner.
    needs_baseline: bool = False  # The search is of no use without its baseline, and ends if that fails.


def resolve_settings(
    *,
    workers: int | None = None,
    overlap: bool | None = None,
    timer: str | None = None,
    top_k: int | None = None,
    max_trials: int | None = None,
    max_seconds: float | None = None,
    compile_timeout: float | None = None,
    run_timeout: float | None = None,
    seed: int | None = None,
    expected_calls: float | None = None,
    effort: str | None = None,
) -> Settings:
    """Arguments come first, then the environment, then the defaults."""
    timer = "device" if timer is None else timer
    effort = read_effort(effort)
    if timer not in TIMERS:
        raise InputError(f"timer must be one of {TIMERS}, got {timer!r}")
    if overlap is None:
        overlap = read_flag("SMARTTUNE_OVERLAP_COMPILATION", default=timer != "wall")
    if overlap not in (True, False):
        raise InputError(f"overlap must be True, False or None, got {overlap!r}")
    return Settings(
        workers=checked_int("workers", workers) or default_workers(),
        overlap=bool(overlap),
        timer=timer,
        top_k=checked_int("top_k", top_k) or (THOROUGH_TOP_K if effort == "thorough" else DEFAULT_TOP_K),
        max_trials=checked_int("max_trials", max_trials),
        max_seconds=_seconds("max_seconds", max_seconds),
        compile_timeout=_seconds("compile_timeout", compile_timeout) or DEFAULT_COMPILE_TIMEOUT,
        run_timeout=_seconds("run_timeout", run_timeout),
        seed=checked_int("seed", seed, least=0),
        expected_calls=checked_positive("expected_calls", expected_calls),
        effort=effort,
    )


def snapshot_cap(memory_bytes: int) -> int:
    """The most bytes that the snapshots of background searches may take on a device with this much memory."""
    text = os.environ.get("SMARTTUNE_SNAPSHOT_MB", "").strip()
    if text and not re.fullmatch(r"\d+(\.\d*)?|\.\d+", text):
        raise SettingError(f"SMARTTUNE_SNAPSHOT_MB must be a number of MiB, such as 2048; got {text!r}")
    return int(float(text) * 2**20 if text else SNAPSHOT_SHARE * memory_bytes)


def checked_int(name: str, value: object, least: int = 1) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def checked_positive(name: str, value: object, kind: str = "a number") -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InputError(f"{name} must be {kind} above 0, got {value!r}")
    return float(value)


def _seconds(name: str, value: object) -> float | None:
    seconds = checked_positive(name, value, "a number of seconds")
    # An infinite timeout overflows the system's timers, so it is capped at a year.
    return seconds and min(seconds, 365 * 86400.0)


def read_flag(variable: str, default: bool | None = None) -> bool | None:
    text = os.environ.get(variable, "").strip().lower()
    if text and text not in FLAGS:
        raise SettingError(f"{variable} must be 0 or 1, got {text!r}")
    return FLAGS.get(text, default)


def default_workers() -> int:
    text = os.environ.get("SMARTTUNE_WORKERS", "").strip()
    if text:
        if not text.isdecimal() or int(text) < 1:
            raise SettingError(f"SMARTTUNE_WORKERS must be a whole number of at least 1, got {text!r}")
        return int(text)
    return room_for_workers()
