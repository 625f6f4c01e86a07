"""What a timing worker runs; or the caller's process, where there is no room for copies."""

import contextlib
import gc
import importlib
import statistics
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Any, TypeVar

from triton.runtime.errors import OutOfResources

from smarttune.bench import driver
from smarttune.bench.checking import Checker
from smarttune.bench.compare import Comparer
from smarttune.bench.gpu import Gpu, enter_gpu, enter_gpu_with_torch
from smarttune.bench.interpreter import Interpreter, enter_interpreter
from smarttune.bench.launch import Device, Launch, Problem
from smarttune.bench.runner import OutOfBounds, Runner
from smarttune.core.backend import Failure, Measurement, Role, Task
from smarttune.core.environment import NON_BLOCKING
from smarttune.core.errors import RunTimeout, describe, portable
from smarttune.core.threads import in_thread
from smarttune.core.trial import Status
from smarttune.triton_compat.loading import build_launcher

T = TypeVar("T")
# The GPU time that one reading may take, if a launch is long.
SEARCH_BUDGET_MS = 40.0
FINALS_BUDGET_MS = 125.0
# A finalist's output is compared on this many more launches, or on the fewest if they would exceed the search's budget.
MOST_REPEATS, FEWEST_REPEATS = 16, 3


class Bench:
    def __init__(self, problem: Problem, device: Device, comparer: Comparer) -> None:
        self.problem, self._device = problem, device
        self._runner = Runner(problem, device)
        self._checker = Checker(problem, self._runner, comparer)

    def warm_up(self, *, floats_too: bool) -> None:
        """Compile the comparisons while the first configs compile."""
        for copy in self._runner.copies[:1]:
            copy.changes()
        if floats_too:
            self._checker.warm_up()

    def trial(self, launch: Launch, references: Sequence[Launch], timeout: float) -> Measurement:
        run, reading = self._checker.check(launch, references, timeout)
        # After the first, a launch this long is as good a reading as a series.
        rounds = min(self._device.search_rounds, int(SEARCH_BUDGET_MS / max(run.ms, 1e-6)))
        if rounds == 0 and run.ms > 10 * SEARCH_BUDGET_MS:
            return reading
        times = self._device.time([self._runner.shot(run, [run])] * max(rounds, 1), timeout)
        return replace(reading, ms=_middle_mean(times))

    def repeats(self, launch: Launch, references: Sequence[Launch], timeout: float) -> Measurement:
        run, reading = self._checker.check(launch, references, timeout)
        count = max(min(MOST_REPEATS, int(SEARCH_BUDGET_MS / max(run.ms, 1e-6))), FEWEST_REPEATS)
        return self._checker.check_repeats(run, reading, count)

    def finals(self, launches: Sequence[Launch], timeout: float) -> list[float]:
        runs = [self._checker.launch(launch, timeout) for launch in launches]
        shots = [self._runner.shot(run, runs) for run in runs]
        # A round to size the series by, then rounds that bring the GPU up to its clocks and are not counted.
        slowest = max(self._device.time(shots, timeout))
        rounds = max(min(self._device.final_rounds, int(FINALS_BUDGET_MS / max(slowest, 1e-6))), 3)
        warm_up = rounds // 4
        # The order turns, so that drift and each config's predecessor touch all alike.
        order = [(turn + place) % len(shots) for turn in range(warm_up + rounds) for place in range(len(shots))]
        times = self._device.time([shots[index] for index in order], timeout)
        counted = list(zip(order, times, strict=True))[warm_up * len(shots) :]
        return [_middle_mean([ms for index, ms in counted if index == own]) for own in range(len(shots))]

    def put_back(self) -> None:
        for copy in self._runner.copies:
            copy.put_back()
        self._device.synchronize()

    def close(self) -> None:
        self._runner.close()


def _middle_mean(times: Sequence[float]) -> float:
    """The mean of the middle half: as robust as a median, and finer than the 32 ns in which GPU events tick."""
    quarter = (len(times) + 1) // 4
    return statistics.fmean(sorted(times)[quarter : len(times) - quarter])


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
