"""The search as the scheduler sees it: what to try next, what that is worth, and what it will cost."""

import functools
import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import optuna

from smarttune.core.config import Config, config_key, format_config
from smarttune.core.errors import warn
from smarttune.core.keys import PastSearch, StudyKey
from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Trial
from smarttune.search.compile_model import CompileModel, Fitter, Observation, Prior, load_prior
from smarttune.search.constants import DEFAULT_CONSTANTS, RACERS, SearchConstants
from smarttune.search.exhaustive import is_tried_exhaustively
from smarttune.search.features import Encoder
from smarttune.search.prediction import predicted_fastest
from smarttune.search.pruning import LONGEST_LIST, Limit, Pruner
from smarttune.search.sampler import AskTell, ExpectedImprovementSampler
from smarttune.search.space import Point, Space
from smarttune.search.surrogate import History, Surrogate

Measure = Callable[[Sequence[Config]], list[Trial]]
PolicyFunction = Callable[[Measure], Config]

# A warm search starts with so many of the configs that the dispatcher would guess.
WARM_PREDICTED = 4
# With no valid config among so many, the kernel itself is probably at fault.
MAX_FAILURES = 200
# The top configs are at most so many of the fastest, and run for at most this many times the best time so far.
TOP_CONFIGS = 5
TOP_WITHIN = 1.10
# Multiplies the patience for a user's sampler, which tries no neighbours at the end.
OTHER_SAMPLER_PATIENCE = 2.0


@dataclass(frozen=True)
class PriorKnowledge:
    """What a search starts from."""

    prior: Prior = field(default_factory=load_prior)
    study_key: StudyKey | None = None
    resumed: Sequence[Trial] = ()  # Trials of the same study, whose configs are in plain form.
    past_searches: Sequence[PastSearch] = ()
    first: Sequence[Config] = ()  # Configs to try first.
    design: Sequence[Point] = ()  # The initial design, if it was chosen ahead of the search.
    max_registers: int = 255  # The most registers that the target gives a thread.
    shares_binaries: bool = True  # Whether searches with the same specialisation are sure to have the same binaries.
    grid_of: Callable[[Config], Sequence[int] | None] = lambda config: None  # A config's grid at this shape.
    # A config's compile time as predicted from the kernel's source, if that can be done.
    compile_s_of: Callable[[Config], float | None] = lambda config: None
    processors: int | None = None  # The GPU's multiprocessors.
    has_expected: bool = False  # Whether the user has said what the outputs must be.
    trial_cost: float = 1.0  # How long a trial takes beside its launches, as a multiple of a plain kernel's.
    cheap_first: bool = False  # Whether a caller waits for the first usable config.
    fitter: Fitter | None = None  # What solves the compile-time model's regressions.


class Search:
    """One search of a space: it proposes trials, learns from their results, and says when to stop.

    The scheduler takes a trial from `ask`, and reports on it through `started`, `compiled`, `ended` and `tell`.
    """

    # Whether a user's policy may request more configs later, so that the vote must stay open.
    awaits_policy = False
    # What a user's policy has picked. It is checked as a finalist is, however slow it may be.
    chosen: Sequence[Trial] = ()
    # Whether a planner of several shapes says what it tries. It then waits for more until that lets it go.
    is_planned = False
    # Whether it chooses nothing until all its trials in flight are timed, so that those may go to the GPU together.
    works_in_rounds = False

    def __init__(
        self,
        space: Space,
        knowledge: PriorKnowledge,
        settings: Settings,
        sampler: optuna.samplers.BaseSampler | None = None,
        constants: SearchConstants = DEFAULT_CONSTANTS,
    ) -> None:
        self.size = space.size
        self.constants = constants
        self.is_exhaustive = is_exhaustive = is_tried_exhaustively(space, settings, constants)
        # A user who gives both a sampler and a budget wants the whole budget spent.
        self._stops_early = not is_exhaustive and (sampler is None or not (settings.max_trials or settings.max_seconds))
        self._history = history = History(space, shares_binaries=knowledge.shares_binaries)
        rng = np.random.default_rng(settings.seed)
        fixed_s = constants.fixed_compile_s
        # A list is compiled in full, so the prior is good enough to put it in order.
        fitter = None if is_exhaustive else knowledge.fitter
        prior = knowledge.prior if fixed_s is None else Prior(math.log(fixed_s), ())
        from_source = _predictions_from_source(space, knowledge, constants)
        self.fits_compile_times = fitter is not None
        self._compile_model = CompileModel(Encoder(space), prior, fitter, from_source)
        self._knowledge = knowledge
        if knowledge.study_key is not None and not is_exhaustive:
            history.recall(knowledge.study_key, knowledge.past_searches)
        for trial in (trial for past in knowledge.past_searches for trial in past.trials):
            self._observe_compile(space.point(trial.config), trial, earlier=True)
        for trial in knowledge.resumed:
            self._resume(trial)
        self._surrogate = Surrogate(
            history, self._compile_model, rng, knowledge.max_registers, constants, exhaustive=is_exhaustive
        )
        self._surrogate.update()
        first = [point for config in knowledge.first if (point := space.point(config)) is not None]
        self._may_end_early = bool(settings.max_seconds or settings.expected_calls)
        self._pruner: Pruner | None = None
        self._never_dropped = {*first, space.baseline}
        if from_source and constants.prunes and sampler is None and not settings.exhaustive:
            self._pruner = Pruner({config_key(space.config(at)): each for at, each in from_source.items()})
        if is_exhaustive or knowledge.cheap_first:
            is_hurried = self._may_end_early or knowledge.cheap_first
            order = sorted(self._surrogate.points, key=functools.partial(self._place_in_queue, is_hurried=is_hurried))
            first += order[: None if is_exhaustive else RACERS]
        if knowledge.study_key is not None and history.nearby_shapes and sampler is None:
            key = knowledge.study_key
            past_searches = knowledge.past_searches
            predicted = predicted_fastest(space, key, past_searches, knowledge.grid_of, knowledge.processors)
            first += predicted[:WARM_PREDICTED]
        self._own_sampler: ExpectedImprovementSampler | None = None
        if sampler is None:
            self._own_sampler = ExpectedImprovementSampler(self._surrogate, rng, first, constants, knowledge.design)
            sampler = self._own_sampler
        self._sampler = sampler
        self._rng = rng
        if self._own_sampler is None:
            self._ask_tell.recall(history.results)
        self._told = len(history.results)
        self._exhausted = False
        self._usual_s = 0.0
        self._usual_version = -1

    @property
    def trials(self) -> list[Trial]:
        return list(self._history.points)

    @property
    def result_count(self) -> int:
        return len(self._history.results)

    @property
    def tries_all(self) -> bool:
        """Whether every config will be timed, so that their order does not matter."""
        return self.is_exhaustive and not self._may_end_early

    @property
    def learns_from_family(self) -> bool:
        return not self.is_exhaustive

    def ranking(self) -> list[Trial]:
        return self._history.ranking()

    def likely_winners(self) -> list[Trial]:
        """The part of the ranking that the finalists are taken from."""
        return self.ranking()

    def close(self) -> None:
        """The search has ended, or was cancelled."""

    def learn_from(self, relatives: Sequence[PastSearch]) -> None:
        """Take in what searches of other shapes, which run beside this one, have found so far."""
        knowledge = self._knowledge
        history = self._history
        assert knowledge.study_key is not None
        for trial in (trial for relative in relatives for trial in relative.trials):
            self._observe_compile(history.space.point(trial.config), trial)
        # The times of an initial design alone would pass for a warm start, and make this search less patient.
        least = 2 * self.constants.initial_design
        history.recall(knowledge.study_key, knowledge.past_searches, relatives, least_times=least)
        self._surrogate.follow_other_shapes()
        if self._own_sampler is not None:
            self._own_sampler.follow_other_shapes()

    def ask(self) -> Trial | None:
        """A new trial, or None if the space has no more."""
        self._surrogate.update()
        if self._own_sampler is not None:
            self._own_sampler.has_stalled = self._has_stalled()
        point = self._ask_for_normal_form()
        self._exhausted = point is None
        if point is None:
            return None
        blind = self.is_exhaustive or (self._own_sampler.blind if self._own_sampler else not self._told)
        return self._new_trial(point, blind=blind)

    def end_race(self) -> None:
        """Nobody waits for a first config any more, so the slowest compilations that are left can go first."""
        if self.tries_all and self._own_sampler is not None:
            self._surrogate.update()
            self._own_sampler.reorder(self._place_in_queue)

    def baseline_trial(self) -> Trial | None:
        """The trial of the user's baseline: an earlier run's, or a new one."""
        point = self._history.space.baseline
        if point is None:
            return None
        trial = self._history.trials.get(point) or self._new_trial(point, blind=True)
        trial.is_baseline = True
        return trial

    def started(self, trial: Trial) -> None:
        self._history.in_flight.add(trial)

    def compiled(self, trial: Trial) -> None:
        """A compilation has ended with a binary, or was killed."""
        self._observe_compile(self._history.points[trial], trial)
        self._usual_version = -1

    def ended(self, trial: Trial) -> None:
        """The trial is no longer in flight. It may be tried again, and its status may still change."""
        history = self._history
        history.in_flight.discard(trial)
        if trial.status not in (Status.COMPILE_TIMEOUT, Status.SKIPPED) and trial not in history.results:
            history.results.append(trial)
        history.version += 1

    def tell(self, trial: Trial) -> None:
        """The trial's result is final. The default sampler has read it from the history already."""
        if self._own_sampler is None:
            self._ask_tell.tell(trial)
        self._told += trial.status is Status.OK

    def predicted_compile_s(self, trial: Trial) -> float:
        self._surrogate.update()
        return float(self._surrogate.compile_s[self._surrogate.rows_of([trial])[0]])

    def pruning_limit(self, trial: Trial) -> Limit:
        """How long the config may compile before the times so far say that it cannot win."""
        if self._pruner is None or trial.built or self._history.points[trial] in self._never_dropped:
            return Limit()
        return self._pruner.limit(trial, self.ranking())

    def is_prescribed(self, trial: Trial) -> bool:
        """Whether it is tried however long the others take to compile."""
        return trial.is_baseline

    def has_binary(self, trial: Trial) -> bool:
        return self._history.is_compiled(self._history.points[trial])

    def killed_after(self, trial: Trial) -> float:
        """The longest that its compilation ran before a kill, here or at a shape with the same binary. 0 if never."""
        attempts = trial, self._history.binaries.get(self._history.points[trial])
        return max(t.compile_s or 0.0 if t and t.status is Status.COMPILE_TIMEOUT else 0.0 for t in attempts)

    def expected_improvement(self, trial: Trial) -> float | None:
        """The share of the best time so far that the trial is expected to save. None until there is a posterior."""
        self._surrogate.update()
        improvement = self._surrogate.improvement
        return None if improvement is None else float(improvement[self._surrogate.rows_of([trial])[0]])

    def usual_compile_s(self) -> float | None:
        """The longest compile time among the top configs, or the median of all if longer. None before any is built."""
        history = self._history
        if self._usual_version != history.version:
            built = [trial for trial in history.points if trial.status is not Status.COMPILE_TIMEOUT and trial.built]
            if not built:
                return None
            typical = statistics.median(self._compile_times(built))
            self._usual_s = max([typical, *self._compile_times(self._top_configs())])
            self._usual_version = history.version
        return self._usual_s

    def is_likely_finalist(self, trial: Trial) -> bool:
        """Whether the trial may win and is about the size of the top configs.

        If such a config is slow to compile, its size is not the cause, so that says nothing about how it runs.
        """
        surrogate = self._surrogate
        constants = self.constants
        top = self._top_configs()
        if not top or constants.fixed_compile_s is not None:
            return False
        is_promising = (self.expected_improvement(trial) or 0.0) >= constants.finalist_improvement
        if not (is_promising or self._history.points[trial] in surrogate.next_to_best):
            return False
        own, *theirs = surrogate.prior_compile_s[surrogate.rows_of([trial, *top])]
        return bool(own <= constants.finalist_size * max(theirs))

    def owes_initial_design(self) -> bool:
        """Whether more trials that may vote are to come."""
        return not self.is_exhausted() and (
            self.is_exhaustive or not self._own_sampler or self._own_sampler.owes_initial_design()
        )

    def is_exhausted(self) -> bool:
        """Whether the space has no more to offer."""
        tried = len(self._history.trials)
        return self._exhausted or tried >= self.size or (tried >= MAX_FAILURES and not self.ranking())

    def plan(self) -> None:
        """While it `is_planned`: have the planner take in the latest results."""

    def is_settled(self) -> bool:
        """Whether there is no reason to ask for more."""
        if self.is_exhausted():
            return True
        return self._has_stalled() and not (self._own_sampler and self._own_sampler.untried_neighbours())

    def is_worth_waiting_for(self, trial: Trial) -> bool:
        if not self._has_stalled():
            return True
        if self._history.points[trial] in self._surrogate.last_steps and self.is_likely_finalist(trial):
            return True
        return (self.expected_improvement(trial) or 0.0) >= self.constants.worth_finishing

    @functools.cached_property
    def _ask_tell(self) -> AskTell:
        return AskTell(self._history, self._sampler, self._rng)

    def _place_in_queue(self, point: Point, *, is_hurried: bool = False) -> tuple[bool, float]:
        """Slow compilations go first, so that none is left running alone.

        They go last if the search `is_hurried`, and so do outliers, which may never be needed.
        """
        seconds = float(self._surrogate.compile_s[self._surrogate.rows[point]])
        is_outlier = self._pruner is not None and self._pruner.is_outlier(config_key(self._history.space.config(point)))
        is_deferred = is_hurried or is_outlier
        return is_deferred, seconds if is_deferred else -seconds

    def _ask_for_normal_form(self) -> Point | None:
        history = self._history
        # The default sampler reads the history, so a study around it would only cost time.
        ask = self._own_sampler.choose if self._own_sampler else self._ask_tell.ask
        while len(self._surrogate.untried()) and (point := ask()) is not None:
            if (normal := history.space.normalised(point)) == point:
                return point
            history.passed_over.add(point)
            if normal is not None and normal not in history.trials:
                self._surrogate.stand_in(point, normal)
                return normal
        return None

    def _new_trial(self, point: Point, *, blind: bool) -> Trial:
        trial = Trial(self._history.space.config(point), blind=blind)
        self._history.add(point, trial)
        trial.predicted_compile_s = self.predicted_compile_s(trial)
        return trial

    def _top_configs(self) -> list[Trial]:
        ranking = self._history.ranking()[:TOP_CONFIGS]
        return [trial for trial in ranking if (trial.ms or 0) <= TOP_WITHIN * (ranking[0].ms or 0)]

    def _has_stalled(self) -> bool:
        """The stopping rule: too many results in a row without progress, and more while the posterior promises some."""
        if not self._stops_early:
            return False
        history = self._history
        surrogate = self._surrogate
        constants = self.constants
        parameters = sum(len(axis) > 1 for axis in history.space.axes)
        patience: float = max(constants.min_patience, constants.patience_per_parameter * (parameters - 2))
        patience *= constants.warm_patience if history.nearby_shapes else 1.0
        patience *= 1.0 if self._own_sampler else OTHER_SAMPLER_PATIENCE
        waited = _results_since_progress(history.results, constants)
        if waited < patience:
            return False
        surrogate.update()
        if surrogate.promise is None:
            return len(history.trials) >= MAX_FAILURES
        return waited >= min(
            patience + constants.patience_per_promise * surrogate.promise, constants.longest_patience * patience
        )

    def _compile_times(self, trials: Sequence[Trial]) -> list[float]:
        """Measured compile times, with predictions for binaries that came from the cache."""
        self._surrogate.update()
        predicted = self._surrogate.compile_s[self._surrogate.rows_of(trials)].tolist()
        return [guess if t.cached else t.compile_s or 0.0 for t, guess in zip(trials, predicted, strict=True)]

    def _observe_compile(self, point: Point | None, trial: Trial, *, earlier: bool = False) -> None:
        killed = trial.status is Status.COMPILE_TIMEOUT
        learns = self.constants.fixed_compile_s is None
        if learns and point is not None and trial.compile_s and not trial.cached and (killed or trial.built):
            self._compile_model.observe(Observation(point, trial.compile_s, killed, earlier))

    def _resume(self, trial: Trial) -> None:
        history = self._history
        point = history.space.point(trial.config)
        if point is not None:
            trial.config = history.space.config(point)
            history.add(point, trial)
            self._observe_compile(point, trial, earlier=True)
            self.ended(trial)


def _predictions_from_source(space: Space, knowledge: PriorKnowledge, constants: SearchConstants) -> dict[Point, float]:
    """The seconds of all configs of a list, or of none."""
    if not space.is_list or space.size > LONGEST_LIST or constants.fixed_compile_s is not None:
        return {}
    found = {}
    for point in space.points or ():
        if (seconds := knowledge.compile_s_of(space.config(point))) is None:
            return {}
        found[point] = seconds
    return found


def first_points(space: Space, settings: Settings) -> list[Point]:
    """What a search with no earlier results would start with: all of a short list, or else an initial design."""
    constants = DEFAULT_CONSTANTS.for_effort(settings.effort)
    if space.points is not None and is_tried_exhaustively(space, settings, constants):
        return list(space.points)
    search = Search(space, PriorKnowledge(), settings, constants=constants)
    count = min(constants.initial_design, settings.max_trials or constants.initial_design)
    while len(search.trials) < count and (trial := search.ask()) is not None:
        search.started(trial)
    return [point for trial in search.trials if (point := space.point(trial.config)) is not None]


def _results_since_progress(results: Sequence[Trial], constants: SearchConstants) -> float:
    to_beat = None
    count = 0.0
    for trial in results:
        count += constants.cached_weight if trial.cached else 1
        if trial.status is Status.OK and trial.ms and (to_beat is None or trial.ms < to_beat):
            to_beat = trial.ms * (1 - constants.progress)
            count = 0
    return count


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
        super().__init__(space, knowledge, settings, constants=replace(constants, prunes=False))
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
        blind = self._first_batch or len(self._history.trials) < self.constants.initial_design
        return self._new_trial(self._requested.popleft(), blind=blind)

    def owes_initial_design(self) -> bool:
        few = len(self._history.trials) < min(self.constants.initial_design, self.size)
        return self.awaits_policy and (few or (self._first_batch and bool(self._requested)))

    def is_settled(self) -> bool:
        return not self._requested
