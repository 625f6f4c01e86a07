"""Copies of a user's functions with their variables, for a later search or for a trial in the caller's process.

Locks, files and whatever else cannot be copied are shared with the program.
"""

import array
import ast
import collections
import contextlib
import copy
import enum
import functools
import io
import itertools
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl

from smarttune.calls.function_variables import (
    LRU_CACHE,
    SCALARS,
    UNSET,
    Overlay,
    Reach,
    Variable,
    assigned_by,
    attributes_of,
    empty_copy,
    fill_copy,
    imported_by,
    is_library_module,
    is_named_tuple,
    is_users_function,
    is_users_module,
    variables_named_by,
    words_in,
    wrapped_by,
)
from smarttune.core.concealing import slots_of
from smarttune.core.errors import UnsupportedError
from smarttune.core.fingerprints import variables_of
from smarttune.torch_compat.objects import MODULE_TENSORS, children_of, is_compiled_in_place
from smarttune.triton_compat.functions import is_jit_callable

_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, enum.Enum, np.generic),
    *(torch.dtype, torch.device, tl.dtype, tl.constexpr),
)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_FLAT: tuple[type, ...] = (
    *(bytearray, array.array, io.StringIO, io.BytesIO),
    *(type(iter(range(0))), type(iter([])), type(iter(()))),
)
# Of a library's objects, only those of these modules are plain state.
_PLAIN_MODULES = ("collections", "types", "argparse", "queue", "torch.nn", "torch.optim")
_BASES = (collections.OrderedDict, collections.defaultdict, dict, list, set, collections.deque, types.SimpleNamespace)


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


class Cloner:
    """The maker of one trial's copies. An object that is reached twice is copied once."""

    def __init__(self, reach: Reach, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._names = reach.names
        self._stand_in = stand_in
        users = list(filter(is_users_function, reach.functions))
        self._rebound = {name for function in users for name in assigned_by(function, "GLOBAL", "DEREF")}
        self._assigned = {name for function in users for name in assigned_by(function, "ATTR")}
        # By the id of each original: it and its copy. An installed package goes on using its own objects.
        self._copies = {id(value): (value, value) for variable, value in reach.variables if _is_packages(variable)}
        self._shared: set[int] = set()
        self._overlaid: dict[tuple[int, str], tuple[Variable, Any]] = {}

    def overlay(self) -> Overlay:
        """The copies for the variables of code that is not copied itself, such as methods."""
        return Overlay(self._overlaid.values())

    def known(self, value: Any) -> Any:
        """The copy that has been made of it, or else the value itself."""
        return self._copies.get(id(value), (value, value))[1]

    def of(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) not in self._copies:
            self._keep(value, self._copy(value))
        return self._copies[id(value)][1]

    def _keep(self, value: Any, clone: Any) -> Any:
        self._copies[id(value)] = value, clone
        return clone

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._stand_in(value)
        if issubclass(kind, np.ndarray):
            return self._array(value)
        # A closed file cannot be copied, and nor can the system's random numbers or a counter of fractions.
        with contextlib.suppress(ValueError, NotImplementedError):
            if kind in _FLAT:
                return copy.copy(value)
            if issubclass(kind, _GENERATORS):
                return copy.deepcopy(value)
            if kind is itertools.count:
                # Only its repr, such as "count(3, 2)", shows its state.
                return itertools.count(*ast.literal_eval(f"[{repr(value).removeprefix('count')[1:-1]}]"))
        if kind is torch.Generator:
            return value.clone_state()
        if kind is tuple or is_named_tuple(value):
            return tuple.__new__(kind, map(self.of, value))
        if kind is functools.partial:
            return functools.partial(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if kind is types.MethodType:
            self._share(value.__func__)
            return types.MethodType(value.__func__, self.of(value.__self__))
        if kind is types.BuiltinMethodType and isinstance(value.__self__, (*_BASES, *_GENERATORS)):
            return getattr(self.of(value.__self__), value.__name__)
        if kind is LRU_CACHE and is_users_module(getattr(value, "__module__", None)):
            return functools.lru_cache(**value.cache_parameters())(self.of(value.__wrapped__))
        if kind is types.FunctionType and self._can_copy(value):
            return self._function(value)
        clone = _blank(value)
        if clone is not None:
            return self._fill(self._keep(value, clone), value)
        if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and not hasattr(kind, "read"):
            return _unusable(value)
        self._share(self._keep(value, value))
        return value

    def _array(self, value: np.ndarray) -> np.ndarray:
        """A copy of the array. A view becomes a view of the copy of its base."""
        base = value.base
        if not value.flags.writeable:
            return value
        if type(value) is type(base) is np.ndarray and base.flags.c_contiguous and not base.dtype.hasobject:
            offset = value.ctypes.data - base.ctypes.data
            return np.ndarray(value.shape, value.dtype, self.of(base), offset, value.strides)
        return value.copy(order="K")

    def _fill(self, clone: Any, value: Any) -> Any:
        base = _base_of(type(value))
        self._share(type(value))
        if issubclass(base, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(clone, self.of(key), self.of(item))
        elif base is set:
            set.update(clone, map(self.of, list(value)))
        elif base in (list, collections.deque):
            base.extend(clone, map(self.of, list(value)))
        attributes_of(clone).update({name: self.of(item) for name, item in list(attributes_of(value).items())})
        for name in slots_of(value):
            item = getattr(value, name, UNSET)
            if item is not UNSET:
                object.__setattr__(clone, name, self.of(item))
        return clone

    def _can_copy(self, function: types.FunctionType) -> bool:
        """Whether it is the user's, and uses no variable that is assigned. Such a variable must exist only once."""
        names = {*words_in(function.__code__)[0], *function.__code__.co_freevars}
        return is_users_function(function) and names.isdisjoint(self._rebound)

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        clone: types.FunctionType = self._keep(function, empty_copy(function, dict(function.__globals__)))
        fill_copy(clone, function, self.of)
        for module in imported_by(function):
            self._share(module)
        return clone

    def _share(self, value: Any) -> None:
        """Overlay the variables of something that the trial shares with the program, if they are the user's."""
        if id(value) in self._shared:
            return
        self._shared.add(id(value))
        variables: list[Variable] = []
        if isinstance(value, types.FunctionType):
            self._share(vars(value).get("__wrapped__"))
            if is_users_function(value):
                variables = [*variables_named_by(value), *self._members(vars(value))]
                variables += [Variable(value.__globals__, name) for name in assigned_by(value, "GLOBAL")]
                variables += [Variable(value, name) for name in ("__defaults__", "__kwdefaults__")]
                for module in imported_by(value):
                    self._share(module)
        elif isinstance(value, type):
            for base in value.__bases__:
                self._share(base)
            if is_users_module(value.__module__) and not issubclass(value, enum.Enum):
                variables = self._members(value)
                for member in filter(_is_code, list(vars(value).values())):
                    self._share(member)
        elif isinstance(value, types.ModuleType):
            variables = self._members(vars(value)) if is_users_module(value.__name__) else []
        elif (inner := wrapped_by(value)) is not None:
            for each in inner:
                self._share(each)
        elif isinstance(value, torch.nn.Module) or is_users_module(type(value).__module__):
            self._share(type(value))
            # Its compiled code may be bound to the modules inside it.
            for child in children_of(attributes_of(value)).values():
                self._share(self._keep(child, child))
            variables = self._members(attributes_of(value))
        for variable in variables:
            self._overlay(variable)

    def _members(self, owner: Any) -> list[Variable]:
        present = owner if isinstance(owner, dict) else vars(owner)
        names = (present.keys() & (self._names | set(MODULE_TENSORS))) | self._assigned
        return [Variable(owner, name) for name in names if not name.startswith("__")]

    def _overlay(self, variable: Variable) -> None:
        value = clone = variable.read()
        if _is_code(value):
            self._share(value)
        elif value is not UNSET:
            clone = self.of(value)
        if clone is not value or variable.name in self._rebound or variable.name in self._assigned:
            self._overlaid[variable.key] = variable, clone


def _is_code(value: object) -> bool:
    return isinstance(value, types.FunctionType | staticmethod | classmethod | property | functools.cached_property)


def _is_packages(variable: Variable) -> bool:
    """Whether it is a global or a class's attribute in an installed package."""
    owner = variable.owner
    if isinstance(owner, type):
        return not is_users_module(owner.__module__)
    return isinstance(owner, dict) and not is_users_module(owner.get("__name__"))


def _base_of(kind: type) -> Any:
    return next((base for base in _BASES if issubclass(kind, base)), object)


def _blank(value: Any) -> Any:
    """An empty object of the same class. None if the object is more than its items and attributes."""
    kind = type(value)
    base = _base_of(kind)
    module = str(kind.__module__)
    is_plain = base is not object or not is_library_module(module) or module.startswith(_PLAIN_MODULES)
    # A copy's finaliser would close what it shares with the original, and compiled code is bound to its own module.
    is_bound = hasattr(kind, "__del__") or is_compiled_in_place(value)
    # An object without any state is there for its identity.
    is_marker = base is object and not (attributes_of(value) or slots_of(value) or is_users_module(kind.__module__))
    if not is_plain or is_bound or is_marker or issubclass(kind, enum.Enum | type | types.ModuleType):
        return None
    try:
        clone = base.__new__(kind)
    except TypeError:  # An extension's class.
        return None
    if base is collections.defaultdict:
        clone.default_factory = value.default_factory
    elif base is collections.deque:
        base.__init__(clone, (), value.maxlen)
    return clone


def _unusable(iterator: object) -> Iterator[Any]:
    """A stand-in that raises when it is asked for an item, which the program's own iterator would then lack."""
    raise UnsupportedError(f"a trial cannot take items from {iterator!r}: take them outside the tuned function")
    yield
