"""A stored time or winner is used only while what it depends on is unchanged, and never made final by bad luck."""

import dataclasses
import functools
import json
import resource

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs

import smarttune
from smarttune.cli import main
from smarttune.store import winners
from tests.kernel.parts import (
    autotuned,
    blocks,
    double,
    doubles,
    over_n,
    statuses,
    tune_double,
    vectors,
    workers,
)

pytestmark = pytest.mark.usefixtures("one_finalist")


@pytest.fixture
def step(launch_device, searches):
    """Launches through a new tuner, and says what that took: "stored", "resumed" or "timed"."""

    def launch(tuner, *args):
        before = len(searches)
        tuner[over_n](*vectors(launch_device), *args)
        if len(searches) == before:
            return "stored"
        return "resumed" if any(trial.resumed for trial in searches[-1].trials) else "timed"

    return launch


def test_a_heuristics_value(step, monkeypatch):
    def tuner(fault):
        return autotuned(triton.heuristics({"FAULT": lambda args: fault})(double))

    assert [step(tuner(fault)) for fault in ("a", "a", "b", "a")] == ["timed", "stored", "timed", "stored"]
    from_environment = triton.heuristics({"FAULT": lambda args: __import__("os").environ["CHOICE"]})(double)
    steps = []
    for choice in "ccdda":
        monkeypatch.setenv("CHOICE", choice)
        steps.append(step(autotuned(from_environment)))
    assert steps == ["timed", "stored", "timed", "stored", "resumed"]


def test_a_heuristic_may_give_another_value_within_one_key(launch_device, searches):
    kernel = triton.heuristics({"FAULT": lambda args: str(args["n"] % 2)})(double)
    for n in (1000, 1001):
        doubles(autotuned(kernel, strategy="log"), launch_device, n)
    assert len(searches) == 1


def closed_over(repeats):
    calls = []

    def timer(call, quantiles):
        calls.append(call())
        return [float(repeats)]

    return timer


@dataclasses.dataclass
class TimerObject:
    repeats: int
    calls: int = 0

    def __call__(self, call, quantiles):
        self.calls += 1
        return [float(self.repeats)]


@pytest.mark.parametrize("make", [closed_over, TimerObject, lambda n: functools.partial(TimerObject(n))])
def test_a_timers_settings_count_and_its_counters_do_not(step, make):
    used = make(1)
    assert [step(autotuned(do_bench=each)) for each in (used, used, make(1), make(2))] == [
        "timed",
        "stored",
        "stored",
        "resumed",
    ]


def test_the_constraint_of_a_space_too_large_to_list(step):
    space = {"BLOCK": [64, 128], "FAULT": range(6000)}

    def tuner(limit):
        found = autotuned(space=space, constraint=lambda config: config["FAULT"] < limit)
        found._options.timeouts = {"max_trials": 2}
        return found

    assert [step(tuner(limit)) == "stored" for limit in (5999, 5999, 6000)] == [False, True, False]


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int


@triton.constexpr_function
def rows_of(tile):
    return tile.rows


def kernel_with(tile):
    TILE = tl.constexpr(tile)

    @triton.jit
    def kernel(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, rows_of(TILE) * tl.load(x + at, at < n), at < n)

    return kernel


def test_an_object_that_the_kernel_uses(step):
    assert [step(autotuned(kernel_with(Tile(rows)))) for rows in (1, 1, 2)] == ["timed", "stored", "timed"]


def test_constants_that_print_alike(launch_device, searches):
    for value in (tl.float16, "fp16", tl.float16):
        autotuned(key=["FAULT"])[over_n](*vectors(launch_device), FAULT=value)
    assert [any(trial.resumed for trial in each.trials) for each in searches] == [False, False]


@pytest.mark.parametrize("name", ["TRITON_DEBUG", "PTXAS_OPTIONS", "TRITON_PTXAS_PATH", "TRITON_KERNEL_OVERRIDE"])
@pytest.mark.contract
def test_a_variable_that_changes_the_binary(step, monkeypatch, name, capsys):
    value = {"PTXAS_OPTIONS": "-O1", "TRITON_PTXAS_PATH": knobs.nvidia.ptxas.path}.get(name, "1")
    assert step(autotuned()) == "timed"
    with monkeypatch.context() as patch:
        patch.setenv(name, value)
        assert [step(autotuned()) for _ in range(2)] == ["timed", "stored"]
    assert step(autotuned()) == "stored"
    main(["export"])
    assert [bool(each["conditions"]) for each in json.loads(capsys.readouterr().out)["winners"]] == [False, True]


@pytest.mark.contract
def test_a_hook_in_the_compiler_reaches_every_binary(step, monkeypatch, empty_cache):
    def hook(backend=None, stages=None, *_):
        if stages is None:
            return "a key", "a hash"
        make = stages["ptx"]
        stages["ptx"] = lambda *args: make(*args) + "\n// hooked\n"
        return None

    monkeypatch.setattr(knobs.runtime, "add_stages_inspection_hook", hook)
    monkeypatch.setattr("smarttune.core.errors._warned", set())
    with pytest.warns(smarttune.TuningWarning, match="hooks in Triton's compiler"):
        assert step(autotuned()) == "timed"
    assert ["// hooked" in path.read_text() for path in empty_cache.glob("*/double.ptx")] == [True] * 3
    monkeypatch.setattr(knobs.runtime, "add_stages_inspection_hook", None)
    assert step(autotuned()) == "timed"


def test_retune_holds_for_optimize_and_choose(device, monkeypatch):
    x, out, n = vectors(device)
    offered = [smarttune.TritonImplementation("triton", double, over_n, configs=blocks())]
    tune_double((x, out, n), configs=blocks())
    monkeypatch.setenv("SMARTTUNE_MODE", "retune")
    results = (
        tune_double((x, out, n), configs=blocks()),
        smarttune.choose(offered, {"x": x, "out": out, "n": n}).results["triton"],
    )
    assert [trial.resumed for result in results for trial in result.trials] == [False] * 6


def test_narrowing_keeps_the_warm_start_data(empty_store):
    for sizes in ((64, 128, 256), (64, 512)):
        tune_double(vectors("cpu"), configs=blocks(*sizes))
    records = next(empty_store.rglob("*.jsonl")).read_text().splitlines()[1:]
    assert sorted(json.loads(record)["config"]["BLOCK"] for record in records) == [64, 128, 256, 512]


def test_a_full_disk_is_no_configs_fault(step, empty_cache, empty_store, searches):
    def limit_files(size):
        for worker in workers():
            worker.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    step(autotuned(configs=blocks(64, 128)))
    before = {path: path.read_text() for path in empty_store.rglob("*.winner.json")}
    limit_files(2000)
    try:
        with pytest.warns(smarttune.TuningWarning, match="1 of 3 configs of double met trouble with the host"):
            step(autotuned())
    finally:
        limit_files(resource.RLIM_INFINITY)
    assert {path: path.read_text() for path in empty_store.rglob("*.winner.json")} == before
    assert (step(autotuned()), statuses(searches[-1])) == ("resumed", ["ok"] * 3)


def test_a_killed_worker_is_no_configs_fault(tmp_path):
    def compile_(config):
        if not (mark := tmp_path / str(config["A"])).exists():
            mark.touch()
            __import__("os").kill(__import__("os").getpid(), 9)

    offered = smarttune.Implementation("fill", compile_, lambda _: lambda out: out.fill_(1), space={"A": [1, 2]})
    assert statuses(smarttune.choose([offered], {"out": torch.zeros(4)}).results["fill"]) == ["ok"] * 2


def test_a_sweep_fails_the_row_whose_winner_it_cannot_store(launch_device, monkeypatch):
    def no_space(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(winners, "write_atomically", no_space)
    with pytest.warns(smarttune.TuningWarning, match="cannot be stored"):
        (row,) = smarttune.sweep(lambda n: doubles(autotuned(), launch_device, n) and None, [{"n": 100}]).rows
    assert "could not be stored: OSError" in row.error
