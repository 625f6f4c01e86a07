"""Example kernels, written as a user would bring them. Five of them are behind the recorded landscapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from models.kernels import cross_entropy, rmsnorm
from smarttune.demo.matmul import grid as matmul_grid
from smarttune.demo.matmul import matmul


@dataclass(frozen=True)
class Launch:
    """One call of a kernel: `kernel[grid](*args, **fixed, **config)` writes `out`."""

    args: tuple[Any, ...]
    grid: Callable[[dict[str, Any]], tuple[int, ...]]
    out: torch.Tensor
    expected: Callable[[], torch.Tensor]
    fixed: dict[str, Any]

    def expectation(self, kernel: Any) -> dict[str, torch.Tensor]:
        """As `expected=` takes it."""
        return {kernel.arg_names[[arg is self.out for arg in self.args].index(True)]: self.expected()}


def check_output(launch: Launch) -> None:
    torch.testing.assert_close(launch.out, launch.expected(), rtol=2e-2, atol=0.02 * float(launch.out.float().std()))


@dataclass(frozen=True)
class Problem:
    kernel: Any
    space: dict[str, list[Any]]
    shapes: Sequence[tuple[int, ...]]
    launch: Callable[[tuple[int, ...], str], Launch]
    allowed: Callable[[dict[str, int]], bool] = lambda config: True


def powers(low: int, high: int) -> list[int]:
    return [1 << i for i in range(low.bit_length() - 1, high.bit_length())]


def launch_matmul(shape: tuple[int, ...], device: str) -> Launch:
    m, n, k = shape
    a, b, c = (torch.randn(s, device=device, dtype=torch.float16) for s in ((m, k), (k, n), (m, n)))
    return Launch((a, b, c, m, n, k), matmul_grid, c, lambda: a @ b, {})


@triton.jit
def attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    S: int,
    scale: float,
    D: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1) * S * D
    rows = first + tl.arange(0, BLOCK_M)[:, None]
    dims = tl.arange(0, D)
    query = tl.load(q + head + rows * D + dims[None, :], rows < S, 0.0)
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, D), tl.float32)
    end = tl.minimum(first + BLOCK_M, S) if CAUSAL else S
    for start in range(0, end, BLOCK_N):
        cols = start + tl.arange(0, BLOCK_N)
        keys = tl.load(k + head + cols[None, :] * D + dims[:, None], cols[None, :] < S, 0.0)
        visible = cols[None, :] <= rows if CAUSAL else cols[None, :] < S
        scores = tl.where(visible, tl.dot(query, keys) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        values = tl.load(v + head + cols[:, None] * D + dims[None, :], cols[:, None] < S, 0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * shrink[:, None])
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak
    tl.store(out + head + rows * D + dims[None, :], (acc / total[:, None]).to(out.dtype.element_ty), rows < S)


def launch_attention(shape: tuple[int, ...], device: str, dim: int = 64, causal: bool = True) -> Launch:
    heads, length = shape
    q, k, v, out = (torch.randn(1, heads, length, dim, device=device, dtype=torch.float16) for _ in range(4))
    return Launch(
        (q, k, v, out, length, 1.44269504 * dim**-0.5),
        lambda meta: (triton.cdiv(length, meta["BLOCK_M"]), heads),
        out,
        lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal),
        {"D": dim, "CAUSAL": causal},
    )


@triton.jit
def layernorm(
    x: tl.tensor, w: tl.tensor, b: tl.tensor, out: tl.tensor, M: int, N: int, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)[None, :]
        tile = tl.load(x + rows * N + cols, (rows < M) & (cols < N), 0.0).to(tl.float32)
        total += tile
        squares += tile * tile
    mean = tl.sum(total, 1)[:, None] / N
    scale = tl.rsqrt(tl.sum(squares, 1)[:, None] / N - mean * mean + 1e-5)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)[None, :]
        inside = (rows < M) & (cols < N)
        tile = tl.load(x + rows * N + cols, inside, 0.0).to(tl.float32)
        result = (tile - mean) * scale * tl.load(w + cols, cols < N) + tl.load(b + cols, cols < N)
        tl.store(out + rows * N + cols, result.to(out.dtype.element_ty), inside)


def row_grid(m: int) -> Callable[[dict[str, Any]], tuple[int, ...]]:
    return lambda meta: (triton.cdiv(m, meta["ROWS"]),)


def launch_layernorm(shape: tuple[int, ...], device: str) -> Launch:
    m, n = shape
    x, w, b, out = (torch.randn(s, device=device, dtype=torch.float16) for s in (shape, n, n, shape))
    return Launch((x, w, b, out, m, n), row_grid(m), out, lambda: torch.nn.functional.layer_norm(x, (n,), w, b), {})


@triton.jit
def softmax(x: tl.tensor, out: tl.tensor, M: int, N: int, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    peak = tl.full((ROWS, 1), -1e30, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)[None, :]
        tile = tl.load(x + rows * N + cols, (rows < M) & (cols < N), float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(tile, 1)[:, None])
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(tile - new_peak), 1)[:, None]
        peak = new_peak
    for start in range(0, N, BLOCK):
        cols = start + tl.arange(0, BLOCK)[None, :]
        inside = (rows < M) & (cols < N)
        tile = tl.load(x + rows * N + cols, inside, 0.0).to(tl.float32)
        tl.store(out + rows * N + cols, (tl.exp(tile - peak) / total).to(out.dtype.element_ty), inside)


def launch_softmax(shape: tuple[int, ...], device: str) -> Launch:
    x, out = (torch.randn(shape, device=device, dtype=torch.bfloat16) for _ in range(2))
    return Launch((x, out, *shape), row_grid(shape[0]), out, lambda: x.softmax(1), {})


@triton.jit
def column_sum(x: tl.tensor, out: tl.tensor, M: int, N: int, XBLOCK: tl.constexpr, RBLOCK: tl.constexpr) -> None:
    cols = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    acc = tl.zeros((XBLOCK, RBLOCK), tl.float32)
    for start in range(0, M, RBLOCK):
        rows = start + tl.arange(0, RBLOCK)[None, :]
        acc += tl.load(x + rows * N + cols[:, None], (rows < M) & (cols[:, None] < N), 0.0)
    tl.store(out + cols, tl.sum(acc, 1), cols < N)


def launch_column_sum(shape: tuple[int, ...], device: str) -> Launch:
    m, n = shape
    x, out = torch.randn(shape, device=device), torch.empty(n, device=device)
    return Launch((x, out, m, n), lambda meta: (triton.cdiv(n, meta["XBLOCK"]),), out, lambda: x.sum(0), {})


def launch_rmsnorm(shape: tuple[int, ...], device: str) -> Launch:
    m, n = shape
    x, weight, out = (torch.randn(s, device=device, dtype=torch.float16) for s in (shape, n, shape))

    def expected() -> torch.Tensor:
        return torch.nn.functional.rms_norm(x.float(), (n,), weight.float(), 1e-6).half()

    return Launch((x, weight, out, m, n), lambda meta: (triton.cdiv(m, meta["TOKENS"]),), out, expected, {})


def launch_cross_entropy(shape: tuple[int, ...], device: str) -> Launch:
    """The kernel also overwrites the logits with their softmax, as fused losses do."""
    m, n = shape
    logits, labels = torch.randn(shape, device=device), torch.randint(n, (m,), device=device)
    loss, expected = torch.zeros(m, device=device), torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return Launch((logits, labels, loss, n), lambda meta: (m,), loss, lambda: expected, {})


@triton.jit
def scale(x: tl.tensor, out: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


ATTENTION_SPACE = {
    "BLOCK_M": powers(16, 256),
    "BLOCK_N": powers(16, 256),
    "num_warps": powers(2, 16),
    "num_stages": [1, 2, 3, 4],
}
ROW_SPACE = {"ROWS": powers(1, 32), "BLOCK": powers(16, 8192), "num_warps": powers(1, 16)}
ROW_SHAPES: list[tuple[int, ...]] = [(16, 16), (32768, 256), (4096, 1024), (4096, 4096), (1024, 32768)]


def row_tile_fits(config: dict[str, int]) -> bool:
    return config["ROWS"] * config["BLOCK"] <= 65536


PROBLEMS = {
    "matmul": Problem(
        matmul,
        {
            "BLOCK_M": powers(16, 256),
            "BLOCK_N": powers(16, 256),
            "BLOCK_K": powers(16, 256),
            "num_warps": powers(2, 8),
            "num_stages": [2, 3, 4, 5],
        },
        [
            (16, 16, 16),
            (512, 512, 512),
            (1024, 1024, 1024),
            (2048, 2048, 2048),
            (4096, 4096, 4096),
            (16, 4096, 4096),
            (8192, 1024, 256),
        ],
        launch_matmul,
    ),
    "attention": Problem(attention, ATTENTION_SPACE, [(64, 256), (32, 1024), (16, 4096)], launch_attention),
    "layernorm": Problem(layernorm, ROW_SPACE, ROW_SHAPES, launch_layernorm, row_tile_fits),
    "softmax": Problem(softmax, ROW_SPACE, ROW_SHAPES, launch_softmax, row_tile_fits),
    "rmsnorm": Problem(
        rmsnorm,
        {"TOKENS": powers(1, 32), "WIDTH": powers(16, 2048), "num_warps": powers(1, 16)},
        ROW_SHAPES,
        launch_rmsnorm,
    ),
    "cross_entropy": Problem(
        cross_entropy, {"SPAN": powers(16, 8192), "num_warps": powers(1, 16)}, ROW_SHAPES, launch_cross_entropy
    ),
    "column_sum": Problem(
        column_sum,
        {"XBLOCK": powers(1, 256), "RBLOCK": powers(8, 2048), "num_warps": powers(1, 16)},
        [(16, 16), (4096, 4096), (32768, 768), (512, 32768)],
        launch_column_sum,
        lambda config: config["XBLOCK"] * config["RBLOCK"] <= 65536,
    ),
}
