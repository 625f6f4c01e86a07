"""Kernels whose configs also choose the eviction policies of their loads and stores."""

from typing import Any

import torch
import triton
import triton.language as tl

from experiments.kernels import Launch, Problem

POLICIES = ["", "evict_first", "evict_last"]


@triton.jit
def softmax(x: tl.tensor, out: tl.tensor, N: tl.constexpr, LOAD: tl.constexpr, STORE: tl.constexpr) -> None:
    at = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + at, eviction_policy=LOAD).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, (weights / tl.sum(weights)).to(tl.float16), eviction_policy=STORE)


def launch_softmax(shape: tuple[int, ...], device: str) -> Launch:
    x, out = (torch.randn(shape, device=device, dtype=torch.float16) for _ in range(2))
    return Launch((x, out), lambda meta: shape[:1], out, lambda: x.softmax(1), {"N": shape[1]})


@triton.jit
def normalize(
    x: tl.tensor, out: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr
) -> None:
    """It reads each row twice."""
    at = tl.program_id(0) * N + tl.arange(0, BLOCK)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        tile = tl.load(x + at + start, eviction_policy=FIRST).to(tl.float32)
        squares += tile * tile
    scale = tl.rsqrt(tl.sum(squares) / N)
    for start in range(0, N, BLOCK):
        tl.store(out + at + start, (tl.load(x + at + start, eviction_policy=SECOND) * scale).to(tl.float16))


def launch_normalize(shape: tuple[int, ...], device: str) -> Launch:
    x, out = (torch.randn(shape, device=device, dtype=torch.float16) for _ in range(2))
    return Launch((x, out), lambda meta: shape[:1], out, lambda: torch.rms_norm(x, shape[1:]), {"N": shape[1]})


@triton.jit
def row_sum(x: tl.tensor, out: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr, LOAD: tl.constexpr) -> None:
    at = tl.program_id(0) * N + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, N, BLOCK):
        total += tl.load(x + at + start, eviction_policy=LOAD)
    tl.store(out + tl.program_id(0), tl.sum(total))


def launch_row_sum(shape: tuple[int, ...], device: str) -> Launch:
    x = torch.randn(shape, device=device, dtype=torch.float16)
    out = torch.empty(shape[0], device=device)
    return Launch((x, out), lambda meta: shape[:1], out, lambda: x.float().sum(1), {"N": shape[1]})


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    M: int,
    N: int,
    K: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOAD: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, 64):
        ks = start + tl.arange(0, 64)
        left = tl.load(a + rows * K + ks[None, :], rows < M, 0.0)
        acc = tl.dot(left, tl.load(b + ks[:, None] * N + cols, eviction_policy=LOAD), acc)
    tl.store(out + rows * N + cols, acc.to(tl.float16), rows < M)


def launch_matmul(shape: tuple[int, ...], device: str) -> Launch:
    m, n, k = shape
    a, b, out = (torch.randn(each, device=device, dtype=torch.float16) for each in ((m, k), (k, n), (m, n)))

    def grid(meta: dict[str, Any]) -> tuple[int, int]:
        return triton.cdiv(m, meta["BLOCK_M"]), n // meta["BLOCK_N"]

    return Launch((a, b, out, m, n, k), grid, out, lambda: a @ b, {})


EVICTING_PROBLEMS = {
    "softmax": Problem(
        softmax,
        {"LOAD": POLICIES, "STORE": POLICIES[:2], "num_warps": [4, 8, 16]},
        [(4096, 8192), (4096, 4096), (4096, 1024)],
        launch_softmax,
    ),
    "normalize": Problem(
        normalize,
        {"BLOCK": [1024, 2048], "FIRST": POLICIES, "SECOND": POLICIES, "num_warps": [4]},
        [(4096, 4096), (1024, 4096), (16384, 4096)],
        launch_normalize,
    ),
    "row_sum": Problem(
        row_sum,
        {"BLOCK": [512, 2048], "LOAD": POLICIES, "num_warps": [1, 2, 8]},
        [(2048, 4096), (8192, 4096)],
        launch_row_sum,
    ),
    "matmul": Problem(
        matmul,
        {"BLOCK_M": [64, 128], "BLOCK_N": [64, 128, 256], "LOAD": POLICIES, "num_warps": [8], "num_stages": [4]},
        [(2048, 2048, 2048), (64, 8192, 4096), (8192, 2048, 256)],
        launch_matmul,
    ),
}
