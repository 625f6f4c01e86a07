"""Tune four Helion kernels from empty caches with smarttune, and compare with the recorded runs of Helion's own tuner.

    python -m experiments.benchmarks.helion --record full --kernels matmul    # three to eleven minutes for each kernel
    python -m experiments.benchmarks.helion [--kernels matmul softmax]

Each tuner and kernel gets a new process. All winners and Helion's untuned default are then timed again, in turns.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import helion
import torch

from experiments.benchmarks.helion_timing import host, one_search_by_smarttune, time_configs, time_tuning
from experiments.kernels.helion import HELION_PROBLEMS
from experiments.processes import run_part
from smarttune.engine.events import Listener
from smarttune.engine.session import SESSION

# Helion's own winners and tuning times, by kernel and effort.
RECORDED = Path(__file__).with_name("helion_runs.json")
ROUNDS = 200


def tune(name: str, tuner: str) -> dict[str, Any]:
    def log_search(phases: Any, result: Any) -> None:
        counts = Counter(str(trial.status) for trial in result.trials) if result else {}
        print(json.dumps({"kernel": name, "trials": counts, **phases}), file=sys.stderr)

    problem = HELION_PROBLEMS[name]
    if tuner != "smarttune":
        winner, seconds = time_tuning(problem, autotune_effort=tuner)
        return {"seconds": seconds, "config": winner.to_json(), "host": host()}
    with one_search_by_smarttune(), SESSION.listening(Listener(on_search=log_search)):
        winner, seconds = time_tuning(problem, autotune_effort="full")
    theirs = {effort: helion.Config.from_json(each["config"]) for effort, each in recorded().get(name, {}).items()}
    ms = time_configs(problem, {"smarttune": winner, **theirs}, ROUNDS)
    return {"seconds": seconds, "config": winner.to_json(), "ms": ms}


def recorded() -> dict[str, dict[str, Any]]:
    return dict(json.loads(RECORDED.read_text())) if RECORDED.exists() else {}


def in_new_process(name: str, tuner: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as empty:
        os.environ |= {"HELION_CACHE_DIR": f"{empty}/helion", "TORCHINDUCTOR_CACHE_DIR": f"{empty}/inductor"}
        return run_part(__spec__.name, ["--child", tuner, "--kernels", name], Path(empty))[-1]


def compare(kernels: list[str]) -> None:
    print(f"{host()}\n\n| Kernel | Tuner | Tuning (s) | Winner (us) |\n{'|---' * 4}|", flush=True)
    speedups, slowdowns, against_default, elsewhere = [], [], [], []
    for name in kernels:
        ours = in_new_process(name, "smarttune")
        runs = {"default": {"seconds": 0.0}, "smarttune": ours, **recorded().get(name, {})}
        for tuner, ms in ours["ms"].items():
            print(f"| {name} | {tuner} | {runs[tuner]['seconds']:.1f} | {1e3 * ms:.2f} |", flush=True)
        print(json.dumps({"kernel": name, "winner": json.loads(ours["config"])}), file=sys.stderr)
        against_default.append(ours["ms"]["smarttune"] / ours["ms"]["default"])
        elsewhere += [(name, tuner, run["host"]) for tuner, run in runs.items() if run.get("host", host()) != host()]
        if "full" in runs:
            speedups.append(runs["full"]["seconds"] / ours["seconds"])
            slowdowns.append(ours["ms"]["smarttune"] / ours["ms"]["full"])
    print(f"\nA winner takes at most {max(against_default):.3f} times as long as the default, and the goal is 1.")
    if speedups:
        print(f"Over the {len(speedups)} of {len(kernels)} kernels with a recorded full search:")
        print(f"tuning is {statistics.geometric_mean(speedups):.1f} times as fast, and the goal is 12;")
        print(f"a winner takes at most {max(slowdowns):.3f} times as long as Helion's, and the goal is 1.02.")
    for name, tuner, other in elsewhere:
        print(f"Helion's {tuner} search of {name} was recorded on another host, so it may not compare: {other}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernels", nargs="+", choices=HELION_PROBLEMS, default=list(HELION_PROBLEMS))
    parser.add_argument("--record", choices=("full", "quick"), help=f"run Helion's own tuner, into {RECORDED.name}")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if options.child:
        print(json.dumps(tune(options.kernels[0], options.child)))
    elif options.record:
        for name in options.kernels:
            runs = recorded()
            runs.setdefault(name, {})[options.record] = in_new_process(name, options.record)
            RECORDED.write_text(json.dumps(runs, indent=1) + "\n")
    else:
        compare(options.kernels)


if __name__ == "__main__":
    main()
