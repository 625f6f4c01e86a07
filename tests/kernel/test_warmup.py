"""`smarttune.warmup`: what its look-ahead finds, and that it leaves no trace."""

import functools
import logging
import os
import random
import socket
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
import torch
import triton
from torch import nn
from torch.utils.checkpoint import checkpoint

import smarttune
from smarttune.engine.session import SESSION
from smarttune.torch_compat.fake_backward import run_backward
from tests.kernel.parts import LARGE_SPACE, autotuned, blocks, double, over_n, run_script, workers

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("one_finalist")]
WHOLE = "it has seen the whole call"


@pytest.fixture
def foreseen(caplog):
    """Warms a function up, with the real call held back until the look-ahead has ended. Gives the result and log."""
    caplog.set_level(logging.INFO, "smarttune")
    pid = os.getpid()

    def reports():
        return [each for each in caplog.messages if each.startswith("the look-ahead")]

    def is_done():
        return reports() and SESSION.ahead.ended == SESSION.ahead.added

    def warm_up(function, *args, **kwargs):
        def held_back(*args, **kwargs):
            end = time.monotonic() + 120
            while os.getpid() == pid and not is_done() and time.monotonic() < end:
                time.sleep(0.02)
            return function(*args, **kwargs)

        caplog.clear()
        return smarttune.warmup(held_back, *args, **kwargs), reports()[0]

    return warm_up


def builds(device, binaries, launchers=1):
    """The text with which the log counts them."""
    has_launchers = device == "cuda" and triton.__version__.startswith("3.6")
    return f"found {binaries + launchers * has_launchers} builds"


def doubling(forward, backward=None):
    def launch(tuner, x):
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        tuner[over_n](x.contiguous(), out, x.numel())
        return out

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, factor, x):
            return launch(forward, x), factor

        @staticmethod
        def backward(ctx, gradient, _):
            return None, launch(backward or forward, gradient)

    return lambda x: Double.apply(2, x)[0]


def test_the_kernels_of_both_passes_are_compiled_ahead_and_once(launch_device, foreseen, empty_cache, searches):
    twice = doubling(triton.autotune(blocks(32, 64), ["n"])(double), autotuned(configs=blocks(128, 256, 512)))
    layer = nn.Linear(8, 32, device=launch_device)
    x = torch.randn(4, 8, device=launch_device)

    def step(x, *, scale):
        loss = twice(layer(x)).sum() * scale
        loss.backward()
        return loss

    loss, log = foreseen(step, x, scale=3)
    assert builds(launch_device, 5) in log and WHOLE in log
    assert torch.allclose(loss, 6 * layer(x).sum()) and torch.equal(layer.bias.grad, torch.full_like(layer.bias, 24))
    assert len(searches) == 2 and len(list(empty_cache.glob("*/double.cubin"))) == 5
    assert all(trial.cached for result in searches for trial in result.trials)


def test_only_the_winner_is_compiled_ahead_once_there_is_one(launch_device, foreseen):
    x = torch.randn(100, device=launch_device)
    doubling(autotuned())(x)
    _, log = foreseen(doubling(autotuned()), x)
    assert builds(launch_device, 1).removesuffix("s") in log


def test_a_large_space_starts_from_the_design_that_was_compiled_ahead(launch_device, foreseen, searches, empty_cache):
    _, log = foreseen(doubling(autotuned(space=LARGE_SPACE, max_trials=16)), torch.randn(64, device=launch_device))
    assert builds(launch_device, 15) in log and len(list(empty_cache.glob("*/double.cubin"))) <= 17


def test_it_sees_past_values_and_checks_and_the_call_gets_the_real_ones(launch_device, foreseen):
    twice = doubling(autotuned())

    def step(x):
        if not x.max() < 100:
            raise ValueError(f"{x.max()} is too large")
        if not (x > 0).all() or x.isnan().any():
            raise ValueError
        text = f"{x.sum():.1f} {x} {x.tolist()} {x.cpu().numpy().sum()}"
        return twice(x), int(x.sum().item()), text[:4]

    (out, total, text), log = foreseen(step, torch.ones(20_000, device=launch_device))
    assert WHOLE in log and builds(launch_device, 3) in log and (out == 2).all() and (total, text) == (20_000, "2000")


def test_where_it_cannot_see_further_the_call_is_still_right(launch_device, foreseen):
    twice = doubling(autotuned())
    x = torch.arange(20_000.0, device=launch_device)
    out, log = foreseen(lambda: twice(x[x < 10]))
    assert "it has stopped at" in log and torch.equal(out, 2 * x[:10])


def test_the_look_ahead_leaves_no_trace(launch_device, foreseen, tmp_path, capfd):
    twice = doubling(autotuned())
    weight = nn.Parameter(torch.ones(64, device=launch_device))
    optimiser = torch.optim.AdamW([weight])
    calls = []
    table = functools.cache(lambda: twice(torch.ones(64, device=launch_device)))
    (tmp_path / "data").write_text("ab")
    (tmp_path / "old").touch()
    ours, theirs = socket.socketpair()

    def step(log, data):
        calls.append((random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=launch_device)))
        print("once")
        log.write("once")
        log.flush()
        os.write(ours.fileno(), b"once")
        (tmp_path / "old").unlink()
        (tmp_path / "new").mkdir()
        with (tmp_path / "appended").open("a") as file:
            file.write("once")
        twice(weight * table()).sum().backward()
        optimiser.step()
        return data.read(1)

    def seed():
        for each in (random.seed, np.random.seed, torch.manual_seed):
            each(1)

    seed()
    with ours, theirs, (tmp_path / "log").open("w") as log, (tmp_path / "data").open("rb", buffering=0) as data:
        first, report = foreseen(step, log, data)
        assert theirs.recv(100) == b"once"
    assert WHOLE in report and first == b"a" and capfd.readouterr().out == "once\n"
    assert (tmp_path / "log").read_text() == (tmp_path / "appended").read_text() == "once"
    assert (table() == 2).all() and (weight.grad == 4).all() and optimiser.state[weight]["step"] == 1
    seed()
    assert calls == [(random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=launch_device))]


@pytest.mark.parametrize("route", ["shared tensor", "mapped file", "program", "connection", "named pipe", "torch.save"])
def test_nothing_leaves_the_look_ahead_by_any_route(route, foreseen, tmp_path):
    shared = torch.zeros(1).share_memory_()
    mapped = np.memmap(tmp_path / "mapped", np.int32, "w+", shape=1)
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = os.open(pipe, os.O_RDWR)
    os.write(writer, b"12")

    def connect():
        socket.create_connection(server.getsockname()).close()
        server.accept()[0].close()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        return 1

    def run_program():
        subprocess.run(["sh", "-c", "echo >> lines"], cwd=tmp_path, check=True)
        return len((tmp_path / "lines").read_text())

    def read_pipe():
        with pipe.open("rb", buffering=0) as file:
            return int(file.read(1))

    def save():
        count = len(list(tmp_path.glob("*.pt")))
        torch.save(torch.ones(1), tmp_path / f"{count}.pt")
        return count + 1

    routes = {"shared tensor": lambda: shared.add_(1).item(), "mapped file": lambda: np.add(mapped, 1, out=mapped)[0]}
    routes |= {"program": run_program, "connection": connect, "named pipe": read_pipe, "torch.save": save}
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert foreseen(routes[route])[0] == 1
    os.close(writer)


def test_an_error_reaches_the_caller_and_an_endless_look_ahead_is_ended():
    pid = os.getpid()

    def step():
        while os.getpid() != pid:
            pass
        raise KeyError("the user's")

    before = set(psutil.Process().children())
    with pytest.raises(KeyError, match="the user's"):
        smarttune.warmup(step)
    own_forks = [each for each in psutil.Process().children() if each.cmdline() == psutil.Process().cmdline()]
    assert not set(own_forks) - before - set(workers())
    assert not any(thread.name == "smarttune look-ahead" for thread in threading.enumerate()) and not SESSION.designs
    with pytest.raises(smarttune.TuningError, match="takes a function"):
        smarttune.warmup(torch.ones(1))


def test_no_collective_is_made_twice(tmp_path):
    source = """
        import logging, os, sys, time, torch, torch.distributed as dist, smarttune
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        logs = []
        logger = logging.getLogger("smarttune")
        logger.setLevel("INFO")
        logger.addFilter(logs.append)
        pid = os.getpid()
        def step(x):
            while os.getpid() == pid and not logs and rank == 0:
                time.sleep(0.02)
            dist.all_reduce(x)
            dist.barrier()
            dist.all_gather([x.clone(), x.clone()], x)
            return x
        assert (smarttune.warmup(step, torch.ones(4)) if rank == 0 else step(torch.ones(4))).tolist() == [2] * 4
        dist.destroy_process_group()
        if rank == 0:
            print(logs[0].getMessage(), os.wait()[1])
    """
    assert f"{WHOLE} 0" in run_script(tmp_path, source, str(tmp_path / "ranks"), GLOO_SOCKET_IFNAME="lo")[0]


def common_operations(x):
    """What a training step may do between its kernels."""
    device = x.device
    model = nn.Sequential(nn.Conv1d(64, 64, 3, padding=1, groups=64), nn.BatchNorm1d(64), nn.Dropout(), nn.RMSNorm(512))
    model.append(nn.TransformerEncoderLayer(512, 8, batch_first=True)).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), fused=device.type == "cuda")
    twice = doubling(autotuned(configs=blocks(4096, 8192)))

    def step():
        torch.manual_seed(0)
        with torch.autocast(device.type, torch.bfloat16):
            h = checkpoint(model, x * 2, use_reentrant=False)
            h = checkpoint(torch.tanh, h, use_reentrant=True) + torch.tensor([1.0], device=device)
            h = nn.functional.scaled_dot_product_attention(*[h[None]] * 3, is_causal=True)[0]
        h = torch.einsum("abc,abd->acd", h[:, :, :8], h[:, [1, 2] * 32, :8]).float() + torch.ones(8).to(device.type)
        if device.type == "cuda":
            with torch.cuda.device(device), torch.cuda.stream(stream := torch.cuda.Stream()):
                torch.cuda.synchronize()
            torch.cuda.current_stream().wait_stream(stream)
        h = twice(h)
        torch.autograd.grad(h.square().sum(), h)
        h.sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return step


def test_it_sees_through_the_common_operations_even_after_a_real_backward_pass(launch_device, foreseen):
    x = torch.randn(2, 64, 512, device=launch_device, requires_grad=True)
    x.sum().backward()
    assert WHOLE in foreseen(common_operations(x))[1]


def test_a_fork_takes_the_place_of_the_current_gpu(tmp_path):
    """This needs no GPU, nor even a build of torch for CUDA. But only such a build can choose among GPUs."""
    source = """
        import types, torch
        from smarttune.torch_compat import fakes
        current = int(torch.version.cuda is not None)
        fakes.fake_gpus(current, [types.SimpleNamespace(major=9, minor=0)] * 2)
        fakes.fake_everything()
        weight = torch.ones(4, 8, 16, 64, device="cuda", requires_grad=True)
        with torch.autocast("cuda"):
            x = torch.nn.functional.scaled_dot_product_attention(weight, weight, weight)[1:] @ torch.ones(64).cuda()
        x.sum().backward()
        assert (x.dtype, x.shape, x.device.index) == (torch.float16, (3, 8, 16), current)
        assert weight.grad.device == x.device and (x.data_ptr() % 16, x[0, 0, 1:].data_ptr() % 16) == (0, 2)
    """
    run_script(tmp_path, source)


def test_the_backward_pass_of_the_look_ahead_gives_autograds_gradients():
    class Split(torch.autograd.Function):
        @staticmethod
        def forward(ctx, constant, name, x):
            return x * constant, x.sum()

        @staticmethod
        def backward(ctx, first, second):
            return None, None, 3 * first + second

    inputs = [torch.randn(3, requires_grad=True), torch.randn(2, 1, dtype=torch.float64, requires_grad=True)]
    shared = Split.apply(torch.tensor(3.0), "", inputs[0])[0] * inputs[1]
    loss = (shared.sin() + shared.chunk(2)[0]).sum()
    theirs = torch.autograd.grad(loss, [*inputs, shared], retain_graph=True)
    ours = run_backward([loss], [torch.ones_like(loss)], True, False, [*inputs, shared], accumulate_grad=False)
    torch.testing.assert_close(ours, theirs)
    assert inputs[0].grad is None
    run_backward([loss], [torch.ones_like(loss)], True, False, accumulate_grad=True)
    torch.testing.assert_close([each.grad for each in inputs], list(theirs[:2]))
