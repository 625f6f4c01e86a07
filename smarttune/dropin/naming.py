"""Names for users' functions that are the same in every process, and change when the function does."""

import functools
import inspect
from typing import Any

from smarttune.core.config import digest, plain

_DEPTH = 3


def function_name(function: Any) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    return f"{getattr(inner, '__name__', type(inner).__name__)}#{digest(_outline(function, _DEPTH))[:8]}"


def _outline(value: Any, depth: int) -> Any:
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
        # Of what it captured, only other functions count: counters and logs change as it runs.
        captured = [each for each in _captured(value) if inspect.isfunction(each) or type(each) is functools.partial]
        return [source, [_outline(each, depth - 1) for each in captured if depth]]
    return plain(value) if isinstance(value, int | float | str | None) else type(value).__name__


def _captured(function: Any) -> list[Any]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        return []
