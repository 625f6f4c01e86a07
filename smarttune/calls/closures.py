"""Keeping a user's callback as it is now, for a background search that calls it after the program has moved on."""

import enum
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from smarttune.calls.function_variables import assigned_by, empty_copy, fill_copy, is_library_module, words_in
from smarttune.core.fingerprints import variables_of
from smarttune.triton_compat.functions import is_jit_callable

_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, enum.Enum, np.generic),
    *(torch.dtype, torch.device, tl.dtype, tl.constexpr),
)


def with_present_variables(value: Any, counterpart: Callable[[torch.Tensor], torch.Tensor], depth: int = 3) -> Any:
    """A copy of a user's function that keeps the values which its variables have now, and has tensors replaced.

    What those values hold, such as an object's attributes or a list's items, may still change.
    """

    def kept(item: Any) -> Any:
        return with_present_variables(item, counterpart, depth - 1) if depth else item

    if isinstance(value, functools.partial):
        keywords = {name: kept(item) for name, item in value.keywords.items()}
        return functools.partial(kept(value.func), *map(kept, value.args), **keywords)
    if type(value) is tuple:
        return tuple(map(kept, value))
    if not isinstance(value, types.FunctionType):
        return counterpart(value) if isinstance(value, torch.Tensor) else value
    if is_library_module(value.__module__):
        return value
    # Other globals are left out, so that the copy does not keep their values alive.
    names = {*words_in(value.__code__)[0], "__builtins__", "__name__", "__package__"}
    made = empty_copy(value, {name: value.__globals__[name] for name in names & value.__globals__.keys()})
    fill_copy(made, value, kept)
    return made


def is_self_contained(callback: object, is_copy: Callable[[torch.Tensor], bool]) -> bool:
    """Whether a callback reaches only its arguments, constants, and tensors that are copies.

    Through any other object, a late call could read what has changed since, or write to what the program uses now.
    """
    # Each value comes with the names in the code that uses it, which are the attributes that may be read of it.
    waiting: list[tuple[Any, frozenset[str]]] = [(callback, frozenset())]
    seen: dict[tuple[int, frozenset[str]], object] = {}
    while waiting:
        value, names = waiting.pop()
        if isinstance(value, _CONSTANTS) or is_jit_callable(value) or (id(value), names) in seen:
            continue
        seen[id(value), names] = value
        if isinstance(value, torch.Tensor):
            reached: Iterable[object] | None = () if is_copy(value) else None
        else:
            names = words_in(value.__code__)[0] if isinstance(value, types.FunctionType) else names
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
    if assigned_by(value, "GLOBAL", "DEREF"):
        return None
    defaults = [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
    return [*variables_of(value).values(), *defaults, *vars(value).values()]
