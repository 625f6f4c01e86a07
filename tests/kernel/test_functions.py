"""Tuning plain functions: their binaries, their time, and how they fail."""

import inspect
import json
import os
import random
import threading
import time
import traceback

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from experiments.moe import Layer, moe, reference
from smarttune import TuningError, TuningWarning
from smarttune.bench.gpu import Gpu
from smarttune.bench.interpreter import Interpreter
from smarttune.store.winners import stored_winners
from tests.kernel.parts import BLOCKS, blocks, double, doubled, faulty, over_n, statuses, workers


@triton.jit
def count_positive(x, count, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(count, tl.sum((tl.load(x + at, at < n, 0) > 0).to(tl.int32)))


@triton.jit
def number(out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.arange(0, N))


class LoggingCache(triton.runtime.cache.FileCacheManager):
    """Notes each binary that any process writes, and whether that process has torch, as the timing worker does."""

    def put(self, data, filename, binary=True):
        import os
        import sys

        if filename.endswith(".cubin") and not filename.startswith("_"):
            with open(os.environ["BINARY_LOG"], "a") as log:  # noqa: PTH123
                print(json.dumps([filename, self.key, "torch" in sys.modules]), file=log)
        return super().put(data, filename, binary)


@pytest.fixture
def binaries(empty_cache, tmp_path, monkeypatch):
    (tmp_path / "logging_cache.py").write_text("import json, triton\n" + inspect.getsource(LoggingCache))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "logging_cache:LoggingCache")
    monkeypatch.setenv("BINARY_LOG", str(log := tmp_path / "binaries"))
    log.touch()

    def read():
        entries = [json.loads(line) for line in log.read_text().splitlines()]
        assert len({key for _, key, _ in entries}) == len(entries), "a binary was compiled twice"
        assert not any(has_torch for _, _, has_torch in entries), "it was not a compile worker that compiled"
        return sorted(name.removesuffix(".cubin") for name, _, _ in entries)

    return read


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.contract
def test_each_binary_is_compiled_once_and_by_a_compile_worker(device, binaries, overlap):
    def quadrupled(x, *, FIRST, SECOND, CHUNKS):
        return torch.cat([doubled(doubled(part, BLOCK=FIRST), BLOCK=SECOND) for part in x.chunk(CHUNKS)])

    x = torch.randn(1024, device=device)
    space = {"FIRST": [256, 512], "SECOND": [512, 1024], "CHUNKS": [1, 2]}
    result = smarttune.optimize(quadrupled, (x,), space=space, expected={"return": 4 * x}, overlap=overlap)
    assert statuses(result) == ["ok"] * 8
    assert binaries() == ["double"] * 3
    assert type(result.best_config) is dict and result.best_config.keys() == space.keys()
    assert result.timed_by == ("CUDA graph" if device == "cuda" else "wall clock")
    assert f"timed by: {result.timed_by}" in str(result)
    assert len(result.study.trials) == 8


@pytest.mark.parametrize("is_short_first", [True, False])
def test_two_arguments_may_start_at_one_address(device, is_short_first):
    def counted(x, count, *, BLOCK):
        count_positive[over_n](x, count, len(x), BLOCK=BLOCK)

    whole = torch.full((64,), 5, dtype=torch.int32, device=device)
    x, count = (whole[:16], whole) if is_short_first else (whole, whole[:1])
    after = torch.cat([whole[:1] + len(x), whole[1:]])
    expected = {"x": after[: len(x)], "count": after[: len(count)]}
    result = smarttune.optimize(counted, (x, count), space={"BLOCK": [64, 128]}, expected=expected)
    assert statuses(result) == ["ok"] * 2
    assert whole.tolist() == [5] * 64


def test_the_kernels_of_one_config_compile_side_by_side(device, empty_cache):
    smarttune.optimize(doubled, (torch.randn(64, device=device),), space={"BLOCK": [64, 128]})
    result = smarttune.optimize(
        lambda x, A: doubled(doubled(x, BLOCK=A), BLOCK=2 * A), (torch.randn(64, device=device),), space={"A": [256]}
    )
    first, second = (span for span in result._timeline.spans if span.lane >= 0)
    assert first.lane != second.lane and second.start_s < first.end_s and first.start_s < second.end_s


def test_the_host_may_read_what_a_kernel_has_computed(device, binaries):
    def numbered(x, *, BLOCK):
        count = torch.zeros(1, dtype=torch.int32, device=x.device)
        count_positive[over_n](x, count, len(x), BLOCK=BLOCK)
        out = torch.empty(count.item(), dtype=torch.int32, device=x.device)
        number[(1,)](out, N=len(out))
        return out

    x = torch.tensor([1.0, -1.0] * 32, device=device)
    result = smarttune.optimize(numbered, (x,), space={"BLOCK": [32, 64]}, expected={"return": torch.arange(32)})
    assert statuses(result) == ["ok"] * 2
    assert binaries() == ["count_positive", "count_positive", "number"]
    assert result.timed_by == ("GPU events with host gaps" if device == "cuda" else "wall clock")


def test_a_dry_run_that_goes_wrong_fails_no_config(device):
    def gathered(x, *, BLOCK):
        # No kernel has run in a dry run, so the indices are far out of bounds.
        indices = doubled(torch.arange(8.0, device=x.device), BLOCK=BLOCK)
        return x[torch.where(indices < 0, 10**6, indices).long()]

    def unseen_read(x, *, BLOCK):
        size = doubled(x.new_full((1,), 4), BLOCK=BLOCK).tolist()[0]
        out = torch.empty(8, dtype=torch.int32, device=x.device)
        number[(1,)](out, N=8 if size == 8 else 3)
        return out

    x = torch.randn(16, device=device)
    for function, values in ((gathered, x[::2]), (unseen_read, torch.arange(8))):
        result = smarttune.optimize(function, (x,), space=BLOCKS, expected={"return": values})
        assert statuses(result) == ["ok"] * 3


def test_launches_that_vary_from_call_to_call(device):
    def with_random_bound(x, *, BLOCK):
        out = torch.zeros_like(x)
        double[(1,)](x, out, random.choice([16, 17]), BLOCK=BLOCK)
        return out[:16]

    result = smarttune.optimize(with_random_bound, (torch.randn(64, device=device),), space={"BLOCK": [64, 128]})
    assert statuses(result) == ["ok"] * 2


def test_a_function_without_kernels_compiles_nothing_and_the_fastest_wins(empty_cache):
    def sleepy(x, *, MS):
        time.sleep(MS / 1e3)
        return x + 1

    result = smarttune.optimize(sleepy, (torch.ones(4),), configs=[{"MS": 9}, {"MS": 1}, {"MS": 5}])
    assert result.best_config == {"MS": 1}
    assert not list(empty_cache.rglob("*.cubin"))


def test_the_sampler_searches_a_large_space_and_the_next_shape_starts_warm(device):
    def padded(x, *, BLOCK, A, B, C):
        return doubled(x, BLOCK=BLOCK)

    space = {**BLOCKS, "A": range(8), "B": range(8), "C": range(8)}
    cold = smarttune.optimize(padded, (torch.randn(128, device=device),), space=space, max_trials=20, top_k=2)
    warm = smarttune.optimize(padded, (torch.randn(256, device=device),), space=space, max_trials=4, top_k=2)
    assert len(cold.trials) == 20
    assert warm.trials[0].config == min((t for t in cold.trials if t.ms), key=lambda trial: trial.ms).config
    again = smarttune.optimize(padded, (torch.randn(128, device=device),), space=space, max_trials=20, top_k=2)
    assert [trial.resumed for trial in again.trials] == [True] * 20


def test_a_fused_moe_layer(device):
    args = Layer(experts=4, top_k=2, hidden=32, width=16, dtype=torch.float16, device=device).inputs(5)
    space = {"BLOCK_SIZE_M": [16, 32], "BLOCK_SIZE_N": [32], "BLOCK_SIZE_K": [32], "GROUP_SIZE_M": [1]}
    options = {"num_warps": 4, "num_stages": 2}
    result = smarttune.optimize(moe, args, kwargs=options, space=space, expected={"return": reference(*args)}, top_k=1)
    assert statuses(result) == ["ok"] * 2


@pytest.mark.parametrize("decorator", [triton.autotune, smarttune.autotune])
def test_a_kernel_inside_may_have_its_own_tuner(device, decorator, tmp_path):
    inner = decorator(configs=blocks(64, 128), key=["n"])(double)

    def quadrupled(x, *, BLOCK):
        half, out = doubled(x, BLOCK=BLOCK), torch.empty_like(x)
        inner[over_n](half, out, len(x))
        return out

    x = torch.randn(200, device=device)
    result = smarttune.optimize(quadrupled, (x,), space={"BLOCK": [256, 512]}, expected={"return": 4 * x})
    assert statuses(result) == ["ok"] * 2
    (winner,) = stored_winners("double")
    assert len(winner.timings) == 2 and winner.key["n"] == 200


def test_a_config_that_crashes_or_hangs_costs_only_itself(device):
    def risky(x, *, BLOCK, FAULT=None):
        if FAULT == "raises":
            raise ValueError("not this one")
        if FAULT == "sleeps":
            time.sleep(30)
        return doubled(x, BLOCK=BLOCK, FAULT=FAULT)

    x = torch.randn(200, device=device)
    faults = {
        "raises": "launch_error",
        "wild": "launch_error",
        "sleeps": "run_timeout",
        "abort": "compile_error",
        "endless": "compile_timeout",
    }
    configs = [{"BLOCK": 256}, *({"BLOCK": 1024, "FAULT": fault} for fault in faults)]
    with pytest.warns(TuningWarning, match="1 of 6 configs of risky failed to compile"):
        result = smarttune.optimize(risky, (x,), configs=configs, run_timeout=3, compile_timeout=3)
    assert {fault: trial.status for fault, trial in faulty(result).items()} == faults
    assert "not this one" in faulty(result)["raises"].error
    assert result.best_config == {"BLOCK": 256}
    assert torch.equal((2 * x).cpu(), 2 * x.cpu())


def test_a_slow_start_in_a_new_worker_is_not_taken_for_a_hang(tmp_path):
    def slow_after_a_crash(x, *, NUMBER):
        crashed, started = tmp_path / "crashed", tmp_path / f"worker {os.getpid()}"
        if crashed.exists() and not started.exists():
            time.sleep(2)
        started.touch()
        (tmp_path / f"config {NUMBER}").touch()
        if len(list(tmp_path.glob("config *"))) == 4 and not crashed.exists():
            crashed.touch()
            os.abort()
        return x + 1

    result = smarttune.optimize(slow_after_a_crash, (torch.ones(1),), space={"NUMBER": range(6)}, run_timeout=1)
    assert statuses(result) == ["launch_error"] + ["ok"] * 5


def test_a_binary_that_fails_is_tried_once_for_all_its_configs(empty_cache):
    def second_fails(x, *, FAULT, UNUSED):
        return doubled(doubled(x, BLOCK=64), BLOCK=128, FAULT=FAULT)

    space = {"FAULT": [None, "abort", "endless"], "UNUSED": [1, 2, 3]}
    with pytest.warns(TuningWarning, match="3 of 9 configs"):
        result = smarttune.optimize(second_fails, (torch.randn(64),), space=space, compile_timeout=4)
    assert statuses(result) == ["compile_error"] * 3 + ["compile_timeout"] * 3 + ["ok"] * 3
    assert sorted(span.outcome for span in result._timeline.spans if span.lane >= 0) == ["failed", "killed", "ok", "ok"]


def test_a_function_that_always_raises_gives_its_own_traceback(empty_store):
    def helper(x):
        return x.no_such_method()

    def broken(x, *, BLOCK):
        return helper(x)

    with pytest.raises(TuningError) as raised:
        smarttune.optimize(broken, (torch.ones(4),), space=BLOCKS)
    shown = "".join(traceback.format_exception(raised.value))
    assert "in helper\n" in shown and "return x.no_such_method()" in shown and "return helper(x)" in shown
    assert "function_worker" not in shown
    assert isinstance(raised.value.__cause__, AttributeError)
    assert not list(empty_store.rglob("*.journal"))


def test_a_function_that_cannot_be_sent_runs_here_on_copies_with_one_warning(device, binaries):
    lock, calls = threading.Lock(), torch.zeros(1, device=device)

    def locked(x, outs, *, BLOCK, FAULT=None):
        with lock:
            calls.add_(1)
            double[over_n](x, outs[0], len(x), BLOCK=BLOCK, FAULT=FAULT)
            outs.append(x.add_(torch.rand_like(x)))

    x, memory = torch.randn(200, device=device), torch.zeros(200, device=device)
    before, outs, run, random_state = x.clone(), [memory], triton.JITFunction.run, torch.get_rng_state()
    configs = [*(config.kwargs for config in blocks()), *({"BLOCK": 1024, "FAULT": f} for f in ("wrong", "overruns"))]
    with pytest.warns(TuningWarning) as caught:
        result = smarttune.optimize(locked, (x, outs), configs=configs)
    here, differs = (str(each.message) for each in caught)
    assert "runs in this process" in here and "cannot pickle '_thread.lock'" in here and "differs" in differs
    assert statuses(result) == ["launch_error", "ok", "ok", "ok", "wrong_result"]
    assert torch.equal(x, before) and not memory.any() and not calls.any() and len(outs) == 1
    assert triton.JITFunction.run is run and torch.equal(torch.get_rng_state(), random_state)
    assert binaries() == ["double"] * 5


def test_a_copy_that_such_a_function_keeps_stays_valid_and_the_others_are_freed(device, monkeypatch):
    # An extension's object is shared with the trials.
    kept, abandoned = threading.local(), []
    kind = Gpu if device == "cuda" else Interpreter
    abandon = kind.abandon
    monkeypatch.setattr(kind, "abandon", lambda self, address: (abandoned.append(address), abandon(self, address)))

    def keeping(x, weights, *, BLOCK):
        return doubled(x, BLOCK=BLOCK) * vars(kept).setdefault("view", weights[1:])[0]

    x, weights = torch.randn(64, device=device), torch.arange(4.0, device=device)
    with pytest.warns(TuningWarning, match="runs in this process"):
        smarttune.optimize(keeping, (x, weights), space={"BLOCK": [64, 128]})
    assert abandoned == [kept.view.data_ptr() - 4] and kept.view.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {"BLOK": [64]}}, "'BLOK' is no parameter of doubled.*did you mean 'BLOCK'"),
        ({"space": {**BLOCKS, "num_warps": [4]}}, "'num_warps' is no parameter.*pass it on to the kernels"),
        ({"space": {"FAULT": [None]}}, "doubled has no value for BLOCK"),
        ({"space": BLOCKS, "kwargs": {"BLOCK": 64}}, "BLOCK is tuned, but kwargs gives it too"),
        ({"space": BLOCKS, "args": (1, 2)}, "cannot take these arguments: too many positional"),
        ({"space": BLOCKS, "args": 1}, "args must be a tuple"),
        ({"space": BLOCKS, "grid": (1,)}, "leave out the grid"),
        ({"space": BLOCKS, "expected": {"y": torch.ones(4)}}, "expected names 'y'"),
        ({"space": BLOCKS, "expected": {"x": "ones"}}, "must be a tensor"),
        ({"space": BLOCKS, "check": {"returned": False}}, "check names 'returned'"),
        ({"configs": [64]}, r"configs\[0\] must be a dict"),
        ({"space": BLOCKS, "baseline": {"FAULT": None}}, "baseline has no value for BLOCK"),
        ({"space": BLOCKS, "kernel": double.fn}, "must stand under @triton.jit"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(arguments, message):
    before = workers()
    with pytest.raises(TuningError, match=message):
        smarttune.optimize(**{"kernel": doubled, "args": (torch.ones(4),)} | arguments)
    assert workers() <= before


@pytest.mark.gpu
def test_the_hosts_gaps_are_not_timed_unless_the_function_waits_for_the_gpu():
    def with_gap(x, *, BLOCK, WAITS=False):
        half = doubled(x, BLOCK=BLOCK)
        if WAITS:
            torch.cuda.synchronize()
        time.sleep(0.003)
        return doubled(half, BLOCK=BLOCK) + 0 * torch.rand_like(x)

    x, lock = torch.randn(4096, device="cuda"), threading.Lock()
    captured = smarttune.optimize(with_gap, (x,), space=BLOCKS)
    waiting = smarttune.optimize(with_gap, (x,), kwargs={"WAITS": True}, space=BLOCKS)
    again = smarttune.optimize(with_gap, (x[:2048],), space=BLOCKS)
    with pytest.warns(TuningWarning, match="runs in this process"):
        here = smarttune.optimize(lambda x, BLOCK: lock and with_gap(x, BLOCK=BLOCK), (x,), space=BLOCKS)
    results = captured, waiting, again, here
    assert [each.timed_by for each in results] == [
        "CUDA graph",
        "GPU events with host gaps",
        "CUDA graph",
        "GPU events",
    ]
    assert [each.best_ms > 3 for each in results] == [False, True, False, False]
    assert [statuses(each) for each in results] == [["ok"] * 3] * 4


@pytest.mark.gpu
def test_a_config_that_allocates_too_much_does_not_keep_the_winner_from_being_stored():
    def greedy(x, *, GIB):
        torch.empty(GIB << 30, dtype=torch.uint8, device=x.device)
        return doubled(x, BLOCK=64)

    result = smarttune.optimize(greedy, (torch.randn(64, device="cuda"),), space={"GIB": [0, 4096]})
    assert statuses(result) == ["launch_error", "ok"]
