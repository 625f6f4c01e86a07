"""`smarttune.autotune` on plain functions, and what their stored winners depend on."""

import importlib
import json
import sys

import pytest
import torch

import smarttune
from smarttune import TuningError, TuningWarning
from smarttune.cli import main
from smarttune.store.winners import stored_winners
from tests.kernel.parts import BLOCKS, double, doubled, over_n, run_script

pytestmark = pytest.mark.usefixtures("one_finalist")
KERNELS = """
import triton
import triton.language as tl

@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * 2, at < n)
"""
OPERATION = """
import torch, smarttune
import edited_kernels

@smarttune.autotune(space={"BLOCK": [64, 128]}, key=["x"])
def operation(x, *, BLOCK):
    out = torch.empty_like(x)
    KERNEL[(1,)](x, out, len(x), BLOCK=BLOCK)
    return out
"""


def accumulate(x, total, *, BLOCK):
    total += doubled(x, BLOCK=BLOCK)
    return total


@pytest.mark.contract
def test_the_tuning_call_does_what_one_call_does_and_each_key_is_tuned_once(launch_device, searches):
    def tuned():
        expected = lambda x, total: {"total": total + 2 * x}  # noqa: E731
        return smarttune.autotune(space=BLOCKS, key=["x"], strategy="log", expected=expected)(accumulate)

    first, second = tuned(), tuned()
    for tuner, n in ((first, 100), (first, 120), (second, 128), (second, 300)):
        x, total = torch.randn(n, device=launch_device), torch.ones(n, device=launch_device)
        assert tuner(x, total=total) is total
        assert torch.equal(total, 1 + 2 * x)
    assert len(searches) == 2
    assert first.best_config == searches[0].best_config and second.best_config == searches[1].best_config
    assert first.__name__ == "accumulate" and len(first.cache) == 1
    result = smarttune.optimize(first, (x, total), space={"BLOCK": [64]})
    assert result.best_config == {"BLOCK": 64}


@pytest.mark.parametrize("kernel", ["edited_kernels.scale", 'getattr(__import__("edited_kernels"), "scale")'])
def test_a_winner_depends_on_the_source_of_the_function_and_of_its_kernels(
    launch_device, kernel, searches, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    operation = OPERATION.replace("KERNEL", kernel)

    def new_trials(kernels, operation):
        for name, source in (("edited_kernels", kernels), ("edited_operation", operation)):
            (tmp_path / f"{name}.py").write_text(source)
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        searches.clear()
        x = torch.randn(50, device=launch_device)
        assert torch.equal(importlib.import_module("edited_operation").operation(x), 2 * x)
        return sum(not trial.resumed for result in searches for trial in result.trials)

    assert new_trials(KERNELS, operation) == 2
    assert new_trials("\n\n" + KERNELS, "\n" + operation) == 0
    assert new_trials(KERNELS, operation.replace("[64, 128]", "[64, 128, 256]")) == 1
    assert new_trials(KERNELS.replace("* 2", "* 2.0"), operation) == 2
    assert new_trials(KERNELS.replace("* 2", "* 2.0"), operation.replace("empty_like", "zeros_like")) == 2


def test_a_module_that_the_function_imports_is_not_stale_in_the_worker(tmp_path, monkeypatch):
    def scaled(x, *, UNUSED):
        import edited_factor

        return x * edited_factor.FACTOR

    monkeypatch.syspath_prepend(tmp_path)
    for factor in (2, 30):
        (tmp_path / "edited_factor.py").write_text(f"FACTOR = {factor}")
        expected = {"return": torch.full((1,), factor)}
        assert smarttune.optimize(scaled, (torch.ones(1),), space={"UNUSED": [0]}, expected=expected).trials[0].ms


@pytest.mark.contract
def test_methods_policies_frozen_mode_and_torch_compile(launch_device, monkeypatch, searches):
    def slowest(bench, configs, args, kwargs):
        return configs[0], bench.many(configs)

    class Scaler(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Buffer(torch.ones(1, device=launch_device))

        @smarttune.autotune(space=BLOCKS, key=["x"], policy=slowest, baseline={"BLOCK": 512})
        def forward(self, x, *, BLOCK):
            return doubled(x, BLOCK=BLOCK) + self.bias

    model, x = Scaler(), torch.randn(100, device=launch_device)
    with monkeypatch.context() as patch, pytest.warns(TuningWarning, match="it uses its baseline"):
        patch.setenv("SMARTTUNE_MODE", "frozen")
        assert torch.equal(model(x[:50]), 2 * x[:50] + 1)
    assert Scaler.forward.best_config == {"BLOCK": 512} and not searches
    assert torch.equal(torch.compile(lambda x: model(x * 1) - 1, backend="eager")(x), 2 * x + 1 - 1)
    assert Scaler.forward.best_config == {"BLOCK": 64} and len(searches) == 1


def test_a_sweep_of_functions_shows_the_speedup_and_exports_a_table(launch_device, tmp_path):
    tuned = smarttune.autotune(space={"BLOCK": [64, 128]}, key=["x"], baseline={"BLOCK": 32})(doubled)

    def launch(M, device):
        return {"kernel": tuned, "args": (torch.randn(M, device=device),)}

    result = smarttune.sweep(launch, [{"M": 128}, {"M": 16}])
    winners = {str(row.shape["M"]): row.winners[0] for row in result.rows}
    assert all(f"{winner.speedup:.2f}x" in str(result) and winner.speedup >= 1 for winner in winners.values())
    assert main(["export", str(tmp_path / "table.json"), "--format", "table", "--by", "x"]) == 0
    assert json.loads((tmp_path / "table.json").read_text()) == {m: winner.config for m, winner in winners.items()}


def test_a_function_in_a_script_that_runs_the_interpreter_itself(tmp_path):
    script = """
        import threading, warnings, torch, smarttune
        from tests.kernel.parts import double, over_n

        lock = threading.Lock()

        def sent(x, *, BLOCK):
            out = torch.empty_like(x)
            double[over_n](x, out, len(x), BLOCK=BLOCK)
            return out

        def unsent(x, *, BLOCK):
            with lock:
                return sent(x, BLOCK=BLOCK)

        x = torch.randn(100)
        for function in (sent, unsent):
            tuned = smarttune.autotune(space={"BLOCK": [64, 128]}, expected=lambda x: {"return": 2 * x})(function)
            print(torch.equal(tuned(x), 2 * x))
    """
    output, errors = run_script(tmp_path, script, TRITON_INTERPRET="1")
    assert output.split() == ["True", "True"]
    assert errors.count("TuningWarning") == 1 and "unsent runs in this process" in errors


def test_keys_after_star_args_and_a_tuned_function_inside_another(launch_device, searches):
    inner = smarttune.autotune(space={"BLOCK": [64, 128]}, key=["x"])(doubled)

    @smarttune.autotune(space={"ORDER": [1, -1]}, key=["xs", "scale"])
    def summed(*xs, scale, ORDER):
        return scale * sum(map(inner, xs[::ORDER]))

    x = torch.ones(64, device=launch_device)
    assert [summed(x, x + 1, scale=scale)[0].item() for scale in (1, 2, 1)] == [6, 12, 6]
    assert [result._kernel for result in searches] == ["summed"] * 2
    assert [winner.key["xs"] for winner in stored_winners("summed")] == ["((64), (64))"] * 2
    assert len(stored_winners("doubled")) == 1


def test_options_that_only_kernels_have_are_refused():
    with pytest.raises(TuningError, match="reset_to_zero needs autotune to stand above @triton"):
        smarttune.autotune(space=BLOCKS, reset_to_zero=["x"])(doubled)
    with pytest.raises(TuningError, match="autotune needs its arguments"):
        smarttune.autotune(doubled)
    with pytest.raises(TuningError, match="BLOCK is tuned, but kwargs gives it too"):
        smarttune.autotune(space=BLOCKS)(doubled)(torch.ones(4), BLOCK=64)


@pytest.mark.gpu
def test_a_new_key_during_a_capture_uses_a_known_config(searches):
    def into(x, out, *, BLOCK):
        double[over_n](x, out, len(x), BLOCK=BLOCK)

    tuned, x = smarttune.autotune(space=BLOCKS, key=["x"])(into), torch.randn(2048, device="cuda")
    out, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    tuned(x[:1024], out[:1024])
    with torch.cuda.graph(graph):
        tuned(x, out)
    graph.replay()
    assert torch.equal(out, 2 * x) and len(searches) == 1
