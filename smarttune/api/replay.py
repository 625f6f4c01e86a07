"""Running the real scheduler, sampler and models on a recorded landscape, against a simulated clock."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import optuna

from smarttune.core.config import Config, plain_config
from smarttune.core.errors import InputError
from smarttune.core.keys import PastSearch
from smarttune.core.libraries import import_in_thread
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants
from smarttune.search.libraries import load_regressor
from smarttune.session.options import SearchOptions
from smarttune.session.session import Session
from smarttune.tunables.landscape import Landscape, LandscapeTunable, sizes_in
from smarttune.workers.simulation import SimulatedPool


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
    """Searches of one landscape, in a session of simulated workers."""

    # The search's own thinking is charged by this clock.
    real_clock = staticmethod(time.perf_counter)

    def __init__(
        self, landscape: Landscape, settings: Settings, constants: SearchConstants = DEFAULT_CONSTANTS
    ) -> None:
        if not landscape.shapes:
            raise InputError(f"{landscape.name} has no run times: a landscape needs a column named ms@SHAPE")
        self.landscape, self.settings, self._constants = landscape, settings, constants
        # Imports are not charged to the replay clock.
        load_regressor(wait=True)
        import_in_thread("smarttune.session.search_run")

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
        past = [PastSearch("", sizes_in(run.shape), run.trials) for run in earlier]
        binaries = {trial.key for run in earlier for trial in run.trials if trial.built}
        tunable, session = LandscapeTunable(self.landscape, shape, binaries), Session(SimulatedPool(self.real_clock))
        options = SearchOptions(sampler=self.sampler(seed), past_searches=past, first=first, constants=self._constants)
        outcome = session.submit(tunable, replace(self.settings, seed=seed), options).result()
        result, slowdown = outcome.result, self.landscape.slowdown(outcome.winner.config, shape)
        return Run(
            shape, seed, sum(result.breakdown.values()), outcome.winner, slowdown, result.trials, result.breakdown
        )
