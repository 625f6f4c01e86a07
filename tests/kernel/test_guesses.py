"""What a key without a winner launches, where no search can run or the caller must not wait."""

import logging

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.kernel_arguments import BoundKernel, GridTable
from smarttune.cli import main
from smarttune.core.config import config_key
from smarttune.dispatch import guessing
from smarttune.dispatch.dispatcher import Dispatcher
from smarttune.engine import background
from smarttune.search.space import Space
from smarttune.store.winners import stored_winners
from tests.kernel.parts import LARGE_SPACE, autotuned, block_of_n, blocks, double, doubles, over_n, tune_double, vectors


def frozen_guess(device, n, match="is frozen", **options):
    with pytest.warns(smarttune.TuningWarning, match=match):
        return doubles(autotuned(mode="frozen", **options), device, n).kwargs["BLOCK"]


def test_the_timings_of_optimize_serve_the_decorator_within_its_pruned_list(launch_device):
    result = tune_double(vectors(launch_device, 2048), space={"BLOCK": [16, 64, 1024]})
    ranked = [trial.config["BLOCK"] for trial in sorted(result.trials, key=lambda trial: trial.final_ms)]
    configs = blocks(32, 16, 64, 1024)
    assert frozen_guess(launch_device, 2048, configs=configs) == ranked[0]
    pruner = {"early_config_prune": lambda configs, *_, **__: [c for c in configs if c.kwargs["BLOCK"] != ranked[0]]}
    assert frozen_guess(launch_device, 2048, "a fast config", configs=configs, prune_configs_by=pruner) == ranked[1]


def test_a_tensor_as_the_key_counts_by_its_sizes(launch_device, tmp_path, monkeypatch):
    tuner = autotuned(key=["x"], configs=blocks(32, 128), policy=block_of_n)
    for n in (128, 512):
        doubles(tuner, launch_device, n)
    main(["export", str(tmp_path / "winners.json")])
    monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / "another"))
    smarttune.load_winners(tmp_path / "winners.json")
    assert [frozen_guess(launch_device, n, key=["x"], configs=blocks(32, 128)) for n in (511, 127)] == [128, 32]


def test_a_caller_in_a_hurry_gets_a_config_that_is_compiled(launch_device, empty_cache):
    # `double` may have binaries in memory, which a launch would not write to the empty cache.
    kernel = triton.jit(double.fn)
    doubles(autotuned(kernel, configs=blocks(64, 256), policy=block_of_n), launch_device, 1024)
    # A size that is no multiple of 16 needs other binaries, and only the slower config gets one.
    doubles(autotuned(kernel, configs=blocks(64)), launch_device, 1001)
    tuner = autotuned(kernel, configs=blocks(64, 256), mode="background", policy=block_of_n)
    x, out, n = vectors(launch_device, 1023)
    lookup = Dispatcher._lookup(tuner._dispatcher, tuner, (x, out, n), {"grid": over_n})
    assert list(map(lookup.call.has_binary, lookup.config_set.configs)) == [True, False]
    assert doubles(tuner, launch_device, 1023).kwargs == {"BLOCK": 64}


def test_sizes_that_round_to_the_same_share_a_prediction_until_there_is_a_new_winner(launch_device, monkeypatch):
    tuner, predicted = autotuned(configs=blocks(32, 128), mode="background", policy=block_of_n), []
    doubles(tuner, launch_device, 128)
    assert smarttune.wait()
    ranked = guessing.Guesser._ranked

    def noting(self, lookup, *rest, **options):
        predicted.append(lookup.args[2])
        return ranked(self, lookup, *rest, **options)

    monkeypatch.setattr(guessing.Guesser, "_ranked", noting)
    with monkeypatch.context() as no_searches:
        no_searches.setattr(background, "MAX_KEYS", 0)
        guesses = [doubles(tuner, launch_device, n) for n in (1024, 1040, 1152, 1008, 1168)]
    assert (guesses[3], guesses[2]) == (guesses[0], guesses[1])
    doubles(tuner, launch_device, 1104)
    assert (predicted, smarttune.wait()) == ([1024, 1040, 1168], True)
    # This holds from the next winner on.
    monkeypatch.setattr(guessing, "MEMORY_SECONDS", 0)
    doubles(tuner, launch_device, 1120)
    assert smarttune.wait()
    monkeypatch.setattr(background, "MAX_KEYS", 0)
    for n in (1136, 1088):
        doubles(tuner, launch_device, n)
    assert predicted[3:] == [1120, 1136, 1088]


def test_a_binary_is_not_remembered_for_a_call_to_which_a_heuristic_gives_another_value(launch_device, empty_cache):
    kernel = triton.heuristics({"FAULT": lambda args: None if args["n"] < 1024 else "none"})(triton.jit(double.fn))
    tuner = autotuned(kernel, configs=blocks(64))
    doubles(tuner, launch_device, 512)
    dispatcher, key = tuner._dispatcher, config_key(tuner.configs[0].all_kwargs())
    lookups = [dispatcher._lookup(tuner, vectors(launch_device, n), {"grid": over_n}) for n in (256, 2048, 250, 768)]
    assert [dispatcher._guesser._has_binary(lookup, key) for lookup in lookups] == [True, False, False, True]


def doubling(source):
    """The kernel `twice`, before and after an edit."""

    @triton.jit
    def twice(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

    before = twice

    @triton.jit
    def twice(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + at, at < n)
        tl.store(out + at, value + value, at < n)

    return before if source == "before" else twice


def test_winners_of_an_edited_source_or_another_triton_are_guesses_and_starting_points(
    launch_device, caplog, monkeypatch, searches
):
    doubles(autotuned(doubling("before"), policy=block_of_n), launch_device, 512)
    assert frozen_guess(launch_device, 512, "tuned with an edited source", kernel=doubling("after")) == 128
    with monkeypatch.context() as patch:
        patch.setattr(triton, "__version__", "3.99.0")
        assert frozen_guess(launch_device, 512, "tuned with another Triton", kernel=doubling("before")) == 128
    with caplog.at_level(logging.INFO, "smarttune"):
        assert doubles(autotuned(doubling("after"), mode="background"), launch_device, 512).kwargs == {"BLOCK": 128}
        assert smarttune.wait()
    assert "it was tuned with an edited source" in caplog.text
    assert (len(stored_winners()), searches[-1].trials[0].config["BLOCK"]) == (2, 128)


def test_a_search_starts_from_a_winner_of_another_triton(device, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(triton, "__version__", "3.0.0")
        old = tune_double(vectors(device, 100), space=LARGE_SPACE, max_trials=1, seed=1).trials[0].config
    with caplog.at_level(logging.INFO, "smarttune"):
        assert tune_double(vectors(device, 100), space=LARGE_SPACE, max_trials=1, seed=2).trials[0].config == old
    assert "the stored winner is for another Triton (triton 3.0.0" in caplog.text


def test_the_log_names_the_mismatch_of_another_keys_winner_until_the_kernel_has_its_own(launch_device, caplog):
    doubles(autotuned(doubling("before"), policy=block_of_n), launch_device, 512)
    edited = autotuned(doubling("after"), policy=block_of_n)
    with caplog.at_level(logging.INFO, "smarttune"):
        doubles(edited, launch_device, 256)
        doubles(edited, launch_device, 1024)
    reasons = [line.partition("searched because ")[2] for line in caplog.messages]
    assert reasons == ["the key is new, and the nearest winner was tuned with an edited source", "the key is new"]


def test_a_table_of_grids_calls_the_function_once_for_each_value_that_it_reads():
    x, out, n = vectors("cpu")
    calls, space = [], Space.of_values(LARGE_SPACE)
    kernel = triton.heuristics({"FAULT": lambda args: args["num_warps"]})(double)

    def table(grid):
        return GridTable(BoundKernel(kernel, (x, out, n), {}, grid), space, has_pre_hooks=False)

    counted = table(lambda meta: calls.append(0) or (triton.cdiv(x.numel(), meta["BLOCK"]),))
    assert (counted.fill(), len(calls)) == (True, len(LARGE_SPACE["BLOCK"]))
    # The second parameter is read only for some values of the first, and only by way of a heuristic.
    branching = table(lambda meta: (1,) if meta["BLOCK"] != 64 else (meta["FAULT"],))
    assert branching.fill()
    for config in map(space.config, space.points):
        assert branching.detached().of(config) == (config["num_warps"] if config["BLOCK"] == 64 else 1, 1, 1)
    before = out.clone()
    assert not table(lambda meta: (len(out.zero_()),)).fill()
    assert torch.equal(out, before)


def test_a_long_list_is_read_again_only_if_it_has_changed():
    configs = blocks(*range(1, 50))
    first = ConfigSet.of_list(configs, None)
    assert ConfigSet.of_list(list(configs), None) is first
    configs[0].kwargs["BLOCK"] = 99
    assert ConfigSet.of_list(configs, None).alike('{"BLOCK": 99}')["BLOCK"] == 99
