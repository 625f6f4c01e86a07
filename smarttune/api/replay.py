"""Running the real scheduler, sampler and models on a recorded landscape, against a simulated clock."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import optuna

from smarttune.core.config import Config, plain_config
from smarttune.core.errors import InputError
from smarttune.core.keys import PastSearch, StudyKey
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.scheduler.deadlines import Deadlines
from smarttune.scheduler.scheduler import Scheduler
from smarttune.search.compile_model import load_prior
from smarttune.search.libraries import load_regressor
from smarttune.search.search import PriorKnowledge, Search
from smarttune.search.space import Space
from smarttune.session.result import NoValidConfigError
from smarttune.tunables.landscape import Landscape, LandscapeTunable
from smarttune.workers.simulation import SimulatedWorkers


@dataclass(frozen=True)
class Run:
    shape: str
    seed: int | None
    seconds: float
    winner: Trial
    slowdown: float
    trials: list[Trial]
    breakdown: dict[str, float]

    def to_json(self) -> dict[str, Any]:
        fields = ("status", "start_s", "end_s", "predicted_compile_s")
        trials = [
            {"config": plain_config(trial.config), **{name: getattr(trial, name) for name in fields}}
            for trial in self.trials
            if trial.start_s is not None
        ]
        best = plain_config(self.winner.config)
        return {"shape": self.shape, "seed": self.seed, "seconds": self.seconds, "best_config": best, "trials": trials}


class Replay:
    """The attributes are the parts that an ablation or a test may swap."""

    search_class: type[Search] = Search
    deadlines_class: type[Deadlines] = Deadlines
    workers_class = SimulatedWorkers

    def __init__(self, landscape: Landscape, settings: Settings) -> None:
        if not landscape.shapes:
            raise InputError(f"{landscape.name} has no run times: a landscape needs a column named ms@SHAPE")
        self.landscape, self.settings = landscape, settings
        self.space = Space.of_configs([row.config for row in landscape.rows.values()])
        load_regressor(wait=True)

    def sampler(self, seed: int) -> optuna.samplers.BaseSampler | None:
        return None

    def runs(self, seed: int, shape: str | None = None, *, warm: bool = False) -> Iterator[Run]:
        """One shape or all. With `warm`, each has the binaries and the results of those before it in the file."""
        shapes = self.landscape.shapes
        if shape is not None:
            shape = shape.strip().lower()
            if shape not in shapes:
                raise InputError(f"{self.landscape.name} has no shape {shape!r}; it has {', '.join(shapes)}")
            shapes = shapes[: shapes.index(shape) + 1] if warm else (shape,)
        earlier: list[Run] = []
        for each in shapes:
            earlier.append(self.run(each, seed, earlier=earlier if warm else ()))
            if shape in (None, each):
                yield earlier[-1]

    def run(self, shape: str, seed: int, *, earlier: Sequence[Run] = (), first: Sequence[Config] = ()) -> Run:
        landscape, settings = self.landscape, replace(self.settings, seed=seed)
        past_searches = [PastSearch("", _sizes(run.shape), run.trials) for run in earlier]
        binaries = {trial.key for run in earlier for trial in run.trials if trial.built}
        study_key = StudyKey(landscape.name, "", "", "", "", {}, "", _sizes(shape))
        knowledge = PriorKnowledge(load_prior(for_replay=True), study_key, (), past_searches, first)
        workers = self.workers_class(settings.workers)
        search = self.search_class(self.space, knowledge, settings, self.sampler(seed))
        backend = LandscapeTunable(landscape, shape, binaries)
        scheduler = Scheduler(search, backend, workers, settings, deadlines=self.deadlines_class(search, settings))
        finalists = scheduler.run()
        if not finalists:
            raise NoValidConfigError(landscape.name, search.trials)
        winner = finalists[0]
        slowdown = landscape.slowdown(winner.config, shape)
        return Run(shape, seed, workers.now(), winner, slowdown, search.trials, scheduler.stopwatch.seconds)


def _sizes(shape: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", shape)))
