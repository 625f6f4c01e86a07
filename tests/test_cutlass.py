import shutil
import time

import pytest
import torch

from experiments import cutlass_gemm
from smarttune.api.contenders import Problem, enter
from smarttune.bench.machine import Machine
from smarttune.bench.tensors import Layout
from smarttune.core.backend import Compiled
from smarttune.core.settings import resolve_settings
from smarttune.triton_compat.compile_worker import COMPILER
from smarttune.workers.pool import POOL


@pytest.mark.skipif(not (cutlass_gemm.headers() and shutil.which("nvcc")), reason="needs nvcc and nvidia-cutlass")
def test_a_compile_worker_builds_a_gemm_for_hoppers_tensor_cores_that_loads():
    args = {"c": torch.zeros(8, 8, dtype=torch.float16)}
    layout = Layout(args)
    contender = enter(
        cutlass_gemm.implementation(), Problem(args, layout, Machine.of(layout.device), {}, resolve_settings(), None)
    )
    config = {"TILE_M": 128, "TILE_N": 128, "TILE_K": 64, "CLUSTER_M": 1}
    with POOL.lease(COMPILER, 1, None, time.perf_counter()) as workers:
        done = workers.run(workers.compilers[0], contender.job.backend.compile_task(config))
    assert isinstance(done.answer, Compiled), done
    assert callable(contender.launcher(config, done.answer.binary))
    assert contender.job.is_compiled(config)
    (library,) = contender.job.backend._folder(config).glob("*.so")
    assert b"sm_90a" in library.read_bytes() and b"MainloopSm90TmaGmmaWarpSpecialized" in library.read_bytes()
