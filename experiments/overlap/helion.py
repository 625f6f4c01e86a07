"""Does timing beside compilation change the winners of small Helion kernels?

    python -m experiments.overlap.helion [--repeats 3] [--kernels matmul softmax]

Five kernels at 16x16 are tuned from empty caches, with overlap and without. All winners are then timed in turns. The
noise is the largest gap between two winners that were tuned in the same way.
"""

import os
import statistics
import sys

import helion

from experiments.benchmarks.helion_timing import one_search_by_smarttune, time_configs, time_tuning
from experiments.kernels.helion import SMALL_PROBLEMS, HelionProblem
from experiments.processes import empty_caches
from experiments.reporting import make_parser, print_header, print_row, require_gpu

ROUNDS = 300


def tune(problem: HelionProblem, *, overlap: bool, seed: int) -> tuple[helion.Config, float]:
    with empty_caches(), one_search_by_smarttune():
        os.environ["HELION_AUTOTUNE_OVERLAP_COMPILATION"] = str(int(overlap))
        winner, seconds = time_tuning(problem, autotune_random_seed=seed)
    print(f"{problem.function.__name__}, {overlap=}, {seed=}: {seconds:.1f} s", file=sys.stderr)
    return winner, seconds


def measure(name: str, repeats: int) -> None:
    problem = SMALL_PROBLEMS[name]
    arms = True, False
    runs = {(arm, seed): tune(problem, overlap=arm, seed=seed) for seed in range(repeats) for arm in arms}
    with empty_caches():
        times = time_configs(problem, {run: winner for run, (winner, _) in runs.items()}, ROUNDS)
    by_arm = [[times[arm, seed] for seed in range(repeats)] for arm in arms]
    on, off = map(statistics.geometric_mean, by_arm)
    noise = max(max(each) / min(each) - 1 for each in by_arm)
    seconds = (statistics.median(runs[arm, seed][1] for seed in range(repeats)) for arm in arms)
    cells = [name, *(f"{each:.1f}" for each in seconds), *(f"{1e3 * ms:.2f}" for ms in (times["default"], on, off))]
    print_row(*cells, f"{on / off - 1:+.1%}", f"{noise:.1%}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--kernels", nargs="+", choices=SMALL_PROBLEMS, default=list(SMALL_PROBLEMS))
    parser.add_argument("--repeats", type=int, default=3, help="searches with overlap, and as many without")
    options = parser.parse_args()
    if options.repeats < 2:
        parser.error("--repeats must be at least 2")
    require_gpu()
    headings = ["Tuning, on (s)", "Tuning, off (s)", "Default (us)", "Winner, on (us)", "Winner, off (us)"]
    print_header("Kernel", *headings, "Difference", "Noise")
    for name in options.kernels:
        measure(name, options.repeats)


if __name__ == "__main__":
    main()
