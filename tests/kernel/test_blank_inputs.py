"""Inputs that hide errors, such as a warm-up's zeros, do not let a wrong config win."""

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.bench.blank_inputs import can_be_checked_better
from tests.kernel.parts import blocks, statuses
from tests.kernel.stored import latest_winner

GROUP, N = 16, 128


@triton.jit
def scale_groups(x, scales, out, n, BLOCK: tl.constexpr):
    """A block that is larger than a group is wrong, since it loads one scale."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at).to(tl.float32) * tl.load(scales + tl.program_id(0) * BLOCK // 16))


def grid(meta):
    return (N // meta["BLOCK"],)


def scaled(x, scales):
    return x.float() * scales.repeat_interleave(GROUP)


def rejected(result):
    return sorted(trial.config["BLOCK"] for trial in result.trials if trial.status == "wrong_result")


def uninitialised(count):
    return torch.randint(0, 1 << 20, (count,), dtype=torch.int32).view(torch.float32)


HIDING = {
    "zeros": lambda: (torch.zeros(N), torch.rand(N // GROUP)),
    "constant scales": lambda: (torch.randn(N), torch.full((N // GROUP,), 0.5)),
    "nan": lambda: (torch.full((N,), torch.nan, dtype=torch.float16), torch.rand(N // GROUP)),
    "uninitialised": lambda: (uninitialised(N), uninitialised(N // GROUP)),
    "int8 zeros": lambda: (torch.zeros(N, dtype=torch.int8), torch.rand(N // GROUP)),
}


@pytest.mark.parametrize("kind", HIDING)
def test_configs_vote_on_random_values_even_if_expected_holds_only_for_the_given_ones(device, kind):
    x, scales = (each.to(device) for each in HIDING[kind]())
    args, before = (x, scales, torch.empty(N, device=device), N), x.clone()
    expected = {"out": scaled(x, scales)} if kind in ("zeros", "constant scales") else None
    with pytest.warns(smarttune.TuningWarning, match="1 of 3.*random values in place of") as caught:
        result = smarttune.optimize(scale_groups, args, grid, configs=blocks(8, 16, 128), expected=expected)
    assert (rejected(result), len(caught)) == ([128], 1)
    assert torch.equal(x.view(torch.uint8), before.view(torch.uint8))


@pytest.mark.parametrize("mode", ["tune", "background"])
@pytest.mark.filterwarnings("ignore::smarttune.TuningWarning")
def test_an_expected_function_is_called_on_the_random_values_and_overrules_a_wrong_majority(launch_device, mode):
    def expected(x, scales):
        return {"out": scaled(x, scales)}

    tuner = smarttune.autotune(blocks(128, 64, 32, 16), ["n"], expected=expected, mode=mode)(scale_groups)
    x, scales = torch.zeros(N, device=launch_device), torch.zeros(N // GROUP, device=launch_device)
    tuner[grid](x, scales, out := torch.empty_like(x), N)
    assert tuner.best_config.kwargs == {"BLOCK": 16}
    smarttune.wait()
    tuner[grid](x.normal_(), scales.normal_(), out, N)
    torch.testing.assert_close(out, scaled(x, scales))


def test_an_expected_function_that_ignores_a_constant_input_rejects_nothing(launch_device, searches):
    tuner = smarttune.autotune(blocks(8, 16), ["n"], expected=lambda x: {"out": x.clone()})(scale_groups)
    x = torch.randn(N, device=launch_device)
    tuner[grid](x, torch.ones(N // GROUP, device=launch_device), torch.empty_like(x), N)
    assert statuses(searches[0]) == ["ok"] * 2


def scale_in_place(x, scales, *, BLOCK):
    scale_groups[grid](x, scales, x, N, BLOCK=BLOCK)


@pytest.mark.parametrize("is_function", [False, True])
def test_a_tensor_of_zeros_that_is_updated_in_place_gets_random_values(device, is_function):
    x, scales = torch.zeros(N, device=device), torch.rand(N // GROUP, device=device)
    call = (scale_in_place, (x, scales)) if is_function else (scale_groups, (x, scales, x, N), grid)
    with pytest.warns(smarttune.TuningWarning, match="1 of 3") as caught:
        assert rejected(smarttune.optimize(*call, space={"BLOCK": [8, 16, 128]})) == [128]
    assert (len(caught), x.any()) == (1, False)


@triton.jit
def column_sums(x, out, SPLIT: tl.constexpr):
    rows = tl.program_id(0) * (16 // SPLIT) + tl.arange(0, 16 // SPLIT)
    part = tl.sum(tl.sqrt(tl.load(x + rows[:, None] * 16 + tl.arange(0, 16)[None, :])), 0)
    if SPLIT == 1:
        tl.store(out + tl.arange(0, 16), part)
    else:
        tl.atomic_add(out + tl.arange(0, 16), part)


def test_a_zeroed_accumulator_stays_zero_and_a_root_gets_positive_values(device):
    args = torch.zeros(16, 16, device=device), torch.zeros(16, device=device)
    result = smarttune.optimize(
        column_sums, args, lambda meta: (meta["SPLIT"],), space={"SPLIT": [1, 2]}, baseline={"SPLIT": 4}
    )
    assert statuses(result) == ["ok"] * 3


def sum_with_workspace(x, workspace, *, SPLIT):
    if SPLIT == 1:
        return x.sum(0)
    for part in x.chunk(SPLIT):
        workspace += part.sum(0)
    total = workspace.clone()
    workspace.zero_()
    return total


def test_a_zeroed_workspace_that_only_later_configs_use_stays_zero(device):
    args = torch.randn(8, 16, device=device), torch.zeros(16, device=device)
    result = smarttune.optimize(sum_with_workspace, args, space={"SPLIT": [2, 4]}, baseline={"SPLIT": 1})
    assert statuses(result) == ["ok"] * 3


def negative_part(x, *, BLOCK):
    return (-x).relu() * (1 + (BLOCK > 16))


def test_an_output_of_zeros_from_varied_inputs_is_checked_on_other_values(device):
    with pytest.warns(smarttune.TuningWarning, match="1 of 3"):
        result = smarttune.optimize(negative_part, (torch.rand(N, device=device),), space={"BLOCK": [8, 16, 32]})
    assert rejected(result) == [32]


def test_integers_are_not_made_up_and_the_doubt_is_stored(device, empty_store):
    x, scales = torch.zeros(N, dtype=torch.int32, device=device), torch.rand(N // GROUP, device=device)
    with pytest.warns(smarttune.TuningWarning, match="may be wrong, because its output was checked only on constant"):
        smarttune.optimize(scale_groups, (x, scales, torch.empty(N, device=device), N), grid, configs=blocks(8, 16))
    winner = latest_winner(empty_store)
    assert not can_be_checked_better(winner.doubt, {"x": x, "scales": scales})
    assert can_be_checked_better(winner.doubt, {"x": x.random_(9), "scales": scales})


def test_a_warm_ups_indices_leave_a_doubt_though_its_floats_were_replaced(device):
    def gather(table, rows, *, BLOCK):
        return table[rows]

    args = torch.zeros(8, 4, device=device), torch.zeros(6, dtype=torch.int64, device=device)
    with pytest.warns(smarttune.TuningWarning, match="uninitialised values of rows$"):
        assert statuses(smarttune.optimize(gather, args, space={"BLOCK": [1, 2]})) == ["ok"] * 2


def test_implementations_are_compared_on_random_values(device):
    offered = [
        smarttune.TritonImplementation(name, scale_groups, grid, configs=blocks(size))
        for name, size in (("first", 8), ("second", 16), ("third", 128))
    ]
    x, scales = torch.zeros(N, device=device), torch.rand(N // GROUP, device=device)
    with pytest.warns(smarttune.TuningWarning, match="third is left out") as caught:
        choice = smarttune.choose(offered, {"x": x, "scales": scales, "out": torch.empty_like(x), "n": N})
    assert (sorted(choice.times), len(caught)) == (["first", "second"], 1)


@pytest.mark.parametrize(
    "check", [None, {"return": lambda tensor, config: tensor.sort().values}], ids=["whole", "sorted"]
)
def test_a_functions_expected_is_called_on_random_values(launch_device, check):
    @smarttune.autotune(
        space={"BLOCK": [64, 32, 16]}, key=[], expected=lambda x, s: {"return": scaled(x, s)}, check=check
    )
    def scale(x, s, *, BLOCK):
        return (x.view(-1, BLOCK) * s[:: BLOCK // GROUP, None]).flatten()

    with pytest.warns(smarttune.TuningWarning, match="2 of 3"):
        scale(torch.randn(N, device=launch_device), torch.ones(N // GROUP, device=launch_device))
    assert scale.best_config == {"BLOCK": 16}


def test_a_function_that_refuses_random_values_keeps_its_configs(device):
    def masked(x, mask, *, BLOCK):
        assert ((mask == 0) | (mask == 1)).all()
        return x * mask

    args = torch.randn(N, device=device), torch.ones(N, device=device)
    assert statuses(smarttune.optimize(masked, args, space={"BLOCK": [1, 2]})) == ["ok"] * 2
