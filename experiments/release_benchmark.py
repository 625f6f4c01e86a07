"""Searches, a sweep, fla's first call and a known key's launch, in this checkout and in another, from empty caches.

    git worktree add ../release COMMIT && pip install fla-core
    python -m experiments.release_benchmark ../release [--runs 4] [--only optimize]    # replay needs no GPU

A host's compile speed drifts by more than the difference that is sought. So a run keeps one process for each checkout,
the two take turns search by search, and each search is compared with its twin.
"""

import argparse
import contextlib
import json
import math
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from experiments import release_jobs
from experiments.release_jobs import HERE, JOBS, READY, Row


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
            command = [sys.executable, release_jobs.__file__, str(checkout), job, str(run)]
            started = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(started))
        for process in processes:
            rows_until_ready(process)
        for turn in range(JOBS[job].turns):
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


def report(pairs_by_job: dict[str, list[tuple[Row, Row]]]) -> None:
    headings = [
        "Mean seconds",
        "Pairs",
        "This checkout",
        "The other",
        "Ratio (standard error)",
        "Winners' ratio (worst)",
    ]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for name, pairs in sorted(pairs_by_job.items()):
        seconds = [(ours["seconds"], theirs["seconds"]) for ours, theirs in pairs]
        means = " | ".join(f"{statistics.fmean(side):.2f}" for side in zip(*seconds, strict=True))
        ratio, error = ratio_with_error(seconds)
        ratios = [ours["ms"] / theirs["ms"] for ours, theirs in pairs if "ms" in ours]
        winners = f"{statistics.geometric_mean(ratios):.3f} ({max(ratios):.3f})" if ratios else ""
        print(f"| {name} | {len(pairs)} | {means} | {ratio:.3f} ({error:.3f}) | {winners} |")
    if retimed := [pair for pairs in pairs_by_job.values() for pair in pairs if "slowdown" in pair[0]]:
        print("\n| Winner / recorded best | This checkout | The other |\n|---|---|---|")
        for ours, theirs in retimed:
            print(f"| {ours['case']} | {ours['slowdown']:.3f} | {theirs['slowdown']:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--runs", type=int, default=4, help="processes for each job and checkout")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    # Without it, the other side would import the installed package, and this checkout be compared with itself.
    if not (options.other / "smarttune" / "__init__.py").is_file():
        parser.error(f"{options.other} is no checkout of smarttune")
    pairs_by_job: dict[str, list[tuple[Row, Row]]] = defaultdict(list)
    for job in options.only:
        for run in range(options.runs):
            for pair in take_turns((HERE, options.other.resolve()), job, run):
                for name in pair[0]["jobs"]:
                    pairs_by_job[name].append(pair)
    report(pairs_by_job)


if __name__ == "__main__":
    main()
