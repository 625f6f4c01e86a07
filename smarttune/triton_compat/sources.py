"""What a kernel's source consists of: its own text, and the helpers, constants and classes that it names."""

import ast
import collections
import inspect
import sys
import types
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton import JITFunction

from smarttune.core.config import digest, plain
from smarttune.core.fingerprints import fingerprint
from smarttune.triton_compat.functions import as_compilable, is_jit, jit_recipe


@dataclass(frozen=True)
class Source:
    """Digests of a kernel's source. Neither changes with line numbers."""

    # This covers the kernel, its jit helpers and its plain constants.
    digest: str
    # This covers all else that it uses, such as aggregates, layouts and enums. It is empty if there is nothing else.
    definitions: str

    @classmethod
    def of(cls, kernel: JITFunction) -> "Source":
        others: list[object] = []
        return cls(digest(_outline(kernel, others)), digest(list(map(fingerprint, others))) if others else "")


def _outline(kernel: JITFunction, passed_over: list[object]) -> Any:
    """The source as plain data. Its digest names stored results, so never change it; `passed_over` gets the rest."""
    seen: dict[int, int] = {}

    def outline(value: Any) -> Any:
        if isinstance(value, ModulePart):
            return {name: outline(item) for name, item in value.members.items()}
        if isinstance(value, tl.constexpr):
            return outline(value.value)
        if isinstance(value, tuple | list):
            return [outline(item) for item in value]
        if isinstance(value, types.ModuleType) or (is_jit(value) and is_installed(value.fn.__module__)):
            return value.__name__
        if not (
            is_jit(value) or value is None or type(value) in (bool, int, float, str) or isinstance(value, tl.dtype)
        ):
            passed_over.append(value)
        if not (is_jit(value) or isinstance(value, type)):
            # Other objects print their address.
            return plain(value) if isinstance(value, int | float | str | tl.dtype) else type(value).__name__
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
        if isinstance(value, type):
            return {name: outline(item) for name, item in vars(value).items() if is_jit(item)}
        function = as_compilable(value)
        passed_over.extend((function.fn.__kwdefaults__ or {}).items())
        options = {name: option for name, option in jit_recipe(function)[1].items() if name != "repr"}
        used = {name: outline(item) for name, item in used_names(function).items()}
        return [function.src, str(options), outline(function.fn.__defaults__ or ()), used]

    return outline(kernel)


def is_installed(module: str | None) -> bool:
    """Whether a worker imports this module quickly and safely."""
    top = (module or "").partition(".")[0]
    return top in ("triton", "numpy") or top in sys.stdlib_module_names


class ModulePart:
    """Those members of a user's module that a kernel names."""

    def __init__(self, module: types.ModuleType, attributes: set[str], parents: tuple[object, ...] = ()) -> None:
        self.name = module.__name__
        self.members = {
            name: _narrow(item, attributes, (*parents, module))
            for name, item in sorted(vars(module).items())
            if name in attributes and not any(item is parent for parent in (*parents, module))
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return types.ModuleType, (self.name,), self.members


def _narrow(value: object, attributes: set[str], parents: tuple[object, ...] = ()) -> Any:
    if isinstance(value, types.ModuleType) and not is_installed(value.__name__):
        return ModulePart(value, attributes, parents)
    return value


def used_names(function: JITFunction) -> dict[str, Any]:
    """The globals and closure variables in the function's source, annotations and defaults included."""
    nodes = list(ast.walk(ast.parse(function.src)))
    code = function.fn.__code__
    names = {node.id for node in nodes if isinstance(node, ast.Name)} - {*code.co_varnames, *code.co_cellvars}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    attributes |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    scope = collections.ChainMap(dict(inspect.getclosurevars(function.fn).nonlocals), function.fn.__globals__)
    return {name: _narrow(scope[name], attributes) for name in sorted(names) if name in scope}
