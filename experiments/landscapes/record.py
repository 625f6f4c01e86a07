"""Record every config of a kernel, or of the MoE layer, as a landscape.

    python -m experiments.landscapes.record tma_matmul --cache work --output tma_matmul.csv

smarttune's exhaustive policy compiles the configs, checks them against PyTorch and times them. The first shape gives
each config's status and `compile_s`, and the others are timed with the configs that worked. After `--seconds` it stops
between two searches, and the same command resumes it. With `--quick`, a kernel's other shapes are timed in this
process, and only the output of each shape's fastest config is checked.
"""

import argparse
import contextlib
import csv
import functools
import json
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import smarttune
from experiments import moe
from experiments.kernels import PROBLEMS, Launch, Problem, check_output
from experiments.kernels.hard import HARD_PROBLEMS
from experiments.kernels.serving import SERVING_PROBLEMS
from experiments.processes import cache_variables
from experiments.reporting import after_each_search, log_result, make_parser, require_gpu
from smarttune.bench.gpu import Gpu
from smarttune.bench.launch import TimedLaunch

Record = dict[str, Any]
Point = tuple[int, ...]
# Launches a shape under the decorator that it is given, to which it adds `key` and `expected`.
Launcher = Callable[[str, Callable[..., Any]], object]
# Gives the milliseconds of each config at a shape.
Timer = Callable[[str, Sequence[dict[str, int]]], list[float]]
COLUMNS = ("status", "compile_s", "shared_bytes", "registers", "spills")
# With `--quick`: the further launches of the configs that are within each factor of the fastest so far.
ROUNDS_WITHIN = {3.0: 2, 1.5: 6, 1.15: 16}
RUN_TIMEOUT = 10.0


class Recording:
    """The trials of the finished searches, in a file that outlives the process."""

    def __init__(
        self, space: Mapping[str, list[int]], shapes: Sequence[str], launch: Launcher, options: argparse.Namespace
    ) -> None:
        self._space = space
        self._shapes = shapes
        self._launch = launch
        self._options = options
        self._stop_at = time.perf_counter() + options.seconds
        self._path: Path = options.cache.resolve() / "recording.json"
        self._records: list[Record] = json.loads(self._path.read_text()) if self._path.exists() else []

    def complete(
        self, split_by: str, allowed: Callable[[Any], bool] = lambda config: True, timer: Timer | None = None
    ) -> None:
        """Make the searches that are still missing. A `timer` takes the place of those at the other shapes.

        The first shape takes one search for each value of `split_by`, because a search that is killed loses the
        compile times of the configs that it has not yet timed.
        """

        def has_value(value: int, config: Any) -> bool:
            return config[split_by] == value and allowed(config)

        self._path.parent.mkdir(parents=True, exist_ok=True)
        os.environ |= cache_variables(self._path.parent)
        first, *others = self._shapes
        for value in self._space[split_by]:
            self._search(first, functools.partial(has_value, value))
        valid = {point: record for point, record in self._at(first).items() if record["status"] == "ok"}
        if cached := sum(record["cached"] for record in valid.values()):
            print(f"{cached} configs were already in Triton's cache, so their compile_s is too low", flush=True)
        for shape in others:
            if timer is None:
                self._search(shape, lambda config: self._point(config) in valid)
            elif not self._at(shape):
                configs = [dict(zip(self._space, point, strict=True)) for point in valid]
                times = zip(configs, timer(shape, configs), strict=True)
                self._save([{"shape": shape, **config, "ms": ms} for config, ms in times])
        self._write_landscape()

    def _point(self, config: Mapping[str, Any]) -> Point:
        return tuple(config[name] for name in self._space)

    def _at(self, shape: str) -> dict[Point, Record]:
        return {self._point(record): record for record in self._records if record["shape"] == shape}

    def _search(self, shape: str, allowed: Callable[[Any], bool]) -> None:
        if not any(map(allowed, self._at(shape).values())):
            if time.perf_counter() > self._stop_at:
                raise SystemExit("out of time: run it again with the same --cache to go on")
            limits: dict[str, Any] = {"policy": "exhaustive", "compile_timeout": self._options.cutoff}
            tuner = functools.partial(smarttune.autotune, space=self._space, constraint=allowed, **limits)
            with after_each_search(functools.partial(self._keep, shape)):
                self._launch(shape, tuner)
        self._write_landscape()

    def _keep(self, shape: str, result: smarttune.Result) -> None:
        names = (*COLUMNS, "ms", "cached", "error")
        self._save(
            [{"shape": shape, **each.config, **{name: getattr(each, name) for name in names}} for each in result.trials]
        )
        log_result(result)

    def _save(self, records: Sequence[Record]) -> None:
        self._records += records
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(self._records))
        draft.replace(self._path)

    def _write_landscape(self) -> None:
        columns = {f"ms@{shape}": self._at(shape) for shape in self._shapes if self._at(shape)}
        with self._options.output.open("w", newline="") as file:
            names = [*self._space, *COLUMNS, *columns]
            writer = csv.DictWriter(file, names, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            for point, first in sorted(self._at(self._shapes[0]).items()):
                row = first | {"compile_s": f"{first['compile_s'] or 0:.3f}"}
                for column, records in columns.items():
                    if point in records and records[point]["ms"]:
                        row[column] = f"{records[point]['ms']:.5g}"
                writer.writerow(row)


def time_quickly(kernel: Any, call: Launch, configs: Sequence[dict[str, int]]) -> list[float]:
    """Each config's median by smarttune's timer. The closer a config is to the fastest, the more often it runs."""
    launches = [functools.partial(kernel[call.grid], *call.args, **call.fixed, **config) for config in configs]
    for launch in launches:
        launch()
    timed = [TimedLaunch(lambda: None, launch) for launch in launches]
    with contextlib.closing(Gpu("device", can_abandon=False)) as gpu:
        series = [[ms] for ms in gpu.time(timed, RUN_TIMEOUT)]
        for factor, rounds in ROUNDS_WITHIN.items():
            medians = [statistics.median(times) for times in series]
            limit = factor * min(medians)
            order = [index for index, ms in enumerate(medians) if ms <= limit] * rounds
            for index, ms in zip(order, gpu.time([timed[index] for index in order], RUN_TIMEOUT), strict=True):
                series[index].append(ms)
    medians = [statistics.median(times) for times in series]
    call.out.zero_()
    launches[medians.index(min(medians))]()
    check_output(call)
    return medians


def record_kernel(problem: Problem, device: str, options: argparse.Namespace) -> None:
    def call_at(shape: str) -> Launch:
        return problem.launch(tuple(map(int, shape.split("x"))), device)

    def timer(shape: str, configs: Sequence[dict[str, int]]) -> list[float]:
        return time_quickly(problem.kernel, call_at(shape), configs)

    def launch(shape: str, tuner: Callable[..., Any]) -> None:
        call = call_at(shape)
        expected = call.expectation(problem.kernel)
        tuned = tuner(key=problem.kernel.arg_names[:2], expected=lambda arguments: expected)(problem.kernel)
        tuned[call.grid](*call.args, **call.fixed)

    shapes = ["x".join(map(str, shape)) for shape in problem.shapes]
    recording = Recording(problem.space, shapes, launch, options)
    recording.complete(list(problem.space)[-1], problem.allowed, timer if options.quick else None)


def record_moe(layer: moe.Layer, options: argparse.Namespace) -> None:
    def launch(tokens: str, tuner: Callable[..., Any]) -> None:
        args = layer.inputs(int(tokens))
        expected = {"return": moe.reference(*args)}
        tuner(key=["x"], expected=lambda arguments: expected)(moe.moe)(*args)

    Recording(moe.SPACE, ["16", "256", "2048"], launch, options).complete("GROUP_SIZE_M")


def main() -> None:
    problems = PROBLEMS | HARD_PROBLEMS | SERVING_PROBLEMS
    parser = make_parser(__doc__)
    parser.add_argument("kernel", choices=[*problems, "moe"])
    parser.add_argument("--output", type=Path, required=True, help="the landscape, rewritten after each search")
    parser.add_argument("--cache", type=Path, required=True, help="a folder to keep the work in, empty at first")
    parser.add_argument("--cutoff", type=float, default=6.0, help="seconds after which a compilation is killed")
    parser.add_argument("--seconds", type=float, default=450.0, help="start no search after this many seconds")
    parser.add_argument("--quick", action="store_true", help="time a kernel's other shapes without a search")
    options = parser.parse_args()
    require_gpu()
    if options.kernel == "moe":
        record_moe(moe.Layer(), options)
    else:
        record_kernel(problems[options.kernel], "cuda", options)


if __name__ == "__main__":
    main()
