"""Reading the real compiler's TTGIR, and ending a compilation there."""

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.core.backend import Compiled, Dropped
from smarttune.triton_compat.compile_worker import compile_here
from smarttune.triton_compat.compiler import Specialiser, compile_kernel
from smarttune.triton_compat.ir_features import FEATURES, ir_features
from smarttune.triton_compat.targets import DEFAULT_TARGET, TARGETS


@triton.jit
def waves(x, out, BLOCK: tl.constexpr, STEPS: tl.constexpr = 1):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at)
    total = value
    for step in tl.static_range(STEPS):
        total += 1e-20 * tl.sin(value + step)
    tl.store(out + at, total)


@triton.jit
def flagged(x, out, HUGE: tl.constexpr, SALT: tl.constexpr):
    """A flag is no size, so only the IR shows what it costs."""
    waves(x, out, 1 << 16 if HUGE else 128, 16 if HUGE else 1)


@triton.jit
def row_sums(x, out, PRECISION: tl.constexpr):
    tile = tl.load(x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64))
    tl.store(out + tl.arange(0, 64), tl.sum(tl.dot(tile, tile, input_precision=PRECISION), 1))


def specialised(kernel, target=DEFAULT_TARGET, dtype=torch.float32, **config):
    return Specialiser(kernel, target)({"x": torch.empty(4096, dtype=dtype), "out": torch.empty(4096)} | config)


def features(kernel, target=DEFAULT_TARGET, **config):
    found = []
    compile_kernel(kernel, specialised(kernel, target, **config), target, before_llvm=found.append)
    return ir_features(*found)


@pytest.mark.parametrize(("target", "lanes"), [("sm_90", 32), ("gfx942", 64)])
def test_operations_are_counted_in_elements_per_thread(empty_cache, target, lanes):
    found = features(waves, TARGETS[target], BLOCK=1024, STEPS=3, num_warps=2)
    each = 1024 // (2 * lanes)
    assert (found["loads"], found["stores"], found["library"], found["largest"]) == (each, each, 3 * each, each)
    assert (found["accesses"], found["warps"], found["is_amd"]) == (2 * each // 4, 2, target == "gfx942")


def test_dots_and_reductions(empty_cache):
    plain, on_cores = features(row_sums, PRECISION="ieee"), features(row_sums, PRECISION="tf32", dtype=torch.float16)
    assert (plain["fmas"], plain["mmas"], plain["reductions"]) == (64**3 // 128, 0, 32)
    assert (on_cores["fmas"], on_cores["mmas"], on_cores["reductions"]) == (0, 4, 32)


@pytest.mark.parametrize("text", ["", "}) : tensor<4xf32, #gone>", "%0 = new.op : tensor<4x8xf32, #ttg.new<{a = 1}>>"])
def test_unknown_ir_raises_nothing(text):
    assert tuple(ir_features(text)) == FEATURES


def test_a_dropped_compilation_leaves_no_binary_and_can_be_repeated(empty_cache):
    def compiled(steps, **limit):
        return compile_here(waves, specialised(waves, BLOCK=1024, STEPS=steps), DEFAULT_TARGET, **limit)

    limit = 2 * compiled(1).forecast.model_seconds
    assert isinstance(compiled(2, limit=limit), Compiled)
    assert isinstance(compiled(24, limit=limit), Dropped)
    assert not compiled(24).cached
    assert compiled(24, limit=limit).cached


def test_a_search_drops_what_only_the_ir_shows_to_be_slow(empty_cache, device):
    args = torch.randn(1 << 16, device=device), torch.zeros(1 << 16, device=device)
    options = {"baseline": {"HUGE": False, "SALT": 0}, "workers": 1, "max_trials": 8, "seed": 0}
    result = smarttune.optimize(flagged, args, (1,), space={"HUGE": [False, True], "SALT": range(20)}, **options)
    huge = [trial for trial in result.trials if trial.config["HUGE"]]
    assert not any(trial.built for trial in huge)
    assert any(trial.status == "skipped" and "predicted from its IR" in trial.error for trial in huge)
    assert not result.best_config.kwargs["HUGE"]
