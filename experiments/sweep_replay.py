"""A sweep on the replay clock, with the real store: does the caller's memory grow with the table?

    python -m experiments.sweep_replay [--counts 32 320]

The matmul has N = K = 4096 and any M. Its times are interpolated between the recorded M = 16 and M = 4096, so they
serve to exercise the search, and say nothing of how good a winner is.
"""

import argparse
import json
import math
import resource
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import smarttune
from experiments.landscapes import FOLDER, recorded
from experiments.processes import run_part
from smarttune.calls.landscape import Landscape, LandscapeTunable, Row
from smarttune.core.keys import StudyKey
from smarttune.core.settings import Settings
from smarttune.engine.events import Decision
from smarttune.engine.session import SESSION, Session
from smarttune.store.winners import Winner
from smarttune.workers.simulation import SimulatedPool

SMALL, LARGE, SHAPE = "16x4096x4096", "4096x4096x4096", "any"


def at_rows(landscape: Landscape, m: int) -> Landscape:
    share = min(max(math.log(m / 16) / math.log(4096 / 16), 0.0), 1.0)

    def between(row: Row) -> Row:
        ms, quick = (
            {SHAPE: times[SMALL] ** (1 - share) * times[LARGE] ** share} if times else {}
            for times in (row.ms, row.quick_ms)
        )
        return replace(row, ms=ms, quick_ms=quick)

    return replace(landscape, shapes=(SHAPE,), rows={key: between(row) for key, row in landscape.rows.items()})


class ReplayedMatmul:
    def __init__(self) -> None:
        self._landscape = recorded(FOLDER / "matmul.csv")
        self._binaries: dict[str, set[str]] = {}
        self.seconds = 0.0

    def __call__(self, M: int) -> None:
        specialisation = f"{M == 1} {M % 16 == 0}"
        study_key = StudyKey("matmul", "", "replay", "", "", {"M": M}, specialisation, (M, 4096, 4096, 4096, M, 4096))
        binaries = self._binaries.setdefault(specialisation, set())
        tunable = LandscapeTunable(at_rows(self._landscape, M), SHAPE, binaries, study_key)
        outcome = Session(SimulatedPool()).submit(tunable, Settings(15)).result()
        trials = outcome.result.trials
        binaries |= {trial.key for trial in trials if trial.built}
        winner = SESSION.publish(study_key, Winner.of(study_key, outcome.winner, trials, "", ""), trials, replace=True)
        SESSION.announce(Decision.of(winner, "search"))
        self.seconds += sum(outcome.result.breakdown.values())


def distinct_rows(count: int) -> list[int]:
    tables = (np.unique(np.geomspace(1, 8192, steps).round().astype(int)) for steps in range(count, 100 * count))
    return [int(m) for m in next(table for table in tables if len(table) >= count)[-count:]]


def one_process(count: int) -> None:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    matmul, sweep = ReplayedMatmul(), smarttune.sweep
    before = peak()
    result = sweep(matmul, distinct_rows(count))
    if result.failed:
        raise SystemExit(str(result))
    print(json.dumps({"shapes": len(result.rows), "before": before, "peak": peak(), "seconds": matmul.seconds}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", type=int, nargs="+", default=[32, 320], metavar="N")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        one_process(options.counts[0])
        return
    print("| Shapes | Peak memory (MiB) | Of it, added by the sweep | Replay seconds |\n" + "|---" * 4 + "|")
    for count in options.counts:
        with tempfile.TemporaryDirectory() as empty:
            (run,) = run_part(__spec__.name, ["--child", "--counts", str(count)], Path(empty))
        print(f"| {run['shapes']} | {run['peak']:.0f} | {run['peak'] - run['before']:.0f} | {run['seconds']:.0f} |")


if __name__ == "__main__":
    main()
