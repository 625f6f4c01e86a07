"""The device that a call's tensors are on, seen from the caller's process."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from smarttune.bench import driver
from smarttune.core.errors import TuningError
from smarttune.core.host import free_memory
from smarttune.triton_compat.loading import amd_target, hip_library
from smarttune.triton_compat.patches import stand_in_driver
from smarttune.triton_compat.targets import Target, stated_target

# A timing worker's context (0.5 GB on an H100), its L2 flush and the stack of kernels that spill.
WORKER_BYTES = 1 << 30


class _Thread(threading.local):
    """The number of the interpreter that this thread uses, and whether it runs a background search."""

    interpreter = 0
    is_behind = False


_thread = _Thread()


def current_device() -> int:
    """The GPU's index. With no GPU, the number of this thread's interpreter: a sweep may run several."""
    return int(torch.cuda.current_device() if torch.cuda.is_available() else _thread.interpreter)


@contextlib.contextmanager
def on_device(number: int) -> Iterator[None]:
    before, _thread.interpreter = _thread.interpreter, number
    try:
        with torch.cuda.device(number if torch.cuda.is_available() else -1):
            yield
    finally:
        _thread.interpreter = before


def is_capturing() -> bool:
    """Whether this thread's stream is being captured in a CUDA graph."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def wait_for_gpu(device: int) -> None:
    """A background search waits only for its own stream. Waiting for the whole GPU would spoil a graph capture."""
    if _thread.is_behind:
        torch.cuda.current_stream(device).synchronize()
    else:
        torch.cuda.synchronize(device)


@functools.cache
def _background_stream(device: int) -> "torch.cuda.Stream":
    """torch hands out the same 32 streams again and again, so one of those may be the one that the caller captures."""
    return torch.cuda.ExternalStream(driver.create_stream(), device)


@functools.cache
def _host_bytes() -> int:
    return int(min(free_memory(), 1 << 62))


@dataclass(frozen=True)
class Machine:
    """A GPU or an interpreter, with the target that kernels are compiled for."""

    name: str
    target: Target
    # Searches with the same place would disturb each other's timings.
    place: str
    # The GPU's index and UUID, or None where launches are interpreted.
    index: int | None = None
    gpu: bytes | None = None

    @classmethod
    def of(cls, device: torch.device) -> "Machine":
        if device.type == "cpu":
            target = stated_target()
            number = _thread.interpreter
            return cls(f"Triton's interpreter (compiled for {target.name})", target, f"interpreter {number}")
        if torch.version.hip is not None:
            driver.use_hip(hip_library())
            return cls._of_gpu(device.index, amd_target(device.index))
        return cls._of_nvidia_gpu(device.index)

    @classmethod
    @functools.cache
    def _of_nvidia_gpu(cls, index: int) -> "Machine":
        major, minor = driver.capability(index)
        return cls._of_gpu(index, Target("cuda", 10 * major + minor, 32, driver.shared_limit(index)))

    @classmethod
    def _of_gpu(cls, index: int, target: Target) -> "Machine":
        uuid = driver.device_uuid(index)
        return cls(torch.cuda.get_device_name(index), target, f"GPU {index} {uuid.hex()}", index, uuid)

    @classmethod
    def default(cls) -> "Machine":
        """The current device, for callers that have no tensors."""
        return cls.of(torch.device("cuda", current_device()) if torch.cuda.is_available() else torch.device("cpu"))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's current device."""
        if self.index is None:
            yield
            return
        with torch.cuda.device(self.index), driver.current_context(self.index):
            yield

    def finish_pending_work(self) -> None:
        """Wait for what the caller has queued, which may still be writing the inputs."""
        if self.index is not None:
            if torch.cuda.is_current_stream_capturing():
                raise TuningError("a kernel cannot be tuned while a CUDA graph is being captured; tune it beforehand")
            wait_for_gpu(self.index)

    def mark_pending_work(self) -> Callable[[], bool]:
        """Gives a function that says whether what this thread has queued so far is done."""
        if self.index is None:
            return lambda: True
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.index))
        is_done: Callable[[], bool] = event.query
        return is_done

    @contextlib.contextmanager
    def behind_caller(self) -> Iterator[None]:
        """For the thread of a background search, which must leave the caller's streams and captures alone."""
        _thread.is_behind = True
        if self.index is None:
            yield
            return
        driver.ignore_captures()
        with self.current(), torch.cuda.stream(_background_stream(self.index)):
            try:
                yield
            finally:
                # The snapshot's memory goes back to the caller's stream next.
                wait_for_gpu(self.index)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.index is None else torch.device("cuda", self.index)

    @property
    def processors(self) -> int | None:
        return None if self.index is None else int(torch.cuda.get_device_properties(self.index).multi_processor_count)

    @property
    def memory_bytes(self) -> int:
        """All of a GPU's memory, or what the host had free when this was first asked."""
        return _host_bytes() if self.index is None else int(torch.cuda.get_device_properties(self.index).total_memory)

    def as_triton_target(self) -> contextlib.AbstractContextManager[None]:
        return stand_in_driver(self.target) if self.index is None else contextlib.nullcontext()

    def lack_of_room(self, copies: int, *, may_wait: bool = True) -> str | None:
        """Why a timing worker with this many bytes of copies does not fit, or None.

        Unless it `may_wait`, torch keeps its cache, since emptying that waits for the whole GPU.
        """
        if self.index is None:
            return None
        needed = copies + WORKER_BYTES
        if may_wait and not _thread.is_behind and driver.free_bytes() < needed:
            torch.cuda.empty_cache()
        free = driver.free_bytes()
        return None if free >= needed else f"copies need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"

    def is_crowded(self) -> bool:
        """Whether the caller is likely to want the memory that an idle timing worker holds."""
        return self.index is not None and driver.free_bytes() < torch.cuda.mem_get_info(self.index)[1] / 2
