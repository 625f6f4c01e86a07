"""Names for users' functions that are the same in every process, and change when the function does."""

import functools
import inspect
import os
import types

from smarttune.core.config import digest, plain

_DEPTH = 3


def function_name(function: object, *, with_values: bool = False) -> str:
    """The name and a digest of the source. `with_values` adds the constants, defaults and helpers that it uses."""
    inner = function.func if isinstance(function, functools.partial) else function
    outline = [_outline(function, _DEPTH), _values(inner, _DEPTH)] if with_values else _outline(function, _DEPTH)
    return f"{getattr(inner, '__name__', type(inner).__name__)}#{digest(outline)[:8]}"


def _values(value: object, depth: int) -> object:
    if inspect.ismethod(value):
        return [_values(value.__func__, depth), _values(getattr(value.__self__, "__dict__", None), depth)]
    if isinstance(value, dict) and depth:
        return {str(name): _values(item, depth - 1) for name, item in value.items()}
    if isinstance(value, tuple | list) and depth:
        return [_values(item, depth - 1) for item in value]
    if inspect.isfunction(value) and depth:
        used = {name: value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__}
        used |= dict(zip(value.__code__.co_freevars, _captured(value), strict=False))
        found = {name: _values(item, depth - 1) for name, item in used.items()}
        return [_outline(value, 0), found, _values([value.__defaults__, value.__kwdefaults__], depth)]
    return str(value) if isinstance(value, os.PathLike) else _outline(value, 0)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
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
