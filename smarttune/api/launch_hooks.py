"""Switching on the hooks through which every kernel gets its binaries. Imports neither torch nor Triton."""

import contextlib
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from smarttune.triton_compat.first_launches import FirstLaunch, first_launches_to

_for_good = contextlib.ExitStack()


@contextlib.contextmanager
def following_launches() -> Iterator[None]:
    """Meanwhile launches are recorded, compiled ahead and served from bundles. Triton must have been imported."""
    use_bundled_modules()
    with first_launches_to(_binary_for):
        yield


@functools.cache
def follow_launches() -> None:
    """The same, for the rest of the process."""
    _for_good.enter_context(following_launches())


@functools.cache
def use_bundled_modules() -> None:
    """From now on, Triton runs no C compiler for a module that a bundle has."""
    from smarttune.triton_compat.c_modules import c_modules_from

    _for_good.enter_context(c_modules_from(_c_module))


def _binary_for(launch: FirstLaunch) -> Any:
    from smarttune.dispatch.binaries import binary_for

    return binary_for(launch)


def _c_module(name: str, build: Callable[[], types.ModuleType]) -> types.ModuleType:
    from smarttune.triton_compat.c_modules import load_module
    from smarttune.workers.worker_loop import is_worker

    # A library may ask for Triton's driver as it is imported, which should not bring in the engine for nothing.
    may_have_bundles = os.environ.get("SMARTTUNE_WINNERS") or "smarttune.engine.session" in sys.modules
    if may_have_bundles and not is_worker():
        from smarttune.engine.session import SESSION

        for bundle in SESSION.store.bundles():
            # A module that was built against a newer C library does not load.
            with contextlib.suppress(ImportError):
                if name in bundle.modules:
                    return load_module(name, bundle.read_module)
    return build()
