"""Searches of spaces with many minor parameters and with normal forms, on the replay clock."""

import math

import numpy as np
import pytest

from smarttune.calls.landscape import Landscape, LandscapeCall, Row
from smarttune.core.config import config_key
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import Session
from smarttune.search.constants import HIGH_DIMENSIONAL
from smarttune.search.space import Axis, SeededSpace
from smarttune.workers.simulation import SimulatedPool

SEED = {"ROWS": 16, "COLUMNS": 16, "num_warps": 4} | {f"minor{at}": 0 for at in range(18)}


def normalise(config):
    """One parameter counts only beside another, and one value is refused."""
    return None if config["minor2"] == 2 else config | ({} if config["minor0"] else {"minor1": 0})


def milliseconds(config):
    tile = abs(math.log2(config["ROWS"] / 128)) + abs(math.log2(config["COLUMNS"] / 32))
    minor = (0.9 if config["minor3"] == 2 else 1) * (0.95 if config["minor4"] == 1 else 1) * (1 + config["minor5"])
    return (1 + 0.2 * tile) * minor


def space(normalise=normalise, joint_steps=()):
    sizes = [1 << power for power in range(3, 12)]
    axes = [Axis("ROWS", sizes), Axis("COLUMNS", sizes), Axis("num_warps", [1, 2, 4, 8])]
    for name in list(SEED)[3:]:
        axes.append(Axis(name, [0, 1, 2]))
        axes[-1].is_minor = True
    return SeededSpace(axes, [SEED], normalise, joint_steps)


def search(space, seed):
    class MadeUp(LandscapeCall):
        def builds(self, config):
            times = {"1": milliseconds(config)}
            self._rows[config_key(config)] = Row(config, Status.OK, 0.3, None, None, None, None, times, times)
            return super().builds(config)

    call = MadeUp(Landscape("made up", ("1",), {"": Row(SEED, Status.OK, 0, 0, 0, 0, 0, {}, {})}), "1")
    call.space = space.with_baseline(SEED)
    options = SearchOptions(past_searches=(), constants=HIGH_DIMENSIONAL)
    return Session(SimulatedPool(lambda: 0.0)).submit(call, Settings(workers=15, seed=seed), options).result().result


def test_only_normal_forms_are_tried_each_once_and_the_few_that_matter_are_found():
    results = [search(space(), seed) for seed in range(5)]
    for result in results:
        assert all(normalise(trial.config) == trial.config for trial in result.trials)
        assert len({trial.key for trial in result.trials}) == len(result.trials) < 400
        assert result.best_ms <= 0.95
    # The gain of `minor3` lies two steps away, with no slope towards it. One search in thirty misses it.
    assert sum(result.best_ms == pytest.approx(0.9 * 0.95) for result in results) >= 4


def test_a_joint_step_leads_to_one_more_neighbour_in_normal_form():
    seeded = space(joint_steps=[{"minor1": 1, "minor6": 1, "minor7": 1}, {"minor2": 2, "minor8": 1}])
    seed = seeded.point(SEED)
    further = set(seeded.neighbours(seed)) - set(space().neighbours(seed))
    assert list(map(seeded.config, further)) == [SEED | {"minor6": 1, "minor7": 1}]


def test_a_search_ends_if_all_proposals_have_a_few_normal_forms():
    result = search(space(lambda config: SEED | {"ROWS": 16 if config["ROWS"] < 100 else 128}), 0)
    assert sorted(trial.config["ROWS"] for trial in result.trials) == [16, 128]


def test_samples_stay_near_the_seed_and_a_stored_config_must_be_in_normal_form():
    seeded = space()
    configs = list(map(seeded.config, seeded.sample(np.random.default_rng(0), 500)))
    assert 0.3 < np.mean([sum(config[name] != 0 for name in list(SEED)[3:]) for config in configs]) < 1.5
    assert max(config["ROWS"] * config["COLUMNS"] / config["num_warps"] for config in configs) == 256 * 32
    assert [seeded.find(SEED | change) for change in ({}, {"minor1": 1}, {"minor2": 2})] == [SEED, None, None]
