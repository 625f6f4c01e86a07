"""The workers and the clock, as the scheduler sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from smarttune.core.backend import Task


@dataclass(frozen=True)
class TaskResult:
    """A task's end: its answer, or the reason why its worker died."""

    answer: Any = None
    crash: str | None = None
    # False if the worker never came up, so that the task is not to blame.
    started: bool = True
    # The task had set an alarm for its own time limit, and that ended the worker.
    by_alarm: bool = False


class Slot(Protocol):
    """A place for one worker, which runs one task at a time."""

    def ready(self) -> bool:
        """Whether a task would start at once. Starts a worker if there is none."""

    def submit(self, task: Task) -> None: ...

    def poll(self) -> TaskResult | None:
        """The end of the submitted task, once."""

    def kill(self) -> None:
        """End the worker and its task."""


class Workers(Protocol):
    @property
    def compilers(self) -> Sequence[Slot]: ...

    @property
    def timer(self) -> Slot: ...

    def now(self) -> float:
        """Seconds since the search began."""

    def wait(self, until: float) -> None:
        """Sleep until a slot has news, or `now()` reaches `until`."""
