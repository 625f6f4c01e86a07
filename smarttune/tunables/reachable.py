"""Finding the tensors inside a function's arguments, its closure and its result, and naming them as Python would."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from triton.runtime import KernelInterface

from smarttune.bench.watching import is_wrapper
from smarttune.core.concealing import slots_of
from smarttune.core.fingerprints import LIBRARIES, names_in, variables_of
from smarttune.triton_compat.packing import is_users

_CONTAINERS = (tuple, list, dict)
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
LRU_CACHE = type(functools.cache(int))
# How far the search goes into objects, and into packages.
_DEPTH, _MODULE_DEPTH = 12, 4


class Reached(NamedTuple):
    """A tensor, or in a result also a number or a NumPy array."""

    name: str
    value: Any
    # Whether only tuples, lists and dicts lead to it, so that `with_tensors` can put another in its place.
    is_replaceable: bool
    # The dict, list or object that holds it, and its key, index or attribute there.
    holder: Any = None
    key: Any = None

    def put_back(self) -> None:
        """Undo an assignment that has replaced it in its holder."""
        if isinstance(self.holder, MutableMapping | list):
            with contextlib.suppress(IndexError):
                self.holder[self.key] = self.value
        elif isinstance(self.key, str) and getattr(self.holder, self.key, None) is not self.value:
            setattr(self.holder, self.key, self.value)


def reachable(value: object, name: str, *, is_result: bool = False) -> list[Reached]:
    """The tensors, with their gradients. In a result there are no gradients, but numbers and arrays count."""
    seen: set[tuple[int, bool]] = set()

    def visit(at: Reached, is_data: bool, depth: int) -> Iterator[Reached]:
        value = at.value
        if isinstance(value, torch.Tensor):
            inner = inner_tensors(value)
            if not (inner and is_result):
                yield at
            for key, item in inner.items():
                yield from visit(Reached(f"{at.name}.{key}", item, False, value, key), False, depth)
            if not is_result and value.is_leaf and value.grad is not None:
                yield from visit(Reached(f"{at.name}.grad", value.grad, at.is_replaceable), False, depth)
        elif isinstance(value, int | float | np.number | np.bool_ | np.ndarray):
            yield from [at] if is_data and np.asarray(value).dtype.kind in "biufc" else []
        elif depth and not isinstance(value, str | bytes) and (id(value), at.is_replaceable) not in seen:
            seen.add((id(value), at.is_replaceable))
            is_data &= dataclasses.is_dataclass(value) or isinstance(
                value, tuple | list | Mapping | types.SimpleNamespace
            )
            for part, item, key in _parts(value, at.name):
                yield from visit(
                    Reached(part, item, at.is_replaceable and _is_container(value), value, key), is_data, depth - 1
                )

    return list(visit(Reached(name, value, True), is_result, _DEPTH))


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """By attribute, the tensors that have the data of a wrapper, such as the local shard of a `DTensor`."""
    if not is_wrapper(type(tensor)):
        return {}
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    members = {name: getattr(tensor, name) for name in names}
    return {name: item for name, item in members.items() if isinstance(item, torch.Tensor) and item is not tensor}


def with_tensors(value: Any, convert: Callable[[torch.Tensor], Any], depth: int = _DEPTH) -> Any:
    """A copy of nested tuples, lists and dicts, with each tensor in them converted."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if not (depth and _is_container(value)):
        return value
    if isinstance(value, dict):
        return {key: with_tensors(item, convert, depth - 1) for key, item in value.items()}
    items = [with_tensors(item, convert, depth - 1) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def named_by(function: types.FunctionType, also: Callable[[object], bool] = lambda member: False) -> dict[str, object]:
    """Its globals and closure, with the members that it names in the user's modules.

    Of an installed package's members, those count that `also` accepts.
    """
    found, names = variables_of(function), names_in(function.__code__)
    modules = [(name, each) for name, each in found.items() if isinstance(each, types.ModuleType)]
    for name, module in modules:
        if module.__name__.partition(".")[0] not in LIBRARIES and name.count(".") < _MODULE_DEPTH:
            members = {f"{name}.{member}": vars(module)[member] for member in sorted(names & vars(module).keys())}
            found |= {name: each for name, each in members.items() if is_users(module) or also(each)}
            modules += [(name, each) for name, each in members.items() if isinstance(each, types.ModuleType)]
    return found


def is_users_function(function: types.FunctionType) -> bool:
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module is None or is_users(module)


def is_tuned_function(value: object) -> bool:
    """Whether it is what `smarttune.autotune` makes of a plain function, which is its `__wrapped__`."""
    return str(type(value).__module__).startswith("smarttune.") and hasattr(value, "__wrapped__")


def _is_container(value: object) -> bool:
    return type(value) in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_fields"))


def _parts(value: Any, name: str) -> list[tuple[str, Any, Any]]:
    """What a value holds, each with its name and with the key under which it can be assigned."""
    if isinstance(value, Mapping):
        return [(f"{name}[{key!r}]", item, key) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return [(f"{name}[{index}]", item, index) for index, item in enumerate(value)]
    if callable(value) and (inner := _inside_callable(value, name)) is not None:
        return [(part, item, None) for part, item in inner]
    kind = value if isinstance(value, type) else type(value)
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, KernelInterface) or (is_standard and not isinstance(value, NAMESPACES)):
        return []
    own_classes = [
        each for each in kind.__mro__ if each.__module__ not in sys.modules or is_users(sys.modules[each.__module__])
    ]
    if isinstance(value, type):
        return [
            (f"{each.__name__}.{key}", item, key if each is value else None)
            for each in own_classes
            for key, item in vars(each).items()
        ]
    members = dict(getattr(value, "__dict__", {}))
    members |= slots_of(value)
    if isinstance(value, torch.nn.Module):
        members |= members.pop("_parameters") | members.pop("_buffers") | members.pop("_modules")
    return [
        *((f"{name}.{key}", item, key) for key, item in members.items()),
        *((name, each, None) for each in own_classes[:1]),
    ]


def _inside_callable(value: Any, name: str) -> list[tuple[str, Any]] | None:
    if isinstance(value, functools.partial):
        return [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
    if inspect.ismethod(value):
        return [("self", value.__self__), (name, value.__func__)]
    if inspect.isfunction(value):
        defaults = {"defaults": value.__defaults__, **(value.__kwdefaults__ or {})}
        return list((named_by(value) | defaults).items()) if is_users_function(value) else []
    if is_tuned_function(value) or isinstance(value, staticmethod | LRU_CACHE):
        return [(name, value.__wrapped__)]
    return None


def as_tensor(value: Any) -> torch.Tensor:
    """A reached value, in the form in which it is compared."""
    tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    dense = tensor.detach().to_dense().resolve_conj()
    return torch.view_as_real(dense) if dense.is_complex() else dense
