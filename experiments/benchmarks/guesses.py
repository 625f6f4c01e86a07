"""Score the dispatcher's guesses for shapes that were never tuned, beside two simple rules.

    python -m experiments.benchmarks.guesses [--seeds 3]

The tuned shapes are searched in replay, so a guess knows only the timings that a sweep would have stored. A landscape
has no grids. The column "with grids" adds them, as a real kernel's grid function would.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from experiments.landscapes import FOLDER, analytic, recorded
from experiments.reporting import make_parser, print_header, print_row
from smarttune.api.replay import Replay, Run, nearest_runs
from smarttune.calls.landscape import Landscape, sizes_in
from smarttune.core.config import Config
from smarttune.core.settings import Settings

Grid = Callable[..., tuple[int, ...]]
RULES = ("the dispatcher", "with grids", "the nearest key", "the next size up")


@dataclass(frozen=True)
class Kernel:
    landscape: Landscape
    # The place of the size that changes from call to call. The other sizes name a layer.
    varying: int
    # Takes a config and a shape's sizes.
    grid: Grid

    def size_of(self, shape: str) -> int:
        return sizes_in(shape)[self.varying]

    def layer_of(self, shape: str) -> tuple[int, ...]:
        return tuple(size for place, size in enumerate(sizes_in(shape)) if place != self.varying)


def kernels() -> Iterator[Kernel]:
    def tiles(size: int, tile: int) -> int:
        return math.ceil(size / tile)

    matmul = recorded(FOLDER.parent / "matmul_shapes.csv")
    yield Kernel(matmul, 0, lambda c, m, n, k: (tiles(m, c["BLOCK_M"]), tiles(n, c["BLOCK_N"])))
    yield Kernel(analytic.attention(), 1, lambda c, heads, length: (tiles(length, c["QUERIES"]), heads))
    yield Kernel(analytic.row_sum(), 1, lambda c, width, rows: (tiles(rows, c["lines"]),))


def next_size_up(kernel: Kernel, runs: Sequence[Run], shape: str) -> Config:
    """The winner of the least tuned size that is not smaller, in the nearest layer."""
    layer = kernel.layer_of(nearest_runs(runs, shape)[0].shape)
    alike = sorted((run for run in runs if kernel.layer_of(run.shape) == layer), key=lambda r: kernel.size_of(r.shape))
    return next((run for run in alike if kernel.size_of(run.shape) >= kernel.size_of(shape)), alike[-1]).winner.config


def guesses(kernel: Kernel, replay: Replay, runs: Sequence[Run], shapes: Sequence[str]) -> dict[str, list[Config]]:
    def with_grids(run: Run) -> Run:
        trials = [replace(trial, grid=kernel.grid(trial.config, *sizes_in(run.shape))) for trial in run.trials]
        return replace(run, trials=trials)

    gridded = replay.predict(shapes, list(map(with_grids, runs)), lambda c, shape: kernel.grid(c, *sizes_in(shape)))
    found = (
        [each.config for each in replay.predict(shapes, runs)],
        [each.config for each in gridded],
        [nearest_runs(runs, shape)[0].winner.config for shape in shapes],
        [next_size_up(kernel, runs, shape) for shape in shapes],
    )
    return dict(zip(RULES, found, strict=True))


def cases(kernel: Kernel, replay: Replay, seed: int) -> Iterator[tuple[str, list[Run], list[str]]]:
    """Each case has a name, the searches of the tuned shapes, and the shapes to guess for."""
    shapes = kernel.landscape.shapes
    tuned = [shape for shape in shapes if kernel.size_of(shape).bit_count() == 1]
    yield "another size", replay.sweep(tuned, seed), [shape for shape in shapes if shape not in tuned]
    for layer in dict.fromkeys(map(kernel.layer_of, shapes)):
        others = [shape for shape in tuned if kernel.layer_of(shape) != layer]
        left_out = [shape for shape in shapes if kernel.layer_of(shape) == layer]
        runs = replay.sweep(others, seed)
        yield "a layer left out", runs, left_out
        yield "both", runs, [shape for shape in left_out if shape not in tuned]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    print("Slowdown, as geometric mean / worst")
    print_header("Kernel", "Untuned", "Guesses", *RULES)
    for kernel in kernels():
        replay = Replay(kernel.landscape, Settings(15))
        scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for name, runs, shapes in (case for seed in seeds for case in cases(kernel, replay, seed)):
            for rule, configs in guesses(kernel, replay, runs, shapes).items():
                scores[name][rule] += map(kernel.landscape.slowdown, configs, shapes)
        for name, by_rule in scores.items():
            cells = (f"{geometric_mean(each):.3f} / {max(each):.2f}" for each in by_rule.values())
            print_row(kernel.landscape.name, name, len(by_rule[RULES[0]]), *cells)


if __name__ == "__main__":
    main()
