"""Keeping a jit function's part of Triton's cache key true to its code.

Triton hashes a function once. If a constant, a helper or a source is changed afterwards, whatever is compiled next
lands under the key of the old code, where every other program finds it. So the hash is checked before a function is
compiled or sent to a worker.
"""

import contextlib
import copy
import functools
import hashlib
import types
from collections import defaultdict
from typing import Any

import triton.language as tl
from triton import JITFunction, knobs

from smarttune.triton_compat.functions import is_interpreted, is_jit
from smarttune.triton_compat.patches import PATCH_LOCK
from smarttune.triton_compat.sources import ModulePart, named_attributes, used_names

# A function's attribute that has, for each hash that it has had, a digest of the code that the hash stands for.
MEANINGS = "smarttune_meanings"
# The binaries of outdated hashes stay loaded, since a CUDA graph may still launch them.
_outdated: list[object] = []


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
            if meanings.setdefault(key := function.cache_key, code) != code or unknown:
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
    if (meaning := vars(function).get(MEANINGS, {}).get(function.hash)) is not None:
        return bool(meaning == _read(function)[0])
    with contextlib.suppress(Exception):
        recorded = function.used_global_vals.items()
        if all(scope.get(name, ...) == value for (name, _), (value, scope) in recorded):
            twin = copy.copy(function)
            kind: type = type(function)
            twin.__class__, twin.hash = _with_fixed_globals(kind), None
            return bool(twin.cache_key == function.hash)
    return False


@functools.cache
def _with_fixed_globals(kind: type) -> type:
    """Which globals enter the hash depends, on Triton 3.6, on the helpers that were hashed before."""
    recorded = property(lambda self: vars(self)["used_global_vals"], lambda self, value: None)
    return type(kind.__name__, (kind,), {"used_global_vals": recorded})


def _read(function: JITFunction) -> tuple[str, list[JITFunction]]:
    """A digest of the function's code that is the same in a worker, and the jit functions of that code."""
    functions, places = [function], {id(function): 0}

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
