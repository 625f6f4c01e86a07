"""The searches that a sweep runs together. Each starts when its launch is met, and goes on beside later ones."""

import contextlib
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Generic

from smarttune.core.trial import Status, Trial
from smarttune.engine.engine import Engine
from smarttune.engine.job import Job, Priority, Steps, T
from smarttune.engine.result import SearchOptions

# So many searches run at once. The planner's work for each result grows with their number.
MAX_SEARCHES = 32


class GroupedSearch(Generic[T]):
    """One search of a group."""

    def __init__(
        self, group: "Group", work: Callable[[Job[T], SearchOptions], Steps[T]], options: SearchOptions
    ) -> None:
        self._group = group
        # The fastest config so far whose output has passed the checks for good.
        self.valid: Trial | None = None
        # Its share of the time for which the group has kept its thread.
        self.seconds = 0.0
        options = replace(options, planners=group.planners, on_result=self._note)
        self.job = group.engine.start(lambda job: work(job, options), Priority.FIRST_CONFIG)

    def wait_for_valid_config(self) -> None:
        """Wait until there is one, or the search has ended. From then on it has no precedence over the others."""
        self._group.wait_until(lambda: self.valid is not None or self.job.done())
        self.job.priority = Priority.SWEEP

    def _note(self, trial: Trial) -> None:
        if trial.status is Status.OK and (self.valid is None or (trial.ms or 0.0) < (self.valid.ms or math.inf)):
            self.valid = trial


class Group:
    """The running searches of one thread. They advance only while it waits, and otherwise leave the GPU alone."""

    def __init__(self, engine: Engine, planners: dict[Hashable, Any]) -> None:
        """The groups of several GPUs share their `planners`, which the searches add."""
        self.engine = engine
        self.planners = planners
        self._searches: list[GroupedSearch[Any]] = []
        # How long the thread has waited in all.
        self.waited = 0.0

    @property
    def running(self) -> list[GroupedSearch[Any]]:
        self._searches = [search for search in self._searches if not search.job.done()]
        return self._searches

    @property
    def is_full(self) -> bool:
        return len(self.running) >= MAX_SEARCHES

    def start(self, work: Callable[[Job[T], SearchOptions], Steps[T]], options: SearchOptions) -> GroupedSearch[T]:
        self.wait_until(lambda: not self.is_full)
        self._searches.append(GroupedSearch(self, work, options))
        return self._searches[-1]

    def wait_until(self, is_over: Callable[[], bool]) -> None:
        """Run the searches until the condition holds, or none is left."""
        sharing = self.running
        last = self.engine.now()

        def charge() -> None:
            nonlocal sharing, last
            seconds = self.engine.now() - last
            self.waited += seconds
            for search in sharing:
                search.seconds += seconds / len(sharing)
            sharing = self.running
            last += seconds

        def is_over_or_empty() -> bool:
            if any(search.job.done() for search in sharing):
                charge()
            return not sharing or is_over()

        if not is_over_or_empty():
            self.engine.run_until(is_over_or_empty)
            charge()

    def finish(self) -> None:
        self.wait_until(lambda: False)

    def cancel(self) -> None:
        """End all searches. Their trials so far are stored."""
        for search in self.running:
            search.job.cancel()
        with contextlib.suppress(Exception):
            self.finish()
