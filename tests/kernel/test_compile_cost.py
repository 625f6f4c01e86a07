"""Predicting compile time from a kernel's source, and dropping a list's outliers with the real compiler."""

import subprocess
import sys

import pytest
import triton
import triton.language as tl

from smarttune.calls.compile_cost import Workload, predicted_launch_seconds, predicted_seconds, workload_of
from smarttune.cli import main
from smarttune.store.winners import stored_winners
from smarttune.triton_compat.compiler import Specialiser
from smarttune.triton_compat.targets import DEFAULT_TARGET
from tests.kernel.parts import ROOT, autotuned, blocks, double, doubles, vectors

# Its compilation never ends, so a search that ends with no timeout has dropped it.
OUTLIER = triton.Config({"BLOCK": 2**16, "FAULT": "endless"}, num_warps=1)


@triton.jit
def _tile(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.load(pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def products(a, b, bias, n, M: tl.constexpr, N: tl.constexpr, HEADS: tl.constexpr, SCANS: tl.constexpr):
    K: tl.constexpr = M // 2
    total = tl.zeros([M, N], tl.float32)
    for _ in range(n):
        total = tl.dot(_tile(a, M, K), tl.trans(_tile(b, N, K)), total)
    if bias is not None:
        total += _tile(bias, M, N)
    for _ in tl.static_range(SCANS):
        total = tl.cumsum(total, 1)
    tl.store(a + HEADS + tl.arange(0, M), tl.sum(total, axis=1))


@triton.jit
def halves(a, out, M: tl.constexpr):
    first, second = _tile(a, M, 2 * M).reshape(M, 2, M).permute(0, 2, 1).split()
    tl.make_tensor_descriptor(out, [M, M], [M, 1], [M, M]).store([0, 0], first + second)


@triton.jit
def nonsense(a, M: tl.constexpr):
    tl.store(a, tl.arange(M // 0, "x")[3].shape[7] + tl.dot(M, None))
    nonsense(a, M)


CONSTANTS = {"M": 64, "N": 16, "HEADS": 4, "SCANS": 0, "bias": None}


@pytest.mark.contract
def test_tiles_are_followed_through_helpers_loops_and_branches():
    found = workload_of(products, CONSTANTS)
    assert (found.dot, found.dot_elements) == (1, 64 * 32 * 16)
    assert (found.memory, found.memory_elements) == (3, 64 * 32 + 16 * 32 + 64)
    assert found.pipelined_elements == 64 * 32 + 16 * 32
    assert (found.reduction_elements, found.scan) == (64 * 16, 0)
    assert workload_of(products, CONSTANTS | {"bias": object()}).memory_elements == found.memory_elements + 64 * 16
    assert workload_of(products, CONSTANTS | {"SCANS": 3}).scan_elements == 3 * 64 * 16
    assert workload_of(products, CONSTANTS | {"HEADS": 4096}) == found


def test_a_tile_is_followed_through_a_split():
    assert workload_of(halves, {"M": 64}).memory_elements == 64 * 128 + 64 * 64


def test_a_source_that_cannot_compile_still_has_a_prediction():
    assert workload_of(nonsense, {"M": 64}) != Workload()
    assert 0 < predicted_launch_seconds(nonsense, {"M": 64, "num_warps": "four"}) < 1


@pytest.mark.contract
def test_a_binary_has_the_prediction_of_its_launch():
    def predict(**config):
        arguments = dict(zip(("x", "out", "n"), vectors("cpu"), strict=True)) | {"FAULT": None} | config
        seconds = predicted_seconds(double, Specialiser(double, DEFAULT_TARGET)(arguments))
        assert seconds == predicted_launch_seconds(double, arguments)
        return seconds

    assert predict(BLOCK=64) < predict(BLOCK=8192) < predict(BLOCK=8192, num_warps=1)


def test_a_prediction_needs_no_library_of_the_search():
    script = "import sys, smarttune.calls.compile_cost; assert not {'optuna', 'sklearn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.contract
@pytest.mark.parametrize("how", [{"effort": "thorough"}, {"policy": "exhaustive"}])
def test_a_dropped_config_is_explained_and_left_to_a_fuller_search(launch_device, how, capsys):
    configs = [*blocks(64, 128, 256, 512), OUTLIER]
    doubles(autotuned(configs=configs), launch_device)
    (first,) = stored_winners()
    (key,) = first.dropped
    assert "endless" in key
    main(["show", "--trials"])
    assert "dropped: predicted to compile" in capsys.readouterr().out
    loser = next(each for each in configs if each.kwargs["BLOCK"] != first.config["BLOCK"])
    for same_or_fewer in (configs, [each for each in configs if each is not loser]):
        doubles(autotuned(configs=same_or_fewer), launch_device)
        assert list(stored_winners()) == [first]
    doubles(autotuned(configs=configs, compile_timeout=3, **how), launch_device)
    assert any(key in winner.timings and not winner.dropped for winner in stored_winners())
