"""A worker, as the engine sees it."""

from dataclasses import dataclass
from typing import Any, Protocol

from smarttune.core.backend import Task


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

    # Whether it has a task whose end has not been polled.
    busy: bool

    @property
    def pid(self) -> int | None: ...

    def start(self) -> None:
        """Start a worker if there is none."""

    def ready(self) -> bool:
        """Whether a task would start at once. Starts a worker if there is none."""

    def submit(self, task: Task) -> None: ...

    def poll(self) -> TaskResult | None:
        """The end of the submitted task, once."""

    def kill(self) -> None:
        """End the worker and its task."""
