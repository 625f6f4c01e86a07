"""What the scheduler asks of a backend, and what comes back from its workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from smarttune.core.config import Config
from smarttune.core.trial import Status, Trial


@dataclass(frozen=True)
class Task:
    """A call for a worker: a module-level function and plain data."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    in_caller: bool = False
    # Completes a `Measurement` in the caller's process, which alone has the user's functions.
    then: "Callable[[Measurement], Measurement] | None" = None

    def __call__(self) -> Any:
        return self.function(*self.args)


@dataclass(frozen=True)
class Role:
    """A kind of worker: its name, its start-up work and its environment."""

    name: str
    warm_up: Task
    environment: Mapping[str, str] = field(default_factory=dict)
    # Its death is waited for, so that its memory and its kernels are off the GPU before anything else is timed.
    holds_device: bool = False


@dataclass(frozen=True)
class Failure:
    """The answer to any task that did not succeed."""

    status: Status
    error: str
    # The worker can no longer be trusted, and is replaced.
    fatal: bool = False
    shared_bytes: int | None = None
    # For an autotuner's `post_hook`, if it survives being pickled.
    exception: BaseException | None = None


@dataclass(frozen=True)
class Compiled:
    """The answer to a compile task."""

    binary: Any
    seconds: float
    cached: bool = False
    shared_bytes: int | None = None
    registers: int | None = None
    spills: int | None = None


@dataclass(frozen=True)
class Measurement:
    """The answer to a timing task."""

    ms: float
    # How the output misses `expected`, or that of another implementation, if it does.
    mismatch: str | None = None
    # For each reference, by its config's key: the outputs that differ from its own, and how.
    differences: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # Counts of things that are faults only if another config has fewer, such as elements left unwritten.
    anomalies: Mapping[str, int] = field(default_factory=dict)
    # If the mismatch is only with another implementation: the outputs that differ.
    unlike_other_winner: tuple[str, ...] = ()
    # All that it wrote was compared with known values, or is exempt.
    needs_no_vote: bool = False
    # After repeated launches: the outputs that differ between them, and how.
    unstable: Mapping[str, str] = field(default_factory=dict)
    # For outputs that a user's function compares: their bytes, once for each different launch.
    contents: Mapping[str, Sequence[bytes]] = field(default_factory=dict)


@dataclass(frozen=True)
class Simulated:
    """How a simulated task answers: at once, with the time that it stands for."""

    seconds: float
    answer: Any


@dataclass(frozen=True)
class CompiledConfig:
    """A compiled config, ready to launch."""

    config: Config
    binary: Any


class Launches:
    """What a study asks about each config's launch, and tells about its end. By itself it knows of no launches."""

    def grid_of(self, config: Config) -> Sequence[int] | None:
        return None

    def traits_of(self, config: Config) -> Mapping[str, Any]:
        """What the config's time depends on besides its own values and its grid, as plain data."""
        return {}

    def on_result(self, trial: Trial) -> None:
        return


class Backend(Protocol):
    """Turns configs into tasks. These methods run in the caller's process, the tasks in workers."""

    @property
    def votes(self) -> bool:
        """Whether outputs are judged by comparing configs with each other."""

    def compile_task(self, config: Config) -> Task | Failure:
        """A task that answers `Compiled` or `Failure`."""

    def open_task(self) -> Task:
        """A task that readies a timing worker, and answers None or `Failure`."""

    def cannot_open(self, reason: str) -> None:
        """Choose another way to time after `open_task` failed, or raise `TuningError`."""

    def time_task(self, candidate: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        """A task that answers `Measurement` or `Failure`. `timeout` is for one launch."""

    def repeat_task(
        self, candidate: CompiledConfig, references: Sequence[CompiledConfig], timeout: float
    ) -> Task | None:
        """As `time_task`, but it checks several launches and times none. None if there is nothing to check."""

    def finals_task(self, finalists: Sequence[CompiledConfig], timeout: float) -> Task:
        """A task that times the finalists in turns, and answers their milliseconds or `Failure`."""

    def close_task(self) -> Task:
        """A task that frees what the timing worker holds for this search."""


@dataclass(frozen=True)
class Access:
    """For each tensor among the kernel's arguments, in order: whether it may be read, and written."""

    reads: tuple[bool, ...]
    writes: tuple[bool, ...]


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, as its files in Triton's cache."""

    files: dict[str, str]
    hash: str
    signature: dict[str, Any]
    access: Access | None
    precision: str
    # In place of the files: a pickle of what a user's compile function returned.
    artifact: bytes | None = None
