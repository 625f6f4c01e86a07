"""A program cannot tell a call that searches from one that does not."""

import random
import threading
import types

import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import smarttune
from smarttune.calls.function_clones import is_self_contained
from smarttune.store.winners import stored_winners
from tests.kernel.parts import BLOCKS, autotuned, blocks, doubled, doubles, over_n, vectors

pytestmark = pytest.mark.usefixtures("one_finalist")


def by_matmul(x):
    return {"out": (x[:, None] @ torch.full((1, 1), 2.0, device=x.device))[:, 0]}


@pytest.mark.contract
def test_dispatch_and_function_modes_see_nothing_of_a_search(launch_device, searches):
    class Names(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.add(getattr(function, "__name__", ""))
            return function(*args, **kwargs or {})

    names, arguments = set(), vectors(launch_device, 100)
    with FlopCounterMode(display=False) as counter, Names():
        autotuned(expected=by_matmul)[over_n](*arguments)
    assert (len(searches), counter.get_total_flops(), names & {"matmul", "full"}) == (1, 0, set())


@pytest.mark.contract
def test_a_checkpointed_block_saves_no_tensor_of_a_search(launch_device):
    def differentiating(x):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return {"out": torch.autograd.grad((leaf * leaf).sum(), leaf)[0]}

    tuner = autotuned(expected=differentiating)

    def layer(x):
        tuner[over_n](x.detach(), out := torch.empty_like(x), len(x))
        return (x.sin() * out).sum()

    x = torch.randn(100, device=launch_device, requires_grad=True)
    checkpoint(layer, x, use_reentrant=False).backward()
    torch.testing.assert_close(x.grad, 2 * x * x.cos())


@pytest.mark.contract
def test_autocast_keeps_no_cast_that_expected_has_made(launch_device):
    layer = torch.nn.Linear(4, 4, device=launch_device)

    def expected(x):
        layer(x[:4])
        return {"out": 2 * x}

    with torch.autocast(launch_device, torch.bfloat16):
        doubles(autotuned(expected=expected), launch_device, 100)
        layer(torch.ones(4, device=launch_device)).sum().backward()
    assert layer.weight.grad.eq(1).all()


def test_callbacks_use_up_no_random_numbers_in_trials(launch_device):
    def draw(*_):
        return torch.rand(1, device=launch_device).item(), random.random()

    configs = [triton.Config({"BLOCK": size}, pre_hook=draw) for size in (64, 128)]
    tuner = autotuned(configs=configs, expected=lambda x: draw() and {"out": 2 * x})
    arguments, after = vectors(launch_device, 100), []
    for _ in range(2):
        torch.manual_seed(1)
        random.seed(1)
        tuner[over_n](*arguments)
        after.append(draw())
    assert after[0] == after[1]


@pytest.mark.contract
def test_tensors_without_data_start_no_search_and_leave_the_key_open(launch_device, searches):
    def padded(x, *, BLOCK):
        return torch.nn.functional.pad(x, (0, BLOCK))[: len(x)] * 2

    tuner = smarttune.autotune(space=BLOCKS, key=["x"])(padded)
    assert tuner(torch.empty(100, device="meta")).is_meta
    with FakeTensorMode():
        fake = torch.empty(100, device=launch_device)
        assert tuner(fake).shape == (100,)
    assert tuner(fake).shape == (100,)
    assert (searches, stored_winners(), tuner.cache) == ([], [], {})
    tuner(torch.randn(100, device=launch_device))
    assert len(searches) == 1


def test_tensors_that_cannot_be_copied_get_a_clear_error(launch_device):
    with pytest.raises(smarttune.TuningError, match="fake or meta tensors"):
        smarttune.optimize(doubled, (torch.empty(8, device="meta"),), space=BLOCKS)
    tuner, x = (
        smarttune.autotune(space=BLOCKS, key=["x"])(lambda x, BLOCK: 2 * x),
        torch.randn(3, 8, device=launch_device),
    )
    with pytest.raises(smarttune.TuningError, match="call it once outside first"):
        torch.vmap(tuner)(x)
    tuner(x[0])
    assert torch.equal(torch.vmap(tuner)(x), 2 * x)


@triton.jit
def accumulate(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, at < n, 0.0)))


@pytest.mark.parametrize("way", ["argument", "variable", "object", "list"])
def test_a_late_hook_never_reaches_a_later_calls_tensor(launch_device, searches, way):
    sums, state, held = None, types.SimpleNamespace(), []
    zero = {
        "argument": lambda args: args["out"].zero_(),
        "variable": lambda _: sums.zero_(),
        "object": lambda _: state.sums.zero_(),
        "list": lambda _: held[-1].zero_(),
    }[way]
    configs = [triton.Config({"BLOCK": size}, pre_hook=zero) for size in (64, 128, 256)]
    tuner, wanted = autotuned(accumulate, configs=configs, mode="background", baseline=configs[0]), []
    for _ in range(3):
        x = torch.rand(300, device=launch_device)
        sums = state.sums = torch.full((1,), 9.0, device=launch_device)
        held.append(sums)
        tuner[over_n](x, sums, 300)
        wanted.append(x.sum())
        if len(held) == 1:
            assert bool(tuner.cache) == (way in ("object", "list"))
    assert smarttune.wait(60)
    torch.testing.assert_close(torch.cat(held), torch.stack(wanted))
    assert [trial.status for trial in searches[0].trials] == ["ok"] * 3


def test_which_callbacks_can_run_after_their_call():
    size, count, tensor = 4, 0, torch.ones(1)
    settings = types.ModuleType("settings")
    settings.WIDTH, settings.buffer = 8, tensor

    def counting(_):
        nonlocal count
        count += 1

    def helper():
        return tensor

    callbacks = {
        lambda args: triton.cdiv(args["n"], size) * tl.float16.primitive_bitwidth: True,
        lambda _: settings.WIDTH: True,
        lambda _: settings.buffer.zero_(): False,
        lambda _: helper().zero_(): False,
        lambda _, into=[]: into.append(1): False,
        tensor.zero_: False,
        counting: False,
    }
    assert [is_self_contained(each, lambda tensor: False) for each in callbacks] == list(callbacks.values())


def test_a_sweep_leaves_a_frozen_tuner_of_another_thread_frozen(launch_device, searches):
    served, swept = autotuned(mode="frozen", configs=blocks(16, 32)), autotuned(mode="frozen")

    def launch(n):
        server = threading.Thread(target=doubles, args=(served, launch_device, 77))
        with pytest.warns(smarttune.TuningWarning, match="is frozen"):
            server.start()
            server.join()
        doubles(swept, launch_device, n)

    (row,) = smarttune.sweep(launch, [{"n": 100}]).rows
    assert (row.error, len(row.winners), [winner.key["n"] for winner in stored_winners()]) == (None, 1, [100])
