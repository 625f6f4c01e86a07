"""Keeping libraries from talking where smarttune promises silence."""

import contextlib
import logging
import threading
from collections.abc import Iterator

# Two threads would restore each other's level.
_lock = threading.RLock()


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
