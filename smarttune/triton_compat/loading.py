"""Triton's runtime in a timing worker: its driver, and loading a binary that was compiled elsewhere."""

import importlib
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import cache, jit
from triton.runtime.driver import driver

from smarttune.triton_compat.targets import Target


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

    made = CudaDriver.__new__(CudaDriver)
    made.utils = utilities
    made.launcher_cls = CudaLauncher
    made.get_current_device = lambda: device
    made.get_current_stream = lambda _: stream
    made.get_device_capability = lambda _: capability
    driver.set_active(made)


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


def build_launcher(signature: dict[str, Any]) -> None:
    """Put the launcher into Triton's cache before any binary is ready. Triton 3.6 runs gcc for each signature."""
    from triton.backends.nvidia import driver as nvidia

    if hasattr(nvidia, "make_launcher") and "tensordesc" not in str(signature):
        source = nvidia.make_launcher({}, signature, None)
        nvidia.compile_module_from_src(
            source, "__triton_launcher", nvidia.library_dirs(), nvidia.include_dirs, nvidia.libraries
        )


def release_module(kernel: CompiledKernel) -> int:
    """Take the handle of the kernel's module, which the caller must then unload. Triton 3.6 never does."""
    module, kernel.module = kernel.module, None
    return int(module)
