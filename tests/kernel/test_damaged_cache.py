"""An entry of Triton's cache that was cut off is compiled again."""

from pathlib import Path

import pytest
import torch

from smarttune.triton_compat.compiler import Specialiser, compile_kernel, is_cached
from smarttune.triton_compat.targets import DEFAULT_TARGET, Target
from tests.kernel.parts import double


@pytest.mark.parametrize("target", [DEFAULT_TARGET, Target("hip", "gfx942", 64, 65536)], ids=["sm90", "gfx942"])
@pytest.mark.contract
def test_a_damaged_entry_is_compiled_again(empty_cache, target):
    spec = Specialiser(double, target)({"x": torch.empty(64), "out": torch.empty(64), "n": 64, "BLOCK": 64})
    first = compile_kernel(double, spec, target)[0]
    assert is_cached(double, spec, target) and compile_kernel(double, spec, target)[1]
    metadata = Path(first.metadata_group["double.json"])
    binary = metadata.with_suffix(".cubin" if target.backend == "cuda" else ".hsaco")
    group = metadata.with_name("__grp__double.json")
    for path, kept in [(binary, -1), (binary, 0), (metadata, 50), (group, 0), (metadata.with_suffix(".ttir"), 0)]:
        path.write_bytes(path.read_bytes()[:kept])
        assert not is_cached(double, spec, target)
        assert not compile_kernel(double, spec, target)[1]
        assert binary.read_bytes() == first.kernel and is_cached(double, spec, target)
