"""The default sampler: the config with the most expected gain per predicted second of compiling."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from smarttune.search import resources
from smarttune.search.history import History
from smarttune.search.space import Point
from smarttune.search.surrogate import Rows, Surrogate

# Configs chosen blind to time, spread over the space: they found the model, and vote on the right output.
BLIND_SAMPLE = 12
WARM_BLIND_SAMPLE = 6
# The leaders of each nearby shape that are tried before there is a model.
WARM_LEADERS = 4
SHORTLIST = 120
# What trying a config costs besides compiling it, as a share of a typical compilation.
FIXED_COST = 0.3


class GainSampler(optuna.samplers.BaseSampler):
    def __init__(
        self, history: History, surrogate: Surrogate, rng: np.random.Generator, first: Sequence[Point] = ()
    ) -> None:
        """`first` are points to try before any other."""
        self._history, self._surrogate, self._rng = history, surrogate, rng
        warm = [sorted(times, key=times.__getitem__)[:WARM_LEADERS] for _, times in history.neighbours[:3]]
        self._first = deque([*first, *(point for leaders in warm for point in leaders)])
        self._blind_sample = WARM_BLIND_SAMPLE if warm else BLIND_SAMPLE
        self._choice: Point = ()
        # Whether the last choice owed nothing to any time.
        self.blind = False
        # The search has stalled, and takes only last looks.
        self.closing = False

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._choice = self._choose()

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """The parameters are chosen together, in `before_trial`."""
        axes = self._history.space.axes
        place = next(place for place, axis in enumerate(axes) if axis.name == param_name)
        return axes[place].labels[self._choice[place]]

    def owes_blind_sample(self) -> bool:
        history = self._history
        useful = [trial for trial in history.points if trial.blind and (trial in history.in_flight or trial.reading_ms)]
        return len(useful) < self._blind_sample

    def last_looks(self) -> list[Point]:
        """The leader's untried neighbours. GPUs are less smooth than models, so these are measured before stopping."""
        return [point for point in self._surrogate.around_leader if point not in self._history.trials]

    def _choose(self) -> Point:
        history, surrogate = self._history, self._surrogate
        rows = surrogate.untried()
        self.blind = False
        while self._first and (self._first[0] in history.trials or history.is_doomed(self._first[0])):
            self._first.popleft()
        if self._first:
            return self._first[0]
        if self.closing and self.last_looks():
            return self.last_looks()[0]
        relief = self._relief()
        if relief is not None:
            return relief
        # Once there is a model, failures among the blind are made up for only until the sample has doubled.
        if self.owes_blind_sample() and sum(trial.blind for trial in history.points) < 2 * self._blind_sample:
            return self._spread_out(rows)
        if surrogate.gains is None and surrogate.hint is not None:
            return surrogate.points[
                int(rows[np.argmin(surrogate.hint[rows] - np.log(surrogate.viability[rows] + 1e-9))])
            ]
        if surrogate.gains is None:
            return self._spread_out(rows)
        prices = self._prices(rows)
        best = np.argsort(-surrogate.gains[rows] / prices)[:SHORTLIST]
        gains = surrogate.gains_beside(rows[best], sorted(surrogate.rows_of(history.in_flight)))
        return surrogate.points[int(rows[best[np.argmax(gains / prices[best])]])]

    def _prices(self, rows: Rows) -> Any:
        surrogate = self._surrogate
        fixed = FIXED_COST * np.median(surrogate.costs)
        return fixed + np.where(surrogate.compiled[rows], 0.0, surrogate.costs[rows])

    def _spread_out(self, rows: Rows) -> Point:
        """Far from all that was tried, among configs that are likely to run and cheap to compile."""
        surrogate = self._surrogate
        self.blind = True
        rows = self._rng.choice(rows, min(len(rows), 200), replace=False)
        ranks = surrogate.features.ranks
        tried = ranks[surrogate.rows_of(self._history.points)]
        distances = np.abs(ranks[rows, None] - tried).sum(axis=2).min(axis=1, initial=ranks.shape[1]) + 1e-3
        prices = self._prices(rows)
        cheap = np.minimum(np.quantile(prices, 0.6) / prices, 1.0) ** 2
        merit = distances * cheap * surrogate.viability[rows] * self._rng.uniform(0.5, 1.0, len(rows))
        return surrogate.points[int(rows[np.argmax(merit)])]

    def _relief(self) -> Point | None:
        """If the leader spills: an untried step away from it that eases the pressure, whichever parameter it takes."""
        history, surrogate = self._history, self._surrogate
        leaders = history.ranking()[:1]
        if not leaders or not leaders[0].spills:
            return None
        found = resources.pressure(surrogate.features, surrogate.rows_of(history.points), list(history.points))
        here = history.points[leaders[0]]
        steps = [
            step for step in history.space.neighbours(here) if step in surrogate.rows and step not in history.trials
        ]
        if found is None or not steps:
            return None
        step = min(steps, key=lambda step: found[0][surrogate.rows[step]])
        return step if found[0][surrogate.rows[step]] < found[0][surrogate.rows[here]] - 0.15 else None
