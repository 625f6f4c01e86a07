"""The kernels whose compile times train the prior, beside the five of the recorded landscapes.

They are only compiled, so each comes with the types of its arguments and no tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import triton
import triton.language as tl


@triton.jit
def gemm(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: int,
    N: int,
    K: int,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    i, j = tl.swizzle2d(tl.program_id(0), tl.program_id(1), tl.num_programs(0), tl.num_programs(1), GROUP)
    rows, cols, ks = i * TILE_M + tl.arange(0, TILE_M), j * TILE_N + tl.arange(0, TILE_N), tl.arange(0, TILE_K)
    left, right = a + (rows % M)[:, None] * K + ks[None, :], b + ks[:, None] * N + (cols % N)[None, :]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for done in range(0, K, TILE_K):
        x, y = tl.load(left, ks[None, :] < K - done, 0.0), tl.load(right, ks[:, None] < K - done, 0.0)
        total = tl.dot(x, y, total, input_precision=PRECISION)
        left, right = left + TILE_K, right + TILE_K * N
    tl.store(c + rows[:, None] * N + cols[None, :], total, (rows[:, None] < M) & (cols[None, :] < N))


@triton.jit
def gated_mlp(
    x: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    N: int,
    K: int,
    BT: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BT + tl.arange(0, BT)[:, None]
    cols = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    gated, raised = tl.zeros((BT, BN), tl.float32), tl.zeros((BT, BN), tl.float32)
    for start in range(0, K, BK):
        ks = start + tl.arange(0, BK)
        tile = tl.load(x + rows * K + ks[None, :])
        gated = tl.dot(tile, tl.load(gate + cols * K + ks[:, None]), gated)
        raised = tl.dot(tile, tl.load(up + cols * K + ks[:, None]), raised)
    tl.store(out + rows * N + cols, gated * tl.sigmoid(gated) * raised)


@triton.jit
def chunk_state(
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    states: tl.tensor,
    T: int,
    D: int,
    CHUNK: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    keys, values = tl.program_id(0) * BK + tl.arange(0, BK), tl.program_id(1) * BV + tl.arange(0, BV)
    state = tl.zeros((BK, BV), tl.float32)
    for chunk in range(tl.cdiv(T, CHUNK)):
        tl.store(states + chunk * D * D + keys[:, None] * D + values[None, :], state)
        times = chunk * CHUNK + tl.arange(0, CHUNK)
        logs = tl.load(decay + times, times < T, 0.0)
        key = tl.load(k + times[None, :] * D + keys[:, None], times[None, :] < T, 0.0)
        value = tl.load(v + times[:, None] * D + values[None, :], times[:, None] < T, 0.0)
        faded = value * tl.exp(tl.sum(logs) - tl.cumsum(logs))[:, None]
        state = tl.dot(key, faded.to(key.dtype), state * tl.exp(tl.sum(logs)))


@triton.jit
def rmsnorm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, M: int, N: int, TOKENS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    squares = tl.zeros((TOKENS, WIDTH), tl.float32)
    for start in range(0, N, WIDTH):
        cols = start + tl.arange(0, WIDTH)[None, :]
        tile = tl.load(x + rows * N + cols, (rows < M) & (cols < N), 0.0).to(tl.float32)
        squares += tile * tile
    scale = tl.rsqrt(tl.sum(squares, 1) / N + 1e-6)[:, None]
    for start in range(0, N, WIDTH):
        cols = start + tl.arange(0, WIDTH)[None, :]
        inside = (rows < M) & (cols < N)
        tile = tl.load(x + rows * N + cols, inside) * scale * tl.load(weight + cols, cols < N)
        tl.store(out + rows * N + cols, tile, inside)


@triton.jit
def cross_entropy(logits: tl.tensor, labels: tl.tensor, loss: tl.tensor, V: int, SPAN: tl.constexpr) -> None:
    row = logits + tl.program_id(0) * V
    peak, total = float("-inf"), 0.0
    for start in range(0, V, SPAN):
        cols = start + tl.arange(0, SPAN)
        tile = tl.load(row + cols, cols < V, float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(tile))
        total, peak = total * tl.exp(peak - higher) + tl.sum(tl.exp(tile - higher)), higher
    tl.store(loss + tl.program_id(0), peak + tl.log(total) - tl.load(row + tl.load(labels + tl.program_id(0))))
    for start in range(0, V, SPAN):
        cols = start + tl.arange(0, SPAN)
        tl.store(row + cols, tl.exp(tl.load(row + cols, cols < V).to(tl.float32) - peak) / total, cols < V)


@triton.jit
def gelu(x: tl.tensor, out: tl.tensor, count: int, ELEMENTS: tl.constexpr) -> None:
    at = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    value = tl.load(x + at, at < count).to(tl.float32)
    tl.store(out + at, 0.5 * value * (1 + tl.erf(value * 0.70710678)), at < count)


@triton.jit
def transpose(x: tl.tensor, out: tl.tensor, M: int, N: int, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> None:
    rows = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    cols = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (rows < M) & (cols < N)
    tl.store(out + cols * M + rows, tl.load(x + rows * N + cols, inside), inside)


@triton.jit
def running_sum(x: tl.tensor, out: tl.tensor, T: int, D: int, STEPS: tl.constexpr, LANES: tl.constexpr) -> None:
    lanes = tl.program_id(0) * LANES + tl.arange(0, LANES)[None, :]
    carry = tl.zeros((1, LANES), tl.float32)
    for start in range(0, T, STEPS):
        times = start + tl.arange(0, STEPS)[:, None]
        tile = tl.load(x + times * D + lanes, times < T, 0.0)
        tl.store(out + times * D + lanes, carry + tl.cumsum(tile, 0), times < T)
        carry += tl.sum(tile, 0)[None, :]


@dataclass(frozen=True)
class Recipe:
    kernel: Any
    # The dtypes of the tensors, which come first. Every other run-time argument is a size.
    tensors: tuple[str, ...]
    space: dict[str, list[int]]
    fixed: dict[str, Any] = field(default_factory=dict)
    allowed: Callable[[dict[str, int]], bool] = lambda config: True
    target: str = "sm_90"


def powers(low: int, high: int) -> list[int]:
    return [1 << exponent for exponent in range(low.bit_length() - 1, high.bit_length())]


def area_at_most(first: str, second: str, limit: int) -> Callable[[dict[str, int]], bool]:
    return lambda config: config[first] * config[second] <= limit


WARPS = {"num_warps": powers(1, 16)}
PIPELINED = {"num_warps": powers(2, 8), "num_stages": [1, 2, 3, 4]}
GEMM = {"TILE_M": powers(16, 256), "TILE_N": powers(16, 256), "TILE_K": powers(16, 128), "GROUP": [1, 4, 8]}
NORM = {"TOKENS": powers(1, 16), "WIDTH": powers(64, 16384), **WARPS}
NORM_FITS = area_at_most("TOKENS", "WIDTH", 65536)
SMALL_GEMM = {"TILE_M": powers(16, 128), "TILE_N": powers(16, 128), "TILE_K": powers(16, 64)}

RECIPES = {
    "matmul_fp32": Recipe(gemm, ("float32",) * 3, GEMM | PIPELINED, {"PRECISION": "tf32"}),
    "matmul_ieee": Recipe(gemm, ("float32",) * 3, SMALL_GEMM | PIPELINED, {"PRECISION": "ieee", "GROUP": 8}),
    "rmsnorm": Recipe(rmsnorm, ("bfloat16",) * 3, NORM, allowed=NORM_FITS),
    "gated_mlp": Recipe(
        gated_mlp, ("bfloat16",) * 4, {"BT": powers(16, 256), "BN": powers(16, 256), "BK": powers(16, 128), **PIPELINED}
    ),
    "chunk_state": Recipe(
        chunk_state,
        ("bfloat16", "bfloat16", "float32", "bfloat16"),
        {"CHUNK": powers(16, 128), "BK": powers(16, 256), "BV": powers(16, 256), **PIPELINED},
    ),
    "cross_entropy": Recipe(cross_entropy, ("bfloat16", "int64", "float32"), {"SPAN": powers(64, 65536), **WARPS}),
    "gelu": Recipe(gelu, ("float16",) * 2, {"ELEMENTS": powers(32, 32768), **WARPS}),
    "transpose": Recipe(transpose, ("float16",) * 2, {"HEIGHT": powers(4, 256), "WIDTH": powers(4, 256), **WARPS}),
    "running_sum": Recipe(running_sum, ("float32",) * 2, {"STEPS": powers(8, 256), "LANES": powers(4, 128), **WARPS}),
    "matmul_gfx942": Recipe(
        gemm,
        ("float16",) * 3,
        GEMM | {"num_warps": powers(1, 8), "num_stages": [1, 2], "waves_per_eu": [0, 1, 2, 4]},
        {"PRECISION": "ieee"},
        target="gfx942",
    ),
    "rmsnorm_gfx942": Recipe(rmsnorm, ("bfloat16",) * 3, NORM, allowed=NORM_FITS, target="gfx942"),
}
