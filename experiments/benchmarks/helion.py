"""Tune five Helion kernels from empty caches with smarttune, and compare with the recorded runs of Helion's own tuner.

    python -m experiments.benchmarks.helion --record full --kernels matmul    # three to eleven minutes for each kernel
    python -m experiments.benchmarks.helion [--kernels matmul softmax]

Each tuner and kernel gets a new process. All winners and Helion's untuned default are then timed again, each in a
CUDA graph over rotating inputs.
"""

import importlib.metadata
import json
from pathlib import Path
from typing import Any

import helion

from experiments.benchmarks.helion_timing import one_search_by_smarttune, time_configs_in_series, time_tuning
from experiments.kernels.helion import HELION_PROBLEMS
from experiments.processes import empty_caches, in_new_process
from experiments.reporting import after_each_search, host, log, make_parser, print_header, print_row, require_gpu

# Helion's own winners and tuning times, by kernel and effort.
RECORDED = Path(__file__).with_name("helion_runs.json")


def recorded() -> dict[str, dict[str, Any]]:
    return dict(json.loads(RECORDED.read_text()))


def tune_with_helion(name: str, effort: str) -> dict[str, Any]:
    winner, seconds = time_tuning(HELION_PROBLEMS[name], autotune_effort=effort)
    version = importlib.metadata.version("helion")
    return {"seconds": seconds, "config": winner.to_json(), "host": f"{host()}, Helion {version}"}


def tune_with_smarttune(name: str) -> tuple[float, dict[str, float]]:
    """The seconds of the search, and the milliseconds of its winner, Helion's winners and the default."""
    problem = HELION_PROBLEMS[name]
    with one_search_by_smarttune(), after_each_search():
        winner, seconds = time_tuning(problem, autotune_effort="full")
    log({"kernel": name, "winner": json.loads(winner.to_json())})
    theirs = {effort: helion.Config.from_json(run["config"]) for effort, run in recorded().get(name, {}).items()}
    return seconds, time_configs_in_series(problem, {"smarttune": winner, **theirs})


def compare(name: str) -> None:
    seconds, times = in_new_process(tune_with_smarttune, name)
    runs = {"default": {"seconds": 0.0}, "smarttune": {"seconds": seconds}, **recorded().get(name, {})}
    for tuner, ms in times.items():
        print_row(name, tuner, f"{runs[tuner]['seconds']:.1f}", f"{1e3 * ms:.2f}", runs[tuner].get("host", "this host"))


def record(name: str, effort: str) -> None:
    runs = recorded()
    runs.setdefault(name, {})[effort] = in_new_process(tune_with_helion, name, effort)
    RECORDED.write_text(json.dumps(runs, indent=1) + "\n")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--kernels", nargs="+", choices=HELION_PROBLEMS, default=list(HELION_PROBLEMS))
    parser.add_argument("--record", choices=("full", "quick"), help=f"run Helion's own tuner, into {RECORDED.name}")
    options = parser.parse_args()
    require_gpu()
    print_header("Kernel", "Tuner", "Tuning (s)", "Winner (us)", "Tuned on")
    for name in options.kernels:
        if options.record:
            with empty_caches():
                record(name, options.record)
        with empty_caches():
            compare(name)


if __name__ == "__main__":
    main()
