"""What Triton takes as a kernel's argument or config, smarttune takes too."""

import importlib
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import smarttune
from tests.kernel.parts import BLOCKS, autotuned, blocks, doubles, over_n, run_script, statuses, tune_double, vectors

pytestmark = pytest.mark.usefixtures("one_finalist")
MODULE = """
import enum, os, typing, torch, triton, triton.language as tl
from triton.language.core import _aggregate

with open(__file__ + ".imports", "a") as file:
    file.write("once")

class Mode(enum.IntEnum):
    DOUBLE = 2
    TRIPLE = 3

DOUBLE = tl.constexpr(Mode.DOUBLE)

class Bounds(typing.NamedTuple):
    count: int
    start: int = 0

@_aggregate
class Scaler:
    factor: tl.constexpr

    @triton.constexpr_function
    def __init__(self, factor):
        self.factor = tl.constexpr(factor)

    @triton.jit
    def apply(self, value):
        return value * self.factor

@triton.jit
def scale(x, out, bounds, MODE: tl.constexpr, BLOCK: tl.constexpr):
    at = bounds.start + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = Scaler(2 if MODE == DOUBLE else 3).apply(tl.load(x + at, at < bounds.count))
    tl.store(out + at, value, at < bounds.count)
"""


@pytest.mark.contract
def test_classes_of_the_kernels_module_travel_without_the_module(launch_device, searches, tmp_path, monkeypatch):
    (tmp_path / "own_module.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_module", raising=False)
    own, (x, out, n) = importlib.import_module("own_module"), vectors(launch_device)
    method = own.Scaler.apply
    autotuned(own.scale, key=["MODE"])[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](
        x, out, own.Bounds(n), own.Mode.TRIPLE
    )
    assert statuses(searches[0]) == ["ok"] * 3
    assert torch.equal(out, 3 * x)
    assert (tmp_path / "own_module.py.imports").read_text() == "once"
    assert own.Scaler.apply is method


@triton.jit
def mapped(x, out, n, BLOCK: tl.constexpr, F: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, F(tl.load(x + at, at < n)), at < n)


@pytest.mark.contract
def test_a_builtin_as_a_constexpr(launch_device):
    x, out, n = vectors(launch_device)
    autotuned(mapped, key=["F"], expected=lambda x: {"out": x.exp()})[over_n](x, out, n, F=tl.exp)
    torch.testing.assert_close(out, x.exp())
    with pytest.warns(smarttune.TuningWarning, match="wrong results"):
        result = smarttune.optimize(
            mapped, (x, out, n), over_n, space={"BLOCK": [64], "F": [tl.exp, tl.sin]}, expected={"out": x.sin()}
        )
    assert '"F": tl.sin' in str(result)


@triton.jit
def constant(out, F: tl.constexpr):
    tl.store(out, F())


@pytest.mark.contract
def test_lambdas_are_different_values_with_different_binaries(device):
    functions = [lambda: 1.0, lambda: 2.0, lambda: 3.0, lambda: 4.0]
    out = torch.zeros(1, device=device)
    for wanted in (2, 3):
        with pytest.warns(smarttune.TuningWarning, match="3 of 4"):
            result = smarttune.optimize(constant, (out,), (1,), space={"F": functions}, expected={"out": out + wanted})
        assert result.best_config.kwargs["F"]() == wanted


@pytest.mark.parametrize("values", [[tl.float16, "fp16"], [(1, 2), ("1", "2")], [None, "None"]])
def test_values_that_print_alike_stay_apart(values):
    configs = [triton.Config({"SIZE": value, "BLOCK": 1}) for value in values]
    first, again = (smarttune.optimize(sized, (torch.zeros(1),), (1,), configs=configs) for _ in range(2))
    assert len({trial.key for trial in first.trials}) == 2
    assert [trial.resumed for trial in again.trials] == [True, True]


class Pointer:
    """Hides its tensor, as an object of another library would."""

    __slots__ = ("_address", "dtype")

    def __init__(self, tensor):
        self._address, self.dtype = tensor.data_ptr(), tensor.dtype

    def data_ptr(self):
        return self._address


@pytest.mark.contract
def test_any_object_with_an_address_and_a_dtype_is_copied(device):
    x, out, n = vectors(device)
    before = out.clone()
    with pytest.warns(smarttune.TuningWarning, match="1 of 4"):
        tune_double((Pointer(x), Pointer(out), n), configs=[*blocks(), triton.Config({"BLOCK": 64, "FAULT": "wrong"})])
    assert torch.equal(out, before)


@pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="Triton 3.6 has no variadic kernels")
@pytest.mark.contract
def test_variadic_arguments(launch_device, searches):
    @triton.jit
    def total(out, n, *terms):
        at = tl.arange(0, 1024)
        tl.store(out + at, tl.load(terms[0] + at, at < n) + tl.load(terms[1] + at, at < n), at < n)

    x, y, n = vectors(launch_device)
    out = torch.empty_like(x)
    autotuned(total, space={"num_warps": [1, 2, 4]})[(1,)](out, n, x, y)
    assert statuses(searches[0]) == ["ok"] * 3
    assert torch.equal(out, x + y)


def test_invalid_entries_of_a_list_are_skipped(launch_device, searches):
    invalid = [triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (3, *(2**power for power in range(6, 30)))]
    with pytest.warns(smarttune.TuningWarning, match="1 of 26 configs of double failed to compile"):
        assert doubles(autotuned(configs=[*invalid, *blocks(128)]), launch_device).kwargs == {"BLOCK": 128}
    assert statuses(searches[0]) == ["compile_error", "ok", *["out_of_resources"] * 24]


def test_a_compile_error_is_reported_in_a_pipe_and_ends_no_program(tmp_path):
    source = """
        import warnings
        from tests.kernel.parts import *

        warnings.simplefilter("error", smarttune.TuningWarning)
        tune_double(vectors("cpu"), configs=blocks(64, 100))
    """
    assert "arange's range must be a power of 2" in run_script(tmp_path, source)[1]


@triton.jit
def copy_first(pair, out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.load(pair[0] + tl.arange(0, BLOCK) % 64), tl.arange(0, BLOCK) < 64)


@pytest.mark.contract
def test_the_cache_has_tritons_keys_while_dtypes_in_tuples_still_get_their_own_winners(launch_device, searches):
    tuner, out = autotuned(copy_first, key=[]), torch.zeros(64, device=launch_device)
    for dtype in (torch.float32, torch.float16) * 2:
        tuner[(1,)]((out.to(dtype) + 1, 0), out)
    assert (list(tuner.cache), len(searches)) == ([("torch.float32",)], 2)
    (tuner.cache["torch.float32",],) = (own,) = blocks(512)
    tuner[(1,)]((out + 1, 0), out)
    assert tuner.best_config is own


@triton.jit
def from_descriptor(source, out):
    tl.store(out + tl.arange(0, 64), source.load([0]))


@pytest.mark.contract
def test_the_cache_has_tritons_keys_for_descriptors(launch_device):
    x, out, _ = vectors(launch_device, 64)
    tuner = autotuned(from_descriptor, space={"num_warps": [1, 2]}, key=[])
    tuner[(1,)](TensorDescriptor.from_tensor(x, [64]), out)
    assert list(tuner.cache) == [("torch.float32",)]


@triton.jit
def sized(out, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out, 1.0)


def test_numpy_integers_share_the_buckets_of_ints(launch_device, searches):
    tuner = autotuned(sized, space=BLOCKS, key=["SIZE"], strategy="log")
    for size in (np.int64(100), np.int32(120), 110):
        tuner[(1,)](torch.zeros(1, device=launch_device), size)
    assert (list(tuner.cache), len(searches)) == ([(128, "torch.float32")], 1)


@triton.jit
def scatter(table, x, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inputs = tl.load(table) + 4 * at.to(tl.int64), tl.load(x + at)
    tl.inline_asm_elementwise("st.global.f32 [$1], $2; mov.u32 $0, 0;", "=r,l,f", inputs, tl.int32, False, 1)


@pytest.mark.gpu
@pytest.mark.contract
def test_a_store_by_inline_ptx():
    x, out = torch.rand(1024, device="cuda"), torch.zeros(1024, device="cuda")
    args = torch.tensor([out.data_ptr()], device="cuda"), x
    result = smarttune.optimize(scatter, args, lambda meta: (1024 // meta["BLOCK"],), space={"BLOCK": [128, 256]})
    assert statuses(result) == ["ok"] * 2
    assert not out.any()
