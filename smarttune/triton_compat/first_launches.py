"""The hook at the point where a launch finds no binary in memory. Imports neither torch nor Triton.

Triton calls `_do_compile` once for each specialisation of a jit function, so later launches do not pay for the hook.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from smarttune.triton_compat.autotuner import keep_dynamo_out

# A kernel's sizes are followed for so many launches, at about a microsecond each.
WATCHED_LAUNCHES = 512
Sizes = Mapping[str, int]


@dataclass(frozen=True)
class FirstLaunch:
    """A launch that needs a binary."""

    function: Any
    # The parts of a `Specialisation`, and Triton's own target.
    specialisation: tuple[Any, Any, Any, dict[str, Any]]
    target: Any
    # Has Triton compile the binary, or read it from its cache.
    compile: Callable[[], Any]
    # The arguments by name.
    arguments: Mapping[str, Any]
    # Takes the binary out of the kernel's memory, so that its next launch is a first one again.
    forget: Callable[[], object]
    # None if the launch is interpreted.
    device: int | None = None

    def watch_sizes(self, but_for: Collection[str], on_new: Callable[[Sizes], None]) -> None:
        """Report the whole-number arguments of this launch, and of the kernel's next ones when they first differ."""
        names = [each.name for each in self.function.params if not (each.is_constexpr or each.name in but_for)]
        sizes = {name: self.arguments[name] for name in names if type(self.arguments.get(name)) is int}
        on_new(sizes)
        if sizes and self.device is not None:
            *rest, binder = self.function.device_caches[self.device]
            watch = _watching(
                self.function.device_caches, self.device, getattr(binder, "binder", binder), sizes, on_new
            )
            self.function.device_caches[self.device] = *rest, watch


def _watching(caches: Any, device: int, binder: Any, sizes: Sizes, on_new: Callable[[Sizes], None]) -> Any:
    """A stand-in for the function that binds a kernel's arguments. After a while it puts Triton's own back."""
    steady = dict(sizes)
    read = operator.itemgetter(*steady)
    first = read(steady)
    left = WATCHED_LAUNCHES

    def watch(*args: Any, **kwargs: Any) -> Any:
        nonlocal steady, read, first, left
        bound = binder(*args, **kwargs)
        left -= 1
        try:
            if read(bound[0]) != first:
                now = {name: bound[0][name] for name in steady if type(bound[0][name]) is int}
                on_new(now)
                # A size is reported only when it first changes.
                steady = {name: size for name, size in steady.items() if now.get(name, size) == size}
                read = operator.itemgetter(*steady or sizes)
                first = read(sizes)
        except Exception:  # An argument may be a tensor this time.
            pass
        if left <= 0 or not steady:
            caches[device] = *caches[device][:-1], binder
        return bound

    vars(watch)["binder"] = binder
    return watch


Handler = Callable[[FirstLaunch], Any]
# The latest one is in force.
_handlers: list[Handler] = []
_forgotten: list[Any] = []


def binary_for(launch: FirstLaunch) -> Any:
    handlers = _handlers[-1:]
    return handlers[0](launch) if handlers else launch.compile()


@contextlib.contextmanager
def first_launches_to(handler: Handler) -> Iterator[None]:
    """Meanwhile, the handler gives each launch its binary. Triton must have been imported."""
    _patch()
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.remove(handler)


@functools.cache
def _patch() -> None:
    owner = sys.modules["triton.runtime.jit"].JITFunction
    tritons = owner._do_compile

    @functools.wraps(tritons)
    def do_compile(function: Any, key: Any, signature: Any, device: int, *args: Any, **kwargs: Any) -> Any:
        if not _handlers:
            return tritons(function, key, signature, device, *args, **kwargs)
        arguments = sys._getframe(1).f_locals.get("bound_args", {})
        view = _View(function, arguments, device, key)
        return tritons(view, key, signature, device, *args, **kwargs)

    keep_dynamo_out(do_compile)
    owner._do_compile = do_compile


class _View:
    """A jit function as `_do_compile` sees it: with another `compile`. All of Triton's own hooks are thus called."""

    def __init__(self, function: Any, arguments: Mapping[str, Any], device: int, key: Any) -> None:
        self._function = function
        self._key = key
        self._arguments = arguments
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def ASTSource(self, _: object, *args: Any) -> Any:
        return self._function.ASTSource(self._function, *args)

    def compile(self, source: Any, *, target: Any, options: dict[str, Any], **kwargs: Any) -> Any:
        compile = functools.partial(self._function.compile, source, target=target, options=options, **kwargs)
        # A function that cannot be hashed is left with a placeholder for a hash, so nobody must catch that error.
        self._function.cache_key  # noqa: B018
        parts = source.signature, source.constants, source.attrs, dict(options)
        forget = functools.partial(_forget, self._function.device_caches[self._device][0], self._key)
        return binary_for(FirstLaunch(self._function, parts, target, compile, self._arguments, forget, self._device))


def _forget(binaries: dict[Any, Any], key: Any) -> None:
    """The binary stays loaded, since a CUDA graph may have it."""
    _forgotten.append(binaries.pop(key, None))
