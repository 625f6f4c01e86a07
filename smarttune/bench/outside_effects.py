"""Keeping the made-up values of a dry run inside it, and its files whole.

The values could leave by countless routes, and each needs some built-in function. So a dry run may only call those that
are known to be harmless. And a call that has begun to write a file does not become a dry run at all.
"""

import contextlib
import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from smarttune.triton_compat.autotuner import keep_dynamo_out

_HARMLESS_MODULES = {
    *("builtins", "math", "itertools", "time", "sys", "torch", "triton", "re"),
    *("collections", "functools", "operator", "abc", "contextvars", "thread", "weakref", "warnings", "optree"),
}
# The exceptions in those modules. Most hand out a tensor's values or its memory.
_HARMFUL = {
    *("print", "from_file", "numpy", "tolist", "item", "untyped_storage", "data_ptr", "const_data_ptr"),
    *("_to_dlpack", "_to_dlpack_versioned"),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_MAKING = ("os.mkdir", "os.rename", "os.link", "os.symlink", "sqlite3.connect")


class _Thread(threading.local):
    watch: "OutsideEffects | None" = None


_thread = _Thread()


class OutsideEffects:
    """A watch on what one call of a user's function does outside torch."""

    def __init__(self, stop: Callable[[], None]) -> None:
        """`stop` raises, to end a dry run."""
        self._stop = stop
        self.has_begun_file = False
        self.is_dry = False
        self._is_profiling = False
        _listen_for_files()

    @contextlib.contextmanager
    def watching(self, is_on: bool = True) -> Iterator[None]:
        outer = _thread.watch
        try:
            self._switch(self if is_on else None)
            yield
        finally:
            self._switch(outer)

    def _switch(self, watch: "OutsideEffects | None") -> None:
        _thread.watch = watch
        if (is_wanted := watch is self and self.is_dry) or self._is_profiling:
            self._is_profiling = is_wanted
            sys.setprofile(self._on_call if is_wanted else None)

    def _on_call(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            is_ours = str(frame.f_globals.get("__name__")).startswith("smarttune.")
            if not (is_ours or _is_harmless(function)):
                self._stop()
        # It would create its file before it reads any tensor.
        elif event == "call" and frame.f_code is torch.save.__code__:
            self._stop()


def _is_harmless(function: Any) -> bool:
    name = function.__name__
    owner = next((kind for kind in type(function.__self__).__mro__ if name in vars(kind)), None)
    module = function.__module__ or (owner or function.__self__).__module__
    return name not in _HARMFUL and str(module).partition(".")[0].lstrip("_") in _HARMLESS_MODULES


@functools.cache
def _listen_for_files() -> None:
    keep_dynamo_out(_on_audit, OutsideEffects._on_call)
    sys.addaudithook(_on_audit)


def _on_audit(event: str, args: tuple[Any, ...]) -> None:
    if (watch := _thread.watch) is not None and (event in _MAKING or (event == "open" and args[2] & _WRITING)):
        # An import writes bytecode, by its file's name and then by a descriptor.
        watch.has_begun_file |= not isinstance(args[0], int) and "__pycache__" not in str(args[0])
