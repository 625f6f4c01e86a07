"""The errors and the warning that smarttune raises."""

import logging
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from types import FrameType

LOGGER = logging.getLogger("smarttune")
_PACKAGE = f"{Path(__file__).parent.parent}/"
_warned: set[Hashable] = set()


class TuningError(Exception):
    """Base class of every error that smarttune raises."""


class InputError(TuningError, ValueError):
    """An error for an argument, a setting or a file that cannot be used."""


class SettingError(InputError):
    """An error for a bad environment variable, which would fail with any kernel."""


class UnsupportedError(TuningError):
    """An error for a call that Triton could run but smarttune cannot tune."""


class NothingLaunched(UnsupportedError):
    """An error raised before the caller's kernel was launched, so Triton's own tuner can still take the call."""


class StrictModeError(TuningError):
    """An error for a launch that strict mode would have to guess a config for, or to compile."""


class EmptyLaunch(Exception):
    """The signal that every config's grid is empty, so there is nothing to time."""


class RunTimeout(Exception):
    """The signal that one launch has exceeded its time limit."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"one launch ran for more than {seconds:.3g} s (run_timeout)")


class TuningWarning(UserWarning):
    """A warning that tuning went on, but something deserves a look."""


def warn(message: str) -> None:
    """Issue a `TuningWarning` that points at the user's line."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and (is_library(frame.f_code.co_filename) or _is_standard(frame)):
        frame = frame.f_back
        level += 1
    warnings.warn(printable(message), TuningWarning, stacklevel=level)


def _is_standard(frame: FrameType) -> bool:
    """Whether the frame is the standard library's, as when `contextlib` runs the end of a search."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names


def warn_or_log(message: str) -> None:
    """Warn without ever stopping the program: where warnings are turned into errors, log the message instead."""
    try:
        warn(message)
    except TuningWarning:
        log_warning(message)


def log_warning(message: str) -> None:
    LOGGER.warning("%s", printable(message))


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a name cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def is_library(file: str) -> bool:
    return file.startswith(_PACKAGE) or "/triton/runtime/" in file


def warn_once(topic: Hashable, message: str, how: Callable[[str], None] = warn) -> None:
    if topic not in _warned:
        _warned.add(topic)
        how(message)


def picklable_copy(error: BaseException) -> BaseException | None:
    """The error as it would arrive in another process, or None if it cannot be sent."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return None
    return copy


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def describe(error: BaseException, limit: int = 1500) -> str:
    """An error and its root cause as text short enough to store with a trial."""
    root = root_cause(error)
    text = f"{type(root).__name__}: {root}"
    if root is not error:
        text += f"\n{error}"
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
