"""The spaces of FlexAttention's kernels and their first configs, for an H100."""

import types

import pytest

from smarttune.bench.machine import Machine
from smarttune.integrations.flex_hooks import BACKWARD, DECODING, FORWARD
from smarttune.integrations.flex_space import first_configs, smaller_configs, space_of
from smarttune.triton_compat.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TILES = {
    FORWARD: ["BLOCK_M", "BLOCK_N"],
    BACKWARD: ["BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"],
    DECODING: ["BLOCK_N"],
}
DEFAULTS = {FORWARD: (64, 32, 4, 3), BACKWARD: (32, 32, 32, 32, 4, 2), DECODING: (64, 2, 1)}


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    monkeypatch.setattr(Machine, "default", lambda: types.SimpleNamespace(target=TARGETS["sm_90"]))


def attention(kind, head_size=64, default=None, *, block=128, input_bytes=2, fixed=()):
    own = dict(zip([*TILES[kind], "num_warps", "num_stages"], default or DEFAULTS[kind], strict=True))
    options = {"BLOCK_M": 16, **own}
    options |= {f"SPARSE_{side}_BLOCK_SIZE": block for side in ("Q", "KV")}
    options |= {f"{side}_HEAD_DIM_ROUNDED": head_size for side in ("QK", "V")}
    tuned = {name: value for name, value in own.items() if name not in fixed}
    return types.SimpleNamespace(kind=kind, baseline=tuned, inductors=[tuned], options=options, input_bytes=input_bytes)


def first_of(kernel):
    return [tuple(config.values()) for config in first_configs(kernel, space_of(kernel))]


@pytest.mark.parametrize(("default", "searched"), [(128, {64, 128}), (64, {32, 64, 128}), (32, {16, 32, 64, 128})])
def test_tiles_far_below_the_default_are_only_a_last_resort(default, searched):
    def rows(**options):
        space = space_of(attention(FORWARD, default=(default, 64, 4, 1)), **options)
        return {space.config(point)["BLOCK_M"] for point in space.points}

    assert (rows(), rows(with_small_tiles=True)) == (searched, {16, 32, 64, 128})


@pytest.mark.parametrize("kind", TILES)
@pytest.mark.parametrize("head_size", [16, 128, 256])
@pytest.mark.parametrize("block", [64, 128, 192])
@pytest.mark.parametrize("fixed", [(), ("num_warps",), ("num_stages", "BLOCK_N", "BLOCK_N1")])
def test_the_first_round_starts_with_the_default_and_fits_a_hosts_workers(kind, head_size, block, fixed):
    kernel = attention(kind, head_size, block=block, fixed=fixed)
    space = space_of(kernel)
    first = first_configs(kernel, space)
    assert first[0] == kernel.baseline and 2 <= len(first) <= 15 and all(map(space.find, first))


def test_first_configs_have_as_many_stages_as_fit():
    """An H100 has run the first of each pair, and had too little shared memory for the second."""
    forward, backward = (first_of(attention(kind, 256)) for kind in (FORWARD, BACKWARD))
    assert (64, 64, 4, 3) in forward and (64, 128, 4, 3) not in forward
    assert (64, 64, 128, 64, 8, 1) in backward and (64, 64, 128, 64, 8, 2) not in backward


def test_inner_tiles_shrink_if_not_even_one_stage_fits():
    assert {each[:2] for each in first_of(attention(DECODING, 512, input_bytes=4))[1:]} == {(32, 2), (32, 4), (32, 8)}


def test_smaller_configs_end_with_the_smallest():
    found = [tuple(each.values()) for each in smaller_configs(attention(FORWARD))]
    assert found == [(64, 32, 4, 2), (64, 32, 4, 1), (32, 32, 4, 1), (16, 32, 4, 1), (16, 16, 4, 1)]
