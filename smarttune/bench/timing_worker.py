"""The tasks of a timing worker. They run in the caller's process instead if the GPU has no room for copies."""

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
from smarttune.core.errors import RunTimeout, describe, picklable_copy
from smarttune.core.host import NON_BLOCKING
from smarttune.core.threads import in_thread
from smarttune.core.trial import Status
from smarttune.triton_compat.loading import build_launcher

T = TypeVar("T")
# The most launches in one measurement, in the search and in the finals, and the GPU time that they may take.
SEARCH_ROUNDS, FINAL_ROUNDS = 11, 101
SEARCH_BUDGET_MS, FINALS_BUDGET_MS = 40.0, 125.0
# A finalist's output is checked on as many more launches as fit the search's budget, within these limits.
MAX_REPEATS, MIN_REPEATS = 16, 3


class Bench:
    """The trials of one search: for each config, one launch whose output is checked, then timed launches."""

    def __init__(self, problem: Problem, device: Device, comparer: Comparer) -> None:
        self.problem, self._device = problem, device
        # The interpreter's times mean little. A user's function runs natively, so it is timed with care even on a CPU.
        is_rough = problem.gpu is None and not problem.has_functions
        self._search_rounds, self._final_rounds = (1, 3) if is_rough else (SEARCH_ROUNDS, FINAL_ROUNDS)
        self.runner = Runner(problem, device)
        self._checker = Checker(problem, self.runner, comparer)

    def warm_up(self, *, floats_too: bool) -> None:
        """Compile the comparisons while the first configs compile."""
        for copy in self.runner.copies[:1]:
            copy.changes()
        if floats_too:
            self._checker.warm_up()

    def trial(self, launch: Launch, references: Sequence[Launch], timeout: float) -> Measurement:
        run, measurement = self._checker.check(launch, references, timeout)
        # One very long launch measures as well as a series would.
        if run.ms > 10 * SEARCH_BUDGET_MS:
            return measurement
        rounds = _rounds(SEARCH_BUDGET_MS, run.ms, 1, self._search_rounds)
        times = self._device.time([self.runner.timed(run, [run])] * rounds, timeout)
        return replace(measurement, ms=_middle_mean(times))

    def repeats(self, launch: Launch, references: Sequence[Launch], timeout: float) -> Measurement:
        run, measurement = self._checker.check(launch, references, timeout)
        count = _rounds(SEARCH_BUDGET_MS, run.ms, MIN_REPEATS, MAX_REPEATS)
        return self._checker.check_repeats(run, measurement, count)

    def finals(self, launches: Sequence[Launch], timeout: float) -> list[float]:
        runs = [self._checker.launch(launch, timeout) for launch in launches]
        timed = [self.runner.timed(run, runs) for run in runs]
        # The first round sets the length of the series. The warm-up rounds raise the GPU's clocks, and are not counted.
        rounds = _rounds(FINALS_BUDGET_MS, max(self._device.time(timed, timeout)), 3, self._final_rounds)
        warm_up = rounds // 4
        # The order rotates, so that clock drift and the place in a round affect all finalists alike.
        order = [(turn + place) % len(timed) for turn in range(warm_up + rounds) for place in range(len(timed))]
        times = self._device.time([timed[index] for index in order], timeout)
        counted = list(zip(order, times, strict=True))[warm_up * len(timed) :]
        return [_middle_mean([ms for index, ms in counted if index == own]) for own in range(len(timed))]


def _rounds(budget_ms: float, launch_ms: float, fewest: int, most: int) -> int:
    return max(min(most, int(budget_ms / max(launch_ms, 1e-6))), fewest)


def _middle_mean(times: Sequence[float]) -> float:
    """The mean of the middle half: as robust as a median, and finer than the 32 ns in which GPU events tick."""
    quarter = (len(times) + 1) // 4
    return statistics.fmean(sorted(times)[quarter : len(times) - quarter])


class _Open(threading.local):
    """The bench that this thread has open. In the caller's process, each GPU has its own thread."""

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
    def prepare(bench: Bench) -> None:
        # An error in building the launcher is ignored here: the first launch meets it again, and reports it.
        beside = [in_thread(build_launcher, signature)] if signature and problem.gpu else []
        global _has_worked
        # In its first search a worker is behind the compilers. In later ones it waits for them, with time to spare.
        bench.warm_up(floats_too=_has_worked and problem.gpu is not None)
        _has_worked = True
        wait(beside)

    return _on_bench(problem, prepare)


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
        bench.runner.close()


def _on_bench(problem: Problem, work: Callable[[Bench], T]) -> T | Failure:
    try:
        bench = _open(problem)
        try:
            return work(bench)
        finally:
            if problem.in_place:
                bench.runner.put_back()
    except RunTimeout as error:
        return Failure(Status.RUN_TIMEOUT, str(error), fatal=True)
    except OutOfBounds as error:
        close_problem()  # Any copy may have been hit, so the next task loads them anew.
        return Failure(Status.LAUNCH_ERROR, str(error))
    except (OutOfResources, MemoryError) as error:
        return Failure(Status.OUT_OF_RESOURCES, describe(error), exception=picklable_copy(error))
    except Exception as error:
        fatal = not _context_lives(problem)
        return Failure(Status.LAUNCH_ERROR, describe(error), fatal=fatal, exception=picklable_copy(error))


def _open(problem: Problem) -> Bench:
    if _opened.bench is None or _opened.bench.problem.id != problem.id:
        close_problem()
        if not problem.in_place:
            problem.environment.apply()
        device = Interpreter() if problem.gpu is None else Gpu(problem.timer, can_abandon=not problem.in_place)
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
