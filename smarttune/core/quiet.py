"""Keeping libraries from talking where smarttune promises silence."""

import contextlib
import logging
from collections.abc import Iterator

from smarttune.core.threads import fork_safe_lock

# Two threads would restore each other's level.
_lock = fork_safe_lock()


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
