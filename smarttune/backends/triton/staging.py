"""Handing tensors' bytes to the timing worker."""

import contextlib
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from smarttune.backends.triton import runtime
from smarttune.backends.triton.launch import DeviceSource, Expectation, FileSource, Region, Source
from smarttune.backends.triton.tensors import Layout, span_bytes, unwrap

_CHUNK_BYTES = 1 << 28


class Stage:
    """Keeps what it hands out alive until `close`."""

    def __init__(self, folder: Callable[[], Path]) -> None:
        self._folder = folder
        self._files: list[Path] = []
        self._held: list[Any] = []

    def regions(self, layout: Layout, *, in_place: bool) -> tuple[Region, ...]:
        return tuple(
            Region(
                block.name,
                block.size,
                block.start,
                DeviceSource(block.start) if in_place else self.share(block.content(), in_place=False),
                block.shown,
                on_host=block.device != layout.device,
                addresses=layout.addresses_in(index),
            )
            for index, block in enumerate(layout.blocks)
        )

    def expectations(
        self, layout: Layout, expected: Mapping[str, tuple[Any, Any]], *, in_place: bool
    ) -> tuple[Expectation, ...]:
        """`expected` maps a name to the argument and the values that it must hold."""
        found = []
        for name, (argument, values) in expected.items():
            view, values = unwrap(argument), values.detach().resolve_conj().resolve_neg()
            if view.numel() == 0:
                continue
            output, mask = layout.output(name, argument), None
            if not (view.is_contiguous() and values.is_contiguous() and values.dtype == view.dtype):
                values, mask = _laid_out_like(view, values, "cpu" if in_place else values.device)
            values = values.reshape(-1).view(torch.uint8)
            if mask is not None:
                mask = self.share(mask.repeat_interleave(output.count // mask.numel()), in_place=in_place)
            found.append(Expectation(output, self.share(values, in_place=in_place), mask))
        return tuple(found)

    def share(self, content: Any, *, in_place: bool) -> Source:
        if content.is_cuda:
            torch.cuda.synchronize(content.device)
            # Expandable segments and cudaMallocAsync give memory that has no IPC handle.
            with contextlib.suppress(runtime.DriverError), runtime.current_context(content.device.index):
                handle, offset = (b"", 0) if in_place else runtime.export_memory(content.data_ptr())
                self._held.append(content)
                return DeviceSource(content.data_ptr(), handle, offset)
        return self.write(content)

    def write(self, content: Any) -> FileSource:
        path = self._folder() / uuid.uuid4().hex
        self._files.append(path)
        with path.open("wb") as file:
            for chunk in content.split(_CHUNK_BYTES):
                file.write(chunk.cpu().numpy().data)
        return FileSource(str(path))

    def close(self) -> None:
        self._held.clear()
        for path in self._files:
            path.unlink(missing_ok=True)


def _laid_out_like(view: Any, values: Any, device: Any) -> tuple[Any, Any]:
    """The values at the view's strides, and a mask of its elements if it has gaps."""
    count = span_bytes(view) // view.element_size()
    # Along a broadcast dimension there is one element.
    single = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in view.stride())
    shape = view[single].shape
    laid_out = torch.zeros(count, dtype=view.dtype, device=device)
    laid_out.as_strided(shape, view.stride()).copy_(values[single])
    if shape.numel() == count:
        return laid_out, None
    mask = torch.zeros(count, dtype=torch.uint8, device=device)
    mask.as_strided(shape, view.stride()).fill_(1)
    return laid_out, mask
