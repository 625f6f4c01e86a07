"""What a kernel's source consists of, with the helpers and constants that it names, and its part of Triton's cache key.

Triton hashes a function once. If a constant, a helper or a source is changed afterwards, whatever is compiled next
lands under the key of the old code, where every other program finds it. So the hash is checked before a function is
compiled or sent to a worker.
"""

import ast
import collections
import contextlib
import copy
import functools
import hashlib
import sys
import types
from collections import defaultdict
from typing import Any, NamedTuple

import triton.language as tl
from triton import JITFunction, knobs
from triton.runtime import jit

from smarttune.core.config import function_label, plain, stable_digest
from smarttune.core.fingerprints import fingerprint
from smarttune.core.syntax import note_code, text_digest
from smarttune.triton_compat.functions import as_compilable, is_interpreted, is_jit, jit_recipe
from smarttune.triton_compat.patches import PATCH_LOCK

# A function's attribute that has, for each hash that it has had, a digest of the code that the hash stands for.
MEANINGS = "smarttune_meanings"
# The binaries of outdated hashes stay loaded, since a CUDA graph may still launch them.
_outdated: list[object] = []


class Source:
    """Digests of a kernel's source, which do not change with comments, docstrings or formatting."""

    def __init__(self, kernel: JITFunction) -> None:
        self._kernel = kernel
        others: list[object] = []
        # This covers the kernel, its jit helpers and its plain constants.
        self.digest = note_code(kernel, stable_digest(_outline(kernel, others, as_written=False)), _source_digest)
        # This covers all else that it uses, such as aggregates, layouts and enums. It is empty if there is nothing.
        self.definitions = stable_digest(list(map(fingerprint, others))) if others else ""

    @classmethod
    def of(cls, kernel: JITFunction) -> "Source":
        return cls(kernel)

    @property
    def as_written(self) -> str:
        """A digest that changes with the text, as the name of a binary that has line information should."""
        return _source_digest(self._kernel, as_written=True)


def compilable_with_hash(kernel: JITFunction) -> JITFunction:
    """`as_compilable`. An interpreted kernel gets our digest as its hash, since Triton cannot hash its helpers."""
    function = as_compilable(kernel)
    if function is not kernel:
        function.hash = Source.of(kernel).as_written
    return function


def _source_digest(kernel: JITFunction, *, as_written: bool = False) -> str:
    return stable_digest(_outline(kernel, [], as_written=as_written))


@function_label.register(jit.JITCallable)
def _jit_label(function: JITFunction) -> str:
    """The name and a digest, since two jit functions from one factory share their name."""
    return f"{function.__name__}#{note_code(function, _label_digest(function), _label_digest)}"


def _label_digest(function: JITFunction, *, as_written: bool = False) -> str:
    return str(function.cache_key[:8]) if as_written else _short_digest(function, function.cache_key)


@functools.lru_cache(maxsize=1024)
def _short_digest(function: JITFunction, cache_key: str) -> str:
    source = Source(function)
    return stable_digest(source.digest, source.definitions)[:8]


def _outline(kernel: JITFunction, passed_over: list[object], *, as_written: bool) -> Any:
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
        # Whether a comprehension's variables count as local depends on the release of Python.
        local = () if as_written else _names_in(function.src).in_comprehensions
        used = {name: outline(item) for name, item in used_names(function).items() if name not in local}
        text = function.src if as_written else text_digest(function.src)
        return [text, str(options), outline(function.fn.__defaults__ or ()), used]

    return outline(kernel)


def is_installed(module: str | None) -> bool:
    """Whether a worker imports this module quickly and safely."""
    top = (module or "").partition(".")[0]
    return top in ("triton", "numpy") or top in sys.stdlib_module_names


class ModulePart:
    """Those members of a user's module that a kernel names."""

    def __init__(self, module: types.ModuleType, attributes: set[str], parents: tuple[object, ...] = ()) -> None:
        self.name = module.__name__
        self._module = module
        self._attributes = attributes
        self.members = {
            name: _narrow(item, attributes, (*parents, module))
            for name, item in ((name, vars(module)[name]) for name in sorted(attributes & vars(module).keys()))
            if not any(item is parent for parent in (*parents, module))
        }

    def with_computed_members(self) -> dict[str, Any]:
        """The members, and the constants that the module only computes, as `torch.backends.cudnn` does its flags."""
        found = dict(self.members)
        for name in sorted(self._attributes - vars(self._module).keys()):
            with contextlib.suppress(Exception):
                value = getattr(self._module, name)
                if isinstance(value, int | float | str | tl.constexpr | tl.dtype | None) or is_jit(value):
                    found[name] = value
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return types.ModuleType, (self.name,), self.with_computed_members()


def _narrow(value: object, attributes: set[str], parents: tuple[object, ...] = ()) -> Any:
    if isinstance(value, types.ModuleType) and not is_installed(value.__name__):
        return ModulePart(value, attributes, parents)
    return value


def used_names(function: JITFunction) -> dict[str, Any]:
    """The globals and closure variables in the function's source, annotations and defaults included."""
    found = _names_in(function.src)
    code = function.fn.__code__
    captured = {}
    for name, cell in zip(code.co_freevars, function.fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            captured[name] = cell.cell_contents
    names = found.variables - {*code.co_varnames, *code.co_cellvars}
    scope = collections.ChainMap(captured, function.fn.__globals__)
    return {name: _narrow(scope[name], found.attributes) for name in sorted(names) if name in scope}


def named_attributes(function: JITFunction) -> set[str]:
    return _names_in(function.src).attributes


class _Names(NamedTuple):
    """The names in a function's source."""

    variables: set[str]
    # These include strings, which `getattr` may be given.
    attributes: set[str]
    in_comprehensions: set[str]


@functools.lru_cache(maxsize=4096)
def _names_in(source: str) -> _Names:
    nodes = list(ast.walk(ast.parse(source)))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    attributes |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    targets = [each for node in nodes if isinstance(node, ast.comprehension) for each in ast.walk(node.target)]
    variables, bound = ({node.id for node in some if isinstance(node, ast.Name)} for some in (nodes, targets))
    return _Names(variables, attributes, bound)


def renew_hash(function: JITFunction) -> None:
    """Give the function a hash that stands for its present code, and for no other that it has had in this process."""
    with PATCH_LOCK:
        code, functions = _read(function)
        # Triton cannot hash interpreted functions, and compiles nothing for them.
        if knobs.runtime.interpret or any(map(is_interpreted, functions)):
            return
        meanings: dict[str, str] = vars(function).setdefault(MEANINGS, {})
        if meanings.get(function.hash) == code:
            return
        before = [each.hash for each in functions]
        try:
            untrue = [each.hash for each in functions if not _has_true_hash(each)]
            # A hash of unknown origin may be the program's own way of telling two kernels apart.
            unknown = [key for key in untrue if not any(key in vars(each).get(MEANINGS, ()) for each in functions)]
            for each in functions if untrue else ():
                each.hash = None
            # Triton's hash overlooks some changes, such as that of a default or of a module's attribute.
            key = function.cache_key
            if meanings.setdefault(key, code) != code or unknown:
                function.hash = hashlib.sha256(f"{key} {code} {unknown}".encode()).hexdigest()
                meanings[function.hash] = code
        except Exception:
            # Triton leaves a placeholder, which it would take for the hash next time.
            for each in functions:
                each.hash = None
            raise
        finally:
            for each, earlier in zip(functions, before, strict=True):
                if earlier not in (None, each.hash) and getattr(each, "device_caches", None):
                    _outdated.append(each.device_caches)
                    each.device_caches = defaultdict(each.create_binder)


def _has_true_hash(function: JITFunction) -> bool:
    """Whether it has no hash yet, or one that Triton would make again of its source, helpers and globals."""
    if function.hash is None:
        return True
    meaning = vars(function).get(MEANINGS, {}).get(function.hash)
    if meaning is not None:
        return bool(meaning == _read(function)[0])
    with contextlib.suppress(Exception):
        recorded = function.used_global_vals.items()
        if all(scope.get(name, ...) == value for (name, _), (value, scope) in recorded):
            duplicate = copy.copy(function)
            kind: type = type(function)
            duplicate.__class__ = _with_fixed_globals(kind)
            duplicate.hash = None
            return bool(duplicate.cache_key == function.hash)
    return False


@functools.cache
def _with_fixed_globals(kind: type) -> type:
    """Which globals enter the hash depends, on Triton 3.6, on the helpers that were hashed before."""
    recorded = property(lambda self: vars(self)["used_global_vals"], lambda self, value: None)
    return type(kind.__name__, (kind,), {"used_global_vals": recorded})


def code_digest(function: JITFunction) -> str:
    """A digest of the text of the function and its helpers, and of all values that they name."""
    return _read(function)[0]


def functions_in(function: JITFunction) -> list[JITFunction]:
    """The function and its helpers."""
    return _read(function)[1]


def has_unhashed_values(function: JITFunction) -> bool:
    """Whether it names a value that Triton's cache key overlooks, such as a constant of a module or a class.

    If such a kernel were compiled before the program has set that value, its launch would find a wrong binary.
    """

    def is_overlooked(value: Any, attributes: set[str], *, is_member: bool) -> bool:
        if isinstance(value, ModulePart):
            return any(
                is_overlooked(each, attributes, is_member=True) for each in value.with_computed_members().values()
            )
        if isinstance(value, type) and not is_installed(value.__module__):
            return any(
                is_overlooked(vars(value)[name], set(), is_member=True) for name in attributes & vars(value).keys()
            )
        if isinstance(value, tl.constexpr):
            return is_member
        return not (isinstance(value, types.ModuleType) or callable(value))

    own = (each for each in functions_in(function) if not is_installed(each.fn.__module__))
    uses = ((value, named_attributes(each)) for each in own for value in used_names(each).values())
    return any(is_overlooked(*use, is_member=False) for use in uses)


def _read(function: JITFunction) -> tuple[str, list[JITFunction]]:
    """A digest of the function's code that is the same in a worker, and the jit functions of that code."""
    functions = [function]
    places = {id(function): 0}

    def outline(value: Any, attributes: set[str], parents: tuple[int, ...] = ()) -> Any:
        if is_jit(value):
            if places.setdefault(id(value), len(functions)) == len(functions):
                functions.append(value)
            return f"function {places[id(value)]}"
        if isinstance(value, tl.constexpr):
            return outline(value.value, attributes, parents)
        if isinstance(value, tuple | list) and id(value) not in parents:
            return [outline(item, attributes, (*parents, id(value))) for item in value]
        if isinstance(value, ModulePart | types.ModuleType | type) and value is not tl and id(value) not in parents:
            members = value.with_computed_members() if isinstance(value, ModulePart) else vars(value)
            names = sorted(name for name in attributes & members.keys() if not name.startswith("__"))
            inner = ((name, outline(members[name], attributes, (*parents, id(value)))) for name in names)
            return [(name, found) for name, found in inner if found]
        return repr(value) if type(value) in (bool, int, float, str) or isinstance(value, tl.dtype) else None

    found = []
    for each in functions:
        if not is_interpreted(each):
            used = *used_names(each).values(), each.fn.__defaults__, *(each.fn.__kwdefaults__ or {}).values()
            found.append((each.src, outline(used, named_attributes(each))))
    return hashlib.sha256(repr(found).encode()).hexdigest(), functions
