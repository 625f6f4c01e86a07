"""A wrong config never wins, and a valid one is never called wrong."""

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.demo import matmul
from tests.kernel.parts import BLOCKS, autotuned, blocks, faulty, over_n, statuses, tune_double, vectors, with_faults

both_checks = pytest.mark.parametrize("checked", [True, False], ids=["expected", "vote"])


def verdict(checked):
    return "give wrong results" if checked else "differs from the others"


@both_checks
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_wrong_configs_are_reported_and_do_not_win(device, checked, dtype):
    x, out, n = vectors(device, dtype=dtype)
    configs = with_faults("wrong", "one wrong")
    with pytest.warns(smarttune.TuningWarning, match=f"2 of 5 configs of double {verdict(checked)}"):
        result = tune_double((x, out, n), configs=configs, expected={"out": 2 * x} if checked else None)
    assert [(trial.status, trial.ms) for trial in faulty(result).values()] == [("wrong_result", None)] * 2
    assert result.best_config in configs[:3]
    assert "FAULT" not in result.study.best_trial.user_attrs["config"]


@both_checks
def test_a_config_that_skips_elements_is_caught_though_the_output_already_holds_the_answer(device, checked):
    x, _, n = vectors(device)
    with pytest.warns(smarttune.TuningWarning, match=verdict(checked)):
        result = tune_double((x, 2 * x, n), configs=with_faults("skips"), expected={"out": 2 * x} if checked else None)
    assert statuses(result) == ["ok", "ok", "ok", "wrong_result"]
    assert faulty(result)["skips"].status == "wrong_result"


@both_checks
def test_a_config_that_writes_past_its_view_inside_a_larger_storage_is_caught(device, checked):
    x, out, _ = vectors(device, 2000)
    with pytest.warns(smarttune.TuningWarning, match=verdict(checked)):
        result = tune_double(
            (x, out[:200], 200), configs=with_faults("overruns"), expected={"out": 2 * x[:200]} if checked else None
        )
    assert statuses(result) == ["ok", "ok", "ok", "wrong_result"]


def test_expected_overrules_a_wrong_majority(device):
    x, out, n = vectors(device)
    configs = [triton.Config({"BLOCK": block, "FAULT": None if block == 64 else "wrong"}) for block in BLOCKS["BLOCK"]]
    with pytest.warns(smarttune.TuningWarning, match="not as expected"):
        assert tune_double((x, out, n), configs=configs, expected={"out": 2 * x}).best_config is configs[0]


@both_checks
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_long_matmul_is_right_in_any_order_of_summation(device, checked, dtype):
    a, b, c = (torch.randn(shape, device=device).to(dtype) for shape in ((16, 32768), (32768, 16), (16, 16)))
    space = {"BLOCK_M": [16], "BLOCK_N": [16], "BLOCK_K": [256, 512, 1024], "num_stages": [1]}
    expected = {"c": a.double() @ b.double()} if checked else None
    result = smarttune.optimize(
        matmul.matmul, (a, b, c, 16, 16, 32768), matmul.grid, space=space, expected=expected, top_k=1
    )
    assert statuses(result) == ["ok"] * 3


@both_checks
@pytest.mark.parametrize("already_run", [False, True])
def test_nan_in_the_answer_and_garbage_where_nothing_is_stored(device, checked, already_run):
    x, out, _ = vectors(device, 2000)
    x[:3] = torch.tensor([float("nan"), float("inf"), -float("inf")])
    out[200::2], out[201::2] = float("nan"), 1e17
    answer = torch.cat([2 * x[:200], out[200:]])
    args = x, answer.clone() if already_run else out, 200
    with pytest.warns(smarttune.TuningWarning, match="1 of 4"):
        result = tune_double(args, configs=with_faults("one wrong"), expected={"out": answer} if checked else None)
    assert faulty(result)["one wrong"].status == "wrong_result"


def test_an_output_that_holds_the_answer_is_cleared_even_if_the_first_config_is_wrong(launch_device, searches):
    def in_order(bench, configs, args, kwargs):
        return configs[1], {config: bench(config) for config in configs}

    x, _, n = vectors(launch_device)
    wrong, skips = with_faults("one wrong", "skips")[-2:]
    with pytest.warns(smarttune.TuningWarning, match="2 of 6"):
        autotuned(configs=[wrong, *blocks(32, 64, 128, 256), skips], policy=in_order)[over_n](x, 2 * x, n)
    assert [trial.status for trial in faulty(searches[0]).values()] == ["wrong_result"] * 2


@triton.jit
def partial_sums(x, out, parts, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr = 2):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n, 0.0)
    tl.store(parts + tl.program_id(0), tl.sum(value))
    tl.store(out + at, value * FACTOR, at < n)


def test_partial_sums_pass_while_the_others_are_still_checked(device):
    x, out, n = vectors(device)
    configs = [*with_faults(), triton.Config({"BLOCK": 512, "FACTOR": 3})]
    with pytest.warns(smarttune.TuningWarning, match='check={"out": False}') as caught:
        result = smarttune.optimize(partial_sums, (x, out, torch.zeros(16, device=device), n), over_n, configs=configs)
    assert statuses(result) == ["ok", "ok", "ok", "wrong_result"]
    assert [word for word in ("wrong", "parts") if word in str(caught[0].message)] == []


@triton.jit
def convert(x, out, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr = 1):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, (tl.load(x + at, at < n) * FACTOR).to(out.dtype.element_ty), at < n)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fn])
def test_other_dtypes(device, dtype):
    # Values that every dtype holds: the interpreter's rounding to fp8 is faulty.
    x = torch.randint(-8, 8, (200,), device=device).float()
    out, expected = torch.zeros(200, device=device).to(dtype), x.clone()
    if dtype.is_floating_point:
        expected[x == 4] = 4 + 4 * torch.finfo(dtype).eps
    configs = [triton.Config({"BLOCK": 256, "FACTOR": factor}) for factor in (1, 2)]
    with pytest.warns(smarttune.TuningWarning, match="FACTOR=2"):
        result = smarttune.optimize(convert, (x, out, 200), over_n, configs=configs, expected={"out": expected})
    assert statuses(result) == ["ok", "wrong_result"]
