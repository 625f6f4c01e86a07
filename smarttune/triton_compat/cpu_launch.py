"""Launching a kernel without Triton's own launch: in the interpreter, or with binaries that were built elsewhere."""

import contextlib
import copy
import functools
import linecache
import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from triton import JITFunction
from triton.compiler import CompilationError, CompiledKernel
from triton.runtime import KernelInterface, _allocation
from triton.runtime.errors import OutOfResources, PTXASError

from smarttune.triton_compat.compiler import Specialisation, Specialiser, compile_kernel
from smarttune.triton_compat.first_launches import FirstLaunch, binary_for
from smarttune.triton_compat.functions import by_name, innermost, is_interpreted
from smarttune.triton_compat.interpreter import explaining_limits, interpreting, patch_interpreter
from smarttune.triton_compat.patches import PATCH_LOCK, intercepted
from smarttune.triton_compat.routing import current_route, routed
from smarttune.triton_compat.shipping import ship
from smarttune.triton_compat.sources import compilable_with_hash, renew_hash
from smarttune.triton_compat.targets import Target, stated_target

# Raised before a launch, by a config that does not suit these arguments or this GPU.
DOES_NOT_FIT = (OutOfResources, CompilationError, PTXASError)
Find = Callable[["PrebuiltKernel", Specialisation], CompiledKernel]


def stand_in_launcher(kernel: KernelInterface) -> Callable[..., Any] | None:
    """A replacement for `kernel.run`, or None if that works as it is: on a GPU, or under TRITON_INTERPRET."""
    if not wraps_interpreted(kernel) and has_accelerator():
        return None
    with PATCH_LOCK:
        patch_interpreter()
    return None if wraps_interpreted(kernel) else Interpreted(kernel)


def wraps_interpreted(kernel: KernelInterface) -> bool:
    return is_interpreted(innermost(kernel))


def is_in_trial() -> bool:
    """Whether this thread is inside a function that is being tuned, and not in an ordinary call of one."""
    return not isinstance(current_route(), InterpretingRoute | None)


def has_accelerator() -> bool:
    return bool(torch.cuda.is_available() or torch.accelerator.is_available())


class Interpreted:
    """A launcher that compiles for SMARTTUNE_TARGET, so that a config fails as it would there, and then interprets."""

    def __init__(self, kernel: KernelInterface) -> None:
        self._kernel = kernel
        self._function = innermost(kernel)
        self._compiled: dict[str, CompiledKernel] = {}
        self._hash: str | None = None

    def __call__(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if current_route() else intercepted(self._function, self.run):
            return self._kernel.run(*args, grid=grid, warmup=warmup, **kwargs)

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> CompiledKernel:
        """Stands in for the jit function's own `run`."""
        target = stated_target()
        spec = Specialiser(self._function, target).of_call(args, kwargs)
        if self._function.hash != self._hash:
            # The kernel, or a global or a helper of it, has been edited.
            self._compiled.clear()
            vars(self).pop("_interpretable", None)
        # A GPU's launches are watched for new sizes. Here each set of sizes is a first launch instead.
        arguments = by_name(self._function, args) | kwargs
        name = repr((spec, [value for value in arguments.values() if type(value) is int]))
        if name not in self._compiled:
            renew_hash(self._function)
            parts = spec.signature, spec.constexprs, spec.attrs, spec.options
            launch = FirstLaunch(
                self._function,
                parts,
                target.for_triton(),
                lambda: compile_kernel(self._function, spec, target)[0],
                arguments,
                functools.partial(self._compiled.pop, name, None),
            )
            self._compiled[name] = binary_for(launch)
            self._hash = self._function.hash
        compiled = self._compiled[name]
        return compiled if warmup else self.launch(compiled, args, kwargs, grid)

    def launch(self, compiled: CompiledKernel, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Any:
        function = self._function
        if is_interpreted(function):
            function.run(*args, grid=grid, warmup=False, **kwargs)
            return compiled
        for hook in function.pre_run_hooks:
            hook(*args, **kwargs)
        arguments = {param.name: param.default for param in function.params} | by_name(function, args) | kwargs
        sizes = tuple(grid(arguments) if callable(grid) else grid)
        interpreted = self._interpretable
        with explaining_limits(compiled.metadata_group), interpreting():
            interpreted.run(*args, grid=sizes, warmup=False, **kwargs)
        return compiled

    @functools.cached_property
    def _interpretable(self) -> KernelInterface:
        """A copy of the function, because the interpreter writes into a function's globals and loses its closure."""
        shipped = ship(self._function)
        sources = dict(linecache.cache)
        try:
            with interpreting():
                return pickle.loads(shipped)
        finally:
            linecache.cache.clear()
            linecache.cache.update(sources)


class InterpretingRoute:
    """The route of a function's launches on a machine without a GPU."""

    def __init__(self) -> None:
        self._launchers: dict[int, tuple[KernelInterface, Callable[..., Any]]] = {}

    def call(self, function: Callable[[], Any]) -> Any:
        """Inside a trial of another function, launches keep to that one's route."""
        with contextlib.nullcontext() if current_route() else routed(self):
            return function()

    def launch(
        self, kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool
    ) -> Any:
        if id(kernel) not in self._launchers:
            self._launchers[id(kernel)] = kernel, stand_in_launcher(kernel) or kernel.run
        return self._launchers[id(kernel)][1](*args, grid=grid, warmup=warmup, **kwargs)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class PrebuiltKernel:
    """A jit function that asks `find` for a binary where it would compile one. Its own cache is left alone."""

    def __init__(self, kernel: JITFunction, target: Target, find: Find, *, on_gpu: bool) -> None:
        self.function = compilable_with_hash(kernel)
        self._find = find
        with PATCH_LOCK:
            self._hash = self.function.cache_key
        self._specialiser = Specialiser(self.function, target, remembers=True)
        self._interpreted = None if on_gpu else Interpreted(kernel)
        # A copy takes Triton's own path, so that a launch costs the host what it will cost later.
        self._copy = copy.copy(self.function)
        self._copy.device_caches = defaultdict(self._copy.create_binder)
        self._copy._do_compile = self._instead_of_compiling

    @functools.cached_property
    def shipped(self) -> bytes:
        return ship(self.function)

    def specialise(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Specialisation:
        return self._specialiser.of_call(args, kwargs)

    def name_of(self, spec: Specialisation) -> str:
        """Launches with the same name have the same binary."""
        return f"{self._hash} {spec.digest}"

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool) -> CompiledKernel:
        if self._interpreted is None:
            return JITFunction.run(self._copy, *args, grid=grid, warmup=warmup, **kwargs)
        compiled = self._find(self, self.specialise(args, kwargs))
        return compiled if warmup else self._interpreted.launch(compiled, args, kwargs, grid)

    def _instead_of_compiling(
        self, key: str, signature: Any, device: int, constexprs: Any, options: Any, attrs: Any, warmup: bool
    ) -> CompiledKernel:
        compiled = self._find(self, Specialisation(signature, constexprs, attrs, dict(vars(options))))
        self._copy.device_caches[device][0][key] = compiled
        return compiled


def programs_allocator() -> Callable[..., Any] | None:
    """What this thread has given to `triton.set_allocator`. Inductor sets its own at each launch, which is left out."""
    allocator = _allocation._allocator.get()
    is_inductors = str(getattr(allocator, "__module__", "")).startswith("torch._inductor.")
    return None if is_inductors or isinstance(allocator, _allocation.NullAllocator) else allocator
