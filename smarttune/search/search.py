"""The search as the scheduler sees it: what to try next, what that is worth, and what it will cost."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import optuna

from smarttune.core.config import Config
from smarttune.core.keys import PastSearch, StudyKey
from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Trial
from smarttune.search.ask_tell import AskTell
from smarttune.search.compile_model import CompileModel, Observation, Prior, load_prior
from smarttune.search.features import Encoder
from smarttune.search.history import History
from smarttune.search.sampler import GainSampler
from smarttune.search.space import Point, Space
from smarttune.search.surrogate import Surrogate

# Below this size a model could save nothing: it needs about as many results before it knows anything.
ALWAYS_EXHAUSTIVE = 32
# The configs whose compile time sets the deadlines: the fastest few, if they are close to the leader.
LEADERS, LEADING_WITHIN = 5, 1.10
# By the prior, a config of the leaders' size takes at most this many times as long to compile.
ALIKE_IN_SIZE = 2.0
# A new leader counts as progress if it is this much faster.
PROGRESS = 0.01
# Results without progress, for each parameter, before the search may stop.
PATIENCE_PER_PARAMETER = 6
LEAST_PATIENCE = 20
# The share of that which is left when nearby shapes are known.
WARM_PATIENCE = 0.4
# How much a result counts if its binary was cached. Such configs were chosen for another shape, and prove less.
CACHED_COUNTS = 0.5
# While some config is expected to gain this share of the leader's time, patience lasts longer, by up to this factor.
WORTH_WAITING = 0.01
LONGEST_PATIENCE = 3
# A neighbour of the leader, or a config in flight, is waited for if it is expected to gain this much.
WORTH_A_LOOK = 0.0005
# A config of the leaders' size needs less, as its compilation is slow by chance and not by nature.
CONTENDS = 0.0002
# With no valid config among so many, the kernel itself is probably at fault.
MOST_FAILURES = 200


def is_tried_exhaustively(space: Space, settings: Settings) -> bool:
    most = space.size if settings.exhaustive else max(2 * settings.workers, ALWAYS_EXHAUSTIVE)
    return space.size <= min(most, settings.max_trials or space.size)


@dataclass(frozen=True)
class PriorKnowledge:
    """What a search starts from."""

    prior: Prior = field(default_factory=load_prior)
    study_key: StudyKey | None = None
    # Trials of the same study, whose configs are in plain form.
    resumed: Sequence[Trial] = ()
    past_searches: Sequence[PastSearch] = ()
    # Configs to try first.
    first: Sequence[Config] = ()
    # The most registers that the target gives a thread.
    most_registers: int = 255


class Search:
    # Whether more may be requested later, so that the vote must stay open.
    is_paused = False
    # What a user's policy has picked. It is checked as a finalist is, however slow it may be.
    chosen: Sequence[Trial] = ()

    def __init__(
        self,
        space: Space,
        knowledge: PriorKnowledge,
        settings: Settings,
        sampler: optuna.samplers.BaseSampler | None = None,
    ) -> None:
        self.size = space.size
        self.is_exhaustive = is_exhaustive = is_tried_exhaustively(space, settings)
        # Who brings a sampler and a budget wants the budget spent.
        self._stops = sampler is None or not (settings.max_trials or settings.max_seconds)
        self._history = history = History(space)
        rng, encode = np.random.default_rng(settings.seed), Encoder(space)
        self._compile_model = CompileModel(encode, knowledge.prior)
        if knowledge.study_key is not None and not is_exhaustive:
            history.recall(knowledge.study_key, knowledge.past_searches)
        for trial in (trial for past in knowledge.past_searches for trial in past.trials):
            self._learn_cost(space.point(trial.config), trial, earlier=True)
        for trial in knowledge.resumed:
            self._resume(trial)
        self._surrogate = Surrogate(
            history, encode, self._compile_model, rng, knowledge.most_registers, whole=is_exhaustive
        )
        self._surrogate.update()
        first = [point for config in knowledge.first if (point := space.point(config)) is not None]
        if is_exhaustive:
            # The slowest compilations first, so that none is left running alone; the quickest if some may be left out.
            may_stop = settings.max_seconds or settings.expected_calls
            order = np.argsort(self._surrogate.costs * (1 if may_stop else -1), kind="stable")
            first = [self._surrogate.points[row] for row in order]
        self._own_sampler = None if sampler else GainSampler(history, self._surrogate, rng, first)
        self.sampler = sampler or self._own_sampler
        assert self.sampler is not None
        self._ask_tell = AskTell(history, self.sampler, rng)
        self._ask_tell.recall(history.results)
        self._told = len(history.results)
        self._exhausted = False
        self._usual: tuple[int, float] | None = None

    @property
    def trials(self) -> list[Trial]:
        return list(self._history.points)

    def ranking(self) -> list[Trial]:
        return self._history.ranking()

    def ask(self) -> Trial | None:
        """A new trial, or None if the space has no more."""
        history = self._history
        self._surrogate.update()
        if self._own_sampler is not None:
            self._own_sampler.closing = self._has_stalled()
        point = self._ask_tell.ask() if len(self._surrogate.untried()) else None
        self._exhausted = point is None
        if point is None:
            return None
        blind = self.is_exhaustive or (self._own_sampler.blind if self._own_sampler else not self._told)
        trial = Trial(history.space.config(point), blind=blind)
        history.add(point, trial)
        trial.predicted_compile_s = self.predicted_compile_s(trial)
        return trial

    def started(self, trial: Trial) -> None:
        self._history.in_flight.add(trial)

    def compiled(self, trial: Trial) -> None:
        """A compilation has ended with a binary, or was killed."""
        self._learn_cost(self._history.points[trial], trial)
        self._usual = None

    def ended(self, trial: Trial) -> None:
        """The trial is no longer in flight. It may be tried again, and its status may still change."""
        history = self._history
        history.in_flight.discard(trial)
        if trial.status not in (Status.COMPILE_TIMEOUT, Status.SKIPPED) and trial not in history.results:
            history.results.append(trial)
        history.version += 1

    def tell(self, trial: Trial) -> None:
        """The trial's result is final."""
        self._ask_tell.tell(trial)
        self._told += trial.status is Status.OK

    def predicted_compile_s(self, trial: Trial) -> float:
        self._surrogate.update()
        return float(self._surrogate.costs[self._surrogate.rows_of([trial])[0]])

    def has_binary(self, trial: Trial) -> bool:
        return self._history.is_compiled(self._history.points[trial])

    def killed_after(self, trial: Trial) -> float:
        """The longest that its compilation has run in vain, here or at a shape that would have had the same binary."""
        attempts = trial, self._history.binaries.get(self._history.points[trial])
        return max(
            each.compile_s or 0.0 if each and each.status is Status.COMPILE_TIMEOUT else 0.0 for each in attempts
        )

    def expected_improvement(self, trial: Trial) -> float | None:
        """The share of the leader's time that the trial is expected to save, if there is a model yet."""
        self._surrogate.update()
        gains = self._surrogate.gains
        return None if gains is None else float(gains[self._surrogate.rows_of([trial])[0]])

    def usual_compile_s(self) -> float | None:
        """What the leading configs cost to compile, or a typical config if that is more. None before any has."""
        history = self._history
        if self._usual is None or self._usual[0] != history.version:
            built = [trial for trial in history.points if trial.status is not Status.COMPILE_TIMEOUT and trial.built]
            if not built:
                return None
            typical = statistics.median(self._costs(built))
            self._usual = history.version, max([typical, *self._costs(self._leaders())])
        return self._usual[1]

    def is_contender(self, trial: Trial) -> bool:
        """Whether the trial may win and is about the leaders' size. If such a config is slow to compile, its size is
        not the cause, and so its slowness says nothing about how it runs."""
        surrogate, leaders = self._surrogate, self._leaders()
        if not leaders or not ((self.expected_improvement(trial) or 0.0) >= CONTENDS or self._is_next_to_leader(trial)):
            return False
        own, *theirs = surrogate.costs_by_size[surrogate.rows_of([trial, *leaders])]
        return bool(own <= ALIKE_IN_SIZE * max(theirs))

    def owes_blind_sample(self) -> bool:
        """Whether more trials that may vote are to come."""
        return not self.is_exhausted() and (
            self.is_exhaustive or not self._own_sampler or self._own_sampler.owes_blind_sample()
        )

    def is_exhausted(self) -> bool:
        """Whether the space has no more to offer."""
        tried = len(self._history.trials)
        return self._exhausted or tried >= self.size or (tried >= MOST_FAILURES and not self.ranking())

    def is_settled(self) -> bool:
        """Whether there is no reason to ask for more."""
        if self.is_exhausted():
            return True
        return self._has_stalled() and not (self._own_sampler and self._own_sampler.last_looks())

    def is_worth_waiting_for(self, trial: Trial) -> bool:
        if not self._has_stalled():
            return True
        near = self._history.points[trial] in self._surrogate.around_leader
        return near or (self.expected_improvement(trial) or 0.0) >= WORTH_A_LOOK or self.is_contender(trial)

    def _is_next_to_leader(self, trial: Trial) -> bool:
        return self._history.points[trial] in self._surrogate.next_to_leader

    def _leaders(self) -> list[Trial]:
        ranking = self._history.ranking()[:LEADERS]
        return [trial for trial in ranking if (trial.ms or 0) <= LEADING_WITHIN * (ranking[0].ms or 0)]

    def _has_stalled(self) -> bool:
        history, surrogate = self._history, self._surrogate
        parameters, warm = sum(len(axis) > 1 for axis in history.space.axes), bool(history.neighbours)
        if self.is_exhaustive or not self._stops or not has_stalled(history.results, parameters, 0.0, warm=warm):
            return False
        surrogate.update()
        if surrogate.gains is None:
            return len(history.trials) >= MOST_FAILURES
        best_gain = float(surrogate.gains[surrogate.untried()].max(initial=0.0))
        return has_stalled(history.results, parameters, best_gain, warm=warm)

    def _costs(self, trials: Sequence[Trial]) -> list[float]:
        self._surrogate.update()
        predicted = self._surrogate.costs[self._surrogate.rows_of(trials)].tolist()
        return [guess if t.cached else t.compile_s or 0.0 for t, guess in zip(trials, predicted, strict=True)]

    def _learn_cost(self, point: Point | None, trial: Trial, *, earlier: bool = False) -> None:
        killed = trial.status is Status.COMPILE_TIMEOUT
        if point is not None and trial.compile_s and not trial.cached and (killed or trial.built):
            self._compile_model.observe(Observation(point, trial.compile_s, killed, earlier))

    def _resume(self, trial: Trial) -> None:
        history = self._history
        point = history.space.point(trial.config)
        if point is not None:
            trial.config = history.space.config(point)
            history.add(point, trial)
            self._learn_cost(point, trial, earlier=True)
            self.ended(trial)


def results_since_progress(results: Sequence[Trial]) -> float:
    mark, count = None, 0.0
    for trial in results:
        count += CACHED_COUNTS if trial.cached else 1
        if trial.status is Status.OK and trial.ms and (mark is None or trial.ms < mark * (1 - PROGRESS)):
            mark, count = trial.ms, 0
    return count


def has_stalled(results: Sequence[Trial], parameters: int, best_gain: float, *, warm: bool) -> bool:
    patience = max(LEAST_PATIENCE, PATIENCE_PER_PARAMETER * parameters) * (WARM_PATIENCE if warm else 1.0)
    return results_since_progress(results) >= patience * min(max(best_gain / WORTH_WAITING, 1.0), LONGEST_PATIENCE)
