"""Digests and names of users' objects that are the same in every process, and change when their meaning does.

Results are stored under names from `plain` and `function_name`, which miss many changes: every lambda is "<lambda>",
and captured values do not count. A fingerprint stored with a result detects those changes.

Comments and formatting do not count. Results are found by these names and digests, so they must never change.
"""

import argparse
import array
import collections
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from smarttune.core.concealing import slots_of
from smarttune.core.config import Plain, plain, python_value, stable_digest
from smarttune.core.syntax import code_digests, filled_names, instructions, note_code, text_digest

# Functions and classes of these libraries count by name only: their version is recorded elsewhere, or does not matter.
LIBRARIES = {"triton", "torch", "numpy", "smarttune", *sys.stdlib_module_names}
# Objects of these packages, such as dtypes and layouts, are identified by their repr.
_PRINTED = {"triton", "torch", "numpy", "pathlib", "decimal", "fractions", "datetime", "uuid", "ipaddress"}
_SCALARS = {type(None), bool, int, float, str, bytes, range}
_MAPPINGS = (dict, types.MappingProxyType, collections.UserDict, collections.ChainMap)
_MUTABLE = (list, set, collections.deque, collections.UserList, bytearray, array.array, *_MAPPINGS)
_CONTAINERS: tuple[type, ...] = (tuple, frozenset, type({}.keys()), type({}.values()), type({}.items()), *_MUTABLE)
# Class attributes that Python or pickle adds, or that change when the class is merely moved.
_CLASS_NOISE = {"__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "__qualname__"}
# From Python 3.14 on, a class has one of these functions for its annotations, which count by themselves.
_ANNOTATORS = {"__annotate__", "__annotate_func__"}
# Nothing is left out beyond these limits, but the outline takes another form. Stored digests depend on them.
# A walk goes so many references deep at a time, and takes up what lies deeper afterwards.
_DEPTH = 10
# From a longer container on, or after so many items in all, each container is outlined only once, as a digest.
_LONG = 256
_MAX_SPELLED_OUT = 1 << 18
# How many references deep a name looks.
_NAME_DEPTH = 3
_DATA = (dict, tuple, list, set, frozenset, bytes, range, enum.Enum, types.SimpleNamespace, np.ndarray, np.generic)
# Gives what stands for a function's source.
_Text = Callable[[types.FunctionType], str]


def fingerprint(value: object, *, by_bytecode: bool = False, is_timer: bool = False) -> str:
    """A digest of the value. A timer cannot make a result wrong, so if it keeps a log, none of its containers count."""
    return Walk(by_bytecode=by_bytecode, is_timer=is_timer).digest_of(value)


def exact(value: object) -> Plain:
    """`plain(value)`, with a digest appended unless JSON can hold the value. Different values never share it."""
    value = python_value(value)
    shown = plain(value)
    if type(value) is tuple and len(value) > _LONG and set(map(type, value)) <= {bool, int, float}:
        # The text shows all of it. Results are stored under this digest, which is of the type alone.
        return f"{shown}#{stable_digest('tuple')[:8]}"
    return shown if shown is value else f"{shown}#{fingerprint(value, by_bytecode=True)[:8]}"


def inexact_values(values: Mapping[str, object]) -> dict[str, Plain]:
    """The exact form of each value whose plain form could also stand for another value."""
    forms = {name: exact(value) for name, value in values.items()}
    return {name: form for name, form in forms.items() if form != plain(python_value(values[name]))}


class Walk:
    """A traversal that outlines an object by its code and constants. It skips what the code mutates, such as logs."""

    def __init__(self, *, by_bytecode: bool, is_timer: bool = False) -> None:
        self._is_timer = is_timer
        # Bytecode tells apart lambdas whose source does not, but differs between releases of Python.
        self._by_bytecode = by_bytecode
        # By `id`, each object's number. The object is kept, so that its `id` stays its own.
        self._seen: dict[int, tuple[int, object]] = {}
        self._assigned: set[str] = set()
        # The names of the containers that the code fills, and whether any container must be taken for one of them.
        self._filled: set[str] = set()
        self._fills_containers = False
        # The state of the outermost `outline`: what lay too deep, the containers' digests, and a count of items.
        self._deeper: list[object] | None = None
        self._digests: dict[int, tuple[str, object]] = {}
        self._items = 0

    def digest_of(self, value: object) -> str:
        return stable_digest(self.outline(value, _DEPTH))

    def outline(self, value: object, depth: int) -> object:
        """The value as data that JSON can hold. The time that this takes is linear in the value's size."""
        if self._deeper is not None:
            return self._value(value, depth, self._deeper)
        self._deeper = []
        self._digests = {}
        self._items = 0
        found = self.outline(value, depth)
        if not all(map(self._is_known_code, self._deeper)):
            self._items = _MAX_SPELLED_OUT
            # The list grows while it is gone through.
            found = [found, *(self.outline(each, depth) for each in self._deeper)]
        self._deeper = None
        return found

    def _value(self, value: object, depth: int, deeper: list[object]) -> object:
        value = python_value(value)
        if type(value) in _SCALARS:
            return repr(value)
        if isinstance(value, types.ModuleType):
            return value.__name__
        if hasattr(type(value), "data_ptr"):
            return type(value).__name__
        if not depth:
            deeper.append(value)
            return type(value).__name__
        if isinstance(value, enum.Enum):
            return [type(value).__name__, value.name, self.outline(value.value, depth - 1)]
        if isinstance(value, _CONTAINERS):
            return self._container(value, depth - 1)
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._object(value, depth - 1)

    def _is_known_code(self, value: Any) -> bool:
        """Whether it is a function or a class that has been outlined elsewhere, or is a library's."""
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        return is_code and (id(value) in self._seen or _package(value) in LIBRARIES)

    def _container(self, value: Any, depth: int) -> object:
        if self._fills_containers and isinstance(value, _MUTABLE):
            return type(value).__name__
        if id(value) in self._digests:
            return self._digests[id(value)][0]
        if isinstance(value, bytearray | array.array):
            parts: list[object] = [getattr(value, "typecode", ""), hashlib.sha256(value).hexdigest()]
        else:
            # A copy is taken at once, since another thread may be changing it.
            parts = list(value.items() if isinstance(value, _MAPPINGS) else value)
        self._items += len(parts) if len(parts) <= _LONG else _MAX_SPELLED_OUT
        items = [repr(item) if type(item) in _SCALARS else self.outline(item, depth) for item in parts]
        kind = self.outline(type(value), depth)
        found = [kind, sorted(items, key=str) if isinstance(value, set | frozenset) else items]
        if _package(type(value)) not in LIBRARIES and getattr(value, "__dict__", None):
            found.append(self._named(value.__dict__, depth))
        if self._items < _MAX_SPELLED_OUT:
            return found
        self._digests[id(value)] = stable_digest(found), value
        return self._digests[id(value)][0]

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
            source = getattr(value, "src", None)
            return self._function(value.fn, source and text_digest(source), depth)
        if _package(type(value)) == "triton" and type(value).__name__ == "constexpr":
            return self.outline(value.value, depth)
        content = _hidden_content(value)
        if content is not None:
            return [self.outline(each, depth) for each in (type(value), content)]
        if _package(type(value)) in LIBRARIES and not isinstance(value, types.SimpleNamespace | argparse.Namespace):
            is_printed = _package(type(value)) in _PRINTED and " object at 0x" not in repr(value)
            if is_printed or inspect.isbuiltin(value):
                return [type(value).__name__, plain(repr(value))]
            if _package(type(value)) != "triton":
                return [type(value).__name__, self.outline(getattr(value, "__wrapped__", None), depth)]
        # The class is outlined first, because its methods show which attributes are mutated and must be skipped.
        kind = self.outline(type(value), depth)
        return [kind, self._named(slots_of(value) | getattr(value, "__dict__", {}), depth)]

    def _class(self, value: type, depth: int) -> object:
        if _package(value) in LIBRARIES:
            # Libraries move classes between their modules.
            return f"{_package(value)}.{value.__qualname__}"
        if issubclass(value, enum.Enum):
            return [self.outline(member, depth) for member in value]
        members = self._members(value)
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
        steps = instructions(code)
        if code.co_name not in ("__init__", "__post_init__"):
            stores = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
            self._assigned |= {step.argval for step in steps if step.opname in stores} - set(code.co_cellvars)
            filled = filled_names(code)
            self._filled |= filled or set()
            self._fills_containers |= filled is None or (self._is_timer and bool(filled))
        text = source or self._text(code)
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        return [text, self.outline(defaults, depth), self._named(self._variables(function), depth)]

    def _text(self, code: types.CodeType) -> str:
        """What stands for a function's source."""
        found = code_digests(code)
        if found and not (self._by_bytecode and len(found) > 1):
            return " ".join(found)
        return str([(step.opname, step.argrepr) for step in instructions(code) if not inspect.iscode(step.argval)])

    def _members(self, kind: type) -> dict[str, object]:
        """A class's members. For a dataclass or a named tuple, fields replace the methods that Python writes."""
        members = {name: item for name, item in vars(kind).items() if name not in _CLASS_NOISE | _ANNOTATORS}
        if not (dataclasses.is_dataclass(kind) or issubclass(kind, tuple)):
            return members
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        factories = {f"{each.name} factory": each.default_factory for each in fields if callable(each.default_factory)}
        return {name: item for name, item in members.items() if name[0] != "_" or _is_handwritten(item)} | factories

    def _variables(self, function: types.FunctionType) -> dict[str, object]:
        return variables_of(function)

    def _named(self, values: dict[str, object], depth: int) -> object:
        return {name: self._member(name, values[name], depth) for name in sorted(values) if name not in self._assigned}

    def _member(self, name: str, value: object, depth: int) -> object:
        if name not in self._filled:
            return self.outline(value, depth)
        before = self._fills_containers
        self._fills_containers = True
        found = self.outline(value, depth)
        self._fills_containers = before
        return found


def variables_of(function: types.FunctionType) -> dict[str, object]:
    """The globals that a function loads, and its closure."""
    loaded = (step.argval for step in instructions(function.__code__) if step.opname == "LOAD_GLOBAL")
    return {name: function.__globals__[name] for name in loaded if name in function.__globals__} | _closure(function)


def _hidden_content(value: Any) -> object:
    """What a value holds that neither its attributes nor its repr show in full, or None if there is nothing such."""
    if isinstance(value, np.ndarray):
        if type(value) is np.ndarray and value.dtype.kind in "biu" and "..." not in repr(value):
            return None
        data = tuple(value.flat) if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
        return str(value.dtype), value.shape, data
    if isinstance(value, memoryview):
        return value.format, value.shape, value.tobytes()
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    # An instance of a subclass has its value outside its attributes.
    base = next((kind for kind in (str, bytes, int, float, complex) if isinstance(value, kind)), None)
    return base and (base.__repr__(value), *getattr(value, "__dict__", {}).items())


def _closure(function: types.FunctionType) -> dict[str, object]:
    return dict(zip(function.__code__.co_freevars, map(_content, function.__closure__ or ()), strict=True))


def _package(kind: Any) -> str:
    return str(kind.__module__).partition(".")[0]


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _is_handwritten(member: Any) -> bool:
    function = inspect.unwrap(member) if callable(member) else None
    if not inspect.isfunction(function):
        return callable(member)
    is_users = function.__globals__.get("__name__", "").partition(".")[0] not in LIBRARIES
    return is_users and function.__code__.co_filename != "<string>"


def names_in(code: types.CodeType) -> set[str]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def function_name(function: object, *, with_values: bool = False) -> str:
    """The name and a digest of the source. `with_values` adds the constants, defaults and helpers that it uses."""
    inner = function.func if isinstance(function, functools.partial) else function
    digest_of = functools.partial(_function_digest, with_values=with_values)
    return f"{getattr(inner, '__name__', type(inner).__name__)}#{note_code(function, digest_of(function), digest_of)}"


def _function_digest(function: object, *, with_values: bool, as_written: bool = False) -> str:
    text = _as_written if as_written else _without_comments
    outline = _outline(function, _NAME_DEPTH, text)
    if with_values:
        inner = function.func if isinstance(function, functools.partial) else function
        outline = [outline, _values(inner, _NAME_DEPTH, text, [])]
    return stable_digest(outline)[:8]


def name_with_data(function: object) -> str:
    """The name with its values, and a digest of any data that those leave out, such as a set or a deep table."""
    inner = function
    left_out = list[object]()
    if isinstance(function, functools.partial):
        inner = function.func
        left_out = [*function.args, *function.keywords.values()]
    _values(inner, _NAME_DEPTH, _without_comments, left_out)
    data = [each for each in left_out if isinstance(each, _DATA) or dataclasses.is_dataclass(type(each))]
    return function_name(function, with_values=True) + "".join(sorted(f"#{fingerprint(each)}" for each in data))


def _without_comments(function: types.FunctionType) -> str:
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return " ".join(code_digests(code)) or function.__qualname__


def _as_written(function: types.FunctionType) -> str:
    try:
        return " ".join(inspect.getsource(function).split())
    except (OSError, SyntaxError):
        return function.__qualname__


def _values(value: object, depth: int, text: _Text, left_out: list[object]) -> object:
    """`left_out` gets each value that is not looked into."""

    def inside(item: object, steps: int = 1) -> object:
        return _values(item, depth - steps, text, left_out)

    if inspect.ismethod(value):
        return [inside(value.__func__, 0), inside(getattr(value.__self__, "__dict__", None), 0)]
    if isinstance(value, dict) and depth:
        return {str(name): inside(item) for name, item in value.items()}
    if isinstance(value, tuple | list) and depth:
        return [inside(item) for item in value]
    if inspect.isfunction(value) and depth:
        used = {name: value.__globals__[name] for name in names_in(value.__code__) if name in value.__globals__}
        used |= dict(zip(value.__code__.co_freevars, _captured(value), strict=False))
        found = {name: inside(item) for name, item in used.items()}
        return [_outline(value, 0, text), found, inside([value.__defaults__, value.__kwdefaults__], 0)]
    left_out.append(value)
    return str(value) if isinstance(value, os.PathLike) else _outline(value, 0, text)


def _outline(value: object, depth: int, text: _Text) -> object:
    if isinstance(value, functools.partial):
        keywords = {name: _outline(item, depth, text) for name, item in value.keywords.items()}
        return [[_outline(item, depth, text) for item in (value.func, *value.args)], keywords]
    if inspect.ismethod(value):
        return _outline(value.__func__, depth, text)
    if inspect.isfunction(value):
        # Only captured functions count, because other captured values, such as counters, change as it runs.
        captured = [each for each in _captured(value) if inspect.isfunction(each) or type(each) is functools.partial]
        return [text(value), [_outline(each, depth - 1, text) for each in captured if depth]]
    return plain(value) if isinstance(value, int | float | str | None) else type(value).__name__


def _captured(function: types.FunctionType) -> list[object]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        return []
