"""Landscapes of two made-up kernels at many shapes, with times from a simple model of a GPU."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from smarttune.calls.landscape import PROCESSORS, Landscape, Row
from smarttune.core.config import Config, config_key
from smarttune.core.trial import Status

LAUNCH_MS = 0.004
# The standard deviation of the logarithm of a time, and of a config's own fixed factor.
NOISE, ROUGHNESS = 0.01, 0.04
LENGTHS = (1, 3, 4, 11, 16, 37, 64, 90, 128, 200, 256, 300, 512, 700, 1024, 1100, 2048, 3000, 4096, 5000, 8192)


def attention() -> Landscape:
    """Shapes are heads x length. QUERIES tiles the length in the grid, and KEYS tiles it in a loop."""

    def ms(config: Config, heads: int, length: int) -> float:
        queries, keys, warps, stages = config.values()
        per_thread = queries * (keys + 64) / (32 * warps)
        step = 4e-8 * (queries + 40) * (keys + 20) * max(per_thread / 160, 1) * max(16 * warps / queries, 1) ** 0.5
        steps = math.ceil(length / keys)
        latency = (step + 4e-4 / stages) * (steps + stages / 2)
        resident = max(min(16 // warps, 512 // (keys * stages)), 1)
        return _in_waves(heads * math.ceil(length / queries), resident, latency, step * (steps + 1))

    values = {"QUERIES": [16, 32, 64, 128, 256], "KEYS": [16, 32, 64, 128], "num_warps": [2, 4, 8]}
    shapes = [(heads, length) for heads in (4, 12, 32, 80) for length in LENGTHS if length >= 16]
    return _landscape("analytic_attention", values | {"num_stages": [1, 2, 3]}, shapes, ms)


def row_sum() -> Landscape:
    """Shapes are width x rows. `lines` tiles the rows in the grid, `chunk` the width in a loop, and `hint` nothing."""

    def ms(config: Config, width: int, rows: int) -> float:
        chunk, lines, hint, warps = config.values()
        per_thread = chunk * lines / (32 * warps)
        step = 3e-8 * (chunk + 32) * lines * max(per_thread / 64, 4 / per_thread, 1) ** 0.7 * (1 + 0.01 * hint)
        steps = math.ceil(width / chunk)
        latency = steps * (5e-4 + 2e-5 * per_thread) + 1e-4 * warps**0.5
        on_chip = _in_waves(math.ceil(rows / lines), min(64 // warps, 32), latency, steps * step + 2e-5 * warps)
        return math.hypot(on_chip, 7e-10 * width * rows)

    values = {"chunk": [64, 256, 1024, 2048, 4096, 8192], "lines": [1, 2, 4, 8, 32], "hint": [1, 4]}
    shapes = [(width, 4 * rows) for width in (96, 768, 2560, 5000, 16384) for rows in LENGTHS]
    return _landscape("analytic_row_sum", values | {"num_warps": [1, 4, 16]}, shapes, ms)


def _in_waves(blocks: int, resident: int, latency_ms: float, busy_ms: float) -> float:
    """A multiprocessor runs `resident` blocks at once. They hide each other's latency, but share its arithmetic."""
    each = math.ceil(blocks / PROCESSORS)
    return LAUNCH_MS + math.hypot(math.ceil(each / resident) * latency_ms, each * busy_ms)


def _landscape(
    name: str, values: Mapping[str, list[int]], shapes: Sequence[tuple[int, int]], ms: Callable[..., float]
) -> Landscape:
    rng, rows = np.random.default_rng(0), {}
    names = tuple("x".join(map(str, shape)) for shape in shapes)
    for choice in itertools.product(*values.values()):
        config = dict(zip(values, choice, strict=True))
        factors = rng.lognormal(rng.normal(0, ROUGHNESS), NOISE, len(shapes)).tolist()
        times = {each: ms(config, *shape) * factor for each, shape, factor in zip(names, shapes, factors, strict=True)}
        rows[config_key(config)] = Row(config, Status.OK, 0.5, None, None, None, None, times, times)
    return Landscape(name, names, rows)
