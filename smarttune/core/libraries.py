"""Importing other libraries: optional ones, slow ones, and Optuna without its chatter."""

import contextlib
import importlib
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Any

from smarttune.core.errors import TuningError
from smarttune.core.threads import fork_safe_lock

# A child that is forked in the middle of an import would wait for that module for ever.
_importing = fork_safe_lock(wait_seconds=30.0)

# Two threads would restore each other's level.
_lock = fork_safe_lock()


class MissingExtraError(TuningError, ImportError):
    pass


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise MissingExtraError(
            f"this needs {package}: pip install 'smarttune[{extra}]', or in a clone pip install '.[{extra}]'"
        ) from error


@contextlib.contextmanager
def explaining_missing_triton() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise TuningError(
            "Triton is missing: this build of torch has come without it. Run: pip install triton"
        ) from None


def import_in_thread(name: str) -> None:
    """Optuna keeps the traceback of each optional import that failed. Made on the caller's stack, it would hold the
    caller's frames, and with them its tensors, for good."""
    if name not in sys.modules:
        start_import(name).join()


def start_import(name: str) -> threading.Thread:
    """Import in a new thread. If that fails, the caller's own import statement raises the error again."""

    def attempt() -> None:
        with _importing, contextlib.suppress(Exception):
            importlib.import_module(name)

    thread = threading.Thread(target=attempt)
    thread.start()
    return thread


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    """Optuna announces each study that it creates or finds."""
    logger = logging.getLogger("optuna")
    with _lock:
        level = logger.level
        logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            logger.setLevel(level)
