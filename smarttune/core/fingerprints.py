"""Digests of users' objects that are the same in every process, and change when the object's meaning does.

Results are stored under names from `plain` and `function_name`, which must stay as they are but miss many changes:
every lambda is "<lambda>", and captured values do not count. A fingerprint stored with a result detects those changes.
"""

import dis
import enum
import functools
import inspect
import os
import sys
import types
from collections.abc import Mapping
from typing import Any

from smarttune.core.config import Plain, digest, plain, python_value

# Functions and classes of these libraries count by name only: their version is recorded elsewhere, or does not matter.
LIBRARIES = {"triton", "torch", "numpy", "smarttune", *sys.stdlib_module_names}
# Objects of these packages, such as dtypes and layouts, are identified by their repr.
_PRINTED = {"triton", "torch", "numpy", "pathlib", "decimal", "fractions"}
MUTATING_METHODS = {"append", "extend", "add", "update", "setdefault", "insert", "pop", "put", "clear"}
# Class attributes that Python or pickle adds, or that change when the class is merely moved.
_CLASS_NOISE = {"__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "__qualname__"}
# How many references deep a fingerprint looks.
_DEPTH = 10
_MAX_ITEMS = 256
# The same for a function's name. Results are stored under these names, so it must never change.
_NAME_DEPTH = 3


def fingerprint(value: object) -> str:
    return digest(Walk(by_bytecode=False).outline(value, _DEPTH))


def exact(value: object) -> Plain:
    """`plain(value)`, with a digest appended unless JSON can hold the value. Different values never share it."""
    shown = plain(value := python_value(value))
    return shown if shown is value else f"{shown}#{digest(Walk(by_bytecode=True).outline(value, _DEPTH))[:8]}"


def inexact_values(values: Mapping[str, object]) -> dict[str, Plain]:
    """The exact form of each value whose plain form could also stand for another value."""
    return {name: form for name, value in values.items() if (form := exact(value)) != plain(python_value(value))}


class Walk:
    """A traversal that outlines an object by its code and constants. It skips what the code mutates, such as logs."""

    def __init__(self, *, by_bytecode: bool) -> None:
        # Bytecode tells apart lambdas that share a line, but differs between releases of Python.
        self._by_bytecode = by_bytecode
        self._seen: dict[int, object] = {}
        self._assigned: set[str] = set()
        self._fills_containers = False

    def outline(self, value: object, depth: int) -> object:
        value = python_value(value)
        if value is None or type(value) in (bool, int, float, str, bytes, range):
            return repr(value)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if not depth or hasattr(type(value), "data_ptr"):
            return type(value).__name__
        if isinstance(value, enum.Enum):
            return [type(value).__name__, value.name, self.outline(value.value, depth - 1)]
        if isinstance(value, tuple | frozenset | list | set | dict):
            return self._container(value, depth - 1)
        if id(value) in self._seen:
            return list(self._seen).index(id(value))
        self._seen[id(value)] = value
        return self._object(value, depth - 1)

    def _container(self, value: Any, depth: int) -> object:
        if len(value) > _MAX_ITEMS or (self._fills_containers and isinstance(value, list | set | dict)):
            return type(value).__name__
        items = [self.outline(item, depth) for item in (value.items() if isinstance(value, dict) else value)]
        return [
            self.outline(type(value), depth),
            sorted(items, key=str) if isinstance(value, set | frozenset) else items,
        ]

    def _object(self, value: Any, depth: int) -> object:
        if isinstance(value, functools.partial):
            return [self.outline(each, depth) for each in (value.func, value.args, tuple(value.keywords.items()))]
        if isinstance(value, types.MethodType):
            return [self.outline(value.__func__, depth), self.outline(value.__self__, depth)]
        if isinstance(value, staticmethod | classmethod | property):
            return self.outline(getattr(value, "__func__", None) or getattr(value, "fget", None), depth)
        if isinstance(value, type):
            return self._class(value, depth)
        if isinstance(value, types.FunctionType):
            return self._function(value, None, depth)
        if _package(type(value)) == "triton" and inspect.isfunction(getattr(value, "fn", None)):
            return self._function(value.fn, getattr(value, "src", None), depth)
        if _package(type(value)) == "triton" and type(value).__name__ == "constexpr":
            return self.outline(value.value, depth)
        if _package(type(value)) in LIBRARIES and not isinstance(value, types.SimpleNamespace):
            is_printed = _package(type(value)) in _PRINTED and " object at 0x" not in repr(value)
            if is_printed or inspect.isbuiltin(value):
                return [type(value).__name__, plain(repr(value))]
            if _package(type(value)) != "triton":
                return [type(value).__name__, self.outline(getattr(value, "__wrapped__", None), depth)]
        # The class is outlined first, because its methods show which attributes are mutated and must be skipped.
        kind = self.outline(type(value), depth)
        slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        return [kind, self._named(getattr(value, "__dict__", slots), depth)]

    def _class(self, value: type, depth: int) -> object:
        if _package(value) in LIBRARIES:
            return f"{value.__module__}.{value.__qualname__}"
        if issubclass(value, enum.Enum):
            return [self.outline(member, depth) for member in value]
        members = {name: item for name, item in vars(value).items() if name not in _CLASS_NOISE}
        methods = [self.outline(item, depth) for item in members.values() if callable(item)]
        # These are made tuples because dicts are skipped once any method is seen to fill a container.
        declared = [tuple(getattr(value, name, {}).items()) for name in ("__annotations__", "_field_defaults")]
        data = {name: item for name, item in members.items() if not (callable(item) or name.startswith("_"))}
        return [value.__name__, methods, self.outline((*declared, *value.__bases__), depth), self._named(data, depth)]

    def _function(self, function: types.FunctionType, source: str | None, depth: int) -> object:
        code = function.__code__
        if function.__globals__.get("__name__", "").partition(".")[0] in LIBRARIES:
            # A library function may wrap the user's code, as in Triton's aggregates, so its closure still counts.
            return [function.__module__, function.__name__, self._named(_closure(function), depth)]
        steps = list(_instructions(code))
        if code.co_name not in ("__init__", "__post_init__"):
            stores = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
            self._assigned |= {step.argval for step in steps if step.opname in stores} - set(code.co_cellvars)
            names = {step.argval for step in steps if step.opname in ("LOAD_METHOD", "LOAD_ATTR")}
            self._fills_containers |= bool(names & MUTATING_METHODS) or any(s.opname == "STORE_SUBSCR" for s in steps)
        text = source or _source(code)
        if not text or (self._by_bytecode and code.co_name == "<lambda>"):
            text = str([(step.opname, step.argrepr) for step in steps if not inspect.iscode(step.argval)])
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        return [text, self.outline(defaults, depth), self._named(self._variables(function), depth)]

    def _variables(self, function: types.FunctionType) -> dict[str, object]:
        return variables_of(function)

    def _named(self, values: dict[str, object], depth: int) -> object:
        return {name: self.outline(values[name], depth) for name in sorted(values) if name not in self._assigned}


def variables_of(function: types.FunctionType) -> dict[str, object]:
    """The globals that a function loads, and its closure."""
    loaded = (step.argval for step in _instructions(function.__code__) if step.opname == "LOAD_GLOBAL")
    return {name: function.__globals__[name] for name in loaded if name in function.__globals__} | _closure(function)


def _closure(function: types.FunctionType) -> dict[str, object]:
    return dict(zip(function.__code__.co_freevars, map(_content, function.__closure__ or ()), strict=True))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    inner = (step for each in code.co_consts if inspect.iscode(each) for step in _instructions(each))
    return [*dis.get_instructions(code), *inner]


def _source(code: types.CodeType) -> str:
    try:
        return " ".join(inspect.getsource(code).split())
    except Exception:  # It has no file, or is a lambda in the middle of an expression that `inspect` cannot parse.
        return ""


def function_name(function: object, *, with_values: bool = False) -> str:
    """The name and a digest of the source. `with_values` adds the constants, defaults and helpers that it uses."""
    inner = function.func if isinstance(function, functools.partial) else function
    outline = (
        [_outline(function, _NAME_DEPTH), _values(inner, _NAME_DEPTH)]
        if with_values
        else _outline(function, _NAME_DEPTH)
    )
    return f"{getattr(inner, '__name__', type(inner).__name__)}#{digest(outline)[:8]}"


def _values(value: object, depth: int) -> object:
    if inspect.ismethod(value):
        return [_values(value.__func__, depth), _values(getattr(value.__self__, "__dict__", None), depth)]
    if isinstance(value, dict) and depth:
        return {str(name): _values(item, depth - 1) for name, item in value.items()}
    if isinstance(value, tuple | list) and depth:
        return [_values(item, depth - 1) for item in value]
    if inspect.isfunction(value) and depth:
        used = {name: value.__globals__[name] for name in names_in(value.__code__) if name in value.__globals__}
        used |= dict(zip(value.__code__.co_freevars, _captured(value), strict=False))
        found = {name: _values(item, depth - 1) for name, item in used.items()}
        return [_outline(value, 0), found, _values([value.__defaults__, value.__kwdefaults__], depth)]
    return str(value) if isinstance(value, os.PathLike) else _outline(value, 0)


def names_in(code: types.CodeType) -> set[str]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _outline(value: object, depth: int) -> object:
    if isinstance(value, functools.partial):
        keywords = {name: _outline(item, depth) for name, item in value.keywords.items()}
        return [[_outline(item, depth) for item in (value.func, *value.args)], keywords]
    if inspect.ismethod(value):
        return _outline(value.__func__, depth)
    if inspect.isfunction(value):
        try:
            source = " ".join(inspect.getsource(value).split())
        except (OSError, SyntaxError):
            source = value.__qualname__
        # Only captured functions count, because other captured values, such as counters, change as it runs.
        captured = [each for each in _captured(value) if inspect.isfunction(each) or type(each) is functools.partial]
        return [source, [_outline(each, depth - 1) for each in captured if depth]]
    return plain(value) if isinstance(value, int | float | str | None) else type(value).__name__


def _captured(function: types.FunctionType) -> list[object]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        return []
