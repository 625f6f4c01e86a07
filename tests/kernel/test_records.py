"""Records of launches, bundles and the mode `strict`, within one process."""

import enum
import json
import sys
import time
import types
import warnings

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import smarttune
from smarttune.bench.machine import Machine
from smarttune.cli import main
from smarttune.dispatch import recording
from smarttune.engine.session import SESSION
from smarttune.store import records
from smarttune.store.records import Record, RecordedLaunch, RecordFile, record_files
from smarttune.triton_compat.compiler import Specialiser, cache_name, is_cached
from smarttune.triton_compat.plain_launches import LiveKernels, live_specialisation, place_of, plain_launch
from tests.kernel.parts import autotuned, blocks, double, doubles, over_n, vectors

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("one_finalist")]
FACTOR = tl.constexpr(2)
settings = types.ModuleType("settings")
settings.FACTOR = tl.constexpr(2)


class Kind(enum.Enum):
    PLAIN = 1


@triton.jit
def negated(value):
    return -value


@triton.jit
def anything(x, count, scale, flag, sizes, absent, NAME: tl.constexpr, TYPE: tl.constexpr, OTHER: tl.constexpr):
    if NAME == "Dropout":
        tl.store(x, count)


@smarttune.autotune(blocks(), ["n"])
@triton.jit
def by_global(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, FACTOR * tl.load(x + at, at < n), at < n)


@triton.jit
def by_setting(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, settings.FACTOR * tl.load(x + at, at < n), at < n)


@triton.jit
def gather(x, out, rows, width, stride, start, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    for row in range(rows):
        tl.store(out + row * width + at, tl.load(x + start + row * stride + at, at < width), at < width)


@triton.jit
def copy_block(source, out, row, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at[:, None] * BLOCK + at, source.load([row, 0]))


@pytest.fixture
def new_process(empty_cache, tmp_path, monkeypatch):
    """Gives a function after which this process is like a new one with an empty cache. It gives that cache."""

    def forget():
        recording._recordings.clear()
        for kernel in (double, by_global.fn, by_setting, gather, copy_block):
            kernel.device_caches.clear()
            kernel.hash = None
            kernel.used_global_vals = {}
        monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / f"cache {time.time()}"))
        return cache

    forget()
    yield forget
    forget()


def only(kernel):
    return autotuned(kernel, configs=blocks(64))


def wait_for_record():
    while SESSION.recalled.job is not None:
        time.sleep(0.02)


def compiled(cache):
    return sorted(path.stem for path in cache.glob("*/*.cubin"))


@pytest.mark.parametrize("count", [1, 16, 17, 2**40])
@pytest.mark.parametrize("other", [None, True, 0.5, float("inf"), (1, (2, 3)), tl.constexpr(4), negated, Kind.PLAIN])
def test_a_launch_gives_the_same_binary_after_the_way_through_json(count, other):
    target = Machine.default().target
    x = torch.empty(8, dtype=torch.float16)
    arguments = x[count % 2 :], count, 0.1, False, (x, 1, 32), None, "Dropout", tl.bfloat16, other
    spec = Specialiser(anything, target).of_call(arguments, {"num_warps": 8, "enable_fp_fusion": False})
    launch = RecordedLaunch.from_json(json.loads(json.dumps(plain_launch(anything, spec, target).to_json())))
    again = live_specialisation(anything, launch, target)
    assert again.digest == spec.digest and cache_name(anything, again, target) == cache_name(anything, spec, target)


def test_a_kernel_that_has_lost_its_winners_gets_its_whole_list_ahead(launch_device, new_process):
    doubles(only(double), launch_device)
    doubles(only(by_global.fn), launch_device)
    cache = new_process()
    doubles(only(double), launch_device)
    wait_for_record()
    assert compiled(cache) == ["by_global"] * 3 + ["double"]


def test_a_value_that_is_set_after_the_start_gives_no_wrong_binary(launch_device, new_process, monkeypatch):
    for kernel in (double, by_global.fn, by_setting):
        doubles(only(kernel), launch_device)
    cache = new_process()
    doubles(only(double), launch_device)
    wait_for_record()
    assert "by_global" in compiled(cache) and "by_setting" not in compiled(cache)
    monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(3))
    monkeypatch.setattr(settings, "FACTOR", tl.constexpr(3))
    for kernel in (by_global.fn, by_setting):
        x, out, n = vectors(launch_device)
        target = Machine.default().target
        assert not is_cached(kernel, Specialiser(kernel, target).of_call((x, out, n), {"BLOCK": 64}), target)
        only(kernel)[over_n](x, out, n)
        assert torch.equal(out, 3 * x)


def test_a_kernel_that_inductor_has_stripped_of_its_function_hides_no_other(monkeypatch):
    @triton.jit
    def local(x):
        pass

    stripped = triton.jit(negated.fn)
    stripped.fn = None
    monkeypatch.setitem(globals(), "stripped", stripped)
    kernels = LiveKernels(may_scan=True)
    assert kernels.find(place_of(local)) == (local, None)
    assert kernels.find(f"{__name__}:stripped") is None


def test_a_stale_or_damaged_record_imports_nothing_and_runs_nothing(launch_device, new_process, tmp_path, monkeypatch):
    doubles(only(double), launch_device)
    doubles(only(by_global.fn), launch_device)
    (path,) = record_files()
    first, *rest = path.read_text().strip().splitlines()
    launch = json.loads(first)
    (tmp_path / "not_imported.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: pytest.fail("a module's code was run") if name == "double" else getattr(None, name)
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    changes = [{"place": "not_imported:double"}, {"place": "lazy:double"}, {"place": "os:system"}, {"arguments": {}}]
    changes += [{"options": {"ptx_options": "--version"}}, {"arguments": []}, {"binary": "../x"}]
    stale = [json.dumps(launch | {"compiler": "", "options": {"num_warps": 1}} | change) for change in changes[:-1]]
    lines = [first, *stale, json.dumps(launch | changes[-1]), first[:40], "[1]", *rest]
    path.write_bytes("\n".join(lines).encode() + b"\n\xff")
    cache = new_process()
    doubles(only(double), launch_device)
    wait_for_record()
    assert set(compiled(cache)) == {"by_global", "double"} and compiled(cache).count("double") == 1
    assert "not_imported" not in sys.modules


def test_a_winner_that_the_users_timer_has_launched_first_is_recorded(launch_device, new_process):
    def do_bench(call, quantiles):
        call()
        return 1.0

    winner = doubles(autotuned(do_bench=do_bench, baseline={"BLOCK": 64}, configs=blocks(64, 512)), launch_device)
    (record,) = map(Record.read, record_files())
    assert ["constexpr", winner.kwargs["BLOCK"]] in [launch.arguments["BLOCK"] for launch in record.launches]


def test_a_background_winner_is_recorded_before_it_is_launched(launch_device):
    tuner = autotuned(mode="background", configs=blocks(16, 1024))
    doubles(tuner, launch_device, 1024)
    assert smarttune.wait(120)
    (winner,) = tuner.cache.values()
    (record,) = map(Record.read, record_files())
    assert ["constexpr", winner.kwargs["BLOCK"]] in [launch.arguments["BLOCK"] for launch in record.launches]


def test_a_record_grows_only_by_what_is_new_and_a_full_one_keeps_this_run(monkeypatch, capsys):
    monkeypatch.setattr(records, "MAX_LAUNCHES", 4)

    def run(*blocks):
        file = RecordFile("k")
        for block in blocks:
            file.add(RecordedLaunch("k", "m:k", {"B": ["constexpr", block]}, {}))
            file.add_sizes("m:k", {"n": block, "width": 8})
        record = Record.read(file.path)
        assert record.varying == {"m:k": {"n"}} and record.sizes == {"m:k": {"n": 1, "width": 8}}
        return [launch.arguments["B"][1] for launch in record.launches], file.path.stat().st_size

    assert run(1, 2) == run(2, 1)
    assert run(2, 3)[0] == [1, 2, 3] and run(3, 4, 5)[0] == [3, 4, 5] and run(*range(5, 11))[0] == [5, 6, 7, 8]
    assert main(["clean", "k"]) == 0 and "1 record of launches" in capsys.readouterr().out and not record_files()


def test_strict_raises_each_time_and_names_the_new_argument(launch_device, searches):
    doubles(autotuned(), launch_device, 256)
    tuner = autotuned(mode="strict")
    doubles(tuner, launch_device, 256)
    for _ in range(2):
        x, out, n = vectors(launch_device, 512)
        before = out.clone()
        with pytest.raises(smarttune.TuningError, match=r"double has no winner .*: n is 512, and the nearest .* 256"):
            tuner[over_n](x, out, n)
        assert torch.equal(out, before)
    with pytest.raises(smarttune.TuningError, match=r"x\.dtype is float16"):
        doubles(tuner, launch_device, 256, torch.float16)
    assert len(searches) == 1


def test_strict_compiles_nothing_even_for_a_stored_winner(launch_device, new_process):
    doubles(autotuned(), launch_device, 256)
    cache = new_process()
    with pytest.raises(smarttune.TuningError, match="double would have to be compiled: this launch is known"):
        doubles(autotuned(mode="strict"), launch_device, 256)
    assert not compiled(cache)


def test_strict_reads_only_the_exports_once_there_are_any(launch_device, tmp_path, monkeypatch):
    doubles(autotuned(), launch_device, 256)
    main(["export", str(tmp_path / "winners.json")])
    doubles(autotuned(), launch_device, 512)
    monkeypatch.setenv("SMARTTUNE_WINNERS", str(tmp_path / "winners.json"))
    doubles(autotuned(mode="frozen"), launch_device, 512)
    with smarttune.install("strict") as installation:
        tuner = triton.autotune(blocks(), ["n"])(double)
        doubles(tuner, launch_device, 256)
        with pytest.raises(smarttune.TuningError, match="n is 512, and the nearest winner has 256"):
            doubles(tuner, launch_device, 512)
    assert not installation.left_to_triton


def gathers(device, rows, width, stride, start):
    x = torch.randn(4096, device=device)
    out = torch.empty(rows, width, device=device)
    binary = smarttune.autotune(blocks(512), [])(gather)[(1,)](x, out, rows, width, stride, start)
    assert torch.equal(out, x.as_strided((rows, width), (stride, 1), start))
    return binary


@pytest.fixture
def deploy(new_process, tmp_path, monkeypatch):
    """Gives a function after which this process has a bundle of its launches so far, and is strict."""

    def bundle():
        assert main(["export", str(tmp_path / "app.bundle"), "--format", "bundle"]) == 0
        cache = new_process()
        monkeypatch.setenv("SMARTTUNE_MODE", "strict")
        assert smarttune.load_winners(tmp_path / "app.bundle") == 0
        return cache

    return bundle


def test_after_a_single_launch_any_size_may_vary_and_each_way_gets_its_own_binary(launch_device, deploy, monkeypatch):
    gathers(launch_device, 16, 32, 64, 16)
    cache = deploy()
    with warnings.catch_warnings():
        warnings.simplefilter("error", smarttune.TuningWarning)
        ways = [(16, 32, 64, 16), (1, 32, 64, 16), (16, 31, 64, 16), (16, 1, 64, 16), (3, 5, 7, 9)]
        bundled = [gathers(launch_device, *sizes).asm["sass"] for sizes in ways]
    with pytest.warns(smarttune.TuningWarning, match="gather assumes nothing of rows, stride, width"):
        gathers(launch_device, 1, 32, 1, 5)
    x = torch.zeros(4096, device=launch_device)
    with pytest.raises(smarttune.TuningError, match="x is an unaligned tensor of fp32, and the nearest binary has an"):
        smarttune.autotune(blocks(512), [])(gather)[(1,)](x[1:], x, 16, 32, 64, 16)
    assert not compiled(cache) and len(set(bundled)) == len(ways)
    # But for a size of 1, which stays an argument, the machine code is what Triton makes of the kernel's source.
    monkeypatch.delenv("SMARTTUNE_MODE")
    monkeypatch.setattr(SESSION.store, "exports", {})
    gather.device_caches.clear()
    assert [gathers(launch_device, *sizes).asm["sass"] for sizes in ways[::2]] == bundled[::2] and compiled(cache)


def test_a_bundle_has_no_binary_for_a_changed_kernel(launch_device, deploy, monkeypatch):
    doubles(only(by_setting), launch_device)
    deploy()
    doubles(only(by_setting), launch_device)
    by_setting.device_caches.clear()
    monkeypatch.setattr(settings, "FACTOR", tl.constexpr(3))
    with pytest.raises(smarttune.TuningError, match="a value that it reads, has changed since the bundle was written"):
        doubles(only(by_setting), launch_device)


@pytest.mark.gpu
def test_a_bundle_serves_tensor_descriptors_inside_a_graph_capture(deploy):
    x = torch.randn(128, 32, device="cuda")
    out = torch.zeros(32, 32, device="cuda")
    with smarttune.install():
        copy_block[(1,)](TensorDescriptor.from_tensor(x, [32, 32]), out, 32, 32)
        cache = deploy()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            copy_block[(1,)](TensorDescriptor.from_tensor(x, [32, 32]), out, 7, 32)
    graph.replay()
    assert torch.equal(out, x[7:39]) and not list(cache.glob("*/*.*"))
