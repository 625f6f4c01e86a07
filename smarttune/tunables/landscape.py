"""A recorded landscape as a tunable: every config's compile time and run time, read from a CSV file."""

import functools
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from smarttune.core.backend import Compiled, CompiledConfig, Failure, Measurement, Simulated, Task
from smarttune.core.config import Config, config_key
from smarttune.core.errors import InputError
from smarttune.core.keys import StudyKey
from smarttune.core.trial import Status
from smarttune.search.compile_model import load_prior
from smarttune.search.space import Space
from smarttune.tunables.base import Tunable

# What the replay clock charges, in seconds.
TIMING_OVERHEAD = 0.008
SHARED_MEMORY_CHECK = 0.02
CACHE_HIT = 0.02
# The H200's shared memory. A row that is out of resources with less failed only after its whole compilation.
SHARED_LIMIT = 232448


@dataclass(frozen=True)
class Row:
    """What was recorded of one config."""

    config: Config
    status: Status
    compile_s: float
    before_llir_s: float | None
    shared_bytes: int | None
    registers: int | None
    spills: int | None
    # By shape: the truth, and the noisier measurement that a search gets.
    ms: dict[str, float]
    quick_ms: dict[str, float]


@dataclass(frozen=True)
class Landscape:
    """A space in which every config has been compiled and timed, at one or more shapes."""

    name: str
    shapes: tuple[str, ...]
    rows: dict[str, Row]

    @functools.cached_property
    def space(self) -> Space:
        return Space.of_configs([row.config for row in self.rows.values()])

    def best_ms(self, shape: str) -> float:
        return min(row.ms[shape] for row in self.rows.values() if row.status is Status.OK and shape in row.ms)

    def slowdown(self, config: Config, shape: str) -> float:
        return self.rows[config_key(config)].ms[shape] / self.best_ms(shape)


class LandscapeTunable(Tunable):
    """One shape of a landscape. Its tasks answer at once, with the time that they stand for."""

    votes = False

    def __init__(
        self, landscape: Landscape, shape: str, binaries: Collection[str] = (), study_key: StudyKey | None = None
    ) -> None:
        """`binaries` plays the compiler's cache: it has the keys of the configs that earlier searches compiled."""
        super().__init__(
            study_key or StudyKey(landscape.name, "", "", "", "", {}, "", sizes_in(shape)), landscape.space
        )
        self._rows, self._shape, self._binaries = landscape.rows, shape, binaries
        self.prior = load_prior(for_replay=True)

    def compile_task(self, config: Config) -> Task | Failure:
        return Task(self._compile, (config_key(config),))

    def open_task(self) -> Task:
        return Task(Simulated, (0.0, None))

    def cannot_open(self, reason: str) -> None:
        raise InputError(reason)

    def time_task(self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        key = config_key(compiled.config)
        row = self._rows[key]
        if row.status is not Status.OK or self._shape not in row.ms:
            status = Status.LAUNCH_ERROR if row.status is Status.OK else row.status
            return Task(Simulated, (TIMING_OVERHEAD, Failure(status, "as recorded")))
        seconds = TIMING_OVERHEAD + min(10 * row.ms[self._shape], 50) / 1e3
        return Task(Simulated, (seconds, Measurement(row.quick_ms[self._shape])))

    def repeat_task(
        self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float
    ) -> Task | None:
        return None

    def finals_task(self, finalists: Sequence[CompiledConfig], timeout: float) -> Task:
        times = [self._rows[config_key(finalist.config)].ms[self._shape] for finalist in finalists]
        return Task(Simulated, (sum(TIMING_OVERHEAD + min(25 * ms, 125) / 1e3 for ms in times), times))

    def close_task(self) -> Task:
        return Task(Simulated, (0.0, None))

    def _compile(self, key: str) -> Simulated:
        row = self._rows[key]
        if row.status is Status.COMPILE_TIMEOUT:
            return Simulated(math.inf, None)
        if row.status is Status.COMPILE_ERROR:
            return Simulated(row.compile_s, Failure(row.status, "as recorded"))
        if row.status is Status.OUT_OF_RESOURCES:
            early = row.before_llir_s is not None and (row.shared_bytes or 0) > SHARED_LIMIT
            seconds = (row.before_llir_s or 0) + SHARED_MEMORY_CHECK if early else row.compile_s
            return Simulated(seconds, Failure(row.status, "as recorded", shared_bytes=row.shared_bytes))
        cached = key in self._binaries
        seconds = CACHE_HIT if cached else row.compile_s
        return Simulated(seconds, Compiled(key, seconds, cached, row.shared_bytes, row.registers, row.spills))


def sizes_in(shape: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", shape)))
