"""Score the search on the replay clock: against its goals and Helion, with parts taken out, and on unfair landscapes.

    python -m experiments.benchmarks.replay [--hub FOLDER] [--plot docs/images/replay.png]

The sampler's real time counts on that clock, so run it on an idle machine.
"""

import argparse
import csv
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np

from experiments.landscapes import FOLDER, on_a_slow_host, recorded, with_costly_winners
from experiments.landscapes.ablations import THOROUGH, VARIANTS, WHOLE
from models.train import OBSERVATIONS, leave_one_kernel_out, read_recordings
from smarttune.api.replay import Run
from smarttune.calls.landscape import Landscape

Scored = list[tuple[Landscape, Run]]
# A run on these ends either near the optimum or far from it, so their mean needs many seeds.
HUB_SEEDS_PER_SEED = 20
# No constant of the search was chosen on these. Of the last one's 161 shapes, every 14th is used.
HELD_OUT = dict.fromkeys(sorted((FOLDER.parent / "held_out").glob("*.csv")), 1)
HELD_OUT[FOLDER.parent / "matmul_shapes.csv"] = 14


def cold_runs(landscapes: Iterable[Landscape], seeds: int, variant: str = WHOLE) -> Scored:
    return [(each, run) for each in landscapes for seed in range(seeds) for run in VARIANTS[variant](each).runs(seed)]


def further(runs: Scored) -> Scored:
    return [(landscape, run) for landscape, run in runs if run.shape != landscape.shapes[0]]


def pairs(runs: Scored) -> list[tuple[float, float]]:
    return [(run.seconds, run.slowdown) for _, run in runs]


def helion_pairs(peers: Path, landscapes: Iterable[Landscape]) -> list[tuple[float, float]]:
    wanted = {(each.name, shape, "helion_full") for each in landscapes for shape in each.shapes}
    with peers.open() as file:
        rows = [row for row in csv.DictReader(file) if (row["landscape"], row["shape"], row["peer"]) in wanted]
    return [(float(row["seconds"]), float(row["slowdown"])) for row in rows]


def print_row(name: str, runs: Sequence[tuple[float, float]]) -> None:
    seconds, slowdowns = zip(*runs, strict=True)
    near = fmean(slowdown <= 1.02 for slowdown in slowdowns)
    figures = f"{geometric_mean(seconds):.2f} | {geometric_mean(slowdowns):.3f} | {max(slowdowns):.2f} | {near:.0%}"
    print(f"| {name} | {len(runs)} | {figures} |", flush=True)


def best_so_far(landscape: Landscape, run: Run, times: "np.typing.NDArray[np.float64]") -> list[float]:
    """The true slowdown of the config that the search would name at each time: NaN while it has none."""
    timed = [trial for trial in run.trials if trial.ms and trial.timed_s is not None]
    curve = []
    for now in times:
        known = [trial for trial in timed if (trial.timed_s or 0.0) <= now]
        leader = run.winner if now >= run.seconds else min(known, key=lambda trial: trial.ms or 0.0, default=None)
        curve.append(np.nan if leader is None else landscape.slowdown(leader.config, run.shape))
    return curve


def plot(variants: dict[str, Scored], helion: Sequence[tuple[float, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, times = figure.subplots(), np.geomspace(0.2, 100, 200)

    def mark(runs: Sequence[tuple[float, float]], **style: str) -> None:
        seconds, slowdown = map(geometric_mean, zip(*runs, strict=True))
        axes.plot([seconds], [slowdown], "o", **style)  # type: ignore[arg-type]

    for index, (name, runs) in enumerate(variants.items()):
        curves = np.log([best_so_far(landscape, run, times) for landscape, run in runs])
        axes.plot(times, np.exp(curves.mean(axis=0)), color=f"C{index}", label=name, lw=2.5 if name == WHOLE else 1.2)
        mark(pairs(runs), color=f"C{index}")
    if helion:
        mark(helion, color="black", label="Helion, full")
    axes.set(xscale="log", ylim=(0.995, 1.15), xlabel="tuning time on the replay clock (s)")
    axes.set(ylabel="best time so far / optimum", title="Geometric means over all runs; a dot marks the mean stop")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def print_model_scores() -> None:
    scores = leave_one_kernel_out(read_recordings()).values()
    spearman, auc = fmean(each.spearman for each in scores), fmean(each.auc for each in scores)
    print(f"The prior on an unseen kernel: Spearman {spearman:.3f}, AUC for the slowest tenth {auc:.3f}")
    print(f"Median error after {OBSERVATIONS} observations: at most {max(each.median_error for each in scores):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5, help=f"{HUB_SEEDS_PER_SEED} times as many for hub_ files")
    parser.add_argument("--landscapes", type=Path, default=FOLDER, metavar="FOLDER")
    parser.add_argument("--hub", type=Path, metavar="FOLDER", help="where the hub_*.csv landscapes are")
    parser.add_argument("--peers", type=Path, default=FOLDER.parent / "peers.csv", metavar="FILE")
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    options = parser.parse_args()
    files = {path: recorded(path) for path in sorted(options.landscapes.glob("*.csv")) if path.name[:4] != "hub_"}
    hub_files = {path: recorded(path) for path in sorted(options.hub.glob("hub_*.csv"))} if options.hub else {}
    landscapes, hubs = list(files.values()), list(hub_files.values())
    if not landscapes or (options.hub and not hubs):
        parser.error(f"no landscapes in {options.hub if landscapes else options.landscapes}")
    seeds, helion = range(options.seeds), helion_pairs(options.peers, landscapes)

    print("| | Runs | Seconds | Slowdown | Worst | Within 2% |\n|---|---|---|---|---|---|")
    variants = {}
    for name in VARIANTS:
        variants[name] = cold_runs(landscapes, options.seeds, name)
        print_row(name, pairs(variants[name]))
    if helion:
        print_row("Helion, full", helion)
    others = {"hub": (hub_files, HUB_SEEDS_PER_SEED * options.seeds)} if hubs else {}
    for path, step in HELD_OUT.items():
        others[path.stem] = {path: replace(recorded(path), shapes=recorded(path).shapes[::step])}, options.seeds
    for name, (group, count) in others.items():
        for variant in (WHOLE, THOROUGH):
            print_row(f"{name}: {variant}", pairs(cold_runs(group.values(), count, variant)))
    if theirs := helion_pairs(options.peers, hubs):
        print_row("hub: Helion, full", theirs)
    replay = VARIANTS[WHOLE]
    warm = [(each, run) for each in landscapes for seed in seeds for run in replay(each).runs(seed, warm=True)]
    if further(warm):
        print_row("a further shape, cold", pairs(further(variants[WHOLE])))
        print_row("a further shape, warm", pairs(further(warm)))
    for name, alter in (("a host ten times slower", on_a_slow_host), ("costly winners", with_costly_winners)):
        altered = [(alter(each, shape), shape) for each in landscapes for shape in each.shapes]
        print_row(name, pairs([(each, replay(each).run(shape, seed)) for each, shape in altered for seed in seeds]))
    print()
    print_model_scores()
    if options.plot:
        plot(variants, helion, options.plot)


if __name__ == "__main__":
    main()
