"""Two kernels with larger and rougher spaces than those of `kernels.py`, for landscapes that test the search."""

from typing import Any

import torch
import triton
import triton.language as tl

from experiments.kernels import Launch, Problem, powers


@triton.jit
def tma_matmul(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: int,
    N: int,
    K: int,
    SMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
    PROGRAMS_PER_SM: tl.constexpr,
    FLATTEN: tl.constexpr,
    STORE_HALVES: tl.constexpr,
) -> None:
    """A persistent matmul, in which each program loops over its share of the tiles. `b` is stored as N by K."""
    STORED: tl.constexpr = BLOCK_N // 2 if STORE_HALVES else BLOCK_N
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [BLOCK_M, BLOCK_K])
    right = tl.make_tensor_descriptor(b, [N, K], [K, 1], [BLOCK_N, BLOCK_K])
    out = tl.make_tensor_descriptor(c, [M, N], [N, 1], [BLOCK_M, STORED])
    tiles_m, tiles_n = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, SMS * PROGRAMS_PER_SM, flatten=FLATTEN == 1):
        i, j = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, GROUP)
        row, col = i * BLOCK_M, j * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, K, BLOCK_K):
            acc = tl.dot(left.load([row, start]), right.load([col, start]).T, acc)
        result = acc.to(c.dtype.element_ty)
        if STORE_HALVES:
            # Half a tile takes half the shared memory on its way out, which may leave room for another stage.
            first, second = result.reshape(BLOCK_M, 2, STORED).permute(0, 2, 1).split()
            out.store([row, col], first)
            out.store([row, col + STORED], second)
        else:
            out.store([row, col], result)


def launch_tma_matmul(shape: tuple[int, ...], device: str) -> Launch:
    m, n, k = shape
    a, b, c = (torch.randn(s, device=device, dtype=torch.float16) for s in ((m, k), (n, k), (m, n)))
    sms = 2 if device in ("cpu", "meta") else torch.cuda.get_device_properties(device).multi_processor_count
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))

    def grid(meta: dict[str, Any]) -> tuple[int]:
        tiles = triton.cdiv(m, meta["BLOCK_M"]) * triton.cdiv(n, meta["BLOCK_N"])
        return (min(tiles, sms * meta["PROGRAMS_PER_SM"]),)

    return Launch((a, b, c, m, n, k), grid, c, lambda: a @ b.T, {"SMS": sms})


@triton.jit
def _rows(matrix: tl.tensor, at: tl.tensor, S: int, D: tl.constexpr) -> tl.tensor:
    return tl.load(matrix + at[:, None] * D + tl.arange(0, D)[None, :], at[:, None] < S, 0.0)


@triton.jit
def _store_rows(matrix: tl.tensor, at: tl.tensor, values: tl.tensor, S: int, D: tl.constexpr) -> None:
    tl.store(matrix + at[:, None] * D + tl.arange(0, D)[None, :], values.to(matrix.dtype.element_ty), at[:, None] < S)


@triton.jit
def attention_backward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    log_sums: tl.tensor,
    deltas: tl.tensor,
    grads: tl.tensor,
    S: int,
    scale: float,
    D: tl.constexpr,
    KEYS: tl.constexpr,
    QUERY_STEP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEY_STEP: tl.constexpr,
) -> None:
    """Causal attention's gradients of q, k and v, which `grads` stacks.

    A head's first programs each own a block of keys and step through the queries. The others do the reverse.
    """
    head, key_blocks, size = tl.program_id(1), tl.cdiv(S, KEYS), tl.num_programs(1) * S * D
    q, k, v, d_out = q + head * S * D, k + head * S * D, v + head * S * D, d_out + head * S * D
    grads, log_sums, deltas = grads + head * S * D, log_sums + head * S, deltas + head * S
    if tl.program_id(0) < key_blocks:
        first = tl.program_id(0) * KEYS
        owned_keys = first + tl.arange(0, KEYS)
        keys, values = _rows(k, owned_keys, S, D), _rows(v, owned_keys, S, D)
        d_keys, d_values = tl.zeros((KEYS, D), tl.float32), tl.zeros((KEYS, D), tl.float32)
        for start in range(first, S, QUERY_STEP):
            rows = start + tl.arange(0, QUERY_STEP)
            some_queries, some_d_out = _rows(q, rows, S, D), _rows(d_out, rows, S, D)
            logits = tl.dot(keys, some_queries.T) * scale - tl.load(log_sums + rows, rows < S, 0.0)[None, :]
            weights = tl.where(owned_keys[:, None] <= rows[None, :], tl.exp(logits), 0.0)
            d_values = tl.dot(weights.to(keys.dtype), some_d_out, d_values)
            d_logits = weights * (tl.dot(values, some_d_out.T) - tl.load(deltas + rows, rows < S, 0.0)[None, :])
            d_keys = tl.dot(d_logits.to(keys.dtype), some_queries, d_keys)
        _store_rows(grads + size, owned_keys, d_keys * scale, S, D)
        _store_rows(grads + 2 * size, owned_keys, d_values, S, D)
    else:
        first = (tl.program_id(0) - key_blocks) * QUERIES
        owned = first + tl.arange(0, QUERIES)
        queries, own_d_out = _rows(q, owned, S, D), _rows(d_out, owned, S, D)
        log_sum, delta = tl.load(log_sums + owned, owned < S, 0.0), tl.load(deltas + owned, owned < S, 0.0)
        d_queries = tl.zeros((QUERIES, D), tl.float32)
        for start in range(0, tl.minimum(first + QUERIES, S), KEY_STEP):
            cols = start + tl.arange(0, KEY_STEP)
            some_keys = _rows(k, cols, S, D)
            scores = tl.dot(queries, some_keys.T) * scale - log_sum[:, None]
            shares = tl.where(cols[None, :] <= owned[:, None], tl.exp(scores), 0.0)
            d_scores = shares * (tl.dot(own_d_out, _rows(v, cols, S, D).T) - delta[:, None])
            d_queries = tl.dot(d_scores.to(queries.dtype), some_keys, d_queries)
        _store_rows(grads, owned, d_queries * scale, S, D)


def launch_attention_backward(shape: tuple[int, ...], device: str) -> Launch:
    heads, length, dim = shape
    q, k, v, d_out = (torch.randn(shape, device=device, dtype=torch.float16) for _ in range(4))
    exact = [each.float().requires_grad_() for each in (q, k, v)]
    is_future = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)
    scores = (exact[0] @ exact[1].mT * dim**-0.5).masked_fill(is_future, -torch.inf)
    out = scores.softmax(2) @ exact[2]
    log_sums, deltas = scores.detach().logsumexp(2), (out.detach() * d_out).sum(2)
    expected = torch.stack(torch.autograd.grad(out, exact, d_out.float())).half()
    grads = torch.zeros_like(expected)
    return Launch(
        (q, k, v, d_out, log_sums, deltas, grads, length, dim**-0.5),
        lambda meta: (triton.cdiv(length, meta["KEYS"]) + triton.cdiv(length, meta["QUERIES"]), heads),
        grads,
        lambda: expected,
        {"D": dim},
    )


HARD_PROBLEMS = {
    "tma_matmul": Problem(
        tma_matmul,
        {
            "BLOCK_M": powers(64, 256),
            "BLOCK_N": powers(64, 256),
            "BLOCK_K": powers(32, 128),
            "GROUP": [1, 8],
            "PROGRAMS_PER_SM": [1, 2],
            "FLATTEN": [0, 1],
            "STORE_HALVES": [0, 1],
            "num_warps": [4, 8],
            "num_stages": [2, 3, 4],
        },
        [(2048, 2048, 2048), (8192, 4096, 512), (256, 8192, 4096)],
        launch_tma_matmul,
    ),
    "attention_backward": Problem(
        attention_backward,
        {
            **{name: powers(16, 128) for name in ("KEYS", "QUERY_STEP", "QUERIES", "KEY_STEP")},
            "num_warps": [4, 8],
            "num_stages": [1, 2, 3],
        },
        [(32, 1024, 64), (64, 256, 64), (8, 4096, 64)],
        launch_attention_backward,
    ),
}
