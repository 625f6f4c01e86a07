"""The scheduler with configs whose binaries are found by launching them, and are shared, as a function's are."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from smarttune.calls.landscape import LandscapeCall
from smarttune.core.backend import Compiled, Failure, Needs, Simulated, Task
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.search.search import PriorKnowledge, Search
from tests.made_up import SHAPE, busy_workers, exact_engine, finalists_of, rough


class Function(LandscapeCall):
    """Three kernels, none of which depends on every parameter. A dry run may guess a binary that is never launched."""

    def __init__(self, seed, count, engine, failing, reads_results):
        super().__init__(rough(seed, count, 0), SHAPE)
        self.engine, self.reads_results, self.failing = engine, reads_results, failing
        self.rng, self.fates, self.built, self.overlapped = np.random.default_rng(seed), {"guess": "error"}, [], False

    def kernels(self, config):
        names = ["shared", f"rows {config['ROWS']} {config['num_warps']}", f"cols {config['COLS']}"]
        for name in names[1:]:
            self.fates.setdefault(
                name, self.rng.choice(["error", "endless"]) if self.rng.random() < self.failing else ""
            )
        return names

    def builds(self, config):
        return Needs()

    def build(self, name):
        self.built.append(name)
        self.overlapped |= bool(busy_workers(self.engine, self.timing_role()))
        if self.fates.get(name) == "endless":
            return Simulated(np.inf, None)
        return Simulated(0.3, Failure(Status.COMPILE_ERROR, name) if self.fates.get(name) else Compiled(name, 0.3))

    def time_task(self, compiled, references, timeout):
        self.overlapped |= bool(busy_workers(self.engine, self.compile_role))
        missing = [name for name in self.kernels(compiled.config) if name not in compiled.binaries]
        if not missing:
            return super().time_task(compiled, references, timeout)
        found = missing[:1] if self.reads_results else [*missing[:2], "guess", *missing[2:]]
        return Task(Simulated, (0.005, Needs({name: Task(self.build, (name,)) for name in found})))


@given(
    seed=st.integers(0, 1000),
    count=st.integers(1, 80),
    workers=st.integers(1, 8),
    overlap=st.booleans(),
    failing=st.sampled_from([0, 0.2]),
    reads_results=st.booleans(),
)
def test_each_binary_is_built_once_and_fails_only_the_configs_that_need_it(
    seed, count, workers, overlap, failing, reads_results
):
    settings, engine, announced = Settings(workers, overlap, seed=seed), exact_engine(), []
    backend = Function(seed, count, engine, failing, reads_results)
    search = Search(backend.space, PriorKnowledge(), settings)
    finalists = finalists_of(search, backend, settings, engine, on_result=announced.append)

    assert set(announced) == set(search.trials)
    assert all(times == 1 or backend.fates[name] == "endless" for name, times in Counter(backend.built).items())
    assert overlap or not backend.overlapped
    statuses = {"": "ok", "error": "compile_error", "endless": "compile_timeout"}
    for trial in search.trials:
        fate = next(filter(None, map(backend.fates.get, backend.kernels(trial.config))), "")
        assert trial.status == statuses[fate] or (trial.status == "skipped" and not search.is_exhaustive)
    assert finalists[:1] == search.ranking()[:1] and (finalists or failing)
