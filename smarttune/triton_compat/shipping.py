"""Sending jit functions and users' functions to workers, which may not have their files.

A `JITFunction` does not pickle, and importing its module in a worker would be slow (torch), unsafe (side effects)
or impossible (`__main__`, notebooks, closures). So it travels as its code, its source and the names that it uses.
"""

import builtins
import contextlib
import functools
import io
import linecache
import os
import pickle
import re
import sys
import threading
import types
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import triton.language as tl
from triton import JITFunction, knobs
from triton.runtime import KernelInterface

from smarttune.core.errors import InputError, describe
from smarttune.core.threads import fork_safe_lock
from smarttune.triton_compat.functions import (
    REPLACED_MEMBERS,
    as_compilable,
    innermost,
    is_edited,
    is_interpreted,
    is_jit,
    jit_recipe,
    make_jit,
)
from smarttune.triton_compat.installation import survey
from smarttune.triton_compat.patches import PATCH_LOCK
from smarttune.triton_compat.sources import MEANINGS, is_installed, renew_hash, used_names

# Held while modules are registered with cloudpickle, whose registry all threads share.
_registry_lock = fork_safe_lock()
# A fork has the same value.
THIS_IMPORT = uuid.uuid4().hex
_BY_NAME = ("smarttune", "torch", "cloudpickle")
# What counts of a jit function's class only when it is launched.
_OF_LAUNCHES = ("run", "warmup", "_do_compile")
# By their ids, the jit functions that this process has shipped.
_originals: "weakref.WeakValueDictionary[int, JITFunction]" = weakref.WeakValueDictionary()
_thread = threading.local()
# Every worker can import these, even if they are not installed in site-packages.
_INSTALLED = {"smarttune", "torch", "triton", *sys.stdlib_module_names}
# Gives what `__reduce__` would, or None to leave the object to the pickler.
Reduce = Callable[[Any], tuple[Any, ...] | None]


class Partial(bytes):
    """A pickle that leaves part of its value for the reader to import, where it may not be as in the sender."""


class _Sender(NamedTuple):
    """Where a jit function comes from."""

    process: str
    original: int
    # What that process has replaced in Triton's language, and what the process had that sent the function to it.
    replaced_members: bytes | str | None
    earlier_members: bytes | str | None


def ship(value: object) -> bytes:
    """A pickle of a value that may hold jit functions. `pickle.loads` reads it."""
    buffer = io.BytesIO()
    pickler = _ByValuePickler(buffer)
    try:
        pickler.dump(value)
    except Exception:
        # A class or a function holds something that does not pickle, so the worker has to import its module.
        buffer = io.BytesIO()
        JitPickler(buffer).dump(value)
        return Partial(buffer.getvalue())
    return Partial(buffer.getvalue()) if pickler.is_partial else buffer.getvalue()


def ship_kernel(kernel: JITFunction) -> bytes:
    """`ship` for a kernel. Its hash travels with it, so that a worker's binary gets the caller's cache key."""
    with PATCH_LOCK:
        renew_hash(kernel)
        kernel.cache_key  # noqa: B018
        return ship(kernel)


def load_originals(shipped: bytes) -> Any:
    """`pickle.loads` in a fork of the sender, where jit functions need no copies."""
    _thread.wants_originals = True
    try:
        return pickle.loads(shipped)
    finally:
        _thread.wants_originals = False


@contextlib.contextmanager
def by_value(modules: Iterable[types.ModuleType]) -> Iterator[None]:
    """In this context, cloudpickle sends the classes and functions of these modules whole, and not by their names."""
    with _registry_lock, contextlib.ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module in modules:
            if module.__name__ not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class JitPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that sends jit functions by value."""

    @functools.cached_property
    def replaced_members(self) -> bytes | str | None:
        """A pickle of what this process has replaced in Triton's language, or else the reason why there is none."""
        members = {place: each for place, each in survey().replaced.items() if place[0].startswith("triton.language")}
        if not members:
            return None
        buffer = io.BytesIO()
        pickler = _ByValuePickler(buffer)
        pickler.replaced_members = None
        try:
            pickler.dump(members)
        except Exception as error:
            return describe(error)
        return buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if is_jit(value):
            return _reduce_jit(value, self.replaced_members)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
            return *reduced[:5], functools.partial(_fill_class, reduced[5], _this_process())
        return reduced


class _ByValuePickler(JitPickler):
    """A pickler that also sends by value the classes and plain functions that a kernel uses."""

    is_partial = False

    def reducer_override(self, value: Any) -> Any:
        name = value.__module__ if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) else None
        # torch's objects read its settings, and a subclass of a jit function's class travels as Triton's own.
        self.is_partial |= str(name).partition(".")[0] == "torch" or (is_jit(value) and _is_customised(value))
        module = sys.modules.get(name or "")
        is_source = module is not None and module.__name__ == name and str(vars(module).get("__file__")).endswith(".py")
        if module is None or not is_source or is_installed(name) or str(name).partition(".")[0] in _BY_NAME:
            return super().reducer_override(value)
        with by_value([module]):
            return super().reducer_override(value)


def _this_process() -> tuple[str, int]:
    return THIS_IMPORT, os.getpid()


def _fill_class(fill: Callable[..., object], sender: tuple[str, int], made: type, state: object) -> None:
    """Give an unpickled class its members, except in the sender, where cloudpickle gives back the user's own class."""
    if sender != _this_process():
        fill(made, state)


def _is_customised(function: JITFunction) -> bool:
    kind = jit_recipe(function)[0]
    owners = function, *type(function).__mro__[: type(function).__mro__.index(kind)]
    own = (item for owner in owners for item in vars(owner).items() if item[0] not in _OF_LAUNCHES)
    # Inductor leaves a function's own method among its attributes.
    return any(
        not name.startswith("__")
        and hasattr(kind, name)
        and getattr(value, "__func__", value) is not getattr(kind, name)
        for name, value in own
    )


def _reduce_jit(value: JITFunction, replaced_members: bytes | str | None) -> tuple[Any, ...]:
    raw = value.fn
    is_in_place = is_installed(raw.__module__) and getattr(sys.modules[raw.__module__], raw.__name__, None) is value
    if is_in_place and (is_interpreted(value) or not is_edited(value.raw_src, value.src)):
        return getattr, (sys.modules[raw.__module__], raw.__name__)
    function = as_compilable(value)
    if function.hash is not None:
        # If it cannot be hashed, it has no hash afterwards, and whoever compiles it meets the error.
        with contextlib.suppress(Exception):
            renew_hash(function)
    _originals[id(function)] = function
    kind, options = jit_recipe(function)
    details = {
        name: getattr(raw, name)
        for name in ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__annotations__")
    }
    lines = function.starting_line_number, function.raw_src
    # cloudpickle drops the file's name, which profilers read from the binary.
    code = raw.__code__, raw.__code__.co_filename
    sender = _Sender(THIS_IMPORT, id(function), replaced_members, raw.__globals__.get(REPLACED_MEMBERS))
    arguments = kind, options, code, details, lines, function.src, function.hash, sender
    meanings = {key: code for key, code in vars(function).get(MEANINGS, {}).items() if key == function.hash}
    # The names follow as state, so that functions may refer to each other.
    return _rebuild, arguments, (used_names(function), meanings), None, None, _bind_names


def _rebuild(
    kind: type,
    options: dict[str, Any],
    code_and_file: tuple[types.CodeType, str],
    details: dict[str, Any],
    lines: tuple[int, list[str]],
    source: str,
    pinned_hash: str | None,
    sender: _Sender,
) -> JITFunction:
    is_from_here = sender.process == THIS_IMPORT
    original = _originals.get(sender.original) if is_from_here and getattr(_thread, "wants_originals", False) else None
    # The sender may have been a fork, in which the id was another function's.
    if original is not None and original.src == source:
        return original
    code = code_and_file[0].replace(co_filename=code_and_file[1])
    # The interpreter looks for `triton.language` among the globals, under any name.
    scope = {"__builtins__": builtins, "__name__": details["__module__"], "__triton_language__": tl}
    scope[REPLACED_MEMBERS] = sender.earlier_members or (None if is_from_here else sender.replaced_members)
    function = types.FunctionType(code, scope, closure=tuple(types.CellType(None) for _ in code.co_freevars))
    for name, detail in details.items():
        setattr(function, name, detail)
    if knobs.runtime.interpret and is_edited(lines[1], source):
        # The interpreter reads the lines, and never `src`.
        lines = lines[0], source.splitlines(keepends=True)
    function.__dict__["source_lines"] = lines
    _publish_source(function)
    return make_jit(kind, function, options, source, pinned_hash)


def _bind_names(made: JITFunction, state: tuple[dict[str, Any], dict[str, str]]) -> None:
    if _originals.get(id(made)) is made:
        return
    function = made.fn
    names, meanings = state
    setattr(made, MEANINGS, meanings)
    # Closure variables go into the globals too: the interpreter compiles the source anew, without its closure.
    function.__globals__.update(names)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        cell.cell_contents = names.get(name)
    if is_interpreted(made):
        _publish_source(function)
        made.rewrite()


def _publish_source(function: Any) -> None:
    """Put the source where `inspect` finds it for Triton. Its file may be gone, edited or a notebook's cell."""
    first, lines = function.source_lines
    file = function.__code__.co_filename
    linecache.checkcache(file)
    if linecache.getlines(file)[first - 1 :][: len(lines)] != lines:
        linecache.cache[file] = (0, None, ["\n"] * (first - 1) + lines, file)


def pack(function: object, what: str) -> bytes:
    """A pickle that holds the user's own code and kernels by value, and installed packages by name.

    If that code uses something that cannot be pickled, its module goes by name too.
    """
    return pack_each([function], what)[0]


def pack_each(values: Sequence[object], what: str) -> list[bytes]:
    """`pack` for many values. It finds the user's modules only once, which takes far longer than pickling."""
    whole: dict[int, bytes] = {}
    with contextlib.suppress(Exception), by_value(users_modules()):
        for place, value in enumerate(values):
            with contextlib.suppress(Exception):
                whole[place] = dump(value)
    try:
        return [whole.get(place) or dump(value) for place, value in enumerate(values)]
    except Exception as error:
        mend = "Create whatever cannot be pickled inside a function, where it is used."
        raise InputError(f"{what} cannot be sent to another process: {describe(error)}\n{mend}") from error


def dump(value: object, reduce: Reduce | None = None) -> bytes:
    """One pickle, with the source files of its code. `reduce` sees each object first."""
    buffer = io.BytesIO()
    pickler = _Packer(buffer, reduce)
    pickler.dump(value)
    sources = {file: lines for file in sorted(pickler.files) if (lines := linecache.getlines(file))}
    return pickle.dumps(_Parcel(buffer.getvalue(), sources))


class _Parcel:
    """A pickle with the source files of its code. Unpickling the parcel gives the value inside."""

    def __init__(self, content: bytes, sources: dict[str, list[str]]) -> None:
        self._content = content
        self._sources = sources

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_parcel, (self._content, self._sources)


def _open_parcel(content: bytes, sources: dict[str, list[str]]) -> object:
    value = pickle.loads(content)
    # A stored winner records the source of its `expected`, policy and timer, so the source must be the sender's.
    linecache.cache.update({file: (0, None, lines, file) for file, lines in sources.items()})
    return value


class _Packer(JitPickler):
    """A pickler that notes which source files the pickled code comes from."""

    def __init__(self, buffer: io.BytesIO, reduce: Reduce | None) -> None:
        super().__init__(buffer)
        self._reduce = reduce
        self.files: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if self._reduce is not None and (reduced := self._reduce(value)) is not None:
            return reduced
        if isinstance(value, types.CodeType):
            self.files.add(value.co_filename)
            return _refile, (cloudpickle.dumps(value), value.co_filename)
        if isinstance(value, KernelInterface):
            inner = innermost(value)
            module = sys.modules.get(getattr(inner, "__module__", ""))
            if module is not None and not is_users(module) and getattr(module, inner.__name__, None) is value:
                return getattr, (module, inner.__name__)
        return super().reducer_override(value)


def _refile(code: bytes, file: str) -> Any:
    """Load a code object and restore its file name, which cloudpickle drops."""
    return pickle.loads(code).replace(co_filename=file)


def users_modules() -> list[types.ModuleType]:
    modules = [(name, each) for name, each in list(sys.modules.items()) if isinstance(each, types.ModuleType)]
    return [module for name, module in modules if vars(module).get("__name__") == name and is_users(module)]


def is_users(module: types.ModuleType) -> bool:
    if module.__name__ == "__main__":
        return True
    return is_users_file(vars(module).get("__file__")) and module.__name__.partition(".")[0] not in _INSTALLED


def is_users_file(file: object) -> bool:
    return isinstance(file, str) and file.endswith(".py") and not re.search("/(site|dist)-packages/", file)
