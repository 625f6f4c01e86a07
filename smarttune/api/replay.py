"""Running the real scheduler, sampler and models on a recorded landscape, against a simulated clock."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import optuna

from smarttune.calls.landscape import PROCESSORS, Landscape, LandscapeCall, sizes_in
from smarttune.core.config import Config, config_key, plain_config
from smarttune.core.errors import InputError
from smarttune.core.keys import PastSearch, StudyKey
from smarttune.core.libraries import import_in_thread
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import Session
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants
from smarttune.search.prediction import rank_configs
from smarttune.search.tiling import TimedShape, by_position
from smarttune.store.store import MAX_PAST_SEARCHES
from smarttune.workers.simulation import SimulatedPool

# Gives a config's grid at a shape.
GridOf = Callable[[Config, str], Sequence[int] | None]


def _no_grid(config: Config, shape: str) -> None:
    """A landscape's file has no grids."""


@dataclass(frozen=True)
class Run:
    """One replayed search. Its slowdown is the winner's time over the best in the landscape."""

    shape: str
    seed: int | None
    seconds: float
    winner: Trial
    slowdown: float
    trials: list[Trial]
    breakdown: dict[str, float]

    def as_past_search(self) -> PastSearch:
        return PastSearch("", sizes_in(self.shape), self.trials)

    def to_json(self) -> dict[str, Any]:
        fields = ("status", "start_s", "end_s", "predicted_compile_s")
        trials = [
            {"config": plain_config(trial.config), **{name: getattr(trial, name) for name in fields}}
            for trial in self.trials
            if trial.start_s is not None
        ]
        best = plain_config(self.winner.config)
        return {"shape": self.shape, "seed": self.seed, "seconds": self.seconds, "best_config": best, "trials": trials}


@dataclass(frozen=True)
class Prediction:
    """The config that the dispatcher would launch at a shape that was not tuned."""

    shape: str
    config: Config
    _landscape: Landscape = field(repr=False, compare=False)

    @property
    def slowdown(self) -> float | None:
        """Its time over the best in the landscape. None if the landscape has no time for it at this shape."""
        row = self._landscape.rows[config_key(self.config)]
        return self._landscape.slowdown(self.config, self.shape) if row.ms.get(self.shape) else None

    def to_json(self) -> dict[str, Any]:
        return {"shape": self.shape, "best_config": plain_config(self.config)}


class Replay:
    """Searches of one landscape, in a session of simulated workers."""

    # The search's own thinking is charged by this clock.
    real_clock = staticmethod(time.perf_counter)

    def __init__(
        self, landscape: Landscape, settings: Settings, constants: SearchConstants = DEFAULT_CONSTANTS
    ) -> None:
        if not landscape.shapes:
            raise InputError(f"{landscape.name} has no run times: a landscape needs a column named ms@SHAPE")
        self.landscape = landscape
        self.settings = settings
        self._constants = constants
        # Imports are not charged to the replay clock.
        import_in_thread("smarttune.engine.search_run")

    def sampler(self, seed: int) -> optuna.samplers.BaseSampler | None:
        return None

    def runs(self, seed: int, shape: str | None = None, *, warm: bool = False) -> Iterator[Run]:
        """One shape or all. With `warm`, each has the binaries and the results of those before it in the file."""
        shapes = self.landscape.shapes
        if shape is not None:
            shape = self._find(shape)
            shapes = shapes[: shapes.index(shape) + 1] if warm else (shape,)
        earlier: list[Run] = []
        for each in shapes:
            earlier.append(self.run(each, seed, earlier=earlier if warm else ()))
            if shape in (None, each):
                yield earlier[-1]

    def untuned(self, names: Sequence[str], seed: int) -> list[Prediction]:
        """Tune all other shapes as a sweep does, and predict a config for each named one without reading its times."""
        shapes = list(map(self._find, names))
        others = [shape for shape in self.landscape.shapes if shape not in shapes]
        if not others:
            raise InputError(f"all shapes of {self.landscape.name} are named as untuned: leave at least one to tune")
        return self.predict(shapes, self.sweep(others, seed)) if shapes else []

    def sweep(self, shapes: Sequence[str], seed: int) -> list[Run]:
        """Warm searches in the order of `smarttune.sweep`, which starts with the smallest shape."""
        runs: list[Run] = []
        for shape in sorted(shapes, key=lambda each: math.prod(size or 1 for size in sizes_in(each))):
            runs.append(self.run(shape, seed, earlier=runs))
        return runs

    def predict(self, shapes: Sequence[str], runs: Sequence[Run], grid_of: GridOf = _no_grid) -> list[Prediction]:
        """What the dispatcher makes of these searches' results."""
        known = {run.shape: TimedShape.of(sizes_in(run.shape), run.trials, run.winner) for run in runs}
        binaries = _binaries_of(runs)
        rows = self.landscape.rows

        def predicted(shape: str) -> Prediction:
            ranking = rank_configs(
                [known[run.shape] for run in nearest_runs(runs, shape)],
                by_position(sizes_in(shape)),
                is_allowed=rows.__contains__,
                grid_of=lambda key: grid_of(rows[key].config, shape),
                has_binary=binaries.__contains__,
                processors=PROCESSORS,
            )
            return Prediction(shape, rows[ranking[0]].config, self.landscape)

        return list(map(predicted, shapes))

    def run(self, shape: str, seed: int, *, earlier: Sequence[Run] = (), first: Sequence[Config] = ()) -> Run:
        # The store gives a search only the nearest shapes, but the compiler's cache has every binary.
        past = [run.as_past_search() for run in nearest_runs(earlier, shape)[:MAX_PAST_SEARCHES]]
        binaries = _binaries_of(earlier)
        call = LandscapeCall(self.landscape, shape, binaries)
        session = Session(SimulatedPool(self.real_clock))
        options = SearchOptions(sampler=self.sampler(seed), past_searches=past, first=first, constants=self._constants)
        outcome = session.submit(call, replace(self.settings, seed=seed), options).result()
        result = outcome.result
        slowdown = self.landscape.slowdown(outcome.trial.config, shape)
        return Run(
            shape, seed, sum(result.breakdown.values()), outcome.trial, slowdown, result.trials, result.breakdown
        )

    def _find(self, name: str) -> str:
        shape = name.strip().lower()
        shapes = self.landscape.shapes
        if shape not in shapes:
            raise InputError(f"{self.landscape.name} has no shape {shape!r}; it has {', '.join(shapes)}")
        return shape


def nearest_runs(runs: Sequence[Run], shape: str) -> list[Run]:
    """The runs in the order of their distance from the shape."""
    key = StudyKey("", "", "", "", "", {}, "", sizes_in(shape))
    return sorted(runs, key=lambda run: key.distance(run.as_past_search()))


def _binaries_of(runs: Sequence[Run]) -> set[str]:
    return {trial.key for run in runs for trial in run.trials if trial.built}
