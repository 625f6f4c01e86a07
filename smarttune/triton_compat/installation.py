"""What this process's Triton consists of, so that a worker can tell whether its own would compile the same.

A program may replace any function, class member or constant of Triton, or set a knob. So nothing is listed but what
does not count: every other member of the compiler's modules is described, and two processes compare the digests.
"""

import dataclasses
import functools
import hashlib
import importlib
import itertools
import operator
import os
import re
import sys
import sysconfig
import types
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton import knobs
from triton.runtime.jit import JITCallable

from smarttune.triton_compat.functions import LEFT_BY_INTERPRETER, is_edited, is_interpreted
from smarttune.triton_compat.patches import PATCH_LOCK

_COMPILER_MODULE = re.compile(
    r"triton(\.backends(.*compiler)?)?$"
    r"|triton\.(_C\.libtriton|_utils|knobs|compiler|language|experimental\.gluon|runtime\.(jit|cache))\b"
)
_WITHOUT_EFFECT = {
    # These are about making, launching or printing kernels.
    *("autotune", "heuristics", "Config", "jit", "run", "warmup", "__getitem__", "__get__"),
    *("specialize_impl", "get_arg_specialization", "_triton_jit_function_registry", "__repr__"),
    # Triton sets these itself when it first needs them: a flag of AMD's backend, and a class of its native bindings.
    *("_torch_available", "iterator"),
    # A worker is handed these with each job, or needs its own.
    *("debug", "instrumentation_mode", "interpret", "listener"),
}
_TRITON = f"{Path(triton.__file__).parent}/"
_OURS = f"{Path(__file__).parent.parent}/"
# Python's own files, and the code that it generates for dataclasses and named tuples.
_PYTHONS = re.compile(rf"{re.escape(sysconfig.get_path('stdlib'))}/(?!site-packages)|<(string|frozen .*)>")
_PLAIN = frozenset({bool, int, float, str, bytes, type(None)})
_FUNCTIONS = types.FunctionType, JITCallable
# A value is followed through so many closures and containers.
MAX_DEPTH = 4
_CODE = operator.attrgetter("__code__")
_DEFAULTS = operator.attrgetter("__defaults__")
_SOURCE = operator.attrgetter("src")
# A module's name, the name of one of its classes or "", and a member's name.
Member = tuple[str, str, str]


class Survey:
    """The members of Triton's modules at one moment."""

    def __init__(self, modules: Mapping[str, types.ModuleType]) -> None:
        self._modules = modules
        # Whether this is a worker, in which no program can change Triton.
        self.is_final = False
        # What has been described. It shows in a millisecond whether anything has changed since.
        self._containers: list[Any] = []
        self._functions: list[types.FunctionType] = []
        self._jit_functions: list[JITCallable] = []
        self._described: dict[tuple[int, int], tuple[object, str, bool]] = {}
        # The functions that are not Triton's own, or not in their own place.
        self.replaced: dict[Member, object] = {}
        self.digests = {name: _digest(self._members(module, name, "")) for name, module in modules.items()}
        self._parts = self._present_parts()

    def is_current(self, modules: Mapping[str, types.ModuleType]) -> bool:
        if modules != self._modules:
            return False
        parts = self._present_parts()
        return len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))

    def _present_parts(self) -> list[object]:
        functions = self._functions
        of_functions = map(_CODE, functions), map(_DEFAULTS, functions), map(_SOURCE, self._jit_functions)
        return list(itertools.chain(*self._containers, *of_functions))

    def _members(self, owner: Any, module: str, qualifier: str) -> str:
        self._containers.append(vars(owner).values())
        found = []
        for name, value in list(vars(owner).items()):
            is_special_data = name.startswith("__") and not (hasattr(type(value), "__get__") or callable(value))
            if name in _WITHOUT_EFFECT or is_special_data:
                continue
            if not qualifier and (module, name) in LEFT_BY_INTERPRETER:
                continue
            if isinstance(value, types.ModuleType) and value.__name__ == f"{module}.{name}":
                continue  # It is there once something has imported it.
            text, is_foreign = self._describe(value, MAX_DEPTH)
            if is_foreign or (not qualifier and _is_misplaced(value, name)):
                self.replaced[module, qualifier, name] = value
            if isinstance(value, type) and not qualifier and (value.__module__, value.__name__) == (module, name):
                text += self._members(value, module, name)
            found.append(f"{name}={text}")
        return ";".join(sorted(found))

    def _describe(self, value: Any, depth: int) -> tuple[str, bool]:
        """A text that is the same in every process, and whether the value holds code from outside Triton."""
        if type(value) in _PLAIN:
            return repr(value), False
        if known := self._described.get((id(value), depth)):
            return known[1:]
        text, inner, is_foreign = self._take_apart(value)
        for each in inner if depth else ():
            part, is_part_foreign = self._describe(each, depth - 1)
            text += f",{part}"
            is_foreign |= is_part_foreign
        self._described[id(value), depth] = value, text, is_foreign
        return text, is_foreign

    def _take_apart(self, value: Any) -> tuple[str, Any, bool]:
        """A text for the value itself, the values inside it, and whether it is code from outside Triton."""
        if isinstance(value, types.FunctionType):
            code = value.__code__
            if code.co_filename.startswith(_OURS) and hasattr(value, "__wrapped__"):
                return self._take_apart(value.__wrapped__)  # It only mends the interpreter.
            self._functions.append(value)
            inner = [*(value.__defaults__ or ()), *map(_content, value.__closure__ or ())]
            text = f"{code.co_filename}:{code.co_firstlineno}:{zlib.crc32(code.co_code)}"
            return text, inner, _is_foreign(code.co_filename)
        if isinstance(value, JITCallable):
            self._jit_functions.append(value)
            return value.src, [value.fn], is_edited(value.raw_src, value.src)
        if is_interpreted(value):
            return "interpreted", [value.fn], False
        if isinstance(value, type | types.ModuleType):
            return f"{getattr(value, '__module__', '')}.{value.__name__}", (), False
        if isinstance(value, dict) and value is not sys.modules:
            self._containers.append(value.values())
            return "dict", list(itertools.chain(*value.items())), False
        if isinstance(value, list | tuple | set | frozenset):
            self._containers.append(value)
            return "items", value if isinstance(value, list | tuple) else sorted(value, key=repr), False
        if isinstance(value, tl.dtype):
            return str(value), (), False
        if isinstance(value, tl.constexpr) or dataclasses.is_dataclass(value):
            return type(value).__name__, list(getattr(value, "__dict__", {}).values()), False
        inner = [getattr(value, name, None) for name in ("__wrapped__", "__name__", "fget", "func")]
        return type(value).__name__, inner, False


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@functools.cache
def _is_foreign(file: str) -> bool:
    return not (file.startswith(_TRITON) or _PYTHONS.match(file))


def _is_misplaced(value: Any, name: str) -> bool:
    """Whether it is one of the language's functions under another name, as after `tl.exp = tl.exp2`."""
    is_function = isinstance(value, _FUNCTIONS) and not name.startswith("_")
    return is_function and value.__name__ != name and str(value.__module__).startswith("triton.language")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


_latest: list[Survey] = []


def survey() -> Survey:
    """Triton as it is now, without the patches that smarttune makes for a moment."""
    if _latest and _latest[0].is_final:
        return _latest[0]
    with PATCH_LOCK:
        loaded = ((name, each) for name, each in sys.modules.copy().items() if name.startswith("triton"))
        modules = {name: each for name, each in loaded if _COMPILER_MODULE.match(name) and each is not None}
        if not (_latest and _latest[0].is_current(modules)):
            _latest[:] = [Survey(modules)]
        return _latest[0]


def _knobs_set_in_code() -> str:
    """The knobs that a worker does not learn of from the environment, where Triton writes most of them."""
    found = []
    for group_name, group in vars(knobs).items():
        if not isinstance(group, knobs.base_knobs):
            continue
        for name, value in vars(group).items():
            knob = group.knob_descriptors.get(name)
            if knob is None:
                counts = group_name not in ("runtime", "autotuning", "build")
            else:
                counts = knobs.toenv(value) != (os.environ.get(knob.key),)
            if counts and name not in _WITHOUT_EFFECT:
                found.append(f"{group_name}.{name}={value!r}")
    return " ".join(sorted(found))


def digests() -> dict[str, str]:
    """By module, a digest of its members."""
    found = survey().digests
    return found | {knobs.__name__: found[knobs.__name__] + _knobs_set_in_code()}


def modules_unlike(theirs: Mapping[str, str]) -> list[str]:
    """The modules in which this worker differs from the process whose `digests` these are."""
    for name in theirs.keys() - sys.modules.keys():
        try:
            importlib.import_module(name)
        except ImportError:
            return [name]
        _latest.clear()
        survey().is_final = True
    ours = digests()
    return [name for name, digest in theirs.items() if ours.get(name) != digest]
