"""Compiling the timing worker's own kernels ahead. It would compile them one by one, while all searches wait."""

import ctypes
import itertools
import types
from typing import Any

import triton

from smarttune.bench.compare import GPU_ROWS, Comparer, Operands, limits_for
from smarttune.bench.flush import compile_flush
from smarttune.core.backend import Task
from smarttune.core.host import Environment
from smarttune.triton_compat.loading import keep_torch_out
from smarttune.triton_compat.patches import stand_in_driver
from smarttune.triton_compat.targets import Target

_FLOATS = ("bfloat16", "float16", "float32")


def own_builds(target: Target) -> list[Task]:
    """The tasks for a compile worker that put the usual ones into Triton's cache."""
    environment = Environment.capture()
    kinds = [("flush", False), ("bytes", False), *itertools.product(_FLOATS, (False, True))]
    return [Task(_compile, (environment, target, *kind)) for kind in kinds]


def _compile(environment: Environment, target: Target, kind: str, cleared: bool) -> None:
    def allocate(size: int, **_: object) -> int:
        reports.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(reports[-1])

    def compile_only(kernel: triton.JITFunction, grid: tuple[int], *args: object) -> None:
        kernel.run(*args, grid=grid, warmup=True)

    environment.apply()
    keep_torch_out()
    reports: list[Any] = []
    device: Any = types.SimpleNamespace(allocate=allocate, synchronize=lambda: None)
    comparer = Comparer(device, GPU_ROWS, compile_only)
    with stand_in_driver(target):
        if kind == "flush":
            compile_flush()
        elif kind == "bytes":
            comparer.changed_ranges([(0, 0, 1)])
        else:
            comparer.compare(Operands(0), 1, kind, limits_for(kind, ()), cleared=cleared)
