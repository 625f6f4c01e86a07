"""Sending jit functions to workers by value.

A `JITFunction` does not pickle, and importing its module in a worker would be slow (torch), unsafe (side effects)
or impossible (`__main__`, notebooks, closures). So it travels as its code, its source and the names that it uses.
"""

import builtins
import contextlib
import functools
import io
import linecache
import os
import sys
import types
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
import triton.language as tl
from triton import JITFunction

from smarttune.core.threads import fork_safe_lock
from smarttune.triton_compat.functions import as_compilable, is_interpreted, is_jit, jit_recipe, make_jit
from smarttune.triton_compat.patches import PATCH_LOCK
from smarttune.triton_compat.sources import is_installed, used_names

# Held while modules are registered with cloudpickle, whose registry all threads share.
_registry_lock = fork_safe_lock()
_THIS_IMPORT = uuid.uuid4().hex
_BY_NAME = ("smarttune", "torch", "cloudpickle")


def ship(value: object) -> bytes:
    """A pickle of a value that may hold jit functions. `pickle.loads` reads it."""
    buffer = io.BytesIO()
    try:
        _ByValuePickler(buffer).dump(value)
    except Exception:
        # A class or a function holds something that does not pickle, so the worker has to import its module.
        buffer = io.BytesIO()
        JitPickler(buffer).dump(value)
    return buffer.getvalue()


def ship_kernel(kernel: JITFunction) -> bytes:
    """Its hash is computed first and travels with it, so that a worker's binary gets the caller's cache key."""
    with PATCH_LOCK:
        kernel.cache_key  # noqa: B018
        return ship(kernel)


@contextlib.contextmanager
def by_value(modules: Iterable[types.ModuleType]) -> Iterator[None]:
    """In this context, cloudpickle sends the classes and functions of these modules whole, and not by their names."""
    with _registry_lock, contextlib.ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module in modules:
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class JitPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that sends jit functions by value."""

    def reducer_override(self, value: Any) -> Any:
        if is_jit(value):
            return _reduce_jit(value)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
            return *reduced[:5], functools.partial(_fill_class, reduced[5], _this_process())
        return reduced


class _ByValuePickler(JitPickler):
    """A pickler that also sends by value the classes and plain functions that a kernel uses."""

    def reducer_override(self, value: Any) -> Any:
        name = value.__module__ if isinstance(value, type | types.FunctionType) else None
        module = sys.modules.get(name or "")
        is_source = module is not None and module.__name__ == name and str(vars(module).get("__file__")).endswith(".py")
        if module is None or not is_source or is_installed(name) or str(name).partition(".")[0] in _BY_NAME:
            return super().reducer_override(value)
        with by_value([module]):
            return super().reducer_override(value)


def _this_process() -> tuple[str, int]:
    return _THIS_IMPORT, os.getpid()


def _fill_class(fill: Callable[..., object], sender: tuple[str, int], made: type, state: object) -> None:
    """In the process that sent it, cloudpickle gives back the user's own class, whose members must not be replaced."""
    if sender != _this_process():
        fill(made, state)


def _reduce_jit(value: JITFunction) -> tuple[Any, ...]:
    raw = value.fn
    if is_installed(raw.__module__) and getattr(sys.modules[raw.__module__], raw.__name__, None) is value:
        return getattr, (sys.modules[raw.__module__], raw.__name__)
    function = as_compilable(value)
    kind, options = jit_recipe(function)
    details = {
        name: getattr(raw, name)
        for name in ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__annotations__")
    }
    lines = function.starting_line_number, function.raw_src
    # cloudpickle drops the file's name, which profilers read from the binary.
    code = raw.__code__, raw.__code__.co_filename
    arguments = kind, options, code, details, lines, function.src, function.hash
    # The names follow as state, so that functions may refer to each other.
    return _rebuild, arguments, used_names(function), None, None, _bind_names


def _rebuild(
    kind: type,
    options: dict[str, Any],
    code_and_file: tuple[types.CodeType, str],
    details: dict[str, Any],
    lines: tuple[int, list[str]],
    source: str,
    pinned_hash: str | None,
) -> JITFunction:
    code = code_and_file[0].replace(co_filename=code_and_file[1])
    # The interpreter looks for `triton.language` among the globals, under any name.
    scope = {"__builtins__": builtins, "__name__": details["__module__"], "__triton_language__": tl}
    function = types.FunctionType(code, scope, closure=tuple(types.CellType(None) for _ in code.co_freevars))
    for name, detail in details.items():
        setattr(function, name, detail)
    function.__dict__["source_lines"] = lines
    _publish_source(function)
    return make_jit(kind, function, options, source, pinned_hash)


def _bind_names(made: JITFunction, names: dict[str, Any]) -> None:
    function = made.fn
    # Closure variables go into the globals too: the interpreter compiles the source anew, without its closure.
    function.__globals__.update(names)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        cell.cell_contents = names.get(name)
    if is_interpreted(made):
        _publish_source(function)
        made.rewrite()


def _publish_source(function: Any) -> None:
    """Triton reads source through `inspect`, and the file may be gone, edited or a notebook's cell."""
    first, lines = function.source_lines
    file = function.__code__.co_filename
    linecache.checkcache(file)
    if linecache.getlines(file)[first - 1 :][: len(lines)] != lines:
        linecache.cache[file] = (0, None, ["\n"] * (first - 1) + lines, file)
