"""Tune on a GPU from empty caches with default settings, and compare each winner with the landscape's best config.

    python -m experiments.benchmarks.optimize [--runs 5] [--pair matmul@2048x2048x2048 attention@32x1024]

Each run is a new process that tunes both kernels, in either order, so that each is measured as the first kernel of a
process, with the workers' start, and as the next.
"""

import argparse
import csv
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from experiments.processes import fork_servers, run_part, workers

LANDSCAPES = Path(__file__).parents[2] / "models" / "landscapes"
PAIR = ["matmul@2048x2048x2048", "attention@32x1024"]


def recorded_best(name: str, shape: str) -> dict[str, int]:
    with (LANDSCAPES / f"{name}.csv").open() as file:
        best = min(
            (row for row in csv.DictReader(file) if row["status"] == "ok"), key=lambda row: float(row[f"ms@{shape}"])
        )
    return {column: int(best[column]) for column in list(best)[: list(best).index("status")]}


def time_side_by_side(kernel: Any, launch: Any, configs: list[dict[str, Any]]) -> list[float]:
    """With Triton's timer, not smarttune's, and in turns."""
    from triton.testing import do_bench

    def once(config: dict[str, Any]) -> float:
        def run() -> None:
            kernel[launch.grid](*launch.args, **launch.fixed, **config)

        return float(do_bench(run, warmup=5, rep=20, return_mode="median"))

    rounds = [[once(config) for config in configs] for _ in range(7)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def workers_memory() -> dict[str, float]:
    """In MiB. PSS splits shared libraries among the processes that map them."""
    sizes = [child.memory_full_info() for child in workers() + fork_servers()]
    rss = statistics.median(size.rss for size in sizes)
    return {"workers": len(sizes), "median_rss": rss / 2**20, "total_pss": sum(size.pss for size in sizes) / 2**20}


def one_process(cases: list[str]) -> None:
    began = time.perf_counter()
    import torch

    import_seconds = time.perf_counter() - began
    import smarttune
    from experiments.kernels import PROBLEMS, check_output

    tuned = []
    for position, case in enumerate(cases):
        name, shape = case.split("@")
        problem = PROBLEMS[name]
        launch = problem.launch(tuple(map(int, shape.split("x"))), "cuda")
        free_before = torch.cuda.mem_get_info()[0]
        began = time.perf_counter()
        result = smarttune.optimize(
            problem.kernel,
            launch.args,
            launch.grid,
            kwargs=launch.fixed,
            space=problem.space,
            constraint=problem.allowed,
        )
        row = {
            "case": case,
            "position": "next" if position else "first",
            "seconds": time.perf_counter() - began,
            "breakdown": result.breakdown,
            "statuses": Counter(str(trial.status) for trial in result.trials),
            "winner": result.best_config.all_kwargs(),
            "best_ms": result.best_ms,
            "import_torch": import_seconds,
            "device": result.device,
            "gpu_mib_kept": (free_before - torch.cuda.mem_get_info()[0]) / 2**20,
        }
        tuned.append((row, problem, launch, recorded_best(name, shape)))
    # Workers that were killed at the search's end are starting again, and would disturb Triton's timer.
    time.sleep(1.5)
    memory = workers_memory()
    for row, problem, launch, recorded in tuned:
        problem.kernel[launch.grid](*launch.args, **launch.fixed, **row["winner"])
        check_output(launch)
        ours, theirs = time_side_by_side(problem.kernel, launch, [row["winner"], recorded])
        print(json.dumps(row | memory | {"winner_ms": ours, "recorded_best_ms": theirs}), flush=True)


def run_in_new_process(cases: list[str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as empty:
        return run_part(__spec__.name, ["--child", "--pair", *cases], Path(empty))


def report(rows: list[dict[str, Any]]) -> None:
    def median(name: str, among: list[dict[str, Any]] = rows) -> float:
        return float(statistics.median(row[name] for row in among))

    phases = list(rows[0]["breakdown"])
    print(f"{rows[0]['device']}, {os.cpu_count()} cores; import torch takes {median('import_torch'):.1f} s\n")
    headings = ["Kernel", "Position", "Seconds (most)", "Configs", "Winner / recorded best (worst)", *phases]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for case, position in sorted({(row["case"], row["position"]) for row in rows}):
        group = [row for row in rows if (row["case"], row["position"]) == (case, position)]
        ratios = [row["winner_ms"] / row["recorded_best_ms"] for row in group]
        cells = [
            case,
            position,
            f"{median('seconds', group):.1f} ({max(row['seconds'] for row in group):.1f})",
            f"{statistics.median(sum(row['statuses'].values()) for row in group):.0f}",
            f"{statistics.median(ratios):.3f} ({max(ratios):.3f})",
            *(f"{median(phase, [row['breakdown'] for row in group]):.2f}" for phase in phases),
        ]
        print(f"| {' | '.join(cells)} |")
    kept = median("gpu_mib_kept", [row for row in rows if row["position"] == "first"])
    print(
        f"\n{median('workers'):.0f} workers: {median('median_rss'):.0f} MiB resident each, "
        f"{median('total_pss'):.0f} MiB in all (PSS); {kept:.0f} MiB on the GPU after a search"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=5, help="processes for each order")
    parser.add_argument("--pair", nargs="+", default=PAIR, metavar="KERNEL@SHAPE")
    parser.add_argument("--out", type=Path, help="a file for every run's figures, as JSON lines")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        one_process(options.pair)
        return
    rows = []
    for _ in range(options.runs):
        for order in (options.pair, options.pair[::-1]):
            rows += run_in_new_process(order)
            if options.out:
                options.out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    report(rows)


if __name__ == "__main__":
    main()
