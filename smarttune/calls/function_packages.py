"""Giving the timing worker the state that the program has put into installed packages.

The worker imports a package anew, so its variables have their first values. Each variable that the function may read
gets the program's value there, if that is another one.
"""

import collections
import contextlib
import contextvars
import enum
import functools
import inspect
import itertools
import pathlib
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from triton.runtime import KernelInterface

from smarttune.bench.launch import Unready
from smarttune.calls.function_variables import (
    CONTAINERS,
    LRU_CACHE,
    NAMESPACES,
    SCALARS,
    UNSET,
    Overlay,
    Reach,
    Variable,
    assigned_by,
    attributes_of,
    imported_by,
    is_library_module,
    is_users_module,
    words_in,
    wrapped_by,
)
from smarttune.calls.identity import filled_by
from smarttune.core.concealing import slots_of
from smarttune.core.config import stable_digest
from smarttune.core.errors import TuningError, describe
from smarttune.torch_compat.dynamo import changed_options, is_config_module, is_stance, stance_variable

_DEPTH = 8
# The special methods through which code can use a value.
_USES = (
    *("getattribute", "setattr", "call", "bool", "eq", "enter", "exit"),
    *("iter", "contains", "getitem", "setitem", "len"),
)
_SHOWN_BY_REPR = (enum.Enum, pathlib.PurePath, range, np.generic, torch.dtype, torch.device)


@dataclass(frozen=True)
class PackageVariable:
    """A global or a class's attribute, with the value that it has in the program."""

    module: str
    # The qualified name of the class, if it is in one.
    owner: str
    name: str
    # None if the value holds tensors, which no digest covers.
    digest: str | None
    # Its pickle, or else why there is none.
    value: bytes | str
    # Whether only the function's own code writes it, as it does a cache.
    is_cache: bool = False

    def __str__(self) -> str:
        return ".".join(filter(None, [self.module, self.owner, self.name]))

    def find(self) -> Variable:
        module = sys.modules[self.module]
        if self.owner:
            return Variable(functools.reduce(getattr, self.owner.split("."), module), self.name)
        return Variable(module if is_config_module(module) else vars(module), self.name)


def read_packages(reach: Reach, dump: Callable[[Any, str], bytes]) -> list[PackageVariable]:
    """The variables that the code can reach. `dump` pickles a value, and is told its name."""
    found: list[PackageVariable] = []
    pickles: dict[int, bytes | str] = {}
    reached = set(reach.functions)
    for module, variables in _by_module(reach).items():
        caches = _caches(module, variables, reached)
        # A flag says that something was set up, and a worker has to do that itself. So it does with kept buffers.
        is_stuck = any(type(value) is bool or _digest(value) is None for _, value in caches.values())
        packed = []
        for variable, value in variables:
            is_cache = variable.key in caches
            digest = _digest(value)
            if (is_cache and is_stuck) or (isinstance(value, LRU_CACHE) and digest is None):
                continue
            if id(value) not in pickles:
                pickles[id(value)] = _pickled(dump, value, f"{module}.{variable.name}")
            owner = variable.owner.__qualname__ if isinstance(variable.owner, type) else ""
            # The worker can make for itself what is under `functools.cache`.
            if isinstance(pickles[id(value)], bytes) or not isinstance(value, LRU_CACHE):
                packed.append(PackageVariable(module, owner, variable.name, digest, pickles[id(value)], is_cache))
        is_stuck = any(each.is_cache and isinstance(each.value, str) for each in packed)
        found += [each for each in packed if not (each.is_cache and is_stuck)]
    return found


class WorkersPackages:
    """The packages of a timing worker during one search. None is imported unless the function does that."""

    def __init__(self, variables: Sequence[PackageVariable]) -> None:
        self._unimported = variables
        self._differing: list[PackageVariable] | None = None
        # Those that could not be sent, and that a call has used.
        self._missed: list[PackageVariable] = []

    def overlay(self, load: Callable[[bytes], Any]) -> Overlay:
        """The program's values, new for each trial."""
        if self._differing is None:
            self._differing = self._compare_imported()
        values: dict[int, Any] = {}
        for each in self._differing:
            if id(each.value) not in values:
                values[id(each.value)] = self._value_of(each, load)
        return Overlay((each.find(), values[id(each.value)]) for each in self._differing)

    def lack(self) -> Unready | None:
        """What has made the calls so far unlike the program's."""
        for each in self._missed:
            why = each.value if isinstance(each.value, str) else "it cannot be unpickled"
            return Unready(needs_caller=f"it uses {each}, which the program has set and which cannot be sent: {why}")
        modules = sorted({each.module for each in self._compare_imported()})
        return Unready(lacks_state_of=tuple(modules)) if modules else None

    def _value_of(self, variable: PackageVariable, load: Callable[[bytes], Any]) -> Any:
        if isinstance(variable.value, bytes):
            with contextlib.suppress(Exception):
                return load(variable.value)
        return _missing_value(functools.partial(self._missed.append, variable))

    def _compare_imported(self) -> list[PackageVariable]:
        imported = [each for each in self._unimported if each.module in sys.modules]
        self._unimported = [each for each in self._unimported if each.module not in sys.modules]
        return [each for each in imported if each.digest is None or each.digest != _digest(each.find().read())]


def _missing_value(on_use: Callable[[], None]) -> object:
    """A stand-in for a value that the worker lacks. Most of what the code names, a given call never uses."""

    def trip(*args: object, **kwargs: object) -> None:
        on_use()
        raise TuningError("this value exists only in the program's process")

    return type("Unsent", (), {f"__{name}__": trip for name in _USES})()


def _pickled(dump: Callable[[Any, str], bytes], value: Any, name: str) -> bytes | str:
    try:
        if type(value) in SCALARS:
            return pickle.dumps(value)
        made = _singleton_of(value)
        if made is not UNSET:
            return dump(functools.partial(_given, made), name)
        return dump(value, name)
    except Exception as error:
        return describe(error)


def _given(value: Any) -> Any:
    return value


def _by_module(reach: Reach) -> Mapping[str, list[tuple[Variable, Any]]]:
    """The reached variables of the modules that a worker imports anew: packages, and what a function's body imports."""
    found = collections.defaultdict(list)
    imported = {module.__name__ for function in reach.functions for module in imported_by(function)}
    for variable, value in reach.variables:
        name = _module_of(variable)
        if name and (name in imported or not is_users_module(name)) and _may_be_set(name, variable.name, value):
            found[name].append((variable, value))
    if reach.uses_torch_compile or "config" in reach.names:
        for name, module in list(sys.modules.items()):
            if is_config_module(module):
                found[name] += [(Variable(module, key), value) for key, value in changed_options(module).items()]
    stance = stance_variable() if reach.uses_torch_compile else None
    if stance is not None:
        module, name = stance
        found[module.__name__].append((Variable(vars(module), name), getattr(module, name)))
    return found


def _may_be_set(module: str, name: str, value: Any) -> bool:
    """Whether the program may have set the variable. Code with the variable's name is mostly the package's own."""
    if name.startswith("__") or issubclass(type(value), KernelInterface | types.ModuleType):
        return False
    if type(value) is LRU_CACHE:
        return _singleton_of(value) is not UNSET
    code = (wrapped_by(value) or [value])[0]
    if not issubclass(type(code), type | types.FunctionType | types.BuiltinFunctionType):
        return not hasattr(type(value), "__get__")
    home = code.__globals__.get("__name__") if type(code) is types.FunctionType else code.__module__
    is_patch = home != module and home is not None and is_users_module(home)
    # One package may replace a method of another's class with one of the same name.
    is_foreign_method = "." in code.__qualname__ and str(code.__module__).split(".")[0] != module.split(".")[0]
    return is_patch or code.__name__ != name or (is_foreign_method and not is_library_module(code.__module__))


def _module_of(variable: Variable) -> str | None:
    """The module through which another process finds the variable, if there is one."""
    owner = variable.owner
    if isinstance(owner, type):
        found: object = sys.modules.get(owner.__module__)
        for part in owner.__qualname__.split("."):
            found = getattr(found, part, None)
        # The members of an enum cannot be assigned.
        return owner.__module__ if found is owner and not issubclass(owner, enum.Enum) else None
    name = owner.get("__name__") if isinstance(owner, dict) else None
    is_global = isinstance(name, str) and attributes_of(sys.modules.get(name)) is owner
    return name if is_global else None


def _caches(
    module: str, variables: list[tuple[Variable, Any]], reached: set[types.FunctionType]
) -> dict[object, tuple[Variable, Any]]:
    """Those variables that the function's code writes, and that no other code of the module does."""
    scope = vars(sys.modules[module])
    data = [(variable, value) for variable, value in variables if not (callable(value) or wrapped_by(value))]
    functions = {each for each in (*_functions_in(scope), *reached) if each.__globals__ is scope} if data else set()
    found: dict[object, tuple[Variable, Any]] = {}
    for variable, value in data:
        writers = {each for each in functions if _writes(each, variable.name, value)}
        if writers and writers <= reached:
            found[variable.key] = variable, value
    return found


def _functions_in(scope: Mapping[str, Any]) -> Iterator[types.FunctionType]:
    """A module's functions and methods, also those under a decorator."""
    values = list(scope.values())
    classes = [each for each in values if issubclass(type(each), type) and each.__module__ == scope["__name__"]]
    for value in [*values, *(member for each in classes for member in vars(each).values())]:
        for each in wrapped_by(value) or [value]:
            if type(each) is types.FunctionType:
                yield from filter(inspect.isfunction, (each, inspect.unwrap(each)))


def _writes(function: types.FunctionType, name: str, value: Any) -> bool:
    names = words_in(function.__code__)[0]
    if name not in names:
        return False
    fills = isinstance(value, CONTAINERS) and "clear" not in names and name in filled_by(function)
    return fills or name in assigned_by(function, "GLOBAL", "ATTR")


def _singleton_of(value: Any) -> Any:
    """The object that a function without parameters keeps under `functools.cache`, as `get_settings()` may."""
    is_filled = isinstance(value, LRU_CACHE) and inspect.isfunction(value.__wrapped__) and value.cache_info().currsize
    made = value() if is_filled and not inspect.signature(value.__wrapped__).parameters else None
    return UNSET if type(made) in SCALARS or callable(made) or inspect.ismodule(made) else made


class _HasTensor(Exception):
    """The signal that a value has no digest."""


def _digest(value: Any) -> str | None:
    try:
        return stable_digest(_outline(value, _DEPTH, set()))
    except _HasTensor:
        return None


def _outline(value: Any, depth: int, seen: set[int]) -> object:
    """The data in a value, in the same form in every process. Code counts by its name."""
    kind = type(value)
    if kind in SCALARS or issubclass(kind, _SHOWN_BY_REPR):
        return repr(value)
    if issubclass(kind, torch.Tensor):
        raise _HasTensor
    if kind is np.ndarray and not value.dtype.hasobject:
        return stable_digest(value.shape, value.tobytes().hex())
    if kind is types.FunctionType:
        return [value.__module__, value.__qualname__, value.__code__.co_firstlineno]
    if issubclass(kind, type | types.ModuleType):
        return value.__name__
    if not depth or id(value) in seen:
        return kind.__name__
    seen.add(id(value))
    items = [_outline(item, depth - 1, seen) for item in _parts(value)]
    return [kind.__name__, sorted(items, key=str) if issubclass(kind, set | frozenset) else items]


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is contextvars.ContextVar:
        return [value.get(None)]
    if kind is LRU_CACHE:
        return [value.__wrapped__, _singleton_of(value)]
    if (inner := wrapped_by(value)) is not None:
        return inner
    parts: list[Any] = []
    if issubclass(kind, dict):
        parts += itertools.chain(*dict.items(value))
    elif issubclass(kind, CONTAINERS):
        parts += value
    is_open = issubclass(kind, (threading.local, torch.nn.Module, *NAMESPACES)) or is_stance(value)
    if is_open or not is_library_module(kind.__module__):
        members = vars(value) if issubclass(kind, threading.local) else attributes_of(value)
        parts += itertools.chain(*members.items())
        parts += slots_of(value).values()
    return parts
