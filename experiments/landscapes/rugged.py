"""Made-up rugged landscapes, in spaces like those of hand-written CUDA kernels. A seed stands for a GPU.

The logarithm of a time is the sum of a smooth part, of steps where warps, waves or registers run out, and of random
effects that single values, pairs of values and the compiler's whims have. One switch selects another code path, which
has effects of its own. How much each part weighs is drawn anew for each seed.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smarttune.calls.landscape import Landscape, Row
from smarttune.core.config import config_key
from smarttune.core.trial import Status
from smarttune.search.features import Floats

SHAPE = "default"
Columns = Mapping[str, NDArray[np.int64]]
_SWITCH = (0, 1)


class Kind(NamedTuple):
    """A space. The functions take a column for each parameter."""

    values: Mapping[str, Sequence[int]]
    threads: Callable[[Columns], NDArray[np.int64]]
    per_thread: Callable[[Columns], NDArray[np.int64]]
    allows: Callable[[Columns], NDArray[np.bool_]]


KINDS = {
    "filter": Kind(
        {"block_x": range(16, 257, 16), "block_y": (1, 2, 4, 8, 16), "tile_x": range(1, 5), "tile_y": range(1, 5)}
        | dict.fromkeys(("cached", "padded", "path"), _SWITCH),
        lambda c: c["block_x"] * c["block_y"],
        lambda c: c["tile_x"] * c["tile_y"],
        lambda c: c["padded"] <= c["path"] * (c["block_x"] % 32 > 0),
    ),
    "gather": Kind(
        {"block_x": (1, 2, 4, 8, 16, 32), "block_y": range(32, 257, 8), "tile_x": range(1, 5), "tile_y": range(1, 9)}
        | dict.fromkeys(("strided", "path"), _SWITCH),
        lambda c: c["block_x"] * c["block_y"],
        lambda c: c["tile_x"] * c["tile_y"],
        lambda c: (c["strided"] < c["tile_x"]) & (c["path"] < c["tile_y"]),
    ),
    "stencil": Kind(
        {"block_x": (4, 8, 16, *range(32, 513, 32)), "block_y": (1, 2, 4, 8, 16, 32), "path": _SWITCH}
        | dict.fromkeys(("tile_x", "tile_y", "steps", "unroll"), range(1, 9)),
        lambda c: c["block_x"] * c["block_y"],
        lambda c: c["tile_x"] * c["tile_y"],
        lambda c: (c["steps"] % c["unroll"] == 0) & (c["block_x"] * c["block_y"] * c["tile_x"] * c["tile_y"] <= 6000),
    ),
    "gemm": Kind(
        dict.fromkeys(("tile_m", "tile_n"), (16, 32, 64, 128))
        | dict.fromkeys(("block_m", "block_n", "load_m", "load_n"), (8, 16, 32))
        | dict.fromkeys(("vector_m", "vector_n"), (1, 2, 4, 8))
        | dict.fromkeys(("strided_m", "strided_n", "staged", "path"), _SWITCH),
        lambda c: c["block_m"] * c["block_n"],
        lambda c: c["tile_m"] * c["tile_n"] // (c["block_m"] * c["block_n"]),
        lambda c: (
            (c["tile_m"] >= np.maximum(c["block_m"], c["load_m"]) * c["vector_m"])
            & (c["tile_n"] >= np.maximum(c["block_n"], c["load_n"]) * c["vector_n"])
        ),
    ),
}


def rugged(kind: str, seed: int) -> Landscape:
    values, threads_of, per_thread_of, allows = KINDS[kind]
    rng = np.random.default_rng([seed, *kind.encode()])
    grid = np.array(list(itertools.product(*values.values())))
    every = dict(zip(values, grid.T, strict=True))
    grid = grid[allows(every) & (threads_of(every) <= 1024) & (threads_of(every) >= 16)]
    columns = dict(zip(values, grid.T, strict=True))
    threads = threads_of(columns)
    per_thread = per_thread_of(columns)
    paths = [_log_times(rng, columns, threads, per_thread) for _ in _SWITCH]
    path = np.choose(columns["path"], [each - np.quantile(each, 0.01) + rng.normal(0, 0.15) for each in paths])
    own = rng.uniform(0.3, 0.9)
    logs = own * path + (1 - own) * _log_times(rng, columns, threads, per_thread)
    logs += rng.uniform(0.005, 0.04) * rng.standard_t(5, len(grid))
    ms = rng.uniform(0.3, 3) * np.exp(logs - logs.min())
    compile_s = rng.uniform(0.3, 1.0) * (1 + per_thread / np.median(per_thread) / 2) * rng.lognormal(0, 0.1, len(grid))
    fails = threads * per_thread > np.quantile(threads * per_thread, rng.uniform(0.85, 1.0))
    rows = {}
    for choice, time, seconds, failed in zip(grid.tolist(), ms.tolist(), compile_s.tolist(), fails, strict=True):
        config = dict(zip(values, choice, strict=True))
        times = {} if failed else {SHAPE: time}
        status = Status.LAUNCH_ERROR if failed else Status.OK
        rows[config_key(config)] = Row(config, status, seconds, None, None, None, None, times, times)
    return Landscape(f"{kind}_{seed}", (SHAPE,), rows)


def _log_times(
    rng: np.random.Generator, columns: Columns, threads: NDArray[np.int64], per_thread: NDArray[np.int64]
) -> Floats:
    def effect(*names: str) -> Floats:
        """A random number for each combination of these parameters' values."""
        code = np.ravel_multi_index([columns[name] for name in names], [columns[name].max() + 1 for name in names])
        found, places = np.unique(code, return_inverse=True)
        return rng.normal(size=len(found))[places]

    names = list(columns)
    logs = np.zeros(len(threads))
    for size in (threads, per_thread, *(columns[name] for name in names if columns[name].min() > 0)):
        scaled = np.log2(size + 1) / np.ptp(np.log2(size + 1))
        logs += rng.exponential(0.5) * (scaled - rng.uniform(scaled.min(), scaled.max())) ** 2
    warp = rng.choice([32, 64])
    logs += rng.uniform(0.3, 1) * np.log(np.ceil(threads / warp) * warp / threads)
    logs += rng.uniform(0, 0.5) * np.log(2048 / (2048 // threads * threads))
    # Only a few configs get the fast code: either aligned ones, or ones that follow no rule.
    blocks = [name for name in names if name.startswith("block")]
    compiled = [name for name in names if name not in blocks]
    is_aligned = threads & (threads - 1) == 0 if rng.random() < 0.6 else effect(blocks[0]) > 0.3
    logs -= rng.exponential(0.5) * (is_aligned & (effect(*rng.permutation(compiled)[:2]) > 0))
    registers = np.log2(per_thread + 1) + 0.4 * effect(*rng.choice(names, 2, replace=False))
    logs += rng.uniform(0.3, 1.5) * (registers > np.quantile(registers, rng.uniform(0.4, 0.9)))
    roughness = rng.uniform(0.05, 0.2)
    for order in (1, 2):
        for _ in names:
            logs += rng.exponential(roughness / order) * effect(*rng.choice(names, order, replace=False))
    return logs + rng.uniform(0.5, 2.5) * roughness * effect(*rng.permutation(compiled)[:4])
