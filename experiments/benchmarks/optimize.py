"""Time `optimize` on large spaces from empty caches, and compare each winner with the best config of its landscape.

    python -m experiments.benchmarks.optimize [--runs 3] [--kernels matmul attention]

Each run is a new process. It tunes the first kernel once as the workers start, and then every kernel with warm workers.
"""

import csv
import functools
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from triton.testing import do_bench

import smarttune
from experiments.kernels import PROBLEMS, Launch, check_output
from experiments.kernels.hard import HARD_PROBLEMS
from experiments.processes import empty_caches, fork_servers, in_new_process, workers
from experiments.reporting import log_result, make_parser, print_header, print_row, require_gpu

MODELS = Path(__file__).parents[2] / "models"
SHAPES = {
    "matmul": (2048, 2048, 2048),
    "attention": (32, 1024),
    "layernorm": (4096, 4096),
    "softmax": (4096, 1024),
    "tma_matmul": (2048, 2048, 2048),
    "attention_backward": (32, 1024, 64),
}
# Workers that were killed at a search's end start again, which would slow whatever is measured next.
SETTLE_SECONDS = 1.5


def recorded_best(name: str) -> dict[str, int]:
    folder = "held_out" if name in HARD_PROBLEMS else "landscapes"
    column = "ms@" + "x".join(map(str, SHAPES[name]))
    with (MODELS / folder / f"{name}.csv").open() as file:
        valid = [row for row in csv.DictReader(file) if row["status"] == "ok" and row[column]]
    best = min(valid, key=lambda row: float(row[column]))
    return {parameter: int(best[parameter]) for parameter in (PROBLEMS | HARD_PROBLEMS)[name].space}


def slowdown(kernel: Any, launch: Launch, winner: dict[str, Any], recorded: dict[str, int]) -> float:
    """Check the winner, and time it in turns with the recorded best config, by Triton's timer."""
    call = functools.partial(kernel[launch.grid], *launch.args, **launch.fixed)
    call(**winner)
    check_output(launch)
    if recorded.items() <= winner.items():
        return 1.0
    calls = [functools.partial(call, **config) for config in (winner, recorded)]
    rounds = [[do_bench(each, warmup=5, rep=20, return_mode="median") for each in calls] for _ in range(7)]
    ours, theirs = (median(times) for times in zip(*rounds, strict=True))
    return float(ours / theirs)


def tune(name: str, seed: int) -> dict[str, float]:
    problem = (PROBLEMS | HARD_PROBLEMS)[name]
    launch = problem.launch(SHAPES[name], "cuda")
    options: dict[str, Any] = {"kwargs": launch.fixed, "space": problem.space, "constraint": problem.allowed}
    with empty_caches():
        free_bytes = torch.cuda.mem_get_info()[0]
        began = time.perf_counter()
        result = smarttune.optimize(problem.kernel, launch.args, launch.grid, seed=seed, **options)
        seconds = time.perf_counter() - began
        log_result(result)
        time.sleep(SETTLE_SECONDS)
        return {
            "seconds": seconds,
            "trials": len(result.trials),
            "gpu_mib": (free_bytes - torch.cuda.mem_get_info()[0]) / 2**20,
            # PSS splits shared libraries among the processes that map them.
            "host_mib": sum(each.memory_full_info().pss for each in workers() + fork_servers()) / 2**20,
            "slowdown": slowdown(problem.kernel, launch, result.best_config.all_kwargs(), recorded_best(name)),
        }


def one_run(names: list[str], run: int) -> list[dict[str, float]]:
    return [tune(name, 100 * turn + run) for turn, name in enumerate([names[0], *names])]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--kernels", nargs="+", choices=SHAPES, default=list(SHAPES))
    options = parser.parse_args()
    require_gpu()
    runs = [in_new_process(one_run, options.kernels, run) for run in range(options.runs)]
    print_header("Kernel", "Mean seconds", "Configs tried", "Winner / recorded best (worst)")
    for name, *rows in zip([f"{options.kernels[0]}, as the workers start", *options.kernels], *runs, strict=True):
        seconds, trials, slowdowns = ([row[field] for row in rows] for field in ("seconds", "trials", "slowdown"))
        ratio = f"{fmean(slowdowns):.3f} ({max(slowdowns):.3f})"
        print_row(name, f"{fmean(seconds):.2f}", f"{fmean(trials):.0f}", ratio)
    print("\nThe workers hold {host_mib:.0f} MiB on the host, and {gpu_mib:.0f} MiB on the GPU.".format(**runs[0][0]))


if __name__ == "__main__":
    main()
