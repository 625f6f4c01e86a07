"""Score the search on the replay clock: on recorded and made-up landscapes, with parts taken out, and in sweeps.

    python -m experiments.benchmarks.replay [--parts triton recorded rugged sweeps] [--hub FOLDER ...] [--seeds 5]

The sampler's real time counts on that clock, so run it on an idle machine.
"""

import csv
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean

from experiments.landscapes import FOLDER, on_a_slow_host, recorded, with_costly_winners
from experiments.landscapes.ablations import THOROUGH, VARIANTS, WHOLE
from experiments.landscapes.rugged import KINDS, rugged
from experiments.reporting import make_parser, print_header, print_row
from smarttune.api.replay import Run
from smarttune.calls.landscape import Landscape

Scored = list[tuple[Landscape, Run]]
# A run on these ends either near the optimum or far from it, so their mean needs many seeds.
HUB_SEEDS_PER_SEED = 10
MODELS = FOLDER.parent
# Constants were chosen on the rugged landscapes of the seeds below 10, and never on these.
RUGGED_SEEDS = range(100, 110)
MAX_CONFIGS = 8


def recorded_in(folder: Path, pattern: str = "*.csv") -> list[Landscape]:
    return [recorded(path) for path in sorted(folder.glob(pattern))]


def cold_runs(landscapes: Iterable[Landscape], seeds: int, variant: str = WHOLE) -> Scored:
    return [(each, run) for each in landscapes for seed in range(seeds) for run in VARIANTS[variant](each).runs(seed)]


def further(runs: Scored) -> Scored:
    return [(landscape, run) for landscape, run in runs if run.shape != landscape.shapes[0]]


def pairs(runs: Scored) -> list[tuple[float, float]]:
    return [(run.seconds, run.slowdown) for _, run in runs]


def helion_pairs(landscapes: Iterable[Landscape]) -> list[tuple[float, float]]:
    wanted = {(each.name, shape, "helion_full") for each in landscapes for shape in each.shapes}
    with (MODELS / "peers.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if (row["landscape"], row["shape"], row["peer"]) in wanted]
    return [(float(row["seconds"]), float(row["slowdown"])) for row in rows]


def print_scores(name: str, runs: Sequence[tuple[float, float]]) -> None:
    seconds, slowdowns = zip(*runs, strict=True)
    near = fmean(slowdown <= 1.02 for slowdown in slowdowns)
    means = f"{geometric_mean(seconds):.2f}", f"{geometric_mean(slowdowns):.3f}"
    print_row(name, len(runs), *means, f"{max(slowdowns):.2f}", f"{near:.0%}")


def score_both_efforts(name: str, landscapes: list[Landscape], seeds: int) -> None:
    for variant in (WHOLE, THOROUGH):
        print_scores(f"{name}: {variant}", pairs(cold_runs(landscapes, seeds, variant)))


def score_triton_kernels(seeds: int) -> None:
    landscapes = recorded_in(FOLDER)
    cold = {}
    for name in VARIANTS:
        cold[name] = cold_runs(landscapes, seeds, name)
        print_scores(name, pairs(cold[name]))
    print_scores("Helion, full", helion_pairs(landscapes))
    replay = VARIANTS[WHOLE]
    warm = [(each, run) for each in landscapes for seed in range(seeds) for run in replay(each).runs(seed, warm=True)]
    print_scores("a further shape, cold", pairs(further(cold[WHOLE])))
    print_scores("a further shape, warm", pairs(further(warm)))
    for name, alter in (("a host ten times slower", on_a_slow_host), ("costly winners", with_costly_winners)):
        altered = [(alter(each, shape), shape) for each in landscapes for shape in each.shapes]
        runs = [(each, replay(each).run(shape, seed)) for each, shape in altered for seed in range(seeds)]
        print_scores(name, pairs(runs))


def score_recorded(seeds: int) -> None:
    for folder in ("held_out", "serving"):
        score_both_efforts(folder, recorded_in(MODELS / folder), seeds)


def score_rugged(seeds: int) -> None:
    score_both_efforts("rugged", [rugged(kind, seed) for kind in KINDS for seed in RUGGED_SEEDS], seeds)


def score_sweeps(seeds: int) -> None:
    """A run is one shape, with the seconds of its whole sweep."""

    def score(name: str, sweeps: Iterable[list[Run]], total: Callable[[Iterable[float]], float]) -> None:
        print_scores(name, [(total(each.seconds for each in runs), run.slowdown) for runs in sweeps for run in runs])

    for name, landscapes, limits in (
        ("serving", recorded_in(MODELS / "serving"), []),
        ("matmul_shapes", [recorded(MODELS / "matmul_shapes.csv")], [MAX_CONFIGS]),
    ):
        replays = [(VARIANTS[WHOLE](each), seed) for each in landscapes for seed in range(seeds)]
        score(f"{name}: in turn", (each.sweep(each.landscape.shapes, seed) for each, seed in replays), sum)
        score(f"{name}: together", (each.together(seed) for each, seed in replays), max)
        for limit in limits:
            score(f"{name}: {limit} configs", (each.together(seed, limit) for each, seed in replays), max)


PARTS = {"triton": score_triton_kernels, "recorded": score_recorded, "rugged": score_rugged, "sweeps": score_sweeps}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=5, help=f"{HUB_SEEDS_PER_SEED} times as many for hub_ files")
    parser.add_argument("--hub", type=Path, nargs="+", default=[], metavar="FOLDER", help="folders of hub_*.csv files")
    options = parser.parse_args()
    hubs = {folder: recorded_in(folder, "hub_*.csv") for folder in options.hub}
    for folder, landscapes in hubs.items():
        if not landscapes:
            parser.error(f"no landscapes in {folder}")
    print_header("", "Runs", "Seconds", "Slowdown", "Worst", "Within 2%")
    for part in options.parts:
        PARTS[part](options.seeds)
    for folder, landscapes in hubs.items():
        score_both_efforts(folder.name, landscapes, HUB_SEEDS_PER_SEED * options.seeds)
        if theirs := helion_pairs(landscapes):
            print_scores(f"{folder.name}: Helion, full", theirs)


if __name__ == "__main__":
    main()
