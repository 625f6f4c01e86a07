"""Hooks, heuristics, grids and wrappers: they work as under Triton, and leave the caller's tensors alone."""

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from tests.kernel.parts import BLOCKS, autotuned, blocks, double, doubles, over_n, statuses, vectors


@triton.jit
def by_table(x, out, starts, n, BLOCK: tl.constexpr):
    at = tl.load(starts + tl.program_id(0)) + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


@pytest.mark.parametrize("through", ["meta", "closure"])
@pytest.mark.parametrize("checked", [True, False], ids=["expected", "vote"])
def test_a_grid_fills_a_table(device, through, checked):
    (x, out, n), starts = vectors(device), torch.zeros(16, dtype=torch.int32, device=device)

    def grid(meta):
        (count,), table = over_n(meta), meta["starts"] if through == "meta" else starts
        table[:count] = torch.arange(count, device=device) * meta["BLOCK"]
        return (count,)

    result = smarttune.optimize(
        by_table, (x, out, starts, n), grid, space=BLOCKS, expected={"out": 2 * x} if checked else None
    )
    assert statuses(result) == ["ok"] * 3
    assert not starts.any()


def test_a_heuristic_makes_a_table(device):
    table = {"starts": lambda args: torch.arange(0, args["n"], args["BLOCK"], device=device)}
    x, out, n = vectors(device)
    kernel = triton.heuristics(table)(by_table)
    result = smarttune.optimize(kernel, (x, out), over_n, kwargs={"n": n}, space=BLOCKS, expected={"out": 2 * x})
    assert statuses(result) == ["ok"] * 3


@triton.jit
def through_workspace(x, out, room, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(room + at, 2 * tl.load(x + at, at < n, 0.0))
    tl.debug_barrier()
    tl.store(out + at, tl.load(room + at), at < n)


@pytest.mark.parametrize("size", [0, 1, 700])
@pytest.mark.parametrize("do_bench", [None, lambda call, quantiles: (call(), [1.0])[1]], ids=["built-in", "do_bench"])
def test_a_hook_resizes_a_workspace(launch_device, searches, size, do_bench):
    def make_room(args):
        args["room"].resize_(over_n(args)[0], args["BLOCK"])

    (x, out, n), room = vectors(launch_device, 600), torch.zeros(size, device=launch_device)
    configs = [triton.Config({"BLOCK": block}, pre_hook=make_room) for block in (64, 256, 1024)]
    tuner = autotuned(through_workspace, configs=configs, do_bench=do_bench)
    tuner[over_n](x, out, room, n)
    assert statuses(searches[0]) == ["ok"] * 3
    assert torch.equal(out, 2 * x)
    assert room.shape[1] == tuner.best_config.kwargs["BLOCK"]


def test_a_hook_sees_a_subclass_and_its_attributes(launch_device):
    class Tagged(torch.Tensor):
        pass

    x, out, n = vectors(launch_device)
    x, seen = x.as_subclass(Tagged), set()
    x.tag = "packed"
    configs = [
        triton.Config(c.kwargs, pre_hook=lambda args: seen.add((type(args["x"]), args["x"].tag))) for c in blocks()
    ]
    autotuned(configs=configs)[over_n](x, out, n)
    assert seen == {(Tagged, "packed")}


def test_the_post_hook_gets_each_failure_after_a_pre_hook(launch_device):
    open_trials, seen = [], {}

    def post_hook(args, exception):
        assert open_trials.pop() == args["BLOCK"]
        seen[args["BLOCK"]] = exception

    def pre_hook(args, reset_only=False):
        open_trials.extend([] if reset_only else [args["BLOCK"]])

    def grid(meta):
        return (triton.cdiv(200, meta["BLOCK"]) + 0 // (meta["BLOCK"] - 32),)

    configs = [*blocks(32, 64, 100), triton.Config({"BLOCK": 1024, "FAULT": "overruns"})]
    with pytest.warns(smarttune.TuningWarning, match="1 of 4 configs of double failed to compile"):
        autotuned(configs=configs, pre_hook=pre_hook, post_hook=post_hook)[grid](*vectors(launch_device))
    kinds = {32: ZeroDivisionError, 64: type(None), 100: triton.CompilationError, 1024: smarttune.TuningError}
    assert {block: type(exception) for block, exception in seen.items()} == kinds
    assert open_trials == []


class Tracer(triton.KernelInterface):
    """Gives the kernel an argument of its own, and keeps what its launches return."""

    def __init__(self, fn):
        self.fn, self.arg_names, self.returned = fn, fn.arg_names, []

    def run(self, *args, fault, **kwargs):
        self.returned.append(self.fn.run(*args, FAULT=fault, **kwargs))


@pytest.mark.parametrize("below", [double, triton.heuristics({"n": lambda args: len(args["x"])})(double)])
@pytest.mark.contract
def test_a_wrapper_below_the_tuner_has_its_say_and_keeps_only_the_real_launch(launch_device, searches, below):
    (x, out, n), tracer = vectors(launch_device), Tracer(below)
    autotuned(tracer, expected=lambda x: {"out": 2.2 * x})[over_n](x, out, n=n, fault="wrong")
    assert statuses(searches[0]) == ["ok"] * 3
    assert [each.name for each in tracer.returned] == ["double"]
    torch.testing.assert_close(out, 2.2 * x)


def test_an_empty_grid_is_launched_and_tunes_nothing(launch_device, searches, empty_store):
    tuner = autotuned(key=[])
    doubles(tuner, launch_device, 0)
    smarttune.optimize(double, vectors(launch_device, 0), over_n, space=BLOCKS)
    assert (tuner.cache, list(empty_store.rglob("*.winner.json"))) == ({}, [])
    assert doubles(tuner, launch_device) == searches[1].best_config


def test_a_config_whose_grid_is_empty_cannot_win_by_doing_nothing(device):
    result = smarttune.optimize(double, vectors(device, 128), lambda m: (128 // m["BLOCK"],), space=BLOCKS, check=False)
    assert [trial.config["BLOCK"] for trial in result.trials if "is empty" in (trial.error or "")] == [256]
