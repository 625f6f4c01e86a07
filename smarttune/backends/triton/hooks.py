"""Running a config's hooks, which are closures and may write to tensors, in the caller's process on copies."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from smarttune.backends.triton import private
from smarttune.backends.triton.launch import Source, map_leaves
from smarttune.backends.triton.staging import Stage
from smarttune.backends.triton.tensors import Layout, is_tensor, storage_bytes, unwrap

_ALIGNMENT = 512
_CHUNK_BYTES = 1 << 26


class Sandbox:
    """Copies of a layout's blocks. What a hook writes to them becomes a patch for the timing worker's copies."""

    def __init__(self, layout: Layout, stage: Stage) -> None:
        self._layout, self._stage = layout, stage
        self._originals = [block.content() for block in layout.blocks]
        self._copies = [
            _aligned_copy(content, block.start) for content, block in zip(self._originals, layout.blocks, strict=True)
        ]
        self._last_patches: dict[int, tuple[Any, Source]] = {}
        self._origins: dict[int, int] = {
            copy.untyped_storage().data_ptr(): index for index, copy in enumerate(self._copies)
        }

    def arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        self._refresh()
        return {name: map_leaves(value, self._view_of_copy, name) for name, value in arguments.items()}

    def is_beside_originals(self) -> bool:
        return all(copy.device == each.device for copy, each in zip(self._copies, self._originals, strict=True))

    @contextlib.contextmanager
    def as_backup(self) -> Iterator[None]:
        """The originals may be written to meanwhile."""
        self._refresh()
        try:
            yield
        finally:
            if self._layout.device.type == "cuda":
                torch.cuda.synchronize()
            for block, copy in zip(self._layout.blocks, self._copies, strict=True):
                for part in (storage_bytes(unwrap(view)) for _, view in block.views):
                    part.copy_(copy[part.data_ptr() - block.start :][: part.numel()])

    def original_address(self, tensor: Any) -> int:
        index = self._origins.get(unwrap(tensor).untyped_storage().data_ptr())
        shift = 0 if index is None else self._layout.blocks[index].start - self._copies[index].data_ptr()
        return int(tensor.data_ptr() + shift)

    def patches(self) -> tuple[tuple[int, Source], ...]:
        found = []
        for index, copy in enumerate(self._copies):
            if _equal(copy, self._originals[index]):
                continue
            # Most hooks write the same for every config.
            if index not in self._last_patches or not _equal(copy, self._last_patches[index][0]):
                self._last_patches[index] = _aligned_copy(copy, 0), self._stage.write(copy)
            found.append((index, self._last_patches[index][1]))
        return tuple(found)

    def _refresh(self) -> None:
        for copy, original in zip(self._copies, self._originals, strict=True):
            copy.copy_(original)

    def _view_of_copy(self, leaf: Any, name: str) -> Any:
        if not is_tensor(leaf):
            return leaf
        base, pointer = unwrap(leaf), self._layout.pointer(leaf)
        if pointer.region is None:
            return leaf
        copy = self._copies[pointer.region]
        offset = (copy.storage_offset() + pointer.offset) // base.element_size()
        view = torch.empty(0, dtype=base.dtype, device=copy.device)
        view.set_(copy.untyped_storage(), offset, base.shape, base.stride())
        return view if base is leaf else private.TensorWrapper(view, leaf.dtype)


def _aligned_copy(content: Any, like: int) -> Any:
    try:
        room = torch.empty(content.numel() + _ALIGNMENT, dtype=torch.uint8, device=content.device)
    except torch.OutOfMemoryError:
        room = torch.empty(content.numel() + _ALIGNMENT, dtype=torch.uint8)
    return room[(like - room.data_ptr()) % _ALIGNMENT :][: content.numel()].copy_(content)


def _equal(first: Any, second: Any) -> bool:
    pairs = zip(first.split(_CHUNK_BYTES), second.split(_CHUNK_BYTES), strict=True)
    return all(torch.equal(ours, theirs.to(ours.device)) for ours, theirs in pairs)
