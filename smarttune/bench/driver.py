"""The few calls of the CUDA driver that timing needs, and their HIP equivalents for AMD GPUs.

Direct calls spare a timing worker the 4 to 7 s that importing torch takes, at its start and after each crash.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import byref, c_char, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from pathlib import Path

_OUT_OF_MEMORY = 2
_NOT_READY = 600
_L2_BYTES = 38
_MAJOR = 75
_MINOR = 76
_SHARED_OPT_IN = 97
_MPS_ENABLED = 133
_STACK_LIMIT = 0
# The HIP functions that take the same arguments as CUDA's.
_HIP_TWINS = {
    "cuInit": "hipInit",
    "cuGetErrorString": "hipDrvGetErrorString",
    "cuDeviceGetCount": "hipGetDeviceCount",
    "cuDeviceGetUuid_v2": "hipDeviceGetUuid",
    "cuCtxGetLimit": "hipDeviceGetLimit",
    "cuCtxSetLimit": "hipDeviceSetLimit",
    "cuCtxSynchronize": "hipDeviceSynchronize",
    "cuMemGetInfo_v2": "hipMemGetInfo",
    "cuMemAlloc_v2": "hipMalloc",
    "cuMemFree_v2": "hipFree",
    "cuMemHostAlloc": "hipHostMalloc",
    "cuMemFreeHost": "hipHostFree",
    "cuMemsetD8Async": "hipMemsetD8Async",
    "cuMemGetAddressRange_v2": "hipMemGetAddressRange",
    "cuIpcGetMemHandle": "hipIpcGetMemHandle",
    "cuIpcOpenMemHandle_v2": "hipIpcOpenMemHandle",
    "cuIpcCloseMemHandle": "hipIpcCloseMemHandle",
    "cuStreamCreate": "hipStreamCreateWithFlags",
    "cuThreadExchangeStreamCaptureMode": "hipThreadExchangeStreamCaptureMode",
    "cuStreamSynchronize": "hipStreamSynchronize",
    "cuStreamQuery": "hipStreamQuery",
    "cuEventCreate": "hipEventCreateWithFlags",
    "cuEventDestroy_v2": "hipEventDestroy",
    "cuEventRecord": "hipEventRecord",
    "cuEventElapsedTime": "hipEventElapsedTime",
    "cuModuleUnload": "hipModuleUnload",
}
# HIP reports the L2 alone, and an MI300 has this much cache behind it.
_AMD_CACHE_BYTES = 256 << 20
_hip_path: str | None = None


class DriverError(RuntimeError):
    """An error from the CUDA or HIP driver."""


class _IpcHandle(ctypes.Structure):
    """The driver's handle with which another process can map an allocation."""

    _fields_ = (("reserved", c_ubyte * 64),)


def use_hip(library: str) -> None:
    global _hip_path
    _hip_path = library


@functools.cache
def _library(hip_path: str | None) -> ctypes.CDLL:
    library = ctypes.CDLL(hip_path or "libcuda.so.1")
    _check(library, "cuInit", getattr(library, _own_name("cuInit"))(0))
    return library


def _own_name(name: str) -> str:
    return _HIP_TWINS.get(name, name) if _hip_path else name


def _check(library: ctypes.CDLL, name: str, code: int) -> None:
    if code:
        text = c_char_p()
        getattr(library, _own_name("cuGetErrorString"))(code, byref(text))
        if _hip_path:
            library.hipGetLastError()  # Or torch would blame its next launch for it.
        message = f"{_own_name(name)}: {text.value.decode() if text.value else code}"
        raise MemoryError(message) if code == _OUT_OF_MEMORY else DriverError(message)


def _call(name: str, *args: object, allowed: int = 0) -> int:
    library = _library(_hip_path)
    if not hasattr(library, _own_name(name)):
        raise DriverError(f"this driver has no {_own_name(name)}")
    code: int = getattr(library, _own_name(name))(*args)
    if code != allowed:
        _check(library, name, code)
    return code


def _get(name: str, kind: type, *args: object) -> int:
    """Call a function that returns its result through its first argument."""
    answer = kind()
    _call(name, byref(answer), *args)
    return int(answer.value or 0)


def device_uuid(device: int) -> bytes:
    uuid = (c_char * 16)()
    _call("cuDeviceGetUuid_v2", uuid, device)
    return bytes(uuid)


def find_device(uuid: bytes) -> int:
    for device in range(_get("cuDeviceGetCount", c_int)):
        if device_uuid(device) == uuid:
            return device
    raise DriverError("the caller's GPU is not visible; set CUDA_VISIBLE_DEVICES only before the program starts")


def capability(device: int) -> tuple[int, int]:
    return _get("cuDeviceGetAttribute", c_int, _MAJOR, device), _get("cuDeviceGetAttribute", c_int, _MINOR, device)


def shared_limit(device: int) -> int:
    return _get("cuDeviceGetAttribute", c_int, _SHARED_OPT_IN, device)


def uses_mps(device: int) -> bool:
    """Whether the GPU is shared through NVIDIA's Multi-Process Service."""
    if _hip_path:
        return False
    try:
        return bool(_get("cuDeviceGetAttribute", c_int, _MPS_ENABLED, device))
    except DriverError:
        # Drivers before CUDA 12.3 do not know the attribute. A client finds the service by this pipe.
        return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()


def release_persisting_lines() -> None:
    """Let the L2 evict lines that were loaded with `evict_last`. GPUs that cannot keep such lines refuse.

    They survive a flush. On an H200, later launches of a 32 MB copy then read 8% too fast. This call takes 6 us there.
    """
    with contextlib.suppress(DriverError):
        _call("cuCtxResetPersistingL2Cache")


def cache_bytes(device: int) -> int:
    return _AMD_CACHE_BYTES if _hip_path else _get("cuDeviceGetAttribute", c_int, _L2_BYTES, device)


def retain_context(device: int) -> int:
    """The primary context, which torch and Triton use too."""
    return _get("cuDevicePrimaryCtxRetain", c_void_p, device)


def set_context(context: int) -> None:
    _call("cuCtxSetCurrent", c_void_p(context))


@contextlib.contextmanager
def current_context(device: int) -> Iterator[None]:
    if _hip_path:
        before = _get("hipGetDevice", c_int)
        _call("hipSetDevice", device)
        try:
            yield
        finally:
            _call("hipSetDevice", before)
        return
    _call("cuCtxPushCurrent_v2", c_void_p(retain_context(device)))
    try:
        yield
    finally:
        _get("cuCtxPopCurrent_v2", c_void_p)
        _call("cuDevicePrimaryCtxRelease_v2", device)


def stack_limit() -> int:
    return _get("cuCtxGetLimit", c_size_t, _STACK_LIMIT)


def set_stack_limit(size: int) -> None:
    _call("cuCtxSetLimit", _STACK_LIMIT, c_size_t(size))


def free_bytes() -> int:
    return _get("cuMemGetInfo_v2", c_size_t, byref(c_size_t()))


def allocate(size: int) -> int:
    return _get("cuMemAlloc_v2", c_uint64, c_size_t(size))


def free(address: int) -> None:
    _call("cuMemFree_v2", c_uint64(address))


def allocate_pinned(size: int) -> int:
    """Host memory that kernels reach at the same address."""
    portable_and_mapped = 3
    return _get("cuMemHostAlloc", c_void_p, c_size_t(size), c_uint(portable_and_mapped))


def free_pinned(address: int) -> None:
    _call("cuMemFreeHost", c_void_p(address))


def copy(target: int, source: int, size: int, stream: int) -> None:
    places = (c_uint64(target), c_uint64(source), c_size_t(size))
    infer_direction = 4
    if _hip_path:
        _call("hipMemcpyAsync", *places, infer_direction, c_void_p(stream))
    else:
        _call("cuMemcpyAsync", *places, c_void_p(stream))


def fill(address: int, byte: int, size: int, stream: int) -> None:
    _call("cuMemsetD8Async", c_uint64(address), c_ubyte(byte), c_size_t(size), c_void_p(stream))


def allocation_around(address: int) -> tuple[int, int]:
    """The start and size of the allocation that holds an address."""
    size = c_size_t()
    return _get("cuMemGetAddressRange_v2", c_uint64, byref(size), c_uint64(address)), size.value


def export_memory(address: int) -> tuple[bytes, int]:
    """The IPC handle of the allocation around an address, and the address's offset in it."""
    base, _ = allocation_around(address)
    handle = _IpcHandle()
    _call("cuIpcGetMemHandle", byref(handle), c_uint64(base))
    return bytes(handle), address - base


@contextlib.contextmanager
def imported_memory(handle: bytes) -> Iterator[int]:
    lazy_peer_access = 1
    base = _get("cuIpcOpenMemHandle_v2", c_uint64, _IpcHandle.from_buffer_copy(handle), c_uint(lazy_peer_access))
    try:
        yield base
    finally:
        _call("cuIpcCloseMemHandle", c_uint64(base))


def create_stream() -> int:
    non_blocking = 1
    return _get("cuStreamCreate", c_void_p, c_uint(non_blocking))


def ignore_captures() -> None:
    """From now on, this thread may allocate and wait while another captures a graph, without spoiling that graph."""
    relaxed = c_int(2)
    _call("cuThreadExchangeStreamCaptureMode", byref(relaxed))


def synchronize(stream: int) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


def synchronize_context() -> None:
    _call("cuCtxSynchronize")


def is_idle(stream: int) -> bool:
    return _call("cuStreamQuery", c_void_p(stream), allowed=_NOT_READY) != _NOT_READY


def allocate_flag() -> int:
    """Memory that the host writes and a stream can wait on, or 0 if the GPU has none."""
    signal_memory = 2
    if _hip_path:
        try:
            return _get("hipExtMallocWithFlags", c_void_p, c_size_t(8), c_uint(signal_memory))
        except DriverError:
            return 0
    return allocate_pinned(4)


def free_flag(flag: int) -> None:
    if flag:
        (free if _hip_path else free_pinned)(flag)


def hold_stream(stream: int, flag: int, value: int) -> None:
    """Nothing queued after this starts until the 32 bits at `flag` reach `value`."""
    condition = (c_void_p(stream), c_uint64(flag), c_uint(value), c_uint(0))
    all_bits = c_uint(0xFFFFFFFF)
    if _hip_path:
        _call("hipStreamWaitValue32", *condition, all_bits)
    else:
        _call("cuStreamWaitValue32_v2", *condition)


def create_event() -> int:
    return _get("cuEventCreate", c_void_p, c_uint(0))


def destroy_event(event: int) -> None:
    _call("cuEventDestroy_v2", c_void_p(event))


def record(event: int, stream: int) -> None:
    _call("cuEventRecord", c_void_p(event), c_void_p(stream))


def elapsed_ms(start: int, end: int) -> float:
    answer = c_float()
    _call("cuEventElapsedTime", byref(answer), c_void_p(start), c_void_p(end))
    return answer.value


def unload_module(module: int) -> None:
    _call("cuModuleUnload", c_void_p(module))
