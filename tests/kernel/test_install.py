import functools
import subprocess
import sys
import types

import pytest
import torch
import triton
from triton.runtime import Autotuner

import smarttune
from tests.kernel.parts import ROOT, autotuned, blocks, double, doubles, over_n, run_script, vectors
from tests.kernel.test_copies import total_and_scale

pytestmark = pytest.mark.usefixtures("one_finalist")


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


@pytest.mark.contract
def test_it_reaches_kernels_made_before_and_after_and_subclasses(launch_device, searches):
    before, original = triton.autotune(blocks(), ["n"])(double), Autotuner.run
    with smarttune.install() as installation:
        assert smarttune.install() is installation
        doubles(before, launch_device)
        doubles(stock(kind=Extending), launch_device)
        x, total = torch.ones(500, device=launch_device), torch.zeros(1, device=launch_device)
        stock(total_and_scale)[over_n](x, total, 500)
    assert total.item() == 500
    assert before.cache == {(200, "torch.float32", "torch.float32"): searches[0].best_config}
    assert (installation.kernels, installation.searches) == (["double", "double", "total_and_scale"], 2)
    assert str(installation) == "smarttune tuned 3 kernels: 2 searched, 1 from the store"
    assert Autotuner.run is original


@pytest.mark.contract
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


@pytest.mark.contract
def test_a_config_that_a_library_puts_in_the_cache_is_used(launch_device, searches):
    smarttune.install()
    tuner, (own,) = stock(), blocks(32)
    tuner.cache[200, "torch.float32", "torch.float32"] = own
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


@pytest.mark.contract
def test_in_frozen_tritons_disk_cache_gets_no_untimed_config(launch_device):
    inner = types.SimpleNamespace(fn=stock(), run=lambda *args, **kwargs: None)
    nested = Autotuner(inner, double.arg_names, [triton.Config({}, 2), triton.Config({}, 4)], ["n"], None, None)
    nested.cache_results, nested.check_disk_cache = True, tritons_turn
    with smarttune.install("frozen"), pytest.warns(smarttune.TuningWarning, match="left to Triton"):
        nested[over_n](*vectors(launch_device, 100))
    assert (nested.best_config.num_warps, nested.cache_results) == (2, True)


@pytest.mark.parametrize("command", [["script.py"], ["--mode", "background", "-m", "script"]])
def test_run(tmp_path, monkeypatch, command):
    (tmp_path / "script.py").write_text(
        f"""import os, sys
assert "triton" not in sys.modules and "torch" not in sys.modules
os.environ["TRITON_INTERPRET"] = "1"
sys.path.append({str(ROOT)!r})
from tests.kernel.parts import *
from smarttune.core.modes import read_mode
import smarttune
doubles(triton.autotune(blocks(), ["n"])(double), "cpu")
print(__name__, sys.argv[1:], read_mode(), smarttune.wait())
sys.exit(3)
"""
    )
    mode = "background" if "--mode" in command else "tune"
    command = [sys.executable, "-m", "smarttune", "run", *command, "--help", "-m", "--", "x"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (3, f"__main__ ['--help', '-m', '--', 'x'] {mode} True\n"), done.stderr
    assert done.stderr == "smarttune tuned 1 kernel: 1 searched, 0 from the store\n"


def pin_the_first(seen):
    """A patch of the base class, as frameworks make for reproducible runs."""
    original = Autotuner.run

    def run(self, *args, **kwargs):
        seen.append(self)
        every, self.configs = self.configs, self.configs[:1]
        try:
            return original(self, *args, **kwargs)
        finally:
            self.configs = every

    Autotuner.run = run


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.contract
def test_a_patch_of_run_is_honoured_under_install(launch_device, searches, when):
    seen, tuner = [], stock()
    for step in (lambda: pin_the_first(seen), smarttune.install)[:: 1 if when == "before" else -1]:
        step()
    assert (doubles(tuner, launch_device), seen, searches) == (tuner.configs[0], [tuner], [])


def test_a_patch_of_run_reaches_a_space_and_leaves_it_whole(launch_device, searches):
    seen, tuner, original = [], autotuned(space={"BLOCK": [64, 128, 256], "num_warps": [1, 2, 4]}), Autotuner.run
    pin_the_first(seen)
    doubles(tuner, launch_device)
    assert (seen, searches) == ([tuner], [])
    Autotuner.run = lambda *args, **kwargs: original(*args, **kwargs)
    doubles(tuner, launch_device)
    assert len(searches[0].trials) == 9


def test_a_patch_with_its_own_loop_gets_one_search(launch_device, searches):
    Autotuner.run, tuner = Replacing.run, autotuned()
    tuner[over_n](*vectors(launch_device))
    assert [tuner.best_config] == [each.best_config for each in searches]


def test_a_kernel_that_waits_for_a_peer_is_left_to_triton(tmp_path, launch_device):
    source = """
        import sys, threading, time, torch, triton, triton.language as tl, smarttune
        from smarttune.engine import deadlines

        deadlines.FALLBACK_RUN_SECONDS = 0.5

        def timer(call, quantiles):
            call()
            return [1.0]

        @triton.autotune([triton.Config({}, num_warps=w) for w in (1, 2)], [], do_bench=timer)
        @triton.jit
        def exchange(flags, out, patience):
            turn = tl.load(flags, volatile=True) + 1
            tl.store(flags, turn)
            while (tl.load(flags + 1, volatile=True) < turn) & (patience > 0):
                patience -= 1
            tl.store(out, patience > 0)

        def peer():
            while not finished.is_set():
                flags[1] = flags[0].item()
                time.sleep(0.01)

        flags = torch.zeros(2, dtype=torch.int32, pin_memory=sys.argv[1] == "cuda")
        out = torch.zeros(1, dtype=torch.int32, device=sys.argv[1])
        finished, thread = threading.Event(), threading.Thread(target=peer, daemon=True)
        thread.start()
        with smarttune.install() as installation:
            exchange[(1,)](flags, out, 20_000_000)
        print(out.item(), installation.left_to_triton)
        # The kernel needs its peer until it has ended. A thread that is inside torch at the exit aborts the process.
        finished.set()
        thread.join()
    """
    output, errors = run_script(tmp_path, source, launch_device, TRITON_INTERPRET=str(int(launch_device == "cpu")))
    assert output == "1 ['exchange']\n"
    assert "left to Triton's own tuner" in errors


def test_the_report_mentions_a_winner_that_spills():
    starved = [triton.Config({"BLOCK": block}, num_warps=1, maxnreg=24) for block in (4096, 8192)]
    with smarttune.install() as installation:
        doubles(triton.autotune(starved, ["n"])(double), "cpu")
    assert str(installation).endswith("\n  double: a winner spills registers; see `smarttune explain double`")
