"""`install(plain=True)`: kernels that have no tuner."""

import re
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime import KernelInterface

import smarttune
from smarttune import TuningWarning
from smarttune.dispatch import plain
from tests.kernel.parts import BLOCKS, ROOT, autotuned, double, doubled, doubles, over_n, vectors


@pytest.fixture(autouse=True)
def few_values(monkeypatch):
    monkeypatch.setattr(plain, "VALUES", {"num_warps": (2, 8), "num_stages": (1,), "maxnreg": (64,)})


@triton.jit
def add_one(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


@triton.jit
def total_of(x, n):
    total = 0.0
    for at in range(n):
        total += tl.load(x + at)
    return total


@triton.jit
def sum_and_warps(x, out, n, num_warps: tl.constexpr):
    tl.store(out, total_of(x, n))
    tl.store(out + 1, num_warps)


@gluon.jit
def gluon_copy(x, out, BLOCK: gl.constexpr):
    at = gl.arange(0, BLOCK, layout=gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + at, gl.load(x + at))


def tried(result):
    names = {name for trial in result.trials for name in trial.config}
    return {name: {trial.config[name] for trial in result.trials} for name in names}


@pytest.mark.contract
def test_each_bucket_is_tuned_once_against_the_callers_options(launch_device, searches):
    getitem = KernelInterface.__getitem__
    with smarttune.install(plain=True) as installation:
        for n, block, count in ((100, 64, 1), (120, 64, 1), (128, 64, 2), (100, 128, 3)):
            x = torch.zeros(n, device=launch_device)
            launched = add_one[over_n](x, n, BLOCK=block, num_warps=1)
            assert x.eq(1).all() and len(searches) == count
    assert KernelInterface.__getitem__ is getitem
    assert tried(searches[0]) == {"num_warps": {1, 2, 8}, "num_stages": {3}, "maxnreg": {None, 64}}
    (baseline,) = (trial for trial in searches[0].trials if trial.is_baseline)
    assert baseline.config == {"num_warps": 1, "num_stages": 3, "maxnreg": None}
    assert launched.metadata.num_warps == searches[-1].best_config.num_warps
    assert re.search(r"^  add_one: \d\.\d\dx( to \d\.\d\dx)? over 3 keys, ", str(installation), re.MULTILINE)

    with smarttune.install(plain=True) as again:
        add_one[over_n](x, n, BLOCK=block, num_warps=1)
    assert x.eq(2).all() and (again.kernels, again.searches) == (["add_one"], 0)
    assert f"add_one: {searches[-1].speedup:.2f}x" in str(again)


def test_an_option_that_the_kernel_reads_is_left_alone(launch_device, searches):
    x, out = torch.ones(8, device=launch_device), torch.zeros(2, device=launch_device)
    with smarttune.install(plain=True):
        triton.heuristics({"num_stages": lambda args: args["n"] // 4})(sum_and_warps)[(1,)](x, out, 8, num_warps=2)
        assert out.tolist() == [8, 2]
        sum_and_warps[(1,)](x, out, 4, 8)
        assert out.tolist() == [4, 8]
    (result,) = searches
    assert tried(result) == {"num_stages": {1, 2}, "maxnreg": {None, 64}}


@pytest.mark.gpu
@pytest.mark.contract
def test_the_warps_of_a_gluon_kernel_are_left_alone(searches):
    x, out, _ = vectors("cuda", 128)
    with smarttune.install(plain=True):
        gluon_copy[(1,)](x, out, 128, num_warps=4)
    assert torch.equal(x, out) and "num_warps" not in tried(searches[0])


@pytest.mark.gpu
def test_options_that_change_the_output_cannot_win(searches):
    @triton.jit
    def threads(out):
        tl.store(out, tl.extra.cuda.num_threads())

    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    with smarttune.install(plain=True), pytest.warns(TuningWarning, match="not what the baseline gives"):
        threads[(1,)](out, num_warps=4)
    assert out.item() == 128


@pytest.mark.gpu
@pytest.mark.contract
def test_a_launch_under_torch_compile_or_during_a_capture(searches):
    def launch(x):
        return doubled(x + 1, BLOCK=64)

    x, graph = torch.randn(100, device="cuda"), torch.cuda.CUDAGraph()
    launch(x[:50])
    with smarttune.install(plain=True):
        with torch.cuda.graph(graph):
            captured = launch(x[:50])
        assert not searches
        assert torch.equal(torch.compile(launch, backend="aot_eager")(x), 2 * (x + 1))
    graph.replay()
    assert torch.equal(captured, 2 * (x[:50] + 1))


def test_kernels_under_a_tuner_or_in_a_tuned_function_are_not_tuned_again(launch_device, searches):
    x = torch.randn(100, device=launch_device)
    with smarttune.install(plain=True) as installation:
        doubles(autotuned(), launch_device)
        assert torch.equal(smarttune.autotune(space=BLOCKS)(doubled)(x), 2 * x)
    assert [len(result.trials) for result in searches] == [3, 3] and not installation.kernels


def test_without_a_search_the_callers_options_stay(launch_device, searches, monkeypatch):
    x = torch.zeros(100, device=launch_device)
    with smarttune.install(plain=True):
        add_one[over_n](x, 100, BLOCK=64, num_warps=1)
        monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
        with pytest.warns(TuningWarning, match="it uses its baseline"):
            assert add_one[over_n](x, 50, BLOCK=64, num_warps=1).metadata.num_warps == 1
    assert x.tolist() == [2] * 50 + [1] * 50 and len(searches) == 1


def test_a_launch_whose_own_options_fail_in_a_trial_is_left_as_it_is(launch_device):

    x, out = torch.ones(200, device=launch_device), torch.zeros(200, device=launch_device)
    with smarttune.install(plain=True) as installation:
        with (
            pytest.warns(TuningWarning, match="keeps the options of this launch"),
            pytest.raises(triton.CompilationError),
        ):
            double[over_n](x, out, 200, BLOCK=100)
        double[over_n](x, out, 200, BLOCK=128)
    assert out.eq(2).all() and installation.left_to_triton == installation.kernels == ["double"]


def test_run_plain_reports_each_kernels_gain(launch_device, tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "from smarttune.dispatch import plain\n"
        "from tests.kernel.parts import doubled\n"
        f"plain.VALUES = {plain.VALUES}\n"
        f"print(doubled(torch.ones(64, device={launch_device!r}), BLOCK=64).sum().item())\n"
    )
    command = [sys.executable, "-m", "smarttune", "run", "--plain", str(tmp_path / "script.py")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout == "128.0\n" and "Warning" not in done.stderr
    assert re.search(r"^  double: \d\.\d\dx, ", done.stderr, re.MULTILINE)
