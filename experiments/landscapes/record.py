"""Record every config of a kernel, or of the MoE layer, as a landscape.

    python -m experiments.landscapes.record tma_matmul --cache work --output tma_matmul.csv

smarttune's exhaustive policy compiles the configs, checks them against PyTorch and times them. The first shape gives
each config's status and `compile_s`, and the others are timed with the configs that worked. After `--seconds` it stops
between two searches, and the same command resumes it.
"""

import argparse
import csv
import functools
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import smarttune
from experiments import moe
from experiments.kernels import PROBLEMS, Problem
from experiments.kernels.hard import HARD_PROBLEMS
from experiments.processes import cache_variables
from experiments.reporting import after_each_search, log_result, make_parser, require_gpu

Record = dict[str, Any]
Point = tuple[int, ...]
# Launches a shape under the decorator that it is given, to which it adds `key` and `expected`.
Launcher = Callable[[str, Callable[..., Any]], object]
COLUMNS = ("status", "compile_s", "shared_bytes", "registers", "spills")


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

    def complete(self, split_by: str, allowed: Callable[[Any], bool] = lambda config: True) -> None:
        """Make the searches that are still missing.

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
            self._search(shape, lambda config: self._point(config) in valid)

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
        for trial in result.trials:
            details = {name: getattr(trial, name) for name in (*COLUMNS, "ms", "cached", "error")}
            self._records.append({"shape": shape, **trial.config, **details})
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(self._records))
        draft.replace(self._path)
        log_result(result)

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


def record_kernel(problem: Problem, device: str, options: argparse.Namespace) -> None:
    def launch(shape: str, tuner: Callable[..., Any]) -> None:
        call = problem.launch(tuple(map(int, shape.split("x"))), device)
        expected = call.expectation(problem.kernel)
        tuned = tuner(key=problem.kernel.arg_names[:2], expected=lambda arguments: expected)(problem.kernel)
        tuned[call.grid](*call.args, **call.fixed)

    shapes = ["x".join(map(str, shape)) for shape in problem.shapes]
    Recording(problem.space, shapes, launch, options).complete(list(problem.space)[-1], problem.allowed)


def record_moe(layer: moe.Layer, options: argparse.Namespace) -> None:
    def launch(tokens: str, tuner: Callable[..., Any]) -> None:
        args = layer.inputs(int(tokens))
        expected = {"return": moe.reference(*args)}
        tuner(key=["x"], expected=lambda arguments: expected)(moe.moe)(*args)

    Recording(moe.SPACE, ["16", "256", "2048"], launch, options).complete("GROUP_SIZE_M")


def main() -> None:
    problems = PROBLEMS | HARD_PROBLEMS
    parser = make_parser(__doc__)
    parser.add_argument("kernel", choices=[*problems, "moe"])
    parser.add_argument("--output", type=Path, required=True, help="the landscape, rewritten after each search")
    parser.add_argument("--cache", type=Path, required=True, help="a folder to keep the work in, empty at first")
    parser.add_argument("--cutoff", type=float, default=6.0, help="seconds after which a compilation is killed")
    parser.add_argument("--seconds", type=float, default=450.0, help="start no search after this many seconds")
    options = parser.parse_args()
    require_gpu()
    if options.kernel == "moe":
        record_moe(moe.Layer(), options)
    else:
        record_kernel(problems[options.kernel], "cuda", options)


if __name__ == "__main__":
    main()
