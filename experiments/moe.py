"""A fused mixture-of-experts layer, with its inputs, its PyTorch reference and the space that vLLM's tuner searches.

A token and one of its top-k experts make a pair. The pairs are sorted by expert, and each expert's are padded to whole
blocks of BLOCK_SIZE_M rows, so that every tile of the two matrix products reads one expert's weights. Nothing waits for
the GPU, so a call can be captured in a CUDA graph. A config has two binaries of its own, which serve every batch size.
"""

import functools
import itertools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

SPACE = {
    "BLOCK_SIZE_M": [16, 32, 64, 128, 256],
    "BLOCK_SIZE_N": [32, 64, 128, 256],
    "BLOCK_SIZE_K": [64, 128, 256],
    "GROUP_SIZE_M": [1, 16, 32, 64],
    "num_warps": [4, 8],
    "num_stages": [2, 3, 4, 5],
}
CONFIGS = [dict(zip(SPACE, values, strict=True)) for values in itertools.product(*SPACE.values())]
BATCH_SIZES = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096]
# How many pairs the routing kernels read at a time.
ROUTING_CHUNK = 2048


@triton.jit(do_not_specialize=["pairs"])
def count_pairs(topk_ids: tl.tensor, counts: tl.tensor, pairs: int, CHUNK: tl.constexpr) -> None:
    expert = tl.program_id(0)
    hits = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, pairs, CHUNK):
        pair = start + tl.arange(0, CHUNK)
        hits += (tl.load(topk_ids + pair, pair < pairs, -1) == expert).to(tl.int32)
    tl.store(counts + expert, tl.sum(hits))


@triton.jit(do_not_specialize=["pairs", "block_size"])
def place_pairs(
    topk_ids: tl.tensor,
    counts: tl.tensor,
    sorted_pairs: tl.tensor,
    block_experts: tl.tensor,
    used_blocks: tl.tensor,
    pairs: int,
    block_size: int,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Each program fills one expert's blocks, and pads the last with `pairs`. EXPERTS is rounded up to a power of 2."""
    expert = tl.program_id(0)
    others = tl.arange(0, EXPERTS)
    blocks_before = tl.cdiv(tl.load(counts + others, others < expert, 0), block_size)
    first_block = tl.sum(blocks_before)
    end_block = first_block + tl.cdiv(tl.load(counts + expert), block_size)
    if expert == tl.num_programs(0) - 1:
        tl.store(used_blocks, end_block)
    lanes = tl.arange(0, CHUNK)
    for start in range(first_block, end_block, CHUNK):
        tl.store(block_experts + start + lanes, expert, start + lanes < end_block)
    row = first_block * block_size
    for start in range(0, pairs, CHUNK):
        pair = start + lanes
        is_ours = tl.load(topk_ids + pair, pair < pairs, -1) == expert
        tl.store(sorted_pairs + row + tl.cumsum(is_ours.to(tl.int32), 0) - 1, pair, is_ours)
        row += tl.sum(is_ours.to(tl.int32))
    end_row = end_block * block_size
    for start in range(row, end_row, CHUNK):
        tl.store(sorted_pairs + start + lanes, pairs, start + lanes < end_row)


@triton.jit(do_not_specialize=["pairs", "max_blocks"])
def grouped_gemm(
    a: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    topk_weights: tl.tensor,
    sorted_pairs: tl.tensor,
    block_experts: tl.tensor,
    used_blocks: tl.tensor,
    pairs: int,
    max_blocks: int,
    N: int,
    K: int,
    PAIRS_PER_ROW: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
) -> None:
    """out[pair] = w[the pair's expert] @ a[pair // PAIRS_PER_ROW], times the pair's routing weight if WEIGHTED."""
    # Programs go down GROUP_SIZE_M blocks before they move right, so that they find the weights in the L2 cache.
    group_programs = GROUP_SIZE_M * tl.cdiv(N, BLOCK_SIZE_N)
    top = tl.program_id(0) // group_programs * GROUP_SIZE_M
    place = tl.program_id(0) % group_programs
    height = tl.minimum(max_blocks - top, GROUP_SIZE_M)
    block = top + place % height
    if block >= tl.load(used_blocks):
        return
    pair = tl.load(sorted_pairs + block * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M))
    is_pair = pair < pairs
    expert = tl.load(block_experts + block).to(tl.int64)
    cols = place // height * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)
    depth = tl.arange(0, BLOCK_SIZE_K)
    a_tile = a + (pair // PAIRS_PER_ROW).to(tl.int64)[:, None] * K + depth[None, :]
    w_tile = w + (expert * N + cols)[None, :] * K + depth[:, None]
    acc = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_SIZE_K)):
        inside = depth < K - step * BLOCK_SIZE_K
        rows = tl.load(a_tile, is_pair[:, None] & inside[None, :], 0.0)
        weights = tl.load(w_tile, inside[:, None] & (cols < N)[None, :], 0.0)
        acc = tl.dot(rows, weights, acc)
        a_tile += BLOCK_SIZE_K
        w_tile += BLOCK_SIZE_K
    if WEIGHTED:
        acc *= tl.load(topk_weights + pair, is_pair, 0.0)[:, None]
    out_tile = out + pair.to(tl.int64)[:, None] * N + cols[None, :]
    tl.store(out_tile, acc.to(out.dtype.element_ty), is_pair[:, None] & (cols < N)[None, :])


def route(topk_ids: torch.Tensor, experts: int, block_size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The padded pairs, each block's expert, and the number of blocks in use. Blocks after those are not written."""
    pairs = topk_ids.numel()
    # Every expert that has a pair may need `block_size - 1` rows of padding.
    max_blocks = (pairs + min(pairs, experts) * (block_size - 1)) // block_size
    counts, sorted_pairs, block_experts, used_blocks = (
        torch.empty(size, dtype=torch.int32, device=topk_ids.device)
        for size in (experts, max_blocks * block_size, max_blocks, 1)
    )
    routing = sorted_pairs, block_experts, used_blocks
    count_pairs[(experts,)](topk_ids, counts, pairs, ROUTING_CHUNK, num_warps=8)
    place_pairs[(experts,)](
        topk_ids, counts, *routing, pairs, block_size, triton.next_power_of_2(experts), ROUTING_CHUNK, num_warps=8
    )
    return routing


def moe(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    BLOCK_SIZE_M: int,
    BLOCK_SIZE_N: int,
    BLOCK_SIZE_K: int,
    GROUP_SIZE_M: int,
    num_warps: int,
    num_stages: int,
) -> torch.Tensor:
    """The layer's output. The tensors are contiguous, and shaped as `Layer.inputs` makes them."""
    tokens, top_k = topk_ids.shape
    pairs = tokens * top_k
    sorted_pairs, block_experts, used_blocks = route(topk_ids, len(w1), BLOCK_SIZE_M)
    max_blocks = len(block_experts)

    def project(a: torch.Tensor, w: torch.Tensor, *, pairs_per_row: int, weighted: bool) -> torch.Tensor:
        _, n, k = w.shape
        out = torch.empty((pairs, n), dtype=a.dtype, device=a.device)
        grouped_gemm[(max_blocks * triton.cdiv(n, BLOCK_SIZE_N),)](
            *(a, w, out, topk_weights, sorted_pairs, block_experts, used_blocks, pairs, max_blocks, n, k),
            PAIRS_PER_ROW=pairs_per_row,
            WEIGHTED=weighted,
            BLOCK_SIZE_M=BLOCK_SIZE_M,
            BLOCK_SIZE_N=BLOCK_SIZE_N,
            BLOCK_SIZE_K=BLOCK_SIZE_K,
            GROUP_SIZE_M=GROUP_SIZE_M,
            num_warps=num_warps,
            num_stages=num_stages,
        )
        return out

    gate, up = project(x, w1, pairs_per_row=top_k, weighted=False).chunk(2, 1)
    down = project(torch.nn.functional.silu(gate) * up, w2, pairs_per_row=1, weighted=True)
    return down.view(tokens, top_k, -1).sum(1)


def reference(
    x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor
) -> torch.Tensor:
    """The same layer, one expert at a time. It works in float32, and rounds only the result."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        token, rank = torch.where(topk_ids == expert)
        gate, up = (x[token].float() @ w1[expert].float().T).chunk(2, 1)
        down = (torch.nn.functional.silu(gate) * up) @ w2[expert].float().T
        out.index_add_(0, token, down * topk_weights[token, rank, None])
    return out.to(x.dtype)


@dataclass
class Layer:
    """The maker of a layer's inputs. All batch sizes share its weights, which give outputs of about unit size."""

    experts: int = 128
    top_k: int = 8
    hidden: int = 2048
    width: int = 768
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    @functools.cached_property
    def weights(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The gate's rows followed by the up projection's, and the down projection."""
        generator = torch.Generator(self.device).manual_seed(0)
        w1 = self._normal(generator, self.experts, 2 * self.width, self.hidden).mul_(self.hidden**-0.5)
        w2 = self._normal(generator, self.experts, self.hidden, self.width).mul_(4 * self.width**-0.5)
        return w1, w2

    def inputs(self, tokens: int) -> tuple[torch.Tensor, ...]:
        """The arguments of `moe`, which are the same at every call. Tokens choose their experts uniformly."""
        generator = torch.Generator(self.device).manual_seed(tokens)
        x = self._normal(generator, tokens, self.hidden)
        scores, ids = torch.randn((tokens, self.experts), generator=generator, device=self.device).topk(self.top_k)
        return x, *self.weights, scores.softmax(1), ids.int()

    def _normal(self, generator: torch.Generator, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)
