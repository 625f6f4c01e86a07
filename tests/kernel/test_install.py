import functools
import subprocess
import sys

import pytest
import torch
import triton
from triton.runtime import Autotuner

import smarttune
from tests.kernel.parts import ROOT, blocks, double, doubles, over_n, vectors
from tests.kernel.test_copies import total_and_scale


@pytest.fixture(autouse=True)
def undone():
    run = Autotuner.run
    yield
    smarttune.uninstall()
    Autotuner.run = run


def stock(kernel=double, kind=Autotuner, **options):
    return kind(kernel, kernel.arg_names, blocks(), ["n"], None, None, **options)


class Extending(Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


class Replacing(Autotuner):
    """Has its own loop, as FlagGems' tuner does."""

    def run(self, *args, **kwargs):
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        self.timings = {config: self._bench(*args, config=config, **kwargs) for config in self.prune_configs(kwargs)}
        self.best_config = min(self.timings, key=self.timings.get)


def test_it_reaches_kernels_made_before_and_after_and_subclasses(launch_device, searches):
    before, original = triton.autotune(blocks(), ["n"])(double), Autotuner.run
    with smarttune.install() as installation:
        assert smarttune.install() is installation
        doubles(before, launch_device)
        doubles(stock(kind=Extending), launch_device)
        x, total = torch.ones(500, device=launch_device), torch.zeros(1, device=launch_device)
        stock(total_and_scale)[over_n](x, total, 500)
    assert total.item() == 500
    assert before.cache == {(1000, "torch.float32", "torch.float32"): searches[0].best_config}
    assert (installation.kernels, installation.searches) == (["double", "double", "total_and_scale"], 2)
    assert str(installation) == "smarttune tuned 3 kernels: 2 searched, 1 from the store"
    assert Autotuner.run is original


def test_a_subclass_with_its_own_loop_gets_one_search_and_no_launch(launch_device, searches):
    smarttune.install()
    x, out, n = vectors(launch_device)
    before = out.clone()
    for _ in range(2):
        tuner = stock(kind=Replacing)
        tuner[over_n](x, out, n)
        assert tuner.best_config == searches[0].best_config
        assert all(0 < times[0] < float("inf") for times in tuner.timings.values())
    assert len(searches) == 1
    assert torch.equal(out, before)


def test_a_config_that_a_library_puts_in_the_cache_is_used(launch_device, searches):
    smarttune.install()
    tuner, (own,) = stock(), blocks(32)
    tuner.cache[1000, "torch.float32", "torch.float32"] = own
    assert (doubles(tuner, launch_device), searches) == (own, [])


class TritonsTurn(Exception):
    pass


def tritons_turn(kernel_call, quantiles):
    raise TritonsTurn


def test_undo_works_under_a_librarys_own_wrapper(launch_device, searches):
    installation = smarttune.install()
    inner = Autotuner.run
    Autotuner.run = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))
    doubles(stock(), launch_device)
    installation.undo()
    with pytest.raises(TritonsTurn):
        doubles(stock(do_bench=tritons_turn), launch_device)
    assert len(searches) == 1


def test_what_smarttune_cannot_take_is_left_to_triton(launch_device):
    installation = smarttune.install()
    nested = Autotuner(stock(), double.arg_names, [triton.Config({}, 2), triton.Config({}, 4)], ["n"], None, None)
    nested.do_bench = tritons_turn
    with pytest.warns(smarttune.TuningWarning, match="left to Triton"), pytest.raises(TritonsTurn):
        doubles(nested, launch_device)
    assert installation.left_to_triton == ["double"]


@pytest.mark.parametrize("command", [["script.py"], ["-m", "script"]])
@pytest.mark.any_triton
def test_run(tmp_path, monkeypatch, command):
    (tmp_path / "script.py").write_text(
        f"""import os, sys
assert "triton" not in sys.modules and "torch" not in sys.modules
os.environ["TRITON_INTERPRET"] = "1"
sys.path.append({str(ROOT)!r})
from tests.kernel.parts import *
doubles(triton.autotune(blocks(), ["n"])(double), "cpu")
print(__name__, sys.argv[1:])
sys.exit(3)
"""
    )
    command = [sys.executable, "-m", "smarttune", "run", *command, "--help", "-m", "--", "x"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (3, "__main__ ['--help', '-m', '--', 'x']\n"), done.stderr
    assert done.stderr == "smarttune tuned 1 kernel: 1 searched, 0 from the store\n"
