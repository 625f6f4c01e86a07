"""torch's settings and modes: carrying them from the caller to its trials, and keeping a search out of their sight."""

import contextlib
import functools
import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from smarttune.core.errors import InputError, UnsupportedError
from smarttune.core.threads import SEARCH_THREAD
from smarttune.torch_compat.objects import is_faking, tensors_in

# Each of these has a getter and a setter of the same name. Which of them exist depends on the release of torch.
_PAIRED = re.compile(
    r"_get_((cublas|cudnn|miopen|mkldnn|nnpack|cpu_allow|math_sdp_allow|sdp_priority|deterministic_fill|sm_carveout)"
    r"\w*|\w+_preferred_backend)(?<!tf32)"
)
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
# Each inherits from those before it.
_FP32_PRECISIONS = (
    ("generic", "all"),
    *((backend, operation) for backend in ("cuda", "mkldnn") for operation in ("all", "matmul", "conv", "rnn")),
)


class _Setting(NamedTuple):
    read: Callable[[], Any]
    # It takes the items of a tuple as its arguments.
    write: Callable[..., object]


def read_settings() -> dict[str, Any]:
    return {name: _read(setting) for name, setting in _settings().items()}


def apply_settings(values: Mapping[str, Any]) -> None:
    for name, setting in _settings().items():
        value = values[name]
        if not isinstance(value, RuntimeError) and _read(setting) != value:
            arguments = value if isinstance(value, tuple) else (value,)
            setting.write(*arguments)


def quick_getters(*, with_tf32: bool) -> list[Callable[[], object]]:
    """Getters that are quick enough for every call: of the deterministic flag, and if asked of the TF32 setting."""
    getters = [torch._C._get_deterministic_algorithms]
    if with_tf32:
        getters.append(functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"))
    return getters


def describe_gpus_from_memory(current: int, properties: Sequence[Any]) -> None:
    """Have torch answer questions about the GPUs with these values, in a fork that cannot ask CUDA itself."""

    def properties_of(device: Any = None) -> Any:
        return properties[torch.cuda._utils._get_device_index(device, optional=True)]

    torch.cuda.current_device = lambda: current
    torch.cuda.get_device_properties = properties_of
    torch.cuda.is_available = lambda: True


def _read(setting: _Setting) -> Any:
    """torch refuses to tell an old-style TF32 setting that the new ones contradict. The value is then an error."""
    try:
        return setting.read()
    except RuntimeError:
        return RuntimeError()


@functools.cache
def _settings() -> dict[str, _Setting]:
    """By name, in the order in which they must be written."""
    core = torch._C
    found = {
        "default dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
        "threads": _Setting(torch.get_num_threads, torch.set_num_threads),
        "anomaly detection": _Setting(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()), torch.set_anomaly_enabled
        ),
        # The public setter would import Inductor, which takes seconds.
        "deterministic": _Setting(
            lambda: (core._get_deterministic_algorithms(), core._get_deterministic_algorithms_warn_only()),
            lambda is_on, only_warns: core._set_deterministic_algorithms(is_on, warn_only=only_warns),
        ),
        "matmul precision": _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "cudnn tf32": _Setting(core._get_cudnn_allow_tf32, core._set_cudnn_allow_tf32),
    }
    for place in _FP32_PRECISIONS:
        read = core._get_fp32_precision_getter
        write = core._set_fp32_precision_setter
        found[" ".join(place)] = _Setting(functools.partial(read, *place), functools.partial(write, *place))
    for backend in _ATTENTION_BACKENDS:
        read = getattr(core, f"_get_{backend}_sdp_enabled")
        write = getattr(core, f"_set_sdp_use_{backend}")
        found[f"{backend} attention"] = _Setting(read, write)
    for name in (match[1] for match in map(_PAIRED.fullmatch, dir(core)) if match):
        if hasattr(core, f"_set_{name}"):
            found[name] = _Setting(getattr(core, f"_get_{name}"), getattr(core, f"_set_{name}"))
    return found


@dataclass(frozen=True)
class TorchState:
    """The caller's grad mode, autocast and default device."""

    device: torch.device
    has_grad: bool
    is_inference: bool
    # For each type of device: whether autocast is on, and its dtype.
    autocast: dict[str, tuple[bool, torch.dtype]]
    default_device: torch.device

    @classmethod
    def capture(cls, device: torch.device) -> "TorchState":
        kinds = sorted({"cpu", device.type})
        autocast = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds}
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
        return cls(device, *modes, torch.get_default_device())

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """A backward pass stays in this thread too, where its launches can be followed."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for kind, (is_on, dtype) in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=is_on, cache_enabled=False))
            if self.default_device.type != "cpu":
                stack.enter_context(self.default_device)
            yield

    def seed(self) -> None:
        """Give the next call the same random numbers as every other."""
        torch.default_generator.manual_seed(0)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(0)
        random.seed(0)
        np.random.seed(0)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide this thread's torch operations from whatever records or counts the program's own.

    Checkpointing replays a block, and expects the same operations and saved tensors as before, with none of a search.
    Tracers and flop counters must not see them either. Autocast would cache a weight's cast without its gradient.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(_without_function_modes())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # Only the innermost hooks are called. Where hooks are forbidden, there are none to hide from.
        with contextlib.suppress(RuntimeError):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        if torch.jit.is_tracing():
            stack.callback(torch._C._set_tracing_state, torch._C._get_tracing_state())
            torch._C._set_tracing_state(None)
        yield


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    """Leave the program's torch function modes. The default device is such a mode too, and stays, as do our own."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
    kept = [mode for mode in modes if isinstance(mode, DeviceContext) or type(mode).__module__.startswith("smarttune.")]
    for mode in kept:
        torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in kept:
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Put back the random numbers that a user's callback draws during a trial.

    A background search puts nothing back, since that would also repeat what the program has drawn meanwhile.
    """
    with contextlib.ExitStack() as stack:
        if threading.current_thread().name != SEARCH_THREAD:
            generators = [torch.default_generator]
            if torch.cuda.is_initialized():
                generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
            for generator in generators:
                stack.callback(generator.set_state, generator.get_state())
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
        yield


def has_no_data(arguments: object, name: str) -> bool:
    """Whether a call is only being traced or measured: on fake or meta tensors, or in a mode that makes them.

    Raises for the tensors of a transform such as `torch.vmap`, which have data that cannot be copied.
    """
    tensors = tensors_in(arguments)
    if is_faking() or any(tensor.is_meta or is_fake(tensor) for tensor in tensors):
        return True
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors)):
        raise UnsupportedError(f"{name} cannot be tuned inside a transform of torch.func: call it once outside first")
    return False


def require_data(arguments: object) -> None:
    """Refuse what looks like a tensor on the CPU or a GPU, and has no values to copy."""
    tensors = tensors_in(arguments)
    is_all_meta = bool(tensors) and all(tensor.is_meta for tensor in tensors)
    if has_no_data(tensors, "this call") and (is_all_meta or any(map(is_fake, tensors))):
        raise InputError("nothing can be tuned on fake or meta tensors, since trials need their values")
