import shutil

import pytest
import torch

from experiments.kernels import cutlass_gemm
from smarttune.api.implementation import external_candidate
from smarttune.calls.on_device import Inputs
from smarttune.core.backend import Compiled
from smarttune.core.checks import Checks
from smarttune.core.settings import resolve_settings
from smarttune.engine.session import SESSION
from smarttune.triton_compat.compile_worker import COMPILER


@pytest.mark.skipif(not (cutlass_gemm.headers() and shutil.which("nvcc")), reason="needs nvcc and nvidia-cutlass")
def test_a_compile_worker_builds_a_gemm_for_hoppers_tensor_cores_that_loads():
    args = {"c": torch.zeros(8, 8, dtype=torch.float16)}
    inputs = Inputs.read(args, "device", None, Checks())
    candidate = external_candidate(cutlass_gemm.implementation(), inputs, resolve_settings())
    config = {"TILE_M": 128, "TILE_N": 128, "TILE_K": 64, "CLUSTER_M": 1}
    (task,) = candidate.call.builds(config).binaries.values()
    done = SESSION.engine.run_task(COMPILER, task)
    assert isinstance(done.answer, Compiled), done
    assert callable(candidate.launcher(config, done.answer.binary))
    assert candidate.call.is_compiled(config)
    (library,) = candidate.call._binaries.folder_of(config).glob("*.so")
    assert b"sm_90a" in library.read_bytes() and b"MainloopSm90TmaGmmaWarpSpecialized" in library.read_bytes()
