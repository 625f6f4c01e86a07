"""The names under which results are stored for a user's timer, policy, `expected` or compiler.

Results are found by these names, so they must never change. Each has an alias, in which comments count.
"""

import dataclasses
import enum
import functools
import inspect
import os
import types
from collections.abc import Callable

import numpy as np

from smarttune.core.aliases import note_alias
from smarttune.core.config import plain, stable_digest
from smarttune.core.fingerprints import fingerprint, names_in
from smarttune.core.syntax import code_digests

# How many references deep a name looks.
_DEPTH = 3
_DATA = (dict, tuple, list, set, frozenset, bytes, range, enum.Enum, types.SimpleNamespace, np.ndarray, np.generic)
# Gives what stands for a function's source.
_Text = Callable[[types.FunctionType], str]


def function_name(function: object, *, with_values: bool = False) -> str:
    """The name and a digest of the source. `with_values` adds the constants, defaults and helpers that it uses."""
    inner = function.func if isinstance(function, functools.partial) else function

    def digest_by(text: _Text) -> str:
        outline = _outline(function, _DEPTH, text)
        return stable_digest([outline, _values(inner, _DEPTH, text, [])] if with_values else outline)

    present = note_alias(digest_by(_without_comments), digest_by(_as_written))
    return f"{getattr(inner, '__name__', type(inner).__name__)}#{present[:8]}"


def name_with_data(function: object) -> str:
    """The name with its values, and a digest of any data that those leave out, such as a set or a deep table."""
    inner, left_out = function, list[object]()
    if isinstance(function, functools.partial):
        inner, left_out = function.func, [*function.args, *function.keywords.values()]
    _values(inner, _DEPTH, _without_comments, left_out)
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
