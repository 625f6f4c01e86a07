"""A trial: one config of a search, and its result."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from smarttune.core.config import Config, config_key


class Status(str, Enum):
    """The way in which a trial ended. It compares equal to its text."""

    OK = "ok"
    COMPILE_ERROR = "compile_error"
    COMPILE_TIMEOUT = "compile_timeout"
    OUT_OF_RESOURCES = "out_of_resources"
    LAUNCH_ERROR = "launch_error"
    RUN_TIMEOUT = "run_timeout"
    WRONG_RESULT = "wrong_result"
    SKIPPED = "skipped"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


# The statuses of a config that was launched and gave a wrong result, crashed or hung.
FAULTS = (Status.WRONG_RESULT, Status.LAUNCH_ERROR, Status.RUN_TIMEOUT)


@dataclass(eq=False)
class Trial:
    """A config and what became of it. `docs/optimize.md` lists the public attributes."""

    config: Config
    status: Status = Status.SKIPPED
    ms: float | None = None
    final_ms: float | None = None
    compile_s: float | None = None
    predicted_compile_s: float | None = None
    error: str | None = None
    registers: int | None = None
    spills: int | None = None
    shared_bytes: int | None = None
    # When its last compilation started and ended, and when it was timed, in seconds since the search began.
    start_s: float | None = field(default=None, repr=False)
    end_s: float | None = field(default=None, repr=False)
    timed_s: float | None = field(default=None, repr=False)
    grid: tuple[int, ...] | None = field(default=None, repr=False)  # The grid with which it was timed, if it has one.
    built: bool = field(default=False, repr=False)  # It has a binary.
    cached: bool = field(default=False, repr=False)  # The binary was cached, so `compile_s` is not its real cost.
    blind: bool = field(default=False, repr=False)  # It was chosen before any time was known, so its output may vote.
    is_baseline: bool = field(default=False, repr=False)  # It is what the user would launch without tuning.
    noise_ms: float = field(default=0.0, repr=False)  # The noise of `final_ms`.
    timed_by: str = field(default="", repr=False)  # How `final_ms` was measured.
    program: str | None = field(default=None, repr=False)  # Trials with the same one launch the very same code.
    resumed: bool = field(default=False, repr=False)  # An earlier run measured it.
    reading_ms: float | None = field(default=None, repr=False)  # Its measured time, even if its output was rejected.
    run_limit_s: float | None = field(default=None, repr=False)  # The limit that a `run_timeout` exceeded.
    differing: tuple[str, ...] = field(default=(), repr=False)  # The outputs that differ from other launches'.
    had_host_trouble: bool = field(default=False, repr=False)  # It was skipped for a fault of the host, not its own.
    exception: BaseException | None = field(default=None, repr=False)  # What compiling or launching raised, if known.

    @cached_property
    def key(self) -> str:
        return config_key(self.config)

    @property
    def is_instructive(self) -> bool:
        """Whether it has a binary or a result that a search at another shape can learn from."""
        return self.built or self.status is not Status.SKIPPED

    def fail(self, status: Status, error: str | None) -> None:
        self.status, self.error, self.ms, self.final_ms = status, error, None, None


def has_new_results(trials: Iterable[Trial]) -> bool:
    """Whether a search tried something that no earlier run had."""
    return not all(trial.resumed or trial.status is Status.SKIPPED for trial in trials)
