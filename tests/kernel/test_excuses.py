"""A difference between outputs is excused only on evidence that a wrong config cannot give too."""

import math

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.bench.compare import Operands, limits_for
from smarttune.bench.interpreter import Interpreter
from tests.kernel.parts import blocks, over_n, statuses


def rejected(result, name="BLOCK"):
    return sorted(trial.config[name] for trial in result.trials if trial.status == "wrong_result")


@triton.jit
def normalise(x, gate, out, N, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """A block that is narrower than the row is wrong, but gives the row the same total."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * N + column, column < N
    value = tl.load(x + at, inside, 0.0)
    value = value / tl.sum(value) if KIND == "shares" else value - tl.sum(value) / tl.minimum(N, BLOCK)
    tl.store(out + at, value * tl.load(gate + tl.program_id(0)), inside)


@pytest.mark.parametrize("kind", ["shares", "centred"])
def test_a_normalised_output_is_no_partial_sum(device, kind):
    x, gate = torch.rand(3, 50, device=device), torch.rand(3, device=device) + 1
    with pytest.warns(smarttune.TuningWarning, match="1 of 4"):
        result = smarttune.optimize(
            normalise, (x, gate, torch.zeros_like(x), 50, kind), (3,), configs=blocks(32, 64, 128, 256)
        )
    assert rejected(result) == [32]


@triton.jit
def partial_products(x, y, parts, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kind = parts.dtype.element_ty
    tl.store(
        parts + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0).to(kind) * tl.load(y + at, at < n, 0).to(kind))
    )


@pytest.mark.parametrize(("given", "summed"), [(torch.bfloat16, torch.float32), (torch.int32, torch.int32)])
def test_true_partial_sums_pass(device, given, summed):
    x, y = (9 * torch.randn(2, 500, device=device)).to(given)
    args = x.clone(), y.clone(), torch.zeros(16, dtype=summed, device=device), 500
    assert statuses(smarttune.optimize(partial_products, args, over_n, configs=blocks(32, 64, 512))) == ["ok"] * 3


@triton.jit
def row_statistics(x, half, sums, N, BLOCK: tl.constexpr, CHUNK: tl.constexpr = 0):
    """`half` is computed in 16 bits. `sums` is not, unless chunks of it are rounded."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * N + column, column < N
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    whole = tl.program_id(0) * N + tl.arange(0, 256)
    tl.store(half + whole, tl.load(x + whole, tl.arange(0, 256) < N) / 3, tl.arange(0, 256) < N)
    if CHUNK:
        value = tl.sum(tl.reshape(value, (BLOCK // CHUNK, CHUNK)), 1).to(half.dtype.element_ty).to(tl.float32)
    tl.store(sums + tl.program_id(0), tl.sum(value))


def statistics_arguments(device, dtype=torch.bfloat16):
    x = (torch.rand(4, 129, device=device) + 1).to(dtype)
    return x, torch.empty_like(x), torch.zeros(4, device=device), 129


@pytest.mark.parametrize("reference", [None, torch.float32, torch.bfloat16], ids=["vote", "exact", "rounded"])
def test_bfloat16_that_is_only_read_or_goes_elsewhere_leaves_a_float32_output_tight(device, reference):
    args = statistics_arguments(device)
    expected = reference and {"sums": args[0].float().sum(1).to(reference).float()}
    with pytest.warns(smarttune.TuningWarning, match="1 of 4"):
        result = smarttune.optimize(row_statistics, args, (4,), configs=blocks(128, 256, 512, 1024), expected=expected)
    assert rejected(result) == [128]


def test_expected_finds_a_small_error_that_most_configs_share(device):
    args = statistics_arguments(device)
    configs = [*(triton.Config({"BLOCK": 128}, num_warps=warps) for warps in (1, 2, 4)), *blocks(256)]
    with pytest.warns(smarttune.TuningWarning, match="3 of 4"):
        result = smarttune.optimize(
            row_statistics, args, (4,), configs=configs, expected={"sums": args[0].float().sum(1)}
        )
    assert result.best_config is configs[-1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_on_the_way_to_a_float32_output_is_allowed_for(device, dtype):
    space = {"BLOCK": [256], "CHUNK": [0, 4, 32, 256]}
    result = smarttune.optimize(row_statistics, statistics_arguments(device, dtype), (4,), space=space)
    assert statuses(result) == ["ok"] * 4


def chunked_sum(x, scale, *, CHUNK, ROUNDS=False, KEEPS=None):
    parts = [part.sum(1) if ROUNDS else part.float().sum(1) for part in x[:, :KEEPS].split(CHUNK, 1)]
    return sum(part.float() for part in parts) * (scale * 2), x * 3


def test_a_functions_tolerance_follows_what_each_result_was_rounded_to(device):
    args = statistics_arguments(device)[0], torch.tensor(1.5, dtype=torch.bfloat16, device=device)
    configs = [{"CHUNK": 16}, {"CHUNK": 32}, {"CHUNK": 64}, {"CHUNK": 50, "ROUNDS": True}, {"CHUNK": 8, "KEEPS": 128}]
    with pytest.warns(smarttune.TuningWarning, match="1 of 5"):
        result = smarttune.optimize(chunked_sum, args, configs=configs, baseline=configs[0])
    assert rejected(result, "CHUNK") == [8]


def test_a_bfloat16_scalar_does_not_excuse_an_error_that_every_config_has(device):
    def weighted_sum(x, weight, *, BLOCK):
        return x[:, :BLOCK].sum(1) * weight

    x, weight = torch.rand(4, 129, device=device) + 1, torch.tensor([2.0], dtype=torch.bfloat16, device=device)
    with pytest.raises(smarttune.TuningError, match="return is not as expected"):
        smarttune.optimize(weighted_sum, (x, weight), space={"BLOCK": [127, 128]}, expected={"return": 2 * x.sum(1)})


def two_layers(x, first, second, kind, *, CHUNK, FAULT=1.0):
    """The hidden values are quantised with a scale for each token, after sums whose rounding depends on the config."""
    pairs = zip(x.split(CHUNK, 1), first.split(CHUNK), strict=True)
    hidden = sum((a @ b).half().float() for a, b in pairs).bfloat16().float() ** 3
    scale = hidden.abs().amax(1, keepdim=True) / 127
    quantised = (hidden / scale).round().to(kind) if kind == torch.int8 else (hidden / scale).to(kind)
    out = (quantised.float() @ second * scale).bfloat16()
    out[-8:] *= FAULT
    return out


@pytest.mark.parametrize("kind", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2])
def test_requantisation_is_allowed_for_and_a_wrong_tile_is_still_found(device, kind):
    tensors = [torch.randn(shape, device=device) for shape in ((512, 128), (128, 64), (64, 32))]
    configs = [{"CHUNK": 128}, {"CHUNK": 16}, {"CHUNK": 32}, {"CHUNK": 64, "FAULT": 0.0}]
    with pytest.warns(smarttune.TuningWarning, match="1 of 4"):
        result = smarttune.optimize(two_layers, (*tensors, kind), configs=configs, baseline=configs[0], top_k=1)
    assert rejected(result, "CHUNK") == [64]


@triton.jit
def quantise(x, out, NUDGE: tl.constexpr):
    at = tl.arange(0, 4096)
    tl.store(out + at, tl.floor(tl.load(x + at) * 127 + NUDGE).to(tl.int8))


def test_a_few_quantised_values_may_round_the_other_way_but_truncation_is_wrong(device):
    args = torch.rand(4096, device=device), torch.zeros(4096, dtype=torch.int8, device=device)
    with pytest.warns(smarttune.TuningWarning, match="1 of 3"):
        result = smarttune.optimize(quantise, args, (1,), space={"NUDGE": [0.502, 0.0]}, baseline={"NUDGE": 0.5})
    assert rejected(result, "NUDGE") == [0.0]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_in_every_fp8_format_nan_and_infinity_agree_only_with_themselves(name):
    device, codes = Interpreter(can_abandon=False), torch.tensor([0, 0x7B, 0x7C, 0x7E, 0x7F, 0x80, 0xFC, 0xFF])
    codes = codes.to(torch.uint8)
    values = codes.view(getattr(torch, name)).double().tolist()
    for ours, x in enumerate(values):
        for theirs, y in enumerate(values if not math.isfinite(x) else ()):
            operands = Operands(codes.data_ptr() + ours, codes.data_ptr() + theirs, codes.data_ptr())
            fault = device.comparer.compare(operands, 1, name, limits_for(name, ())).fault
            assert (fault is None) == (x == y or (math.isnan(x) and math.isnan(y))), (x, y)
    device.close()
