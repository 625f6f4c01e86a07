"""What a timing worker runs; or the caller's process, where there is no room for copies."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from triton.runtime.errors import OutOfResources

from smarttune.backends.triton import cuda, private
from smarttune.backends.triton.bench import Bench, OutOfBounds
from smarttune.backends.triton.device import RunTimeout
from smarttune.backends.triton.gpu import Gpu, enter_gpu
from smarttune.backends.triton.interpreter import Interpreter, enter_interpreter
from smarttune.backends.triton.launch import Launch, Problem
from smarttune.core.backend import Failure, Reading, Role, Task
from smarttune.core.errors import describe
from smarttune.core.trial import Status

T = TypeVar("T")

_bench: Bench | None = None
_has_worked = False


def timing_role(gpu: bytes | None) -> Role:
    if gpu is None:
        return Role("interpreter", Task(warm_up, (None,)), {"TRITON_INTERPRET": "1"})
    return Role(f"timing (GPU {gpu.hex()})", Task(warm_up, (gpu,)), {"TRITON_INTERPRET": "0"}, holds_device=True)


def warm_up(gpu: bytes | None) -> None:
    if gpu is None:
        enter_interpreter()
    else:
        enter_gpu(gpu)
    gc.freeze()


def open_problem(problem: Problem, signature: dict[str, Any] | None) -> Failure | None:
    with ThreadPoolExecutor(1) as beside:

        def warm_up(bench: Bench) -> None:
            # Only a head start: if it fails, so does the first launch, which then reports why.
            if signature is not None and problem.gpu is not None:
                beside.submit(private.build_launcher, signature)
            global _has_worked
            # A new worker is late already. Later ones wait for the compilers, with time to spare.
            bench.warm_up(floats_too=_has_worked and problem.gpu is not None)
            _has_worked = True

        return _on_bench(problem, warm_up)


def time_trial(problem: Problem, launch: Launch, witnesses: Sequence[Launch], timeout: float) -> Reading | Failure:
    return _on_bench(problem, lambda bench: bench.trial(launch, witnesses, timeout))


def time_finals(problem: Problem, launches: Sequence[Launch], timeout: float) -> list[float] | Failure:
    return _on_bench(problem, lambda bench: bench.finals(launches, timeout))


def close_problem() -> None:
    global _bench
    bench, _bench = _bench, None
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
        return Failure(Status.OUT_OF_RESOURCES, describe(error))
    except Exception as error:
        return Failure(Status.LAUNCH_ERROR, describe(error), fatal=not _context_lives(problem))


def _open(problem: Problem) -> Bench:
    global _bench
    if _bench is None or _bench.problem.id != problem.id:
        close_problem()
        if not problem.in_place:
            problem.environment.apply()
        device: Interpreter | Gpu
        device = (
            Interpreter(problem.kernel) if problem.gpu is None else Gpu(problem.timer, can_abandon=not problem.in_place)
        )
        with contextlib.ExitStack() as on_error:
            on_error.callback(device.close)
            _bench = Bench(problem, device, device.comparer)
            on_error.pop_all()
    return _bench


def _context_lives(problem: Problem) -> bool:
    """After an illegal access, every CUDA call in the process fails."""
    try:
        if problem.gpu is not None:
            cuda.synchronize_context()
    except cuda.CudaError:
        return False
    return True
