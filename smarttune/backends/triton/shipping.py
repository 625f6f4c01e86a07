"""Sending jit functions to workers by value.

A `JITFunction` does not pickle, and importing its module in a worker would be slow (torch), unsafe (side effects)
or impossible (`__main__`, notebooks, closures). So it travels as its code, its source and the names that it uses.
"""

import ast
import builtins
import collections
import inspect
import io
import linecache
import sys
import types
from typing import Any

import cloudpickle
import triton.language as tl

from smarttune.backends.triton import private
from smarttune.core.config import digest, plain


def ship(value: Any) -> bytes:
    """A pickle of a value that may hold jit functions. `pickle.loads` reads it."""
    buffer = io.BytesIO()
    JitPickler(buffer).dump(value)
    return buffer.getvalue()


def source_digest(kernel: Any) -> str:
    """Changes with the source of the kernel, of its helpers and of its constants, but not with their line numbers."""
    seen: dict[int, int] = {}

    def outline(value: Any) -> Any:
        if isinstance(value, _ModulePart):
            return {name: outline(item) for name, item in value.members.items()}
        if isinstance(value, tl.constexpr):
            return outline(value.value)
        if isinstance(value, tuple | list):
            return [outline(item) for item in value]
        if isinstance(value, types.ModuleType) or (private.is_jit(value) and _is_installed(value.fn.__module__)):
            return value.__name__
        if not (private.is_jit(value) or isinstance(value, type)):
            # Other objects print their address.
            return plain(value) if isinstance(value, int | float | str | tl.dtype) else type(value).__name__
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
        if isinstance(value, type):
            return {name: outline(item) for name, item in vars(value).items() if private.is_jit(item)}
        function = private.as_compilable(value)
        options = {name: option for name, option in private.jit_recipe(function)[1].items() if name != "repr"}
        used = {name: outline(item) for name, item in _used_names(function).items()}
        return [function.src, str(options), outline(function.fn.__defaults__ or ()), used]

    return digest(outline(kernel))


def _is_installed(module: str | None) -> bool:
    """Whether a worker imports this module quickly and safely."""
    top = (module or "").partition(".")[0]
    return top in ("triton", "numpy") or top in sys.stdlib_module_names


class _ModulePart:
    """Those members of a user's module that a kernel names."""

    def __init__(self, module: types.ModuleType, attributes: set[str], parents: tuple[Any, ...] = ()) -> None:
        self.name = module.__name__
        self.members = {
            name: _narrow(item, attributes, (*parents, module))
            for name, item in sorted(vars(module).items())
            if name in attributes and not any(item is parent for parent in (*parents, module))
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return types.ModuleType, (self.name,), self.members


def _narrow(value: Any, attributes: set[str], parents: tuple[Any, ...] = ()) -> Any:
    if isinstance(value, types.ModuleType) and not _is_installed(value.__name__):
        return _ModulePart(value, attributes, parents)
    return value


def _used_names(function: Any) -> dict[str, Any]:
    """The globals and closure variables in the function's source, annotations and defaults included."""
    nodes = list(ast.walk(ast.parse(function.src)))
    code = function.fn.__code__
    names = {node.id for node in nodes if isinstance(node, ast.Name)} - {*code.co_varnames, *code.co_cellvars}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    attributes |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    scope = collections.ChainMap(dict(inspect.getclosurevars(function.fn).nonlocals), function.fn.__globals__)
    return {name: _narrow(scope[name], attributes) for name in sorted(names) if name in scope}


class JitPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if private.is_jit(value):
            return _reduce_jit(value)
        if isinstance(value, type) and issubclass(value, tuple) and not _is_installed(value.__module__):
            fields = getattr(value, "_fields", None)
            if fields and not any(map(private.is_jit, vars(value).values())):
                return collections.namedtuple, (value.__name__, fields)
        return super().reducer_override(value)


def _reduce_jit(value: Any) -> tuple[Any, ...]:
    raw = value.fn
    if _is_installed(raw.__module__) and getattr(sys.modules[raw.__module__], raw.__name__, None) is value:
        return getattr, (sys.modules[raw.__module__], raw.__name__)
    function = private.as_compilable(value)
    kind, options = private.jit_recipe(function)
    details = {
        name: getattr(raw, name)
        for name in ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__annotations__")
    }
    lines = function.starting_line_number, function.raw_src
    # cloudpickle drops the file's name, which profilers read from the binary.
    code = raw.__code__, raw.__code__.co_filename
    arguments = kind, options, code, details, lines, function.src, function.hash
    # The names follow as state, so that functions may refer to each other.
    return _rebuild, arguments, _used_names(function), None, None, _bind_names


def _rebuild(
    kind: type,
    options: dict[str, Any],
    code_and_file: tuple[types.CodeType, str],
    details: dict[str, Any],
    lines: tuple[int, list[str]],
    source: str,
    pinned_hash: str | None,
) -> Any:
    code = code_and_file[0].replace(co_filename=code_and_file[1])
    # The interpreter looks for `triton.language` among the globals, under any name.
    scope = {"__builtins__": builtins, "__name__": details["__module__"], "__triton_language__": tl}
    function = types.FunctionType(code, scope, closure=tuple(types.CellType(None) for _ in code.co_freevars))
    for name, detail in details.items():
        setattr(function, name, detail)
    function.__dict__["source_lines"] = lines
    _publish_source(function)
    return private.make_jit(kind, function, options, source, pinned_hash)


def _bind_names(made: Any, names: dict[str, Any]) -> None:
    function = made.fn
    # Closure variables go into the globals too: the interpreter compiles the source anew, without its closure.
    function.__globals__.update(names)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        cell.cell_contents = names.get(name)
    if private.is_interpreted(made):
        _publish_source(function)
        made.rewrite()


def _publish_source(function: Any) -> None:
    """Triton reads source through `inspect`, and the file may be gone, edited or a notebook's cell."""
    first, lines = function.source_lines
    file = function.__code__.co_filename
    linecache.cache[file] = (0, None, ["\n"] * (first - 1) + lines, file)
