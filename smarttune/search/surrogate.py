"""The surrogate: each config's expected improvement, compile time and resources, given the history so far."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from smarttune.core.keys import PastSearch, StudyKey
from smarttune.core.trial import FAULTS, Status, Trial
from smarttune.search.compile_model import CompileModel
from smarttune.search.constants import SearchConstants
from smarttune.search.feasibility import success_probability
from smarttune.search.features import Floats, Rows, steps_from
from smarttune.search.gaussian_process import Conditioned, GaussianProcess, Posterior, student_improvement
from smarttune.search.space import Point, Space

# The models are updated once this many results for each trial in flight are new.
LAG_PER_TRIAL_IN_FLIGHT = 0.2
# Timed configs before there is a posterior.
MIN_OBSERVATIONS = 3
# More are thinned out, for the posterior and for a fit of the hyperparameters, whose costs grow with their cube.
MAX_OBSERVATIONS = 800
MAX_FITTED = 150
# The hyperparameters are fitted again once the observations have grown by this factor, and by so many more.
REFIT_GROWTH = 1.25
REFIT_MARGIN = 4
# Spills cost nothing if the best config has them after so many results.
RESULTS_TO_ACCEPT_SPILLS = 10

# A larger space is scored through a table of candidates, which starts with so many random ones.
MAX_ROWS = 12_000
FIRST_ROWS = 1000
# That table is rebuilt after so many results, or when there is a new best config.
TABLE_LIFETIME = 15
# It keeps the configs with the most expected improvement, and adds mutations of the fastest configs and random ones.
KEPT_ROWS = 300
MUTATED_CONFIGS = 5
MUTATIONS = 150
RANDOM_ROWS = 500
RANDOM_DRAWS = 2000

# How many of the nearest shapes a warm start uses. Each has the weight 1 / (this offset + its distance) ** 2.
WARM_SHAPES = 3
SHAPE_DISTANCE_OFFSET = 0.5
# The slope of this shape's slowness against theirs is pulled towards 1 by this ridge, and has this upper limit.
TREND_RIDGE = 0.2
MAX_TREND_SLOPE = 1.5

# The columns that a new result makes stale.
_FROM_RESULTS = "posterior", "improvement", "promise", "success_probability", "next_to_best", "last_steps"

T = TypeVar("T")


class NearbyShape(NamedTuple):
    """The times that an earlier search of the kernel measured at another shape."""

    distance: float
    ms: dict[Point, float]

    def fastest(self, count: int) -> list[Point]:
        return sorted(self.ms, key=self.ms.__getitem__)[:count]


class History:
    """This search's trials, and what earlier searches of the kernel left."""

    def __init__(self, space: Space, *, shares_binaries: bool = True) -> None:
        """Without `shares_binaries`, a search of the same specialisation is only likely to have had the same ones."""
        self.space = space
        self.trials: dict[Point, Trial] = {}
        self.points: dict[Trial, Point] = {}
        self.passed_over: set[Point] = set()  # Proposals that were not in their normal form, or have none.
        self.in_flight: set[Trial] = set()  # Trials that are being compiled, or wait to be timed.
        self.results: list[Trial] = []  # Trials with a result, in the order in which the results came.
        self.binaries: dict[Point, Trial] = {}  # What compiling gave at other shapes that share this one's binaries.
        self._shares_binaries = shares_binaries
        self.nearby_shapes: list[NearbyShape] = []  # The nearest comes first.
        self.version = 0  # Grows with every change that the models should see.
        self._ranking: tuple[int, list[Trial]] = (0, [])

    def add(self, point: Point, trial: Trial) -> None:
        self.trials[point] = trial
        self.points[trial] = point

    def is_spent(self, point: Point) -> bool:
        return point in self.trials or point in self.passed_over

    def ranking(self) -> list[Trial]:
        """The valid configs, the fastest first."""
        if self._ranking[0] != self.version:
            valid = (trial for trial in self.results if trial.status is Status.OK)
            self._ranking = self.version, sorted(valid, key=lambda trial: trial.ms or 0.0)
        return self._ranking[1]

    def best(self) -> Trial | None:
        return next(iter(self.ranking()), None)

    def first_as_fast(self, tie: float) -> Trial | None:
        """The earliest result that is within this share of the best."""
        best = self.best()
        limit = (1 + tie) * (best.ms or 0.0) if best else 0.0
        return next((trial for trial in self.results if trial.ms and trial.ms <= limit), None) if tie else best

    def recall(
        self, study_key: StudyKey, ended: Sequence[PastSearch], running: Sequence[PastSearch] = (), least_times: int = 1
    ) -> None:
        """Learn from the searches of other shapes. The times of a running one count once it has `least_times`."""
        self.nearby_shapes = []
        searches = [*((each, 1) for each in ended), *((each, least_times) for each in running)]
        for past, least in sorted(searches, key=lambda pair: study_key.distance(pair[0]), reverse=True):
            inside = {point: t for t in past.trials if (point := self.space.point(t.config)) is not None}
            if past.specialisation == study_key.specialisation:
                known = {at: trial for at, trial in inside.items() if trial.is_instructive}
                self.binaries |= {at: trial for at, trial in known.items() if not self.is_compiled(at)}
            times = {point: trial.ms for point, trial in inside.items() if trial.ms}
            if times and len(times) >= least:
                self.nearby_shapes.insert(0, NearbyShape(study_key.distance(past), times))

    def is_compiled(self, point: Point) -> bool:
        return point in self.binaries and self.binaries[point].built

    def is_too_large(self, point: Point) -> bool:
        known = self.binaries.get(point) if self._shares_binaries else None
        return known is not None and not known.built and known.status is Status.OUT_OF_RESOURCES


class _ShapeModel(NamedTuple):
    """A Gaussian process that was fitted to the times at a nearby shape."""

    weight: float
    process: GaussianProcess
    inputs: Floats
    targets: Floats


class Surrogate:
    """A table of candidate configs, a row each, whose columns are the models' predictions.

    A column is computed when it is first read, and kept until `update` finds that the history has changed.
    """

    def __init__(
        self,
        history: History,
        compile_model: CompileModel,
        rng: np.random.Generator,
        max_registers: int,
        constants: SearchConstants,
        *,
        exhaustive: bool,
    ) -> None:
        self.history = history
        self._compile_model = compile_model
        self._encode = compile_model.encode
        self._rng = rng
        self._max_registers = max_registers
        self._constants = constants
        space = history.space
        whole = space.points if exhaustive or space.size <= MAX_ROWS else None
        self._has_whole_space = whole is not None
        self._version = self._compile_version = -1
        self._observations_at_fit = self._results_at_rebuild = 0
        self._results_in_posterior = 0
        self._best: Trial | None = None
        self._best_at_rebuild: Trial | None = None
        # The process over the present table, and the rows that it has observed.
        self._conditioned: Conditioned | None = None
        self._observed: list[int] = []
        self._set_table(whole or space.sample(rng, FIRST_ROWS) + space.examples)
        self._process = GaussianProcess(self.features.inputs.shape[1], constants, self.features.groups)

    def update(self) -> None:
        history = self.history
        # With many trials in flight, a few more results that the models have not seen make little difference.
        may_lag = min(len(history.in_flight), len(history.ranking())) * LAG_PER_TRIAL_IN_FLIGHT
        if history.version > self._version + may_lag or history.best() is not self._best:
            self._version = history.version
            self._best = history.best()
            if not self._has_whole_space:
                self._follow_the_best()
            self._forget(*_FROM_RESULTS)
        if not self._has_whole_space and not history.trials.keys() <= self.rows.keys():
            self._set_table(self.points)
        self._compile_model.refit()
        if self._compile_model.version != self._compile_version:
            self._compile_version = self._compile_model.version
            self._forget("compile_s")

    def follow_other_shapes(self) -> None:
        """The history has learned more from other searches."""
        self._forget("_shape_models")
        self._set_table(self.points)

    def rows_of(self, trials: Iterable[Trial]) -> list[int]:
        return [self.rows[self.history.points[trial]] for trial in trials]

    def stand_in(self, proposed: Point, normal: Point) -> None:
        """Until the table is rebuilt, a proposal's row serves for its normal form. A new row would cost a posterior."""
        if proposed in self.rows:
            self.rows.setdefault(normal, self.rows[proposed])

    def untried(self) -> Rows:
        free = ~self._too_large
        free[self.rows_of(self.history.points)] = False
        free[[self.rows[point] for point in self.history.passed_over if point in self.rows]] = False
        return np.flatnonzero(free)

    @functools.cached_property
    def compile_s(self) -> Floats:
        """The predicted compile time, without a cached binary."""
        return self._compile_model.predict(self.features)

    @functools.cached_property
    def prior_compile_s(self) -> Floats:
        """The compile time that the prior alone predicts, from the config's size."""
        return np.exp(self._compile_model.prior_log_seconds(self.features))

    @functools.cached_property
    def posterior(self) -> Posterior | None:
        """The posterior of the slowness, which is 0 for the best config so far. None until a few have been timed."""
        timed = self.history.ranking()
        self._results_in_posterior = len(self.history.results)
        if len(timed) < MIN_OBSERVATIONS:
            return None
        timed = _thinned(timed, MAX_OBSERVATIONS)
        rows = self.rows_of(timed)
        slowness = self._slowness([trial.ms or 0.0 for trial in timed])
        trend = self._trend(rows, slowness)
        inputs = self.features.inputs
        targets = np.zeros(len(inputs))
        targets[rows] = slowness - trend[rows]
        if len(timed) >= REFIT_GROWTH * self._observations_at_fit + REFIT_MARGIN:
            fitted = _thinned(rows, MAX_FITTED)
            self._process.fit(inputs[fitted], targets[fitted])
            self._observations_at_fit = len(timed)
            self._conditioned = None
        if self._conditioned is None or not set(self._observed) <= set(rows):
            self._conditioned = Conditioned(self._process, inputs)
            self._observed = []
        new = sorted(set(rows) - set(self._observed))
        self._conditioned.add(inputs[new])
        self._observed += new
        detrended = self._conditioned.posterior(targets[self._observed])
        return replace(detrended, mean=detrended.mean + trend)

    @functools.cached_property
    def success_probability(self) -> Floats:
        """The probability that a config fits, runs, gives the right result, and is not held back by spills."""
        history = self.history
        best = history.best()
        # What compiling gave holds at every shape that shares the binary. A fault in its launch may not.
        known = {at: trial for at, trial in history.binaries.items() if trial.status not in FAULTS}
        known |= {at: trial for at, trial in history.trials.items() if trial.is_instructive}
        avoids_spills = not (best and best.spills) or len(history.results) < RESULTS_TO_ACCEPT_SPILLS
        rows = [self.rows[point] for point in known]
        return success_probability(self.features, rows, list(known.values()), self._max_registers, avoids_spills)

    @functools.cached_property
    def improvement(self) -> Floats | None:
        """The expected improvement, as a share of the best time so far, weighted by the success probability."""
        rows = np.arange(len(self.points))
        return None if self.posterior is None else self._improvement(rows, self.posterior.variance, 0.0)

    @functools.cached_property
    def promise(self) -> float | None:
        """How much may still be hidden: the sum of the untried configs' expected improvements, times the roughness.

        On a rugged landscape no single config promises much, but thousands have a small chance each.
        """
        if self.posterior is None or self.improvement is None:
            return None
        return float(self.improvement[self.untried()].sum()) * self.posterior.roughness

    def improvement_after_pending(self, rows: Rows) -> Floats:
        """The expected improvement if trials that the posterior lacks turn out at its mean (the kriging believer)."""
        assert self.posterior is not None
        pending = sorted(self.rows_of({*self.history.in_flight, *self.history.results[self._results_in_posterior :]}))
        best = min([0.0, *self.posterior.mean[pending]])
        return self._improvement(rows, self.posterior.variance_after(rows, pending), best)

    @functools.cached_property
    def next_to_best(self) -> list[Point]:
        history = self.history
        best = self.history.first_as_fast(self._constants.tie)
        near = steps_from(history.space, history.points[best]) if best else []
        return [point for point in near if point in self.rows and not history.is_too_large(point)]

    @functools.cached_property
    def last_steps(self) -> list[Point]:
        """What is tried before stopping: the best config's neighbours that may work, the likeliest winner first."""
        constants = self._constants
        posterior = self.posterior
        by_row = {self.rows[point]: point for point in self.next_to_best}
        rows = np.array(list(by_row), dtype=np.intp)
        rows = rows[self.success_probability[rows] > constants.min_success_probability]
        if posterior is not None and self.improvement is not None:
            rows = rows[self.improvement[rows] >= constants.worth_a_step]
            rows = rows[np.argsort(posterior.mean[rows] / np.sqrt(posterior.variance[rows] + posterior.noise))]
        return [by_row[row] for row in rows]

    @functools.cached_property
    def nearby_slowness(self) -> Floats | None:
        """The posterior mean of the slowness at the nearest shapes. None if there are none."""
        if not self._shape_models:
            return None
        means = [m.process.posterior(m.inputs, m.targets, self.features.inputs).mean for m in self._shape_models]
        return np.asarray(np.average(means, axis=0, weights=[model.weight for model in self._shape_models]))

    @functools.cached_property
    def _shape_models(self) -> list[_ShapeModel]:
        models = []
        constants = self._constants
        for shape in self.history.nearby_shapes[:WARM_SHAPES]:
            fastest = shape.fastest(MAX_FITTED)
            inputs = self._encode(fastest).inputs
            targets = self._slowness([shape.ms[point] for point in fastest])
            process = GaussianProcess(inputs.shape[1], constants, self.features.groups)
            process.fit(inputs, targets)
            weight = 1 / (SHAPE_DISTANCE_OFFSET + shape.distance) ** 2
            models.append(_ShapeModel(weight, process, inputs, targets))
        return models

    def _slowness(self, times: list[float]) -> Floats:
        logs = np.log(np.maximum(times, 1e-9))
        return np.asarray(np.log1p((logs - logs.min()) / self._constants.knee))

    def _improvement(self, rows: Rows, variance: Floats, best: float) -> Floats:
        assert self.posterior is not None
        # Most of what the model takes for noise is the landscape's own roughness, from which a config can gain.
        std = np.sqrt(variance + self.posterior.noise)
        in_slowness = student_improvement(self.posterior.mean[rows], std, best)
        return self._constants.knee * in_slowness * self.success_probability[rows]

    def _trend(self, rows: list[int], targets: Floats) -> Floats:
        """The prior mean: the slowness at nearby shapes, scaled by how well it predicts the times at this one."""
        nearby = self.nearby_slowness
        if nearby is None:
            return np.zeros(len(self.points))
        known = nearby[rows] - nearby[rows].mean()
        slope = (known @ (targets - targets.mean()) + TREND_RIDGE) / (known @ known + TREND_RIDGE)
        return float(np.clip(slope, 0.0, MAX_TREND_SLOPE)) * nearby

    def _follow_the_best(self) -> None:
        """Rebuild the table around the fastest configs, if it is out of date."""
        history = self.history
        constants = self._constants
        is_recent = len(history.results) < self._results_at_rebuild + TABLE_LIFETIME
        if is_recent and history.best() is self._best_at_rebuild:
            return
        self._best_at_rebuild = history.best()
        self._results_at_rebuild = len(history.results)
        # The old column is used only if it is there, since computing it would cost a posterior.
        old = self.__dict__.get("improvement")
        points = [] if old is None else [self.points[row] for row in np.argsort(-old)[:KEPT_ROWS]]
        fastest = [*history.ranking()[:MUTATED_CONFIGS], history.first_as_fast(constants.tie)]
        for point in (history.points[trial] for trial in dict.fromkeys(filter(None, fastest))):
            points += steps_from(history.space, point) + history.space.mutations(point, self._rng, MUTATIONS)
        self._set_table(points + history.space.sample(self._rng, RANDOM_ROWS, RANDOM_DRAWS))

    def _set_table(self, points: list[Point]) -> None:
        history = self.history
        earlier = [point for shape in history.nearby_shapes[:WARM_SHAPES] for point in shape.ms]
        self.points = list(dict.fromkeys([*points, *history.trials, *history.binaries, *earlier]))
        self.rows = {point: row for row, point in enumerate(self.points)}
        self.features = self._encode(self.points)
        self.compiled = np.array([history.is_compiled(point) for point in self.points], dtype=bool)
        self._too_large = np.array([history.is_too_large(point) for point in self.points], dtype=bool)
        self._conditioned = None
        self._forget(*_FROM_RESULTS, "compile_s", "prior_compile_s", "nearby_slowness")

    def _forget(self, *columns: str) -> None:
        for column in columns:
            self.__dict__.pop(column, None)


def _thinned(fastest_first: list[T], count: int) -> list[T]:
    """At most so many: the fastest for one half, and others at even steps for the rest."""
    if len(fastest_first) <= count:
        return fastest_first
    half = count // 2
    return fastest_first[:half] + [fastest_first[int(at)] for at in np.linspace(half, len(fastest_first) - 1, half)]
