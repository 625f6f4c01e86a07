"""`optimize` and fla's first call, in this checkout and in another, in turns on one GPU from empty caches.

    git worktree add ../release COMMIT && pip install fla-core
    python -m experiments.release_benchmark ../release [--runs 4] [--only optimize]

A search's length varies with its seed and with the timings, so each process of `optimize` runs several.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent.parent
PAIR = [("matmul", (2048, 2048, 2048)), ("attention", (32, 1024))]
SEARCHES = 7


def empty_caches(folder: Path) -> None:
    os.environ |= {"TRITON_CACHE_DIR": str(folder / "triton"), "SMARTTUNE_DIR": str(folder / "smarttune")}


def measure_optimize(run: int, folder: Path) -> None:
    import smarttune
    from experiments.kernels import PROBLEMS

    for turn in range(SEARCHES):
        name, shape = PAIR[(run + turn) % 2]
        problem = PROBLEMS[name]
        launch = problem.launch(shape, "cuda")
        empty_caches(folder / str(turn))
        options: dict[str, Any] = {"kwargs": launch.fixed, "space": problem.space, "constraint": problem.allowed}
        began = time.perf_counter()
        result = smarttune.optimize(problem.kernel, launch.args, launch.grid, seed=run * SEARCHES + turn, **options)
        job = f"`optimize`, {name}, warm workers" if turn else "`optimize`, a process's first kernel"
        row = {"job": job, "seconds": time.perf_counter() - began, "ms": result.best_ms, "phases": result.breakdown}
        print(json.dumps(row), flush=True)


def measure_fla(run: int, folder: Path) -> None:
    import smarttune
    from experiments.fla_benchmark import make_calls, seconds

    empty_caches(folder)
    smarttune.install()
    print(json.dumps({"job": "fla's first call", "seconds": seconds(make_calls("chunk_gated_delta_rule")[0])}))


JOBS = {"optimize": measure_optimize, "fla": measure_fla}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--runs", type=int, default=4, help="processes for each job and checkout")
    parser.add_argument("--only", choices=JOBS)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        sys.path.insert(0, str(options.other))
        with tempfile.TemporaryDirectory() as folder:
            return JOBS[options.only](options.runs, Path(folder))
    checkouts = HERE, options.other.resolve()
    times: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    for job in [options.only] if options.only else JOBS:
        for run in range(options.runs):
            for checkout in checkouts[:: (-1) ** run]:
                command = [sys.executable, __file__, str(checkout), "--child", "--only", job, "--runs", str(run)]
                lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
                for row in (json.loads(line) for line in lines if line.startswith("{")):
                    print(checkout.name, json.dumps(row), file=sys.stderr, flush=True)
                    times[row["job"]][checkout].append(row["seconds"])
    print("| Mean seconds (standard error) | Runs | This checkout | The other | Ratio |\n|---|---|---|---|---|")
    for job, found in times.items():
        ours, theirs = (found[checkout] for checkout in checkouts)
        ratio = statistics.fmean(ours) / statistics.fmean(theirs)
        print(f"| {job} | {len(ours)} | {with_error(ours)} | {with_error(theirs)} | {ratio:.3f} |")
    return None


def with_error(times: list[float]) -> str:
    error = statistics.stdev(times) / len(times) ** 0.5 if len(times) > 1 else float("nan")
    return f"{statistics.fmean(times):.2f} ({error:.2f})"


if __name__ == "__main__":
    main()
