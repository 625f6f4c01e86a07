"""`baseline=` on real kernels and functions. `tests/test_baseline.py` has its rules for times."""

import time

import pytest
import torch
import triton

import smarttune
from smarttune import TuningError, TuningWarning
from smarttune.store.winners import stored_winners
from tests.kernel.parts import BLOCKS, autotuned, blocks, doubles, faulty, statuses, tune_double, vectors


def test_a_baseline_outside_the_space_is_timed_and_the_gain_is_shown(device):
    args = vectors(device, 2000 if device == "cpu" else 1 << 24)
    result = tune_double(args, space={"BLOCK": [1024, 2048]}, baseline={"BLOCK": 32, "num_warps": 8})
    assert statuses(result) == ["ok"] * 3 and result.best_config.kwargs["BLOCK"] >= 1024
    assert result.speedup == result.baseline_ms / result.best_ms > 2
    assert f"speedup {result.speedup:.2f}x over the baseline's {result.baseline_ms:.4g} ms" in str(result)
    assert stored_winners()[0].speedup == result.speedup

    without = tune_double(args, space={"BLOCK": [1024, 2048]})
    assert (without.baseline_ms, without.speedup) == (None, None) and "speedup" not in str(without)


def test_a_tie_keeps_the_baseline():
    def sleepy(x, *, UNUSED):
        time.sleep(0.002)

    result = smarttune.optimize(sleepy, (torch.ones(1),), space={"UNUSED": range(8)}, baseline={"UNUSED": 5})
    assert (result.best_config, result.speedup) == ({"UNUSED": 5}, 1)
    assert len(result.trials) == 8 and "which is kept" in str(result)


def test_the_baseline_outvotes_all_others_unless_expected_says_otherwise(device):
    args, space = vectors(device), {**BLOCKS, "FAULT": ["wrong"]}
    with pytest.warns(TuningWarning, match="3 of 4 configs.*out is not what the baseline gives"):
        result = tune_double(args, space=space, baseline={"BLOCK": 32})
    assert result.best_config.kwargs == {"BLOCK": 32, "FAULT": None}

    with pytest.warns(TuningWarning, match="the baseline of double ended as wrong_result"):
        result = tune_double(args, baseline={"BLOCK": 64, "FAULT": "wrong"}, expected={"out": 2 * args[0]})
    assert result.speedup is None and faulty(result)["wrong"].status == "wrong_result"


def test_without_a_working_baseline_the_configs_vote():
    configs = [*blocks(), triton.Config({"BLOCK": 1024, "FAULT": "wrong"})]
    with pytest.warns(TuningWarning) as caught:
        result = tune_double(vectors("cpu"), configs=configs, baseline=triton.Config({"BLOCK": 100}))
    assert statuses(result) == ["compile_error", "ok", "ok", "ok", "wrong_result"] and result.baseline_ms is None
    assert any("the baseline of double ended as compile_error" in str(each.message) for each in caught)


def test_the_decorator_searches_again_for_another_baseline_and_even_a_list_of_one(launch_device, searches):
    for size, count in ((32, 1), (32, 1), (64, 2)):
        doubles(autotuned(configs=blocks(1024), baseline={"BLOCK": size}), launch_device)
        assert len(searches) == count
    assert [trial.resumed for trial in searches[1].trials] == [True, False]


def test_torch_is_shown_the_baseline(monkeypatch):
    tuner = autotuned(space=BLOCKS, baseline={"BLOCK": 32})
    assert sorted(config.kwargs["BLOCK"] for config in tuner.configs) == [32, 64, 128, 256]
    monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
    assert tuner.configs == blocks(32)


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        (64, "baseline must be a config"),
        ({"num_warps": 4}, "baseline has no value for BLOCK"),
        ({"BLOCK": 64, "num_warp": 2}, "did you mean 'num_warps'"),
        ({"BLOCK": 64, "num_warps": 3}, "num_warps must be a power of two"),
    ],
)
def test_a_bad_baseline_is_refused(baseline, message):
    with pytest.raises(TuningError, match=message):
        tune_double(vectors("cpu"), baseline=baseline)
