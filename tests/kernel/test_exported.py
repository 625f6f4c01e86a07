"""Exports of winners that real searches have stored."""

import json
import runpy

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.cli import main
from smarttune.store.winners import stored_winners
from tests.kernel.parts import double, over_n, vectors

pytestmark = pytest.mark.usefixtures("one_finalist")
MODULE = """
import triton, triton.language as tl, smarttune

@smarttune.autotune(space={"BLOCK": [64, 128], "KIND": [tl.float32]}, key=["n"], strategy="log")
@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr, KIND: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, FACTOR * tl.load(x + at, at < n).to(KIND), at < n)
"""


def test_an_edit_that_is_reverted_and_a_launch_with_the_python_export(launch_device, tmp_path, capsys):
    def launch(factor):
        path = tmp_path / f"version_{factor}.py"
        path.write_text(MODULE.replace("FACTOR", str(factor)))
        tuner = runpy.run_path(str(path), run_name="kernels")["scale"]
        tuner[over_n](*vectors(launch_device, 100))
        return tuner

    def exported_sources():
        assert main(["export"]) == 0
        return {winner["source"] for winner in json.loads(capsys.readouterr().out)["winners"]}

    launch(2)
    first = exported_sources()
    launch(3)
    assert len(second := exported_sources()) == 1 and second != first
    tuner = launch(2)
    assert exported_sources() == first | second

    assert main(["export", str(tmp_path / "tuned.py"), "--format", "python"]) == 0
    x, out, n = vectors(launch_device, 100)
    config = runpy.run_path(str(tmp_path / "tuned.py"))["select"]("scale", n=n, x=x)
    assert config == tuner.best_config.kwargs and config["KIND"] == tl.float32

    def grid(meta):
        main(["clean", "scale"])
        return over_n(meta)

    # A search by `optimize` keeps `clean` out of its kernel's folder too.
    smarttune.optimize(tuner, (x, out, n), grid, space={name: [value] for name, value in config.items()})
    assert "left alone where a search is running" in capsys.readouterr().out
    assert sorted(winner.search for winner in stored_winners()) == ["bayesian", "optimize"]
    assert main(["export", str(tmp_path / "tuned.py"), "--format", "python", "--where", "n=100"]) == 0
    assert runpy.run_path(str(tmp_path / "tuned.py"))["select"]("scale", x=torch.ones(90)) == config


def test_a_tuners_pruning_and_hook_reach_the_module_through_a_json_export(launch_device, tmp_path, monkeypatch):
    configs = [triton.Config({"BLOCK": size}, pre_hook=lambda args: args["out"].zero_()) for size in (64, 128)]
    pruning = {"early_config_prune": lambda configs, args, **_: configs}
    tuner = smarttune.autotune(configs, ["n"], strategy="log", prune_configs_by=pruning)(double)
    tuner[over_n](*vectors(launch_device, 100))
    assert main(["export", str(tmp_path / "winners.json")]) == 0
    monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / "another store"))
    monkeypatch.setenv("SMARTTUNE_WINNERS", str(tmp_path / "winners.json"))
    assert main(["export", str(tmp_path / "tuned.py"), "--format", "python"]) == 0
    select = runpy.run_path(str(tmp_path / "tuned.py"))["select"]
    assert select("double", n=100, calls_hook=True)["BLOCK"] == tuner.best_config.kwargs["BLOCK"]
    with pytest.raises(LookupError, match="pre_hook"):
        select("double", n=100)
    with pytest.raises(LookupError, match="prunes its configs"):
        select("double", n=128, calls_hook=True)
