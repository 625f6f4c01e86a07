"""What workers compile is what gets launched, and they compile it with little around them."""

import sys
import threading
import types
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.cache import FileCacheManager

import smarttune
from experiments.processes import fork_servers
from smarttune.bench import compare
from smarttune.bench.launch import Memory
from smarttune.calls.landscape import read_landscape
from smarttune.demo import matmul
from smarttune.engine.session import SESSION
from smarttune.triton_compat.compiler import Specialiser, compile_kernel, is_cached, read_program, registers_and_spills
from smarttune.triton_compat.patches import stand_in_driver
from smarttune.triton_compat.sources import Source
from smarttune.triton_compat.targets import DEFAULT_TARGET, Target
from smarttune.triton_compat.ttir import find_access
from tests.kernel.parts import double, over_n, statuses, tune_double, vectors, workers
from tests.test_forks import kill_and_wait

pytestmark = pytest.mark.usefixtures("one_finalist")
OFFSET = tl.constexpr(1.0)
at = "a global that shares a local's name, and cannot be pickled", sys.stdout


@triton.jit
def plus_offset(value):
    return value + OFFSET


library = types.ModuleType("a_module_that_workers_cannot_import")
library.plus_offset, library.unpicklable = plus_offset, sys.stdout


def make_kernel(factor):
    @triton.jit(do_not_specialize=["n"])
    def demanding(x, out, n, BLOCK: tl.constexpr, FINISH: tl.constexpr, SHAPE: tl.constexpr, KIND: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        value = library.plus_offset(tl.load(x + at, at < n).to(KIND) * factor * SHAPE[1])
        tl.store(out + at, FINISH(value), at < n)

    return demanding


class NoMisses(FileCacheManager):
    def get_group(self, filename):
        group = super().get_group(filename)
        assert group is not None, f"{filename} would be compiled again"
        return group


@pytest.mark.contract
def test_no_config_is_compiled_twice(device, empty_cache, monkeypatch):
    kernel, (x, out, n) = make_kernel(tl.constexpr(3)), vectors(device, 1024)
    fixed = {"FINISH": plus_offset, "SHAPE": (1, 2)}
    space = {"BLOCK": [128, 256], "KIND": [tl.float32, tl.float64], "num_warps": [2]}
    result = smarttune.optimize(kernel, (x, out, n), over_n, kwargs=fixed, space=space, expected={"out": 6 * x + 2})
    assert statuses(result) == ["ok"] * 4
    assert len(list(empty_cache.glob("*/demanding.cubin"))) == 4
    assert eval(str(result).splitlines()[1]) == result.best_config

    def launch(config):
        if device == "cuda":
            return kernel[over_n](x, out, n, **fixed, **config)
        with stand_in_driver(DEFAULT_TARGET):
            return kernel.warmup(x, out, n, grid=over_n, **fixed, **config)

    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = NoMisses
        for config in [result.best_config.all_kwargs(), *(trial.config for trial in result.trials)]:
            launch(config)
        with pytest.raises(AssertionError, match="compiled again"):
            launch({"BLOCK": 512, "KIND": tl.float32})


@pytest.mark.contract
def test_workers_use_the_callers_cache_key_even_if_it_has_met_another_ptxas(empty_cache, monkeypatch):
    monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas_version", lambda *_: "an earlier ptxas")
    x, out, n = vectors("cpu")
    config = tune_double((x, out, n)).best_config.all_kwargs()
    assert is_cached(double, Specialiser(double, DEFAULT_TARGET).of_call((x, out, n), config), DEFAULT_TARGET)


@pytest.mark.contract
def test_workers_live_on_without_torch_and_only_the_timing_worker_touches_the_gpu(device):
    SESSION.pool.close()
    tune_double(vectors(device))
    first = {worker.pid for worker in workers()}
    tune_double(vectors(device, 500))
    assert {worker.pid for worker in workers()} == first
    assert len(first) == 3
    maps = [Path(f"/proc/{pid}/maps").read_text() for pid in first]
    assert not any("libtorch" in each for each in maps)
    assert sum("/dev/nvidia" in each for each in maps) == (device == "cuda")


def test_a_worker_that_died_while_idle_is_replaced():
    tune_double(vectors("cpu"))
    kill_and_wait(workers())
    assert statuses(tune_double(vectors("cpu", 500))) == ["ok"] * 3


@pytest.mark.contract
def test_the_source_digest_follows_helpers_and_constants_but_not_line_numbers(tmp_path):
    def digest_of(padding="", helper="x + STEP", step=1):
        source = (
            f"import triton, triton.language as tl\n{padding}STEP = tl.constexpr({step})\n"
            f"@triton.jit\ndef helper(x):\n    return {helper}\n"
            "@triton.jit\ndef kernel(p):\n    tl.store(p, helper(1))\n"
        )
        file = tmp_path / f"k{len(list(tmp_path.iterdir()))}.py"
        file.write_text(source)
        scope = {"__name__": file.stem}
        exec(compile(source, str(file), "exec"), scope)
        return Source.of(scope["kernel"]).digest

    assert digest_of() == digest_of(padding="\n\n")
    assert len({digest_of(), digest_of(helper="x - STEP"), digest_of(step=2)}) == 3


def compile_here(kernel, target=DEFAULT_TARGET, **arguments):
    return compile_kernel(kernel, Specialiser(kernel, target)(arguments), target)[0]


@pytest.mark.contract
def test_too_much_shared_memory_is_known_exactly_before_llvm_runs(empty_cache):
    half = Memory(0, "float16")
    arguments = dict.fromkeys("abc", half) | dict.fromkeys("MNK", 512) | {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 64}
    with pytest.raises(triton.OutOfResources) as caught:
        compile_here(matmul.matmul, Target("cuda", 90, 32, 1024), **arguments)
    assert list(empty_cache.glob("*/matmul.ttgir"))
    assert not list(empty_cache.glob("*/matmul.llir"))
    assert caught.value.required == compile_here(matmul.matmul, **arguments).metadata.shared


@pytest.mark.skipif(triton.__version__ != "3.6.0", reason="the landscape was recorded with Triton 3.6.0")
def test_registers_and_spills_are_those_that_the_gpu_reported():
    rows = read_landscape(Path(matmul.__file__).with_suffix(".csv")).rows.values()
    row = min((row for row in rows if row.spills), key=lambda row: row.compile_s)
    half = Memory(0, "float16")
    compiled = compile_here(matmul.matmul, a=half, b=half, c=half, M=512, N=512, K=512, **row.config)
    assert registers_and_spills(compiled) == (row.registers, row.spills)


@triton.jit
def moves_pointers(read, written, both, either, other, unused, n):
    at = tl.arange(0, 16)
    source, target = read + at, written + at
    for _ in range(n):
        tl.store(target, tl.load(source))
        source, target = source + 16, target + 16
    tl.atomic_add(both, 1.0)
    chosen = either
    if n > 20:
        chosen = other + tl.load(read).to(tl.int32)
    tl.store(chosen, 0.0)


@triton.jit
def makes_pointers(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 0.0)


@pytest.mark.contract
def test_reads_and_writes_are_followed_through_loops_and_branches():
    arguments = dict.fromkeys(moves_pointers.arg_names, Memory(0, "float32")) | {"n": 8}
    access = find_access(read_program(compile_here(moves_pointers, **arguments), DEFAULT_TARGET))
    assert access.reads == (True, False, True, False, False, False)
    assert access.writes == (False, True, True, True, True, False)
    assert find_access(read_program(compile_here(makes_pointers, table=Memory(0, "int64")), DEFAULT_TARGET)) is None


@pytest.mark.parametrize(("kind", "bits"), [("bytes", 8), (307, 8), ("float16", 16), ("bfloat16", 16), ("float64", 64)])
def test_the_comparison_compiles_for_the_gpu(kind, bits):
    values = Memory(0, f"uint{bits}")
    arguments = values, values, values, Memory(0), Memory(0, "float64"), 1000, 0.1, 0.0, kind, True, True, 8
    compiled = compile_here(compare._compare, **dict(zip(compare._compare.arg_names, arguments, strict=True)))
    # Triton 3.9 spills two registers for float16.
    allowed = 2 if kind == "float16" and triton.__version__ != "3.6.0" else 0
    assert registers_and_spills(compiled)[1] <= allowed


def test_the_comparisons_launcher_is_built_for_the_signature_that_it_has():
    nvidia = pytest.importorskip("triton.backends.nvidia.driver")
    if not hasattr(nvidia, "make_launcher"):
        pytest.skip("this Triton builds no launchers")
    pointers = [torch.zeros(1, dtype=dtype) for dtype in [torch.uint16] * 3 + [torch.uint8, torch.float64]]
    values = [*pointers, 7, 1.0, 0.0, "float16", False, False, 8]
    arguments = dict(zip(compare._compare.arg_names, values, strict=True))
    real = Specialiser(compare._compare, DEFAULT_TARGET)(arguments).signature
    assert nvidia.make_launcher({}, real, None) == nvidia.make_launcher({}, compare.SIGNATURE, None)


def test_closing_the_pool_leaves_no_thread_and_no_zombie():
    tune_double(vectors("cpu"))
    started = workers() + fork_servers()
    SESSION.pool.close()
    for thread in threading.enumerate():
        if thread.name == "smarttune worker":
            thread.join(30)
            assert not thread.is_alive()
    assert not any(worker.is_running() for worker in started)
