"""Handing tensors' bytes to the timing worker."""

import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from smarttune.bench import driver
from smarttune.bench.launch import DeviceSource, FileSource, Source

_CHUNK_BYTES = 1 << 26


class Stage:
    """Keeps what it hands out alive until `close`."""

    def __init__(self, folder: Callable[[], Path]) -> None:
        self._folder = folder
        self._files: list[Path] = []
        self._held: list[Any] = []

    def share(self, content: Any, *, in_place: bool) -> Source:
        if content.is_cuda:
            torch.cuda.synchronize(content.device)
            # Expandable segments and cudaMallocAsync give memory that has no IPC handle.
            with contextlib.suppress(driver.DriverError), driver.current_context(content.device.index):
                handle, offset = (b"", 0) if in_place else driver.export_memory(content.data_ptr())
                self._held.append(content)
                return DeviceSource(content.data_ptr(), handle, offset)
        return self.write(content)

    def write(self, content: Any) -> FileSource:
        path = self._folder() / uuid.uuid4().hex
        self._files.append(path)
        with path.open("wb") as file:
            for chunk in content.split(_CHUNK_BYTES):
                # A tensor that numpy has seen can never be resized again, so numpy gets a copy.
                file.write(chunk.to("cpu", copy=True).numpy().data)
        return FileSource(str(path), content.numel())

    def close(self) -> None:
        self._held.clear()
        for path in self._files:
            path.unlink(missing_ok=True)
