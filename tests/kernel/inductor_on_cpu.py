"""Inductor's real code generator, tuner and caches without a GPU: kernels are compiled for sm_90, and interpreted."""

import contextlib
from unittest import mock

import torch
from torch._dynamo.device_interface import CpuInterface
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics
from torch._inductor.utils import clear_caches

from smarttune.triton_compat.cpu_launch import stand_in_launcher
from smarttune.triton_compat.patches import stand_in_driver
from smarttune.triton_compat.targets import TARGETS

H100 = hints.DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)


# By the hash of a binary. A kernel that comes from the cache of graphs has lost its function.
FUNCTIONS = {}


def forget_compilations():
    """As in a new process: of torch's state, only what is on disk is kept."""
    torch._dynamo.reset()
    clear_caches()
    counters.clear()


def interpreting_launcher(result):
    function = FUNCTIONS.setdefault(result.kernel.hash, result.kernel.src.fn)
    constants = {name: value for name, value in result.compile_meta["constants"].items() if name in function.arg_names}

    def launcher(*args, stream):
        passed = [param.name for param in function.params if not param.is_constexpr]
        named = dict(zip(passed, args, strict=False))
        sizes = dict(zip(result.inductor_meta.get("extra_launcher_args", ()), args[len(passed) :], strict=True))
        grid = triton_heuristics.GridExpr.from_meta(result.inductor_meta, result.config).eval_slow(named | sizes)
        stand_in_launcher(function).launch(result.kernel, (), named | constants | result.config.kwargs, grid)

    vars(launcher).update(config=result.config, cache_hash=result.kernel.hash, store_cubin=False)
    vars(launcher).update(n_regs=0, n_spills=0, shared=0)
    return launcher


@contextlib.contextmanager
def inductor_on_cpu():
    autotuner = triton_heuristics.CachingAutotuner
    settings = {"cpu_backend": "triton", "compile_threads": 1, "dynamic_scale_rblock": False}
    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(settings))
        with stand_in_driver(TARGETS["sm_90"]):
            torch.utils._triton.triton_hash_with_backend()
        for owner, name, value in [
            (hints.DeviceProperties, "create", lambda device: H100),
            (CpuInterface, "raise_if_triton_unavailable", lambda *_: None),
            (triton_helpers, "set_driver_to_gpu", lambda: None),
            (triton_helpers, "set_driver_to_cpu", lambda: None),
            (triton_heuristics.TritonCompileResult, "make_launcher", interpreting_launcher),
            (autotuner, "get_device_interface", lambda self: mock.MagicMock()),
            # As on a GPU, kernels go into the cache of graphs.
            (triton_heuristics.StaticTritonCompileResult, "can_statically_launch", lambda *_: None),
            (autotuner, "is_statically_launchable", lambda self: True),
            (triton_heuristics.TritonCompileResult, "reload_cubin_path", lambda self: None),
            (autotuner, "bench", lambda self, launcher, *args: 1.0),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield
