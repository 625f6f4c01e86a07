"""Launching a jit function with binaries that were built elsewhere."""

import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triton import JITFunction
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner, _allocation

from smarttune.triton_compat.compiler import Specialisation, Specialiser
from smarttune.triton_compat.cpu_launch import Interpreted
from smarttune.triton_compat.functions import as_compilable
from smarttune.triton_compat.patches import PATCH_LOCK
from smarttune.triton_compat.shipping import ship
from smarttune.triton_compat.sources import Source
from smarttune.triton_compat.targets import Target

Find = Callable[["PrebuiltKernel", Specialisation], CompiledKernel]


class PrebuiltKernel:
    """A jit function that asks `find` for a binary where it would compile one. Its own cache is left alone."""

    def __init__(self, kernel: JITFunction, target: Target, find: Find, *, on_gpu: bool) -> None:
        self.function, self._find = as_compilable(kernel), find
        if self.function is not kernel:
            # Triton cannot hash interpreted helpers.
            self.function.hash = Source.of(kernel).as_written
        with PATCH_LOCK:
            self._hash = self.function.cache_key
        self._specialiser = Specialiser(self.function, target, remembers=True)
        self._interpreted = None if on_gpu else Interpreted(kernel)
        # A copy takes Triton's own path, so that a launch costs the host what it will cost later.
        self._twin = copy.copy(self.function)
        self._twin.device_caches, self._twin._do_compile = (
            defaultdict(self._twin.create_binder),
            self._instead_of_compiling,
        )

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
            return JITFunction.run(self._twin, *args, grid=grid, warmup=warmup, **kwargs)
        compiled = self._find(self, self.specialise(args, kwargs))
        return compiled if warmup else self._interpreted.launch(compiled, args, kwargs, grid)

    def _instead_of_compiling(
        self, key: str, signature: Any, device: int, constexprs: Any, options: Any, attrs: Any, warmup: bool
    ) -> CompiledKernel:
        compiled = self._find(self, Specialisation(signature, constexprs, attrs, dict(vars(options))))
        self._twin.device_caches[device][0][key] = compiled
        return compiled


def programs_allocator() -> Callable[..., Any] | None:
    """What this thread has given to `triton.set_allocator`. Inductor sets its own at each launch, which is left out."""
    allocator = _allocation._allocator.get()
    is_inductors = str(getattr(allocator, "__module__", "")).startswith("torch._inductor.")
    return None if is_inductors or isinstance(allocator, _allocation.NullAllocator) else allocator


def is_triton_timing() -> bool:
    """Whether this thread is inside Triton's own tuner, which is timing a config."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not inspect.unwrap(Autotuner._bench).__code__:
        frame = frame.f_back
    return frame is not None
