"""Does timing beside compilation change the winners of small Helion kernels?

    python -m experiments.overlap.helion [--repeats 3] [--kernels matmul softmax]

Five kernels at 16x16 are tuned from empty caches, with overlap and without. All winners are then timed in turns. The
noise is the largest gap between two winners that were tuned in the same way.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import helion
import torch

from experiments.benchmarks.helion_timing import host, one_search_by_smarttune, time_configs, time_tuning
from experiments.kernels.helion import SMALL_PROBLEMS, HelionProblem
from experiments.processes import cache_variables

GOAL = 0.02
ROUNDS = 300


def tune(problem: HelionProblem, *, overlap: bool, seed: int) -> tuple[helion.Config, float]:
    with tempfile.TemporaryDirectory() as empty, one_search_by_smarttune():
        os.environ |= cache_variables(Path(empty))
        os.environ |= {"HELION_CACHE_DIR": empty, "HELION_AUTOTUNE_OVERLAP_COMPILATION": str(int(overlap))}
        winner, seconds = time_tuning(problem, autotune_random_seed=seed)
    print(f"{problem.function.__name__}, {overlap=}, {seed=}: {seconds:.1f} s", file=sys.stderr)
    return winner, seconds


def row(name: str, repeats: int) -> str:
    problem, arms = SMALL_PROBLEMS[name], (True, False)
    runs = {(arm, seed): tune(problem, overlap=arm, seed=seed) for seed in range(repeats) for arm in arms}
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= cache_variables(Path(cache))
        times = time_configs(problem, {run: winner for run, (winner, _) in runs.items()}, ROUNDS)
    by_arm = [[times[arm, seed] for seed in range(repeats)] for arm in arms]
    on, off = map(statistics.geometric_mean, by_arm)
    noise = max(max(each) / min(each) - 1 for each in by_arm)
    seconds = (statistics.median(runs[arm, seed][1] for seed in range(repeats)) for arm in arms)
    cells = [name, *(f"{each:.1f}" for each in seconds), *(f"{1e3 * ms:.2f}" for ms in (times["default"], on, off))]
    verdict = "met" if abs(on / off - 1) < max(GOAL, noise) else "missed"
    return f"| {' | '.join(cells)} | {on / off - 1:+.1%} | {noise:.1%} | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernels", nargs="+", choices=SMALL_PROBLEMS, default=list(SMALL_PROBLEMS))
    parser.add_argument("--repeats", type=int, default=3, help="searches with overlap, and as many without")
    options = parser.parse_args()
    if options.repeats < 2:
        parser.error("--repeats must be at least 2")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    headings = ["Kernel", "Tuning, on (s)", "Tuning, off (s)", "Default (us)", "Winner, on (us)", "Winner, off (us)"]
    headings += ["Difference", "Noise", "Goal"]
    print(f"{host()}\n\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    for name in options.kernels:
        print(row(name, options.repeats), flush=True)


if __name__ == "__main__":
    main()
