"""Configs with the same TTGIR share the rest of a compilation, and get just what their own would have given."""

import shutil
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

import smarttune
from smarttune.triton_compat.compiler import Specialiser, compile_kernel
from smarttune.triton_compat.targets import DEFAULT_TARGET, Target
from tests.kernel.parts import statuses


@triton.jit
def products(a, out, n, LOOPS: tl.constexpr, UNUSED: tl.constexpr = 0):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total = tl.dot(tl.load(a + at), tl.load(a + at))
    if LOOPS:
        for step in range(n):
            total += tl.dot(tl.load(a + at + 4096 * step), tl.load(a + at + 4096 * step))
    tl.store(out + at, total)


def compiled(target=DEFAULT_TARGET, **config):
    arguments = {"a": torch.empty(4096, dtype=torch.float16), "out": torch.empty(4096), "n": 2, "LOOPS": False}
    return compile_kernel(products, Specialiser(products, target)(arguments | config), target)


def files_of(compilation):
    return {name: Path(path).read_bytes() for name, path in compilation.kernel.metadata_group.items()}


@pytest.mark.parametrize("target", [DEFAULT_TARGET, Target("hip", "gfx942", 64, 65536)], ids=["sm90", "gfx942"])
@pytest.mark.parametrize("change", [{"num_stages": 4}, {"UNUSED": 1}])
def test_a_copy_is_what_a_compilation_would_have_given(empty_cache, target, change):
    assert not compiled(target).saved_seconds
    copy = compiled(target, **change)
    assert (copy.saved_seconds or target.backend == "hip") and not copy.was_cached
    assert compiled(target, **change).was_cached
    copied = files_of(copy)
    shutil.rmtree(empty_cache)
    assert files_of(compiled(target, **change)) == copied


def test_other_programs_and_other_options_are_compiled(empty_cache, monkeypatch):
    compiled()
    for config in ({"enable_fp_fusion": False}, {"LOOPS": True, "num_stages": 2}, {"LOOPS": True, "num_stages": 4}):
        assert not compiled(**config).saved_seconds
    monkeypatch.setenv("DISABLE_LLVM_OPT", "1")
    assert not compiled(num_stages=1).saved_seconds
    monkeypatch.delenv("DISABLE_LLVM_OPT")
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    assert not compiled(num_stages=1).saved_seconds


def test_nothing_is_shared_if_a_later_stage_reads_num_stages(empty_cache, monkeypatch):
    make_ptx = CUDABackend.make_ptx

    def with_stages(self, source, metadata, options, *rest):
        return f"{make_ptx(self, source, metadata, options, *rest)}// {options.num_stages} stages"

    monkeypatch.setattr(CUDABackend, "make_ptx", with_stages)
    assert [compiled(num_stages=count).kernel.asm["ptx"][-8:] for count in (1, 2)] == ["1 stages", "2 stages"]


@pytest.mark.parametrize(
    ("pattern", "content"), [("*.cubin", b"other"), ("*.ptx", None), ("__grp__*", None), ("smarttune-program", b"[")]
)
def test_a_damaged_cache_is_not_copied(empty_cache, pattern, content):
    binary = compiled().kernel.kernel
    (path,) = empty_cache.glob(f"*/{pattern}")
    path.unlink() if content is None else path.write_bytes(content)
    second = compiled(num_stages=1)
    assert (second.saved_seconds, second.kernel.kernel) == (0, binary)


def test_copies_launch_and_give_the_right_output(device, empty_cache):
    a, out = torch.randn(64, 64, device=device).half(), torch.zeros(64, 64, device=device)
    space = {"LOOPS": [False], "num_stages": range(1, 7)}
    result = smarttune.optimize(products, (a, out, 2), (1,), space=space, expected={"out": a.float() @ a.float()})
    assert statuses(result) == ["ok"] * 6
    assert len(list(empty_cache.glob("*/products.cubin"))) == 6
