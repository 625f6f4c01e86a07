"""Four kernels in Helion, as a user would write them, each with its arguments and a reference in PyTorch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import helion.language as hl
import torch


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (rows, depth), columns = a.shape, b.shape[1]
    product = torch.empty([rows, columns], dtype=a.dtype, device=a.device)
    for i, j in hl.tile([rows, columns]):
        total = hl.zeros([i, j], dtype=torch.float32)
        for k in hl.tile(depth):
            total = torch.addmm(total, a[i, k], b[k, j])
        product[i, j] = total.to(a.dtype)
    return product


def softmax(x: torch.Tensor) -> torch.Tensor:
    shares = torch.empty_like(x)
    for rows in hl.tile(x.shape[0]):
        values = x[rows, :].to(torch.float32)
        weights = torch.exp(values - values.amax(1, keepdim=True))
        shares[rows, :] = (weights / weights.sum(1, keepdim=True)).to(x.dtype)
    return shares


def layer_norm(x: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    normed, width = torch.empty_like(x), x.shape[1]
    for rows in hl.tile(x.shape[0]):
        values = x[rows, :].to(torch.float32)
        centred = values - values.sum(1, keepdim=True) / width
        scale = torch.rsqrt((centred * centred).sum(1, keepdim=True) / width + 1e-5)
        normed[rows, :] = (centred * scale * gain[None, :] + bias[None, :]).to(x.dtype)
    return normed


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    heads, length, dim = q.shape[0], q.shape[1], hl.specialize(q.shape[2])
    mixed, scale = torch.empty_like(q), math.log2(math.e) / math.sqrt(dim)
    for head, rows in hl.tile([heads, length], block_size=[1, None]):
        queries = q[head, rows, :]
        peak = hl.full([head, rows], float("-inf"), dtype=torch.float32)
        total = hl.zeros([head, rows], dtype=torch.float32)
        weighted = hl.zeros([head, rows, dim], dtype=torch.float32)
        for keys in hl.tile(length):
            scores = hl.dot(queries, k[head, keys, :].transpose(1, 2), out_dtype=torch.float32) * scale
            new_peak = torch.maximum(peak, scores.amax(2))
            weights, shrink = torch.exp2(scores - new_peak[:, :, None]), torch.exp2(peak - new_peak)
            weighted = torch.baddbmm(weighted * shrink[:, :, None], weights.to(v.dtype), v[head, keys, :])
            total = total * shrink + weights.sum(2)
            peak = new_peak
        mixed[head, rows, :] = (weighted / total[:, :, None]).to(q.dtype)
    return mixed


class HelionProblem(NamedTuple):
    """`function` is what `helion.kernel` takes. Its arguments are float16 tensors of these shapes."""

    function: Callable[..., torch.Tensor]
    shapes: list[tuple[int, ...]]
    reference: Callable[..., Any]


HELION_PROBLEMS = {
    "matmul": HelionProblem(matmul, [(2048, 2048)] * 2, torch.matmul),
    "softmax": HelionProblem(softmax, [(4096, 4096)], lambda x: x.softmax(1)),
    "layer_norm": HelionProblem(
        layer_norm, [(4096, 4096), (4096,), (4096,)], lambda x, *rest: torch.layer_norm(x, x.shape[1:], *rest)
    ),
    "attention": HelionProblem(attention, [(32, 1024, 64)] * 3, torch.nn.functional.scaled_dot_product_attention),
}
