"""Replay the recorded lists of fla, Liger and mamba with and without the compile-time model.

    python -m experiments.benchmarks.lists

Each list's compile times are predicted by a model that has not seen the kernel's family. The last rows are for lists
that are drawn from the landscapes of this project's own kernels, where large tiles often win. Needs no GPU.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from experiments.kernels import PROBLEMS
from experiments.kernels.hard import HARD_PROBLEMS
from experiments.landscapes import FOLDER, recorded
from experiments.reporting import make_parser, print_header, print_row
from models.lists import RecordedList, read_lists
from models.train_source import leaving_out
from smarttune.api.replay import Replay, Run
from smarttune.calls.compile_cost import predicted_launch_seconds
from smarttune.calls.landscape import Landscape, Row
from smarttune.core.config import config_key
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.search.constants import SearchConstants

SHAPE = "1"
WITHOUT_MODEL = SearchConstants(fixed_compile_s=0.3)
# So many lists of so many configs are drawn at each shape, from those within this factor of the best time.
DRAWS = 5
DRAWN_CONFIGS = 16
DRAWN_WITHIN = 3.0


class WorkersOnly(Replay):
    """A replay that does not charge the search's own thinking, so that it gives the same on every machine."""

    real_clock = staticmethod(lambda: 0.0)


def as_landscape(found: RecordedList, predicted: Sequence[float]) -> Landscape:
    rows = {}
    for each, seconds in zip(found.binaries, predicted, strict=True):
        ms = {SHAPE: each.ms} if each.ms else {}
        resources = each.shared_bytes, each.registers, each.spills
        row = Row(dict(each.config), Status(each.status), each.compile_s, None, *resources, ms, ms, seconds)
        rows[config_key(row.config)] = row
    return Landscape(found.operation, (SHAPE,), rows)


def library_lists() -> list[Landscape]:
    lists = read_lists()
    predict = leaving_out(lists, "family")
    return [as_landscape(each, predict(each)) for each in lists if len(each.binaries) > 1]


def drawn_lists() -> Iterator[Landscape]:
    rng = random.Random(0)
    problems = PROBLEMS | HARD_PROBLEMS
    paths = sorted([*FOLDER.glob("*.csv"), *FOLDER.parent.glob("held_out/*.csv")])
    for landscape in (recorded(path) for path in paths if path.stem in problems):
        problem = problems[landscape.name]
        for shape in landscape.shapes:
            fixed = problem.launch(tuple(map(int, shape.split("x"))), "meta").fixed
            limit = DRAWN_WITHIN * landscape.best_ms(shape)
            good = [
                row for row in landscape.rows.values() if row.status is Status.OK and row.ms.get(shape, limit) < limit
            ]
            for _ in range(DRAWS):
                rows = {
                    config_key(row.config): replace(
                        row, predicted_s=predicted_launch_seconds(problem.kernel, fixed | row.config)
                    )
                    for row in rng.sample(good, min(DRAWN_CONFIGS, len(good)))
                }
                yield Landscape(landscape.name, (shape,), rows)


def replay(lists: Sequence[Landscape], workers: int, constants: SearchConstants) -> list[Run]:
    return [WorkersOnly(each, Settings(workers), constants).run(each.shapes[0], seed=0) for each in lists]


def print_scores(name: str, lists: Sequence[Landscape], runs: Sequence[Run]) -> None:
    """A group is an operation, or one of the project's kernels. Its slowdown is that of the sum of its run times."""
    groups: dict[str, list[tuple[float, float]]] = {}
    for landscape, run in zip(lists, runs, strict=True):
        best_ms = landscape.best_ms(run.shape)
        groups.setdefault(landscape.name, []).append((run.slowdown * best_ms, best_ms))

    def weighted(pairs: Sequence[tuple[float, float]]) -> float:
        return sum(won for won, _ in pairs) / sum(best for _, best in pairs)

    slowdowns = [run.slowdown for run in runs]
    print_row(
        name,
        f"{sum(run.seconds for run in runs):.0f}",
        f"{sum(trial.compile_s or 0.0 for run in runs for trial in run.trials):.0f}",
        f"{fmean(slowdowns):.4f}",
        f"{max(slowdowns):.2f}",
        f"{weighted([pair for pairs in groups.values() for pair in pairs]):.4f}",
        f"{max(map(weighted, groups.values())):.3f}",
    )


def main() -> None:
    make_parser(__doc__).parse_args()
    print_header("", "Wait, s", "CPU, s", "Slowdown", "Worst", "Time-weighted", "Worst group")
    for kind, lists in (("library", library_lists()), ("drawn", list(drawn_lists()))):
        for workers in (15, 3):
            for variant, constants in (("with", SearchConstants()), ("without", WITHOUT_MODEL)):
                name = f"{len(lists)} {kind} lists, {workers} workers, {variant} the model"
                print_scores(name, lists, replay(lists, workers, constants))


if __name__ == "__main__":
    main()
