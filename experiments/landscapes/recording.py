"""Recording a landscape from exhaustive searches, in steps that a later process can resume."""

import argparse
import contextlib
import csv
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import smarttune
from experiments.processes import cache_variables
from smarttune.engine.events import Listener
from smarttune.engine.result import Result
from smarttune.engine.session import SESSION

Record = dict[str, Any]
Point = tuple[int, ...]
# Launches a shape under the decorator that it is given, to which it may add `expected=`.
Launcher = Callable[[str, Callable[..., Any]], object]
COLUMNS = ("status", "compile_s", "shared_bytes", "registers", "spills")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, help="the landscape, rewritten after each search")
    parser.add_argument("--cache", type=Path, help="a folder to keep the work in and resume from, empty at first")
    parser.add_argument("--cutoff", type=float, default=6.0, help="seconds after which a compilation is killed")
    parser.add_argument("--seconds", type=float, default=450.0, help="start no search after this many seconds")


class Recording:
    """The trials of the finished searches, in a file that outlives the process.

    The first shape gives each config's status and `compile_s`. The others are timed with the configs that worked.
    """

    def __init__(
        self, space: Mapping[str, list[int]], shapes: Sequence[str], launch: Launcher, options: argparse.Namespace
    ) -> None:
        self._space, self._shapes, self._launch, self._options = space, shapes, launch, options
        self._stop_at = time.perf_counter() + options.seconds
        self._records: list[Record] = []
        self._path = Path()

    def point(self, config: Mapping[str, Any]) -> Point:
        return tuple(config[name] for name in self._space)

    def at(self, shape: str) -> dict[Point, Record]:
        return {self.point(record): record for record in self._records if record["shape"] == shape}

    def record(self, split_by: str) -> Iterator[str]:
        """Yields each shape once it is complete.

        The first takes one search for each value of `split_by`, because a search that is killed loses the compile
        times of the configs that it has not yet timed.
        """
        with contextlib.ExitStack() as stack:
            folder = self._options.cache or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._path = Path(folder).resolve() / "recording.json"
            self._path.parent.mkdir(parents=True, exist_ok=True)
            os.environ |= cache_variables(self._path.parent)
            if self._path.exists():
                self._records = json.loads(self._path.read_text())
            for value in self._space[split_by]:
                self._complete(self._shapes[0], lambda config, value=value: config[split_by] == value)  # type: ignore[misc]
            valid = {key: each for key, each in self.at(self._shapes[0]).items() if each["status"] == "ok"}
            if cached := sum(each["cached"] for each in valid.values()):
                print(f"{cached} configs were already in Triton's cache, so their compile_s is too low", flush=True)
            for shape in self._shapes:
                self._complete(shape, lambda config: self.point(config) in valid)
                yield shape

    def _complete(self, shape: str, allowed: Callable[[Any], bool]) -> None:
        def tuner(**more: Any) -> Any:
            limits: dict[str, Any] = {"policy": "exhaustive", "compile_timeout": self._options.cutoff}
            return smarttune.autotune(space=self._space, constraint=allowed, **limits, **more)

        if not any(map(allowed, self.at(shape).values())):
            if time.perf_counter() > self._stop_at:
                raise SystemExit("out of time: run it again with the same --cache to go on")
            with SESSION.listening(Listener(on_search=lambda phases, result: self._keep(shape, phases, result))):
                self._launch(shape, tuner)
        self._write_landscape()

    def _keep(self, shape: str, breakdown: Mapping[str, float], result: Result | None) -> None:
        if result is None:
            return
        for trial in result.trials:
            details = {name: getattr(trial, name) for name in (*COLUMNS, "ms", "cached", "error")}
            self._records.append({"shape": shape, **trial.config, **details})
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(self._records))
        draft.replace(self._path)
        statuses = dict(Counter(str(trial.status) for trial in result.trials))
        phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in breakdown.items())
        print(f"{shape}: best {result.best_ms:.4f} ms; {statuses}; {phases}", flush=True)

    def _write_landscape(self) -> None:
        shapes = {f"ms@{shape}": records for shape in self._shapes if (records := self.at(shape))}
        with self._options.output.open("w", newline="") as file:
            writer = csv.DictWriter(file, [*self._space, *COLUMNS, *shapes], extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            for key, first in sorted(self.at(self._shapes[0]).items()):
                times = {name: f"{ms:.5g}" for name, at in shapes.items() if (ms := at.get(key, {}).get("ms"))}
                writer.writerow(first | {"compile_s": f"{first['compile_s'] or 0:.3f}"} | times)
