"""Sweep kernels over a server's shapes from empty caches, and compare each winner with the best config known.

    python -m experiments.benchmarks.sweep [--kernels matmul int4_matmul] [--max-configs K] [--beside CHECKOUT]

Each sweep is a new process, and its time includes the workers' start. The matmul has 32 batch sizes, and the other
kernels have the shapes of their landscapes. All winners are then checked, and timed in a CUDA graph over rotating
inputs, in turns with the best configs of the nearest recorded shape.

The matmul's sweep from the command line:

    smarttune sweep experiments.benchmarks.sweep:launch experiments/benchmarks/server_shapes.csv
"""

import csv
import functools
from pathlib import Path
from statistics import fmean
from typing import Any

import smarttune
from experiments.benchmarks.optimize import (
    ALL_PROBLEMS,
    MODELS,
    Case,
    Config,
    compile_together,
    recorded_best,
    slowdowns,
)
from experiments.kernels import check_output
from experiments.kernels.serving import SERVING_PROBLEMS
from experiments.processes import checkouts, empty_caches, in_new_process
from experiments.reporting import log, make_parser, print_header, print_row, require_gpu


@functools.cache
def tuned(name: str) -> Any:
    problem = ALL_PROBLEMS[name]
    key = problem.kernel.arg_names[:2]
    return smarttune.autotune(space=problem.space, key=key, constraint=problem.allowed)(problem.kernel)


def launch_kernel(name: str, device: str, **sizes: int) -> None:
    call = ALL_PROBLEMS[name].launch(tuple(sizes.values()), device)
    tuned(name)[call.grid](*call.args, **call.fixed)
    check_output(call)


def launch(M: int, N: int, K: int, device: str) -> None:
    launch_kernel("matmul", device, M=M, N=N, K=K)


def shapes_of(name: str) -> list[tuple[int, ...]]:
    if name != "matmul":
        return list(ALL_PROBLEMS[name].shapes)
    with Path(__file__).with_name("server_shapes.csv").open() as file:
        return [tuple(map(int, row.values())) for row in csv.DictReader(file)]


def sweep(name: str, options: dict[str, Any]) -> dict[str, Any]:
    rows = [{f"size{at}": size for at, size in enumerate(shape)} for shape in shapes_of(name)]
    with empty_caches():
        result = smarttune.sweep(lambda device, **sizes: launch_kernel(name, device, **sizes), rows, **options)
    if result.failed:
        raise SystemExit(str(result))
    winners = [row.winners[0] for row in result.rows]
    configs = [{parameter: each.config[parameter] for parameter in ALL_PROBLEMS[name].space} for each in winners]
    return {"seconds": result.seconds, "trials": sum(each.tried for each in winners), "winners": configs}


def references(name: str, shape: tuple[int, ...]) -> list[Config]:
    """For the matmul, those of the next recorded batch size up."""
    if name != "matmul":
        return recorded_best(name, shape)
    path = MODELS / "matmul_shapes.csv"
    columns = (column[3:] for column in path.read_text().partition("\n")[0].split(",") if column.startswith("ms@"))
    recorded = (tuple(map(int, column.split("x"))) for column in columns)
    return recorded_best(name, min(each for each in recorded if each[1:] == shape[1:] and each >= shape), path)


def slowdowns_of(name: str, sweeps: dict[str, dict[str, Any]]) -> dict[str, list[float]]:
    cases = []
    for at, shape in enumerate(shapes_of(name)):
        configs = references(name, shape) + [each["winners"][at] for each in sweeps.values()]
        cases.append(Case(name, shape, [config for at, config in enumerate(configs) if config not in configs[:at]]))
    found: dict[str, list[float]] = {label: [] for label in sweeps}
    with empty_caches():
        compile_together(cases)
        for at, case in enumerate(cases):
            ratios = slowdowns(case)
            for label, each in sweeps.items():
                found[label].append(ratios[case.configs.index(each["winners"][at])][0])
    return found


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--kernels", nargs="+", choices=["matmul", *SERVING_PROBLEMS], default=["matmul"])
    parser.add_argument("--runs", type=int, default=1, help="sweeps of this checkout")
    parser.add_argument("--max-configs", type=int, metavar="K", help="also sweep with this limit")
    parser.add_argument("--ngpus", type=int)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="also measure this checkout of smarttune")
    options = parser.parse_args()
    require_gpu()
    print_header("Kernel", "Sweep", "Seconds", "Trials", "Distinct winners", "Mean slowdown", "Worst")
    for name in options.kernels:
        sweeps = {}
        for label, path in checkouts(options.beside).items():
            for run in range(1 if path else options.runs):
                sweeps[f"{label} {run + 1}"] = in_new_process(sweep, name, {"ngpus": options.ngpus}, checkout=path)
        if options.max_configs:
            sweeps["limited"] = in_new_process(
                sweep, name, {"ngpus": options.ngpus, "max_configs": options.max_configs}
            )
        log(sweeps)
        for label, ratios in slowdowns_of(name, sweeps).items():
            each = sweeps[label]
            log({"sweep": label, "slowdowns": [round(ratio, 2) for ratio in ratios]})
            counts = each["trials"], len({str(config) for config in each["winners"]})
            print_row(name, label, f"{each['seconds']:.1f}", *counts, f"{fmean(ratios):.3f}", f"{max(ratios):.3f}")


if __name__ == "__main__":
    main()
