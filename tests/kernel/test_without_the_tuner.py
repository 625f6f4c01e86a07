"""Compiled code that cannot reach the tuner launches one config, and times nothing on the caller's tensors."""

import functools
import re

import pytest
import torch
import triton
from torch._dynamo.utils import counters
from torch._dynamo.variables.functions import DynamoTritonHOPifier
from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier, kernel_side_table
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from smarttune.api import decorator
from smarttune.core import errors
from smarttune.integrations import tracing_hooks
from tests.kernel.parts import autotuned, block_of_n, blocks, over_n, run_script
from tests.kernel.test_traced import all_but_256, bump, bumping, compiled, x  # noqa: F401  (`x` is a fixture)

pytestmark = [
    pytest.mark.usefixtures("one_finalist"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:the output of 1 of"),
]
# The first of these gives a wrong result.
ONE_WRONG = [triton.Config({"BLOCK": 512, "STEP": 2}), *(triton.Config({"BLOCK": n, "STEP": 1}) for n in (64, 128))]


@pytest.fixture(autouse=True)
def fresh_hooks(monkeypatch):
    """Each test hooks torch anew, and fails if Inductor times a config."""

    def unhook():
        tracing_hooks._hooks.close()
        decorator._hook_torch.cache_clear()
        tracing_hooks._hook_inductor.cache_clear()

    unhook()
    monkeypatch.setattr(errors, "_warned", set())
    yield
    unhook()


@pytest.fixture
def values(x, monkeypatch):  # noqa: F811
    with monkeypatch.context() as patches:
        patches.setattr(CachingAutotuner, "benchmark_all_configs", lambda *_, **__: pytest.fail("Inductor times"))
        yield x


def hide(monkeypatch, owner, name):
    """torch can still call it, but it is no function to hook."""
    monkeypatch.setattr(owner, name, functools.partialmethod(getattr(owner, name)))


def policy(bench, configs, args, kwargs):
    return block_of_n(bench, configs, (None, *args), kwargs)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(TritonHOPifier, "call_triton_kernel"), (PythonWrapperCodegen, "define_kernel"), (AsyncCompile, "triton")],
)
@pytest.mark.filterwarnings("ignore:the code that torch is building")
def test_with_a_hook_missing_a_tensor_changes_once_and_a_rejected_config_is_avoided(values, monkeypatch, owner, name):
    hide(monkeypatch, owner, name)
    tuner = autotuned(bump, configs=ONE_WRONG)
    tuner[over_n](values[:100].clone(), 100)
    with pytest.warns(errors.TuningWarning, match=f"no function {name}"):
        compiled(bumping(tuner))(values)
    assert values.unique().tolist() == [1]


@pytest.mark.parametrize("pruner", [None, all_but_256])
@pytest.mark.contract
def test_a_hook_that_torch_passes_by_leaves_it_one_config(values, monkeypatch, searches, pruner):
    monkeypatch.setattr(DynamoTritonHOPifier, "call_triton_kernel", TritonHOPifier.call_triton_kernel, raising=False)
    pruning = pruner and {"early_config_prune": pruner}
    function = compiled(bumping(autotuned(bump, configs=blocks(256, 128, 64), prune_configs_by=pruning), STEP=1))
    function(values)
    function(values)
    assert (values.unique().tolist(), searches, counters["stats"]["unique_graphs"]) == ([2], [], 1)


def test_a_private_name_that_the_hook_reads_may_be_gone(values, monkeypatch):
    monkeypatch.setattr(tracing_hooks, "_call_form", lambda tracer, *_: tracer.renamed)
    with pytest.warns(errors.TuningWarning, match="a hook does not fit this torch"):
        compiled(bumping(autotuned(bump), STEP=1))(values)
    assert values.unique().tolist() == [1]


@pytest.mark.contract
def test_the_generated_code_lists_one_config_that_was_never_rejected(values, monkeypatch, searches):
    tuner = autotuned(bump, configs=ONE_WRONG)
    tuner[over_n](values[:100].clone(), 100)
    # As in a process that loads the code, and has not traced the kernel.
    monkeypatch.setattr(tracing_hooks, "_compile_or_route", lambda own, *args, **kwargs: own(*args, **kwargs))
    compiled(bumping(tuner))(values)
    assert (values.unique().tolist(), len(searches)) == ([1], 1)


@pytest.mark.parametrize("setting", tracing_hooks._NEED_THE_BINARY[:3])
@pytest.mark.contract
def test_what_needs_the_binary_gets_the_winner_of_its_own_key(values, monkeypatch, setting):
    def backend(_, graph, inputs, **__):
        (index,) = (node.kwargs["kernel_idx"] for node in graph.graph.nodes if "kernel_idx" in node.kwargs)
        shown.append([config.kwargs["BLOCK"] for config in kernel_side_table.get_kernel(index).configs])
        return lambda *_: ()

    shown, tuner = [], autotuned(bump, policy=policy)
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", backend)
    for n in (600, 1100):
        tuner[over_n](values.new_zeros(n), n)
    compiled(bumping(tuner), options={setting: True})(values)
    with pytest.warns(errors.TuningWarning, match=re.escape("cannot tune bump, which has no winner for {'n': 50")):
        compiled(bumping(tuner), options={setting: True})(values[:50])
    assert shown == [[128], [256]]


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["triton.autotune_at_compile_time", "fx_wrapper"])
def test_inductors_own_launch_changes_a_tensor_once(setting, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    tuner, tensor = autotuned(bump, configs=ONE_WRONG), torch.zeros(600, device="cuda")
    tuner[over_n](tensor, 600)
    # With compile workers, torch's `fx_wrapper` loses a kernel's Python function.
    compiled(bumping(tuner), options={setting: True, "compile_threads": 1})(tensor)
    assert tensor.unique().tolist() == [2]


@pytest.mark.contract
def test_the_decorator_works_without_dynamos_private_names(tmp_path, launch_device):
    script = f"""
        import sys, torch
        del sys.modules["torch._C._dynamo.eval_frame"].set_code_exec_strategy, torch._guards.CompileContext.try_get
        from tests.kernel.parts import autotuned, doubles
        print(doubles(tuner := autotuned(), {launch_device!r}) in tuner.configs)
    """
    assert run_script(tmp_path, script)[0].split() == ["True"]
