import math
from collections import Counter
from dataclasses import replace
from statistics import geometric_mean

import numpy as np
import optuna
import pytest

from experiments.landscapes import FOLDER, on_a_slow_host, recorded, with_costly_winners
from experiments.landscapes.ablations import VARIANTS
from smarttune.core.config import TRITON_OPTIONS, config_key
from smarttune.core.keys import PastSearch, StudyKey
from smarttune.core.modes import EFFORTS
from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Trial
from smarttune.search.constants import SearchConstants
from smarttune.search.feasibility import failure_probability
from smarttune.search.features import Encoder
from smarttune.search.sampler import MAX_VOTERS
from smarttune.search.search import PriorKnowledge, Search, first_points
from smarttune.search.space import Space
from tests.made_up import SHAPE, VALUES, ExactReplay, bowl, landscape, product, row

SETTINGS = Settings(15)
CASES = [("attention", "32x1024"), ("matmul", "2048x2048x2048"), ("layernorm", "4096x4096"), ("softmax", "32768x256")]


def load(name):
    return recorded(FOLDER / f"{name}.csv")


def measure(search, trial, ms, status=Status.OK):
    trial.status, trial.built, trial.compile_s = status, True, 0.3
    trial.ms = trial.reading_ms = ms if status is Status.OK else None
    search.compiled(trial)
    search.ended(trial)
    search.tell(trial)


@pytest.mark.parametrize(("name", "shape"), CASES)
@pytest.mark.parametrize("alter", [lambda found, shape: found, on_a_slow_host, with_costly_winners])
def test_the_winner_is_found_whatever_compiling_costs(name, shape, alter):
    found = alter(load(name), shape)
    runs = [ExactReplay(found, SETTINGS).run(shape, seed) for seed in range(2)]
    assert max(run.slowdown for run in runs) <= 1.02
    assert all(len(run.trials) < 0.6 * len(found.rows) for run in runs)


def test_parameters_names_mean_nothing():
    def renamed(config):
        return {name if name in TRITON_OPTIONS else name[::-1].lower(): value for name, value in config.items()}

    found = load("attention")
    rows = [replace(each, config=renamed(each.config)) for each in found.rows.values()]
    other = replace(found, rows={config_key(each.config): each for each in rows})
    ours, theirs = (ExactReplay(each, SETTINGS).run("32x1024", 3) for each in (found, other))
    assert [renamed(trial.config) for trial in ours.trials] == [trial.config for trial in theirs.trials]


def test_a_spilling_outer_reduction_gives_up_xblock_and_not_only_rblock():
    found, shape = load("column_sum"), "4096x4096"
    start = {"XBLOCK": 128, "RBLOCK": 64, "num_warps": 1}
    assert found.rows[config_key(start)].spills > 0
    run = ExactReplay(found, Settings(1)).run(shape, 0, first=[start])
    assert run.trials[0].config == start
    assert (start | {"XBLOCK": 64}, 0) in [(trial.config, trial.spills) for trial in run.trials[:4]]
    assert run.winner.config["XBLOCK"] < 128
    assert run.winner.spills == 0
    assert run.slowdown <= 1.02


@pytest.mark.parametrize("culprit", ["ROWS", "COLS"])
def test_register_pressure_is_blamed_on_whichever_size_causes_it(culprit):
    sizes = [8, 16, 32, 64, 128, 256, 512]
    search = Search(Space.of_values({"ROWS": sizes, "COLS": sizes}), PriorKnowledge(), replace(SETTINGS, seed=0))
    spilled = []
    for _ in range(25):
        trial = search.ask()
        wanted = 20 + 3 * trial.config[culprit]
        trial.registers, trial.spills = min(wanted, 255), max(wanted - 255, 0)
        measure(search, trial, 1.0)
        spilled.append(trial.spills > 0)
    # Three sizes of seven spill, and the times give no hint of it.
    assert sum(spilled[12:]) <= 1


def test_a_warm_start_reuses_binaries_and_results():
    replay = ExactReplay(load("attention"), SETTINGS)
    warm, cold = list(replay.runs(0, warm=True))[1:], list(replay.runs(0))[1:]
    assert all(run.trials[0].cached and run.slowdown <= 1.02 for run in warm)
    assert not any(trial.cached for run in cold for trial in run.trials)

    def compiled(runs):
        return sum(trial.built and not trial.cached for run in runs for trial in run.trials)

    assert compiled(warm) < compiled(cold) / 2


def test_a_search_with_no_initial_design_learns_nothing_from_a_shape_that_has_no_time_in_its_space():
    key = StudyKey("kernel", "", "", "", "", {}, specialisation="", sizes=(64,))
    constants = replace(SearchConstants(), initial_design=0, always_exhaustive=0, exhaustive_per_worker=0)
    search = Search(Space.of_values(VALUES), PriorKnowledge(study_key=key), SETTINGS, constants=constants)
    elsewhere = Trial({"ROWS": 512, "COLS": 32, "num_warps": 4}, status=Status.OK, ms=0.1)
    search.learn_from([PastSearch("", (128,), []), PastSearch("", (256,), [elsewhere])])
    assert len({search.ask().key for _ in range(20)}) == 20


def test_a_billion_points_are_searched_without_listing_them():
    looked_at = 0

    def allowed(config):
        nonlocal looked_at
        looked_at += 1
        return config["p0"] != config["p1"]

    def ms(config):
        return 1 + sum((value - 2 - place % 5) ** 2 for place, value in enumerate(config.values())) / 50

    space = Space.of_values({f"p{index}": range(10) for index in range(9)}, allowed)
    search = Search(space, PriorKnowledge(), replace(SETTINGS, seed=0))
    while not search.is_settled():
        trial = search.ask()
        measure(search, trial, ms(trial.config))
    assert space.size == 10**9
    assert looked_at < 10**6
    assert len(search.trials) < 600
    assert search.ranking()[0].ms <= 1.02


def test_proposals_in_flight_are_not_bunched():
    def side_by_side(in_flight):
        space, constants = Space.of_values({"A": range(200)}), SearchConstants(initial_design=12, neighbours_below=0)
        search = Search(space, PriorKnowledge(), replace(SETTINGS, seed=0), constants=constants)
        for _ in range(12):
            trial = search.ask()
            measure(search, trial, 2 + math.sin(trial.config["A"] / 7))
        asked = []
        for _ in range(6):
            asked.append(search.ask())
            if in_flight:
                search.started(asked[-1])
        return np.sum(np.diff(sorted(trial.config["A"] for trial in asked)) == 1)

    assert side_by_side(in_flight=True) < side_by_side(in_flight=False) / 2


def test_the_best_config_is_found_at_the_edge_of_a_region_that_fails():
    search = Search(Space.of_values({"A": range(30), "B": range(30)}), PriorKnowledge(), replace(SETTINGS, seed=0))
    rng = np.random.default_rng(0)
    while not search.is_settled():
        trial = search.ask()
        a, b = trial.config.values()
        # The times fall towards the half in which every launch fails.
        ms = (3 - a / 20 + abs(b - 9) / 20) * rng.uniform(1, 1.05)
        measure(search, trial, ms, Status.OK if a < 15 else Status.LAUNCH_ERROR)
    assert abs(search.ranking()[0].config["A"] - 14) + abs(search.ranking()[0].config["B"] - 9) <= 2


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    "make",
    [
        optuna.samplers.TPESampler,
        optuna.samplers.RandomSampler,
        optuna.samplers.NSGAIISampler,
        optuna.samplers.BruteForceSampler,
        lambda seed: optuna.samplers.GridSampler(VALUES, seed=seed),
    ],
)
def test_any_sampler_covers_a_space_with_holes_and_proposes_nothing_twice(make):
    class Theirs(ExactReplay):
        """A replay with the sampler under test."""

        def sampler(self, seed):
            return make(seed=seed)

    found = landscape(row(config, bowl(config)) for config in product(VALUES) if config["ROWS"] >= config["COLS"])
    run = Theirs(found, Settings(4, max_trials=1000)).run(SHAPE, 0)
    assert sorted(trial.key for trial in run.trials) == sorted(found.rows)
    assert run.slowdown == 1


@pytest.mark.parametrize(
    "values", [VALUES, {"SPLIT": [1, 2, 4], "BLOCK": range(1, 30)}, {"A": [1, 2, 4], "B": [1, 2, 4], "C": range(1, 9)}]
)
@pytest.mark.parametrize("seed", range(3))
def test_no_value_is_that_of_half_the_voters(values, seed):
    search = Search(Space.of_values(values), PriorKnowledge(), replace(SETTINGS, seed=seed))
    for _ in range(MAX_VOTERS):
        search.started(search.ask())
    counts = Counter(item for trial in search.trials for item in trial.config.items())
    assert max(counts.values()) < len(search.trials) / 2


@pytest.mark.parametrize("seed", range(3))
def test_failures_that_follow_a_rule_are_foreseen_and_scattered_ones_rule_out_nothing(seed):
    def probabilities(fails):
        trials = [Trial(config, status=Status.COMPILE_ERROR if fails(config) else Status.OK) for config in tried]
        return failure_probability(table, rows, trials)

    def by_rule(config):
        return config["ROWS"] >= 64 and config["num_warps"] <= 2

    rng, space = np.random.default_rng(seed), Space.of_values(VALUES | {"VARIANT": range(4)})
    table, rows = Encoder(space)(space.points), rng.permutation(space.size)[:60].tolist()
    tried = [space.config(space.points[each]) for each in rows]
    truth = np.array([by_rule(space.config(point)) for point in space.points])
    assert np.mean((probabilities(by_rule) > 0.5) == truth) > 0.95
    assert probabilities(lambda config: rng.random() < 0.3).max() < 0.5


def test_a_thorough_search_finds_more_configs_that_nothing_points_to():
    def slowdown(effort, seed):
        configs = product(VALUES | {"VARIANT": range(2)})
        times = np.array([bowl({name: each[name] for name in VALUES}) for each in configs])
        times[np.random.default_rng(seed).choice(np.flatnonzero(times < 0.2))] = 0.08
        rows = map(row, configs, times.tolist())
        return ExactReplay(landscape(rows), replace(SETTINGS, effort=effort)).run(SHAPE, seed).slowdown

    default, thorough = (geometric_mean(slowdown(effort, seed) for seed in range(8)) for effort in EFFORTS)
    assert thorough - 1 < (default - 1) / 2


def test_the_models_may_lag_only_while_trials_are_in_flight_and_the_best_config_stands():
    search = Search(Space.of_values({"A": range(200)}), PriorKnowledge(), replace(SETTINGS, seed=0))
    for number in range(20):
        measure(search, search.ask(), 2 + number / 10)
    watched, *others = flying = [search.ask() for _ in range(15)]
    for trial in flying:
        search.started(trial)

    def is_noticed(ms):
        before = search.expected_improvement(watched)
        measure(search, others.pop(), ms)
        return search.expected_improvement(watched) != before

    assert [is_noticed(3.0), is_noticed(1.9)] == [False, True]
    while len(others) > 1:
        is_noticed(3.0)
    assert is_noticed(3.0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_ablations_run(variant):
    runs = list(VARIANTS[variant](load("softmax")).runs(0, "4096x4096"))
    assert geometric_mean(run.slowdown for run in runs) < 1.5


def test_the_ablations_switches_fix_the_prediction_and_the_deadline():
    found = landscape(row(config, bowl(config), 1e3 if config["COLS"] == 128 else 1.0) for config in product(VALUES))
    run = ExactReplay(found, SETTINGS, SearchConstants(fixed_compile_s=0.2, fixed_deadline_s=2.0)).run(SHAPE, 0)
    assert {round(trial.predicted_compile_s, 6) for trial in run.trials} == {0.2}
    assert {round(trial.compile_s, 6) for trial in run.trials if trial.status is Status.COMPILE_TIMEOUT} == {2.0}


def test_a_compilation_that_was_killed_is_not_run_again_for_as_long_at_the_next_shape():
    slow = {"ROWS": 64, "COLS": 32, "num_warps": 4}
    found = landscape(row(config, bowl(config), 1e3 if config == slow else 0.3) for config in product(VALUES))
    runs = []
    for seed in range(3):
        runs.append(ExactReplay(found, SETTINGS).run(SHAPE, seed, earlier=runs))
    killed = [trial for run in runs for trial in run.trials if trial.config == slow and trial.start_s is not None]
    assert [str(trial.status) for trial in killed] == ["compile_timeout"]
    assert [run.slowdown for run in runs] == pytest.approx([1.2] * 3)


@pytest.mark.parametrize("seed", range(12))
def test_no_search_ends_next_to_a_much_faster_config(seed):
    # The model expects nothing of 5, which has no factor of two, and is smooth where this landscape is not.
    configs = product({"A": range(1, 17), "B": range(1, 17)})
    found = landscape(row(each, 0.01 + 0.5 * (abs(each["A"] - 5) + abs(each["B"] - 2))) for each in configs)
    assert ExactReplay(found, Settings(2)).run(SHAPE, seed).winner.config == {"A": 5, "B": 2}


@pytest.mark.parametrize("values", [VALUES, VALUES | {name: list(range(1, 9)) for name in "ABC"}])
def test_a_design_that_was_chosen_ahead_is_the_initial_design(values):
    space = Space.of_values(values)
    design = first_points(space, SETTINGS)
    assert len(set(design)) == SearchConstants().initial_design
    search = Search(space, PriorKnowledge(design=design), SETTINGS)
    for point in design:
        trial = search.ask()
        search.started(trial)
        assert space.point(trial.config) == point
        assert trial.blind
    assert not search.owes_initial_design()


def test_all_points_of_a_short_list_come_first():
    space = Space.of_configs(product(VALUES)[:20])
    assert first_points(space, SETTINGS) == space.points
