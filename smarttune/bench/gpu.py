"""Launching and timing on a GPU."""

import contextlib
import contextvars
import ctypes
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import triton
from triton.compiler import CompiledKernel

from smarttune.bench import driver
from smarttune.bench.compare import GPU_ROWS, SIGNATURE, Comparer
from smarttune.bench.flush import Flush
from smarttune.bench.launch import FileSource, Launch, Memory, Source, Span, TimedLaunch
from smarttune.core.backend import Binary
from smarttune.core.errors import RunTimeout
from smarttune.triton_compat import loading

# A pass over twice the L2's size leaves nothing of the previous launch in it.
FLUSH_FACTOR = 2
# If the gate stays shut this long, a call is waiting for the GPU behind it, as happens under CUDA_LAUNCH_BLOCKING.
STUCK_SECONDS = 0.25
# So many binaries that no search uses may stay loaded. The shapes of a sweep take turns, and launch the same ones.
SPARE_BINARIES = 1000


@functools.cache
def enter_gpu(uuid: bytes) -> None:
    """Give a worker its context. gcc and the driver each take most of a second, so they run side by side."""

    def create_context() -> tuple[int, int]:
        index = driver.find_device(uuid)
        return index, driver.retain_context(index)

    with ThreadPoolExecutor(4) as threads:
        created = threads.submit(create_context)
        utilities = threads.submit(loading.build_cuda_utilities)
        threads.submit(loading.build_launcher, SIGNATURE)
        threads.submit(loading.build_launcher, loading.ANY_SIGNATURE)
        loading.keep_torch_out()
        loading.warm_up_compiler()
        index, context = created.result()
    driver.set_context(context)
    loading.use_cuda_without_torch(utilities.result(), index, driver.create_stream(), driver.capability(index))


def enter_gpu_with_torch(uuid: bytes) -> None:
    """Give a worker its context through torch, which Triton's AMD driver and users' launch functions need.

    The stream is then the default one, whose events also cover a launch that names no stream.
    """
    with ThreadPoolExecutor(3) as threads:
        # These run while torch is imported, and only save later work. On AMD's GPUs they fail, to no harm.
        threads.submit(loading.build_cuda_utilities)
        threads.submit(loading.build_launcher, SIGNATURE)
        threads.submit(loading.hash_triton)
        import torch

        if torch.version.hip is not None:
            driver.use_hip(loading.hip_library())
        torch.cuda.set_device(driver.find_device(uuid))
        torch.cuda.synchronize()
    loading.warm_up_compiler()


class Gate:
    """A barrier that holds a stream until a launch and its events are all queued, so that a busy CPU adds no gaps."""

    def __init__(self, flag: int, hold: Callable[[int], None]) -> None:
        """`hold(ticket)` makes the stream wait until the 32 bits of pinned memory at `flag` reach the ticket.

        Where streams cannot wait, as on some virtual GPUs, the gate stays open. Clearing the cache before each launch
        then keeps the GPU busy while the launch is queued.
        """
        self._passed = ctypes.c_uint32.from_address(flag) if flag else ctypes.c_uint32()
        self._hold = hold
        self._is_supported = bool(flag)
        self._passed.value = self._ticket = 0
        self.is_stuck = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Meanwhile a gate that gets stuck is opened, and stays open until `is_stuck` is reset."""
        over = threading.Event()

        def watch() -> None:
            seen = None
            while not over.wait(STUCK_SECONDS):
                ticket = self._ticket
                if ticket == seen != self._passed.value:
                    self.is_stuck = True
                    self._passed.value = ticket
                seen = ticket

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()

    @contextlib.contextmanager
    def shut(self) -> Iterator[None]:
        try:
            if self._is_supported and not self.is_stuck:
                self._ticket += 1
                try:
                    self._hold(self._ticket)
                except driver.DriverError:
                    self._is_supported = False
            yield
        finally:
            self._passed.value = self._ticket


class _Shared:
    """What all searches on a GPU use together: the buffer that flushes the L2 cache, and the loaded binaries."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._users: set[object] = set()
        self._kernels: dict[tuple[str, bool], tuple[CompiledKernel, set[object]]] = {}
        self._flush: Flush | None = None
        self._stack_limit = 0
        # While one search's copies replace another's: the addresses that have been freed, each with its size.
        self.spares: dict[int, int] | None = None

    def allocate(self, size: int) -> int:
        spares = self.spares or {}
        if address := next((address for address, own in spares.items() if own == size), None):
            del spares[address]
            return address
        if spares:
            with contextlib.suppress(MemoryError):
                return driver.allocate(size)
            self.free_spares()
        return driver.allocate(size)

    def free(self, address: int, size: int) -> None:
        if self.spares is None:
            driver.free(address)
        else:
            self.spares[address] = size

    def free_spares(self) -> None:
        while self.spares:
            driver.free(self.spares.popitem()[0])

    def join(self, user: object) -> None:
        if not self._users:
            self._stack_limit = driver.stack_limit()
        self._users.add(user)

    def leave(self, user: object) -> None:
        """Free all that no other search uses. While there is one, the latest binaries stay for its sake."""
        self._users.remove(user)
        for _, users in self._kernels.values():
            users.discard(user)
        unused = [name for name, (_, users) in reversed(self._kernels.items()) if not users]
        for name in unused[SPARE_BINARIES if self._users else 0 :]:
            driver.unload_module(loading.release_module(self._kernels.pop(name)[0]))
        if self._users:
            return
        flush, self._flush = self._flush, None
        if flush and flush.size:
            driver.free(flush.address)
        # A kernel that spills makes the driver reserve a larger stack for every thread that the GPU can hold.
        if driver.stack_limit() != self._stack_limit:
            driver.set_stack_limit(self._stack_limit)

    def kernel_of(self, user: object, binary: Binary, *, takes_words: bool) -> CompiledKernel:
        name = binary.hash, takes_words
        if name not in self._kernels:
            signature = loading.ANY_SIGNATURE if takes_words else binary.signature
            self._kernels[name] = loading.load_kernel(binary.files, binary.hash, signature), set()
        kernel, users = self._kernels[name]
        users.add(user)
        return kernel

    def flush(self) -> Flush:
        if self._flush is None:
            size = min(FLUSH_FACTOR * driver.cache_bytes(self._index), driver.free_bytes() // 2)
            try:
                self._flush = Flush(driver.allocate(size), size)
            except MemoryError:
                self._flush = Flush(0, 0)
        return self._flush


_shared_on = functools.cache(_Shared)


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Around the change from one search to another. The driver takes long to free and allocate large tensors."""
    shared = _shared_on(loading.current_device_and_stream()[0])
    user = object()
    shared.join(user)
    shared.spares = {}
    try:
        yield
    finally:
        # After a fault every call fails, and the worker is replaced.
        with contextlib.suppress(driver.DriverError):
            shared.free_spares()
            shared.leave(user)
        shared.spares = None


class Gpu:
    """The `Device` for GPU tensors. It works in the current context, on Triton's current stream."""

    def __init__(self, timer: str, *, can_abandon: bool) -> None:
        self._wall = timer == "wall"
        # A worker with a hung kernel is killed. The caller's process can only wait.
        self._can_abandon = can_abandon
        self._index, self._stream = loading.current_device_and_stream()
        # By address: the allocation's size, and whether it is pinned host memory.
        self._allocations: dict[int, tuple[int, bool]] = {}
        self._shared = _shared_on(self._index)
        self._events = driver.create_event(), driver.create_event()
        self._flag = driver.allocate_flag()
        self._gate = Gate(self._flag, functools.partial(driver.hold_stream, self._stream, self._flag))
        # The address and size of Triton's scratch memory, one for the kernel and one for a profiler.
        self._scratch: dict[str, tuple[int, int]] = {}
        self._launch_context = contextvars.copy_context()
        self._launch_context.run(triton.set_allocator, functools.partial(self._allocate_scratch, "kernel"))
        self.comparer = Comparer(self, GPU_ROWS, lambda kernel, grid, *args: kernel.run(*args, grid=grid, warmup=False))
        self._shared.join(self)
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(self._gate.watched())

    def allocate(self, size: int, *, on_host: bool = False) -> int:
        address = driver.allocate_pinned(size) if on_host else self._shared.allocate(size)
        self._allocations[address] = size, on_host
        return address

    def free(self, address: int) -> None:
        self.synchronize()
        size, on_host = self._allocations.pop(address)
        if on_host:
            driver.free_pinned(address)
        else:
            self._shared.free(address, size)

    def abandon(self, address: int) -> None:
        del self._allocations[max(start for start in self._allocations if start <= address)]

    def copy(self, target: int, source: int, size: int) -> None:
        driver.copy(target, source, size, self._stream)

    def fill(self, address: int, byte: int, size: int) -> None:
        driver.fill(address, byte, size, self._stream)

    def load(self, target: int, source: Source, size: int) -> None:
        with contextlib.ExitStack() as held:
            if isinstance(source, FileSource):
                content = np.memmap(source.path, np.uint8, "r")
                address = content.ctypes.data
            elif source.handle:
                # The caller's memory is unmapped again before any trial runs, so that a stray write cannot reach it.
                address = held.enter_context(driver.imported_memory(source.handle)) + source.offset
            else:
                address = source.address
            self.copy(target, address, size)
            self.synchronize()

    def changed_ranges(self, pairs: Sequence[tuple[int, int, int]]) -> list[Span | None]:
        return self.comparer.changed_ranges(pairs)

    def synchronize(self) -> None:
        driver.synchronize(self._stream)

    def kernel_of(self, binary: Binary, *, takes_words: bool = False) -> CompiledKernel:
        if self._can_abandon:
            loading.set_profile_allocator(functools.partial(self._allocate_scratch, "profile"))
        return self._shared.kernel_of(self, binary, takes_words=takes_words)

    def bind(self, launch: Launch, arguments: dict[str, Any]) -> Callable[[], None]:
        binary = launch.binary
        # The host's clock must see what the kernel's own launcher costs.
        may_use_words = not self._wall and any(name.endswith(".cubin") for name in binary.files)
        words = loading.as_words(binary.signature, arguments.values()) if may_use_words else None
        kernel = self.kernel_of(binary, takes_words=words is not None)
        if words is not None and loading.needs_scratch(kernel):
            words = None
            kernel = self.kernel_of(binary)
        values = arguments.values() if words is None else words
        return functools.partial(self._launch_context.run, kernel[launch.grid], *values, stream=self._stream)

    def first_launch(self, launch: Callable[[], None], timeout: float) -> float:
        # The gate stays open, because a first launch may wait for the GPU, to load its code or to grow the stack.
        self._enqueue(launch)
        return self._elapsed_ms(timeout)

    def time(self, launches: Sequence[TimedLaunch], timeout: float) -> list[float]:
        if self._wall:
            return [self._wall_time(timed, timeout) for timed in launches]
        self._gate.is_stuck = False
        times = [self._device_time(timed, timeout) for timed in launches]
        # The time of the launch that met a stuck gate includes that wait.
        return [self._device_time(timed, timeout) for timed in launches] if self._gate.is_stuck else times

    def close(self) -> None:
        self._watching.close()
        self.synchronize()
        self._shared.leave(self)
        for address in list(self._allocations):
            self.free(address)
        driver.free_flag(self._flag)
        for event in self._events:
            driver.destroy_event(event)

    def _enqueue(self, launch: Callable[[], None]) -> None:
        driver.record(self._events[0], self._stream)
        launch()
        driver.record(self._events[1], self._stream)

    def _device_time(self, timed: TimedLaunch, timeout: float) -> float:
        """Each launch is queued alone. On an H200, commands that wait behind one add 0.8 us and double its noise."""
        flush = self._shared.flush()
        driver.release_persisting_lines()
        with contextlib.nullcontext() if timed.method == "GPU events with host gaps" else self._gate.shut():
            timed.prepare()
            flush(timed.written_share)
            self._enqueue(timed.launch)
        return self._elapsed_ms(timeout)

    def _elapsed_ms(self, timeout: float) -> float:
        self._wait(timeout)
        ms = driver.elapsed_ms(*self._events)
        # In the caller's process, CUDA_LAUNCH_BLOCKING makes a launch return only when it is over.
        if not self._can_abandon and ms > 1e3 * timeout:
            raise RunTimeout(timeout)
        return ms

    def _wall_time(self, timed: TimedLaunch, timeout: float) -> float:
        timed.prepare()
        self.synchronize()
        began = time.perf_counter()
        timed.launch()
        self._wait(timeout)
        return (time.perf_counter() - began) * 1e3

    def _wait(self, timeout: float) -> None:
        began = time.perf_counter()
        while not driver.is_idle(self._stream):
            waited = time.perf_counter() - began
            if waited > timeout and not driver.is_idle(self._stream):
                if not self._can_abandon:
                    self.synchronize()
                raise RunTimeout(timeout)
            if waited > 0.02:
                time.sleep(waited / 1000)

    def _allocate_scratch(self, purpose: str, size: int, alignment: int, stream: int | None) -> Memory:
        if size + alignment > self._scratch.get(purpose, (0, 0))[1]:
            if purpose in self._scratch:
                self.free(self._scratch.pop(purpose)[0])
            self._scratch[purpose] = self.allocate(size + alignment), size + alignment
        address = self._scratch[purpose][0]
        return Memory(address + -address % alignment)
