import itertools
from dataclasses import replace

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

import smarttune
from smarttune.calls.landscape import LandscapeCall
from smarttune.core.backend import Failure, Simulated, Task
from smarttune.core.config import config_key
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.engine.deadlines import Deadlines
from smarttune.engine.scheduler import Race
from smarttune.search.search import PriorKnowledge, Search
from smarttune.search.space import Space
from tests.made_up import (
    SHAPE,
    VALUES,
    ExactReplay,
    bowl,
    busy_workers,
    exact_engine,
    finalists_of,
    landscape,
    product,
    replay,
    rough,
    row,
    scheduling,
)


class Watched(LandscapeCall):
    """Notes how many compilations were running whenever the GPU got work."""

    def __init__(self, found, engine):
        super().__init__(found, SHAPE)
        self.engine, self.compiled, self.timed, self.beside_timing, self.beside_finals = engine, [], [], [], []

    def busy(self):
        return busy_workers(self.engine, self.compile_role)

    def builds(self, config):
        self.compiled.append(config_key(config))
        self.beside_timing.append(busy_workers(self.engine, self.timing_role()) and bool(self.timed))
        return super().builds(config)

    def time_task(self, candidate, references, timeout):
        self.timed.append(config_key(candidate.config))
        self.beside_timing.append(self.busy())
        return super().time_task(candidate, references, timeout)

    def finals_task(self, finalists, timeout):
        self.beside_finals.append(self.busy())
        return super().finals_task(finalists, timeout)


def watch(found, settings, backend_class=Watched):
    engine = exact_engine()
    search = Search(Space.of_configs([each.config for each in found.rows.values()]), PriorKnowledge(), settings)
    backend, announced = backend_class(found, engine), []
    finalists, scheduler = scheduling(engine, search, backend, settings, on_result=announced.append).result()
    assert sum(scheduler.stopwatch.seconds.values()) == pytest.approx(engine.now(), abs=1e-6)
    assert set(announced) == set(search.trials)
    return finalists, search.trials, backend


@given(
    seed=st.integers(0, 1000),
    count=st.integers(1, 80),
    failing=st.sampled_from([0, 0.3, 0.9]),
    workers=st.integers(1, 16),
    overlap=st.booleans(),
    top_k=st.integers(1, 6),
)
def test_what_holds_for_every_search(seed, count, failing, workers, overlap, top_k):
    found = rough(seed, count, failing)
    finalists, trials, backend = watch(found, Settings(workers, overlap, top_k=top_k, seed=seed))

    assert len({trial.key for trial in trials}) == len(trials)
    assert len(set(backend.timed)) == len(backend.timed)
    valid = sorted((trial for trial in trials if trial.status == "ok"), key=lambda trial: trial.ms)
    assert valid
    assert set(finalists) == set(valid[:top_k])
    assert finalists[0].final_ms == min(trial.final_ms for trial in finalists)
    assert backend.beside_finals == [0]
    assert overlap or not any(backend.beside_timing)
    for trial in trials:
        assert trial.status in (found.rows[trial.key].status, "skipped", "compile_timeout")
        assert (trial.status == "ok") == (trial.error is None)
    if count <= 32:
        assert {trial.key: trial.status for trial in trials} == {key: each.status for key, each in found.rows.items()}
        assert len(backend.compiled) == count


def test_overlap_times_beside_compilations():
    assert any(watch(rough(0, 80, 0), Settings(4, seed=0))[2].beside_timing)


@given(seed=st.integers(0, 1000), budget=st.integers(1, 40))
def test_max_trials_bounds_the_configs_that_are_compiled(seed, budget):
    assert len(set(watch(rough(seed, 80, 0), Settings(8, max_trials=budget, seed=seed))[2].compiled)) <= budget


def test_max_seconds_ends_compilations_in_flight():
    found = landscape(row(config, bowl(config), 1.0) for config in product(VALUES))
    assert 1.5 <= replay(found, max_seconds=1.5).seconds < 1.6


def test_the_finals_and_not_the_search_pick_the_winner():
    lucky = replace(row({"A": 1}, 0.12), quick_ms={SHAPE: 0.05})
    found = landscape([lucky, row({"A": 2}, 0.1), row({"A": 3}, 0.2)])
    assert replay(found).winner.config == {"A": 2}
    assert replay(found, top_k=1).winner.config == {"A": 1}


def test_a_finalist_that_fails_only_in_the_finals_gives_way():
    class Flaky(Watched):
        def finals_task(self, finalists, timeout):
            if any(each.config == {"A": 1} for each in finalists):
                return Task(Simulated, (0.01, Failure(Status.LAUNCH_ERROR, "now and then", fatal=True)))
            return super().finals_task(finalists, timeout)

    found = landscape(row({"A": index}, index / 10) for index in range(1, 5))
    finalists, trials, _ = watch(found, Settings(2, top_k=2), Flaky)
    assert [trial.config["A"] for trial in finalists] == [2, 3]
    assert [trial.error for trial in trials if trial.error] == ["now and then"]


def test_a_list_gets_only_the_absolute_deadline():
    found = landscape([row({"A": 0}, 0.1, 90.0), *(row({"A": index}, 0.2, 0.1) for index in range(1, 20))])
    assert replay(found).winner.config == {"A": 0}
    cut = replay(found, compile_timeout=10.0)
    assert [(trial.status, round(trial.compile_s)) for trial in cut.trials if trial.error] == [("compile_timeout", 10)]


def test_a_compilation_in_flight_is_killed_once_the_leaders_have_set_a_deadline():
    giant = {"ROWS": 256, "COLS": 128, "num_warps": 1}
    found = landscape(row(config, bowl(config), 50.0 if config == giant else 0.3) for config in product(VALUES))
    run = replay(found, first=[giant], workers=2)
    first = run.trials[0]
    assert (first.config, first.status, first.start_s) == (giant, "compile_timeout", 0)
    assert first.end_s < 10 * 0.3
    assert run.slowdown == 1


def test_predicted_outliers_are_deferred_whichever_sampler_proposes_them():
    def cost(config):
        return 0.2 + (config["ROWS"] * config["COLS"] / config["num_warps"] / 2048) ** 2

    class Randomly(ExactReplay):
        def sampler(self, seed):
            return optuna.samplers.RandomSampler(seed)

    found = landscape(row(config, bowl(config), cost(config)) for config in product(VALUES))
    run = Randomly(found, Settings(2, max_trials=80)).run(SHAPE, 0)
    never_started = [trial for trial in run.trials if trial.start_s is None]
    assert len(never_started) >= 5
    assert all(trial.status == "skipped" and cost(trial.config) > 0.6 for trial in never_started)
    assert run.slowdown == 1


def test_if_nothing_cheap_works_the_costly_configs_get_their_time():
    configs = product(VALUES)
    found = landscape([row(configs[0], 0.1, 40.0), *(row(each, 0, 0.1, Status.LAUNCH_ERROR) for each in configs[1:])])
    assert replay(found).winner.config == configs[0]


def test_a_search_with_no_valid_config_counts_the_causes():
    causes = itertools.cycle([Status.COMPILE_ERROR, Status.OUT_OF_RESOURCES])
    with pytest.raises(smarttune.TuningError, match=r"(?s)80 tried.*40 compile_error, such as.*40 out_of_resources"):
        replay(landscape(row(config, 0, 0.1, next(causes)) for config in product(VALUES)))


@pytest.mark.parametrize("count", [10, 80])
def test_configs_that_cannot_pay_for_their_compilation_are_skipped(count):
    def run(calls):
        found = landscape(row(config, bowl(config), 5.0) for config in product(VALUES)[:count])
        return ExactReplay(found, Settings(2, expected_calls=calls)).run(SHAPE, 0)

    few, many = run(1e3), run(1e7)
    assert many.slowdown == 1 and not any("expected calls" in (trial.error or "") for trial in many.trials)
    assert few.seconds < 11 and sum(trial.built for trial in few.trials) <= 2
    assert len(few.trials) < 30
    assert all("over 1,000 expected calls" in trial.error for trial in few.trials if not trial.built)


@pytest.mark.parametrize("max_seconds", [None, 1000])
def test_after_a_race_the_slowest_compilations_go_first_unless_time_may_run_out(max_seconds):
    found = landscape(row({"BLOCK": 2**power}, 0.1, compile_s=1.3**power) for power in range(4, 16))
    settings = Settings(2, max_seconds=max_seconds)
    space = Space.of_configs([each.config for each in found.rows.values()])
    search, usable = Search(space, PriorKnowledge(cheap_first=True), settings), []
    finalists_of(search, LandscapeCall(found, SHAPE), settings, race=Race(usable.append))
    blocks = [trial.config["BLOCK"] for trial in search.trials]
    assert (usable[0].config["BLOCK"], blocks[:2]) == (16, [16, 32])
    large = [block for block in blocks if block >= 1024]
    assert large == sorted(large, reverse=max_seconds is None)


@pytest.mark.parametrize(
    ("best_ms", "options", "seconds"),
    [(None, {}, 60), (None, {"has_fallback": True}, 3), (20, {}, 5), (200, {}, 20), (200, {"run_timeout": 1.5}, 1.5)],
)
def test_the_limit_of_a_launch_follows_the_best_time(best_ms, options, seconds):
    settings = Settings(workers=1, **options)
    search = Search(Space.of_configs([{"ROWS": 16}, {"ROWS": 32}]), PriorKnowledge(), settings)
    if best_ms:
        for ms in (3 * best_ms, best_ms):
            trial = search.ask()
            trial.status, trial.ms = Status.OK, ms
            search.ended(trial)
    assert Deadlines(search, settings).run_seconds() == seconds
