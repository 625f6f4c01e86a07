"""Two kernels that do next to nothing, for timing the host: one with 5 parameters, and one with 33."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def few(x, out, n, scale, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, scale * tl.load(x + at, at < n), at < n)


@triton.jit
def many(  # type: ignore[no-untyped-def]
    x, out, n, scale, q, k, v, gate, weight, bias, lengths, mask, dropout, heads, width, window,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row, out_batch, out_head, out_row,
    CAUSAL: tl.constexpr, ACTIVATION: tl.constexpr, HEAD_SIZE: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    few(x, out, n, scale, BLOCK)


def few_arguments(n: int, device: str) -> dict[str, Any]:
    """In the kernel's order, without `BLOCK`."""
    return {"x": torch.randn(n, device=device), "out": torch.zeros(n, device=device), "n": n, "scale": 2.0}


def many_arguments(n: int, device: str) -> dict[str, Any]:
    """Nine tensors, sixteen integers, and some of every other kind."""
    given = few_arguments(n, device)
    given |= {name: torch.randn(n, 4, device=device).half() for name in ("q", "k", "v", "gate")}
    given |= {name: torch.nn.Parameter(torch.randn(64, device=device)) for name in ("weight", "bias")}
    given |= {"lengths": torch.ones(4, device=device).int(), "mask": None, "dropout": 0.1}
    given |= {"heads": 8, "width": 64, "window": -1}
    for name in ("q", "k", "v", "out"):
        given |= {f"{name}_batch": 512 * n, f"{name}_head": 64 * n, f"{name}_row": 64}
    return given | {"CAUSAL": True, "ACTIVATION": "silu", "HEAD_SIZE": 64, "EVEN": True}
