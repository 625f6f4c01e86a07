"""The last finals: each implementation's winner, timed in turns on one set of copies."""

import time
from collections.abc import Sequence
from dataclasses import replace

from smarttune.api.contenders import Contender, Problem
from smarttune.bench.launch import Launch
from smarttune.core.backend import CompiledConfig, Failure, Task
from smarttune.core.config import Config
from smarttune.core.trial import Trial
from smarttune.scheduler.scheduler import Scheduler
from smarttune.search.search import PriorKnowledge, Search
from smarttune.search.space import Space
from smarttune.session.events import note_time
from smarttune.session.session import workers_for
from smarttune.tunables.on_device import DeviceTunable

NAME = "implementation"


class _Winners(DeviceTunable):
    """Its configs are the implementations' names."""

    def __init__(self, contenders: Sequence[Contender], problem: Problem) -> None:
        # The user's check functions take real configs, and have passed each winner already.
        rules = problem.rules.without_functions()
        super().__init__("the winners", problem.layout, problem.machine, rules, problem.settings.timer)
        self._contenders = {contender.name: contender for contender in contenders}
        self.has_functions = any(contender.job.backend.has_functions for contender in contenders)
        self.other_winner = contenders[0].as_other_winner()

    def compile_task(self, config: Config) -> Task | Failure:
        job = self._contenders[config[NAME]].job
        assert job.champion is not None
        return job.backend.compile_task(job.champion.config)

    def launch_of(self, candidate: CompiledConfig) -> Launch:
        return self._contenders[candidate.config[NAME]].as_other_winner().launch


def run_contest(contenders: Sequence[Contender], problem: Problem) -> tuple[dict[str, Trial], dict[str, float]]:
    """Each implementation's trial, and the seconds by phase. Their sessions must still be open."""
    backend, space = (
        _Winners(contenders, problem),
        Space.of_values({NAME: [contender.name for contender in contenders]}),
    )
    settings = replace(problem.settings, top_k=space.size, max_trials=None, max_seconds=None, exhaustive=True)
    with workers_for(backend, space, settings, time.perf_counter()) as workers:
        search = Search(space, PriorKnowledge(), settings)
        scheduler = Scheduler(search, backend, workers, settings)
        scheduler.run()
    note_time(scheduler.stopwatch.seconds)
    return {trial.config[NAME]: trial for trial in search.trials}, scheduler.stopwatch.seconds
