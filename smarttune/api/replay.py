"""Running the real scheduler, sampler and models on a recorded landscape, against a simulated clock."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import optuna

from smarttune.calls.landscape import PROCESSORS, Landscape, LandscapeCall, sizes_in
from smarttune.core.config import Config, config_key, counted, plain_config
from smarttune.core.errors import InputError, TuningError
from smarttune.core.keys import PastSearch, StudyKey
from smarttune.core.libraries import import_in_thread
from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Trial
from smarttune.engine.group import Group
from smarttune.engine.job import Job, Steps
from smarttune.engine.result import Outcome, SearchOptions
from smarttune.engine.session import Session
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants
from smarttune.search.cover import Cover, Timed
from smarttune.search.exhaustive import is_tried_exhaustively
from smarttune.search.prediction import rank_configs
from smarttune.search.tiling import TimedShape, by_position
from smarttune.store.format import from_record, to_record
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

    def as_stored(self) -> list[Trial]:
        """Its trials as a later search of the same shape would read them from the store."""
        stored = (from_record(to_record(trial)) for trial in self.trials if trial.status is not Status.SKIPPED)
        return [trial for trial in stored if trial is not None]

    @property
    def timed(self) -> Timed:
        tried = (trial for trial in self.trials if trial.status is not Status.SKIPPED)
        return Timed(sizes_in(self.shape), self.winner.key, {each.key: each.final_ms or each.ms for each in tried})

    def on_clock_of(self, job: Job[Any], earlier: "Run | None") -> "Run":
        """The run with its trials' times counted from the start of the job's sweep. It has resumed `earlier`."""
        before = {trial.key: trial for trial in earlier.trials} if earlier else {}
        for trial in self.trials:
            if trial.resumed:
                trial.start_s = before[trial.key].start_s
                trial.end_s = before[trial.key].end_s
            elif trial.start_s is not None and trial.end_s is not None:
                trial.start_s += job.began
                trial.end_s += job.began
        return self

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
        for shape in _in_tuning_order(shapes):
            runs.append(self.run(shape, seed, earlier=runs))
        return runs

    def together(self, seed: int, max_configs: int | None = None) -> list[Run]:
        """All shapes as one sweep, in the file's order. A run's seconds count from the start of the whole sweep."""
        pool = SimulatedPool(self.real_clock)
        session = Session(pool)
        shapes = _in_tuning_order(self.landscape.shapes)
        settings = replace(self.settings, seed=seed)
        binaries: set[str] = set()
        runs: dict[str, Run] = {}

        def search(shape: str, job: Job[None], options: SearchOptions) -> Steps[None]:
            outcome = yield from session.search(job, LandscapeCall(self.landscape, shape, binaries), settings, options)
            runs[shape] = self._as_run(shape, seed, outcome, pool.now()).on_clock_of(job, runs.get(shape))
            binaries.update(_binaries_of([runs[shape]]))

        def search_alone(shape: str, options: SearchOptions) -> None:
            session.engine.start(lambda job: search(shape, job, options)).result()

        options = SearchOptions(past_searches=(), constants=self._constants)
        if len(shapes) == 1 or is_tried_exhaustively(self.landscape.space, settings):
            for shape in shapes:
                search_alone(shape, options)
        else:
            group = Group(session.engine, {})
            searches = []
            for shape in shapes:
                searches.append(group.start(functools.partial(search, shape), options))
                searches[-1].wait_for_valid_config()
            group.finish()
            for each in searches:
                each.job.result()
        cover = Cover[str](max_configs or 0)
        while max_configs and (again := cover.next_round({shape: runs[shape].timed for shape in shapes})):
            for shape, only in again.items():
                search_alone(shape, replace(options, only=only, resumed=runs[shape].as_stored()))
        if max_configs and any(run.winner.key not in cover.chosen for run in runs.values()):
            raise TuningError(f"no {counted(max_configs, 'config')} of {self.landscape.name} can serve all its shapes")
        found = [runs[shape] for shape in self.landscape.shapes]
        # Under a limit, no shape's winner is final before the end.
        end = pool.now()
        return [replace(run, seconds=end) for run in found] if max_configs else found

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
        return self._as_run(shape, seed, outcome, sum(outcome.result.breakdown.values()))

    def _as_run(self, shape: str, seed: int, outcome: Outcome, seconds: float) -> Run:
        slowdown = self.landscape.slowdown(outcome.trial.config, shape)
        return Run(shape, seed, seconds, outcome.trial, slowdown, outcome.result.trials, outcome.result.breakdown)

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


def _in_tuning_order(shapes: Sequence[str]) -> list[str]:
    return sorted(shapes, key=lambda each: math.prod(size or 1 for size in sizes_in(each)))


def _binaries_of(runs: Sequence[Run]) -> set[str]:
    return {trial.key for run in runs for trial in run.trials if trial.built}
