"""Many jobs on one engine, with simulated workers: shared builds, turns on the GPU, priorities and families."""

import threading
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smarttune.calls.landscape import LandscapeCall
from smarttune.core.backend import Failure, Measurement, Role, Simulated, Task
from smarttune.core.config import config_key
from smarttune.core.keys import StudyKey
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.engine import engine as engines
from smarttune.engine.engine import Engine, TokenBucket
from smarttune.engine.job import Priority
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import Session
from smarttune.workers.pool import Pool
from smarttune.workers.simulation import SimulatedPool
from tests.made_up import SHAPE, VALUES, bowl, exact_engine, landscape, product, rough, row

ROLE = Role("compile", Task(int))


class Worker:
    """What the timing worker and the compilers have been through, for all searches."""

    def __init__(self, budget=1000):
        self.budget, self.compiled, self.loads = budget, [], 0
        # By search, whether another has launched since its copies were loaded.
        self.is_exposed = {}

    def launch(self, search):
        assert search in self.is_exposed
        self.is_exposed |= {other: True for other in self.is_exposed if other != search}


class Shape(LandscapeCall):
    """One of a kernel's shapes, whose copies take one byte. If it is frail, exposed copies spoil its trials."""

    def __init__(self, found, worker, number, *, is_frail=False):
        super().__init__(found, SHAPE, (), StudyKey("kernel", "", "", "", "", {}, "", (64 + number,)))
        self.worker, self.number, self.is_frail = worker, str(number), is_frail

    def copies(self):
        return self.number, 1

    def room_for_others(self):
        return self.worker.budget - 1

    def open_task(self, kept):
        self.close_task(kept)
        self.worker.is_exposed[self.number] = False
        self.worker.loads += 1
        assert len(self.worker.is_exposed) <= self.worker.budget
        return super().open_task(kept)

    def close_task(self, kept):
        self.worker.is_exposed = {search: self.worker.is_exposed[search] for search in kept}
        return super().close_task(kept)

    def time_task(self, compiled, references, timeout):
        self.worker.launch(self.number)
        if self.is_frail and self.worker.is_exposed[self.number]:
            spoiled = Failure(Status.LAUNCH_ERROR, "spoiled"), Measurement(1.0, mismatch="spoiled")
            return Task(Simulated, (0.01, spoiled[self.worker.loads % 2]))
        return super().time_task(compiled, references, timeout)

    def finals_task(self, finalists, timeout):
        assert not self.worker.is_exposed[self.number]
        self.worker.launch(self.number)
        return super().finals_task(finalists, timeout)

    def _compile(self, key):
        self.worker.compiled.append(key)
        return super()._compile(key)


def together(calls, **settings):
    session = Session(SimulatedPool(lambda: 0.0))
    options = SearchOptions(past_searches=())
    jobs = [session.submit(call, Settings(seed=at, **settings), options) for at, call in enumerate(calls)]
    return [job.result().result for job in jobs]


@given(
    seed=st.integers(0, 1000),
    searches=st.integers(1, 8),
    count=st.integers(1, 20),
    workers=st.integers(1, 16),
    budget=st.integers(1, 8),
    is_frail=st.booleans(),
)
def test_what_holds_for_searches_that_run_together(seed, searches, count, workers, budget, is_frail):
    rows = rough(seed, count, 0.3).rows.values()
    found, worker = landscape(each for each in rows if each.status is not Status.COMPILE_TIMEOUT), Worker(budget)
    calls = [Shape(found, worker, number, is_frail=is_frail) for number in range(searches)]
    results = together(calls, workers=workers)

    assert Counter(worker.compiled) == dict.fromkeys(found.rows, 1)
    for result in results:
        assert {t.key: t.status for t in result.trials} == {key: each.status for key, each in found.rows.items()}
        assert result.best_ms == found.best_ms(SHAPE)
    paid_for = [trial.key for result in results for trial in result.trials if trial.built and not trial.cached]
    assert len(paid_for) == len(set(paid_for)) == sum(trial.built for trial in results[0].trials)
    assert not worker.is_exposed


def test_copies_that_fit_are_loaded_once_and_again_for_the_finals():
    found = landscape(row(config, bowl(config), 0.1 + at) for at, config in enumerate(product(VALUES)[:6]))
    loads = []
    for budget in (4, 1):
        worker = Worker(budget)
        together([Shape(found, worker, at) for at in range(4)], workers=6)
        loads.append(worker.loads)
    assert loads[0] <= 2 * 4 and loads[1] >= 4 * 4


def test_a_build_goes_on_for_a_search_with_more_patience():
    found = landscape([row({"BLOCK": 1}, 0.2), row({"BLOCK": 2}, 0.1, compile_s=50)])
    worker, session = Worker(), Session(SimulatedPool(lambda: 0.0))
    hasty, patient = (
        session.submit(Shape(found, worker, at), Settings(2, compile_timeout=limit), SearchOptions(past_searches=()))
        for at, limit in enumerate((10, 100))
    )
    assert [job.result().result.best_config for job in (hasty, patient)] == [{"BLOCK": 1}, {"BLOCK": 2}]
    assert len(worker.compiled) == 2 and session.engine.now() < 51


def test_searches_of_one_kernel_learn_from_each_other_as_they_run():
    values = VALUES | {"DEPTH": [16, 32, 64, 128], "num_stages": [1, 2, 3]}
    found = landscape(row(config, bowl(config) + 0.01 * config["num_stages"]) for config in product(values))
    compilations = []
    for are_related in (True, False):
        worker = Worker()
        calls = [Shape(found, worker, number) for number in range(8)]
        for call in () if are_related else calls:
            call.study_key = replace(call.study_key, source=call.number)
        results = together(calls, workers=8)
        assert all(found.slowdown(result.best_config, SHAPE) == 1 for result in results)
        assert all(config_key(result.best_config) in worker.compiled for result in results)
        compilations.append(len(worker.compiled))
    assert compilations[0] < 0.8 * compilations[1]


def idle_job(engine, priority):
    job = engine.start(lambda job: iter(()))
    job.priority = priority
    return job


def take_all(compilers):
    """Ask for endless builds while there is room, and count those that have started."""
    for _ in range(compilers.room()):
        compilers.want(Task(Simulated, (1000.0, None)))
    return sum(build.began is not None for build in compilers.unfinished)


def test_background_builds_leave_workers_to_whoever_waits():
    engine = exact_engine()

    def compilers(priority):
        return engine.compilers(idle_job(engine, priority), ROLE, 10, 10)

    with compilers(Priority.BACKGROUND) as behind:
        with compilers(Priority.BLOCKING):
            assert take_all(behind) == 0
        assert take_all(behind) == 5
        with compilers(Priority.FIRST_CONFIG) as racing:
            assert (take_all(behind), take_all(racing)) == (7, 3)
        engine.pool.sleep(None, 1.0)
        with engine.hurried():
            assert take_all(behind) == 10
        with compilers(Priority.BLOCKING) as blocking:
            assert take_all(blocking) == 3


def test_a_job_gets_more_than_its_share_of_the_workers_only_while_they_are_idle():
    engine = exact_engine()
    first, second = (engine.builds.join(idle_job(engine, Priority.BLOCKING), ROLE, 4, 4) for _ in range(2))
    assert (take_all(first), second.room(), take_all(second)) == (4, 2, 0)
    for build in list(first.unfinished)[:2]:
        first.give_up(build)
    engine.pool.sleep(None, 1.0)
    engine.builds.advance()
    assert (take_all(first), take_all(second)) == (2, 2)


def test_the_gpu_goes_to_the_most_urgent_job():
    engine = exact_engine()

    def timer(priority):
        return engine.timer(idle_job(engine, priority), "GPU", ROLE)

    with timer(Priority.BACKGROUND) as behind:
        assert behind.ready()
        with timer(Priority.FIRST_CONFIG) as racing:
            assert (racing.ready(), behind.ready()) == (False, False)
            engine.turns.after_step(behind.job)
            assert (behind.ready(), racing.ready()) == (False, True)
        with timer(Priority.BLOCKING):
            assert not behind.ready()
        assert behind.ready()


def test_work_is_repaid_by_rest(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(engines.time, "monotonic", lambda: clock[0])
    bucket = TokenBucket()
    clock[0] = 1000.0
    assert bucket.spend(engines.BURST_SECONDS + 2) == pytest.approx(2 / engines.TIME_SHARE)
    clock[0] += 1 / engines.TIME_SHARE
    assert bucket.spend(0) == pytest.approx(1 / engines.TIME_SHARE)


@pytest.mark.parametrize("obstacle", ["debt", "a first call"])
def test_a_background_job_rests_until_someone_waits_for_it(obstacle, monkeypatch):
    monkeypatch.setattr(engines, "FIRST_CALL_SECONDS", 100 * (obstacle == "a first call"))
    engine, has_run = Engine(Pool()), threading.Event()
    engine.bucket.spend(100 * (obstacle == "debt"))

    def steps(job):
        has_run.set()
        yield 0.0

    with engine.caller_first():
        engine.start_behind(steps, Priority.BACKGROUND)
        assert not has_run.wait(0.1)
        with engine.hurried():
            assert has_run.wait(30)
