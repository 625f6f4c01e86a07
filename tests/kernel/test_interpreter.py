"""With CPU tensors, a kernel that only a GPU can run is reported as such, and no other kernel is."""

import os

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice

import smarttune
from smarttune.triton_compat.interpreter import interpreting
from tests.kernel.parts import autotuned, blocks, over_n, vectors


@triton.jit
def tanh(value):
    return libdevice.tanh(value)


@triton.jit
def calls_libdevice(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tanh(tl.load(x + at, at < n)), at < n)


@triton.jit
def calls_cuda_libdevice(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, cuda_libdevice.tanh(tl.load(x + at, at < n)), at < n)


@triton.jit
def has_assembly(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x + at, at < n)], tl.float32, True, 1)
    tl.store(out + at, value, at < n)


@gluon.jit
def in_gluon(x, out, n, BLOCK: gl.constexpr):
    at = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout=gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + at, gl.load(x + at, at < n), at < n)


@triton.jit
def never_reaches_libdevice(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = None):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    if n < 0:
        value = libdevice.tanh(value)
    if FAULT == "zero step":
        for _ in range(0, n, n - n):
            value += 1
    tl.store(out + at, value, at < n + 8 * (FAULT == "overruns"))


def launch(way, kernel, args, **kwargs):
    if way == "optimize":
        smarttune.optimize(kernel, args, over_n, kwargs=kwargs, configs=blocks(128, 256))
    elif torch.cuda.is_available():
        pytest.skip("this process interprets only if it has no GPU")
    else:
        autotuned(kernel, configs=blocks(128) if way == "one config" else blocks(128, 256))[over_n](*args, **kwargs)


@pytest.mark.parametrize("way", ["optimize", "autotune", "one config"])
@pytest.mark.parametrize(
    ("kernel", "feature"),
    [
        (calls_libdevice, "libdevice"),
        (calls_cuda_libdevice, "libdevice"),
        (has_assembly, "inline assembly"),
        (in_gluon, "Gluon"),
    ],
)
def test_the_error_names_what_needs_a_gpu(way, kernel, feature):
    with pytest.raises(smarttune.TuningError, match=f"interpreter cannot run {feature}.* must be on a GPU"):
        launch(way, kernel, vectors("cpu"))


@pytest.mark.contract
def test_a_call_that_is_never_reached_is_not_refused():
    x, out, n = vectors("cpu")
    launch("autotune", never_reaches_libdevice, (x, out, n))
    assert torch.equal(out, x)


@pytest.mark.parametrize(("fault", "error"), [("overruns", "out of bounds"), ("zero step", "ValueError")])
@pytest.mark.contract
def test_libdevice_is_not_blamed_for_another_fault(fault, error):
    with pytest.raises(smarttune.TuningError, match=error) as caught:
        launch("optimize", never_reaches_libdevice, vectors("cpu"), FAULT=fault)
    assert "cannot run" not in str(caught.value)


@pytest.mark.contract
def test_interpreting_leaves_the_environment_alone():
    before = dict(os.environ), triton.knobs.runtime.interpret
    with interpreting():
        assert (dict(os.environ), triton.knobs.runtime.interpret) == (before[0], True)
    assert (dict(os.environ), triton.knobs.runtime.interpret) == before
