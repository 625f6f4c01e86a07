"""Keeping a user's callback as it is now, for a background search that calls it after the program has moved on."""

import dis
import enum
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.jit import JITCallable

from smarttune.calls.function_variables import is_library_module
from smarttune.core.fingerprints import names_in

_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, enum.Enum, np.generic),
    *(torch.dtype, torch.device, tl.dtype, tl.constexpr, JITCallable),
)


def with_present_variables(value: Any, counterpart: Callable[[torch.Tensor], torch.Tensor], depth: int = 3) -> Any:
    """A copy of a user's function that keeps the values which its variables have now, and has tensors replaced.

    What those values hold, such as an object's attributes or a list's items, may still change.
    """

    def kept(item: Any) -> Any:
        return with_present_variables(item, counterpart, depth - 1) if depth else item

    if isinstance(value, functools.partial):
        return functools.partial(
            kept(value.func), *map(kept, value.args), **{n: kept(v) for n, v in value.keywords.items()}
        )
    if type(value) is tuple:
        return tuple(map(kept, value))
    if not isinstance(value, types.FunctionType):
        return counterpart(value) if isinstance(value, torch.Tensor) else value
    if is_library_module(value.__module__):
        return value
    names = {*names_in(value.__code__), "__builtins__", "__name__", "__package__"}
    scope = {name: kept(value.__globals__[name]) for name in names if name in value.__globals__}
    cells = tuple(
        cell if _is_empty(cell) else types.CellType(kept(cell.cell_contents)) for cell in value.__closure__ or ()
    )
    twin = types.FunctionType(value.__code__, scope, value.__name__, kept(value.__defaults__), cells)
    twin.__kwdefaults__ = {name: kept(item) for name, item in (value.__kwdefaults__ or {}).items()}
    vars(twin).update(vars(value))
    return twin


def is_self_contained(callback: object, is_copy: Callable[[torch.Tensor], bool]) -> bool:
    """Whether a callback reaches only its arguments, constants, and tensors that are copies.

    Through any other object, a late call could read what has changed since, or write to what the program uses now.
    """
    # Each value comes with the names in the code that uses it, which are the attributes that may be read of it.
    waiting: list[tuple[Any, frozenset[str]]] = [(callback, frozenset())]
    seen: dict[tuple[int, frozenset[str]], object] = {}
    while waiting:
        value, names = waiting.pop()
        if isinstance(value, _CONSTANTS) or (id(value), names) in seen:
            continue
        seen[id(value), names] = value
        if isinstance(value, torch.Tensor):
            reached: Iterable[object] | None = () if is_copy(value) else None
        else:
            names = frozenset(names_in(value.__code__)) if isinstance(value, types.FunctionType) else names
            reached = _reached_through(value, names)
        if reached is None:
            return False
        waiting += [(each, names) for each in reached]
    return True


def _reached_through(value: Any, names: frozenset[str]) -> Iterable[object] | None:
    """What code with these names can get from the value, or None if the value is itself open to change."""
    if isinstance(value, tuple | frozenset):
        return value
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.BuiltinFunctionType):
        return () if isinstance(value.__self__, types.ModuleType | None) else None
    if isinstance(value, types.ModuleType | type):
        home = value.__module__ if isinstance(value, type) else value.__name__
        return () if is_library_module(home) else [getattr(value, name, None) for name in names]
    if hasattr(value, "cache_info"):
        return [value.__wrapped__]
    if not isinstance(value, types.FunctionType):
        return None
    if is_library_module(value.__module__):
        return ()
    read = _globals_read_by(value.__code__)
    if read is None:
        return None
    variables = [value.__globals__.get(name) for name in read]
    variables += [cell.cell_contents for cell in value.__closure__ or () if not _is_empty(cell)]
    return [*variables, value.__defaults__, *(value.__kwdefaults__ or {}).values(), *vars(value).values()]


@functools.lru_cache(maxsize=1024)
def _globals_read_by(code: types.CodeType) -> frozenset[str] | None:
    """The names of the globals that the code reads, or None if it assigns to a variable outside itself."""
    names: set[str] = set()
    for step in dis.get_instructions(code):
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            return None
        if step.opname == "LOAD_GLOBAL":
            names.add(step.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if (more := _globals_read_by(inner)) is None:
                return None
            names |= more
    return frozenset(names)


def _is_empty(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return True
    return False
