"""The state of the process during a sweep. Imports neither torch nor Triton."""

import contextlib
from collections.abc import Iterator

from smarttune.api.install import install, is_installed
from smarttune.engine.session import SESSION


@contextlib.contextmanager
def reaching_every_tuner(*, only_checks: bool) -> Iterator[None]:
    """Meanwhile, kernels under `triton.autotune` are tuned too, and keys in memory are checked against the store."""
    before = SESSION.rechecks_keys, SESSION.only_checks
    SESSION.rechecks_keys = True
    SESSION.only_checks = only_checks
    try:
        with contextlib.nullcontext() if is_installed() else install():
            yield
    finally:
        SESSION.rechecks_keys, SESSION.only_checks = before
