"""The matmul behind `matmul.csv`."""

from typing import Any

import triton
import triton.language as tl

SIZES = [16, 32, 64, 128, 256]
SPACE = {"BLOCK_M": SIZES, "BLOCK_N": SIZES, "BLOCK_K": SIZES, "num_warps": [2, 4, 8], "num_stages": [2, 3, 4, 5]}


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: int,
    N: int,
    K: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_m = tl.cdiv(M, BLOCK_M)
    tiles_n = tl.cdiv(N, BLOCK_N)
    pid = tl.program_id(0)
    i, j = tl.swizzle2d(pid // tiles_n, pid % tiles_n, tiles_m, tiles_n, 8)
    rows = i * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = j * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * K + ks[None, :], (rows < M) & (ks[None, :] < K), 0.0)
        right = tl.load(b + ks[:, None] * N + cols, (ks[:, None] < K) & (cols < N), 0.0)
        acc = tl.dot(left, right, acc)
    tl.store(c + rows * N + cols, acc.to(c.dtype.element_ty), (rows < M) & (cols < N))


def grid(meta: dict[str, Any]) -> tuple[int]:
    return (triton.cdiv(meta["M"], meta["BLOCK_M"]) * triton.cdiv(meta["N"], meta["BLOCK_N"]),)
