"""Temporary patches of Triton's globals, which other threads and forked children must not see."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from triton import JITFunction
from triton.runtime.driver import driver

from smarttune.core.threads import fork_safe_lock
from smarttune.triton_compat.targets import Target


class _StandInDriver:
    """A fake driver with enough to specialise and compile for any target. Other threads keep the real one."""

    def __init__(self, target: Target, real: object) -> None:
        self._real = real
        self._thread = threading.get_ident()
        self._answers = {"get_current_device": 0, "get_current_stream": 0, "get_current_target": target.for_triton()}

    def __getattr__(self, name: str) -> Any:
        if name in self._answers and threading.get_ident() == self._thread:
            return lambda *_: self._answers[name]
        return getattr(self._real or driver.default, name)


# Held while the driver is a stand-in, or `triton.language` is patched for the interpreter.
PATCH_LOCK = fork_safe_lock()
# The patches in force, each with the thread that will undo it.
_patches: list[tuple[int, contextlib.ExitStack]] = []


@contextlib.contextmanager
def patching() -> Iterator[contextlib.ExitStack]:
    with PATCH_LOCK, contextlib.ExitStack() as undo:
        _patches.append((threading.get_ident(), undo))
        undo.callback(_patches.pop)
        yield undo


def _undo_other_threads_patches() -> None:
    while _patches and _patches[-1][0] != threading.get_ident():
        _patches[-1][1].close()


os.register_at_fork(after_in_child=_undo_other_threads_patches)


def patch(undo: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def in_this_thread(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *args, **kwargs: (replacement if threading.get_ident() == thread else original)(*args, **kwargs)


@contextlib.contextmanager
def stand_in_driver(target: Target) -> Iterator[None]:
    with patching() as undo:
        patch(undo, driver, "_active", _StandInDriver(target, driver._active))
        yield


@contextlib.contextmanager
def intercepted(function: JITFunction, run: Callable[..., Any]) -> Iterator[None]:
    """This thread's launches of a jit function go to `run`, whatever wrappers they have come through."""
    with patching() as undo:
        patch(undo, function, "run", in_this_thread(run, function.run))
        yield
