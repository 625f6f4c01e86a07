"""The Triton matmul against CUTLASS: does `expected_calls` spend nvcc's time only where it can pay?

    python -m experiments.benchmarks.cutlass [--calls 1e6] [--sizes 64 4096]

Each search has empty caches and an empty store. Where CUTLASS is skipped, the search is run again without
`expected_calls`, which shows the time saved and what was given up.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import torch

import smarttune
from experiments.kernels import PROBLEMS, check_output, cutlass_gemm
from experiments.processes import cache_variables
from smarttune.demo.matmul import SPACE, grid, matmul


def choose(size: int, calls: float | None) -> tuple[smarttune.Choice, float]:
    launch = PROBLEMS["matmul"].launch((size,) * 3, "cuda")
    offered = smarttune.TritonImplementation("triton", matmul, grid, space=SPACE), cutlass_gemm.implementation()
    args = dict(zip(matmul.arg_names, launch.args, strict=False))
    with tempfile.TemporaryDirectory() as empty:
        os.environ |= cache_variables(Path(empty))
        began = time.perf_counter()
        choice = smarttune.choose(offered, args, expected=launch.expectation(matmul), expected_calls=calls)
        seconds = time.perf_counter() - began
        choice.launch(*launch.args)
    check_output(launch)
    print(f"{size}x{size}x{size}, expected_calls={calls}\n{choice}\n", flush=True)
    return choice, seconds


def row(size: int, calls: float | None, choice: smarttune.Choice, seconds: float) -> str:
    times = (f"{1e3 * choice.times[name]:.1f}" if name in choice.times else "skipped" for name in ("triton", "cutlass"))
    given = "none" if calls is None else f"{calls:,.0f}"
    return f"| {size}x{size}x{size} | {given} | {seconds:.1f} | {' | '.join(times)} | {choice.best} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=float, default=1e6)
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 4096], metavar="N")
    options = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        parser.error("this needs an H100 or H200")
    rows, savings = [], []
    for size in options.sizes:
        choice, seconds = choose(size, options.calls)
        rows.append(row(size, options.calls, choice, seconds))
        if "cutlass" in choice.skipped:
            in_full, full_seconds = choose(size, None)
            rows.append(row(size, None, in_full, full_seconds))
            lost = options.calls * (in_full.times["triton"] - in_full.best_ms) / 1e3
            savings.append(
                f"At {size}, skipping saves {full_seconds - seconds:.1f} s, and the calls lose {lost:.2f} s."
            )
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores\n")
    print("| Shape | expected_calls | Seconds | Triton (us) | CUTLASS (us) | Winner |\n" + "|---" * 6 + "|")
    print("\n".join([*rows, "", *savings]))


if __name__ == "__main__":
    main()
