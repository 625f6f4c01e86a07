"""The default sampler, and asking any Optuna sampler so that each proposal is in the space and comes once."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from smarttune.core.config import Plain
from smarttune.core.libraries import quiet_optuna
from smarttune.core.trial import Status, Trial
from smarttune.search.constants import SearchConstants
from smarttune.search.feasibility import ResourceModel
from smarttune.search.features import Floats, Rows
from smarttune.search.space import Point
from smarttune.search.surrogate import WARM_SHAPES, History, Surrogate

# So many of the fastest configs of each nearby shape are tried early.
WARM_CONFIGS = 4
# Configs that vote on the reference output, unless the space is tried in full.
MAX_VOTERS = 12
# Configs of the initial design that fail are replaced until it has grown by this factor.
MAX_DESIGN_FACTOR = 2
# Each config of it is the pick of so many random ones. Those that cost more than this quantile are penalised.
DESIGN_CANDIDATES = 200
CHEAP_QUANTILE = 0.6
# A candidate's score is divided by e to this for each size that is no power of two, since GPUs favour those.
UNALIGNED_PENALTY = 0.4
# Added to each trial's cost, in median compile times. Less would favour tiny configs.
FIXED_COST = 2.0
# So many of the top configs are scored again, with the trials in flight taken into account.
SHORTLIST = 60
# A step away from a best config that spills must cut log2(registers) by this much.
MIN_RELIEF = 0.15
# After so many repeated or disallowed proposals of a user's sampler, the nearest untried config is taken. If the space
# is too large to list, that is the nearest of so many random ones.
MAX_ASKS = 4
NEAREST_AMONG = 1000


class ExpectedImprovementSampler(optuna.samplers.BaseSampler):
    """Cost-aware Bayesian optimisation: proposes the config with the most expected improvement per compile second.

    Before that come the points in `first`, the fastest configs of nearby shapes, and an initial design.
    """

    def __init__(
        self,
        surrogate: Surrogate,
        rng: np.random.Generator,
        first: Sequence[Point],
        constants: SearchConstants,
        design: Sequence[Point] = (),
    ) -> None:
        """The initial design begins with the points of `design`."""
        self._history = surrogate.history
        self._surrogate = surrogate
        self._rng = rng
        self._constants = constants
        self._first = deque(first)
        self._design = deque(design)
        self.follow_other_shapes()
        self._choice: Point = ()
        # Whether the last choice was made without regard to run times.
        self.blind = False
        # Once the search has stalled, the best config's neighbours come first.
        self.has_stalled = False

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Plain]:
        return {}

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._choice = self.choose()

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Plain:
        """The parameters are chosen together, in `before_trial`."""
        axes = self._history.space.axes
        place = next(place for place, axis in enumerate(axes) if axis.name == param_name)
        return axes[place].labels[self._choice[place]]

    def follow_other_shapes(self) -> None:
        """Try the fastest configs of the nearest shapes soon. With those, a smaller initial design will do."""
        constants = self._constants
        shapes = self._history.nearby_shapes[:WARM_SHAPES]
        self._first += [point for shape in shapes for point in shape.fastest(WARM_CONFIGS)]
        self._initial_design = constants.warm_initial_design if shapes else constants.initial_design

    def reorder(self, key: Callable[[Point], tuple[bool, float]]) -> None:
        """Sort the points that come first."""
        self._first = deque(sorted(self._first, key=key))

    def owes_initial_design(self) -> bool:
        return sum(map(self._is_voter, self._history.points)) < self._initial_design

    def untried_neighbours(self) -> list[Point]:
        """The best config's neighbours are measured before stopping, since GPUs are less smooth than the model."""
        return [point for point in self._surrogate.last_steps if not self._history.is_spent(point)]

    def choose(self) -> Point:
        """The next config to try."""
        history = self._history
        surrogate = self._surrogate
        constants = self._constants
        rows = surrogate.untried()
        self.blind = False
        if (first := self._next_of(self._first)) is not None:
            return first
        if self.has_stalled and (neighbours := self.untried_neighbours()):
            return neighbours[0]
        if (step := self._step_from_spills()) is not None:
            return step
        largest_design = MAX_DESIGN_FACTOR * self._initial_design
        if self.owes_initial_design() and sum(trial.blind for trial in history.points) < largest_design:
            return self._spread_out(rows)
        if surrogate.improvement is None:
            if surrogate.nearby_slowness is None:
                return self._spread_out(rows)
            slowness = surrogate.nearby_slowness[rows] - np.log(surrogate.success_probability[rows] + 1e-9)
            return surrogate.points[int(rows[np.argmin(slowness)])]
        costs = self._trial_costs(rows)
        top = np.argsort(-surrogate.improvement[rows] / costs)[:SHORTLIST]
        improvement = surrogate.improvement_after_pending(rows[top])
        if improvement.max() < constants.neighbours_below and (neighbours := self.untried_neighbours()):
            return neighbours[0]
        return surrogate.points[int(rows[top[np.argmax(improvement / costs[top])]])]

    def _next_of(self, queue: deque[Point]) -> Point | None:
        """The first point that is still worth trying. It stays in the queue until it has been tried."""
        while queue and (self._history.is_spent(queue[0]) or self._history.is_too_large(queue[0])):
            queue.popleft()
        return queue[0] if queue else None

    def _trial_costs(self, rows: Rows) -> Floats:
        surrogate = self._surrogate
        fixed = FIXED_COST * float(np.median(surrogate.compile_s))
        return fixed + np.where(surrogate.compiled[rows], 0.0, surrogate.compile_s[rows])

    def _spread_out(self, rows: Rows) -> Point:
        """A config for the initial design: far from those tried and from the edges, likely to run, and cheap."""
        surrogate = self._surrogate
        constants = self._constants
        self.blind = True
        if (planned := self._next_of(self._design)) is not None:
            return planned
        rows = self._rng.choice(rows, min(len(rows), DESIGN_CANDIDATES), replace=False)
        ranks = surrogate.features.ranks
        tried = ranks[surrogate.rows_of(self._history.points)]
        distances = np.abs(ranks[rows, None] - tried).sum(axis=2).min(axis=1, initial=ranks.shape[1]) + 1e-3
        costs = self._trial_costs(rows)
        cheap = np.minimum(np.quantile(costs, CHEAP_QUANTILE) / costs, 1.0) ** 2
        central = np.exp(-constants.edge_penalty * ((2 * ranks[rows] - 1) ** 2).mean(axis=1))
        aligned = np.exp(-UNALIGNED_PENALTY * surrogate.features.unaligned[rows])
        scores = distances * cheap * central * aligned * surrogate.success_probability[rows] * self._balance(rows)
        return surrogate.points[int(rows[np.argmax(scores)])]

    def _balance(self, rows: Rows) -> Floats:
        """Keeps each value to under half of the voters where it can, so that a bug at one value is outvoted."""
        history = self._history
        voters = [point for trial, point in history.points.items() if self._is_voter(trial)]
        if not voters or len(voters) >= MAX_VOTERS:
            return np.ones(len(rows))
        candidates = np.array([self._surrogate.points[row] for row in rows])
        shares = ((candidates[:, None] == np.array(voters)).sum(axis=1) + 1) / (len(voters) + 1)
        has_three_values = [len(axis) > 2 for axis in history.space.axes]
        return np.asarray(self._constants.majority_penalty ** (shares[:, has_three_values] >= 0.5).sum(axis=1))

    def _is_voter(self, trial: Trial) -> bool:
        return trial.blind and (trial in self._history.in_flight or bool(trial.reading_ms))

    def _step_from_spills(self) -> Point | None:
        """If the best config so far spills: its untried neighbour that needs the fewest registers, if clearly fewer."""
        history = self._history
        surrogate = self._surrogate
        rows = self._surrogate.rows
        best = history.best()
        if best is None or not best.spills:
            return None
        trials = list(history.points)
        here = history.points[best]
        registers = ResourceModel(surrogate.features, surrogate.rows_of(trials), trials).registers()
        steps = [step for step in history.space.neighbours(here) if step in rows and not history.is_spent(step)]
        if registers is None or not steps:
            return None
        step = min(steps, key=lambda step: registers.mean[rows[step]])
        return step if registers.mean[rows[step]] < registers.mean[rows[here]] - MIN_RELIEF else None


class _Study(optuna.Study):
    """A study that a sampler cannot stop."""

    def stop(self) -> None:
        """Grid and brute-force samplers call this at their end, which Optuna allows only inside `optimize`."""


class AskTell:
    """A sampler with an in-memory study of its own, since the stored study may hold trials from other spaces."""

    def __init__(self, history: History, sampler: BaseSampler, rng: np.random.Generator) -> None:
        self._history = history
        self._rng = rng
        storage = optuna.storages.InMemoryStorage()
        with quiet_optuna():
            storage.create_new_study([optuna.study.StudyDirection.MINIMIZE], "search")
        self._study = _Study("search", storage, sampler)
        self._choices = {axis.name: axis.labels for axis in history.space.axes}
        self._distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(choices) for name, choices in self._choices.items()
        }
        self._open: dict[Point, optuna.Trial] = {}

    def ask(self) -> Point | None:
        history = self._history
        space = self._history.space
        for _ in range(MAX_ASKS):
            asked = self._study.ask(self._distributions)
            params = asked.params
            point = tuple(axis.index(params[axis.name]) or 0 for axis in space.axes)
            known = history.trials.get(point)
            if known is None and space.allows(point):
                self._open[point] = asked
                return point
            if known is not None and point in self._open:
                self._study.tell(asked, state=TrialState.FAIL)
            else:
                self._answer(asked, known)
        candidates = space.points or space.sample(self._rng, NEAREST_AMONG)
        fresh = [each for each in candidates if each not in history.trials]
        return space.nearest(point, fresh)[0] if fresh else None

    def tell(self, trial: Trial) -> None:
        asked = self._open.pop(self._history.points[trial], None)
        if asked is None:
            self.recall([trial])
        else:
            self._answer(asked, trial)

    def recall(self, trials: Iterable[Trial]) -> None:
        """Tell the sampler of results that it did not ask for."""
        for trial in trials:
            point = self._history.points[trial]
            params = {name: choices[at] for (name, choices), at in zip(self._choices.items(), point, strict=True)}
            state = TrialState.COMPLETE if trial.status is Status.OK else TrialState.PRUNED
            frozen = optuna.create_trial(state=state, value=trial.ms, params=params, distributions=self._distributions)
            self._study.add_trial(frozen)

    def _answer(self, asked: optuna.Trial, trial: Trial | None) -> None:
        if trial is not None and trial.status is Status.OK:
            self._study.tell(asked, trial.ms)
        else:
            # TPE learns from pruned trials and ignores failed ones.
            self._study.tell(asked, state=TrialState.PRUNED)
