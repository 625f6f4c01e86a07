"""Running torch code in a fork, which cannot use the GPU: on tensors that have shapes, dtypes and devices, but no data.

All of this changes torch for good. It is only for a process that is thrown away afterwards.
"""

import ctypes
import dis
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from smarttune.torch_compat.fake_backward import replace_engine
from smarttune.torch_compat.side_effects import finished_work
from smarttune.torch_compat.state import describe_gpus_from_memory

# A CPU tensor of up to so many elements is really computed, since it may hold sizes or a count of steps.
MAX_REAL_ELEMENTS = 1 << 14
# A loop that waits for some value may never end on guesses.
MAX_GUESSES = 10_000
# A guess at a whole number is a size as Triton likes it: a multiple of 16.
GUESSED_NUMBER = 16
_PLAIN = torch.Tensor, torch.nn.Parameter
_aten = torch.ops.aten
_ATTENTION = _aten.scaled_dot_product_attention.default
# What a program may ask of CUDA without needing the answer.
_WITHOUT_ANSWER = (
    *("_lazy_init", "synchronize", "set_device", "empty_cache", "set_stream", "set_rng_state", "manual_seed"),
    *("manual_seed_all", "get_rng_state", "reset_peak_memory_stats", "current_stream", "default_stream", "stream"),
    *("Stream", "Event", "CUDAGraph", "graph", "_exchange_device", "_maybe_exchange_device"),
)
_BRANCH = re.compile("JUMP|RAISE|RETURN")
_libraries: list[object] = []


class _Fakes(FakeTensorMode):  # type: ignore[misc]
    """torch's own fake tensors, told that there is no GPU to ask."""

    avoid_device_init = True

    def may_turn_const(self, tensor: torch.Tensor) -> bool:
        """torch would keep a constant's value on the constant's own device."""
        return False


class _Guesses(TorchDispatchMode):  # type: ignore[misc]
    """The mode above the fake tensors. It computes small CPU tensors, and guesses the values of all others."""

    def __init__(self, fakes: FakeTensorMode) -> None:
        super().__init__()
        self._fakes = fakes
        self._count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(issubclass(kind, FakeTensor) or kind in _PLAIN for kind in types):
            return NotImplemented  # A sharded or quantised tensor goes first, and comes back here with its parts.
        if func.namespace == "c10d":
            return finished_work(func, args[0])
        given = _tensors((args, kwargs))
        is_on_cpu = torch.device(kwargs.get("device") or "cpu").type == "cpu"
        may_be_real = func.namespace in ("aten", "profiler") and is_on_cpu and all(map(_is_small_and_real, given))
        # Only its result shows how large a new tensor is.
        if may_be_real and (
            given or all(each.numel() <= MAX_REAL_ELEMENTS for each in _tensors(func(*args, **kwargs)))
        ):
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        if func is _aten._local_scalar_dense.default:
            return self.value_of(args[0])
        if func in (_aten.equal.default, _aten.allclose.default):
            return True
        # torch would really compute some operations if none of their tensors were fake.
        args, kwargs = tree_map_only(torch.Tensor, self._as_fake, (args, kwargs))
        result = _attention(*args, **kwargs) if func is _ATTENTION else func(*args, **kwargs)
        if func is _aten.all.default:
            result.is_likely_true = True
        return result

    def _as_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self._fakes.from_tensor(tensor)

    def value_of(self, tensor: torch.Tensor) -> bool | int | float:
        """Most truth values are of checks that pass: whether all values are right, or whether any is wrong."""
        self._count += 1
        if self._count > MAX_GUESSES:
            raise SystemExit("it depends on too many values")
        if tensor.dtype == torch.bool:
            safe = _value_that_does_not_raise()
            return hasattr(tensor, "is_likely_true") if safe is None else safe
        return 1.0 if tensor.is_floating_point() else GUESSED_NUMBER

    def with_values(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A tensor's method that reads its values, and that now gets guessed ones where there are none."""

        def call(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            has_values = not isinstance(tensor, FakeTensor) and tensor.device.type == "cpu"
            value = None if has_values else self.value_of(tensor)
            with torch._C._DisableTorchDispatch():
                if not has_values:
                    tensor = torch.tensor(value, dtype=tensor.dtype, device="cpu").expand(tensor.shape)
                return method(tensor, *args, **kwargs)

        return call


def describe_gpus() -> Callable[[], None]:
    """Ask CUDA what a fork will need to know. Gives the function with which the fork takes CUDA's place."""
    if not torch.cuda.is_available():
        return lambda: None
    current = torch.cuda.current_device()
    properties = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    return lambda: fake_gpus(current, properties)


def fake_gpus(current: int, properties: Sequence[Any]) -> None:
    describe_gpus_from_memory(current, properties)
    torch.cuda.device_count = lambda: len(properties)
    torch.cuda.is_initialized = lambda: True
    torch.cuda.mem_get_info = lambda device=None: (properties[current].total_memory,) * 2
    torch.cuda.is_current_stream_capturing = torch.cuda._is_in_bad_fork = lambda: False
    # The program may have made streams and events already.
    for name in ("record_event", "wait_event", "wait_stream", "synchronize", "query"):
        setattr(torch.cuda.Stream, name, mock.MagicMock())
    for name in ("record", "wait", "synchronize", "query"):
        setattr(torch.cuda.Event, name, mock.MagicMock())
    for name in _WITHOUT_ANSWER:
        setattr(torch.cuda, name, mock.MagicMock())
    torch.accelerator.synchronize = torch.Tensor.record_stream = mock.MagicMock()
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch._C._set_cudnn_enabled(False)
    fake_tensor.init_gpu_context = lambda device: None
    _replace_device_guard()
    if current:
        torch._C._accelerator_setDeviceIndex(current)
    # Choosing among the fused kernels would ask the GPU.
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    _libraries.append(library)


def _replace_device_guard() -> None:
    """Even indexing a tensor switches to its device, which fails in a fork.

    torch has a guard that does nothing, and takes it if the real one counts no devices. So for a moment the real one is
    replaced by an object all of whose virtual methods give 0.
    """
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    zero = ctypes.CFUNCTYPE(ctypes.c_int)(int)
    methods = (ctypes.c_void_p * 64)(*[ctypes.cast(zero, ctypes.c_void_p)] * 64)
    guard = ctypes.c_void_p(ctypes.addressof(methods))
    guards[int(torch._C._autograd.DeviceType.CUDA)] = ctypes.addressof(guard)
    torch._C._ensureCUDADeviceGuardSet()


def fake_everything() -> None:
    """From now on this thread computes nothing but small CPU tensors."""
    # OpenMP's threads have not survived the fork.
    torch.set_num_threads(1)
    replace_engine()
    fakes = _Fakes(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    fakes.allow_meta = True
    sys.modules["torch._dynamo.eval_frame"]._stance.stance = "force_eager"
    guesses = _Guesses(fakes)
    for name in ("tolist", "numpy", "__format__"):
        method = guesses.with_values(getattr(torch.Tensor, name))
        setattr(torch.Tensor, name, method)
        setattr(FakeTensor, name, method)
    torch.Tensor.__repr__ = FakeTensor.__repr__ = lambda tensor: "tensor"
    # Triton specialises on the alignment, and every allocation starts at a multiple of 256 bytes.
    FakeTensor.data_ptr = lambda each: (each.untyped_storage()._cdata << 8) + each.storage_offset() * each.itemsize
    fakes.__enter__()
    guesses.__enter__()


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """A differentiable result with the shape of `scaled_dot_product_attention`'s, and the layout of the query."""
    rows = query if query.shape[-1] == value.shape[-1] else query[..., :1].expand(*query.shape[:-1], value.shape[-1])
    return rows * key.mean() * value.mean()


def _value_that_does_not_raise() -> bool | None:
    """If the program is about to test a value and raise, as an `assert` does: the value with which it goes on."""
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "smarttune"):
        frame = frame.f_back
    code = list(dis.get_instructions(frame.f_code))

    def next_branch(offset: int) -> dis.Instruction:
        return next((each for each in code if each.offset >= offset and _BRANCH.search(each.opname)), code[-1])

    test = next_branch(frame.f_lasti)
    if test.opname.endswith(("IF_TRUE", "IF_FALSE")):
        jumps_on = test.opname.endswith("TRUE")
        for value, offset in ((jumps_on, test.offset + 1), (not jumps_on, test.argval)):
            if next_branch(offset).opname == "RAISE_VARARGS":
                return value
    return None


def _tensors(values: object) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _is_small_and_real(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.device.type == "cpu" and tensor.numel() <= MAX_REAL_ELEMENTS
