"""What a timing worker runs; or the caller's process, where there is no room for copies."""

import contextlib
import gc
import importlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, TypeVar

from triton.runtime.errors import OutOfResources

from smarttune.bench import driver
from smarttune.bench.gpu import Gpu, enter_gpu, enter_gpu_with_torch
from smarttune.bench.interpreter import Interpreter, enter_interpreter
from smarttune.bench.launch import Launch, Problem
from smarttune.bench.measure import Bench
from smarttune.bench.runner import OutOfBounds
from smarttune.core.backend import Failure, Measurement, Role, Task
from smarttune.core.environment import NON_BLOCKING
from smarttune.core.errors import RunTimeout, describe, portable
from smarttune.core.threads import in_thread
from smarttune.core.trial import Status
from smarttune.triton_compat.loading import build_launcher

T = TypeVar("T")


class _Open(threading.local):
    """In the caller's process, each GPU has a thread."""

    bench: Bench | None = None


_opened = _Open()
_has_worked = False


def timing_role(place: str, gpu: bytes | None, *, with_torch: bool) -> Role:
    name, start = f"timing ({place}{', with torch' * with_torch})", Task(warm_up, (gpu, with_torch))
    return Role(name, start, {"TRITON_INTERPRET": "0" if gpu else "1", **NON_BLOCKING}, holds_device=gpu is not None)


def warm_up(gpu: bytes | None, with_torch: bool) -> None:
    if with_torch:
        importlib.import_module("torch")
    if gpu is None:
        enter_interpreter()
    else:
        (enter_gpu_with_torch if with_torch else enter_gpu)(gpu)
    gc.freeze()


def open_problem(problem: Problem, signature: dict[str, Any] | None) -> Failure | None:
    def warm_up(bench: Bench) -> None:
        # Only a head start: if it fails, so does the first launch, which then reports why.
        beside = [in_thread(build_launcher, signature)] if signature and problem.gpu else []
        global _has_worked
        # A new worker is late already. Later ones wait for the compilers, with time to spare.
        bench.warm_up(floats_too=_has_worked and problem.gpu is not None)
        _has_worked = True
        wait(beside)

    return _on_bench(problem, warm_up)


def time_trial(problem: Problem, launch: Launch, references: Sequence[Launch], timeout: float) -> Measurement | Failure:
    return _on_bench(problem, lambda bench: bench.trial(launch, references, timeout))


def check_repeats(
    problem: Problem, launch: Launch, references: Sequence[Launch], timeout: float
) -> Measurement | Failure:
    return _on_bench(problem, lambda bench: bench.repeats(launch, references, timeout))


def time_finals(problem: Problem, launches: Sequence[Launch], timeout: float) -> list[float] | Failure:
    return _on_bench(problem, lambda bench: bench.finals(launches, timeout))


def close_problem() -> None:
    bench, _opened.bench = _opened.bench, None
    if bench is not None:
        bench.close()


def _on_bench(problem: Problem, work: Callable[[Bench], T]) -> T | Failure:
    try:
        bench = _open(problem)
        try:
            return work(bench)
        finally:
            if problem.in_place:
                bench.put_back()
    except RunTimeout as error:
        return Failure(Status.RUN_TIMEOUT, str(error), fatal=True)
    except OutOfBounds as error:
        close_problem()  # Any copy may have been hit, so the next task loads them anew.
        return Failure(Status.LAUNCH_ERROR, str(error))
    except (OutOfResources, MemoryError) as error:
        return Failure(Status.OUT_OF_RESOURCES, describe(error), exception=portable(error))
    except Exception as error:
        return Failure(
            Status.LAUNCH_ERROR, describe(error), fatal=not _context_lives(problem), exception=portable(error)
        )


def _open(problem: Problem) -> Bench:
    if _opened.bench is None or _opened.bench.problem.id != problem.id:
        close_problem()
        if not problem.in_place:
            problem.environment.apply()
        device: Interpreter | Gpu
        if problem.gpu is None:
            device = Interpreter(has_functions=problem.has_functions)
        else:
            device = Gpu(problem.timer, can_abandon=not problem.in_place)
        with contextlib.ExitStack() as on_error:
            on_error.callback(device.close)
            _opened.bench = Bench(problem, device, device.comparer)
            on_error.pop_all()
    return _opened.bench


def _context_lives(problem: Problem) -> bool:
    """After an illegal access, every CUDA call in the process fails."""
    try:
        if problem.gpu is not None:
            driver.synchronize_context()
    except driver.DriverError:
        return False
    return True
