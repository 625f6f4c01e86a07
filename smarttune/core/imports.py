"""Importing in the middle of a call without keeping its arguments alive."""

import importlib
import sys
import threading


def import_apart(name: str) -> None:
    """Optuna keeps the traceback of each optional import that failed. Made on the caller's stack, it would hold the
    caller's frames, and with them its tensors, for good."""

    def attempt() -> None:
        try:
            importlib.import_module(name)
        except Exception:
            return  # The caller's own import statement raises it again.

    if name not in sys.modules:
        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
