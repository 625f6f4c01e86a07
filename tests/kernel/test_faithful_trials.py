"""A function's trial is like its real call: in torch's settings, in packages' state, and in what is compiled."""

import contextlib
import importlib
import signal
import sys

import pytest
import torch
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor

import smarttune
from smarttune import TuningWarning
from smarttune.torch_compat.state import apply_settings, read_settings
from smarttune.triton_compat.cpu_launch import programs_allocator
from tests.kernel.parts import double, doubled, faulty, over_n, statuses

PACKAGE = """
import contextvars, functools, threading, types, torch

FACTOR, TABLE, HOOKS, UNUSED = 1, None, {}, None
CURRENT = contextvars.ContextVar("current", default=1)
_loaded, _MISSING = False, object()

class Options:
    factor = 1

@functools.cache
def settings():
    return types.SimpleNamespace(factor=1)

def _load():
    global _loaded
    if not _loaded:
        torch.tensor_of_this_process, _loaded = torch.ones(1), True
    return torch.tensor_of_this_process.item()

def activation(x):
    return x

def apply(x, marker=_MISSING):
    assert marker is _MISSING
    if x is None:
        UNUSED.acquire()
    x = activation(x) * FACTOR * Options.factor * settings().factor * _load()
    for hook in HOOKS.values():
        x = hook(x)
    return x if TABLE is None else x * TABLE

def in_context(x):
    return x * CURRENT.get()
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "stateful_package.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("stateful_package")
    del sys.modules["stateful_package"]
    vars(torch).pop("tensor_of_this_process", None)


def is_like_real_call(function, *args):
    """Whether a new trial gives what a call here does."""
    expected = {"return": torch.as_tensor(function(*args, A=1))}
    trials = smarttune.optimize(function, args, space={"A": [1]}, expected=expected).trials
    return [(trial.status, trial.resumed) for trial in trials] == [("ok", False)]


@pytest.mark.contract
def test_trials_have_torchs_settings_as_they_are_at_each_search(device):
    def settings(x, *, A):
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        found = [
            *(torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision() == "medium"),
            *(cuda.matmul.allow_tf32, cuda.matmul.allow_bf16_reduced_precision_reduction, cudnn.allow_tf32),
            *(cudnn.benchmark, cuda.flash_sdp_enabled(), torch.is_anomaly_enabled(), torch.is_autocast_enabled("cpu")),
            torch.get_default_dtype() == torch.float64,
        ]
        return torch.tensor(found, dtype=torch.int32)

    x = torch.ones(1, device=device)
    usual = settings(x, A=1)
    with contextlib.ExitStack() as stack, torch.autocast("cpu"):
        stack.callback(apply_settings, read_settings())
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        torch._C._set_deterministic_algorithms(True)
        torch.set_float32_matmul_precision("medium")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
        torch.set_anomaly_enabled(True)
        torch.set_default_dtype(torch.float64)
        assert (settings(x, A=1) != usual).all() and is_like_real_call(settings, x)
    assert torch.equal(settings(x, A=1), usual) and is_like_real_call(settings, x)


@pytest.mark.contract
def test_trials_have_the_programs_allocator_and_environment(monkeypatch):
    def allocated(x, *, A):
        import os

        return programs_allocator()(int(os.environ["SCRATCH_SIZE"]), 1, None).sum()

    before = triton.runtime._allocation._allocator.get()
    with contextlib.ExitStack() as stack:
        stack.callback(triton.set_allocator, before)
        triton.set_allocator(lambda size, *_: torch.full((size,), 7))
        for size in ("2", "3"):
            monkeypatch.setenv("SCRATCH_SIZE", size)
            assert is_like_real_call(allocated, torch.ones(1))


def test_trials_have_what_the_program_has_put_into_a_package(package, device):
    def named(x, *, A):
        return package.apply(x)

    def importing(x, *, A):
        from stateful_package import apply

        return apply(x)

    x = torch.ones(2, device=device)
    package.FACTOR, package.Options.factor, package.settings().factor = 2, 3, 5
    package.TABLE, package.HOOKS["shift"] = torch.full_like(x, 7), lambda x: x + 1
    package.activation, package.UNUSED = lambda x: -x, package.threading.Lock()
    assert importing(x, A=1).tolist() == [-203] * 2
    assert is_like_real_call(importing, x) and is_like_real_call(named, x)
    package.FACTOR, package.TABLE = 1, None
    assert is_like_real_call(named, x)


def test_a_packages_state_that_cannot_be_sent_is_used_here(package):
    package.CURRENT.set(4)
    with pytest.warns(TuningWarning, match="runs in this process.*it uses stateful_package.CURRENT"):
        assert is_like_real_call(lambda x, A: package.in_context(x), torch.ones(2))


@pytest.mark.contract
def test_compiled_parts_run_compiled_for_any_number_of_configs_and_stay_so():
    graphs = []

    def backend(graph, inputs):
        graphs.append(len(inputs))
        return graph.forward

    @torch.compile(backend=backend)
    def marked(x, step):
        return x * step - x * (step - 1) + torch.compiler.is_compiling()

    x = torch.ones(2)
    with pytest.warns(TuningWarning, match="torch.compile has compiled marked"):
        result = smarttune.optimize(
            lambda x, STEP: marked(x, STEP), (x,), space={"STEP": range(2, 12)}, expected={"return": x + 1}, top_k=1
        )
    assert statuses(result) == ["ok"] * 10
    # No graph has the step as an input, as it would if Dynamo had made that dynamic.
    assert len(graphs) >= 10
    assert marked(x, 20).tolist() == [2, 2] and set(graphs) == {1}


@pytest.mark.contract
def test_a_function_that_compiles_in_the_worker_has_dynamos_options_and_time_for_it():
    def backend(graph, inputs):
        assert signal.getitimer(signal.ITIMER_REAL) == (0, 0), "the compilation counts towards run_timeout"
        return graph.forward

    def compiling(x, *, A):
        marked = torch.compile(lambda x: x * A / A + torch.compiler.is_compiling(), backend=backend)
        return marked(x) + torch._dynamo.config.capture_scalar_outputs

    x = torch.ones(2)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        options = {"expected": {"return": x + 2}, "top_k": 1}
        assert statuses(smarttune.optimize(compiling, (x,), space={"A": [1]}, **options)) == ["ok"]


@pytest.mark.gpu
def test_a_kernel_under_inductor_cannot_find_another_configs_answer():
    @torch.compile(dynamic=False)
    def fused(x, BLOCK, FAULT):
        out = torch.empty_like(x)
        double[(triton.cdiv(len(x), BLOCK),)](x, out, len(x) - 8 * (FAULT == "skips"), BLOCK=BLOCK, FAULT="")
        return out

    x, configs = torch.randn(1000, device="cuda"), [{"BLOCK": 64}, {"BLOCK": 128}, {"BLOCK": 256, "FAULT": "skips"}]
    with pytest.warns(TuningWarning):
        result = smarttune.optimize(
            lambda x, BLOCK, FAULT=None: fused(x, BLOCK, FAULT), (x,), configs=configs, expected={"return": 2 * x}
        )
    assert statuses(result) == ["ok", "ok", "wrong_result"]


def test_a_function_still_goes_to_the_worker_after_inductor_has_launched_a_kernel(inductor_device):
    x = torch.randn(100, device=inductor_device)
    torch.compile(lambda x: x.sin() + 1)(x)
    assert triton.runtime._allocation._allocator.get().__module__.startswith("torch.")
    assert statuses(smarttune.optimize(doubled, (x,), space={"BLOCK": [64, 128]})) == ["ok", "ok"]


@pytest.mark.contract
def test_the_tensors_inside_a_wrapper_are_copied_and_checked(device):
    def accumulate(pair, total, *, BLOCK, FAULT=None):
        double[over_n](pair.a, total.b, len(pair), BLOCK=BLOCK)
        return TwoTensor(pair.a + 1, doubled(pair.b, BLOCK=BLOCK, FAULT=FAULT)) * 1

    pair, total = (TwoTensor(*(torch.full((100,), each, device=device) for _ in "ab")) for each in (3.0, 0.0))
    configs = [{"BLOCK": 64}, {"BLOCK": 128}, {"BLOCK": 256, "FAULT": "wrong"}]
    with pytest.warns(TuningWarning, match="1 of 3 configs"):
        result = smarttune.optimize(accumulate, (pair, total), configs=configs, expected={"total.b": 2 * pair.a})
    assert "return.b" in faulty(result)["wrong"].error and not total.b.any()
