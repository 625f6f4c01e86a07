"""Triton's runtime in a timing worker: its driver, and loading a binary that was compiled elsewhere."""

import ctypes
import importlib
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import cache, jit
from triton.runtime.driver import driver

from smarttune.triton_compat.targets import Target

# Triton 3.6 spends 0.3 s in gcc on a launcher for each signature. The launcher for this one can launch most kernels,
# so that trials need not wait for theirs.
ANY_SIGNATURE = {f"word{place}": "u64" for place in range(96)}
# All else that a launcher takes from its kernel.
_LAUNCH_SETTINGS = "num_ctas", "launch_cooperative_grid", "launch_pdl", "global_scratch_size", "profile_scratch_size"
_FLOATS: dict[str, Any] = {"fp32": ctypes.c_float, "fp64": ctypes.c_double}


def hip_library() -> str:
    from triton.backends.amd.driver import _get_path_to_hip_runtime_dylib

    return str(_get_path_to_hip_runtime_dylib())


def amd_target(device: int) -> Target:
    found = driver.active.utils.get_device_properties(device)
    arch = knobs.runtime.override_arch or found["arch"]
    return Target("hip", arch.partition(":")[0], found["warpSize"], found["max_shared_mem"])


def hash_triton() -> None:
    """Have Triton hash its own installation now. That is slow, and its first compilation would do it."""
    cache.triton_key()


def warm_up_compiler() -> None:
    hash_triton()
    importlib.import_module("triton.compiler.code_generator")


def keep_torch_out() -> None:
    """Triton 3.6 imports torch when it first types an argument, which takes seconds. It copes if the import fails."""

    def find_spec(name: str, *_: object) -> None:
        if name == "torch":
            raise ModuleNotFoundError(name)

    refuser = types.SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, refuser)
    try:
        jit.mangle_type(1)
    finally:
        sys.meta_path.remove(refuser)


def build_cuda_utilities() -> object:
    from triton.backends.nvidia.driver import CudaUtils

    return CudaUtils()


def use_cuda_without_torch(utilities: object, device: int, stream: int, capability: tuple[int, int]) -> None:
    from triton.backends.nvidia.driver import CudaDriver, CudaLauncher

    launchers: dict[tuple[object, ...], Any] = {}

    def launcher_for(source: Any, metadata: Any) -> Any:
        """Making a launcher takes a millisecond even if it is cached, so kernels share those for any signature."""
        if source.signature is not ANY_SIGNATURE:
            return CudaLauncher(source, metadata)
        name = tuple(getattr(metadata, each) for each in _LAUNCH_SETTINGS)
        if name not in launchers:
            launchers[name] = CudaLauncher(source, metadata)
        return launchers[name]

    made = CudaDriver.__new__(CudaDriver)
    made.utils = utilities
    made.launcher_cls = launcher_for
    made.get_current_device = lambda: device
    made.get_current_stream = lambda _: stream
    made.get_device_capability = lambda _: capability
    driver.set_active(made)


def launches_on_cuda() -> bool:
    """Whether launches in this process go through Triton's own launchers for NVIDIA's GPUs."""
    from triton.backends.nvidia.driver import CudaDriver

    active = driver._active
    return bool(CudaDriver.is_active()) if active is None else isinstance(active, CudaDriver)


def replace_driver(target: Target, gpus: Sequence[tuple[int, int | None]]) -> None:
    """In a fork, which cannot use the GPUs: answer from each one's shared memory and count of multiprocessors."""
    import torch

    def properties(device: int) -> dict[str, int | None]:
        shared_bytes, processors = gpus[device] if gpus else (target.shared_limit, None)
        limits = {"max_num_regs": 65536, "warpSize": target.warp_size}
        return {"max_shared_mem": shared_bytes, "multiprocessor_count": processors, **limits}

    def current_device() -> int:
        return int(torch.cuda.current_device()) if gpus else 0

    driver.set_active(
        types.SimpleNamespace(
            utils=types.SimpleNamespace(get_device_properties=properties),
            get_current_target=target.for_triton,
            get_current_device=current_device,
            get_current_stream=lambda _=None: 0,
            get_device_interface=lambda: torch.cuda,
            get_active_torch_device=lambda: torch.device("cuda", current_device()) if gpus else torch.device("cpu"),
        )
    )


def set_profile_allocator(allocate: Callable[..., Any]) -> None:
    """Set the allocator of the memory to which an instrumented binary writes its profile."""
    from triton.runtime import _allocation

    _allocation.set_profile_allocator(allocate)


def current_device_and_stream() -> tuple[int, int]:
    device = driver.active.get_current_device()
    return device, driver.active.get_current_stream(device)


class _LazyAsm(dict[str, Any]):
    """A kernel's `asm`, whose stages are read only if a user's function asks for them."""

    def __init__(self, known: Mapping[str, Any], files: Mapping[str, str]) -> None:
        super().__init__(known)
        self._paths = {Path(path).suffix[1:]: Path(path) for path in files.values()}

    def __missing__(self, stage: str) -> str:
        return self._paths[stage].read_text()


def read_kernel(files: Mapping[str, str], name: str, signature: dict[str, Any]) -> CompiledKernel:
    """Read a binary from the files of Triton's cache. Nothing on this path can compile."""
    needed = {file: path for file, path in files.items() if file.endswith((".json", ".cubin", ".hsaco"))}
    kernel = CompiledKernel(types.SimpleNamespace(signature=signature, constants={}), needed, name)
    kernel.asm = _LazyAsm(kernel.asm, files)
    kernel.metadata_group = dict(files)
    return kernel


def load_kernel(files: Mapping[str, str], name: str, signature: dict[str, Any]) -> CompiledKernel:
    kernel = read_kernel(files, name, signature)
    kernel._init_handles()
    return kernel


def as_words(binary_signature: Mapping[str, Any], arguments: Iterable[Any]) -> list[int] | None:
    """The arguments for a kernel that is loaded with `ANY_SIGNATURE`, or None if they need their own launcher.

    CUDA reads from each word only as many bytes as the kernel's parameter has, and no more words than it has
    parameters. The last two of those are for scratch memory, and get zeros.
    """
    words = []
    for kind, value in _flattened(tuple(binary_signature.values()), tuple(arguments)):
        if kind.startswith("*"):
            words.append(value.data_ptr() if hasattr(value, "data_ptr") else operator.index(value or 0))
        elif kind in _FLOATS:
            words.append(int.from_bytes(bytes(_FLOATS[kind](value)), "little"))
        elif re.fullmatch(r"[iu]\d+", kind):
            words.append(operator.index(value) % 2**64)
        elif kind != "constexpr":
            return None
    padding = len(ANY_SIGNATURE) - len(words)
    return words + [0] * padding if padding >= 2 and _builds_launchers() else None


def _flattened(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(kind, tuple):
        for each in zip(kind, value, strict=True):
            yield from _flattened(*each)
    else:
        yield kind, value


def needs_scratch(kernel: CompiledKernel) -> bool:
    return bool(kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size)


def needs_launcher(signature: dict[str, Any], target: Target) -> bool:
    """Whether Triton runs gcc for this signature, as 3.6 does, and that can be done before any binary is ready."""
    return target.backend == "cuda" and _builds_launchers() and "tensordesc" not in str(signature)


def _builds_launchers() -> bool:
    from triton.backends.nvidia import driver as nvidia

    return hasattr(nvidia, "make_launcher")


def build_launcher(signature: dict[str, Any]) -> None:
    """Put a launcher into Triton's cache, if this Triton has one for each signature."""
    from triton.backends.nvidia import driver as nvidia

    if _builds_launchers():
        source = nvidia.make_launcher({}, signature, None)
        nvidia.compile_module_from_src(
            source, "__triton_launcher", nvidia.library_dirs(), nvidia.include_dirs, nvidia.libraries
        )


def release_module(kernel: CompiledKernel) -> int:
    """Take the handle of the kernel's module, which the caller must then unload. Triton 3.6 never does."""
    module, kernel.module = kernel.module, None
    return int(module)
