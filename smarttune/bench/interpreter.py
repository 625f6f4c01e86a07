"""Launching in Triton's interpreter, for machines without a GPU. Its times say nothing about a GPU's."""

import contextlib
import ctypes
import functools
import mmap
import pickle
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from triton.runtime import KernelInterface

from smarttune.bench.compare import Comparer
from smarttune.bench.launch import FileSource, Launch, Source, Span, TimedLaunch, host_bytes
from smarttune.core.backend import Binary
from smarttune.core.errors import RunTimeout
from smarttune.triton_compat.functions import as_call
from smarttune.triton_compat.interpreter import explaining_limits, interpret_on_bare_addresses, patch_interpreter
from smarttune.triton_compat.loading import keep_torch_out, read_kernel
from smarttune.triton_compat.patches import PATCH_LOCK

# Address space around each allocation that faults when touched, as unmapped memory does on a GPU.
FENCE_BYTES = 1 << 26
_abandoned: list[mmap.mmap] = []


@functools.cache
def enter_interpreter() -> None:
    keep_torch_out()
    np.seterr(all="ignore")


class Interpreter:
    """The `Device` for CPU tensors: host memory, with kernels run by Triton's interpreter."""

    def __init__(self, *, can_abandon: bool) -> None:
        """In the caller's process, which has its own use for alarms, a launch has no time limit."""
        with PATCH_LOCK:
            patch_interpreter()
        self._can_abandon = can_abandon
        self._kernels: dict[bytes, KernelInterface] = {}
        self._maps: dict[int, mmap.mmap] = {}
        self.comparer = Comparer(self, 256, interpret_on_bare_addresses, interprets=True)

    def allocate(self, size: int, *, on_host: bool = False) -> int:
        size += -size % mmap.PAGESIZE
        memory = mmap.mmap(-1, size + 2 * FENCE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + FENCE_BYTES
        for fence in (address - FENCE_BYTES, address + size):
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(FENCE_BYTES), 0)
        self._maps[address] = memory
        return address

    def free(self, address: int) -> None:
        self._maps.pop(address).close()

    def abandon(self, address: int) -> None:
        _abandoned.append(self._maps.pop(max(start for start in self._maps if start <= address)))

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def fill(self, address: int, byte: int, size: int) -> None:
        ctypes.memset(address, byte, size)

    def load(self, target: int, source: Source, size: int) -> None:
        assert isinstance(source, FileSource)
        with Path(source.path).open("rb") as file:
            file.readinto(host_bytes(target, size).data)

    def changed_ranges(self, pairs: Sequence[tuple[int, int, int]]) -> list[Span | None]:
        masks = (host_bytes(first, size) != host_bytes(second, size) for first, second, size in pairs)
        return [(int(each.argmax()), len(each) - int(each[::-1].argmax())) if each.any() else None for each in masks]

    def synchronize(self) -> None:
        """The interpreter has no queue."""

    def kernel_of(self, binary: Binary) -> Any:
        return read_kernel(binary.files, binary.hash, binary.signature)

    def bind(self, launch: Launch, arguments: dict[str, Any]) -> Callable[[], None]:
        if launch.code not in self._kernels:
            self._kernels[launch.code] = pickle.loads(launch.code)
        kernel = self._kernels[launch.code]
        args, kwargs = as_call(kernel, arguments)
        run = functools.partial(interpret_on_bare_addresses, kernel, launch.grid, *args, **kwargs)
        return explaining_limits(launch.binary.files)(run)

    def first_launch(self, launch: Callable[[], None], timeout: float) -> float:
        with _alarm(timeout) if self._can_abandon else contextlib.nullcontext():
            began = time.perf_counter()
            launch()
            return (time.perf_counter() - began) * 1e3

    def time(self, launches: Sequence[TimedLaunch], timeout: float) -> list[float]:
        times = []
        for timed in launches:
            timed.prepare()
            times.append(self.first_launch(timed.launch, timeout))
        return times

    def close(self) -> None:
        for address in list(self._maps):
            self.free(address)


class _Alarm(BaseException):
    """The timeout of a launch. It is not an `Exception`, because the interpreter wraps those in its own."""


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise _Alarm

    signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    except _Alarm:
        raise RunTimeout(seconds) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
