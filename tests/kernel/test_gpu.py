"""What only a GPU can show: its memory, and its timer."""

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.bench import driver
from smarttune.bench.gpu import Gpu
from smarttune.bench.launch import TimedLaunch
from smarttune.bench.machine import Machine
from smarttune.engine.session import SESSION
from tests.kernel.parts import BLOCKS, over_n, run_script, statuses, tune_double, vectors, with_faults, workers
from tests.kernel.test_copies import total_and_scale

pytestmark = pytest.mark.gpu
MIB = 1 << 20


@triton.jit
def accumulate(table, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, at < n) + tl.load(table + at, at < n), at < n)


def free_bytes():
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


@pytest.mark.parametrize("left", [300 * MIB, 8192 * MIB])
def test_a_nearly_full_gpu_and_a_huge_read_only_argument(whole_gpu, left):
    SESSION.pool.close()
    out = torch.ones(1 << 20, device="cuda")
    terms = torch.randint_like(out, 100)
    answer = out + terms
    torch.cuda.empty_cache()
    table = torch.full(((free_bytes() - left) // 4,), 2.0, device="cuda")
    table[: len(out)] = terms
    args = table, out, len(out)
    try:
        accumulate[over_n](table, out.clone(), len(out), BLOCK=64)
        torch.cuda.empty_cache()
        before = free_bytes(), torch.cuda.memory_allocated()
        with pytest.warns(smarttune.TuningWarning, match="in this process") as caught:
            result = smarttune.optimize(accumulate, args, over_n, space=BLOCKS, expected={"out": answer})
        assert len(caught) == 1
        assert statuses(result) == ["ok"] * 3
        assert free_bytes() >= before[0] - 8 * MIB
        assert torch.cuda.memory_allocated() == before[1]
        assert torch.equal(out, answer - terms)
    finally:
        del table, args
        torch.cuda.empty_cache()


def test_in_the_callers_process_outputs_are_still_checked_and_hooks_leave_no_trace(monkeypatch):
    monkeypatch.setattr(Machine, "lack_of_room", lambda self, copies: "the test says so")
    x, out, n = vectors("cuda")
    before = x.clone(), out.clone()
    hooked = [triton.Config({"BLOCK": size}, pre_hook=lambda args: args["total"].zero_()) for size in BLOCKS["BLOCK"]]
    with pytest.warns(smarttune.TuningWarning):
        assert statuses(tune_double((x, out, n), configs=with_faults("wrong"))) == ["ok", "ok", "ok", "wrong_result"]
    with pytest.warns(smarttune.TuningWarning, match="in this process"):
        result = smarttune.optimize(
            total_and_scale, (x, out[:1], n), over_n, configs=hooked, expected={"total": x.sum()[None]}
        )
    assert statuses(result) == ["ok"] * 3
    assert torch.equal(x, before[0])
    assert torch.equal(out, before[1])


def test_copies_are_freed_and_a_crowded_gpu_gets_the_workers_context_back_too(whole_gpu):
    SESSION.pool.close()
    torch.cuda.empty_cache()
    args = vectors("cuda", 1 << 28)
    baseline = free_bytes()
    tune_double(args)
    assert baseline - free_bytes() < 1024 * MIB
    ballast = torch.empty(int(baseline * 0.6), dtype=torch.uint8, device="cuda")
    tune_double(vectors("cuda", 2000))
    del ballast
    torch.cuda.empty_cache()
    assert len(workers()) == 2
    assert free_bytes() >= baseline - 32 * MIB


def test_pinned_tensors_stay_on_the_host_and_pageable_ones_are_refused():
    x, out, n = vectors("cuda")
    assert statuses(tune_double((x.cpu().pin_memory(), out, n), expected={"out": 2 * x.cpu()})) == ["ok"] * 3
    with pytest.raises(smarttune.TuningError, match="x is on the CPU and out on cuda:0"):
        tune_double((x.cpu(), out, n))


def test_memory_without_an_ipc_handle(tmp_path):
    source = """
        from tests.kernel.parts import *

        x, out, n = vectors("cuda")
        print(statuses(tune_double((x, out, n), expected={"out": 2 * x})))
    """
    output, errors = run_script(tmp_path, source, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert output == "['ok', 'ok', 'ok']\n"
    assert "in this process" not in errors


def test_run_timeout_holds_when_launches_block(tmp_path):
    source = """
        from tests.kernel.parts import *

        print(statuses(tune_double(vectors("cuda"), configs=with_faults("spins"), run_timeout=0.5)))
    """
    assert run_script(tmp_path, source, CUDA_LAUNCH_BLOCKING="1")[0] == "['ok', 'ok', 'ok', 'run_timeout']\n"


def test_mps_is_reported(monkeypatch):
    assert isinstance(driver.uses_mps(0), bool)
    monkeypatch.setattr(driver, "uses_mps", lambda device: True)
    with pytest.warns(smarttune.TuningWarning, match="shared through MPS"):
        tune_double(vectors("cuda"))


def test_the_timer_works_where_streams_cannot_wait(monkeypatch):
    def refuse(*_):
        raise driver.DriverError("cuStreamWaitValue32: operation not supported")

    # Trials run in this process, where the driver's answer can be replaced.
    monkeypatch.setattr(Machine, "lack_of_room", lambda self, copies: "the test says so")
    monkeypatch.setattr(driver, "hold_stream", refuse)
    with pytest.warns(smarttune.TuningWarning, match="in this process"):
        assert statuses(tune_double(vectors("cuda"))) == ["ok"] * 3


def test_protons_instrumentation_reaches_the_tuned_binary(tmp_path):
    source = """
        import sys
        import triton.profiler as proton, triton.profiler.language as pl
        from tests.kernel.parts import *

        @triton.jit
        def fill(out, BLOCK: tl.constexpr):
            pl.enter_scope("body")
            tl.store(out + tl.arange(0, BLOCK) % 64, 1.0)
            pl.exit_scope("body")

        pl.enable_semantic("triton")
        proton.start(sys.argv[1], backend="instrumentation")
        print(autotuned(fill, key=[])[(1,)](torch.zeros(64, device="cuda")).metadata.profile_scratch_size > 0)
        proton.finalize()
    """
    assert run_script(tmp_path, source, str(tmp_path / "profile"))[0] == "True\n"


def test_lines_that_the_cache_was_asked_to_keep_are_released_before_each_launch(monkeypatch):
    def watched(name, *args, **kwargs):
        code = call(name, *args, **kwargs)
        succeeded.append(name)
        return code

    succeeded, call, x = [], driver._call, torch.ones(1024, device="cuda")
    monkeypatch.setattr(driver, "_call", watched)
    gpu = Gpu("device", can_abandon=False)
    gpu.time([TimedLaunch(lambda: None, x.zero_)] * 3, 10.0)
    gpu.close()
    assert succeeded.count("cuCtxResetPersistingL2Cache") >= 3
