"""Score the search on the replay clock: beside Helion's, with parts taken out, and on unfair landscapes.

    python -m experiments.benchmarks.replay [--hub FOLDER] [--seeds 5]

The sampler's real time counts on that clock, so run it on an idle machine.
"""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean

from experiments.landscapes import FOLDER, on_a_slow_host, recorded, with_costly_winners
from experiments.landscapes.ablations import THOROUGH, VARIANTS, WHOLE
from experiments.reporting import make_parser, print_header, print_row
from smarttune.api.replay import Run
from smarttune.calls.landscape import Landscape

Scored = list[tuple[Landscape, Run]]
# A run on these ends either near the optimum or far from it, so their mean needs many seeds.
HUB_SEEDS_PER_SEED = 20
# No constant of the sampler was chosen on these. Of the last one's 161 shapes, every 14th is used.
HELD_OUT = dict.fromkeys(sorted((FOLDER.parent / "held_out").glob("*.csv")), 1)
HELD_OUT[FOLDER.parent / "matmul_shapes.csv"] = 14


def cold_runs(landscapes: Iterable[Landscape], seeds: int, variant: str = WHOLE) -> Scored:
    return [(each, run) for each in landscapes for seed in range(seeds) for run in VARIANTS[variant](each).runs(seed)]


def further(runs: Scored) -> Scored:
    return [(landscape, run) for landscape, run in runs if run.shape != landscape.shapes[0]]


def pairs(runs: Scored) -> list[tuple[float, float]]:
    return [(run.seconds, run.slowdown) for _, run in runs]


def helion_pairs(landscapes: Iterable[Landscape]) -> list[tuple[float, float]]:
    wanted = {(each.name, shape, "helion_full") for each in landscapes for shape in each.shapes}
    with (FOLDER.parent / "peers.csv").open() as file:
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
    landscapes = [recorded(path) for path in sorted(FOLDER.glob("*.csv"))]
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


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5, help=f"{HUB_SEEDS_PER_SEED} times as many for hub_ files")
    parser.add_argument("--hub", type=Path, metavar="FOLDER", help="where the hub_*.csv landscapes are")
    options = parser.parse_args()
    hub = [recorded(path) for path in sorted(options.hub.glob("hub_*.csv"))] if options.hub else []
    if options.hub and not hub:
        parser.error(f"no landscapes in {options.hub}")
    print_header("", "Runs", "Seconds", "Slowdown", "Worst", "Within 2%")
    score_triton_kernels(options.seeds)
    if hub:
        score_both_efforts("hub", hub, HUB_SEEDS_PER_SEED * options.seeds)
        print_scores("hub: Helion, full", helion_pairs(hub))
    for path, step in HELD_OUT.items():
        landscape = recorded(path)
        score_both_efforts(path.stem, [replace(landscape, shapes=landscape.shapes[::step])], options.seeds)


if __name__ == "__main__":
    main()
