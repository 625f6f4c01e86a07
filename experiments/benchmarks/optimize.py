"""Time `optimize` on twelve large spaces from empty caches, and compare each winner with the best config known.

    python -m experiments.benchmarks.optimize [--runs 3] [--kernels matmul attention] [--beside CHECKOUT]

Each run is a new process. It tunes the first kernel once as the workers start, and then every kernel with warm workers.
All winners are then checked, and timed in turns with the three best configs of the kernel's recorded landscape: in a
CUDA graph over rotating inputs, and as single launches after a write over the L2 cache, as Triton's `do_bench` does.
"""

import csv
import functools
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

import smarttune
from experiments.kernels import PROBLEMS, check_output
from experiments.kernels.hard import HARD_PROBLEMS
from experiments.kernels.serving import SERVING_PROBLEMS
from experiments.processes import checkouts, empty_caches, fork_servers, in_new_process, workers
from experiments.reporting import log_result, make_parser, print_header, print_row, require_gpu
from experiments.timing import rotating, time_in_turns, time_over_rotating_inputs

Config = dict[str, int]
Measured = dict[str, Any]
MODELS = Path(__file__).parents[2] / "models"
ALL_PROBLEMS = PROBLEMS | HARD_PROBLEMS | SERVING_PROBLEMS
SHAPES = {
    "matmul": (2048, 2048, 2048),
    "attention": (32, 1024),
    "layernorm": (4096, 4096),
    "softmax": (4096, 1024),
    "tma_matmul": (2048, 2048, 2048),
    "attention_backward": (32, 1024, 64),
    **{name: problem.shapes[0] for name, problem in SERVING_PROBLEMS.items()},
}
# Workers that were killed at a search's end start again, which would slow whatever is measured next.
SETTLE_SECONDS = 0.5
REFERENCES = 3
ROUNDS = 100


class Case(NamedTuple):
    """Configs to compare at one shape of a kernel."""

    name: str
    shape: tuple[int, ...]
    configs: list[Config]


def recorded_best(name: str, shape: tuple[int, ...], path: Path | None = None) -> list[Config]:
    folders = "landscapes", "held_out", "serving"
    path = path or next(path for folder in folders for path in MODELS.glob(f"{folder}/{name}.csv"))
    column = "ms@" + "x".join(map(str, shape))
    with path.open() as file:
        valid = [row for row in csv.DictReader(file) if row["status"] == "ok" and row[column]]
    fastest = sorted(valid, key=lambda row: float(row[column]))[:REFERENCES]
    return [{parameter: int(row[parameter]) for parameter in ALL_PROBLEMS[name].space} for row in fastest]


def tune(name: str, seed: int) -> Measured:
    problem = ALL_PROBLEMS[name]
    launch = problem.launch(SHAPES[name], "cuda")
    options: dict[str, Any] = {"kwargs": launch.fixed, "space": problem.space, "constraint": problem.allowed}
    with empty_caches():
        free_bytes = torch.cuda.mem_get_info()[0]
        began = time.perf_counter()
        result = smarttune.optimize(problem.kernel, launch.args, launch.grid, seed=seed, **options)
        seconds = time.perf_counter() - began
        log_result(result)
        time.sleep(SETTLE_SECONDS)
        winner = result.best_config.all_kwargs()
        return {
            "seconds": seconds,
            "trials": len(result.trials),
            "gpu_mib": (free_bytes - torch.cuda.mem_get_info()[0]) / 2**20,
            # PSS splits shared libraries among the processes that map them.
            "host_mib": sum(each.memory_full_info().pss for each in workers() + fork_servers()) / 2**20,
            "winner": {parameter: winner[parameter] for parameter in problem.space},
        }


def one_run(names: list[str], run: int) -> list[Measured]:
    return [tune(name, 100 * turn + run) for turn, name in enumerate([names[0], *names])]


def compile_together(cases: list[Case]) -> None:
    launches = [ALL_PROBLEMS[case.name].launch(case.shape, "cuda") for case in cases]

    def launch_all() -> None:
        for case, launch in zip(cases, launches, strict=True):
            for config in case.configs:
                ALL_PROBLEMS[case.name].kernel[launch.grid](*launch.args, **launch.fixed, **config)

    smarttune.warmup(launch_all)


def slowdowns(case: Case) -> list[tuple[float, float]]:
    """Check the configs. Gives each one's time over the least of them, in a graph and as a single launch."""
    problem = ALL_PROBLEMS[case.name]
    launches = rotating(lambda: problem.launch(case.shape, "cuda"), lambda launch: launch.args)
    calls = [functools.partial(problem.kernel[each.grid], *each.args, **each.fixed) for each in launches]
    series = [[functools.partial(call, **config) for call in calls] for config in case.configs]
    for first, *_ in series:
        launches[0].out.zero_()
        first()
        check_output(launches[0])
    in_graph = time_over_rotating_inputs(series)
    alone = time_in_turns([first for first, *_ in series], ROUNDS)
    return [(first / min(in_graph), second / min(alone)) for first, second in zip(in_graph, alone, strict=True)]


def add_slowdowns(searches: dict[str, list[Measured]]) -> None:
    configs = {name: recorded_best(name, SHAPES[name]) for name in searches}
    for name, own in searches.items():
        for search in own:
            if search["winner"] not in configs[name]:
                configs[name].append(search["winner"])
    with empty_caches():
        cases = {name: Case(name, SHAPES[name], configs[name]) for name in searches}
        compile_together(list(cases.values()))
        for name, own in searches.items():
            found = slowdowns(cases[name])
            for search in own:
                search["in_graph"], search["alone"] = found[configs[name].index(search["winner"])]


def print_means(name: str, label: str, searches: list[Measured]) -> None:
    seconds, trials, *ratios = ([each[key] for each in searches] for key in ("seconds", "trials", "in_graph", "alone"))
    cells = (f"{fmean(each):.3f} ({max(each):.3f})" for each in ratios)
    print_row(name, label, f"{fmean(seconds):.2f}", f"{fmean(trials):.0f}", *cells)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--kernels", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="also measure this checkout of smarttune")
    options = parser.parse_args()
    require_gpu()
    paths = checkouts(options.beside)
    runs: dict[str, list[list[Measured]]] = {label: [] for label in paths}
    for run in range(options.runs):
        for label, path in paths.items():
            runs[label].append(in_new_process(one_run, options.kernels, run, checkout=path))
    searches: dict[str, list[Measured]] = {name: [] for name in options.kernels}
    for each in (each for own in runs.values() for each in own):
        for name, search in zip([options.kernels[0], *options.kernels], each, strict=True):
            searches[name].append(search)
    add_slowdowns(searches)

    print_header("Kernel", "Checkout", "Mean seconds", "Configs tried", "Slowdown in a graph (worst)", "Alone (worst)")
    for turn, name in enumerate([f"{options.kernels[0]}, as the workers start", *options.kernels]):
        for label, own in runs.items():
            print_means(name, label, [each[turn] for each in own])
    warm = {label: [search for each in own for search in each[1:]] for label, own in runs.items()}
    for label, own_searches in warm.items():
        print_means("all, with warm workers", label, own_searches)
    if options.beside:
        ours, theirs = (sum(search["seconds"] for search in own) for own in warm.values())
        print(f"\nThis checkout tunes {theirs / ours:.2f} times as fast as the other.")
    first = runs["this"][0][0]
    print(f"\nThe workers hold {first['host_mib']:.0f} MiB on the host, and {first['gpu_mib']:.0f} MiB on the GPU.")


if __name__ == "__main__":
    main()
