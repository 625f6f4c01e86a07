"""Sweep a matmul over a server's 32 batch sizes from empty caches, and check some winners against a cold `optimize`.

    python -m experiments.benchmarks.sweep [--samples 6] [--ngpus N]

The same sweep from the command line: smarttune sweep experiments.benchmarks.sweep:launch experiments/benchmarks/server_shapes.csv
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import smarttune
from experiments.kernels import PROBLEMS, check_output
from experiments.processes import cache_variables
from smarttune.calls.kernel_arguments import triton_config
from smarttune.demo.matmul import SPACE, matmul

SHAPES = Path(__file__).with_name("server_shapes.csv")
tuned_matmul = smarttune.autotune(space=SPACE, key=["M", "N", "K"])(matmul)


def launch(M: int, N: int, K: int, device: str) -> None:
    call = PROBLEMS["matmul"].launch((M, N, K), device)
    tuned_matmul[call.grid](*call.args)
    check_output(call)


def empty_caches(scratch: str) -> None:
    os.environ |= cache_variables(Path(tempfile.mkdtemp(dir=scratch)))


def against_a_cold_search(row: Any, scratch: str) -> str:
    call = PROBLEMS["matmul"].launch(tuple(row.shape[name] for name in "MNK"), "cuda")
    empty_caches(scratch)
    began = time.perf_counter()
    cold = smarttune.optimize(matmul, call.args, call.grid, space=SPACE)
    seconds, pair = time.perf_counter() - began, [triton_config(dict(row.winners[0].config)), cold.best_config]
    ratio = "the same config"
    if pair[0] != pair[1]:
        # Timed anew and in turns, so that neither gains from the luck that made it win.
        trials = smarttune.optimize(matmul, call.args, call.grid, configs=pair, storage=f"{scratch}/pairs").trials
        ours, theirs = (next(t.final_ms or 0.0 for t in trials if t.config == each.all_kwargs()) for each in pair)
        ratio = f"{ours / theirs:.3f}"
    return f"| {row.shape['M']} | {row.seconds:.1f} | {seconds:.1f} | {ratio} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=6, help="shapes to tune again, spread evenly over the table")
    parser.add_argument("--ngpus", type=int)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    with tempfile.TemporaryDirectory() as scratch:
        empty_caches(scratch)
        result = smarttune.sweep(launch, SHAPES, ngpus=options.ngpus)
        print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores\n\n{result}\n", flush=True)
        if result.failed:
            raise SystemExit(1)
        print(f"Run again, it takes {smarttune.sweep(launch, SHAPES).seconds:.2f} s.\n")
        print("| M | In the sweep (s) | Cold optimize (s) | Sweep's winner / cold winner |\n" + "|---" * 4 + "|")
        for place in np.linspace(3, len(result.rows) - 2, options.samples).round().astype(int):
            print(against_a_cold_search(result.rows[place], scratch), flush=True)


if __name__ == "__main__":
    main()
