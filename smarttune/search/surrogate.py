"""What each config is expected to gain and to cost, given the history."""

import functools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from smarttune.core.trial import Status, Trial
from smarttune.search import resources
from smarttune.search.compile_model import CompileModel
from smarttune.search.features import Encoder, Floats, is_size
from smarttune.search.gaussian_process import GaussianProcess, Posterior, expected_improvement
from smarttune.search.history import History
from smarttune.search.space import Point

Rows = NDArray[np.intp]

# The most configs that are judged at once. A larger space is seen through a table that follows the leaders.
MOST_ROWS = 5000
# The model's cost grows with the cube of this.
MOST_OBSERVATIONS = 250
# Slowdowns are modelled as log(1 + log(slowdown) / KNEE): differences among the fast matter, among the slow hardly.
KNEE = 0.5
# What is left of a config's expected gain if it spills and the leader does not.
SPILL_DISCOUNT = 0.05
MOST_NEIGHBOURS = 3
LEAST_TO_MODEL = 3
LEAST_FIT = 0.2
# Where this share of the configs nearby has failed, nothing is expected any more.
HOPELESS = 0.8
_FROM_RESULTS = ("posterior", "fit", "viability", "gains", "next_to_leader", "around_leader")


class Surrogate:
    """A table of points with a row each. Its columns are computed when asked for, and kept until the history moves."""

    def __init__(
        self,
        history: History,
        encode: Encoder,
        compile_model: CompileModel,
        rng: np.random.Generator,
        most_registers: int,
        *,
        whole: bool,
    ) -> None:
        self._history, self._encode, self._compile_model, self._rng = history, encode, compile_model, rng
        self._most_registers = most_registers
        listed = history.space.points
        self._whole = listed is not None and (whole or len(listed) <= MOST_ROWS)
        self._hint_models: list[tuple[float, GaussianProcess, Floats, Floats]] | None = None
        self._version = self._cost_version = -1
        self._learned_from = 0
        self._table_for: tuple[Trial | None, int] = (None, 0)
        self._set_table(
            listed if listed is not None and self._whole else history.space.sample(rng, 1000) + history.space.examples
        )
        self._process = GaussianProcess(self.features.inputs.shape[1])

    def update(self) -> None:
        history = self._history
        if history.version != self._version:
            self._version = history.version
            if not self._whole:
                self._follow_leaders()
            self._forget(*_FROM_RESULTS)
        if not self._whole and not history.trials.keys() <= self.rows.keys():
            self._set_table(self.points)
        self._compile_model.refit()
        if self._compile_model.version != self._cost_version:
            self._cost_version = self._compile_model.version
            self._forget("costs")

    def rows_of(self, trials: Iterable[Trial]) -> list[int]:
        return [self.rows[self._history.points[trial]] for trial in trials]

    def untried(self) -> Rows:
        free = ~self._doomed
        free[self.rows_of(self._history.points)] = False
        return np.flatnonzero(free)

    @functools.cached_property
    def costs(self) -> Floats:
        """Predicted seconds of compiling from scratch."""
        return self._compile_model.predict(self.features)

    @functools.cached_property
    def costs_by_size(self) -> Floats:
        """What the prior alone predicts."""
        return np.exp(self._compile_model.prior.log_seconds(self.features.tiles))

    @functools.cached_property
    def posterior(self) -> Posterior | None:
        """The run time, on the scale that `KNEE` sets, where the leader is at 0. None until a few have been timed."""
        timed = self._history.ranking()
        if len(timed) < LEAST_TO_MODEL:
            return None
        if len(timed) > MOST_OBSERVATIONS:
            half = MOST_OBSERVATIONS // 2
            timed = timed[:half] + [timed[int(at)] for at in np.linspace(half, len(timed) - 1, half)]
        rows, targets = self.rows_of(timed), _slowness([trial.ms or 0.0 for trial in timed])
        trend = self._trend(rows, targets)
        inputs, targets = self.features.inputs[rows], targets - trend[rows]
        if len(timed) >= 1.25 * self._learned_from + 4:
            self._process.learn(inputs, targets, steps=8)
            self._learned_from = len(timed)
        return self._process.posterior(inputs, targets, self.features.inputs).shifted(trend)

    @functools.cached_property
    def fit(self) -> Floats:
        """The chance that a config fits in shared memory, and is not held back by spills."""
        history = self._history
        read = history.binaries | {at: t for at, t in history.trials.items() if t.built or t.shared_bytes}
        rows, trials = [self.rows[point] for point in read], list(read.values())
        chance = 1 - 0.97 * resources.overflow_chance(self.features, rows, trials)
        leaders = history.ranking()[:1]
        if not any(leader.spills for leader in leaders) or len(history.results) < 10:
            chance *= 1 - (1 - SPILL_DISCOUNT) * resources.spill_chance(
                self.features, rows, trials, self._most_registers
            )
        return chance

    @functools.cached_property
    def viability(self) -> Floats:
        """The chance that a config fits, runs and gives the right result."""
        history = self._history
        failed = np.array([trial.status is not Status.OK for trial in history.results], dtype=float)
        if not failed.any():
            return self.fit
        inputs = self.features.inputs
        near = self._process.closeness(inputs[self.rows_of(history.results)][-500:], inputs) ** 8
        share = (failed[-500:] @ near) / (near.sum(axis=0) + 0.3)
        # Failures teach the run-time model nothing, so it stays hopeful among them. This makes up for that.
        return np.asarray(self.fit * (1 - share) * np.clip((HOPELESS - share) / (HOPELESS - 0.5), 1e-3, 1.0))

    @functools.cached_property
    def gains(self) -> Floats | None:
        """The share of the leader's time that measuring a config is expected to save."""
        return None if self.posterior is None else self._gains(np.arange(len(self.points)), self.posterior.variance)

    @functools.cached_property
    def next_to_leader(self) -> list[Point]:
        history = self._history
        near = [point for leader in history.ranking()[:1] for point in self._steps_from(history.points[leader])]
        return [point for point in near if point in self.rows and not history.is_doomed(point)]

    @functools.cached_property
    def around_leader(self) -> list[Point]:
        """The leader's neighbours, but for those that will probably spill or not fit."""
        return [point for point in self.next_to_leader if self.fit[self.rows[point]] > LEAST_FIT]

    def gains_beside(self, rows: Rows, pending: list[int]) -> Floats:
        """The gains that remain once the pending rows have been measured, if these turn out as expected."""
        assert self.posterior is not None
        best = min([0.0, *self.posterior.mean[pending][self.viability[pending] > 0.5]])
        return self._gains(rows, self.posterior.variance_after(rows, pending), best)

    @functools.cached_property
    def hint(self) -> Floats | None:
        """How slow each config was, or probably would have been, at the nearest shapes."""
        if self._hint_models is None:
            self._hint_models = []
            for distance, times in self._history.neighbours[:MOST_NEIGHBOURS]:
                fastest = sorted(times, key=times.__getitem__)[:MOST_OBSERVATIONS]
                inputs, targets = self._encode(fastest).inputs, _slowness([times[point] for point in fastest])
                process = GaussianProcess(inputs.shape[1])
                process.learn(inputs, targets, steps=6)
                self._hint_models.append((1 / (0.5 + distance) ** 2, process, inputs, targets))
        if not self._hint_models:
            return None
        means = [process.posterior(x, y, self.features.inputs).mean for _, process, x, y in self._hint_models]
        return np.asarray(np.average(means, axis=0, weights=[model[0] for model in self._hint_models]))

    def _gains(self, rows: Rows, variance: Floats, best: float = 0.0) -> Floats:
        assert self.posterior is not None
        return KNEE * expected_improvement(self.posterior.mean[rows], np.sqrt(variance), best) * self.viability[rows]

    def _trend(self, rows: list[int], targets: Floats) -> Floats:
        """As much of the hint as has proved true at this shape."""
        if self.hint is None:
            return np.zeros(len(self.points))
        known = self.hint[rows] - self.hint[rows].mean()
        slope = (known @ (targets - targets.mean()) + 0.2) / (known @ known + 0.2)
        return float(np.clip(slope, 0.0, 1.5)) * self.hint

    def _steps_from(self, point: Point) -> list[Point]:
        """A size and the warps also move together: alone, either step changes each thread's share, and often loses."""
        space = self._history.space
        warps = [place for place, axis in enumerate(space.axes) if axis.name == "num_warps"]
        pairs = [(place, *warps) for place, axis in enumerate(space.axes) if warps and is_size(axis)]
        return list(dict.fromkeys(space.neighbours(point) + [p for pair in pairs for p in space.in_step(point, pair)]))

    def _follow_leaders(self) -> None:
        history = self._history
        leaders = history.ranking()[:5]
        leader = leaders[0] if leaders else None
        if leader is self._table_for[0] and len(history.results) < self._table_for[1] + 15:
            return
        self._table_for = leader, len(history.results)
        gains = self.__dict__.get("gains")
        points = [] if gains is None else [self.points[row] for row in np.argsort(-gains)[:300]]
        for point in (history.points[trial] for trial in leaders):
            points += self._steps_from(point) + history.space.mutations(point, self._rng, 150)
        self._set_table(points + history.space.sample(self._rng, 500, 2000))

    def _set_table(self, points: list[Point]) -> None:
        history = self._history
        earlier = [point for _, times in history.neighbours[:MOST_NEIGHBOURS] for point in times]
        self.points = list(dict.fromkeys([*points, *history.trials, *history.binaries, *earlier]))
        self.rows = {point: row for row, point in enumerate(self.points)}
        self.features = self._encode(self.points)
        self.compiled = np.array([history.is_compiled(point) for point in self.points], dtype=bool)
        self._doomed = np.array([history.is_doomed(point) for point in self.points], dtype=bool)
        self._forget(*_FROM_RESULTS, "costs", "costs_by_size", "hint")

    def _forget(self, *columns: str) -> None:
        for column in columns:
            self.__dict__.pop(column, None)


def _slowness(times: list[float]) -> Floats:
    logs = np.log(np.maximum(times, 1e-9))
    return np.asarray(np.log1p((logs - logs.min()) / KNEE))
