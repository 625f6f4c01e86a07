"""What the scheduler asks of a backend, and what comes back from its workers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from smarttune.core.config import Config
from smarttune.core.trial import Status, Trial


@dataclass(frozen=True)
class Task:
    """A call for a worker: a module-level function and plain data."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    in_caller: bool = False
    # Completes any answer but a `Failure` in the caller's process, which alone has the user's functions.
    # For a timing task it may give another task, whose answer then counts in this one's place.
    then: Callable[[Any], Any] | None = None
    # The same for a timing task's `Failure`. After a fatal one it gives no task.
    otherwise: Callable[["Failure"], Any] | None = None

    def __call__(self) -> Any:
        return self.function(*self.args)


@dataclass(frozen=True)
class DroppableTask(Task):
    """A compilation that can predict its rest from its IR. Its function takes a limit for that as one more argument."""

    def with_limit(self, model_seconds: float) -> Task:
        """If the rest is predicted to take longer, the task answers `Dropped`."""
        return Task(self.function, (*self.args, model_seconds))


class IrForecast(NamedTuple):
    """What is known of a compilation once it has its TTGIR."""

    seconds_so_far: float
    # The later stages, as the IR model predicts them for the host that recorded its data.
    model_seconds: float


@dataclass(frozen=True)
class Role:
    """A kind of worker: its name, its start-up work and its environment."""

    name: str
    warm_up: Task
    environment: Mapping[str, str] = field(default_factory=dict)
    # If set, the pool waits for a killed worker to exit, so that it is off the GPU before anything else is timed.
    holds_device: bool = False
    # If set, one process does the start-up work, and the workers are its forks. That work must leave no thread running.
    forks: bool = False
    # If set too, that process is a fork of the caller's, and has its objects. The role's environment is then ignored.
    inherits: bool = False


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
    # None if the later stages did not have to run.
    forecast: IrForecast | None = None
    # Configs with the same value launch the very same code, if the task can tell.
    program: str | None = None


@dataclass(frozen=True)
class Dropped:
    """The answer to a compile task that ended early because of its limit. The worker lives on."""

    forecast: IrForecast


@dataclass(frozen=True)
class Incomplete:
    """The answer for a config whose binaries are found by launching it. It is launched again when these are ready."""

    # Compile tasks by the name of their binary, which configs may share. The first is certain, and the rest are likely.
    compilations: Mapping[str, Task] = field(default_factory=dict)
    fatal: bool = False
    # Whether these are likely to be all, although the config has not been launched yet.
    is_whole: bool = False


# By name, the dtype and shape of each tensor that a function has returned.
Outlines = Mapping[str, tuple[str, tuple[int, ...]]]


class Glimpse(NamedTuple):
    """What a launch did with the memory, as far as is needed to tell whether its inputs hide errors."""

    # The regions that it may have read, and those that it has written.
    read: frozenset[int] = frozenset()
    written: frozenset[int] = frozenset()
    # For each compared output that it has changed: the dtype, and the bytes of some of the elements.
    samples: tuple[tuple[str, bytes], ...] = ()


@dataclass(frozen=True)
class Measurement:
    """The answer to a timing task."""

    ms: float
    # How the output differs from `expected`, or from another implementation's output, if it does.
    mismatch: str | None = None
    # By the key of each reference config: the outputs that differ from the reference output, and how.
    differences: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # Counts of things that are faults only if another config has fewer, such as elements left unwritten.
    anomalies: Mapping[str, int] = field(default_factory=dict)
    # If the mismatch is only with another implementation: the outputs that differ.
    unlike_other_winner: tuple[str, ...] = ()
    # Whether everything that the launch wrote was compared with known values, or is exempt from checks.
    needs_no_vote: bool = False
    # After repeated launches: the outputs that differ between them, and how.
    unstable: Mapping[str, str] = field(default_factory=dict)
    # For outputs that a user's function compares: their bytes, once for each different launch.
    contents: Mapping[str, Sequence[bytes]] = field(default_factory=dict)
    returned: Outlines = field(default_factory=dict)
    # Whether it has changed or returned anything, or was compared with expected values.
    has_outputs: bool = True
    # The references that its output is unlike, going by a few sums. Their `differences` are inferred from the first's.
    uncompared: Collection[str] = ()
    # For outputs that a user's function compares: the types that their values were rounded to.
    roundings: Mapping[str, Collection[str]] = field(default_factory=dict)
    glimpse: Glimpse = field(default_factory=Glimpse)


class Timing(NamedTuple):
    """A finalist's time in the finals."""

    ms: float
    # Half the range in which the middle half of its launches lay.
    noise_ms: float = 0.0
    # What `Result.timed_by` says.
    method: str = ""


@dataclass(frozen=True)
class Simulated:
    """The answer to a simulated task. It comes at once, with the time that the real task would have taken."""

    seconds: float
    answer: Any


@dataclass(frozen=True)
class CompiledConfig:
    """A compiled config, ready to launch. After an `Incomplete`, its `binary` is a dict of binaries by name."""

    config: Config
    binary: Any


class Launches:
    """A study's view of each config's launch. This base class is for studies that have no launches."""

    def grid_of(self, config: Config) -> Sequence[int] | None:
        return None

    def traits_of(self, config: Config) -> Mapping[str, Any]:
        """What the config's time depends on besides its own values and its grid, as plain data."""
        return {}

    def sources_of(self, config: Config) -> Mapping[str, str]:
        """Digests of the code that the config was seen to run, beyond what the study's key covers."""
        return {}

    def are_unchanged(self, sources: Mapping[str, str]) -> bool:
        """Whether what `sources_of` gave in an earlier run still holds."""
        return True

    def doubt_about(self, config: Config) -> str:
        """Why the checks of a finalist's output say little, or nothing if they are informative."""
        return ""

    def on_result(self, trial: Trial) -> None:
        return


class Backend(Protocol):
    """The scheduler's source of tasks. These methods run in the caller's process, the tasks in workers."""

    @property
    def votes(self) -> bool:
        """Whether outputs are judged by comparing configs with each other."""

    def compile_task(self, config: Config) -> Task | Failure | Incomplete:
        """A task that answers `Compiled` or `Failure`. `Incomplete` if only a launch can tell what to compile.

        Any compilations in that come before the first launch.
        """

    def open_task(self) -> Task:
        """A task that readies a timing worker, and answers None or `Failure`."""

    def cannot_open(self, reason: str) -> None:
        """Choose another way to time after `open_task` failed, or raise `TuningError`."""

    def time_task(self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        """A task that answers `Measurement`, `Failure` or `Incomplete`. `timeout` is for one launch."""

    def repeat_task(
        self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float
    ) -> Task | None:
        """As `time_task`, but it checks several launches and times none. None if there is nothing to check."""

    def finals_task(self, finalists: Sequence[CompiledConfig], timeout: float) -> Task:
        """A task that times the finalists in turns, and answers a `Timing` for each, or `Failure`."""

    def close_task(self) -> Task:
        """A task that frees what the timing worker holds for this search."""


@dataclass(frozen=True)
class Access:
    """Which of the kernel's tensor arguments, in order, it may read and which it may write."""

    reads: tuple[bool, ...]
    writes: tuple[bool, ...]


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, as its files in Triton's cache."""

    files: dict[str, str]
    hash: str
    signature: dict[str, Any]
    # None if the kernel may read and write any tensor.
    access: Access | None
    # The coarsest float type in the kernel. It sets the tolerance where nothing finer is known of an output.
    precision: str
    # In place of the files: a pickle of what a user's compile function returned.
    artifact: bytes | None = None
