"""Searching by a user's policy."""

from collections import deque
from collections.abc import Callable, Sequence

from smarttune.core.config import Config, format_config
from smarttune.core.errors import warn
from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Trial
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants
from smarttune.search.search import PriorKnowledge, Search
from smarttune.search.space import Point, Space

Measure = Callable[[Sequence[Config]], list[Trial]]
PolicyFunction = Callable[[Measure], Config]


class PolicySearch(Search):
    """A search in which a user's policy, in place of a sampler, says what is tried and what wins."""

    def __init__(
        self,
        space: Space,
        knowledge: PriorKnowledge,
        settings: Settings,
        driver: PolicyFunction,
        constants: SearchConstants = DEFAULT_CONSTANTS,
    ) -> None:
        super().__init__(space, knowledge, settings, constants=constants)
        self._driver = driver
        self._requested: deque[Point] = deque()
        self._first_batch = True

    def drive(self, catch_up: Callable[[], None]) -> None:
        """Run the policy. `catch_up` compiles and times all that it has requested so far."""
        history = self._history

        def measure(configs: Sequence[Config]) -> list[Trial]:
            points = [point for config in configs if (point := history.space.point(config)) is not None]
            self._requested += [point for point in dict.fromkeys(points) if point not in history.trials]
            self._first_batch = not history.results
            catch_up()
            return [history.trials[point] for point in points]

        self.awaits_policy = True
        self.chosen = measure([self._driver(measure)])
        self.awaits_policy = False

    def put_choice_first(self, finalists: list[Trial], kernel: str) -> list[Trial]:
        (choice,) = self.chosen
        if choice.status is not Status.OK:
            shown = format_config(choice.config)
            warn(f"the policy of {kernel} chose {shown}, which ended as {choice.status}; the fastest valid config wins")
            return finalists
        choice.final_ms = choice.final_ms or choice.ms
        return list(dict.fromkeys([choice, *finalists]))

    def ask(self) -> Trial | None:
        # Later requests may depend on the times, and wrong configs are often fast, so only early ones vote.
        blind = self._first_batch or len(self._history.trials) < self.constants.blind_sample
        return self._new_trial(self._requested.popleft(), blind=blind)

    def owes_blind_sample(self) -> bool:
        few = len(self._history.trials) < min(self.constants.blind_sample, self.size)
        return self.awaits_policy and (few or (self._first_batch and bool(self._requested)))

    def is_settled(self) -> bool:
        return not self._requested
