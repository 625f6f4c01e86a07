"""Operations of fla-core and Liger-Kernel, unchanged, each with its inputs and a reference in PyTorch."""

import gc
import importlib
from collections.abc import Callable
from typing import Any

import torch
from triton.runtime import Autotuner

# Runs an operation forward and backward, and gives its output and all gradients.
Call = Callable[[], list[torch.Tensor]]
FLA_SHAPE = (2, 1024, 4, 64)
# The folder in `fla.ops`, the operation, and its naive reference.
FLA_OPERATIONS = {
    "chunk_gated_delta_rule": ("gated_delta_rule", "naive_recurrent_gated_delta_rule"),
    "chunk_gla": ("gla", "naive_recurrent_gla"),
}
OPERATIONS = [*FLA_OPERATIONS, "liger_fused_moe"]
TOKENS, EXPERTS, TOP_K, HIDDEN, WIDTH = 2048, 32, 4, 2048, 768


def fla_calls(name: str, shape: tuple[int, ...] = FLA_SHAPE, device: str = "cuda") -> list[Call]:
    """fla's operation and its reference."""
    folder, reference = FLA_OPERATIONS[name]
    fast = getattr(importlib.import_module(f"fla.ops.{folder}"), name)
    naive = getattr(importlib.import_module(f"fla.ops.{folder}.naive"), reference)
    torch.manual_seed(0)
    q, k, v, gate, upstream = (torch.randn(shape, device=device) for _ in range(5))
    inputs = {"q": torch.nn.functional.normalize(q, dim=-1), "k": torch.nn.functional.normalize(k, dim=-1), "v": v}
    inputs["g"] = torch.nn.functional.logsigmoid(gate) / 16
    if name == "chunk_gated_delta_rule":
        inputs |= {"g": inputs["g"][..., 0], "beta": gate[..., 1].sigmoid()}
    inputs = {each: tensor.bfloat16().contiguous().requires_grad_() for each, tensor in inputs.items()}
    upstream = upstream.bfloat16()

    def call(function: Callable[..., Any], names: dict[str, str]) -> list[Any]:
        out = function(**{names.get(each, each): tensor for each, tensor in inputs.items()})[0]
        return [out, *torch.autograd.grad(out, list(inputs.values()), upstream.to(out.dtype))]

    return [lambda: call(fast, {}), lambda: call(naive, {"g": "gk"} if name == "chunk_gla" else {})]


def moe_calls(device: str = "cuda") -> list[Call]:
    """Liger's fused MoE and the same in PyTorch."""
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    torch.manual_seed(0)
    x, upstream = (torch.randn(TOKENS, HIDDEN, device=device).bfloat16() for _ in range(2))
    up = (torch.randn(EXPERTS, 2 * WIDTH, HIDDEN, device=device) / HIDDEN**0.5).bfloat16()
    down = (torch.randn(EXPERTS, HIDDEN, WIDTH, device=device) / WIDTH**0.5).bfloat16()
    scores, chosen = torch.randn(TOKENS, EXPERTS, device=device).topk(TOP_K)
    weights, chosen = scores.softmax(-1).bfloat16(), chosen.int()
    inputs = [each.requires_grad_() for each in (x, up, down, weights)]

    def naive() -> torch.Tensor:
        out = torch.zeros(x.shape, device=device)
        for expert in range(EXPERTS):
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            gate, value = (x[rows].float() @ up[expert].float().T).chunk(2, dim=-1)
            result = (torch.nn.functional.silu(gate) * value) @ down[expert].float().T
            out = out.index_add(0, rows, result * weights[rows, places, None].float())
        return out

    def with_gradients(out: torch.Tensor) -> list[torch.Tensor]:
        return [out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype))]

    return [
        lambda: with_gradients(LigerFusedMoEFunction.apply(x, up, down, chosen, weights)),
        lambda: with_gradients(naive()),
    ]


def make_calls(name: str) -> list[Call]:
    """The operation and its reference."""
    return fla_calls(name) if name in FLA_OPERATIONS else moe_calls()


def tuners() -> list[Any]:
    """Every `triton.autotune` of the libraries that have been imported."""
    return [each for each in gc.get_objects() if issubclass(type(each), Autotuner)]
