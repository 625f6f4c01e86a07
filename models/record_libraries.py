"""Record every config of the lists that fla, Liger and mamba tune: `python -m models.record_libraries`.

Each operation runs twice, forward and backward. The first run skips its launches, and has workers compile all their
configs. The second times those. It needs an sm_90 GPU, fla-core, liger-kernel and the package folder of mamba-ssm.
The workers import this module, so it imports torch only where it is used.
"""

import argparse
import collections
import json
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.pool import AsyncResult, Pool
from pathlib import Path
from typing import Any
from unittest import mock

from triton import JITFunction
from triton.runtime import Autotuner

from models.lists import LISTS_FILE, Binary, RecordedList
from smarttune.calls.compile_cost import named_constants, workload_of
from smarttune.core.backend import Compiled, Task
from smarttune.core.config import stable_digest
from smarttune.core.host import Environment
from smarttune.triton_compat.compile_worker import ShippedKernel, launcher_tasks, warm_up
from smarttune.triton_compat.compiler import Specialisation, Specialiser
from smarttune.triton_compat.functions import innermost
from smarttune.triton_compat.targets import TARGETS

TARGET = TARGETS["sm_90"]
CUTOFF_SECONDS = 15.0
# Operations are started until so many builds wait for each worker.
BACKLOG = 16
# Of a longer list, only the first config is recorded.
LONGEST_LIST = 64
LAUNCHES = 5
# Liger sizes its buffers by what these kernels compute, so their launches cannot be skipped.
READ_BY_THE_HOST = "_moe_router"
launch_jit = JITFunction.run
Row = dict[str, Any]


def build(task: Task, path: Path) -> None:
    """Run one build in a worker, and write its result."""

    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, CUTOFF_SECONDS)
    began = time.perf_counter()
    try:
        answer = task()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    seconds = time.perf_counter() - began
    row: Row = {"status": "compile_timeout", "compile_s": CUTOFF_SECONDS}
    if isinstance(answer, Compiled):
        row = {name: getattr(answer, name) for name in ("shared_bytes", "registers", "spills")}
        row |= {"status": "ok", "compile_s": round(answer.seconds, 3)}
    elif answer is not None and seconds < CUTOFF_SECONDS:
        row = {"status": answer.status, "compile_s": round(seconds, 3), "shared_bytes": answer.shared_bytes}
    path.write_text(json.dumps(row))


class Recorder:
    """Stands in for Triton's launches while an operation runs."""

    def __init__(self, pool: Pool, folder: Path) -> None:
        import torch

        torch.set_default_device("cuda")
        self._pool = pool
        self._folder = folder
        self._environment = Environment.capture()
        self._kernels: dict[int, tuple[Specialiser, ShippedKernel]] = {}
        self._flush = torch.empty(100 * 2**20, dtype=torch.int8)
        self.builds: dict[Path, AsyncResult[None]] = {}

    def start(self, operation: Callable[[], Any]) -> list[AsyncResult[None]]:
        """Start the builds of all that the operation would launch."""
        needed = []

        def submit(function: JITFunction, *args: Any, **kwargs: Any) -> None:
            if function.fn.__name__.startswith(READ_BY_THE_HOST):
                launch_jit(function, *args, **kwargs)
                return
            spec, task = self._specialise(function, args, kwargs)
            for each in (*launcher_tasks([spec.plain_signature], TARGET, self._environment), task):
                path = self._path(each)
                if path not in self.builds:
                    self.builds[path] = self._pool.apply_async(build, (each, path))
                needed.append(path)

        def submit_all(tuner: Autotuner, *args: Any, **kwargs: Any) -> None:
            for config in configs_of(tuner, args, kwargs):
                tuner.best_config = config
                tuner.fn.run(*args, **kwargs, **config.all_kwargs())

        run(operation, submit, submit_all)
        return [self.builds[path] for path in needed]

    def record(self, name: str, operation: Callable[[], Any]) -> list[RecordedList]:
        """A list for each tuner, and for each kernel that has none."""
        found: dict[str, RecordedList] = {}
        # The launches of the tuner that is running: their constants, and what was measured.
        launches: list[tuple[Row, Binary]] = []

        def measure(function: JITFunction, *args: Any, **kwargs: Any) -> None:
            spec, task = self._specialise(function, args, kwargs)
            constants = constants_of(function, spec)
            options = {option: spec.options[option] for option in ("num_warps", "num_stages")}
            path = self._path(task)
            results = json.loads(path.read_text()) if path.exists() else {"status": "skipped", "compile_s": 0.0}
            launches.append((constants, Binary(options, workload_of(function, constants), **results)))

        def keep(function: JITFunction) -> None:
            constants, binaries = zip(*launches, strict=True)
            shared = dict(item for item in constants[0].items() if all(item in each.items() for each in constants))
            kernel = f"{function.fn.__module__}.{function.fn.__name__}"
            if all(each.status != "skipped" for each in binaries):
                found.setdefault(f"{kernel} {constants}", RecordedList(name, kernel, shared, binaries))
            launches.clear()

        def untuned(function: JITFunction, *args: Any, **kwargs: Any) -> None:
            measure(function, *args, **kwargs)
            keep(function)
            launch_jit(function, *args, **kwargs)

        def timed(function: JITFunction, *args: Any, **kwargs: Any) -> None:
            measure(function, *args, **kwargs)
            constants, binary = launches[-1]
            if binary.status == "ok":
                launches[-1] = constants, binary._replace(ms=self._time(lambda: launch_jit(function, *args, **kwargs)))

        def tuned(tuner: Autotuner, *args: Any, **kwargs: Any) -> None:
            working = []
            for config in configs_of(tuner, args, kwargs):
                launch_config(tuner, config, args, kwargs, timed)
                constants, binary = launches[-1]
                values = {key: value for key, value in config.all_kwargs().items() if (key, value) != ("num_ctas", 1)}
                launches[-1] = constants, binary._replace(config=values | dict(binary.config))
                working += [config] if binary.ms else []
            keep(innermost(tuner))
            for config in working[:1]:
                launch_config(tuner, config, args, kwargs, launch_jit)

        run(operation, untuned, tuned)
        return list(found.values())

    def _specialise(self, function: JITFunction, args: Any, kwargs: Row) -> tuple[Specialisation, Task]:
        if id(function) not in self._kernels:
            shipped = ShippedKernel(function, TARGET, self._environment)
            self._kernels[id(function)] = Specialiser(function, TARGET, remembers=True), shipped
        specialiser, shipped = self._kernels[id(function)]
        with mock.patch.object(JITFunction, "run", launch_jit):
            spec = specialiser.of_call(args, {k: v for k, v in kwargs.items() if k not in ("grid", "warmup")})
        return spec, shipped.task(spec)

    def _path(self, task: Task) -> Path:
        return self._folder / stable_digest(task.name)

    def _time(self, launch: Callable[[], object]) -> float:
        import torch

        launch()
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(LAUNCHES)]
        # The GPU sleeps for 2 ms while the launches are queued, so that a busy CPU adds no gaps.
        torch.cuda._sleep(4_000_000)
        for start, end in events:
            self._flush.zero_()
            start.record()
            launch()
            end.record()
        torch.cuda.synchronize()
        return float(f"{statistics.median(start.elapsed_time(end) for start, end in events):.4g}")


def constants_of(function: JITFunction, spec: Specialisation) -> Row:
    """The launch's constants that are plain data."""
    named = named_constants(function, spec)
    return {name: value for name, value in named.items() if isinstance(value, int | float | str | None)}


def launch_config(tuner: Autotuner, config: Any, args: Any, kwargs: Row, on_launch: Callable[..., Any]) -> None:
    tuner.best_config = config
    arguments = {**tuner.nargs, **kwargs, **config.all_kwargs()}
    if config.pre_hook is not None:
        config.pre_hook(arguments)
    tuner.pre_hook(arguments, reset_only=True)
    with mock.patch.object(JITFunction, "run", on_launch):
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def configs_of(tuner: Autotuner, args: Any, kwargs: Row) -> list[Any]:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
    return configs if len(configs) <= LONGEST_LIST else configs[:1]


def run(operation: Callable[[], Any], on_launch: Callable[..., None], on_tuner: Callable[..., None]) -> None:
    """Run the operation forward and backward. What it has launched before an error still counts."""
    import torch
    from torch.utils._pytree import tree_leaves

    torch.manual_seed(0)
    with mock.patch.object(JITFunction, "run", on_launch), mock.patch.object(Autotuner, "run", on_tuner):
        try:
            outputs = [each for each in tree_leaves(operation()) if getattr(each, "requires_grad", False)]
            torch.autograd.backward(outputs, [torch.randn_like(each) for each in outputs])
        except Exception:
            traceback.print_exc(limit=-2)


def record_all(recorder: Recorder, workers: int, output: Path) -> None:
    from models.operations import OPERATIONS

    waiting = collections.deque(OPERATIONS)
    started: dict[str, list[AsyncResult[None]]] = {}
    with output.open("w", buffering=1) as file:
        while started or waiting:
            backlog = sum(not each.ready() for each in recorder.builds.values())
            ready = next((name for name, builds in started.items() if all(each.ready() for each in builds)), None)
            if waiting and backlog < BACKLOG * workers:
                name = waiting.popleft()
                started[name] = recorder.start(OPERATIONS[name])
            elif ready is not None:
                del started[ready]
                file.writelines(each.to_line() for each in recorder.record(ready, OPERATIONS[ready]))
                print(f"recorded {ready}", flush=True)
            else:
                time.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=LISTS_FILE)
    parser.add_argument("--workers", type=int, default=15, help="one less than the cores, so that the times are true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        with multiprocessing.get_context("spawn").Pool(options.workers, warm_up) as pool:
            record_all(Recorder(pool, Path(folder)), options.workers, options.output)


if __name__ == "__main__":
    main()
