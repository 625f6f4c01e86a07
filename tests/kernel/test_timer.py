"""What the L2 cache holds when a launch is timed, how often it is timed, and which gains over a baseline count."""

import contextlib
import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.bench import compare, flush
from smarttune.bench.gpu import Gpu
from smarttune.bench.interpreter import Interpreter
from smarttune.bench.launch import TimedLaunch
from smarttune.bench.machine import Machine
from smarttune.bench.own_kernels import own_builds
from smarttune.bench.runner import Runner
from smarttune.bench.timing_worker import time_in_search, with_bias
from smarttune.core.backend import Timing
from smarttune.core.noise import LEAST_GAIN
from smarttune.core.trial import Trial
from smarttune.engine.scheduler import with_ties_to_baseline
from smarttune.engine.session import SESSION
from smarttune.triton_compat.compile_worker import COMPILER
from smarttune.triton_compat.compiler import Specialiser
from smarttune.triton_compat.targets import DEFAULT_TARGET, TARGETS
from tests.kernel import cuda_stand_in
from tests.kernel.parts import over_n, run_script
from tests.kernel.test_compiling import compile_here


def named_arguments():
    return dict(zip(flush._flush.arg_names, flush.flush_arguments(4096, 1 / flush.PARTS), strict=True))


@pytest.mark.parametrize(("target", "load"), [("sm_90", "ld.global"), ("gfx942", "_load_dword")])
def test_the_compiler_keeps_the_flushs_loads(target, load):
    compiled = compile_here(flush._flush, TARGETS[target], **named_arguments())
    assert compiled.asm["ptx" if target == "sm_90" else "amdgcn"].count(load) >= 2


def test_the_flush_shares_the_comparisons_launcher():
    nvidia = pytest.importorskip("triton.backends.nvidia.driver")
    if not hasattr(nvidia, "make_launcher"):
        pytest.skip("this Triton builds no launchers")
    signature = Specialiser(flush._flush, DEFAULT_TARGET)(named_arguments()).signature
    assert nvidia.make_launcher({}, signature, None) == nvidia.make_launcher({}, compare.SIGNATURE, None)


def test_the_flush_spreads_its_writes_evenly(tmp_path):
    source = """
        import torch
        from smarttune.bench import flush

        for share in (0, 0.25, 1):
            buffer = torch.full((8, flush.WORDS), 7, dtype=torch.int32)
            flush._flush[(8,)](*[buffer] * 5, *flush.flush_arguments(0, share)[5:])
            print(*buffer.amax(1).tolist(), sep="")
    """
    assert run_script(tmp_path, source, TRITON_INTERPRET="1")[0].split() == ["77777777", "07770777", "00000000"]


@pytest.mark.contract
def test_the_flush_goes_through_tritons_launcher_with_one_binary(tmp_path):
    source = """
        import torch, triton
        from smarttune.bench import flush
        from tests.kernel import cuda_stand_in

        buffer = torch.zeros(flush.WORDS, dtype=torch.int32, device=cuda_stand_in.activate())
        launches = []
        triton.knobs.runtime.launch_enter_hook.add(lambda about: launches.append(about.get()["name"]))
        for each in (flush.Flush(buffer.data_ptr(), buffer.nbytes), flush.Flush(0, 0)):
            each(0.0)
            each(1 / flush.PARTS)
        print(launches, len(flush._flush.device_caches[0][0]))
    """
    environment = {} if torch.cuda.is_available() else cuda_stand_in.build(tmp_path)
    assert run_script(tmp_path, source, TRITON_INTERPRET="0", **environment)[0] == f"{['_flush'] * 3} 1\n"


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_the_timer_dirties_the_launchs_share_of_the_cache(share):
    x = torch.ones(1024, device="cuda")
    with contextlib.closing(Gpu("device", can_abandon=False)) as gpu:
        address, size = gpu._shared.flush().address, gpu._shared.flush().size
        gpu.fill(address, 7, size)
        gpu.time([TimedLaunch(lambda: None, x.zero_, written_share=share)], 10.0)
        content = torch.empty(size, dtype=torch.uint8, device="cuda")
        gpu.copy(content.data_ptr(), address, size)
        assert not gpu._gate.is_stuck
    assert size >= 2 * torch.cuda.get_device_properties(0).L2_cache_size
    assert float((content == 0).float().mean()) == pytest.approx(share, abs=0.005)


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def added(x, y, out, n, *, BLOCK):
    add[over_n](x, y, out, n, BLOCK=BLOCK)


@pytest.mark.gpu
@pytest.mark.parametrize(("in_place", "share"), [(False, 1 / 3), (True, 1 / 2)])
@pytest.mark.parametrize("tuned", [(add, over_n), (added, None)], ids=["kernel", "function"])
@pytest.mark.filterwarnings("ignore:.*in this process")
def test_a_timed_launch_knows_the_share_that_it_writes(monkeypatch, tuned, in_place, share):
    def timed(*args):
        found = original(*args)
        shares.append(found.written_share)
        return found

    shares, original = [], Runner.timed
    monkeypatch.setattr(Runner, "timed", timed)
    # Trials run in this process, where they can be watched.
    monkeypatch.setattr(Machine, "lack_of_room", lambda self, copies: "the test says so")
    x, y, out = (torch.randn(1024, device="cuda") for _ in range(3))
    smarttune.optimize(tuned[0], (x, y, x if in_place else out, 1024), tuned[1], space={"BLOCK": [512, 1024]})
    assert shares and shares == pytest.approx([share] * len(shares), abs=0.01)


@pytest.mark.parametrize(
    ("baseline_ms", "gain", "is_kept"),
    [(0.05, 0.02, True), (0.05, 0.03, False), (1.0, 0.02, False), (1.0, 0.005, True)],
)
def test_a_gain_within_the_timers_bias_keeps_the_baseline(baseline_ms, gain, is_kept):
    timings = with_bias(Timing((1 - gain) * baseline_ms)), with_bias(Timing(baseline_ms))
    fastest, baseline = (Trial({"A": each.ms}, final_ms=each.ms, noise_ms=each.noise_ms) for each in timings)
    baseline.is_baseline = True
    assert with_ties_to_baseline([fastest, baseline], LEAST_GAIN)[0] is (baseline if is_kept else fastest)


@pytest.mark.parametrize(
    ("first_ms", "ms", "best_ms", "launches"),
    [
        (1.0, 1.0, math.inf, 11),
        (1.04, 1.04, 1.0, 11),
        (1.1, 1.1, 1.0, 3),
        (2.0, 2.0, 1.0, 1),
        # A slow first launch, and a gap of a microsecond, prove nothing.
        (5.0, 1.0, 1.0, 9),
        (0.004, 0.004, 0.003, 11),
    ],
)
def test_only_a_config_that_may_win_gets_all_its_launches(first_ms, ms, best_ms, launches):
    counts = []
    assert time_in_search(lambda count: counts.append(count) or [ms] * count, first_ms, best_ms) == pytest.approx(ms)
    assert sum(counts) == launches


@pytest.mark.parametrize("offset", [0, 8, 3])
def test_the_search_for_changed_bytes_is_exact_at_any_length_and_alignment(launch_device, offset, request):
    device = Gpu("device", can_abandon=False) if launch_device == "cuda" else Interpreter(can_abandon=False)
    request.addfinalizer(device.close)
    random = np.random.default_rng(offset)
    for size in (1, 7, 8, 9, 4099, 30_000_005 if launch_device == "cuda" else 40_000):
        for changed in ([], [0], [size - 1], random.integers(size, size=3).tolist()):
            # All bytes around the range differ.
            ours, theirs = (torch.full((size + 32,), each, dtype=torch.uint8, device=launch_device) for each in (1, 2))
            theirs[offset : offset + size] = 1
            theirs[[offset + each for each in changed]] = 3
            found = device.comparer.changed_ranges([(ours.data_ptr(), theirs.data_ptr() + offset, size)])
            assert found == [(min(changed), max(changed) + 1) if changed else None]


@pytest.mark.contract
def test_the_timing_workers_own_kernels_can_be_compiled_ahead(tmp_path, empty_cache):
    """The script launches them through Triton's real driver, as the timing worker does."""
    source = """
    import ctypes, types
    from smarttune.bench.compare import GPU_ROWS, Comparer, Operands, limits_for
    from smarttune.bench.flush import Flush
    from tests.kernel import cuda_stand_in

    cuda_stand_in.activate()
    memory = ctypes.create_string_buffer(1 << 21)
    at = ctypes.addressof(memory) + 256 - ctypes.addressof(memory) % 256
    device = types.SimpleNamespace(allocate=lambda *_, **__: at, synchronize=int)
    comparer = Comparer(device, GPU_ROWS, lambda kernel, grid, *args: kernel.run(*args, grid=grid, warmup=False))
    Flush(at, 1 << 20)
    comparer.changed_ranges([(at, at + 8, 1003)])
    for dtype in ("bfloat16", "float32"):
        comparer.compare(Operands(at, at + 4, at), 999, dtype, limits_for(dtype, ()), cleared=dtype == "float32")
    """
    if torch.cuda.is_available():
        pytest.skip("the script's memory is the host's")
    results = SESSION.engine.build_all(COMPILER, own_builds(TARGETS["sm_90"]))
    built = set(empty_cache.rglob("*.cubin"))
    run_script(tmp_path, source, **cuda_stand_in.build(tmp_path))
    assert ({each.crash for each in results}, len(built), set(empty_cache.rglob("*.cubin"))) == ({None}, 8, built)
