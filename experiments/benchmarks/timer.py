"""Hold smarttune's timer against a CUDA graph that launches each config over rotating inputs.

    python -m experiments.benchmarks.timer [--beside CHECKOUT]

The kernels' configs differ in their eviction policies, among other things, and each space's first config is the
baseline. The error is the standard deviation of the timer's difference from the graph, as a share of the best time,
over the configs that are within 15% of the best.
"""

import functools
import itertools
import statistics
from pathlib import Path
from typing import Any

import smarttune
from experiments.kernels.evicting import EVICTING_PROBLEMS
from experiments.processes import checkouts, empty_caches, in_new_process, new_store
from experiments.reporting import make_parser, print_header, print_row, require_gpu
from experiments.timing import rotating, time_over_rotating_inputs

CASES = [(name, shape) for name, problem in EVICTING_PROBLEMS.items() for shape in problem.shapes]
NEAR_THE_BEST = 1.15


def configs_of(name: str) -> list[dict[str, Any]]:
    space = EVICTING_PROBLEMS[name].space
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]


def tune(name: str, shape: tuple[int, ...]) -> tuple[list[float | None], int]:
    """Each config's milliseconds in the finals, and the winner's place among the configs."""
    problem = EVICTING_PROBLEMS[name]
    launch = problem.launch(shape, "cuda")
    configs = configs_of(name)
    options: dict[str, Any] = {"space": problem.space, "baseline": configs[0], "top_k": len(configs)}
    new_store()
    result = smarttune.optimize(problem.kernel, launch.args, launch.grid, kwargs=launch.fixed, **options)

    def place_of(config: dict[str, Any]) -> int:
        return configs.index({parameter: config[parameter] for parameter in problem.space})

    times = {place_of(trial.config): trial.final_ms for trial in result.trials}
    return [times.get(place) for place in range(len(configs))], place_of(result.best_config.all_kwargs())


def tune_all() -> list[tuple[list[float | None], int]]:
    return [tune(name, shape) for name, shape in CASES]


def time_in_graphs(name: str, shape: tuple[int, ...]) -> list[float]:
    problem = EVICTING_PROBLEMS[name]
    launches = rotating(lambda: problem.launch(shape, "cuda"), lambda launch: launch.args)
    calls = [functools.partial(problem.kernel[each.grid], *each.args, **each.fixed) for each in launches]
    return time_over_rotating_inputs([[functools.partial(call, **each) for call in calls] for each in configs_of(name)])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="also measure this checkout of smarttune")
    options = parser.parse_args()
    require_gpu()
    with empty_caches():
        tuned = {label: in_new_process(tune_all, checkout=path) for label, path in checkouts(options.beside).items()}
        in_graphs = [time_in_graphs(name, shape) for name, shape in CASES]
    print_header("Kernel", "Timer", "Baseline (us)", "In the graph", "Error", "The winner's gain", "In the graph")
    for label, results in tuned.items():
        errors = []
        for (name, shape), (times, winner), truth in zip(CASES, results, in_graphs, strict=True):
            best = min(truth)
            gaps = [ms - true for ms, true in zip(times, truth, strict=True) if ms and true <= NEAR_THE_BEST * best]
            errors.append(statistics.pstdev(gaps) / best)
            baselines = (f"{1e3 * each[0]:.1f}" for each in (times, truth))
            gains = (f"{1 - each[winner] / each[0]:.1%}" if winner else "none" for each in (times, truth))
            print_row(f"{name} {'x'.join(map(str, shape))}", label, *baselines, f"{errors[-1]:.1%}", *gains)
        print_row("mean", label, "", "", f"{statistics.fmean(errors):.1%}", "", "")


if __name__ == "__main__":
    main()
