"""The planner of several shapes and `max_configs`, on the replay clock."""

import itertools
import json
import math
from statistics import fmean

import numpy as np
import pytest

from experiments.landscapes import FOLDER, recorded
from smarttune.calls.landscape import Landscape, Row, read_landscape
from smarttune.cli import main
from smarttune.core.config import config_key
from smarttune.core.errors import TuningError
from smarttune.core.facility_location import least_slowdown
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.engine.group import MAX_SEARCHES
from tests.made_up import VALUES, ExactReplay, product

ROTARY = str(FOLDER.parent / "serving" / "rotary.csv")


def drifting(sizes, seed=0, failing=0.0, works=lambda config, size: True):
    """The best ROWS grows with the size. Some configs cannot be built, and others fail at single shapes."""
    rng = np.random.default_rng(seed)
    rows = {}
    for config in product(VALUES):
        times = {}
        for size in sizes:
            best = min(max(size / 16, 16), 256), 32, 4
            distance = sum(math.log2(value / ideal) ** 2 for value, ideal in zip(config.values(), best, strict=True))
            if works(config, size) and rng.random() >= failing:
                times[str(size)] = 0.1 + 0.02 * distance * rng.uniform(1, 1.1)
        failures = Status.COMPILE_ERROR, Status.COMPILE_TIMEOUT, Status.OUT_OF_RESOURCES
        status = failures[rng.integers(3)] if rng.random() < failing else Status.OK
        times = times if status is Status.OK else {}
        rows[config_key(config)] = Row(config, status, float(rng.lognormal(-1, 0.5)), *[None] * 4, times, times)
    return Landscape("drifting", tuple(map(str, sizes)), rows)


def together(landscape, seed=0, max_configs=None, workers=15, **settings):
    return ExactReplay(landscape, Settings(workers, **settings)).together(seed, max_configs)


def started(runs):
    return [trial for run in runs for trial in run.trials if trial.start_s is not None]


@pytest.mark.parametrize("seed", range(8))
def test_every_shape_ends_with_the_fastest_config_that_it_timed_whatever_fails(seed):
    rng = np.random.default_rng(seed)
    sizes = sorted({int(2**each) for each in rng.uniform(6, 13, rng.integers(2, 12))})
    landscape = drifting(sizes, seed, failing=rng.uniform(0, 0.5))
    runs = together(landscape, seed, workers=int(rng.integers(1, 16)))
    assert [run.shape for run in runs] == list(landscape.shapes)
    for run in runs:
        assert len({trial.key for trial in run.trials}) == len(run.trials)
        valid = [landscape.rows[trial.key].ms[run.shape] for trial in run.trials if trial.status is Status.OK]
        assert landscape.rows[run.winner.key].ms[run.shape] == min(valid)
    assert fmean(run.slowdown for run in runs) < 1.05


def test_shapes_that_are_searched_together_need_fewer_trials_than_one_after_another():
    landscape = recorded(FOLDER.parent / "serving" / "convolution.csv")
    ours = together(landscape)
    in_turn = ExactReplay(landscape, Settings(15)).sweep(landscape.shapes, 0)
    assert len(started(ours)) < 0.8 * len(started(in_turn))
    assert max(run.slowdown for run in ours) < 1.03


def test_ten_times_the_shapes_need_less_than_ten_times_the_trials_and_only_a_group_at_once():
    few, many = (together(drifting(range(256, 4352, 4096 // count))) for count in (8, 80))
    assert len(started(many)) < 10 * len(started(few))
    assert max(run.slowdown for run in many) < 1.03
    spans = [(min(trial.start_s for trial in started([run])), run.seconds) for run in many]
    assert 8 < max(sum(start <= now < end for start, end in spans) for now, _ in spans) <= MAX_SEARCHES


def test_max_trials_holds_for_each_shape():
    assert [len(run.trials) for run in together(drifting([256, 1024, 4096]), max_trials=7)] == [7, 7, 7]


def test_a_thorough_sweep_tries_more_at_every_shape():
    landscape = drifting([256, 1024, 4096])
    for usual, thorough in zip(together(landscape), together(landscape, effort="thorough"), strict=True):
        assert len(thorough.trials) > len(usual.trials)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_max_configs_is_about_as_good_as_the_best_choice(count):
    landscape = drifting([256, 400, 512, 1024, 1500, 2048, 4096])
    runs = together(landscape, max_configs=count)
    assert len({run.winner.key for run in runs}) <= count
    costs = [[math.log(landscape.slowdown(row.config, s)) for s in landscape.shapes] for row in landscape.rows.values()]
    likely = [each for each in costs if min(each) < 0.1]
    best = min(np.min(choice, axis=0).mean() for choice in itertools.combinations(likely, count))
    assert fmean(math.log(run.slowdown) for run in runs) < best + 0.01


def test_max_configs_prefers_a_slow_config_that_works_everywhere():
    landscape = drifting([256, 512, 4096], works=lambda config, size: size < 4096 or config["ROWS"] == 256)
    assert {run.winner.config["ROWS"] for run in together(landscape, max_configs=1)} == {256}


def test_max_configs_that_no_choice_can_meet():
    landscape = drifting([256, 4096], works=lambda config, size: (size == 256) == (config["ROWS"] < 64))
    with pytest.raises(TuningError, match="no 1 config of drifting can serve all its shapes"):
        together(landscape, max_configs=1)


def test_an_exchange_mends_the_greedy_choice_and_a_present_choice_stays_in_a_tie():
    costs = np.array([[0.1, 0.0, 1.0, 0.0], [0.1, 1.0, 0.0, 1.0]])
    assert least_slowdown(costs, 1) == [0]
    assert sorted(least_slowdown(costs, 2)) == [1, 2]
    assert least_slowdown(costs, 2, [3, 2]) == [3, 2]


@pytest.mark.parametrize("limit", [[], ["--max-configs", "2"]])
def test_the_command_pays_for_each_binary_once_on_one_clock(capsys, limit):
    assert main(["replay", ROTARY, "--together", "--workers", "4", "--json", *limit]) == 0
    runs, found = list(map(json.loads, capsys.readouterr().out.splitlines())), read_landscape(ROTARY)
    assert [run["shape"] for run in runs] == list(found.shapes)
    timed = [(run, trial) for run in runs for trial in run["trials"] if trial["status"] == "ok"]
    for run, trial in timed:
        assert found.rows[config_key(trial["config"])].compile_s <= trial["end_s"] <= run["seconds"]
    compiled = {config_key(trial["config"]) for _, trial in timed}
    end = max(run["seconds"] for run in runs)
    assert end >= max(sum(found.rows[key].compile_s for key in compiled) / 4, 0.008 * len(timed))
    assert (len({config_key(run["best_config"]) for run in runs}) <= 2) == bool(limit)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-configs", "2"], "add --together"),
        (["--together", "--max-configs", "0"], "--max-configs must be"),
        (["--together", "--warm"], "give only one of them"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(["replay", ROTARY, *arguments]) == 2
    assert message in capsys.readouterr().err
