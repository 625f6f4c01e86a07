"""The last finals: each implementation's winner, timed in turns on one set of copies."""

import time
from collections.abc import Sequence
from dataclasses import replace

from smarttune.api.contenders import Entrant, Problem
from smarttune.bench.launch import Launch
from smarttune.core.backend import Candidate, Failure, Task
from smarttune.core.config import Config
from smarttune.core.trial import Trial
from smarttune.scheduler.scheduler import Scheduler
from smarttune.search.search import Knowledge, Search
from smarttune.search.space import Space
from smarttune.session.events import note_time
from smarttune.session.session import workers_for
from smarttune.tunables.on_device import CopyingBackend

NAME = "implementation"


class _Winners(CopyingBackend):
    """Its configs are the implementations' names."""

    def __init__(self, entrants: Sequence[Entrant], problem: Problem) -> None:
        # The user's check functions take real configs, and have passed each winner already.
        rules = problem.rules.without_functions()
        super().__init__("the winners", problem.layout, problem.machine, rules, problem.settings.timer)
        self._entrants = {entrant.name: entrant for entrant in entrants}
        self.has_functions = any(entrant.job.backend.has_functions for entrant in entrants)
        self.reference = entrants[0].as_reference()

    def compile_task(self, config: Config) -> Task | Failure:
        job = self._entrants[config[NAME]].job
        assert job.champion is not None
        return job.backend.compile_task(job.champion.config)

    def launch_of(self, candidate: Candidate) -> Launch:
        return self._entrants[candidate.config[NAME]].as_reference().launch


def run_contest(entrants: Sequence[Entrant], problem: Problem) -> tuple[dict[str, Trial], dict[str, float]]:
    """Each implementation's trial, and the seconds by phase. Their sessions must still be open."""
    backend, space = _Winners(entrants, problem), Space.of_values({NAME: [entrant.name for entrant in entrants]})
    settings = replace(problem.settings, top_k=space.size, max_trials=None, max_seconds=None, exhaustive=True)
    with workers_for(backend, space, settings, time.perf_counter()) as workers:
        search = Search(space, Knowledge(), settings)
        scheduler = Scheduler(search, backend, workers, settings)
        scheduler.run()
    note_time(scheduler.stopwatch.seconds)
    return {trial.config[NAME]: trial for trial in search.trials}, scheduler.stopwatch.seconds
