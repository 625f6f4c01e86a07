"""Sweeps on a real Dask cluster, whose workers can see neither the caller's store nor its code."""

import importlib
import os
import sys
from pathlib import Path

import joblib
import pytest
import torch
from distributed import Client, LocalCluster

import smarttune
from smarttune.cli import main
from smarttune.store.remote import apply_changes
from smarttune.store.winners import stored_winners

MODULE = """
import os, signal
from pathlib import Path

import torch, triton, triton.language as tl
import smarttune

FACTOR = tl.constexpr(2)

@triton.jit
def scaled(value):
    return FACTOR * value

@smarttune.autotune(space={"BLOCK": [256, 512]}, key=["n"], strategy="align32", expected=lambda x: {"out": 2 * x})
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def twice(x, out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, scaled(tl.load(x + at, at < n)), at < n)

@smarttune.autotune(space={"PARTS": [1, 2]}, key=["x"])
def in_parts(x, *, PARTS):
    outs = [torch.empty_like(part) for part in x.chunk(PARTS)]
    for part, out in zip(x.chunk(PARTS), outs):
        twice.fn[(1,)](part, out, len(part), BLOCK=64)
    return torch.cat(outs)

def call(n, device):
    x = torch.randn(n, device=device)
    assert torch.equal(in_parts(x), 2 * x)

def launch(n, device, fuse=""):
    x, out = torch.randn(n, device=device), torch.empty(n, device=device)
    twice[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
    assert torch.equal(out, 2 * x)
    if fuse and not Path(fuse).exists():
        Path(fuse).write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
"""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def client(tmp_path):
    elsewhere = tmp_path / "workers"
    environment = {"SMARTTUNE_DIR": str(elsewhere / "store"), "TRITON_CACHE_DIR": str(elsewhere / "triton")}
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(elsewhere)}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, env=environment, silence_logs=100, **local) as cluster,
        Client(cluster) as made,
    ):
        yield made
    assert not (elsewhere / "store").exists()


def test_a_sweep_survives_a_killed_worker_and_fills_the_callers_store(
    client, tmp_path, monkeypatch, capsys, caplog, searches
):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "only_at_home.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "code"), *sys.path])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    module, fuse = importlib.import_module("only_at_home"), tmp_path / "fuse"
    # The restarted worker inherits this process's path.
    sys.path.pop(0)
    shapes = [{"n": 60}, {"n": 64}, {"n": -1}, {"n": 100, "fuse": str(fuse)}, {"n": 200}, {"n": 300}]
    result = smarttune.sweep(module.launch, shapes, scheduler=client.scheduler.address)
    assert int(fuse.read_text()) != os.getpid()
    assert [row.shape for row in result.rows] == shapes
    assert result.failed == [result.rows[2]] and "negative" in result.rows[2].error
    assert {row.device for row in result.rows} <= {"0", "1"}
    assert "Exception while handling" not in caplog.text
    assert sorted(winner.key["n"] for winner in stored_winners()) == [64, 128, 224, 320]
    assert len(list(Path(os.environ["SMARTTUNE_DIR"]).glob("*/*/*.journal"))) >= 4

    for row in (row for row in result.rows if not row.error):
        module.launch(row.shape["n"], DEVICE)
        assert module.twice.best_config.kwargs["BLOCK"] == row.winners[0].config["BLOCK"]
    assert not searches

    (tmp_path / "shapes.csv").write_text("n\n60\n300\n400\n")
    assert (
        main(["sweep", "only_at_home:launch", str(tmp_path / "shapes.csv"), "--scheduler", client.scheduler.address])
        == 0
    )
    assert "1 searched, 2 from the store" in capsys.readouterr().out
    (tmp_path / "shapes.csv").write_text("n\n400\n500\n")
    assert main(["export", str(tmp_path / "winners.json")]) == 0
    check = ["sweep", "only_at_home:launch", str(tmp_path / "shapes.csv"), "--check", "--scheduler"]
    with monkeypatch.context() as patch:
        patch.setenv("SMARTTUNE_DIR", str(tmp_path / "empty"))
        patch.setenv("SMARTTUNE_WINNERS", str(tmp_path / "winners.json"))
        assert main([*check, client.scheduler.address]) == 1
    assert "1 with current winners, 1 without, 0 failed" in capsys.readouterr().out
    assert not (tmp_path / "empty").exists()
    with joblib.parallel_config(backend="dask"):
        (row,) = smarttune.sweep(module.launch, [400]).rows
    assert row.device in ("0", "1") and not row.winners[0].searched

    (row,) = smarttune.sweep(module.call, [64], scheduler=client, effort="thorough").rows
    assert [winner.effort for winner in stored_winners("in_parts")] == ["thorough"]
    module.call(64, DEVICE)
    assert row.winners[0].config == module.in_parts.best_config and not searches


def test_a_store_takes_back_only_its_own_files_and_the_first_winner_stands(tmp_path):
    name = f"v1/kernel-{'0' * 16}/ab-cd.winner.json"
    assert apply_changes(tmp_path, {name: (None, b"first")})
    assert not apply_changes(tmp_path, {name: (None, b"second")})
    assert (tmp_path / name).read_bytes() == b"first"
    with pytest.raises(ValueError, match="no file of the store"):
        apply_changes(tmp_path, {"v1/../elsewhere.jsonl": (None, b"")})


def test_bad_schedulers(monkeypatch):
    with pytest.raises(smarttune.TuningError, match="not both"):
        smarttune.sweep(lambda n: None, [1], ngpus=2, scheduler="tcp://127.0.0.1:1")
    with pytest.raises(smarttune.TuningError, match="scheduler must be"):
        smarttune.sweep(lambda n: None, [1], scheduler=8786)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(smarttune.TuningError, match=r"pip install '\.\[dask\]'"):
        smarttune.sweep(lambda n: None, [1], scheduler="tcp://127.0.0.1:1")
