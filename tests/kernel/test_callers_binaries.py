"""Whatever a program has done to Triton or to its kernels, the cache gets the binaries that it would compile itself."""

import itertools
import types

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend
from triton.language import semantic, standard
from triton.runtime.cache import FileCacheManager

import smarttune
from smarttune.triton_compat.compiler import Specialiser, is_cached
from smarttune.triton_compat.patches import stand_in_driver
from smarttune.triton_compat.targets import DEFAULT_TARGET
from smarttune.workers.process import Spawner
from tests.kernel.parts import run_script, statuses

pytestmark = pytest.mark.usefixtures("one_finalist")
NUMBERS = itertools.count()
MODULE = """
import torch, triton, triton.language as tl
from triton.language import standard

settings = __import__("types").ModuleType("settings")
settings.SHIFT = SHIFT = tl.constexpr(0.0)

@triton.jit
def helper(x, shift: tl.constexpr = 0.0):
    return x + shift

@triton.jit
def other_helper(x):
    return x + 1.0

@triton.constexpr_function
def by_torch():
    return 1.0 if torch.backends.cudnn.benchmark else 0.0

@triton.jit
def kernel(x, out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    value = tl.load(x + at)
    tl.store(out + at, BODY)
"""
USUAL = "helper(tl.floor(value)) + SHIFT + settings.SHIFT"


@pytest.fixture
def load(tmp_path, empty_cache):
    def module_with(body):
        path = tmp_path / f"kernels_{next(NUMBERS)}.py"
        path.write_text(MODULE.replace("BODY", body))
        module = types.ModuleType(path.stem)
        exec(compile(path.read_text(), str(path), "exec"), vars(module))
        return module

    return module_with


@pytest.fixture
def forks(monkeypatch):
    made, fork_caller = [], Spawner.fork_caller
    monkeypatch.setattr(Spawner, "fork_caller", lambda spawner: made.append(1) or fork_caller(spawner))
    return made


def search(kernel, expected, device="cpu", warps=(1, 2)):
    x = torch.linspace(0.1, 0.9, 64, device=device)
    space, expected = {"BLOCK": [64], "num_warps": list(warps)}, {"out": expected(x)}
    result = smarttune.optimize(kernel, (x, torch.zeros_like(x)), (1,), space=space, expected=expected)
    assert statuses(result) == ["ok"] * len(warps)


def own_ptx(kernel, warps):
    kernel.device_caches.clear()
    with stand_in_driver(DEFAULT_TARGET):
        return kernel.warmup(torch.ones(64), torch.ones(64), BLOCK=64, num_warps=warps, grid=(1,)).asm["ptx"]


def assert_cache_has_own_binary(kernel, monkeypatch, tmp_path):
    spec = Specialiser(kernel, DEFAULT_TARGET).of_call((torch.ones(64), torch.ones(64)), {"BLOCK": 64, "num_warps": 2})
    assert is_cached(kernel, spec, DEFAULT_TARGET)
    cached = own_ptx(kernel, 2)
    with monkeypatch.context() as patches:
        patches.setenv("TRITON_CACHE_DIR", str(tmp_path / f"unused_{next(NUMBERS)}"))
        assert cached == own_ptx(kernel, 2)
    return cached


@tl.core.builtin
def floor_plus_one(x, _semantic=None):
    return _semantic.add(tl.math.floor(x, _semantic=_semantic), 1.0, True)


def multiplying(self, left, right, sanitize_overflow):
    return self.mul(left, right, sanitize_overflow)


@pytest.mark.parametrize(
    ("body", "owner", "name", "replacement", "expected"),
    [
        ("tl.floor(value)", tl, "floor", floor_plus_one, torch.ones_like),
        ("tl.floor(value)", tl, "floor", tl.ceil, torch.ones_like),
        ("standard.sigmoid(value)", standard, "sigmoid", None, lambda x: x + 1),
        ("value - 2.0", semantic.TritonSemantic, "sub", multiplying, lambda x: 2 * x),
    ],
    ids=["builtin", "alias", "jit function", "method"],
)
@pytest.mark.contract
def test_a_replaced_member_of_the_language_is_compiled_and_checked(
    load, monkeypatch, tmp_path, forks, body, owner, name, replacement, expected
):
    module = load(body)
    monkeypatch.setattr(owner, name, replacement or module.other_helper)
    search(module.kernel, expected)
    assert_cache_has_own_binary(module.kernel, monkeypatch, tmp_path)
    assert forks


@pytest.mark.contract
def test_a_stage_that_is_patched_after_the_workers_have_started_and_then_restored(load, monkeypatch, tmp_path, forks):
    def marked_ptx(*args):
        return make_ptx(*args) + "\n// marked\n"

    make_ptx, kernel = CUDABackend.make_ptx, load("value").kernel
    search(kernel, torch.clone, warps=[1])
    with monkeypatch.context() as patches:
        patches.setattr(CUDABackend, "make_ptx", marked_ptx)
        search(kernel, torch.clone, warps=[2])
        assert "// marked" in assert_cache_has_own_binary(kernel, monkeypatch, tmp_path)
    search(kernel, torch.clone, warps=[4])
    assert ("// marked" in own_ptx(kernel, 4), len(forks)) == (False, 1)


class Elsewhere(FileCacheManager):
    def __init__(self, key, **options):
        super().__init__(f"elsewhere/{key}", **options)


@pytest.mark.contract
def test_a_knob_that_no_variable_carries(load, empty_cache):
    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = Elsewhere
        search(load("value").kernel, torch.clone)
    assert len(list(empty_cache.glob("elsewhere/*/kernel.cubin"))) == 2


@pytest.mark.contract
def test_a_setting_of_torch_that_a_constexpr_function_reads(load, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    kernel = load("value + by_torch()").kernel
    smarttune.optimize(kernel, (torch.ones(64), torch.ones(64)), (1,), space={"BLOCK": [64], "num_warps": [2]})
    assert "0f3F800000" in assert_cache_has_own_binary(kernel, monkeypatch, tmp_path)


ONE = tl.constexpr(1.0)
EDITS = {
    "global": lambda module: setattr(module, "SHIFT", ONE),
    "attribute of a module": lambda module: setattr(module.settings, "SHIFT", ONE),
    "helper": lambda module: setattr(module, "helper", module.other_helper),
    "source of a helper": lambda module: module.helper._unsafe_update_src(module.helper.src.replace("+ shift", "+ 1")),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.contract
def test_an_edit_gets_a_key_of_its_own(load, monkeypatch, tmp_path, forks, edit):
    module = load(USUAL)
    search(module.kernel, torch.zeros_like, warps=[2])
    old_hash, old_ptx = module.kernel.hash, own_ptx(module.kernel, 2)
    EDITS[edit](module)
    search(module.kernel, torch.ones_like, warps=[2])
    assert (module.kernel.hash != old_hash, dict(module.kernel.device_caches), forks) == (True, {}, [])
    assert assert_cache_has_own_binary(module.kernel, monkeypatch, tmp_path) != old_ptx


@pytest.mark.parametrize("edit", ["global", "helper"])
@pytest.mark.contract
def test_an_edit_between_a_plain_launch_and_the_first_search(load, edit):
    module, unedited = load(USUAL), load(USUAL).kernel
    own_ptx(module.kernel, 1)
    EDITS[edit](module)
    search(module.kernel, torch.ones_like, warps=[2])
    assert "0f3F800000" in own_ptx(module.kernel, 2)
    assert "0f3F800000" not in own_ptx(unedited, 2)


def test_a_kernel_that_was_launched_and_not_edited_keeps_its_hash_and_binaries(load):
    kernel = load(USUAL).kernel
    own_ptx(kernel, 1)
    before = kernel.hash, kernel.device_caches
    search(kernel, torch.zeros_like, warps=[2])
    assert (kernel.hash, kernel.device_caches) == before


@pytest.mark.gpu
def test_forks_compile_for_a_process_that_uses_cuda(load, monkeypatch, forks):
    monkeypatch.setattr(tl, "floor", floor_plus_one)
    search(load("tl.floor(value)").kernel, torch.ones_like, "cuda")
    assert len(forks) == 2


@pytest.mark.contract
def test_a_function_is_tuned_with_the_binaries_of_a_patched_triton(load, monkeypatch, device, empty_cache):
    kernel = load("tl.floor(value)").kernel

    def floors(x, *, warps):
        kernel[(1,)](x, out := torch.empty_like(x), BLOCK=64, num_warps=warps)
        return out

    monkeypatch.setattr(tl, "floor", tl.ceil)
    x = torch.full((64,), 0.5, device=device)
    result = smarttune.optimize(floors, (x,), space={"warps": [1, 2]}, expected={"return": torch.ones_like(x)})
    assert statuses(result) == ["ok"] * 2
    assert ["math.ceil" in path.read_text() for path in empty_cache.glob("*/kernel.ttir")] == [True] * 2


@triton.jit
def total(x, n, BLOCK: tl.constexpr):
    tl.store(x, tl.sum(tl.full([64], 1.0, tl.float32)))


@pytest.mark.contract
def test_the_usual_libraries_leave_triton_as_the_workers_have_it(launch_device, tmp_path):
    script = f"""
        import contextlib, torch, torch._inductor.compile_fx
        with contextlib.suppress(ModuleNotFoundError):
            import helion.language
        from smarttune.triton_compat.installation import survey
        from smarttune.workers.process import Spawner
        from tests.kernel.parts import autotuned, doubles
        from tests.kernel.test_callers_binaries import total
        del Spawner.fork_caller
        # With no GPU, this interprets one of Triton's own jit functions.
        autotuned(total)[(1,)](torch.ones(100, device={launch_device!r}), 100)
        for n in (100, 200):
            doubles(autotuned(), {launch_device!r}, n)
        print([place for place in survey().replaced if place[0].startswith("triton.language")])
    """
    assert run_script(tmp_path, script)[0].split() == ["[]"]
