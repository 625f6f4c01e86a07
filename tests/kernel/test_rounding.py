"""What the IR says about the types to which each tensor's values are rounded."""

import pytest
import torch
import triton
import triton.language as tl

from smarttune.triton_compat.compile_worker import compile_here
from smarttune.triton_compat.compiler import Specialiser
from smarttune.triton_compat.targets import stated_target
from smarttune.triton_compat.ttir import find_flows


@triton.jit
def unless_negative(value, limit):
    if limit < 0:
        return value
    return value * 2


@triton.jit
def two_outputs(x, coarse, fine, n, HOW: tl.constexpr):
    if tl.program_id(0) > n:
        return
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    rounded, total = tl.zeros((32, 32), tl.bfloat16), tl.zeros((32, 32), tl.float32)
    for step in range(n):
        tile = tl.load(x + at + step)
        rounded += tile
        total += tile.to(tl.float32)
    tl.store(coarse + at, rounded)
    if HOW == "scalar":
        total *= (tl.load(x) * 3).to(tl.float32)
    elif HOW == "memory":
        total += tl.load(coarse + 1 + at).to(tl.float32)
    elif HOW == "branch":
        total = unless_negative(rounded.to(tl.float32), n)
    elif HOW == "while":
        while tl.sum(total) < 1:
            total += (total * 2).to(tl.float16)
    elif HOW == "tf32":
        total = tl.dot(total, total)
    elif HOW == "ieee":
        total = tl.dot(total, total, input_precision="ieee")
    elif HOW == "fp8":
        total = total.to(tl.float8e4nv).to(tl.float32)
    elif HOW == "int8":
        total = total.to(tl.int32).to(tl.int8).to(tl.float32)
    tl.store(fine + at, total)


@pytest.mark.parametrize(
    ("how", "types"),
    [
        ("scalar", set()),
        ("ieee", set()),
        ("memory", {"bfloat16"}),
        ("branch", {"bfloat16"}),
        ("while", {"float16"}),
        ("tf32", {"float16"}),
        ("fp8", {"float8_e4m3fn"}),
        ("int8", {"int8"}),
    ],
)
@pytest.mark.contract
def test_only_what_is_rounded_on_the_way_into_a_tensor_counts_for_it(how, types):
    half, target = torch.zeros(1024, dtype=torch.bfloat16), stated_target()
    arguments = {"x": half, "coarse": half, "fine": half.float(), "n": 5, "HOW": how}
    binary = compile_here(two_outputs, Specialiser(two_outputs, target)(arguments), target).binary
    _, coarse, fine = find_flows(next(path for path in binary.files.values() if path.endswith(".ttir")))
    assert (coarse.types, coarse.sources) == ({"bfloat16"}, {0})
    assert fine.types - {"float32"} == types
