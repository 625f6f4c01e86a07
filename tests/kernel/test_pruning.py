"""Every call launches a config that the pruner allows for it, whatever the key shows."""

import pytest
import torch
import triton

from tests.kernel.parts import autotuned, blocks, double, doubles, over_n, vectors

pytestmark = pytest.mark.usefixtures("one_finalist")


def largest(bench, configs, args, kwargs):
    return configs[-1], bench.many(configs)


def dividing(configs, n):
    return [config for config in configs if n % config.kwargs["BLOCK"] == 0]


def pruned_by(pruner, **options):
    options = {"configs": blocks(16, 32, 128), "policy": largest} | options
    return autotuned(prune_configs_by={"early_config_prune": pruner}, **options)


@pytest.mark.parametrize(
    ("pruner", "options"),
    [
        (lambda configs, named, **_: dividing(configs, named["n"]), {"strategy": "log"}),
        (lambda configs, named, **_: dividing(configs, named.get("n")), {"key": []}),
        (lambda configs, named, **_: dividing(configs, len(named["x"])), {"key": []}),
        (lambda configs, named, **kwargs: dividing(configs, {**named, **kwargs}["n"]), {"strategy": "log"}),
    ],
)
def test_calls_with_one_key_keep_to_their_own_lists(launch_device, searches, pruner, options):
    tuner = pruned_by(pruner, **options)
    launched = [doubles(tuner, launch_device, n).kwargs["BLOCK"] for n in (1024, 992, 896, 1024, 1008, 992)]
    assert (launched, len(searches)) == ([128, 32, 128, 128, 16, 32], 2)


def test_a_keyword_counts_even_if_the_first_call_omits_it(launch_device):
    tuner = pruned_by(lambda configs, named, FAULT=None, **_: configs[:1] if FAULT else configs)
    assert doubles(tuner, launch_device).kwargs == {"BLOCK": 128}
    tuner[over_n](*vectors(launch_device), FAULT="none")
    assert tuner.best_config.kwargs == {"BLOCK": 16}


def test_a_pruner_that_reads_a_tensor_sees_its_present_contents(launch_device):
    tuner = pruned_by(lambda configs, named, **_: dividing(configs, int(named["x"][0])))
    x, out, n = vectors(launch_device)
    for first, block in ((128, 128), (48, 16), (256, 128)):
        x[0] = first
        tuner[over_n](x, out, n)
        assert tuner.best_config.kwargs == {"BLOCK": block}


def test_the_pruner_runs_once_for_each_value_that_it_reads(launch_device):
    sizes = []
    tuner = pruned_by(lambda configs, named, **_: sizes.append(named["n"]) or configs, strategy="log")
    for n in (1024, 992, 1024, 992):
        doubles(tuner, launch_device, n)
    assert sizes == [1024, 992]


@pytest.mark.filterwarnings("ignore:.* has no stored winner")
@pytest.mark.parametrize("mode", ["background", "frozen"])
def test_a_guess_is_pruned_too(launch_device, mode):
    def pruner(configs, named, **_):
        return dividing(configs, named["n"])

    doubles(pruned_by(pruner, strategy="log"), launch_device, 512)
    tuner = pruned_by(pruner, strategy="log", mode=mode)
    for n in (1024, 992, 1008):
        assert n % doubles(tuner, launch_device, n).kwargs["BLOCK"] == 0


@pytest.mark.parametrize("block", [16, 8])
def test_a_baseline_that_is_pruned_is_neither_launched_nor_the_reference(launch_device, searches, block):
    def large(configs, named, **_):
        return [config for config in configs if config.kwargs["BLOCK"] >= 32]

    doubles(pruned_by(large, baseline={"BLOCK": block}, policy=None), launch_device)
    assert sorted(trial.config["BLOCK"] for trial in searches[0].trials) == [32, 128]


def test_a_baseline_outside_the_list_is_tried_if_the_pruner_allows_it(launch_device, searches):
    doubles(pruned_by(lambda configs, named, **_: configs[1:], baseline={"BLOCK": 64}, policy=None), launch_device)
    assert [trial.config["BLOCK"] for trial in searches[0].trials if trial.is_baseline] == [64]


def test_a_config_that_the_user_has_put_into_the_cache_stands(launch_device):
    tuner, own = pruned_by(lambda configs, named, **_: configs[named["n"] % 2 :], key=[]), triton.Config({"BLOCK": 8})
    doubles(tuner, launch_device, 100)
    tuner.cache["torch.float32", "torch.float32"] = own
    assert doubles(tuner, launch_device, 101) is own


def test_the_model_ranks_what_the_pruner_leaves(launch_device):
    by = {"early_config_prune": lambda configs, named, **_: configs[1:], "perf_model": lambda BLOCK, **_: BLOCK}
    tuner = autotuned(double, prune_configs_by=by | {"top_k": 1})
    assert doubles(tuner, launch_device, dtype=torch.float16).kwargs == {"BLOCK": 128}
