"""Sending a user's function to a process that may not have its file, or should not spend time on its imports."""

import contextlib
import io
import linecache
import pickle
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
from triton.runtime import KernelInterface

from smarttune.core.errors import InputError, describe
from smarttune.triton_compat.functions import innermost
from smarttune.triton_compat.shipping import JitPickler, by_value

# Every worker can import these, even if they are not installed in site-packages.
_INSTALLED = {"smarttune", "torch", "triton", *sys.stdlib_module_names}
# Gives what `__reduce__` would, or None to leave the object to the pickler.
Reduce = Callable[[Any], tuple[Any, ...] | None]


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
        self._content, self._sources = content, sources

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
