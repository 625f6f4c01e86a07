"""Different calls have different keys."""

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.dispatch.keys import Keys
from smarttune.store.winners import stored_winners
from tests.kernel.parts import BLOCKS, autotuned, doubled, over_n, vectors

pytestmark = pytest.mark.usefixtures("one_finalist")


def test_calls_that_differ_only_in_which_argument_they_give_are_different_keys(launch_device, searches):
    @smarttune.autotune(space=BLOCKS, key=["rows", "columns"])
    def scaled(x, rows=1, columns=1, before=None, after=None, *, BLOCK):
        return doubled(x, BLOCK=BLOCK)

    x = torch.randn(100, device=launch_device)
    for _ in range(2):
        for given in ({"rows": 2}, {"columns": 2}, {"rows": 2, "before": x}, {"rows": 2, "after": x}):
            scaled(x, **given)
    assert len(searches) == 4


@triton.jit
def on_grid(x, grid, warmup, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(grid + at, warmup * tl.load(x + at, at < n), at < n)


def test_parameters_may_be_named_grid_and_warmup(launch_device):
    x, out, n = vectors(launch_device, 100)
    autotuned(on_grid)[over_n](x, out, 2, n)
    assert torch.equal(out, 2 * x) and stored_winners()[0].key["grid.dtype"] == "float32"
    with smarttune.install(plain=True, mode="frozen"), pytest.warns(smarttune.TuningWarning, match="its baseline"):
        on_grid[over_n](x, out, 4, n, BLOCK=64)
    assert torch.equal(out, 4 * x)


def test_a_wrapped_tensor_in_the_key_counts_by_its_parts_too():
    def sharded(local):
        shard = torch.Tensor._make_wrapper_subclass(Sharded, (8,))
        shard.local = local
        return shard

    class Sharded(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError

    keys = Keys(["x"], ["x"], {}, in_call_order=False)
    assert [keys.named({"x": sharded(torch.ones(n))})["x"] for n in (8, 4)] == ["(8)", "(8, (4))"]
