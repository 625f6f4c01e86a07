"""`check=`, and the outputs that rightly differ without it."""

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from tests.kernel.parts import (
    BLOCKS,
    autotuned,
    blocks,
    double,
    doubles,
    over_n,
    statuses,
    tune_double,
    vectors,
    with_faults,
)


def rejected(result, name="BLOCK"):
    return sorted(trial.config[name] for trial in result.trials if trial.status == "wrong_result")


@triton.jit
def several(x, noise, steps, order, exact, n, BLOCK: tl.constexpr, OFF: tl.constexpr = ""):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at)
    tl.store(noise + at, tl.rand(7, tl.arange(0, BLOCK)))
    tl.store(steps + at, (value * 100).to(tl.int8) + (BLOCK == 32) + 3 * (OFF == "steps"))
    tl.store(order + tl.program_id(0) * BLOCK + BLOCK - 1 - tl.arange(0, BLOCK), value + (OFF == "order"))
    tl.store(exact + at, value + (OFF == "exact"))


CHECK = {"noise": False, "steps": {"atol": 1}, "order": lambda tensor, config: tensor.sort().values}
SEVERAL = [*blocks(16, 32, 64, 128), *(triton.Config({"BLOCK": 64, "OFF": off}) for off in ("steps", "order", "exact"))]


def several_arguments(device):
    noise, order, exact = (torch.zeros(128, device=device) for _ in range(3))
    steps = torch.zeros(128, dtype=torch.int8, device=device)
    return {
        "x": torch.rand(128, device=device),
        "noise": noise,
        "steps": steps,
        "order": order,
        "exact": exact,
        "n": 128,
    }


@pytest.mark.parametrize("with_expected", [False, True])
@pytest.mark.contract
def test_each_output_is_compared_by_its_own_rule(device, with_expected):
    given = several_arguments(device)
    expected = {"order": given["x"], "steps": (given["x"] * 100).to(torch.int8)} if with_expected else None
    with pytest.warns(smarttune.TuningWarning, match="cannot win"):
        result = smarttune.optimize(several, (), over_n, kwargs=given, configs=SEVERAL, check=CHECK, expected=expected)
    assert rejected(result, "OFF") == ["exact", "order", "steps"]


def test_choose_compares_implementations_by_the_same_rules(device):
    offers = {"first": blocks(16), "second": blocks(32), "third": SEVERAL[5:6]}
    offered = [smarttune.TritonImplementation(name, several, over_n, configs=own) for name, own in offers.items()]
    with pytest.warns(smarttune.TuningWarning, match="third is left out"):
        choice = smarttune.choose(offered, several_arguments(device), check=CHECK)
    assert sorted(choice.times) == ["first", "second"]
    assert "order differs from first's" in choice.skipped["third"]


@pytest.mark.parametrize("check", [False, {"out": False}, {"out": {"rtol": 0.2}}])
def test_an_exemption_clears_an_earlier_verdict_and_ends_with_its_removal(launch_device, searches, check):
    def tune(**options):
        autotuned(configs=with_faults("wrong"), **options)[over_n](*vectors(launch_device))
        return statuses(searches[-1])

    assert tune(check=check) == ["ok"] * 4
    with pytest.warns(smarttune.TuningWarning, match="differs"):
        assert tune() == ["ok", "ok", "ok", "wrong_result"]
    with pytest.warns(smarttune.TuningWarning, match="differs"):
        tune(check={"out": {"rtol": 0.01}})
    assert statuses(tune_double(vectors(launch_device), configs=with_faults("wrong"), check=check)) == ["ok"] * 4


@pytest.mark.parametrize("through", ["optimize", "decorator"])
def test_a_warning_points_at_the_users_line(launch_device, through):
    configs, args = with_faults("wrong"), vectors(launch_device)
    with pytest.warns(smarttune.TuningWarning, match="differs") as caught:
        if through == "optimize":
            smarttune.optimize(double, args, over_n, configs=configs)
        else:
            autotuned(configs=configs)[over_n](*args)
    assert [warning.filename for warning in caught] == [__file__]


def test_install_takes_checks_by_kernel_name(launch_device, searches):
    with smarttune.install(check={"several": CHECK}):
        triton.autotune(SEVERAL[:4], ["n"])(several)[over_n](**several_arguments(launch_device))
        with pytest.warns(smarttune.TuningWarning, match=r"""install\(check={"double": {"out": False}}\)"""):
            doubles(triton.autotune(with_faults("wrong"), ["n"])(double), launch_device)
    assert statuses(searches[0]) == ["ok"] * 4


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ({"put": False}, "check names 'put'"),
        ({"n": False}, "check names 'n'"),
        ({"out": {"tol": 1}}, "must be False"),
        ({"out": {"atol": -1}}, "at least 0"),
        (["out"], "a dict by argument name"),
        ({"out": lambda tensor: tensor}, "must take the tensor and the config"),
    ],
)
def test_a_bad_check_is_explained(check, message):
    with pytest.raises(smarttune.TuningError, match=message):
        tune_double(vectors("cpu"), check=check)


def test_naming_an_input_in_expected_leaves_the_output_checked(device):
    x, out, n = vectors(device)
    with pytest.warns(smarttune.TuningWarning, match="differs"):
        assert rejected(tune_double((x, out, n), configs=with_faults("wrong"), expected={"x": x.clone()})) == [1024]


@triton.jit
def copy_and_scribble(x, out, other, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at))
    if BLOCK == 256:
        tl.store(other + at, 7.0)


def test_a_config_with_the_expected_output_is_still_outvoted_for_changing_another_tensor(device):
    x, out, other = (torch.randn(256, device=device) for _ in range(3))
    with pytest.warns(smarttune.TuningWarning, match="other is not what most configs give"):
        result = smarttune.optimize(
            copy_and_scribble,
            (x, out, other),
            lambda meta: (256 // meta["BLOCK"],),
            configs=blocks(16, 32, 64, 128, 256),
            expected={"out": x},
        )
    assert rejected(result) == [256]


@triton.jit
def partial_sums(x, parts, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = None):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + tl.program_id(1) * n + at, at < n - 40 * (FAULT == "short"), 0.0)
    tl.store(parts + tl.program_id(1) * 16 + tl.program_id(0), tl.sum(value))


@pytest.mark.parametrize("fill", [0.0, float("nan"), 3.0])
@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
@pytest.mark.usefixtures("one_finalist")
def test_partial_sums_of_a_rare_block_size_are_valid_unless_their_total_is_off(device, fill, draw):
    configs = [triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (1, 2, 4, 8)]
    configs += [*blocks(128, 512), triton.Config({"BLOCK": 256, "FAULT": "short"})]
    args = draw(2, 500, device=device), torch.full((2, 16), fill, device=device), 500
    with pytest.warns(smarttune.TuningWarning, match="1 of 7"):
        result = smarttune.optimize(partial_sums, args, lambda meta: (*over_n(meta), 2), configs=configs)
    assert rejected(result) == [256]


@triton.jit
def softmax_backward(y, dy, dx, N: tl.constexpr, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    row, dot = tl.program_id(0) * N, 0.0
    for start in range(0, N, BLOCK):
        at = row + start + tl.arange(0, BLOCK)
        dot += tl.sum(tl.load(y + at) * tl.load(dy + at))
    at = row + tl.arange(0, N)
    tl.store(dx + at, tl.load(y + at) * (tl.load(dy + at) - dot * (1 + FAULT)))


@pytest.mark.parametrize("scale", [None, 1e-7], ids=["cancelling", "small"])
def test_terms_that_cancel_are_no_disagreement_and_small_outputs_are_still_checked(device, scale):
    y = torch.randn(2, 256, device=device).softmax(-1)
    dy = torch.full_like(y, 0.7) if scale is None else scale * torch.rand_like(y)
    configs = [*blocks(16, 32, 64, 256), triton.Config({"BLOCK": 128, "FAULT": 0.05})]
    with pytest.warns(smarttune.TuningWarning, match="1 of 5") as caught:
        result = smarttune.optimize(softmax_backward, (y, dy, torch.empty_like(y), 256), (2,), configs=configs)
    assert (rejected(result), len(caught)) == ([128], 1)


@triton.jit
def product(a, b, c, ERROR: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    result = tl.dot(tl.load(a + at), tl.load(b + at), out_dtype=tl.float64)
    tl.store(c + at, result + result * ERROR)


def test_a_float64_product_is_checked_as_float64(device):
    a, b, c = (torch.randn(16, 16, dtype=torch.float64, device=device) for _ in range(3))
    with pytest.warns(smarttune.TuningWarning, match="wrong results"):
        result = smarttune.optimize(product, (a, b, c), (1,), space={"ERROR": [0.0, 1e-6]}, expected={"c": a @ b})
    assert rejected(result, "ERROR") == [1e-6]


@triton.constexpr_function
def every_third_time():
    shared = __import__("builtins").__dict__
    shared["launches"] = shared.get("launches", -1) + 1
    return shared["launches"] % 3 == 2


@triton.jit
def racy(x, out, ON_GPU: tl.constexpr, RACY: tl.constexpr):
    value = tl.load(x + tl.arange(0, 64))
    if RACY and ON_GPU:
        value += ((tl.extra.cuda.globaltimer() >> 5) % 7 < 3).to(tl.float32)
    elif RACY:
        value += 1.0 * every_third_time()
    tl.store(out + tl.arange(0, 64), value)


@pytest.mark.parametrize("checked", [True, False], ids=["expected", "vote"])
def test_a_config_that_is_only_sometimes_right_cannot_win(device, checked):
    x, out, _ = vectors(device, 64)
    configs = [*(triton.Config({"RACY": 0}, num_warps=warps) for warps in (1, 2, 4)), triton.Config({"RACY": 1})]
    with pytest.warns(smarttune.TuningWarning, match="1 of 4"):
        result = smarttune.optimize(
            racy, (x, out, device == "cuda"), (1,), configs=configs, expected={"out": x} if checked else None
        )
    assert rejected(result, "RACY") == [1]


def test_an_output_that_no_config_repeats_costs_a_warning_and_not_the_search(device):
    x, out, _ = vectors(device, 64)
    with pytest.warns(smarttune.TuningWarning, match="differs from launch to launch with every config"):
        assert statuses(smarttune.optimize(racy, (x, out, device == "cuda"), (1,), space={"RACY": [1]})) == ["ok"]


@triton.jit
def histogram(x, bins, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(bins + at % 4, tl.load(x + at, at < n), at < n)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_atomics_stay_valid(device, dtype):
    n = 1 << 20 if device == "cuda" else 200
    args = torch.randn(n, device=device, dtype=dtype), torch.zeros(4, device=device, dtype=dtype), n
    assert statuses(smarttune.optimize(histogram, args, over_n, space=BLOCKS)) == ["ok"] * 3


@pytest.mark.parametrize("mode", ["tune", "retune"])
def test_a_barred_config_stays_barred_when_the_list_narrows(device, mode, monkeypatch):
    args, configs = vectors(device), with_faults("wrong")
    with pytest.warns(smarttune.TuningWarning):
        tune_double(args, configs=configs)
    monkeypatch.setenv("SMARTTUNE_MODE", mode)
    with pytest.warns(smarttune.TuningWarning, match="1 of 2"):
        assert tune_double(args, configs=configs[2:]).best_config is configs[2]
    with pytest.raises(smarttune.TuningError, match="no config to compare it with"):
        tune_double(args, configs=configs[3:])
