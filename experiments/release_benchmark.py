"""`optimize`, fla's first call, a known key's launch and replay, in this checkout and in another, from empty caches.

    git worktree add ../release COMMIT && pip install fla-core
    python -m experiments.release_benchmark ../release [--runs 4] [--only optimize]    # replay needs no GPU

A host's compile speed drifts by more than the difference that is sought. So a run keeps one process for each checkout,
the two take turns search by search, and each search is compared with its twin.
"""

import argparse
import contextlib
import io
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

Row = dict[str, Any]
HERE = Path(__file__).resolve().parent.parent
PAIR = [("matmul", (2048, 2048, 2048)), ("attention", (32, 1024))]
SEARCHES = 7
LANDSCAPES = sorted((HERE / "models" / "landscapes").glob("*.csv"))
TURNS = {"optimize": SEARCHES, "fla": 1, "launch": 6, "replay": len(LANDSCAPES)}
READY = "ready for a turn"


def empty_caches(folder: Path) -> None:
    # Nothing of `experiments` may be imported before the child has chosen its checkout.
    from experiments.processes import cache_variables

    os.environ |= cache_variables(folder)


def workers_cpu_seconds() -> float:
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def wait_for_turn() -> None:
    # Workers killed at a search's end are replaced at once, and their start must not slow the other checkout.
    for _ in range(50):
        before = workers_cpu_seconds()
        time.sleep(0.2)
        if abs(workers_cpu_seconds() - before) < 0.05:
            break
    print(READY, flush=True)
    if not sys.stdin.readline():
        sys.exit()


def measure_optimize(run: int, folder: Path) -> Iterator[Row]:
    import smarttune
    from experiments.kernels import PROBLEMS

    for turn in range(SEARCHES):
        name, shape = PAIR[(run + turn) % 2]
        problem = PROBLEMS[name]
        launch = problem.launch(shape, "cuda")
        empty_caches(folder / str(turn))
        options: dict[str, Any] = {"kwargs": launch.fixed, "space": problem.space, "constraint": problem.allowed}
        wait_for_turn()
        began = time.perf_counter()
        result = smarttune.optimize(problem.kernel, launch.args, launch.grid, seed=run * SEARCHES + turn, **options)
        seconds = time.perf_counter() - began
        job = f"{name}, warm workers" if turn else "a process's first kernel"
        yield {
            "jobs": [f"`optimize`, {job}", "`optimize`, all searches"],
            "seconds": seconds,
            "ms": result.best_ms,
            "phases": result.breakdown,
            # These tell a search that tries more configs from a host that compiles more slowly.
            "trials": len(result.trials),
            "median_compile_s": statistics.median(trial.compile_s or 0.0 for trial in result.trials if trial.built),
        }


def measure_fla(run: int, folder: Path) -> Iterator[Row]:
    import smarttune
    from experiments.fla_benchmark import make_calls, seconds

    empty_caches(folder)
    smarttune.install()
    call = make_calls("chunk_gated_delta_rule")[0]
    wait_for_turn()
    yield {"jobs": ["fla's first call"], "seconds": seconds(call)}


def measure_launch(run: int, folder: Path) -> Iterator[Row]:
    """The host's time, on a shape so small that the GPU keeps up."""
    import torch
    import triton

    import smarttune
    from experiments.kernels import PROBLEMS
    from experiments.list_benchmark import CONFIGS, KEY

    empty_caches(folder)
    problem, launch = PROBLEMS["matmul"], PROBLEMS["matmul"].launch((64, 64, 64), "cuda")
    tritons, ours = (make(CONFIGS[:2], KEY)(problem.kernel) for make in (triton.autotune, smarttune.autotune))
    tritons[launch.grid](*launch.args)
    ours.cache = tritons.cache
    smarttune.install()
    for turn in range(TURNS["launch"]):
        tuner, how = (tritons, "`install`") if turn % 2 else (ours, "the decorator")
        wait_for_turn()
        batches = []
        for _ in range(40):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(200):
                tuner[launch.grid](*launch.args)
            batches.append((time.perf_counter() - began) / 200)
        yield {"jobs": [f"a million launches of a known key, under {how}"], "seconds": 1e6 * statistics.median(batches)}


def measure_replay(run: int, folder: Path) -> Iterator[Row]:
    from smarttune.cli import main

    for path in LANDSCAPES:
        wait_for_turn()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(["replay", str(path), "--seeds", "3", "--json"])
        seconds = [json.loads(line)["seconds"] for line in output.getvalue().splitlines()]
        yield {"jobs": ["a search in replay"], "seconds": statistics.geometric_mean(seconds)}


JOBS: dict[str, Callable[[int, Path], Iterator[Row]]] = {
    "optimize": measure_optimize,
    "fla": measure_fla,
    "launch": measure_launch,
    "replay": measure_replay,
}


def serve(job: str, run: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for row in JOBS[job](run, Path(folder)):
            print(json.dumps(row), flush=True)
        # Ending the workers and removing the caches must not fall into the other checkout's turn.
        wait_for_turn()


def rows_until_ready(process: "subprocess.Popen[str]") -> list[Row]:
    assert process.stdout is not None
    rows: list[Row] = []
    for line in process.stdout:
        if line.strip() == READY:
            return rows
        if line.startswith("{"):
            rows.append(json.loads(line))
    raise subprocess.CalledProcessError(process.wait(), process.args)


def take_turns(checkouts: tuple[Path, Path], job: str, run: int) -> Iterator[tuple[Row, Row]]:
    """The two checkouts' rows for each search. Who goes first changes after each pair of kernels, and each run."""
    with contextlib.ExitStack() as stack:
        processes = []
        for checkout in checkouts:
            command = [sys.executable, __file__, str(checkout), "--child", "--only", job, "--runs", str(run)]
            started = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(started))
        for process in processes:
            rows_until_ready(process)
        for turn in range(TURNS[job]):
            rows = {}
            for side in (0, 1)[:: (-1) ** (run + turn // 2)]:
                print(file=processes[side].stdin, flush=True)
                (rows[side],) = rows_until_ready(processes[side])
                print(checkouts[side].name, json.dumps(rows[side]), file=sys.stderr, flush=True)
            yield rows[0], rows[1]


def ratio_with_error(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    """The ratio of the two means, and its standard error, from which whatever slows both of a pair drops out."""
    ours, theirs = (statistics.fmean(side) for side in zip(*pairs, strict=True))
    ratio = ours / theirs
    if len(pairs) < 2:
        return ratio, math.nan
    return ratio, statistics.stdev(a - ratio * b for a, b in pairs) / math.sqrt(len(pairs)) / theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--runs", type=int, default=4, help="processes for each job and checkout")
    parser.add_argument("--only", choices=JOBS)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    # Without it, the other side would import the installed package, and this checkout be compared with itself.
    if not (options.other / "smarttune" / "__init__.py").is_file():
        parser.error(f"{options.other} is no checkout of smarttune")
    if options.child:
        sys.path.insert(0, str(options.other))
        serve(options.only, options.runs)
        return
    times: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for job in [options.only] if options.only else JOBS:
        for run in range(options.runs):
            for ours, theirs in take_turns((HERE, options.other.resolve()), job, run):
                for name in ours["jobs"]:
                    times[name].append((ours["seconds"], theirs["seconds"]))
    print("| Mean seconds | Pairs | This checkout | The other | Ratio (standard error) |\n" + "|---" * 5 + "|")
    for name, pairs in sorted(times.items()):
        means = " | ".join(f"{statistics.fmean(side):.2f}" for side in zip(*pairs, strict=True))
        ratio, error = ratio_with_error(pairs)
        print(f"| {name} | {len(pairs)} | {means} | {ratio:.3f} ({error:.3f}) |")


if __name__ == "__main__":
    main()
