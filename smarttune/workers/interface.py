"""The workers and the clock, as the scheduler sees them."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from smarttune.core.backend import Task

T = TypeVar("T")
# Work that never blocks, so that one thread can run several searches. Where it has to wait, it yields the most seconds
# for which it may be left alone. It must also be resumed when a worker has news.
Steps = Generator[float, None, T]


@dataclass(frozen=True)
class TaskResult:
    """How a task has ended: with an answer, or with the death of its worker."""

    answer: Any = None
    crash: str | None = None
    # False if the worker never came up, so that the task is not to blame.
    started: bool = True
    # The task had set an alarm for its own time limit, and that ended the worker.
    by_alarm: bool = False
    # How long the worker had it.
    seconds: float = 0.0


class Slot(Protocol):
    """A place for one worker, which runs one task at a time."""

    def ready(self) -> bool:
        """Whether a task would start at once. Starts a worker if there is none."""

    def submit(self, task: Task) -> None: ...

    def poll(self) -> TaskResult | None:
        """The end of the submitted task, once."""

    def kill(self) -> None:
        """End the worker and its task."""


class TimingSlot(Slot, Protocol):
    """The place of the timing worker. Being `ready` includes having the GPU, which other searches may share."""

    # Set when another search has used the GPU, which drops this search's copies from the worker.
    was_evicted: bool

    def claim(self) -> bool:
        """Take the GPU if no other search has it. It is given back when this search waits with no task running."""


class Workers(Protocol):
    """The workers of one search, and its clock."""

    @property
    def compilers(self) -> Sequence[Slot]: ...

    @property
    def timer(self) -> TimingSlot: ...

    def now(self) -> float:
        """Seconds since the search began."""

    def wait(self, until: float) -> Steps[None]:
        """Pause until a slot has news, or `now()` reaches `until`."""
