"""Inductor's real code generator, tuner and caches without a GPU: kernels are compiled for sm_90, and interpreted."""

import contextlib
import importlib
import inspect
import tempfile
import time
from unittest import mock

import torch
from torch._dynamo.device_interface import CpuInterface
from torch._dynamo.utils import counters
from torch._inductor import choices, config, lowering
from torch._inductor.codegen.common import get_device_op_overrides
from torch._inductor.codegen.triton import TritonKernelOverrides
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics
from torch._inductor.utils import clear_caches
from triton.runtime.errors import OutOfResources

from smarttune.engine.session import SESSION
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


def forget_inductors_cache(monkeypatch, folder):
    """As on a new machine that has only smarttune's store."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", tempfile.mkdtemp(dir=folder))
    forget_compilations()


def wait_for_compiling_ahead():
    while SESSION.ahead.job is not None:
        time.sleep(0.01)


def interpreting_launcher(result):
    if (needed := result.kernel.metadata.shared) > (limit := TARGETS["sm_90"].shared_limit):
        raise OutOfResources(needed, limit, "shared memory")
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


def lowering_attention_as_on_a_gpu():
    """Inductor has no Triton template for attention on a CPU, so its GPU's lowering runs without that one branch."""
    module = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    source = inspect.getsource(module.flex_attention).partition("\n")[2]
    heuristics = importlib.import_module(choices.InductorChoices().get_config_heuristics("cpu").__module__)
    scope = {}
    # torch turns this output off on a CPU, and the backward kernel needs it.
    in_its_place = "not (kernel_options := {**kernel_options, 'OUTPUT_LOGSUMEXP': True})"
    exec(source.replace('query.get_device().type == "cpu"', in_its_place), vars(module), scope)
    with contextlib.ExitStack() as stack:
        lowered = {torch.ops.higher_order.flex_attention: scope["flex_attention"]}
        stack.enter_context(mock.patch.dict(lowering.lowerings, lowered))
        stack.enter_context(mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None))
        stack.enter_context(mock.patch("torch._inductor.kernel.flex.flex_decoding.get_split_k", lambda *_, **__: 2))
        stack.enter_context(mock.patch("smarttune.integrations.flex_hooks.DEVICES", ("cpu",)))
        # The interpreter has no libdevice.
        for name in ("exp2", "log2"):
            own = staticmethod(lambda x, name=name: f"tl.{name}({x})")
            stack.enter_context(mock.patch.object(TritonKernelOverrides, name, own))
        # These are few and large, since the interpreter is slow with small tiles.
        for name, own in {
            "get_flex_attention_fwd_configs": heuristics.FlexConfig(128, 64, 2, 4),
            "get_flex_attention_bwd_configs": heuristics.FlexBwDConfig(64, 64, 64, 64, 1, 4),
            "get_flex_decode_configs": heuristics.FlexDecodeConfig(64, 1, 4),
        }.items():
            stack.enter_context(mock.patch.object(choices.InductorChoices, name, lambda *_, own=own: [own]))
        return stack.pop_all()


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
            (CpuInterface, "device", lambda _: contextlib.nullcontext()),
            (triton_helpers, "set_driver_to_gpu", lambda: None),
            (triton_helpers, "set_driver_to_cpu", lambda: None),
            (triton_heuristics.TritonCompileResult, "make_launcher", interpreting_launcher),
            (autotuner, "get_device_interface", lambda self: mock.MagicMock()),
            # As on a GPU, kernels go into the cache of graphs.
            (triton_heuristics.StaticTritonCompileResult, "can_statically_launch", lambda *_: None),
            (autotuner, "is_statically_launchable", lambda self: True),
            (triton_heuristics.TritonCompileResult, "reload_cubin_path", lambda self: None),
            # A fusion is timed in a module of its own, in which a CPU's definition would be wrongly indented.
            (get_device_op_overrides("cpu"), "import_get_raw_stream_as", lambda name: f"{name} = lambda _: 0"),
            (get_device_op_overrides("cpu"), "device_guard", lambda _: "torch._ops.contextlib.nullcontext()"),
            (autotuner, "bench", lambda self, launcher, *args: 1.0),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield
