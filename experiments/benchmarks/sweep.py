"""Sweep a matmul over a server's 32 batch sizes from empty caches, and check some winners against a cold `optimize`.

    python -m experiments.benchmarks.sweep [--samples 6] [--ngpus N]

The same sweep from the command line:

    smarttune sweep experiments.benchmarks.sweep:launch experiments/benchmarks/server_shapes.csv
"""

import time
from pathlib import Path
from typing import Any

import numpy as np

import smarttune
from experiments.benchmarks.optimize import slowdown
from experiments.kernels import PROBLEMS, check_output
from experiments.processes import empty_caches
from experiments.reporting import make_parser, print_header, print_row, require_gpu
from smarttune.demo.matmul import SPACE, matmul

SHAPES = Path(__file__).with_name("server_shapes.csv")
tuned_matmul = smarttune.autotune(space=SPACE, key=["M", "N", "K"])(matmul)


def launch(M: int, N: int, K: int, device: str) -> None:
    call = PROBLEMS["matmul"].launch((M, N, K), device)
    tuned_matmul[call.grid](*call.args)
    check_output(call)


def compare_with_a_cold_search(row: Any) -> None:
    call = PROBLEMS["matmul"].launch(tuple(row.shape[name] for name in "MNK"), "cuda")
    with empty_caches():
        began = time.perf_counter()
        cold = smarttune.optimize(matmul, call.args, call.grid, space=SPACE)
        seconds = time.perf_counter() - began
        ratio = slowdown(matmul, call, dict(row.winners[0].config), cold.best_config.all_kwargs())
    print_row(row.shape["M"], f"{row.seconds:.1f}", f"{seconds:.1f}", f"{ratio:.3f}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--samples", type=int, default=6, help="shapes to tune again, spread evenly over the table")
    parser.add_argument("--ngpus", type=int)
    options = parser.parse_args()
    require_gpu()
    with empty_caches():
        result = smarttune.sweep(launch, SHAPES, ngpus=options.ngpus)
        print(result, flush=True)
        if result.failed:
            raise SystemExit(1)
        print(f"Run again, it takes {smarttune.sweep(launch, SHAPES).seconds:.2f} s.")
    print_header("M", "In the sweep (s)", "Cold optimize (s)", "Sweep's winner / cold winner")
    for index in np.linspace(3, len(result.rows) - 2, options.samples).round().astype(int):
        compare_with_a_cold_search(result.rows[index])


if __name__ == "__main__":
    main()
