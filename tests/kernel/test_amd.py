"""Real compilation for gfx942, with launches in the interpreter. None of this has run on an AMD GPU."""

import pytest
import torch
import triton

import smarttune
from smarttune.bench import compare
from smarttune.bench.launch import Memory
from smarttune.core import errors
from smarttune.demo import matmul
from smarttune.triton_compat import installation
from smarttune.triton_compat.compiler import lacking_options
from smarttune.triton_compat.patches import stand_in_driver
from smarttune.triton_compat.targets import TARGETS
from tests.kernel.parts import autotuned, doubles, statuses, tune_double, vectors
from tests.kernel.test_compiling import NoMisses, compile_here

pytestmark = pytest.mark.usefixtures("one_finalist")
BOTH_VENDORS = {"BLOCK": [64, 128], "waves_per_eu": [1, 2], "maxnreg": [None, 128]}


@pytest.fixture(autouse=True)
def triton_stays_as_the_workers_have_it():
    """Otherwise forks of this process would compile from then on."""
    before = installation.digests()
    yield
    assert installation.modules_unlike(before) == []


@pytest.fixture(autouse=True)
def nothing_noted_yet(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


@pytest.fixture
def gfx942(monkeypatch):
    monkeypatch.setenv("SMARTTUNE_TARGET", "gfx942")
    return TARGETS["gfx942"]


def tune_matmul(**options):
    a, b, c = (torch.randn(64, 64).half() for _ in range(3))
    args = a, b, c, 64, 64, 64
    return args, smarttune.optimize(matmul.matmul, args, matmul.grid, expected={"c": a @ b}, **options)


@pytest.mark.contract
def test_amds_options_reach_the_binary_and_the_launch_finds_it_cached(gfx942, empty_cache):
    tiles = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32}
    options = [(1, 16, 1), (3, 16, 1), (1, 32, 1), (1, 16, 2)]
    names = "waves_per_eu", "matrix_instr_nonkdim", "kpack"
    args, result = tune_matmul(configs=[triton.Config(tiles | dict(zip(names, each, strict=True))) for each in options])
    assert statuses(result) == ["ok"] * 4
    assert "gfx942" in result.device
    binaries = set()
    with triton.knobs.cache.scope(), stand_in_driver(gfx942):
        triton.knobs.cache.manager_class = NoMisses
        # A new function, since Triton remembers each device's target.
        kernel = triton.jit(matmul.matmul.fn)
        for trial in result.trials:
            compiled, waves = kernel.warmup(*args, grid=matmul.grid, **trial.config), trial.config["waves_per_eu"]
            assert f'"amdgpu-waves-per-eu"="{waves}' in compiled.asm["llir"]
            assert "v_mfma_f32_{0}x{0}".format(trial.config["matrix_instr_nonkdim"]) in compiled.asm["amdgcn"]
            assert f".vgpr_count:     {trial.registers}\n" in compiled.asm["amdgcn"]
            assert trial.shared_bytes == compiled.metadata.shared
            binaries.add(compiled.kernel)
        with pytest.raises(AssertionError, match="compiled again"):
            kernel.warmup(*args, grid=matmul.grid, **tiles, waves_per_eu=2)
    assert len(binaries) >= 3


@pytest.mark.contract
def test_spills_and_the_lds_limit_are_read_from_the_binary(gfx942):
    tiles = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32}
    configs = [triton.Config(tiles | {"waves_per_eu": waves}, num_stages=2) for waves in (1, 8)]
    configs.append(triton.Config({"BLOCK_M": 32, "BLOCK_N": 32, "BLOCK_K": 256}, num_stages=5))
    trials = {trial.config.get("waves_per_eu"): trial for trial in tune_matmul(configs=configs)[1].trials}
    assert trials[1].spills == 0 and trials[1].registers > 64
    assert trials[8].spills > 0 and trials[8].registers <= 512 // 8
    assert trials[None].status == "out_of_resources"
    assert "the limit is 65536" in trials[None].error


@pytest.mark.parametrize(
    ("target", "dropped", "kept"), [("sm_90", "waves_per_eu", "maxnreg"), ("gfx942", "maxnreg", "waves_per_eu")]
)
def test_one_space_serves_both_vendors(monkeypatch, target, dropped, kept):
    monkeypatch.setenv("SMARTTUNE_TARGET", target)

    def constraint(config):
        return config["BLOCK"] == 64 or (config["waves_per_eu"], config["maxnreg"]) == (2, 128)

    note = f"{target} has no {dropped}, so double is tuned without: 3 configs in place of 5"
    with pytest.warns(smarttune.TuningWarning, match=note):
        result = tune_double(vectors("cpu"), space=BOTH_VENDORS, constraint=constraint)
    assert [list(trial.config) for trial in result.trials] == [["BLOCK", kept]] * 3
    assert statuses(result) == ["ok"] * 3
    assert dropped not in result.best_config.all_kwargs()
    assert note in str(result)


def test_the_decorator_drops_amds_options_on_nvidia(launch_device, searches):
    configs = [triton.Config({"BLOCK": size, "kpack": pack}) for size in (64, 128) for pack in (1, 2)]
    with pytest.warns(smarttune.TuningWarning, match="has no kpack") as caught:
        for options in ({"configs": configs}, {"configs": configs[:1]}, {"space": {"kpack": [1, 2], "BLOCK": [64]}}):
            assert list(doubles(autotuned(**options), launch_device).kwargs) == ["BLOCK"]
    assert len(caught) == 1
    assert [len(result.trials) for result in searches] == [2]
    assert configs[0].kwargs == {"BLOCK": 64, "kpack": 1}


def test_a_space_of_nothing_but_foreign_options_is_one_config():
    with pytest.warns(smarttune.TuningWarning, match="has no kpack"):
        assert statuses(tune_double(vectors("cpu"), kwargs={"BLOCK": 64}, space={"kpack": [1, 2]})) == ["ok"]


@pytest.mark.contract
def test_an_option_that_is_refused_or_overwritten_counts_as_lacking(monkeypatch):
    assert lacking_options(TARGETS["gfx942"]) == {"maxnreg", "num_ctas"}
    assert "kpack" in lacking_options(TARGETS["gfx950"])
    assert lacking_options(TARGETS["sm_90"]) == {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}
    monkeypatch.setenv("SMARTTUNE_TARGET", "mi300")
    with pytest.raises(smarttune.TuningError, match="SMARTTUNE_TARGET must be one of"):
        tune_double(vectors("cpu"))


@pytest.mark.parametrize(("kind", "bits"), [("bytes", 8), ("float16", 16)])
def test_the_comparison_of_outputs_compiles_for_amd(gfx942, kind, bits):
    values = Memory(0, f"uint{bits}")
    arguments = values, values, values, Memory(0), Memory(0, "float64"), 1000, 0.1, 0.0, kind, True, True, 8
    named = dict(zip(compare._compare.arg_names, arguments, strict=True))
    assert compile_here(compare._compare, gfx942, **named).metadata.target.arch == "gfx942"
