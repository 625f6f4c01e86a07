"""A list of 24 matmul configs under `triton.autotune` and `smarttune.autotune`, and what a known key's launch costs.

    python -m experiments.benchmarks.config_list [--runs 3]

Each run is a new process with empty caches. It first tunes a small other kernel, so that CUDA, Triton's driver and
smarttune's workers are warm. A second process then tunes the first shape again, with every binary in Triton's cache
and an empty store.
"""

import contextlib
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import triton

import smarttune
from experiments.kernels import PROBLEMS, check_output
from experiments.processes import empty_caches, in_new_process, new_store
from experiments.reporting import make_parser, print_header, print_row, require_gpu
from experiments.timing import seconds

TUNERS: dict[str, Callable[..., Any]] = {"triton": triton.autotune, "smarttune": smarttune.autotune}
CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=warps, num_stages=3)
    for m, n, k, warps in itertools.product([64, 128], [64, 128, 256], [32, 64], [4, 8])
]
SHAPES = [(2048, 2048, 2048), (1024, 1024, 1024), (512, 2048, 1024), (4096, 1024, 512)]
KEY = ["M", "N", "K"]


def first_call_seconds(tuner: Any, name: str, shape: tuple[int, ...]) -> float:
    launch = PROBLEMS[name].launch(shape, "cuda")
    took = seconds(lambda: tuner[launch.grid](*launch.args, **launch.fixed))
    check_output(launch)
    return took


def host_microseconds(tuned: Any) -> dict[str, float]:
    """Time a known key's launch under each tuner in turns, on a shape so small that the GPU keeps up."""
    launch = PROBLEMS["matmul"].launch((64, 64, 64), "cuda")
    times = defaultdict(list)
    tuned[launch.grid](*launch.args)
    tuners = {side: make(CONFIGS, KEY)(tuned.fn) for side, make in (TUNERS | {"install": triton.autotune}).items()}
    for side in list(tuners) * 60:
        tuners[side].cache = tuned.cache
        torch.cuda.synchronize()
        with smarttune.install() if side == "install" else contextlib.nullcontext():
            began = time.perf_counter()
            for _ in range(200):
                tuners[side][launch.grid](*launch.args)
            times[side].append((time.perf_counter() - began) / 200 * 1e6)
    return {side: statistics.median(found[1:]) for side, found in times.items()}


def warm_tuner(side: str) -> Any:
    """Tune another kernel, and give a new tuner of the matmul. smarttune needs a config for each worker to start."""
    sizes = itertools.product([4, 8, 16, 32], [8, 16, 32, 64])
    configs = [triton.Config({"XBLOCK": x, "RBLOCK": r}) for x, r in sizes]
    other = TUNERS[side](configs if side == "smarttune" else configs[:2], [])(PROBLEMS["column_sum"].kernel)
    first_call_seconds(other, "column_sum", (256, 256))
    return TUNERS[side](CONFIGS, KEY)(PROBLEMS["matmul"].kernel)


def from_empty_caches(side: str) -> dict[str, float]:
    tuner = warm_tuner(side)
    first, *further = (first_call_seconds(tuner, "matmul", shape) for shape in SHAPES)
    row = {"first": first, "further": statistics.median(further)}
    return row | host_microseconds(tuner) if side == "smarttune" else row


def with_cached_binaries(side: str) -> float:
    return first_call_seconds(warm_tuner(side), "matmul", SHAPES[0])


def measure(side: str, runs: int) -> dict[str, float]:
    """The median of each figure over the runs."""
    rows = []
    for _ in range(runs):
        with empty_caches():
            row = in_new_process(from_empty_caches, side)
            new_store()
            rows.append(row | {"cached": in_new_process(with_cached_binaries, side)})
    return {name: statistics.median(row[name] for row in rows) for name in rows[0]}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs for smarttune; Triton gets one")
    options = parser.parse_args()
    require_gpu()
    rows = {"triton": measure("triton", 1), "smarttune": measure("smarttune", options.runs)}
    host_us = rows["smarttune"]
    print_header("Tuner", "First shape (s)", "With binaries cached (s)", "A further shape (s)", "A known key (us)")
    for side, row in rows.items():
        print_row(side, *(f"{row[name]:.2f}" for name in ("first", "cached", "further")), f"{host_us[side]:.1f}")
    print_row("under `install`", "", "", "", f"{host_us['install']:.1f}")


if __name__ == "__main__":
    main()
