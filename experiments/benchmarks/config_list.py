"""A list of 24 matmul configs under `triton.autotune` and `smarttune.autotune`, and what a known key's launch costs.

    python -m experiments.benchmarks.config_list [--runs 3]

Each side runs in a new process with empty caches. Both first tune a small other kernel, so that CUDA, Triton's
driver and smarttune's workers are warm.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

import smarttune
from experiments.kernels import PROBLEMS
from experiments.processes import run_part

TUNERS: dict[str, Callable[..., Any]] = {"triton": triton.autotune, "smarttune": smarttune.autotune}
CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=warps, num_stages=3)
    for m, n, k, warps in itertools.product([64, 128], [64, 128, 256], [32, 64], [4, 8])
]
SHAPES = [(2048, 2048, 2048), (1024, 1024, 1024), (512, 2048, 1024), (4096, 1024, 512)]
KEY = ["M", "N", "K"]


def first_call_seconds(tuner: Any, name: str, shape: tuple[int, ...]) -> float:
    launch = PROBLEMS[name].launch(shape, "cuda")
    torch.cuda.synchronize()
    began = time.perf_counter()
    tuner[launch.grid](*launch.args, **launch.fixed)
    torch.cuda.synchronize()
    took = time.perf_counter() - began
    torch.testing.assert_close(launch.out, launch.expected(), rtol=2e-2, atol=0.02 * float(launch.out.float().std()))
    return took


def host_microseconds(tuned: Any) -> dict[str, float]:
    """Each kind of tuner in turns, with the same winner, on a shape so small that the GPU keeps up."""
    launch, times = PROBLEMS["matmul"].launch((64, 64, 64), "cuda"), defaultdict(list)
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


def one_side(side: str) -> None:
    other = PROBLEMS["column_sum"]
    sizes = itertools.product([4, 8, 16, 32], [8, 16, 32, 64])
    warm_up = [triton.Config({"XBLOCK": x, "RBLOCK": r}) for x, r in sizes][: 16 if side == "smarttune" else 2]
    first_call_seconds(TUNERS[side](warm_up, [])(other.kernel), "column_sum", (256, 256))
    tuner = TUNERS[side](CONFIGS, KEY)(PROBLEMS["matmul"].kernel)
    first, *further = (first_call_seconds(tuner, "matmul", shape) for shape in SHAPES)
    host = host_microseconds(tuner) if side == "smarttune" else None
    print(json.dumps({"first": first, "further": statistics.median(further), "host": host}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3, help="processes for smarttune; Triton gets one")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        return one_side(options.side)
    rows: dict[str, list[dict[str, Any]]] = {side: [] for side in TUNERS}
    for side in ["triton"] + ["smarttune"] * options.runs:
        with tempfile.TemporaryDirectory() as empty:
            rows[side] += run_part(__spec__.name, ["--side", side], Path(empty))
    print(f"{torch.cuda.get_device_name()}\n\n| Tuner | First shape (s) | A further shape (s) | A known key (us) |")
    print("|---|---|---|---|")
    for side, found in rows.items():
        first, further = (statistics.median(row[name] for row in found) for name in ("first", "further"))
        host = statistics.median(row["host"][side] for row in rows["smarttune"])
        print(f"| {side} | {first:.2f} | {further:.2f} | {host:.1f} |")
    print(f"| under `install` | | | {statistics.median(row['host']['install'] for row in rows['smarttune']):.1f} |")
    return None


if __name__ == "__main__":
    main()
