"""The state of the process during a sweep. Imports neither torch nor Triton."""

import contextlib
from collections.abc import Iterator

from smarttune.api.install import install, is_installed
from smarttune.core.modes import CHECK, overriding_mode


@contextlib.contextmanager
def reaching_every_tuner(*, only_checks: bool) -> Iterator[None]:
    """Meanwhile, kernels under `triton.autotune` are reached too. A check has its process to itself."""
    with contextlib.ExitStack() as stack:
        if only_checks:
            stack.enter_context(overriding_mode(CHECK))
        if not is_installed():
            stack.enter_context(install())
        yield
