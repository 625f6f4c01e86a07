"""One shape's search in a sweep, which tries what the planner asks of it."""

from collections.abc import Callable
from dataclasses import replace

from smarttune.core.keys import PastSearch
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.search.constants import SearchConstants
from smarttune.search.planner import Planner, Shape
from smarttune.search.search import PriorKnowledge, Search
from smarttune.search.space import Space

# A finalist runs for at most this many times the best time. One that is farther behind has never caught up.
FINALIST_RATIO = 1.05


class SharedSearch(Search):
    """A search that follows a planner until that has nothing more for it.

    It then goes on as an ordinary search if it is thorough, has had no other shape to learn from, or has lost its best
    config to a later check.
    """

    # It is None while the resumed trials are taken in, which the planner gets all at once.
    _shape: Shape | None = None

    def __init__(
        self,
        space: Space,
        knowledge: PriorKnowledge,
        settings: Settings,
        planner: Planner,
        wake: Callable[[], None],
        constants: SearchConstants,
    ) -> None:
        """`wake` has the search's scheduler look for new requests."""
        super().__init__(space, replace(knowledge, past_searches=()), settings, constants=constants)
        self._planner = planner
        self._is_thorough = settings.effort == "thorough"
        self._goes_on_alone = False
        self._best_when_closed: Trial | None = None
        # For the configs that the planner has had compiled: their gains over all shapes.
        self._gains: dict[Trial, float | None] = {}
        key = knowledge.study_key
        assert key is not None
        with planner.lock:
            own = PastSearch(key.specialisation, key.sizes, self.trials)
            self._shape = self._own = planner.join(own, knowledge.past_searches, wake)
            if knowledge.has_expected:
                # The first result shows whether that covers all outputs.
                self._own.voters_wanted = 1
            for point in map(space.point, knowledge.first):
                if point is not None:
                    planner.request(self._own, point)

    @property
    def is_planned(self) -> bool:  # type: ignore[override]
        return self._own.is_open

    @property
    def learns_from_family(self) -> bool:
        return self._goes_on_alone

    def close(self) -> None:
        with self._planner.lock:
            self._planner.leave(self._own)

    def plan(self) -> None:
        with self._planner.lock:
            self._planner.plan()

    def is_settled(self) -> bool:
        if self._goes_on_alone:
            return super().is_settled()
        with self._planner.lock:
            if self._own.is_open:
                return not self._own.requests
            best = self._history.best()
            self._best_when_closed = self._best_when_closed or best
            has_lost = best is None or not (self._best_when_closed and self._best_when_closed.ms)
            self._goes_on_alone = self._is_thorough or has_lost or self._planner.is_alone(self._own)
        return not self._goes_on_alone or super().is_settled()

    def ask(self) -> Trial | None:
        if self._goes_on_alone:
            return super().ask()
        point, votes, gain = self._own.requests.popleft()
        if point in self._history.trials:
            return None  # It is the baseline.
        trial = self._new_trial(point, blind=votes)
        self._gains[trial] = gain
        return trial

    def owes_initial_design(self) -> bool:
        if self._goes_on_alone:
            return super().owes_initial_design()
        with self._planner.lock:
            return self._planner.lacks_voters(self._own) or any(votes for _, votes, _ in self._own.requests)

    def started(self, trial: Trial) -> None:
        super().started(trial)
        with self._planner.lock:
            self._planner.note_start(self._own, self._history.points[trial])

    def compiled(self, trial: Trial) -> None:
        super().compiled(trial)
        with self._planner.lock:
            self._planner.note_compiled(self._own, self._history.points[trial], trial)

    def ended(self, trial: Trial) -> None:
        super().ended(trial)
        if self._shape is not None:
            with self._planner.lock:
                self._planner.note_result(self._own, self._history.points[trial], trial)

    def likely_winners(self) -> list[Trial]:
        ranking = self.ranking()
        limit = FINALIST_RATIO * (ranking[0].ms or 0.0) if ranking else 0.0
        return [trial for trial in ranking if (trial.ms or 0.0) <= limit or trial.is_baseline]

    def predicted_compile_s(self, trial: Trial) -> float:
        with self._planner.lock:
            return self._planner.compile_s(self._history.points[trial])

    def usual_compile_s(self) -> float | None:
        if self._goes_on_alone:
            return super().usual_compile_s()
        with self._planner.lock:
            return self._planner.usual_compile_s()

    def has_binary(self, trial: Trial) -> bool:
        with self._planner.lock:
            return self._planner.has_binary(self._own, self._history.points[trial])

    def expected_improvement(self, trial: Trial) -> float | None:
        return super().expected_improvement(trial) if self._goes_on_alone else self._gains.get(trial)

    def is_likely_finalist(self, trial: Trial) -> bool:
        return self._goes_on_alone and super().is_likely_finalist(trial)

    def is_worth_waiting_for(self, trial: Trial) -> bool:
        if self._goes_on_alone:
            return super().is_worth_waiting_for(trial)
        # `max_trials` closes a shape while its last trials are still in flight.
        return self._own.is_open or trial in self._history.in_flight or not self.ranking()
