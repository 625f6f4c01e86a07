"""Other compilers: gcc on the CPU, and torch's own operations anywhere."""

import ctypes
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import torch
import triton

import smarttune
from smarttune.store.winners import stored_winners
from tests.kernel.parts import BLOCKS, double, faulty, over_n, statuses, vectors

SOURCE = """
void twice(float* x, float* out, long n) {
    for (int turn = 0; turn < TURNS; turn++)
        for (long at = 0; at < n; at++) ((volatile float*)out)[at] = 2 * x[at];
    FAULT;
}
"""
FAULTS = {
    None: "",
    "syntax": "not C",
    "wrong": "out[7] += 1",
    "crash": "*(volatile int*)8 = 0",
    "overruns": "out[n + 1] = 1",
    "hangs": "extern unsigned sleep(unsigned); for (int turn = 0; turn < 60; turn++) sleep(1)",
}
TRITON = smarttune.TritonImplementation("triton", double, over_n, space=BLOCKS)


def with_gcc(config, folder):
    if config.get("FAULT") == "aborts":
        os.abort()
    if config.get("FAULT") == "endless":
        time.sleep(60)
    macros = [f"-DTURNS={config['TURNS']}", f"-DFAULT={FAULTS[config.get('FAULT')]}"]
    command = ["gcc", "-O1", "-shared", "-fPIC", *macros, "-xc", "-", "-o", folder / "twice.so"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    return folder / "twice.so"


def load_library(path):
    twice = ctypes.CDLL(path).twice
    twice.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long
    return lambda x, out, n: twice(x.data_ptr(), out.data_ptr(), n)


def in_torch(name, factor=2, **options):
    return smarttune.Implementation(
        name, lambda config: factor, lambda by: lambda x, out, n: torch.mul(x, by, out=out), **options
    )


def arguments(device, n=1000):
    return dict(zip(("x", "out", "n"), vectors(device, n), strict=True))


def test_a_users_compiler_gets_the_isolation_the_checks_and_the_finals():
    args, faults = arguments("cpu"), [*filter(None, FAULTS), "aborts", "endless"]
    before = args["out"].clone()
    configs = [{"TURNS": turns} for turns in (1, 3000)] + [{"TURNS": 1, "FAULT": fault} for fault in faults]
    gcc = smarttune.Implementation("gcc", with_gcc, load_library, configs=configs)
    with pytest.warns(smarttune.TuningWarning, match="1 of 9 configs of gcc give wrong results"):
        choice = smarttune.choose([gcc], args, expected={"out": 2 * args["x"]}, compile_timeout=3, run_timeout=1)
    trials = faulty(choice.results["gcc"])
    assert {fault: str(trial.status) for fault, trial in trials.items()} == {
        "syntax": "compile_error",
        "aborts": "compile_error",
        "endless": "compile_timeout",
        "wrong": "wrong_result",
        "crash": "launch_error",
        "overruns": "launch_error",
        "hangs": "run_timeout",
    }
    assert "unknown type name" in trials["syntax"].error
    assert (choice.best, choice.best_config) == ("gcc", {"TURNS": 1})
    assert torch.equal(args["out"], before)
    choice.launch(*args.values())
    assert torch.equal(args["out"], 2 * args["x"])
    assert "{'TURNS': 1}" in str(choice.results["gcc"]) and "1 run_timeout" in str(choice)


def test_a_large_space_is_searched_and_a_version_keeps_its_binaries_and_timings():
    def compile_to_a_temporary_file(config):
        path = Path(tempfile.mkdtemp(), "turns")
        path.write_text(str(1 + 50 * (abs(config["A"] - 5) + abs(config["B"] - 2))))
        return path

    def load(path):
        turns = int(path.read_text())
        return lambda x, out, n: [torch.mul(x, 2, out=out) for _ in range(turns)]

    def search(version, **options):
        space = {"A": range(1, 17), "B": range(1, 17)}
        own = smarttune.Implementation("own", compile_to_a_temporary_file, load, space=space, version=version)
        return smarttune.choose([own], arguments("cpu"), seed=0, **options).results["own"]

    first = search("1")
    assert first.best_config == {"A": 5, "B": 2}
    assert len(first.trials) < 128
    assert all(trial.predicted_compile_s for trial in first.trials)
    again = search("1")
    assert again.best_config == first.best_config
    assert sum(trial.resumed for trial in again.trials) >= statuses(first).count("ok")
    for version in ("2", None, None):
        assert not any(trial.resumed or trial.cached for trial in search(version, max_trials=2).trials)


def test_implementations_are_checked_against_each_other_and_their_winners_meet(device):
    args = arguments(device)
    args["out"].copy_(2 * args["x"])
    idle = smarttune.Implementation("idle", lambda config: None, lambda _: lambda x, out, n: 2 * x)
    offered = [in_torch("torch"), in_torch("triples", 3), idle, TRITON]
    for expected, how in ((None, "out differs from triton's"), ({"out": 2 * args["x"]}, "out is not as expected")):
        with pytest.warns(smarttune.TuningWarning, match="is left out") as caught:
            choice = smarttune.choose(offered, args, expected=expected)
        assert [str(each.message).split()[0] for each in caught] == ["triples", "idle"]
        assert sorted(choice.times) == sorted(choice.results) == ["torch", "triton"]
        assert how in choice.skipped["triples"] and how in choice.skipped["idle"]
        assert (choice.best, choice.best_ms) == min(choice.times.items(), key=lambda named: named[1])
    assert "triples was skipped" in str(choice)
    assert stored_winners()[0].config["implementation"] == choice.best
    with pytest.raises(smarttune.TuningError, match="changed no argument"), pytest.warns(smarttune.TuningWarning):
        smarttune.choose([idle], args)


def test_a_function_sees_views_as_they_were_given(device):
    base = torch.randn(8, 6, device=device)
    args = {"views": (base.t()[1:], base[0].expand(3, 6)), "none": base[:0], "out": torch.zeros(5, 8, device=device)}

    def launch(views, none, out):
        assert [view.stride() for view in views] == [(1, 6), (0, 1)] and none.shape == (0, 6)
        assert views[0].data_ptr() - views[1].data_ptr() == 4 and views[0].device == out.device
        out.add_(views[0])

    own = smarttune.Implementation("own", lambda config: None, lambda _: launch)
    assert smarttune.choose([own], args, expected={"out": base.t()[1:]}).best_config == {}
    assert not args["out"].any()


def test_a_triton_winner_launches_with_its_hook_and_its_further_arguments(launch_device):
    x, out, n = vectors(launch_device)
    configs = [triton.Config({"BLOCK": size}, pre_hook=lambda args: args["out"].fill_(7)) for size in (64, 128)]
    kernel = smarttune.TritonImplementation(
        "triton", double, over_n, configs=configs, kwargs=lambda args: {"x": args["source"], "n": n - 10}
    )
    smarttune.choose([kernel], {"source": x, "out": out}).launch(x, out)
    assert torch.equal(out[:-10], 2 * x[:-10]) and bool((out[-10:] == 7).all())


def test_what_cannot_pay_is_skipped_and_the_summary_says_why(device):
    offered = [
        in_torch("costly", compile_seconds=1e4),
        in_torch("for_large", min_size=2000),
        in_torch("for_even", when=lambda args: args["n"] % 2 == 0),
        TRITON,
    ]
    args = arguments(device, 999)
    choice = smarttune.choose(offered, args, expected_calls=1e4)
    assert list(choice.results) == ["triton"]
    assert "size, 999, is under its min_size of 2,000" in choice.skipped["for_large"]
    assert "predicate" in choice.skipped["for_even"]
    saving = f"it could save at most {1e4 * choice.best_ms / 1e3:.3g} s over 10,000 expected calls"
    assert f"costly was skipped: predicted to compile for 1e+04 s, and {saving}" in str(choice)
    assert list(smarttune.choose(offered, args, size=2000, expected_calls=1e12).skipped) == ["for_even"]
    # Its binary is there now, and costs nothing more.
    assert "costly" in smarttune.choose(offered, args, expected_calls=1).results


def test_a_compiler_of_unknown_cost_is_cut_off_and_then_known():
    def reason(n, **options):
        slow = smarttune.Implementation("slow", lambda config: time.sleep(60), lambda _: print, **options)
        offered = [in_torch("torch", compile_seconds=0.001), slow]
        return smarttune.choose(offered, arguments("cpu", n), expected_calls=1e3).skipped["slow"]

    assert "killed after" in reason(1000)
    assert "predicted to compile" in reason(500)
    assert "predicted to compile for 60 s" in reason(200, compile_seconds=60)


@pytest.mark.gpu
def test_a_launch_on_the_default_stream_is_timed_in_full_and_in_the_callers_process_too(monkeypatch):
    from smarttune.bench.machine import Machine

    def load(cycles):
        def launch(x, out, n):
            with torch.cuda.stream(torch.cuda.default_stream()):
                torch.cuda._sleep(cycles)
                torch.mul(x, 2, out=out)

        return launch

    spinning = smarttune.Implementation("spins", lambda c: c["CYCLES"], load, space={"CYCLES": [10**6, 10**7]})
    args = arguments("cuda")
    choice, before = smarttune.choose([spinning, TRITON], args), args["out"].clone()
    assert (choice.best, choice.results["spins"].best_config) == ("triton", {"CYCLES": 10**6})
    assert choice.times["spins"] > 0.3
    monkeypatch.setattr(Machine, "lack_of_room", lambda self, copies: "the test says so")
    with pytest.warns(smarttune.TuningWarning, match="in this process"):
        assert smarttune.choose([spinning, TRITON], args).times["spins"] > 0.3
    assert torch.equal(args["out"], before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: smarttune.choose([], arguments("cpu")), "implementations must be a list"),
        (lambda: smarttune.choose([double], arguments("cpu")), "implementations must be a list"),
        (lambda: smarttune.choose([TRITON, TRITON], arguments("cpu")), "two implementations are named"),
        (lambda: smarttune.choose([TRITON], vectors("cpu")), "args must map"),
        (lambda: smarttune.choose([TRITON], {"x": torch.ones(1)}), "has no value for out, n"),
        (lambda: smarttune.choose([TRITON], arguments("cpu"), expected_calls=0), "expected_calls must be"),
        (lambda: smarttune.choose([in_torch("t", min_size=1e9)], arguments("cpu")), "no implementation has"),
        (lambda: smarttune.Implementation("a/b", print, print), "without a slash"),
        (lambda: smarttune.Implementation("a", "gcc", print), "compile must be a function"),
        (lambda: in_torch("a", configs=[1]), "list of one or more dicts"),
        (lambda: in_torch("a", precision=torch.int8), "precision must be one of"),
        (lambda: in_torch("a", when=True), "when must be a function"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(smarttune.TuningError, match=message):
        call()
