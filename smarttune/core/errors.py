"""The errors and the warning that smarttune raises."""

import logging
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path

_PACKAGE = str(Path(__file__).parent.parent)
_warned: set[Hashable] = set()


class TuningError(Exception):
    """Base class of every error that smarttune raises."""


class InputError(TuningError, ValueError):
    """An argument, a setting or a file cannot be used."""


class SettingError(InputError):
    """An environment variable cannot be used, whatever the kernel."""


class UnsupportedError(TuningError):
    """Triton could run this, but smarttune cannot tune it."""


class NothingLaunched(UnsupportedError):
    """Tuning failed before the caller's launch, so Triton's own tuner can still take the call."""


class EmptyLaunch(Exception):
    """Every config's grid is empty, so timing would say nothing."""


class RunTimeout(Exception):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"one launch ran for more than {seconds:.3g} s (run_timeout)")


class TuningWarning(UserWarning):
    """Tuning went on, but something deserves a look."""


def warn(message: str) -> None:
    """Issue a `TuningWarning` that points at the user's line."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and _is_plumbing(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), TuningWarning, stacklevel=level)


def notify(message: str) -> None:
    """A warning about something that must not stop the program. Where warnings are errors, it is logged instead."""
    try:
        warn(message)
    except TuningWarning:
        log_warning(message)


def log_warning(message: str) -> None:
    logging.getLogger("smarttune").warning("%s", printable(message))


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a name cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _is_plumbing(file: str) -> bool:
    return file.startswith(_PACKAGE) or "/triton/runtime/" in file


def warn_once(topic: Hashable, message: str, how: Callable[[str], None] = warn) -> None:
    if topic not in _warned:
        _warned.add(topic)
        how(message)


def portable(error: BaseException) -> BaseException | None:
    """The error as it would arrive in another process, or None if it cannot be sent."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return None
    return copy


def describe(error: BaseException, limit: int = 1500) -> str:
    """An error and its root cause as text short enough to store with a trial."""
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    text = f"{type(root).__name__}: {root}"
    if root is not error:
        text += f"\n{error}"
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
