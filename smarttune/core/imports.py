"""Importing in the middle of a call without keeping its arguments alive."""

import contextlib
import importlib
import sys
import threading

from smarttune.core.threads import fork_safe_lock

# A child that is forked in the middle of an import would wait for that module for ever.
_importing = fork_safe_lock(wait_seconds=30.0)


def import_apart(name: str) -> None:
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
