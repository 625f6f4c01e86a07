"""Kernels in Helion, as a user would write them, each with its arguments and a reference in PyTorch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import helion.language as hl
import torch
from torch.nn import functional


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


def rms_norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    normed, width = torch.empty_like(x), x.shape[1]
    for rows in hl.tile(x.shape[0]):
        values = x[rows, :].to(torch.float32)
        scale = torch.rsqrt((values * values).sum(1, keepdim=True) / width + 1e-5)
        normed[rows, :] = (values * scale * gain[None, :]).to(x.dtype)
    return normed


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    losses, classes = torch.empty(labels.shape, dtype=torch.float32, device=logits.device), logits.shape[1]
    flat = logits.view(-1)
    for rows in hl.tile(logits.shape[0]):
        values = logits[rows, :].to(torch.float32)
        peak = values.amax(1)
        picked = flat[rows.index * classes + labels[rows]].to(torch.float32)
        losses[rows] = peak + torch.log(torch.exp(values - peak[:, None]).sum(1)) - picked
    return losses


class HelionProblem(NamedTuple):
    """`function` is what `helion.kernel` takes. It gets float16 tensors of these shapes, and perhaps labels."""

    function: Callable[..., torch.Tensor]
    shapes: list[tuple[int, ...]]
    reference: Callable[..., Any]
    has_labels: bool = False

    def arguments(self) -> tuple[torch.Tensor, ...]:
        floats = tuple(torch.randn(shape, device="cuda", dtype=torch.float16) for shape in self.shapes)
        rows, classes = self.shapes[0][:2]
        return (*floats, torch.randint(classes, (rows,), device="cuda")) if self.has_labels else floats


def _with_rows_of(size: int) -> dict[str, HelionProblem]:
    square, row = (size, size), (size,)
    return {
        "softmax": HelionProblem(softmax, [square], lambda x: x.softmax(1)),
        "layer_norm": HelionProblem(layer_norm, [square, row, row], lambda x, *rest: torch.layer_norm(x, row, *rest)),
    }


HELION_PROBLEMS = {
    "matmul": HelionProblem(matmul, [(2048, 2048)] * 2, torch.matmul),
    **_with_rows_of(4096),
    "wide_softmax": HelionProblem(softmax, [(4096, 8192)], lambda x: x.softmax(1)),
    "attention": HelionProblem(attention, [(32, 1024, 64)] * 3, functional.scaled_dot_product_attention),
}
SMALL_PROBLEMS = {
    "matmul": HelionProblem(matmul, [(16, 16)] * 2, torch.matmul),
    **_with_rows_of(16),
    "rms_norm": HelionProblem(rms_norm, [(16, 16), (16,)], lambda x, gain: torch.rms_norm(x, (16,), gain, 1e-5)),
    "cross_entropy": HelionProblem(
        cross_entropy, [(16, 16)], lambda x, labels: functional.cross_entropy(x.float(), labels, reduction="none"), True
    ),
}
