"""Hill climbing, for kernels whose first configs are known to be near the best.

There a model has nothing to learn, and its guesses would only keep the workers from configs that can win.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from smarttune.core.keys import PastSearch
from smarttune.core.noise import least_difference_ms
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.search.constants import DEFAULT_CONSTANTS
from smarttune.search.features import steps_from
from smarttune.search.search import PriorKnowledge, Search
from smarttune.search.space import Point, Space
from smarttune.search.surrogate import WARM_SHAPES, History

# A neighbour that takes several times as long to compile as the best ones has too few warps for its tiles.
_CONSTANTS = replace(DEFAULT_CONSTANTS, always_exhaustive=0, exhaustive_per_worker=0, max_deadline_factor=4.0)


class HillClimbing(Search):
    """A search in rounds. The first has the given configs, and each later one the best config's untried neighbours.

    The winners of the nearest shapes join the later rounds.
    """

    works_in_rounds = True

    def __init__(
        self, space: Space, knowledge: PriorKnowledge, settings: Settings, goes_on: Callable[[Trial], bool]
    ) -> None:
        """`goes_on` gets the best trial after each round, and says whether another round is worth its time."""
        own = replace(knowledge, past_searches=(), first=(), fitter=None)
        super().__init__(space, own, settings, constants=_CONSTANTS)
        self._goes_on = goes_on
        self._past_searches = knowledge.past_searches
        self._relatives: Sequence[PastSearch] = ()
        self._first = [point for config in knowledge.first if (point := space.point(config)) is not None]
        self._round = deque(self._first)

    def learn_from(self, relatives: Sequence[PastSearch]) -> None:
        self._relatives = relatives

    def is_settled(self) -> bool:
        history = self._history
        is_over = not (self._untried() or history.in_flight)
        if is_over and (best := history.first_as_fast(self.constants.progress)) and self._goes_on(best):
            self._round = deque(self._next_round(best))
        return not self._untried()

    def ask(self) -> Trial | None:
        if not self._untried():
            return None
        point = self._round.popleft()
        return self._new_trial(point, blind=point in self._first)

    def owes_initial_design(self) -> bool:
        return any(point in self._first for point in self._untried())

    def likely_winners(self) -> list[Trial]:
        """Only configs that are clearly faster could replace the baseline."""
        ranking = self.ranking()
        baseline = next((trial for trial in ranking if trial.is_baseline), None)
        if baseline is None or not baseline.ms:
            return ranking
        limit = baseline.ms - least_difference_ms(baseline.ms, is_gpu_timing=True)
        return [trial for trial in ranking if trial is baseline or (trial.ms or 0.0) < limit]

    def expected_improvement(self, trial: Trial) -> float | None:
        return None

    def is_likely_finalist(self, trial: Trial) -> bool:
        return True

    def is_worth_waiting_for(self, trial: Trial) -> bool:
        return True

    def is_prescribed(self, trial: Trial) -> bool:
        """The first configs are mostly compiled ahead, so no compile time is known that theirs could be judged by."""
        return trial.is_baseline or self._history.points[trial] in self._first

    def _untried(self) -> deque[Point]:
        """What is left of the present round. Its next point has no trial yet."""
        while self._round and self._round[0] in self._history.trials:
            self._round.popleft()
        return self._round

    def _next_round(self, best: Trial) -> list[Point]:
        history = self._history
        steps = [point for point in steps_from(history.space, history.points[best]) if point not in history.trials]
        others = History(history.space)
        if steps and self._knowledge.study_key is not None:
            others.recall(self._knowledge.study_key, self._past_searches, self._relatives)
        return [point for shape in others.nearby_shapes[:WARM_SHAPES] for point in shape.fastest(1)] + steps
