"""A program to deploy, with a tuned kernel and two without a tuner. It prints what became of each size, as JSON."""

import json
import sys

import torch
import triton
import triton.language as tl

import smarttune
from tests.kernel import cuda_stand_in


@triton.autotune([triton.Config({"BLOCK": size}) for size in (512, 1024, 2048)], key=[])
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def activate(x, n, scale, KIND: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    value = tl.load(x + at, at < n) * scale
    if KIND == "relu":
        value = tl.maximum(value, 0)
    tl.store(x + at, value, at < n)


@triton.jit
def add_size(x, n, step, TYPE: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(x + at, tl.load(x + at, at < n) + (at * 0 + n * step).to(TYPE), at < n)


def step(device, n, stride=2):
    x = torch.randn(n, device=device)
    out = torch.empty_like(x)
    double[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
    activate[(triton.cdiv(n, 256),)](out, n, 0.5, "relu")
    add_size[(triton.cdiv(n, 256),)](out, n, stride, tl.float32)
    # With no GPU, only the tuned kernel runs.
    assert torch.equal(out, x.relu() + n * stride if device == "cuda" else 2 * x)


def main():
    installation = smarttune.install()
    device = cuda_stand_in.activate()
    report = {"compiled": [], "errors": []}

    def on_compile(*, src, cache_hit, **_):
        report["compiled"] += [] if cache_hit else [src.name]

    triton.knobs.compilation.listener = on_compile
    for call in sys.argv[1:]:
        try:
            step(device, *map(int, call.split(",")))
        except smarttune.TuningError as error:
            report["errors"].append(str(error))
    print(json.dumps(report | {"searches": installation.searches}))
