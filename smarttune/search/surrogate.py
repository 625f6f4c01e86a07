"""The surrogate: each config's expected improvement and predicted compile time, given the history."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from smarttune.core.trial import Status, Trial
from smarttune.search.compile_model import CompileModel
from smarttune.search.constants import SearchConstants
from smarttune.search.features import Floats, Rows, steps_from
from smarttune.search.gaussian_process import GaussianProcess, Posterior, expected_improvement
from smarttune.search.history import History
from smarttune.search.resources import ResourceModel
from smarttune.search.space import Point
from smarttune.workers.priority import give_way

# The columns that a new result makes stale.
_FROM_RESULTS = "posterior", "improvement", "resource_probability", "success_probability", "next_to_best", "last_steps"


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
        self.history, self._compile_model, self._encode = history, compile_model, compile_model.encode
        self._rng, self._max_registers, self._constants = rng, max_registers, constants
        space = history.space
        whole = space.points if exhaustive or space.size <= constants.max_rows else None
        self._has_whole_space = whole is not None
        self._version = self._compile_version = -1
        self._observations_at_fit = self._results_at_rebuild = 0
        self._results_in_posterior = 0
        self._best: Trial | None = None
        self._best_at_rebuild: Trial | None = None
        self._set_table(whole or space.sample(rng, constants.first_rows) + space.examples)
        self._process = GaussianProcess(self.features.inputs.shape[1], constants)

    def update(self) -> None:
        give_way()
        history = self.history
        # With many trials in flight, a few more results that the models have not seen make little difference.
        may_lag = min(len(history.in_flight), len(history.ranking())) * self._constants.lag_per_trial_in_flight
        if history.version > self._version + may_lag or history.best() is not self._best:
            self._version, self._best = history.version, history.best()
            if not self._has_whole_space:
                self._follow_the_best()
            self._forget(*_FROM_RESULTS)
        if not self._has_whole_space and not history.trials.keys() <= self.rows.keys():
            self._set_table(self.points)
        self._compile_model.refit()
        if self._compile_model.version != self._compile_version:
            self._compile_version = self._compile_model.version
            self._forget("compile_s")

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
        return np.exp(self._compile_model.prior.log_seconds(self.features.tiles))

    @functools.cached_property
    def posterior(self) -> Posterior | None:
        """The posterior of the slowness, which is 0 for the best config so far. None until a few have been timed."""
        timed, constants = self.history.ranking(), self._constants
        self._results_in_posterior = len(self.history.results)
        if len(timed) < constants.min_observations:
            return None
        if len(timed) > constants.max_observations:
            half = constants.max_observations // 2
            timed = timed[:half] + [timed[int(at)] for at in np.linspace(half, len(timed) - 1, half)]
        rows, targets = self.rows_of(timed), self._slowness([trial.ms or 0.0 for trial in timed])
        trend = self._trend(rows, targets)
        inputs, targets = self.features.inputs[rows], targets - trend[rows]
        if len(timed) >= constants.refit_growth * self._observations_at_fit + constants.refit_margin:
            self._process.fit(inputs, targets, constants.fit_steps)
            self._observations_at_fit = len(timed)
        detrended = self._process.posterior(inputs, targets, self.features.inputs)
        return replace(detrended, mean=detrended.mean + trend)

    @functools.cached_property
    def resource_probability(self) -> Floats:
        """The probability that a config fits in shared memory, and is not held back by spills."""
        history, constants, best = self.history, self._constants, self.history.best()
        known = history.binaries | {at: t for at, t in history.trials.items() if t.built or t.shared_bytes}
        give_way()
        model = ResourceModel(self.features, [self.rows[point] for point in known], list(known.values()), constants)
        probability = 1 - constants.overflow_penalty * model.overflow_probability()
        if not (best and best.spills) or len(history.results) < constants.results_to_accept_spills:
            probability *= 1 - (1 - constants.spill_discount) * model.spill_probability(self._max_registers)
        return probability

    @functools.cached_property
    def success_probability(self) -> Floats:
        """The probability that a config fits, runs and gives the right result, by kernel regression on the failures."""
        results, constants, inputs = self.history.results, self._constants, self.features.inputs
        failed = np.array([trial.status is not Status.OK for trial in results], dtype=float)
        if not failed.any():
            return self.resource_probability
        latest = slice(-constants.failure_window, None)
        near = self._process.correlation(inputs[self.rows_of(results[latest])], inputs) ** constants.correlation_power
        rate = (failed[latest] @ near) / (near.sum(axis=0) + constants.pseudo_successes)
        # Failures give no run time, so the posterior stays optimistic among them. The cut-off makes up for that.
        hopeless = constants.hopeless_failure_rate
        cut_off = np.clip((hopeless - rate) / (hopeless - constants.doubtful_failure_rate), 1e-3, 1.0)
        return np.asarray(self.resource_probability * (1 - rate) * cut_off)

    @functools.cached_property
    def improvement(self) -> Floats | None:
        """The expected improvement, as a share of the best time so far, weighted by the success probability."""
        rows = np.arange(len(self.points))
        return None if self.posterior is None else self._improvement(rows, self.posterior.variance, 0.0)

    def improvement_after_pending(self, rows: Rows) -> Floats:
        """The expected improvement if trials that the posterior lacks turn out at its mean (the kriging believer)."""
        assert self.posterior is not None
        pending = sorted(self.rows_of({*self.history.in_flight, *self.history.results[self._results_in_posterior :]}))
        best = min([0.0, *self.posterior.mean[pending]])
        return self._improvement(rows, self.posterior.variance_after(rows, pending), best)

    @functools.cached_property
    def next_to_best(self) -> list[Point]:
        history, best = self.history, self.history.first_as_fast(self._constants.tie)
        near = steps_from(history.space, history.points[best]) if best else []
        return [point for point in near if point in self.rows and not history.is_too_large(point)]

    @functools.cached_property
    def last_steps(self) -> list[Point]:
        """What is tried before stopping: the best config's neighbours that may fit, the likeliest winner first."""
        constants, posterior = self._constants, self.posterior
        by_row = {self.rows[point]: point for point in self.next_to_best}
        rows = np.array(list(by_row), dtype=np.intp)
        rows = rows[self.resource_probability[rows] > constants.min_resource_probability]
        if posterior is not None:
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
        models, constants = [], self._constants
        for shape in self.history.nearby_shapes[: constants.warm_shapes]:
            fastest = shape.fastest(constants.max_observations)
            inputs, targets = self._encode(fastest).inputs, self._slowness([shape.ms[point] for point in fastest])
            process = GaussianProcess(inputs.shape[1], constants)
            process.fit(inputs, targets, constants.warm_fit_steps)
            weight = 1 / (constants.shape_distance_offset + shape.distance) ** 2
            models.append(_ShapeModel(weight, process, inputs, targets))
        return models

    def _slowness(self, times: list[float]) -> Floats:
        logs = np.log(np.maximum(times, 1e-9))
        return np.asarray(np.log1p((logs - logs.min()) / self._constants.knee))

    def _improvement(self, rows: Rows, variance: Floats, best: float) -> Floats:
        assert self.posterior is not None
        # Most of what the model takes for noise is the landscape's own roughness, from which a config can gain.
        std = np.sqrt(variance + self.posterior.noise)
        in_slowness = expected_improvement(self.posterior.mean[rows], std, best)
        return self._constants.knee * in_slowness * self.success_probability[rows]

    def _trend(self, rows: list[int], targets: Floats) -> Floats:
        """The prior mean: the slowness at nearby shapes, scaled by how well it predicts the times at this one."""
        nearby, ridge = self.nearby_slowness, self._constants.trend_ridge
        if nearby is None:
            return np.zeros(len(self.points))
        known = nearby[rows] - nearby[rows].mean()
        slope = (known @ (targets - targets.mean()) + ridge) / (known @ known + ridge)
        return float(np.clip(slope, 0.0, self._constants.max_trend_slope)) * nearby

    def _follow_the_best(self) -> None:
        """Rebuild the table around the fastest configs, if it is out of date."""
        history, constants = self.history, self._constants
        is_recent = len(history.results) < self._results_at_rebuild + constants.table_lifetime
        if is_recent and history.best() is self._best_at_rebuild:
            return
        self._best_at_rebuild, self._results_at_rebuild = history.best(), len(history.results)
        # The old column is used only if it is there, since computing it would cost a posterior.
        old = self.__dict__.get("improvement")
        points = [] if old is None else [self.points[row] for row in np.argsort(-old)[: constants.kept_rows]]
        fastest = [*history.ranking()[: constants.mutated_configs], history.first_as_fast(constants.tie)]
        for point in (history.points[trial] for trial in dict.fromkeys(filter(None, fastest))):
            points += steps_from(history.space, point) + history.space.mutations(point, self._rng, constants.mutations)
        self._set_table(points + history.space.sample(self._rng, constants.random_rows, constants.random_draws))

    def _set_table(self, points: list[Point]) -> None:
        history = self.history
        earlier = [point for shape in history.nearby_shapes[: self._constants.warm_shapes] for point in shape.ms]
        self.points = list(dict.fromkeys([*points, *history.trials, *history.binaries, *earlier]))
        self.rows = {point: row for row, point in enumerate(self.points)}
        self.features = self._encode(self.points)
        self.compiled = np.array([history.is_compiled(point) for point in self.points], dtype=bool)
        self._too_large = np.array([history.is_too_large(point) for point in self.points], dtype=bool)
        self._forget(*_FROM_RESULTS, "compile_s", "prior_compile_s", "nearby_slowness")

    def _forget(self, *columns: str) -> None:
        for column in columns:
            self.__dict__.pop(column, None)
