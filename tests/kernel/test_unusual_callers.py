"""Programs that nest `install`, lose their working directory, or use the names of Triton's `run` in a kernel."""

import threading

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.api.install import is_installed
from smarttune.core.modes import read_mode
from smarttune.engine.session import SESSION
from tests.kernel.parts import autotuned, blocks, double, doubles, statuses

pytestmark = pytest.mark.usefixtures("one_finalist")


def test_an_inner_block_ends_only_what_it_has_added(launch_device):
    launch = triton.runtime.KernelInterface.__getitem__
    with smarttune.install("retune") as outer:
        with smarttune.install("frozen", plain=True, check=False):
            assert (read_mode(), outer._checks_of("double").is_on) == ("frozen", False)
            assert triton.runtime.KernelInterface.__getitem__ is not launch
        assert (read_mode(), outer._checks_of("double").is_on) == ("retune", True)
        assert triton.runtime.KernelInterface.__getitem__ is launch
        doubles(triton.autotune(blocks(), key=["n"])(double), launch_device)
        assert outer.searches == 1
        smarttune.install(plain=True)
    assert (is_installed(), read_mode()) == (False, "tune")


def test_a_block_leaves_an_installation_without_one_in_force():
    smarttune.install("frozen")
    try:
        with smarttune.install():
            pass
        assert (is_installed(), read_mode()) == (True, "frozen")
    finally:
        smarttune.uninstall()


def test_blocks_of_two_threads_may_overlap():
    has_entered, may_leave = threading.Event(), threading.Event()

    def library():
        with smarttune.install("frozen"):
            has_entered.set()
            may_leave.wait(60)

    thread = threading.Thread(target=library)
    with smarttune.install("retune"):
        thread.start()
        has_entered.wait(60)
    during = is_installed(), read_mode()
    may_leave.set()
    thread.join()
    assert (during, is_installed()) == ((True, "frozen"), False)


def test_a_search_in_a_deleted_working_directory(launch_device, tmp_path, monkeypatch, searches):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    SESSION.pool.close()
    doubles(autotuned(), launch_device)
    assert statuses(searches[0]) == ["ok"] * 3
    with pytest.raises(FileNotFoundError):
        gone.cwd()


@triton.jit
def sample(out, grid, n, warmup, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(grid + at, at < n) + warmup, at < n)


def test_parameters_named_grid_and_warmup(device):
    grid, out = torch.rand(300, device=device), torch.zeros(300, device=device)
    result = smarttune.optimize(
        sample,
        (out, grid, 300, 5),
        lambda meta: (triton.cdiv(len(meta["grid"]), meta["BLOCK"]),),
        space={"BLOCK": [64, 128]},
        expected={"out": grid + 5},
    )
    assert statuses(result) == ["ok"] * 2
