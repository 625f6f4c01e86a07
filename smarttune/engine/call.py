"""A call: one thing to tune, with its arguments. This is all that the engine knows of it."""

import abc
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from smarttune.core.backend import CompiledConfig, Failure, Launches, Needs, Role, Task
from smarttune.core.config import Config, digest
from smarttune.core.errors import TuningError
from smarttune.core.fingerprints import inexact_values
from smarttune.core.keys import StudyKey
from smarttune.core.trial import Trial
from smarttune.search.compile_model import Prior
from smarttune.search.space import Space


class Call(Launches, abc.ABC):
    """A call's identity, its space, the builds that a config needs, and the tasks that launch it.

    These methods run in the caller's process, and the tasks in workers. The defaults suit a call that needs no device.
    """

    name: str
    space: Space
    # What its trials are stored under, and a digest of the configs that it chooses from.
    study_key: StudyKey
    space_digest = ""

    # The kind of worker that compiles, and the name of the device that times. Searches on one device take turns at it.
    compile_role = Role("compile", Task(int))
    device = ""
    is_gpu_timing = True
    # The most registers that the target gives a thread, and the GPU's multiprocessors, if their number is known.
    max_registers = 255
    processors: int | None = None
    # Whether outputs are checked at all, and whether that is done by comparing configs with each other.
    checks_outputs = False
    votes = False
    # Whether the user has said what the outputs must be, so that one valid config is enough to be believed.
    has_expected = False
    # Whether the baseline would run anyway, and no trial is stored. Then only a finalist that may replace it is checked
    # on repeated launches and on random inputs.
    trusts_baseline = False
    # Whether every config's grid is empty. `check` finds that out.
    launches_nothing = False
    # Whether trials need the launchers among a config's builds. If not, those are only for the caller.
    waits_for_launchers = True
    # Whether studies with the same specialisation are sure to have the same binaries.
    shares_binaries = True
    # The compile-time prior, if the compiler is not Triton.
    prior: Prior | None = None
    # Whether the user chose the configs, and should hear of those that do not compile.
    is_users_space = True
    # How long a trial takes beside its launches, as a multiple of a plain kernel's.
    trial_cost = 1.0
    # The best valid time of its search so far, which the scheduler keeps up to date. Far slower trials are cut short.
    best_ms = math.inf
    # Lines for the summary, about options that were left out of the space.
    notes: Sequence[str] = ()

    @abc.abstractmethod
    def builds(self, config: Config) -> Needs | Failure:
        """What a config needs before its first launch. Each task for a binary answers `Compiled` or `Failure`."""

    @abc.abstractmethod
    def open_task(self, kept: Sequence[str]) -> Task:
        """A task that loads the copies afresh, and answers None or `Failure`. It frees all others but the `kept`."""

    @abc.abstractmethod
    def time_task(self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        """A task that answers `Measurement`, `Failure` or `Needs`. `timeout` is for one launch."""

    def repeat_task(self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        """As `time_task`, but it checks several launches and times none. It is for a call that `checks_outputs`."""
        return self.time_task(compiled, references, timeout)

    @abc.abstractmethod
    def finals_task(self, finalists: Sequence[CompiledConfig], timeout: float) -> Task:
        """A task that times the finalists in turns, and answers a `Timing` for each, or `Failure`."""

    @abc.abstractmethod
    def close_task(self, kept: Sequence[str]) -> Task:
        """A task that frees all copies in the timing worker but the `kept`."""

    def opened(self, scratch_folder: Callable[[], Path]) -> contextlib.AbstractContextManager[None]:
        """Around a whole search. What the search needs in the caller's process is freed when the outermost ends."""
        return contextlib.nullcontext()

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Around each step of a search. Other jobs may run in the same thread between two steps."""
        return contextlib.nullcontext()

    def check(self) -> None:
        """Raise if no config can be launched, whatever its binary."""

    def timing_role(self) -> Role | None:
        """The kind of timing worker to start, or None to time in the caller's process."""
        return Role("timing", Task(int))

    def cannot_open(self, reason: str) -> None:
        """Choose another way to time after `open_task` has failed, or raise."""
        raise TuningError(f"cannot run trials of {self.name}: {reason}")

    def can_batch(self) -> bool:
        """Whether a `time_task` is sure to need no further task, so that several can go to the worker together."""
        return False

    def copies(self) -> tuple[str, float]:
        """The name of its copies in the timing worker, and their bytes. Infinity keeps all others out of the worker."""
        return "", 0.0

    def room_for_others(self) -> float:
        """The bytes that the copies of other searches may take beside its own."""
        return math.inf

    def lack_of_room(self) -> str | None:
        """Why the device has no room for copies of the inputs, or None if it has."""
        return None

    def is_device_crowded(self) -> bool:
        """Whether the caller is likely to want the memory that an idle timing worker holds."""
        return False

    def foreseen_grid(self, config: Config) -> Sequence[int] | None:
        """The grid of a config that may never be tried. Unlike `grid_of`, it runs no hook and touches no tensor."""
        return None

    def is_compiled(self, config: Config) -> bool | None:
        """Whether the config is known to need no compilation, or None if only past searches can tell."""
        return None

    def predicted_compile_s(self, config: Config) -> float | None:
        """The config's compile time as predicted from the source. Without one, no config of a list is dropped."""
        return None

    def is_cached(self, config: Config) -> bool:
        """Whether the compiler's cache has the binary now. It is asked only of a config that would be dropped."""
        return False

    def share_among_shapes(self, shared: dict[str, Any]) -> None:
        """Take a dict in which the calls of a sweep that have this specialisation can pass things on."""

    def on_result(self, trial: Trial) -> None:
        """Hear of a trial whose result is final."""

    def doubt_about(self, config: Config) -> str:
        """Why the checks of a finalist's output say little, or nothing if they are informative."""
        return ""

    def as_users_config(self, config: Config) -> Any:
        return dict(config)

    def winner_traits(self, config: Mapping[str, Any]) -> dict[str, str]:
        """Digests of what a winner's stored form does not show, such as values that are no plain data."""
        return value_traits(config)


def value_traits(config: Mapping[str, Any]) -> dict[str, str]:
    inexact = inexact_values(config)
    return {"values": digest(inexact)} if inexact else {}
