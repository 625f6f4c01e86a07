"""The harder kernels, and recording a landscape of them."""

from argparse import Namespace
from dataclasses import replace

import pytest

from experiments.kernels.hard import HARD_PROBLEMS
from experiments.landscapes.record import record_kernel
from smarttune.calls.landscape import read_landscape

SMALL = {
    "tma_matmul": (
        {"BLOCK_M": [64], "BLOCK_N": [64], "BLOCK_K": [32], "GROUP": [8], "PROGRAMS_PER_SM": [1], "FLATTEN": [1]}
        | {"STORE_HALVES": [0, 1], "num_stages": [2, 3]},
        [(144, 80, 48), (64, 64, 64)],
    ),
    "attention_backward": (
        {"KEYS": [16, 32], "QUERY_STEP": [32], "QUERIES": [32], "KEY_STEP": [16], "num_stages": [1, 2]},
        [(2, 56, 16), (1, 24, 16)],
    ),
}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.usefixtures("one_finalist")
def test_a_recording_matches_pytorch_and_can_be_resumed(name, launch_device, tmp_path, searches):
    space, shapes = SMALL[name]
    problem = replace(HARD_PROBLEMS[name], space=space, shapes=shapes[:1])
    options = Namespace(output=tmp_path / "landscape.csv", cache=tmp_path / "work", cutoff=60, seconds=-1, quick=False)
    with pytest.raises(SystemExit, match="out of time"):
        record_kernel(problem, launch_device, options)

    options.seconds = 600
    record_kernel(problem, launch_device, options)
    assert len(searches) == 2
    record_kernel(replace(problem, shapes=shapes), launch_device, options)
    assert len(searches) == 3

    landscape = read_landscape(options.output)
    assert landscape.shapes == tuple("x".join(map(str, shape)) for shape in shapes)
    assert [(row.status, len(row.ms)) for row in landscape.rows.values()] == [("ok", 2)] * 4
