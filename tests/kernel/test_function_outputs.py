"""What a function returns and writes, and the arguments and state that it gets."""

import dataclasses

import pytest
import torch

import smarttune
from smarttune import TuningError, TuningWarning
from tests.kernel.parts import BLOCKS, double, doubled, faulty, over_n, statuses


def with_faults(*faults):
    return [*({"BLOCK": size} for size in BLOCKS["BLOCK"]), *({"BLOCK": 1024, "FAULT": fault} for fault in faults)]


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.contract
def test_wrong_results_cannot_win_though_fresh_memory_holds_the_right_ones(device, checked):
    x = torch.randn(200, device=device)
    configs = [*with_faults("wrong", "one wrong", "skips", "overruns"), *({"BLOCK": size} for size in (32, 512, 1024))]
    with pytest.warns(TuningWarning, match="3 of 10 configs"):
        result = smarttune.optimize(doubled, (x,), configs=configs, expected={"return": 2 * x} if checked else None)
    assert statuses(result) == ["launch_error"] + ["ok"] * 6 + ["wrong_result"] * 3
    assert "past the end of the tensor that double gets as out" in faulty(result)["overruns"].error
    assert faulty(result)["skips"].error.startswith("return is not")


def test_a_config_that_adds_to_uninitialised_memory_is_wrong(device):
    def summed(x, *, CLEARS):
        return (torch.zeros_like if CLEARS else torch.empty_like)(x).add_(x)

    x = torch.randn(100, device=device)
    with pytest.warns(TuningWarning, match="wrong results"):
        result = smarttune.optimize(summed, (x,), space={"CLEARS": [False, True]}, expected={"return": x})
    assert result.best_config == {"CLEARS": True}


@pytest.mark.parametrize("through_torch", [False, True])
def test_an_argument_that_already_holds_the_answer_hides_no_fault(device, through_torch):
    def into(x, out, *, BLOCK, FAULT=None):
        if through_torch:
            torch.mul(x[: len(x) - 8 * bool(FAULT)], 2, out=out[: len(x) - 8 * bool(FAULT)])
        else:
            double[over_n](x, out, len(x), BLOCK=BLOCK, FAULT=FAULT)
        x.abs_()

    x = torch.rand(200, device=device)
    with pytest.warns(TuningWarning, match="1 of 4 configs"):
        result = smarttune.optimize(into, (x, 2 * x), configs=with_faults("skips"))
    assert faulty(result)["skips"].error.startswith("out is not")


def test_an_input_that_is_rewritten_unchanged_is_not_taken_for_a_stale_output():
    def normalised(x, *, BLOCK):
        assert x.clamp_(max=10).sum().item() > 0
        return doubled(x, BLOCK=BLOCK)

    x = torch.ones(100)
    assert statuses(smarttune.optimize(normalised, (x,), space=BLOCKS, expected={"return": 2 * x})) == ["ok"] * 3


def test_every_part_of_a_result_is_compared_by_value_shape_and_dtype(device):
    def parts(x, *, BLOCK, FAULT=None):
        y = doubled(x, BLOCK=BLOCK).view(4, 25)
        y = {"shape": y.view(25, 4), "dtype": y.double()}.get(FAULT, y)
        return (
            None if FAULT == "nothing" else (y, {"count": 7 + (FAULT == "number"), "scratch": torch.full((BLOCK,), 1)})
        )

    x, configs = torch.randn(100, device=device), with_faults("shape", "dtype", "number", "nothing")
    configs += [{"BLOCK": size} for size in (16, 32, 512, 1024)]
    with pytest.warns(TuningWarning, match="4 of 11 configs"):
        result = smarttune.optimize(parts, (x,), configs=configs, check={"return[1]['scratch']": False})
    errors = {fault: trial.error for fault, trial in faulty(result).items()}
    assert "float32[25, 4] on one side and float32[4, 25] on the other" in errors["shape"]
    assert "float32[4, 25] on one side and float64[4, 25] on the other" in errors["dtype"]
    assert errors["number"].startswith("return[1]['count'] is not")
    assert "missing on the other" in errors["nothing"]

    expected = {"return": ((2 * x).view(4, 25).half(), {"count": 7})}
    check = {"return[0]": {"atol": 0.01}, "return[1]['scratch']": False}
    with pytest.warns(TuningWarning, match="3 of 4 configs"):
        result = smarttune.optimize(
            parts,
            (x[:],),
            kwargs={"BLOCK": 128},
            space={"FAULT": [None, "shape", "number", "nothing"]},
            expected=expected,
            check=check,
        )
    assert result.best_config == {"FAULT": None}
    assert "it is float32[25, 4], and not of shape [4, 25]" in faulty(result)["shape"].error


@pytest.mark.parametrize("checked", [True, False])
def test_a_check_function_compares_results_that_are_padded_by_the_config(device, checked):
    def padded(x, *, BLOCK, FAULT=None):
        return torch.nn.functional.pad(doubled(x, BLOCK=BLOCK, FAULT=FAULT), (0, -len(x) % BLOCK))

    x, check = torch.rand(300, device=device), {"return": lambda values, config: values[:300]}
    with pytest.warns(TuningWarning, match="1 of 4 configs"):
        result = smarttune.optimize(
            padded, (x,), configs=with_faults("wrong"), check=check, expected={"return": 2 * x} if checked else None
        )
    assert statuses(result) == ["ok"] * 3 + ["wrong_result"] and faulty(result)["wrong"].status == "wrong_result"


def test_a_result_of_another_shape_than_expected_is_explained():
    with pytest.raises(TuningError, match=r"it is float32\[4\], and not of shape \[5\]"):
        smarttune.optimize(doubled, (torch.ones(4),), space={"BLOCK": [64]}, expected={"return": torch.ones(5)})


@dataclasses.dataclass
class State:
    total: torch.Tensor
    scale: float


def test_tensors_in_objects_and_closures_are_copied_checked_and_reset_for_each_call(device):
    layer, counter = torch.nn.Linear(8, 8, device=device), torch.zeros(1, device=device)
    layer.weight.tag = 3

    def step(xs, state, lengths, *, BLOCK, FAULT=None):
        x = xs["both"].pop()
        assert x.stride() == (2,) and layer.weight.tag == 3 and isinstance(layer.weight, torch.nn.Parameter)
        counter.add_(1)
        state.total += state.scale * doubled(x.contiguous(), BLOCK=BLOCK, FAULT=FAULT) * counter * lengths.sum().item()
        return layer(x)

    x, state = torch.randn(16, device=device)[::2], State(torch.ones(8, device=device), 0.5)
    args, expected = ({"both": [x, x]}, state, torch.tensor([1, 2])), {"state.total": 1 + 3 * x, "return": layer(x)}
    with pytest.warns(TuningWarning, match="state.total is not as expected"):
        result = smarttune.optimize(step, args, configs=with_faults("wrong"), expected=expected)
    assert statuses(result) == ["ok"] * 3 + ["wrong_result"]
    assert state.total.eq(1).all() and not counter.any() and len(args[0]["both"]) == 2


@pytest.mark.contract
def test_a_backward_pass_is_compiled_ahead_and_its_gradients_are_checked(device):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, config):
            ctx.config = config
            return doubled(x, BLOCK=64)

        @staticmethod
        def backward(ctx, gradient):
            return doubled(gradient.contiguous(), **ctx.config), None

    def train(x, **config):
        Doubling.apply(x, config).sum().backward()

    x = torch.randn(100, device=device, requires_grad=True)
    with pytest.warns(TuningWarning, match="x.grad is not as expected"):
        result = smarttune.optimize(
            train, (x,), configs=with_faults("wrong"), expected={"x.grad": torch.full((100,), 2.0)}
        )
    assert statuses(result) == ["ok"] * 3 + ["wrong_result"] and x.grad is None
    assert result.timed_by == ("CUDA graph" if device == "cuda" else "wall clock")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.contract
def test_the_function_gets_the_callers_torch_modes_and_the_same_random_numbers(device, mode):
    is_inference = mode is torch.inference_mode

    def noisy(x, *, BLOCK):
        assert not torch.is_grad_enabled() and torch.is_inference_mode_enabled() == is_inference
        assert (x[None] @ x[:, None]).dtype == torch.bfloat16 and torch.empty(1).device == x.device
        return doubled(x + torch.rand(len(x)), BLOCK=BLOCK)

    with mode(), torch.autocast(device, torch.bfloat16), torch.device(device):
        result = smarttune.optimize(noisy, (torch.randn(100),), space=BLOCKS)
    assert statuses(result) == ["ok"] * 3
