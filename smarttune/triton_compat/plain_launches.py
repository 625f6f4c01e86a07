"""A launch as plain data, and the way back from that to a live kernel and what Triton would compile for it.

An argument is `[type, flags]` as Triton specialises it: `["*fp16", "D"]` is a pointer that is a multiple of 16. A tuple
is `["tuple", arguments]`, and a constant is `["constexpr", value]`. A value that JSON cannot hold is stored as its
digest. So is a string, which may be private. The way back finds those among the values that the kernel's code names.

Nothing here imports a module or calls a user's function, whatever the data says.
"""

import contextlib
import enum
import functools
import gc
import math
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import triton.language as tl
from triton import JITFunction
from triton.compiler import make_backend
from triton.runtime import Autotuner, KernelInterface, cache

from smarttune.core.config import stable_digest
from smarttune.core.fingerprints import exact
from smarttune.store.records import RecordedLaunch
from smarttune.triton_compat.compiler import Specialisation, compiler_name, option_defaults
from smarttune.triton_compat.functions import is_jit
from smarttune.triton_compat.patches import PATCH_LOCK
from smarttune.triton_compat.sources import Source, code_digest, functions_in, named_attributes, used_names
from smarttune.triton_compat.targets import Target

_FLAGS = {"tt.divisibility": "D", "tt.pointer_range": "S"}
# How many tuners, heuristics and other wrappers may stand above a jit function.
_MAX_WRAPPERS = 8
Path = tuple[int, ...]


def place_of(function: JITFunction) -> str:
    # A process that multiprocessing has spawned knows its script by another name.
    module = "__main__" if function.fn.__module__ == "__mp_main__" else function.fn.__module__
    return f"{module}:{function.fn.__qualname__}"


def plain_launch(function: JITFunction, spec: Specialisation, target: Target, binary: str = "") -> RecordedLaunch:
    def argument(kind: Any, path: Path) -> list[Any]:
        if isinstance(kind, tuple):
            items = [argument(item, (*path, at)) for at, item in enumerate(kind)]
            return ["tuple", items, *getattr(kind, "_fields", ())]
        if kind == "constexpr":
            return [kind, plain_value(spec.constexprs[path])]
        attributes = spec.attrs.get(path)
        return [kind, None if attributes is None else "".join(_FLAGS.get(name, name) for name, _ in attributes)]

    arguments = {name: argument(kind, (at,)) for at, (name, kind) in enumerate(spec.signature.items())}
    defaults = option_defaults(target)
    options = {name: plain_value(value) for name, value in spec.options.items() if value != defaults.get(name)}
    # Triton's own cache key would not do: it has the kernel's line, and depends on the order of first launches.
    parsed = make_backend(target.for_triton()).parse_options(spec.options)
    source = code_digest(function), Source.of(function).definitions, function.is_gluon()
    build = compiler_build()
    code = stable_digest(source, parsed.hash(), build, target.name)
    return RecordedLaunch(function.__name__, place_of(function), arguments, options, build, target.name, code, binary)


def compiler_build() -> str:
    """Triton's version and variables, and a digest of its files, since two builds can have one version."""
    return f"{compiler_name()} (build {_files_digest()})"


def is_of_this_build(launch: RecordedLaunch) -> bool:
    """Whether this installation of Triton has compiled it, under whatever variables."""
    return launch.compiler.endswith(f"(build {_files_digest()})")


@functools.cache
def _files_digest() -> str:
    return stable_digest(cache.triton_key())[:8]


def plain_value(value: Any) -> Any:
    if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is tuple:
        return {"tuple": list(map(plain_value, value))}
    if type(value) is tl.constexpr:
        return {"constexpr": plain_value(value.value)}
    if type(value) is tl.dtype:
        return {"dtype": value.name}
    return {"digest": stable_digest(exact(value))}


def signature_of(launch: RecordedLaunch) -> dict[str, Any]:
    def kind(argument: list[Any]) -> Any:
        return tuple(map(kind, argument[1])) if argument[0] == "tuple" else argument[0]

    return {name: kind(argument) for name, argument in launch.arguments.items()}


def live_specialisation(
    function: JITFunction, launch: RecordedLaunch, target: Target, config: Mapping[str, Any] | None = None
) -> Specialisation:
    """What this Triton would compile for the launch, or for the same with another config. It may raise anything."""

    def value_of(data: Any) -> Any:
        if not isinstance(data, dict):
            if isinstance(data, str | list):
                raise ValueError("no launch is recorded so")
            return data
        ((form, content),) = data.items()
        if form == "tuple":
            return tuple(map(value_of, content))
        if form == "constexpr":
            return tl.constexpr(value_of(content))
        if form == "dtype":
            return tl.dtype(content)
        return next(each for each in _named_values(function) if plain_value(each) == data)

    def entry(argument: list[Any]) -> tuple[Any, Any]:
        kind, detail = argument
        if kind == "tuple":
            entries = list(map(entry, detail))
            return tuple(each[0] for each in entries), tuple(each[1] for each in entries)
        return kind, value_of(detail) if kind == "constexpr" else detail

    entries = {name: entry(launch.arguments[name]) for name in function.arg_names}
    options = {name: value_of(value) for name, value in launch.options.items()} | dict(config or {})
    for name in entries.keys() & (config or {}).keys():
        if function.params[function.arg_names.index(name)].is_constexpr:
            entries[name] = "constexpr", options[name]
    options = {name: value for name, value in options.items() if name in option_defaults(target)}
    details = {name: detail for name, (_, detail) in entries.items()}
    backend = make_backend(target.for_triton())
    parsed, *rest = function._pack_args(backend, options, details, list(entries.values()), options)
    return Specialisation(rest[0], rest[1], rest[2], dict(vars(parsed)))


def _named_values(function: JITFunction) -> Iterator[Any]:
    """The strings, jit functions and enums in the kernel's source, in its helpers', and in its module."""
    yield from (math.inf, -math.inf, "ieee", "tf32", "tf32x3")
    found = [*function.fn.__globals__.values()]
    for each in functions_in(function):
        yield from named_attributes(each)
        found += [*used_names(each).values(), *(each.fn.__defaults__ or ())]
    for value in found:
        value = value.value if type(value) is tl.constexpr else value
        if type(value) is str or issubclass(type(value), JITFunction):
            yield value
        elif type(value) is enum.EnumMeta:
            yield from value


class LiveKernels:
    """The jit functions that this process has, by place."""

    def __init__(self, *, may_scan: bool) -> None:
        """If it `may_scan` all objects, it also finds those that a function or a class defines."""
        self._may_scan = may_scan

    def find(self, place: str) -> tuple[JITFunction, Autotuner | None] | None:
        """The function, with the tuner above it if that is known. None if its module has not been imported."""
        module_name, _, name = place.partition(":")
        module = sys.modules.get(module_name)
        if not issubclass(type(module), types.ModuleType):
            return None
        # Any other way to an attribute could run a module's or an object's own code.
        found = object.__getattribute__(module, "__dict__").get(name)
        tuner = None
        for _ in range(_MAX_WRAPPERS):
            if not issubclass(type(found), KernelInterface) or is_jit(found):
                break
            tuner = found if isinstance(found, Autotuner) else tuner
            found = vars(found).get("fn")
        if issubclass(type(found), JITFunction) and _has_function(found) and place_of(found) == place:
            return found, tuner
        alike = self._all.get(place, ()) if self._may_scan and (found is not None or "." in name) else ()
        return (alike[0], None) if len(alike) == 1 else None

    @functools.cached_property
    def _all(self) -> dict[str, list[JITFunction]]:
        """It takes some 50 ms."""
        found: dict[str, list[JITFunction]] = {}
        for each in gc.get_referrers(JITFunction):
            if type(each) is JITFunction and _has_function(each) and "_do_compile" not in vars(each):
                found.setdefault(place_of(each), []).append(each)
        return found


def _has_function(kernel: JITFunction) -> bool:
    """Inductor removes the Python function of a kernel that it has compiled, and another thread may be making one."""
    return vars(kernel).get("fn") is not None


@contextlib.contextmanager
def leaving_hashes_open() -> Iterator[Callable[[JITFunction], None]]:
    """Yields a function to call before a kernel is hashed. If it or a helper had no hash, it has none afterwards.

    Triton reads a kernel's globals when it first hashes it, and the program may yet set them before its launch.
    """
    unhashed: list[JITFunction] = []
    try:
        yield lambda kernel: unhashed.extend(each for each in functions_in(kernel) if each.hash is None)
    finally:
        with PATCH_LOCK:
            for function in unhashed:
                function.hash = None
                function.used_global_vals = {}
