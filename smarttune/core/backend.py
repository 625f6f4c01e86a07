"""The tasks that the engine gives to its workers, and their answers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from smarttune.core.config import Config
from smarttune.core.trial import Status


@dataclass(frozen=True)
class Task:
    """A call for a worker: a module-level function and plain data."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    in_caller: bool = False
    # For a build: all tasks with the same name give the same result, so it runs once. Empty if it cannot be shared.
    name: str = ""
    # Whether its result goes into a cache on disk, where other processes with a task of this name find it.
    fills_cache: bool = False
    # Completes any answer but a `Failure` in the caller's process, which alone has the user's functions.
    # For a timing task it may give another task, whose answer then counts in this one's place.
    then: Callable[[Any], Any] | None = None
    # The same for a timing task's `Failure`. After a fatal one it gives no task.
    otherwise: Callable[["Failure"], Any] | None = None

    def __call__(self) -> Any:
        return self.function(*self.args)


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


def run_until_failure(tasks: Sequence[Task]) -> list[Any]:
    """The answers of these tasks, up to and with the first `Failure`, or the first that says it `ends_batch`."""
    answers: list[Any] = []
    for task in tasks:
        answers.append(task())
        if isinstance(answers[-1], Failure) or getattr(answers[-1], "ends_batch", False):
            break
    return answers


@dataclass(frozen=True)
class Compiled:
    """The answer to a compile task."""

    binary: Any
    seconds: float
    cached: bool = False
    shared_bytes: int | None = None
    registers: int | None = None
    spills: int | None = None
    # Configs with the same value launch the very same code, if the task can tell.
    program: str | None = None


@dataclass(frozen=True)
class Needs:
    """What has to be built before a config's next launch.

    A kernel's config has one binary. A function's are found by launching it, so that launch may answer with this too.
    """

    # By the names under which the launch looks for them. The first is certain to be needed, and the rest are likely.
    binaries: Mapping[str, Task] = field(default_factory=dict)
    # The C modules through which Triton launches them. If one cannot be built, the launch finds out why.
    launchers: Sequence[Task] = ()
    # Whether these are likely to be all, although the config has not been launched yet.
    is_whole: bool = False
    # The launch has left its worker unusable.
    fatal: bool = False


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

    @property
    def is_flawless(self) -> bool:
        """Whether nothing in it could count against a config."""
        return not (self.mismatch or self.unstable or any(self.differences.values()) or any(self.anomalies.values()))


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
    """A config with its binaries by name, ready to launch."""

    config: Config
    binaries: Mapping[str, Any]

    @property
    def binary(self) -> Any:
        """The binary of a config that has just one."""
        (binary,) = self.binaries.values()
        return binary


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
