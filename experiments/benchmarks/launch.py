"""The host's microseconds to launch a known key on each path, beside Triton's tuner and a bare launch.

    python -m experiments.benchmarks.launch [--seconds 3] [--only plain]

Without a GPU, Triton's real driver and launchers run on a libcuda that launches nothing.

No search runs. Each key is first met in frozen mode, which takes a config for it, and is then launched in the row's
mode. The paths take turns, and a cell has its quickest batch, with the difference from the row that it is set against.
"""

import contextlib
import ctypes
import functools
import importlib
import itertools
import math
import os
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

import smarttune
from experiments.kernels.launches import few, few_arguments, many, many_arguments
from experiments.processes import empty_caches
from experiments.reporting import host, make_parser, print_header, print_row

# The launches in a batch, and the batches in a cell's turn.
BATCH = 32
BATCHES = 5
MODES = ("tune", "background", "frozen", "strict")
CONFIGS = [triton.Config({"BLOCK": block}) for block in (64, 128)]
SPACE = {"BLOCK": [64, 128], "num_warps": [4]}
# With a grid that fits every config, a launch does the same work on each path.
GRID = (16,)
SIZES = (1024, 256, 768, 512)
BARE, TRITON, TRITON_ONE = "a bare launch", "Triton's tuner", "Triton's tuner, one config"
Launch = Callable[..., Any]


class Case(NamedTuple):
    """A column: a kernel, and how it is called."""

    kernel: Any
    make_arguments: Callable[[int, str], dict[str, Any]]
    # Launches take these in turns.
    by_keyword: tuple[bool, ...] = (False,)
    sizes: tuple[int, ...] = SIZES[:1]


CASES = {
    "5 arguments": Case(few, few_arguments),
    "5, by keyword": Case(few, few_arguments, by_keyword=(True,)),
    "33 arguments": Case(many, many_arguments),
    "33, by keyword": Case(many, many_arguments, by_keyword=(True,)),
    "33, with heuristics": Case(
        triton.heuristics({"EVEN": lambda args: args["n"] % 64 == 0})(many),
        lambda n, device: {name: value for name, value in many_arguments(n, device).items() if name != "EVEN"},
    ),
    "33, changing sizes": Case(many, many_arguments, sizes=SIZES),
    "33, both ways in turns": Case(many, many_arguments, by_keyword=(False, True)),
}


class Row(NamedTuple):
    """A way to launch. `wrap` makes what is called of a kernel, and `against` names the row to compare with."""

    wrap: Callable[[Any], Any]
    against: str | None = None
    mode: str = "tune"
    # The arguments of `install`, if it is in force.
    install: dict[str, Any] | None = None
    # What the caller passes in a tuner's place.
    config: dict[str, int] | None = None
    # The mode in which the keys are first met.
    first_mode: str = "frozen"


def tritons_tuner(configs: list[triton.Config]) -> Callable[[Any], Any]:
    """Its timer calls all configs equal, so the first one wins."""
    tuner: Callable[[Any], Any] = triton.autotune(configs, ["n"], do_bench=lambda *_, **__: [1.0] * 3)
    return tuner


def tuned_function(kernel: Any) -> Any:
    """A function with the kernel's parameters that only launches it."""
    names = [name for name in kernel.arg_names if name not in getattr(kernel, "values", ())]
    scope = {"kernel": kernel, "__name__": __name__}
    exec(f"def launch({', '.join(names)}): return kernel[{GRID}]({', '.join(names[:-1])}, BLOCK=BLOCK)", scope)
    return smarttune.autotune(space={"BLOCK": SPACE["BLOCK"]}, key=["n"])(scope["launch"])


def all_rows() -> dict[str, Row]:
    decorator = functools.partial(smarttune.autotune, key=["n"])
    pruning = {"early_config_prune": lambda configs, named, **kwargs: configs if (named | kwargs)["scale"] else []}
    bare = Row(lambda kernel: kernel, config={"BLOCK": 64, "num_warps": 4})
    waiting: dict[str, Any] = {"mode": "background", "first_mode": "background"}
    by_mode = {
        "the decorator": Row(decorator(CONFIGS), TRITON),
        "`install`": Row(triton.autotune(CONFIGS, ["n"]), TRITON, install={}),
        "`plain`": bare._replace(against=BARE, install={"plain": True}),
        "a tuned function": Row(tuned_function, TRITON),
    }
    return {
        BARE: bare,
        TRITON: Row(tritons_tuner(CONFIGS), BARE),
        **{f"{name}, {mode}": row._replace(mode=mode) for name, row in by_mode.items() for mode in MODES},
        "the decorator, a space": Row(decorator(space=SPACE), TRITON),
        "the decorator, buckets": Row(decorator(CONFIGS, strategy="log"), TRITON),
        "the decorator, a pruner": Row(decorator(CONFIGS, prune_configs_by=pruning), TRITON),
        # With a baseline to launch, a new key does not wait for a first trial.
        "the decorator, yet to be tuned": Row(decorator(CONFIGS, baseline=CONFIGS[0]), TRITON, **waiting),
        "`plain`, yet to be tuned": by_mode["`plain`"]._replace(**waiting),
        "`install` with `plain`, a tuner": by_mode["`install`"]._replace(install={"plain": True}),
        "`install` with `plain`, a tuned function": by_mode["a tuned function"]._replace(install={"plain": True}),
        TRITON_ONE: Row(tritons_tuner(CONFIGS[:1]), BARE),
        "the decorator, one config": Row(decorator(CONFIGS[:1]), TRITON_ONE),
        "`install`, one config": Row(triton.autotune(CONFIGS[:1], ["n"]), TRITON_ONE, install={}),
    }


class Cell:
    """One row's launches of one case."""

    def __init__(self, row: Row, case: Case, device: str) -> None:
        self._target = row.wrap(case.kernel)
        self._arguments = [case.make_arguments(n, device) for n in case.sizes]
        config = row.config or {}
        self._calls = [
            ((), given | config) if by_keyword else (tuple(given.values()), config)
            for given in self._arguments
            for by_keyword in case.by_keyword
        ]
        self.microseconds = math.inf

    def launch(self, count: int) -> float:
        """Gives the microseconds for each launch."""
        target = self._target
        calls = list(itertools.islice(itertools.cycle(self._calls), count))
        is_kernel = isinstance(target, triton.KernelInterface)
        began = time.perf_counter()
        for args, kwargs in calls:
            (target[GRID] if is_kernel else target)(*args, **kwargs)
        return 1e6 * (time.perf_counter() - began) / count

    def is_right(self) -> bool:
        return all(torch.equal(given["out"], 2 * given["x"]) for given in self._arguments)


def take_turn(row: Row, cell: Cell) -> None:
    """Each cell has its own installation, so that `plain` knows nothing of the other cells' calls."""
    # With an empty store, `install` would start a worker in background mode.
    os.environ["SMARTTUNE_MODE"] = "frozen"
    with contextlib.nullcontext() if row.install is None else smarttune.install(**row.install):
        os.environ["SMARTTUNE_MODE"] = row.first_mode
        cell.launch(BATCH)
        os.environ["SMARTTUNE_MODE"] = row.mode
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        cell.microseconds = min(cell.microseconds, *(cell.launch(BATCH) for _ in range(BATCHES)))


@contextlib.contextmanager
def launching_device(folder: Path) -> Iterator[str]:
    """Gives the tensors' device. Without a GPU, smarttune is made to believe in one, so that it does not interpret."""
    if torch.cuda.is_available():
        print(host())
        yield "cuda"
        return
    print(f"no GPU: launches end in a stand-in for libcuda. Triton {triton.__version__}")
    stand_in = importlib.import_module("tests.kernel.cuda_stand_in")
    with (
        mock.patch.dict(os.environ, stand_in.build(folder)),
        mock.patch("torch.accelerator.is_available", lambda: True),
    ):
        ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL)
        yield stand_in.activate()


def measure(rows: dict[str, Row], device: str, seconds: float) -> dict[str, list[Cell]]:
    cells = {name: [Cell(row, case, device) for case in CASES.values()] for name, row in rows.items()}
    end = math.inf
    while time.perf_counter() < end:
        for name in list(cells):
            try:
                for cell in cells[name]:
                    take_turn(rows[name], cell)
            except Exception:
                # The other rows are still worth having.
                traceback.print_exc()
                del cells[name]
        # The first round compiles.
        end = min(end, time.perf_counter() + seconds)
    return cells


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="how long to time, once all is compiled")
    parser.add_argument("--only", default="", help="time the rows with this in their names")
    options = parser.parse_args()
    warnings.simplefilter("ignore", smarttune.TuningWarning)
    # With no room for a snapshot, a key in background mode stays on its guess.
    with empty_caches() as folder, mock.patch.dict(os.environ, SMARTTUNE_SNAPSHOT_MB="0"):
        rows = {name: row for name, row in all_rows().items() if options.only in name or row.against in (None, BARE)}
        with launching_device(folder) as device:
            cells = measure(rows, device, options.seconds)
    print_header("Path", "Set against", *CASES)
    for name, own in cells.items():
        against = rows[name].against or ""
        texts = [f"{cell.microseconds:.1f}" for cell in own]
        for place, other in enumerate(cells.get(against, ())):
            texts[place] += f" ({own[place].microseconds - other.microseconds:+.1f})"
        print_row(name, against, *texts)
    # The stand-in computes nothing.
    right = [name for name, own in cells.items() if all(map(Cell.is_right, own)) or device == "cpu"]
    if failed := [name for name in rows if name not in right]:
        raise SystemExit(f"these paths have raised an error or given a wrong result: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
