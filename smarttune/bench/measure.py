"""Running trials on copies: one launch whose output is checked, then timed launches."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from smarttune.bench.checking import Checker
from smarttune.bench.compare import Comparer
from smarttune.bench.launch import Device, Launch, Problem
from smarttune.bench.runner import Runner
from smarttune.core.backend import Measurement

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
