"""Inductor's private API by which smarttune starts its workers early, and compiles kernels ahead of Inductor."""

import contextlib
import functools
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._inductor.runtime import compile_tasks, coordinate_descent_tuner

from smarttune.integrations.inductor_hooks import GeneratedKernel
from smarttune.integrations.takeover import hooked, if_this_torch_allows

# A constant by which smarttune knows a template again in a generated module.
MARK = "SMARTTUNE"


@contextlib.contextmanager
def before_compiling(get_ready: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, `get_ready` is called whenever Inductor begins its passes over a graph that it would tune.

    That is a second or more before any kernel exists, and does not happen for a graph from AOTAutograd's cache.
    """

    def begin(inductors_passes: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        with if_this_torch_allows():
            if _is_tuning() and _gets_triton_kernels(graph):
                get_ready()
        return inductors_passes(graph, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name in ("_recursive_joint_graph_passes", "_recursive_post_grad_passes"):
            with if_this_torch_allows():
                stack.enter_context(hooked(sys.modules["torch._inductor.compile_fx"], name, begin))
        yield


@contextlib.contextmanager
def after_generating(foresee: Callable[[GeneratedKernel], None], is_wanted: Callable[[], bool]) -> Iterator[None]:
    """Meanwhile, `foresee` gets each kernel of a graph that Inductor would tune, as soon as its source exists."""

    def emit(inductors_emit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Inductor meets the same trouble, and reports it.
        with contextlib.suppress(Exception):
            source, _, name = args[3:6]
            # FlexAttention's kernels have their own tuner.
            if _is_tuning() and is_wanted() and MARK not in source:
                # Triton's cache knows a kernel by its first line's number too, so this must be Inductor's very text.
                module = torch._inductor.codecache.PyCodeCache.load(f"\n{textwrap.dedent(source).strip()}\n")
                autotuner = getattr(module, name)
                foresee(GeneratedKernel(autotuner, autotuner.configs))
        return inductors_emit(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        with if_this_torch_allows():
            from torch._inductor.codegen.triton import TritonScheduling

            stack.enter_context(hooked(TritonScheduling, "_emit_kernel_to_wrapper", emit))
        yield


def _is_tuning() -> bool:
    config = torch._inductor.config
    return bool(config.coordinate_descent_tuning or config.max_autotune or config.max_autotune_gemm)


def _gets_triton_kernels(graph: torch.fx.GraphModule) -> bool:
    is_on_gpu = any(getattr(node.meta.get("val"), "is_cuda", False) for node in graph.graph.nodes)
    return is_on_gpu or torch._inductor.config.cpu_backend == "triton"


def use_inductors_tools() -> None:
    """Inductor chooses ptxas and libdevice before its first compilation, which changes the keys of Triton's cache."""
    for setter in ("_set_triton_ptxas_path", "_set_triton_libdevice_path"):
        getattr(compile_tasks, setter, lambda: None)()


@contextlib.contextmanager
def before_timing_splits(compile_all: Callable[[Sequence[GeneratedKernel]], None]) -> Iterator[None]:
    """Meanwhile, `compile_all` gets the likely candidates whenever Inductor is about to time a reduction's splits.

    That is a descent of its own, for a kernel that reduces along both axes. It compiles one config at a time.
    """

    def descend(inductors_descent: Callable[..., Any], bench: Any, start: Any, *limits: Any, **kwargs: Any) -> Any:
        timers = {}
        # Inductor meets the same trouble, and handles it.
        with contextlib.suppress(Exception):
            sizes = sorted({max(start // 2, *limits[:1]), start, 2 * start})
            rendered.modules = []
            try:
                for size in sizes:
                    bench(size)
            finally:
                modules, rendered.modules = rendered.modules, None
            timers = {size: timer for size, (_, timer) in zip(sizes, modules, strict=True)}
            compile_all([GeneratedKernel(each, each.configs) for each, _ in modules if each.configs])
        return inductors_descent(
            lambda size: timers[size]()[0] if size in timers else bench(size), start, *limits, **kwargs
        )

    def time(inductors_time: Callable[..., Any], owner: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        timer = functools.partial(inductors_time, owner, module, *args, **kwargs)
        if getattr(rendered, "modules", None) is None:
            return timer()
        rendered.modules.append((module.triton_, timer))
        return 0.0, module.__file__

    rendered = threading.local()
    with contextlib.ExitStack() as stack:
        with if_this_torch_allows():
            from torch._inductor.codegen.triton import TritonScheduling

            stack.enter_context(hooked(TritonScheduling, "benchmark_codegened_module", time))
            stack.enter_context(hooked(coordinate_descent_tuner.CoordescTuner, "autotune_single_field", descend))
        yield
