"""The decorator, as a drop-in."""

import inspect
import threading
import time

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner
from triton.tools.tensor_descriptor import TensorDescriptor

import smarttune
from smarttune.demo import matmul
from smarttune.engine.session import SESSION
from tests.kernel.parts import (
    BLOCKS,
    autotuned,
    blocks,
    double,
    doubles,
    over_n,
    run_script,
    start_script,
    statuses,
    vectors,
    with_faults,
    workers,
)
from tests.kernel.test_copies import grouped_increment, through_descriptors, total_and_scale


def once(kernel_call, quantiles):
    kernel_call()
    return [1.0] * len(quantiles)


@pytest.mark.contract
def test_it_takes_tritons_arguments_and_looks_like_tritons_tuner(launch_device, searches):
    theirs = inspect.signature(triton.autotune).parameters
    assert list(inspect.signature(smarttune.autotune).parameters)[: len(theirs)] == list(theirs)
    configs = blocks()
    tuner = smarttune.autotune(configs, ["n"])(double)
    assert isinstance(tuner, Autotuner)
    assert (tuner.fn, tuner.configs, tuner.keys, tuner.arg_names) == (double, configs, ["n"], double.arg_names)

    compiled = tuner[over_n](*vectors(launch_device))
    assert compiled.name == "double"
    assert tuner.cache == {(200, "torch.float32", "torch.float32"): tuner.best_config}
    assert any(tuner.best_config is config for config in configs)
    assert set(tuner.configs_timings) == set(configs)
    doubles(tuner, launch_device)
    assert len(searches) == 1


@pytest.mark.parametrize("do_bench", [None, once])
def test_the_callers_tensors_see_one_launch(launch_device, do_bench):
    x, total = torch.rand(200, device=launch_device), torch.ones(1, device=launch_device)
    before = x.clone()
    autotuned(total_and_scale, do_bench=do_bench)[over_n](x, total, 200)
    torch.testing.assert_close((x, total), (3 * before, 1 + before.sum()[None]))


def test_a_users_timer_leaves_tensors_behind_addresses_alone(launch_device):
    members = [torch.zeros(300, device=launch_device) for _ in range(2)]
    table = torch.tensor([member.data_ptr() for member in members], device=launch_device)
    autotuned(grouped_increment, do_bench=once)[lambda meta: (*over_n(meta), 2)](table, 300, STEP=1)
    assert [member.unique().tolist() for member in members] == [[1], [1]]


@pytest.mark.contract
def test_reset_to_zero_on_each_keys_first_call_searched_or_stored(launch_device, searches):
    for _ in range(2):
        tuner = autotuned(
            total_and_scale, reset_to_zero=["total"], expected=lambda x: {"total": x.sum()[None], "x": 3 * x}
        )
        total = torch.full((1,), 99.0, device=launch_device)
        for calls in (1, 2):
            tuner[over_n](torch.ones(200, device=launch_device), total, 200)
            assert total.item() == 200 * calls
    assert list(map(statuses, searches)) == [["ok"] * 3]


def test_the_tuners_own_hooks_run_in_pairs_on_copies_and_once_to_reset(launch_device):
    (x, out, n), calls = vectors(launch_device), []

    def before(args, reset_only=False):
        calls.append(("reset" if reset_only else "before", args["out"] is out))

    tuner = autotuned(pre_hook=before, post_hook=lambda args, exception: calls.append(("after", exception)))
    tuner[over_n](x, out, n)
    tuner[over_n](x, out, n)
    assert calls == [("before", False), ("after", None)] * 3 + [("reset", True)]


def test_a_users_timer_judges_only_the_finalists_and_is_part_of_the_identity(launch_device, searches):
    launched, judged = [], []

    def grid(meta):
        launched.append(meta["BLOCK"])
        return over_n(meta)

    def do_bench(kernel_call, quantiles):
        kernel_call()
        judged.append(launched[-1])
        return [10.0 - len(judged)] * len(quantiles)

    tuner = autotuned(configs=[*blocks(16, 32, 64, 128, 256, 512, 1024), *blocks(100)], do_bench=do_bench)
    tuner[grid](*vectors(launch_device))
    fastest = sorted((trial for trial in searches[0].trials if trial.ms), key=lambda trial: trial.ms)[:5]
    assert sorted(judged) == sorted(trial.config["BLOCK"] for trial in fastest)
    assert tuner.best_config.kwargs["BLOCK"] == judged[-1]
    assert doubles(autotuned(configs=tuner.configs, do_bench=do_bench), launch_device) is tuner.best_config
    assert len(searches) == 1
    doubles(autotuned(configs=tuner.configs), launch_device)
    assert len(searches) == 2


@pytest.mark.contract
def test_the_deprecated_timing_arguments(launch_device):
    with pytest.warns(DeprecationWarning, match="deprecated"):
        tuner = autotuned(warmup=1, rep=2)
    assert doubles(tuner, launch_device) in tuner.configs


@triton.jit
def add_optional(pair, bias, out, n, stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(pair[0] + at * stride, at < n) + tl.load(pair[1] + at * stride, at < n)
    if bias is not None:
        value += tl.load(bias)
    tl.store(out + at, value, at < n)


def test_views_in_a_tuple_and_a_none_that_is_to_be_restored(launch_device, searches):
    tuner = autotuned(add_optional, restore_value=["bias", "out"], reset_to_zero=["bias"], do_bench=once)
    for dtype in (torch.float32, torch.int32):
        both, out = torch.arange(401, device=launch_device).to(dtype), torch.zeros(200, device=launch_device)
        tuner[over_n]((both[1::2], both[2::2]), None, out, 200, 2)
        assert torch.equal(out, (both[1::2] + both[2::2]).float())
    assert len(searches) == 2


@pytest.mark.parametrize(
    "expected",
    [
        None,
        lambda args: {"out": 2 * args["x"]},
        lambda x, **_: {"out": 2 * x},
        lambda first, *rest: {"out": 2 * first},
    ],
)
def test_bad_configs_do_not_win(launch_device, searches, expected):
    with pytest.warns(smarttune.TuningWarning, match="cannot win"):
        best = doubles(autotuned(configs=with_faults("wrong", "overruns"), expected=expected), launch_device)
    assert "FAULT" not in best.kwargs
    assert statuses(searches[0]) == ["launch_error", "ok", "ok", "ok", "wrong_result"]


def test_configs_that_abort_the_compiler_never_compile_or_fault(searches, launch_device):
    tuner = autotuned(configs=with_faults("abort", "endless", "wild"), compile_timeout=3)
    assert "FAULT" not in doubles(tuner, launch_device).kwargs
    assert statuses(searches[0]) == ["compile_error", "compile_timeout", "launch_error", "ok", "ok", "ok"]


def test_a_killed_search_leaves_no_lock_in_force_and_resumes(tmp_path, launch_device, empty_store, searches):
    source = f"""
        from tests.kernel.parts import *

        doubles(autotuned(configs=with_faults("endless"), expected=lambda x: {{"out": 2 * x}}), "{launch_device}")
    """
    with start_script(tmp_path, source) as process:
        while sum(path.read_text().count("reading_ms") for path in empty_store.rglob("*.journal")) < 3:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.1)
        process.kill()
    doubles(autotuned(), launch_device)
    assert [trial.resumed for trial in searches[0].trials] == [True] * 3


def test_a_kernel_in_main_called_from_a_daemon(tmp_path, launch_device):
    source = """
        import multiprocessing
        from tests.kernel.parts import *

        @smarttune.autotune(blocks(), ["n"])
        @triton.jit
        def kernel(x, out, n, BLOCK: tl.constexpr):
            double(x, out, n, BLOCK)

        def work():
            doubles(kernel, sys.argv[1])
            print(len(workers()))

        process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        process.start()
        process.join()
    """
    assert run_script(tmp_path, source, launch_device)[0] == "3\n"


def test_the_first_calls_tensors_are_freed_as_soon_as_the_caller_drops_them(tmp_path):
    source = """
        import gc, weakref
        from tests.kernel.parts import *

        gc.disable()
        for options in ({}, {"policy": block_of_n}, {"do_bench": lambda call, quantiles: call() or 1.0}, {}):
            x, out, n = vectors("cpu")
            autotuned(**options)[over_n](x, out, n)
            alive = weakref.ref(x)
            del x
            print(alive() is None)
    """
    assert run_script(tmp_path, source, CUDA_VISIBLE_DEVICES="")[0].split() == ["True"] * 4


def test_no_config_fits(launch_device, empty_store):
    a, b, c = (torch.randn(256, 256, device=launch_device, dtype=torch.float16) for _ in range(3))
    space = {"BLOCK_M": [128, 256], "BLOCK_N": [256], "BLOCK_K": [256], "num_stages": [4]}
    with pytest.raises(smarttune.TuningError, match="2 out_of_resources"):
        autotuned(matmul.matmul, space=space, key=["M"])[matmul.grid](a, b, c, 256, 256, 256)
    assert not [path for path in empty_store.rglob("*") if path.is_file()]


@pytest.mark.usefixtures("one_finalist")
def test_two_threads_enter_one_untuned_kernel(launch_device, searches):
    tuner, found = autotuned(), []
    threads = [threading.Thread(target=lambda: found.append(doubles(tuner, launch_device))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [tuner.best_config] * 2
    assert len(searches) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"configs": blocks(128)},
        {"prune_configs_by": {"early_config_prune": lambda configs, named, **kwargs: configs[1:2]}},
        {"prune_configs_by": {"perf_model": lambda BLOCK, **_: abs(BLOCK - 128), "top_k": 1}},
        {"space": BLOCKS, "constraint": lambda config: config["BLOCK"] == 128},
    ],
)
def test_one_config_launches_at_once(launch_device, options, empty_store):
    SESSION.pool.close()
    before = {worker.pid for worker in workers()}
    assert doubles(autotuned(**options), launch_device).kwargs == {"BLOCK": 128}
    assert {worker.pid for worker in workers()} <= before
    assert not (empty_store / "v1").exists()


@pytest.mark.parametrize("as_space", [False, True])
def test_nothing_outside_the_pruned_list_is_launched_not_even_a_stored_winner(launch_device, as_space):
    banned, launched = {(64, 2), (128, 4)}, set()

    def prune(configs, named, **kwargs):
        assert named["n"] == 200
        return [config for config in configs if (config.kwargs["BLOCK"], config.num_warps) not in banned]

    def tune():
        launched.clear()
        spy = triton.heuristics({"FAULT": lambda args: launched.add((args["BLOCK"], args["num_warps"]))})(double)
        configs = [triton.Config({"BLOCK": size}, warps) for size in BLOCKS["BLOCK"] for warps in (2, 4)]
        options = {"space": BLOCKS | {"num_warps": [2, 4]}} if as_space else {"configs": configs}
        best = doubles(autotuned(spy, prune_configs_by={"early_config_prune": prune}, **options), launch_device)
        assert launched
        assert not launched & banned
        return best.kwargs["BLOCK"], best.num_warps

    banned.add(tune())
    tune()


@pytest.mark.contract
def test_hooks_that_shape_descriptors_persist(launch_device, searches):
    def shape_block(args):
        args["source"].block_shape = [args["BLOCK"], 32]

    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=launch_device))
    configs = [triton.Config({"BLOCK": block}, pre_hook=shape_block) for block in BLOCKS["BLOCK"]]
    for _ in range(2):
        x, out = torch.randn(300, 32, device=launch_device), torch.zeros(300, 32, device=launch_device)
        tuner = autotuned(through_descriptors, configs=configs, do_bench=once)
        tuner[over_n](TensorDescriptor.from_tensor(x, [1, 32]), out, 300)
        assert torch.equal(out, x + 1)
    assert len(searches) == 1


@pytest.mark.usefixtures("one_finalist")
def test_heuristics_outside_keywords_and_two_kernels_with_one_name(launch_device, searches):
    def make(factor):
        FACTOR = tl.constexpr(factor)

        @triton.heuristics({"EVEN": lambda args: args["n"] % 256 == 0})
        @smarttune.autotune(blocks(), key=["n", "EVEN"])
        @triton.jit
        def scale(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + at, FACTOR * tl.load(x + at, at < n), at < n)

        return scale

    x, out, n = vectors(launch_device)
    for factor in (2, 3):
        kernel = make(factor)
        kernel[over_n](n=n, out=out, x=x)
        assert torch.equal(out, factor * x)
        kernel[over_n](x, out, n)
    assert len(searches) == 2


@pytest.mark.usefixtures("one_finalist")
def test_dtypes_that_come_by_keyword_in_another_order_are_another_key(launch_device, searches):
    tuner, (full, _, n), (half, _, _) = autotuned(), vectors(launch_device), vectors(launch_device, dtype=torch.half)
    tuner[over_n](x=full, out=half, n=n)
    tuner[over_n](out=full, x=half, n=n)
    assert len(searches) == 2


@pytest.mark.usefixtures("one_finalist")
def test_a_space_leaves_the_calls_own_options_alone(launch_device):
    compiled = autotuned(space=BLOCKS)[over_n](*vectors(launch_device), num_warps=2)
    assert compiled.metadata.num_warps == 2


@pytest.mark.usefixtures("one_finalist")
def test_a_hook_may_launch_another_untuned_kernel(launch_device, searches):
    inner = autotuned(configs=blocks(32, 512))
    configs = [triton.Config({"BLOCK": size}, pre_hook=lambda _: doubles(inner, launch_device)) for size in (64, 128)]
    doubles(autotuned(configs=configs), launch_device)
    assert len(searches) == 2


@pytest.mark.contract
def test_warmup_compiles_and_tunes_nothing(launch_device, searches):
    x, out, n = vectors(launch_device)
    before, kernel = out.clone(), triton.heuristics({"FAULT": lambda args: None})(autotuned(reset_to_zero=["out"]))
    assert kernel.warmup(x, out, n, grid=(1,)).name == "double"
    assert (searches, kernel.fn.cache) == ([], {})
    assert torch.equal(out, before)


def test_a_key_that_names_no_argument():
    with pytest.warns(smarttune.TuningWarning, match="the key 'size' is no argument of double"):
        assert autotuned(key=["n", "size"]).keys == ["n", "size"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": BLOCKS, "configs": blocks()}, "not both"),
        ({"space": {"BLOCK": []}}, "is empty"),
        ({"key": "n"}, r"such as \['n'\]"),
        ({"reset_to_zero": ["y"]}, "reset_to_zero names 'y'"),
        ({"expected": {"out": 1}}, "expected must be a function"),
        ({"strategy": "ln"}, "one of exact, default, log, align32"),
        ({"strategy": ["log", "log"]}, "2 entries for the 1 keys"),
        ({"strategy": {"m": "log"}}, "strategy names 'm'"),
        ({"compile_timeout": 0}, "compile_timeout must be"),
        ({"policy": "best"}, "one of bayesian, exhaustive, random"),
    ],
)
def test_bad_arguments_are_refused_at_decoration(options, message):
    with pytest.raises(smarttune.TuningError, match=message):
        autotuned(**options)


@pytest.mark.parametrize("interpret", ["0", "1"])
def test_decorating_starts_nothing_and_a_second_process_neither(tmp_path, launch_device, interpret):
    source = """
        import sys
        from tests.kernel.parts import *

        tuner = autotuned(configs=blocks(128, 256))
        assert not psutil.Process().children() and not torch.cuda.is_initialized()
        print(doubles(tuner, sys.argv[1]).kwargs, bool(workers()), "optuna" in sys.modules)
    """
    first, second = (run_script(tmp_path, source, launch_device, TRITON_INTERPRET=interpret)[0] for _ in range(2))
    assert first.endswith("True True\n")
    assert second == first.replace("True", "False")
