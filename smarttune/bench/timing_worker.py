"""The tasks of a timing worker. They run in the caller's process instead if no worker can take the search."""

import contextlib
import gc
import importlib
import math
import statistics
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from triton.runtime.errors import OutOfResources

from smarttune.bench import driver
from smarttune.bench.checking import Checker
from smarttune.bench.compare import Comparer
from smarttune.bench.gpu import Gpu, enter_gpu, enter_gpu_with_torch, reusing_memory
from smarttune.bench.interpreter import Interpreter, enter_interpreter
from smarttune.bench.launch import (
    Device,
    FunctionFailed,
    Launch,
    OutOfBounds,
    Problem,
    RandomInputs,
    TimedLaunch,
    Unready,
)
from smarttune.bench.runner import Runner
from smarttune.core.backend import Failure, Glimpse, Measurement, Role, Task, Timing
from smarttune.core.errors import RunTimeout, describe, picklable_copy
from smarttune.core.host import NON_BLOCKING, Environment
from smarttune.core.noise import BIAS, MAX_BIAS_MS
from smarttune.core.trial import Status

T = TypeVar("T")
# The most launches in one measurement, in the search and in the finals, and the GPU time that they may take.
SEARCH_ROUNDS = 11
FINAL_ROUNDS = 101
SEARCH_BUDGET_MS = 40.0
FINALS_BUDGET_MS = 125.0
# A config is timed only once if that launch and its first both take this many times the best time so far. The first
# may take so much longer for being the first.
HOPELESS = 1.5
FIRST_LAUNCH_MS = 0.02
# A config gets only so many launches if they all take more than this many times the best time so far.
FIRST_ROUNDS = 3
BEHIND = 1.05
# The finals run in batches of so many rounds, until the winner is known to within this share.
BATCH_ROUNDS = 25
TIE = 0.002
# Telling a gain over the baseline from noise takes so many rounds, if they fit this time.
BASELINE_ROUNDS = 15
BASELINE_BUDGET_MS = 1000.0
# A finalist's output is checked on as many more launches as fit the search's budget, within these limits.
MAX_REPEATS = 16
MIN_REPEATS = 3


class Bench:
    """The trials of one search: for each config, one launch whose output is checked, then timed launches."""

    def __init__(self, problem: Problem, device: Device, comparer: Comparer) -> None:
        self.problem = problem
        self._device = device
        self.runner = Runner(problem, device)
        self._checker = Checker(problem, self.runner, comparer)
        # The checker for the latest random inputs, by their id.
        self._random_checkers: dict[str, Checker] = {}

    def warm_up(self, *, floats_too: bool) -> None:
        """Compile the comparisons while the first configs compile."""
        self.runner.changes()
        if floats_too:
            self._checker.warm_up()

    def trial(self, launch: Launch, references: Sequence[Launch], timeout: float, best_ms: float) -> Measurement:
        run, measurement = self._checker.check(launch, references, timeout, only_likely=True)
        if self._is_interpreted(launch) and launch.kernels is None:
            return replace(measurement, ms=run.ms)
        timed = self.runner.timed(run, [run])
        # A function's checked call says nothing of its time: the host was busy watching it.
        ms = run.ms if launch.kernels is None else self._device.time([timed], timeout)[0]
        # One very long launch measures as well as a series would.
        if ms > 10 * SEARCH_BUDGET_MS or self._is_interpreted(launch):
            return replace(measurement, ms=ms)
        ms = time_in_search(lambda count: self._device.time([timed] * count, timeout), ms, best_ms)
        return replace(measurement, ms=ms)

    def repeats(self, launch: Launch, references: Sequence[Launch], timeout: float) -> Measurement:
        return self._repeats(self._checker, launch, references, timeout)

    def glimpse_on(self, inputs: RandomInputs, launch: Launch, timeout: float) -> Glimpse:
        with self._starting_from(inputs):
            return self._checker.glimpse(self.runner.run(launch, timeout))

    def check_on(
        self, inputs: RandomInputs, launch: Launch, references: Sequence[Launch], timeout: float, *, repeats: bool
    ) -> Measurement:
        if inputs.id not in self._random_checkers:
            for earlier in self._random_checkers.values():
                earlier.free()
            self._random_checkers = {inputs.id: self._checker.for_inputs(inputs)}
        checker = self._random_checkers[inputs.id]
        with self._starting_from(inputs):
            if repeats:
                return self._repeats(checker, launch, references, timeout)
            return checker.check(launch, references, timeout, only_likely=True)[1]

    @contextlib.contextmanager
    def _starting_from(self, inputs: RandomInputs) -> Iterator[None]:
        self.runner.fills = inputs.fills
        try:
            yield
        finally:
            self.runner.fills = {}

    def finals(self, launches: Sequence[Launch], timeout: float, *, has_baseline: bool) -> list[Timing]:
        runs = [self._checker.launch(launch, timeout) for launch in launches]
        timed = [self.runner.timed(run, runs) for run in runs]
        if all(map(self._is_interpreted, launches)):
            rounds = 3 if has_baseline else 2
        else:
            # The first round sets the length of the series.
            slowest = max(self._device.time(timed, timeout))
            fewest = _rounds(BASELINE_BUDGET_MS, slowest, 3, BASELINE_ROUNDS) if has_baseline else 3
            rounds = _rounds(FINALS_BUDGET_MS, slowest, fewest, FINAL_ROUNDS)
        # The warm-up rounds raise the GPU's clocks, and are not counted.
        series = _in_turns(
            self._device, timed, min(rounds, BATCH_ROUNDS), timeout, warm_up=min(rounds, BATCH_ROUNDS) // 4
        )
        while len(series[0]) < rounds and not _is_decided(series):
            more = _in_turns(self._device, timed, min(rounds - len(series[0]), BATCH_ROUNDS), timeout)
            series = [own + added for own, added in zip(series, more, strict=True)]
        if self.problem.gpu is None or self.problem.timer == "wall":
            return [_timing(own, "wall clock") for own in series]
        return [with_bias(_timing(own, each.method)) for own, each in zip(series, timed, strict=True)]

    def _repeats(self, checker: Checker, launch: Launch, references: Sequence[Launch], timeout: float) -> Measurement:
        run, measurement = checker.check(launch, references, timeout)
        most = MIN_REPEATS if self._is_interpreted(launch) else MAX_REPEATS
        return checker.check_repeats(run, measurement, _rounds(SEARCH_BUDGET_MS, run.ms, MIN_REPEATS, most))

    def _is_interpreted(self, launch: Launch) -> bool:
        """Such a launch's time means little, so it is repeated least. Native code is timed with care even on a CPU."""
        return self.problem.gpu is None and (not self.problem.has_functions or bool(launch.kernels))


def time_here(launches: Sequence[TimedLaunch], timer: str, *, on_gpu: bool) -> list[float]:
    """The times of launches that are known to be safe and have run before, taken in turns in the caller's process."""
    device = Gpu(timer, can_abandon=False) if on_gpu else Interpreter(can_abandon=False)
    with contextlib.closing(device):
        slowest = max(device.time(launches, math.inf))
        rounds = _rounds(SEARCH_BUDGET_MS, slowest, 3, BATCH_ROUNDS) if on_gpu else 1
        return list(map(_middle_mean, _in_turns(device, launches, rounds, math.inf, warm_up=rounds // 4)))


def _in_turns(
    device: Device, timed: Sequence[TimedLaunch], rounds: int, timeout: float, warm_up: int = 0
) -> list[list[float]]:
    """Each launch's times. The order rotates, so that clock drift and the place in a round affect all alike."""
    order = [(turn + place) % len(timed) for turn in range(warm_up + rounds) for place in range(len(timed))]
    times = device.time([timed[index] for index in order], timeout)
    counted = list(zip(order, times, strict=True))[warm_up * len(timed) :]
    return [[ms for index, ms in counted if index == own] for own in range(len(timed))]


def _rounds(budget_ms: float, launch_ms: float, fewest: int, most: int) -> int:
    return max(min(most, int(budget_ms / max(launch_ms, 1e-6))), fewest)


def _middle_mean(times: Sequence[float]) -> float:
    """The mean of the middle half: as robust as a median, and finer than the 32 ns in which GPU events tick."""
    quarter = (len(times) + 1) // 4
    return statistics.fmean(sorted(times)[quarter : len(times) - quarter])


def _is_decided(series: Sequence[Sequence[float]]) -> bool:
    """Whether more rounds are unlikely to show that another finalist is faster than the leader by more than a tie."""
    leader, *others = sorted(_timing(times, "") for times in series)
    # For normal noise, the standard error of such a mean is 1.6 times half the interquartile range over the root of n.
    errors = [1.6 * math.hypot(leader.noise_ms, each.noise_ms) / math.sqrt(len(series[0])) for each in others]
    return all(each.ms - 2 * error >= (1 - TIE) * leader.ms for each, error in zip(others, errors, strict=True))


def time_in_search(launch: Callable[[int], list[float]], first_ms: float, best_ms: float) -> float:
    """A config's time, from fewer launches the farther it is behind. `launch` gives the times of so many."""
    rounds = _rounds(SEARCH_BUDGET_MS, first_ms, 1, SEARCH_ROUNDS)
    if first_ms > HOPELESS * best_ms + FIRST_LAUNCH_MS:
        (again,) = launch(1)
        if again > HOPELESS * best_ms:
            return min(first_ms, again)
    times = launch(min(rounds, FIRST_ROUNDS))
    if min(times) <= BEHIND * best_ms + MAX_BIAS_MS:
        times += launch(rounds - len(times))
    return _middle_mean(times)


def _timing(times: Sequence[float], method: str) -> Timing:
    low, _, high = statistics.quantiles(times, method="inclusive")
    return Timing(_middle_mean(times), (high - low) / 2, method)


def with_bias(timing: Timing) -> Timing:
    """A GPU's timing, with a noise that also covers the timer's systematic error."""
    return timing._replace(noise_ms=max(timing.noise_ms, min(BIAS * timing.ms, MAX_BIAS_MS) / 2))


class _Open(threading.local):
    """The benches that this thread has open, by their searches. In the caller's process, each GPU has a thread."""

    def __init__(self) -> None:
        self.benches: dict[str, Bench] = {}
        self.environment: Environment | None = None
        self.has_worked = False


_opened = _Open()


def timing_role(place: str, gpu: bytes | None, *, with_torch: bool, specialises: bool) -> Role:
    """A worker that `specialises` launches needs real jit functions, and interprets only while it runs one."""
    interprets = gpu is None and not specialises
    name = f"timing ({place}{', with torch' * with_torch}{', interpreting' * interprets})"
    environment = {"TRITON_INTERPRET": str(int(interprets)), **NON_BLOCKING}
    return Role(name, Task(warm_up, (gpu, with_torch)), environment, holds_device=gpu is not None, forks=gpu is None)


def warm_up(gpu: bytes | None, with_torch: bool) -> None:
    if gpu is None:
        if with_torch:
            importlib.import_module("torch")
        enter_interpreter()
    else:
        (enter_gpu_with_torch if with_torch else enter_gpu)(gpu)
    gc.freeze()


def open_problem(problem: Problem, kept: Collection[str]) -> Failure | None:
    """Load the problem's copies afresh, in the place of all others but those of the `kept` searches."""

    def prepare(bench: Bench) -> None:
        # In its first search a worker is behind the compilers. In later ones it waits for them, with time to spare.
        bench.warm_up(floats_too=_opened.has_worked and problem.gpu is not None)
        _opened.has_worked = True

    with reusing_memory() if problem.gpu else contextlib.nullcontext():
        close_problems(kept)
        return _on_bench(problem, prepare)


def time_trial(
    problem: Problem, launch: Launch, references: Sequence[Launch], timeout: float, best_ms: float = math.inf
) -> Measurement | Unready | Failure:
    def trial(bench: Bench) -> Measurement | Unready:
        try:
            return bench.trial(launch, references, timeout, best_ms)
        except Unready as unready:
            return replace(unready, has_ruined_context=not _context_lives(problem))

    return _on_bench(problem, trial)


def check_repeats(
    problem: Problem, launch: Launch, references: Sequence[Launch], timeout: float
) -> Measurement | Failure:
    return _on_bench(problem, lambda bench: bench.repeats(launch, references, timeout))


def try_random_inputs(problem: Problem, inputs: RandomInputs, launch: Launch, timeout: float) -> Glimpse | Failure:
    return _on_bench(problem, lambda bench: bench.glimpse_on(inputs, launch, timeout))


def check_on_random_inputs(
    problem: Problem, inputs: RandomInputs, launch: Launch, references: Sequence[Launch], timeout: float, repeats: bool
) -> Measurement | Failure:
    return _on_bench(problem, lambda bench: bench.check_on(inputs, launch, references, timeout, repeats=repeats))


def time_finals(
    problem: Problem, launches: Sequence[Launch], timeout: float, has_baseline: bool
) -> list[Timing] | Failure:
    return _on_bench(problem, lambda bench: bench.finals(launches, timeout, has_baseline=has_baseline))


def close_problems(kept: Collection[str]) -> None:
    """Free the copies of all searches but these."""
    for search in _opened.benches.keys() - kept:
        close_problem(search)


def close_problem(search: str) -> None:
    if search in _opened.benches:
        _opened.benches.pop(search).runner.close()


def _on_bench(problem: Problem, work: Callable[[Bench], T]) -> T | Failure:
    try:
        bench = _open(problem)
        try:
            return work(bench)
        finally:
            if problem.in_caller:
                bench.runner.put_back()
    except RunTimeout as error:
        return Failure(Status.RUN_TIMEOUT, str(error), fatal=True)
    except OutOfBounds as error:
        close_problems(())  # Any copy may have been hit, so the next task loads them anew.
        return Failure(Status.LAUNCH_ERROR, str(error))
    except (OutOfResources, MemoryError) as error:
        return Failure(Status.OUT_OF_RESOURCES, describe(error), exception=picklable_copy(error))
    except FunctionFailed as error:
        cause = picklable_copy(error.__cause__ or error)
        return Failure(Status.LAUNCH_ERROR, str(error), fatal=not _context_lives(problem), exception=cause)
    except Exception as error:
        fatal = not _context_lives(problem)
        return Failure(Status.LAUNCH_ERROR, describe(error), fatal=fatal, exception=picklable_copy(error))


def _open(problem: Problem) -> Bench:
    in_worker = not problem.in_caller
    bench = _opened.benches.get(problem.search)
    is_loaded = bench is not None and bench.problem.id == problem.id
    if in_worker and not (is_loaded and _opened.environment == problem.environment):
        problem.environment.apply()
        _opened.environment = problem.environment
    if not is_loaded:
        close_problem(problem.search)
        device = Gpu(problem.timer, can_abandon=in_worker) if problem.gpu else Interpreter(can_abandon=in_worker)
        with contextlib.ExitStack() as on_error:
            on_error.callback(device.close)
            _opened.benches[problem.search] = Bench(problem, device, device.comparer)
            on_error.pop_all()
    return _opened.benches[problem.search]


def _context_lives(problem: Problem) -> bool:
    """After an illegal access, every CUDA call in the process fails."""
    try:
        if problem.gpu is not None:
            driver.synchronize_context()
    except driver.DriverError:
        return False
    return True
