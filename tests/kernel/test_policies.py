"""Policies and key strategies."""

import math

import pytest
import torch
import triton

import smarttune
from smarttune.dispatch.keys import resolve_strategies
from tests.kernel.parts import autotuned, blocks, doubles, statuses, with_faults

pytestmark = pytest.mark.usefixtures("one_finalist")
FORTY = {"BLOCK": [256, 512, 1024, 2048, 4096], "num_warps": [1, 2, 4, 8], "num_stages": [1, 2]}


@pytest.mark.parametrize(
    ("name", "values", "buckets"),
    [
        ("log", [0, 1, 3, 4, 5, 2**60 + 1, True, "x", (3, 9)], [0, 1, 4, 4, 8, 2**61, True, "x", (4, 16)]),
        ("align32", [0, 1, 32, 33, None], [0, 32, 32, 64, None]),
    ],
)
def test_the_built_in_strategies(name, values, buckets):
    assert list(map(resolve_strategies(name, ["n"])["n"], values)) == buckets


@pytest.mark.parametrize("strategy", ["log", ["log"], {"n": "thousands"}, lambda n: n > 1024])
def test_calls_in_one_bucket_share_a_winner_and_dtypes_do_not(launch_device, searches, strategy):
    smarttune.register_strategy("thousands")(lambda n: n // 1000)
    tuner = autotuned(strategy=strategy)
    for n in (600, 900, 1500):
        doubles(tuner, launch_device, n)
    doubles(autotuned(strategy=strategy), launch_device, 700)
    assert len(searches) == 2
    doubles(tuner, launch_device, 600, torch.float16)
    assert len(searches) == 3


def test_a_tensor_in_the_key_counts_by_its_shape(launch_device, searches):
    tuner = autotuned(key=["x"])
    for n in (300, 300, 400):
        doubles(tuner, launch_device, n)
    assert len(searches) == 2


def test_one_warning_when_keys_keep_multiplying(launch_device, searches):
    tuner = autotuned(configs=blocks(64, 128))
    with pytest.warns(smarttune.TuningWarning, match="16 keys, mostly because n keeps changing") as caught:
        for n in range(16, 16 * 20, 16):
            doubles(tuner, launch_device, n)
    assert len(caught) == 1
    assert all(trial.cached for result in searches[1:] for trial in result.trials)


def test_random_may_stop_early_and_exhaustive_then_tries_the_rest(launch_device, searches):
    doubles(autotuned(space=FORTY, policy="random"), launch_device, 100)
    assert statuses(searches[0]).count("ok") >= 20
    doubles(autotuned(space=FORTY, policy="exhaustive"), launch_device, 100)
    assert statuses(searches[1]) == ["ok"] * 40
    finished = {trial.key for trial in searches[0].trials if trial.status != "skipped"}
    assert {trial.key for trial in searches[1].trials if trial.resumed} == finished


def test_a_function_says_what_is_timed_and_what_wins(launch_device, searches):
    seen = []

    @smarttune.register_policy("slowest_of_some")
    def slowest_of_some(bench, configs, args, kwargs):
        timings = bench.many(configs[:3])
        seen.extend([timings[configs[2]], bench(configs[0]) == timings[configs[0]], bench(configs[3]) > 0, args[2]])
        seen.append(max(configs[:2], key=timings.get))
        return seen[-1], timings

    for _ in range(2):
        best = doubles(autotuned(configs=blocks(64, 1024, 100, 128, 256), policy="slowest_of_some"), launch_device)
        assert seen == [math.inf, True, True, 200, best]
    assert sorted(trial.config["BLOCK"] for trial in searches[0].trials) == [64, 100, 128, 1024]


class OneByOne(smarttune.Policy):
    def choose(self, bench, configs, args, kwargs):
        return configs[-1], {config: bench(config) for config in reversed(configs)}


@pytest.mark.parametrize("policy", [OneByOne, OneByOne()])
def test_a_policy_cannot_crown_a_wrong_config(launch_device, policy):
    with pytest.warns(smarttune.TuningWarning) as caught:
        assert "FAULT" not in doubles(autotuned(configs=with_faults("wrong"), policy=policy), launch_device).kwargs
    assert "which ended as wrong_result" in str(caught[0].message)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda bench, configs, *_: (triton.Config({"BLOCK": 32}), {}), "chose BLOCK: 32.*not among its configs"),
        (lambda bench, configs, *_: bench(triton.Config({"BLOCK": 32})), "asks for BLOCK: 32"),
        (lambda bench, configs, *_: configs[0], r"must return \(best config, timings\)"),
    ],
)
def test_a_policy_stays_inside_the_list(launch_device, policy, message):
    with pytest.raises(smarttune.TuningError, match=message):
        doubles(autotuned(policy=policy), launch_device)
