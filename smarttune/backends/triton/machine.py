"""The device that a call's tensors are on, seen from the caller's process."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from smarttune.backends.triton import cuda, private
from smarttune.core.errors import TuningError, UnsupportedError

# What CPU tensors are compiled for: an H100 or H200.
DEFAULT_TARGET = private.Target("cuda", 90, 32, 232448)
# A timing worker's context (0.5 GB on an H100), its L2 flush and the stack of kernels that spill.
WORKER_BYTES = 1 << 30


@dataclass(frozen=True)
class Machine:
    name: str
    target: private.Target
    # The GPU's index and UUID, or None where launches are interpreted.
    index: int | None = None
    gpu: bytes | None = None

    @classmethod
    def of(cls, device: Any) -> "Machine":
        if device.type == "cpu":
            return cls(f"Triton's interpreter (compiled for sm_{DEFAULT_TARGET.arch})", DEFAULT_TARGET)
        if torch.version.hip is not None:
            raise UnsupportedError("smarttune cannot time kernels on AMD GPUs yet")
        major, minor = cuda.capability(device.index)
        target = private.Target("cuda", 10 * major + minor, 32, cuda.shared_limit(device.index))
        return cls(torch.cuda.get_device_name(device), target, device.index, cuda.device_uuid(device.index))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the current device, with the caller's pending work on it finished."""
        if self.index is None:
            yield
            return
        with torch.cuda.device(self.index), cuda.current_context(self.index):
            if torch.cuda.is_current_stream_capturing():
                raise TuningError("a kernel cannot be tuned while a CUDA graph is being captured")
            torch.cuda.synchronize()
            yield

    def as_triton_target(self) -> contextlib.AbstractContextManager[None]:
        return private.stand_in_driver(self.target) if self.index is None else contextlib.nullcontext()

    def lack_of_room(self, copies: int) -> str | None:
        """Why a timing worker with this many bytes of copies does not fit, or None."""
        if self.index is None:
            return None
        needed = copies + WORKER_BYTES
        if cuda.free_bytes() < needed:
            torch.cuda.empty_cache()
        free = cuda.free_bytes()
        return None if free >= needed else f"copies need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free"

    def is_crowded(self) -> bool:
        """Whether the caller is likely to want the memory that an idle timing worker holds."""
        return self.index is not None and cuda.free_bytes() < torch.cuda.mem_get_info(self.index)[1] / 2
