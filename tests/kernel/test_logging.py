"""What the logger says about each key."""

import logging

import pytest
import triton

import smarttune
from smarttune.cli import main
from tests.kernel.parts import autotuned, block_of_n, blocks, double, doubles, tune_double, vectors, with_faults

pytestmark = pytest.mark.usefixtures("one_finalist")
KEY = "double with key (n=1000, x.dtype=float32, out.dtype=float32)"


@pytest.fixture
def lines(caplog):
    """Gives the lines of one level since the last call."""
    caplog.set_level(logging.DEBUG, "smarttune")

    def take(level=logging.INFO):
        found = [each.getMessage() for each in caplog.records if (each.name, each.levelno) == ("smarttune", level)]
        caplog.clear()
        return found

    return take


def test_each_search_says_why_it_was_needed(launch_device, lines, monkeypatch):
    def reason(kernel=double, n=1000, **options):
        doubles(autotuned(kernel, **{"configs": blocks(128, 256)} | options), launch_device, n)
        (line,) = lines()
        return line.partition("; searched because ")[2]

    assert reason() == reason(n=500) == "the key is new"
    assert reason(configs=blocks(128, 256, 512)) == "the list of configs changed"
    assert reason(n=500, check=False) == "the policy, expected= or check= changed"
    assert reason(n=500, do_bench=lambda call, quantiles: 1.0) == "the timer changed"
    edited = triton.jit(double.fn)
    edited._unsafe_update_src(edited.src.replace("2 * tl.load", "2.0 * tl.load"))
    assert reason(edited, n=500) == "the kernel's source was edited"
    with monkeypatch.context() as patch:
        patch.setenv("PTXAS_OPTIONS", "-O2")
        assert reason(n=500) == "the conditions changed (variables)"
    with monkeypatch.context() as patch:
        patch.setenv("SMARTTUNE_MODE", "retune")
        assert reason(n=500) == "SMARTTUNE_MODE is retune"
    version = triton.__version__
    monkeypatch.setattr(triton, "__version__", f"{version}.post1")
    assert reason(n=500).startswith(f"the stored winner is for another Triton (triton {version} ")


def test_each_config_says_where_it_came_from(launch_device, lines, monkeypatch, tmp_path):
    def source(n=1000, **options):
        tuner = autotuned(policy=block_of_n, **options)
        for _ in range(2):
            doubles(tuner, launch_device, n)
        (line,) = lines()
        return line

    assert source(configs=blocks(64)) == "double uses BLOCK=64, num_warps=4, num_stages=3, the only config"
    best = "BLOCK=128, num_warps=4, num_stages=3"
    assert source().startswith(f"{KEY} took ")
    assert source() == f"{KEY} uses {best}, from the store"
    main(["export", str(tmp_path / "winners.json")])
    smarttune.load_winners(tmp_path / "winners.json")
    assert source() == f"{KEY} uses BLOCK=128, num_stages=3, num_warps=4, from an export"
    monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
    with pytest.warns(smarttune.TuningWarning, match="frozen"):
        assert ", a guess from the stored key (n=1000, " in source(n=900)
        assert source(configs=blocks(32, 16)).endswith(
            "BLOCK=32, num_warps=4, num_stages=3, the first config that fits"
        )


def test_the_log_does_not_make_optimize_read_exports(device, lines, monkeypatch, tmp_path):
    monkeypatch.setenv("SMARTTUNE_WINNERS", str(tmp_path / "missing.json"))
    tune_double(vectors(device))
    assert [line.endswith("searched because the key is new") for line in lines()] == [True]


def test_each_trial_is_logged_at_debug_and_optimize_logs_its_winner(device, lines, capsys):
    args = vectors(device)
    with pytest.warns(smarttune.TuningWarning, match="differs"):
        tune_double(args, configs=with_faults("wrong"))
    trials = lines(logging.DEBUG)
    assert sum(": ok, " in line and line.endswith(" ms") for line in trials) == 3
    assert sum("FAULT=wrong" in line and ": wrong_result, out is not what" in line for line in trials) == 1
    tune_double(args, configs=blocks())
    assert [line.endswith(", from the store") for line in lines()] == [True]
    assert capsys.readouterr().out == ""
