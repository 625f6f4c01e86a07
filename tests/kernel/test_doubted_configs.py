"""A config that there is reason to doubt is not launched on the caller's tensors."""

import json

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.cli import main
from smarttune.dispatch import plain
from tests.kernel.parts import autotuned, blocks, double, doubles, over_n, vectors

pytestmark = [
    pytest.mark.usefixtures("one_finalist"),
    pytest.mark.filterwarnings(
        "ignore:.* wrong result", "ignore:.* cannot win", "ignore:.* has no stored winner", "ignore:.* failed its trial"
    ),
]


@triton.jit
def whole_blocks(x, out, n, BLOCK: tl.constexpr):
    """Right only if BLOCK divides n."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n // BLOCK * BLOCK)


def largest_valid(bench, configs, args, kwargs):
    timings = bench.many(configs)
    valid = [config for config in configs if timings[config] < float("inf")]
    return max(valid or configs, key=lambda config: config.kwargs["BLOCK"]), timings


def twice(x):
    return {"out": 2 * x}


def tuner(**options):
    options = {"configs": blocks(128, 16, 32), "expected": twice, "policy": largest_valid} | options
    return autotuned(whole_blocks, **options)


def block(tuner, device, n):
    """Launch, check the output, and give the block."""
    return doubles(tuner, device, n).kwargs["BLOCK"]


@pytest.mark.parametrize("source", ["store", "export"])
def test_a_config_that_was_wrong_at_a_far_key_is_not_guessed(launch_device, source, tmp_path, monkeypatch):
    assert [block(tuner(), launch_device, n) for n in (96, 2048, 1024)] == [32, 128, 128]
    if source == "export":
        main(["export", str(tmp_path / "winners.json")])
        monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / "another"))
        smarttune.load_winners(tmp_path / "winners.json")
    frozen = tuner(mode="frozen")
    assert block(frozen, launch_device, 2080) != 128
    assert block(frozen, launch_device, 2048) == 128


def test_frozen_raises_where_every_config_was_wrong(launch_device):
    x, out, n = vectors(launch_device, 100)
    before = out.clone()
    with pytest.raises(smarttune.TuningError, match="no config of whole_blocks works"):
        tuner(policy=None)[over_n](x, out, n)
    with pytest.raises(smarttune.TuningError, match="has been wrong, crashed or hung"):
        tuner(mode="frozen")[over_n](x, out, n)
    assert torch.equal(out, before)
    # At another key they are all that there is.
    assert block(tuner(mode="frozen"), launch_device, 256) == 128


def test_a_winner_that_a_stricter_search_has_rejected_is_not_used(launch_device):
    lax = {"expected": None, "check": False, "configs": blocks(128, 64)}
    tuner(**lax)[over_n](*vectors(launch_device, 192))
    assert block(tuner(), launch_device, 192) == 32
    assert block(tuner(**lax, mode="frozen"), launch_device, 192) == 64


def test_a_rule_that_clears_a_rejection_holds_in_later_runs(launch_device, searches):
    assert block(tuner(), launch_device, 192) == 32
    for _ in range(2):
        lax = tuner(expected=None, check=False)
        lax[over_n](*vectors(launch_device, 192))
        assert (lax.best_config.kwargs, len(searches)) == ({"BLOCK": 128}, 2)


def test_a_bucket_gives_up_a_winner_that_proves_wrong_in_another(launch_device, searches):
    live = tuner(strategy="log")
    assert [block(live, launch_device, n) for n in (1024, 480)] == [128, 32]
    assert block(live, launch_device, 992) != 128
    assert block(tuner(strategy="log"), launch_device, 992) != 128
    assert block(live, launch_device, 2048) != 128
    assert len(searches) == 3


def test_with_expected_a_guess_has_its_trial_first(launch_device):
    behind = tuner(mode="background")
    assert block(behind, launch_device, 1024) and smarttune.wait(60)
    assert block(behind, launch_device, 1024) == 128
    assert block(behind, launch_device, 1056) != 128


def test_after_one_rejection_every_guess_has_its_trial_first(launch_device):
    options = {"configs": blocks(128, 64, 32, 16, 8), "expected": None, "baseline": {"BLOCK": 8}}
    assert block(tuner(**options), launch_device, 192) == 64
    assert block(tuner(**options, mode="background"), launch_device, 200) == 8


def test_a_guess_that_has_failed_is_not_launched_again_although_nothing_else_works(launch_device):
    @triton.jit
    def shifted(x, out, n, BLOCK: tl.constexpr):
        """For an odd size it writes one element past the end, which the allocator's rounding makes harmless."""
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at + n % 2, 2 * tl.load(x + at, at < n), at < n)

    behind = autotuned(shifted, mode="background")
    assert block(behind, launch_device, 256) and smarttune.wait(60)
    x, out, n = vectors(launch_device, 101)
    behind[over_n](x, out, n)
    assert smarttune.wait(60)
    out.zero_()
    with pytest.raises(smarttune.TuningError, match="no config of shifted works"):
        behind[over_n](x, out, n)
    assert not out.any()


def edited(is_edited):
    @triton.jit
    def twice(x, out, n, BLOCK: tl.constexpr):
        double(x, out, n, BLOCK)

    before = twice

    @triton.jit
    def twice(x, out, n, BLOCK: tl.constexpr):
        whole_blocks(x, out, n, BLOCK)

    return twice if is_edited else before


@pytest.mark.parametrize("mode", ["frozen", "background"])
def test_the_baseline_comes_before_the_winner_of_an_older_source(launch_device, mode):
    options = {"configs": blocks(128, 16, 32), "policy": largest_valid, "baseline": {"BLOCK": 16}}
    assert block(autotuned(edited(False), **options), launch_device, 96) == 128
    assert block(autotuned(edited(True), **options, mode=mode), launch_device, 96) == 16


def test_a_stored_doubt_is_told_to_each_process(launch_device, empty_store):
    block(autotuned(), launch_device, 100)
    (path,) = empty_store.rglob("*.winner.json")
    draft = path.with_name("draft")
    draft.write_text(json.dumps(json.loads(path.read_text()) | {"doubt": "the configs disagree"}))
    draft.replace(path)
    with pytest.warns(smarttune.TuningWarning, match="may give a wrong result: the configs disagree"):
        block(autotuned(), launch_device, 100)


@pytest.mark.gpu
def test_after_a_sign_of_a_race_the_authors_warps_stay_at_every_key(monkeypatch):
    monkeypatch.setattr(plain, "VALUES", {"num_warps": (1, 4, 8), "num_stages": (3,), "maxnreg": (None,)})

    @triton.jit
    def racy(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        is_wrong = (tl.extra.cuda.num_threads() == 32) & (n < 1 << 24)
        tl.store(out + at, 2 * tl.load(x + at) + is_wrong)

    def warps(n):
        x, out, _ = vectors("cuda", n)
        launched = racy[(n // 256,)](x, out, n, 256, num_warps=32)
        assert torch.equal(out, 2 * x)
        return launched.metadata.num_warps

    with smarttune.install(plain=True):
        assert warps(1 << 24) != 32
        assert (warps(1 << 23), warps(1 << 24), warps(1 << 25)) == (32, 32, 32)
    with smarttune.install(plain=True, mode="frozen"):
        assert (warps(1 << 23), warps(1 << 24)) == (32, 32)


@triton.jit
def sum_of_first(x, lengths, out, BLOCK: tl.constexpr):
    """Right only if no length exceeds BLOCK."""
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + row, tl.sum(tl.load(x + 64 * row + at, at < tl.load(lengths + row), 0.0)))


@pytest.mark.filterwarnings("ignore:.* constant or uninitialised", "ignore:the policy of")
@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_winner_of_a_warm_up_on_zero_lengths_is_checked_again_on_real_ones(launch_device, searches, is_new_process):
    def first_valid(bench, configs, args, kwargs):
        return largest_valid(bench, configs[:1], args, kwargs)[0], bench.many(configs)

    def expected(x, lengths):
        return {"out": (x * (torch.arange(64, device=x.device) < lengths[:, None])).sum(1)}

    def new_tuner():
        return autotuned(sum_of_first, configs=blocks(16, 64), key=[], expected=expected, policy=first_valid)

    live, x = new_tuner(), torch.randn(4, 64, device=launch_device)
    for lengths in [[0] * 4] * 3 + [[60, 3, 17, 40]] * 2:
        live = new_tuner() if is_new_process else live
        lengths, out = torch.tensor(lengths, device=launch_device), torch.zeros(4, device=launch_device)
        live[(4,)](x, lengths, out)
        torch.testing.assert_close(out, expected(x, lengths)["out"])
    assert len(searches) == 2
