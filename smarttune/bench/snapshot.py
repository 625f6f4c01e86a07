"""Copies of a call's tensors, on which a search can go on after the call has returned."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from smarttune.bench.launch import map_leaves
from smarttune.bench.sandbox import PointerStandIn, Redirect
from smarttune.bench.tensors import Layout, has_memory, is_tensor, unwrap, view_like
from smarttune.core.threads import in_thread

# Every allocator aligns to this, and a copy keeps its original's offset from it.
_ALIGNMENT = 64


class Snapshot:
    """A copy of each block of a layout, queued on the caller's stream. It keeps none of the originals alive."""

    def __init__(self, layout: Layout, arguments: Mapping[str, Any], *, keeps_grad: bool = False) -> None:
        """With `keeps_grad`, a copy requires a gradient even if its original is no leaf."""
        self._keeps_grad = keeps_grad
        # For each original storage: the storage of its copy, and the byte at which the copy starts there.
        self._copies: dict[StorageWeakRef, tuple[torch.UntypedStorage, int]] = {}
        self._counterparts = WeakIdKeyDictionary()
        # A tensor made in inference mode could not be written by the search's thread.
        with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
            blocks = [self._copy_block(layout, index) for index in range(len(layout.blocks))]
            starts = [block.data_ptr() for block in blocks]
            for index, block in enumerate(blocks):
                for offset, target in layout.addresses_in(index):
                    block[offset : offset + 8].view(torch.int64).fill_(starts[target.region] + target.offset)
            for empty in layout.empties:
                self._counterparts[empty] = view_like(empty, None, requires_grad=self._requires_grad(empty))
            # A block that only an address leads to is found again through a live tensor, which also gives its dtype.
            self._views = [self.counterpart(unwrap(view)) for block in layout.blocks for _, view in block.views]

            def replace(leaf: Any, name: str) -> Any:
                if is_tensor(leaf):
                    copy = self.counterpart(unwrap(leaf))
                    return copy if isinstance(leaf, torch.Tensor) else PointerStandIn(leaf, copy)
                address = layout.as_address(leaf)
                return leaf if address is None else starts[address.region] + address.offset

            self.arguments = {name: map_leaves(value, replace, name) for name, value in arguments.items()}

    def counterpart(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same view of the copy, for any tensor whose memory was copied. Other tensors stand for themselves."""
        if tensor not in self._counterparts:
            copy = self._copies.get(StorageWeakRef(tensor.untyped_storage())) if has_memory(tensor) else None
            if copy is None:
                return tensor
            self._counterparts[tensor] = view_like(tensor, copy, requires_grad=self._requires_grad(tensor))
        return self._counterparts[tensor]

    def is_copy(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor has no memory but the snapshot's."""
        storages = {storage.data_ptr() for storage, _ in self._copies.values()}
        return not tensor.numel() or (has_memory(tensor) and tensor.untyped_storage().data_ptr() in storages)

    def redirecting(self) -> TorchFunctionMode:
        """A context in which this thread's torch operations on the originals go to the copies."""
        return Redirect(lambda tensor, operation: self.counterpart(tensor))

    def _requires_grad(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.requires_grad and (tensor.is_leaf or self._keeps_grad))

    def _copy_block(self, layout: Layout, index: int) -> torch.Tensor:
        block = layout.blocks[index]
        padding, is_pinned = block.start % _ALIGNMENT, block.device != layout.device
        room = _allocate(padding + block.size, block.device, is_pinned=is_pinned)
        if padding:
            room[:padding].zero_()
        copy = room[padding:].copy_(block.content())
        for storage in (unwrap(view).untyped_storage() for _, view in block.views):
            self._copies[StorageWeakRef(storage)] = room.untyped_storage(), padding + storage.data_ptr() - block.start
        return copy


def _allocate(size: int, device: torch.device, *, is_pinned: bool) -> torch.Tensor:
    """Inductor's CUDA graphs own all that the calling thread allocates during their warm-up, and let nothing stay."""
    if device.type != "cuda" or "torch._inductor.cudagraph_trees" not in sys.modules:
        return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=is_pinned)

    def allocate(stream: torch.cuda.Stream) -> torch.Tensor:
        with torch.cuda.stream(stream):
            return torch.empty(size, dtype=torch.uint8, device=device)

    return in_thread(allocate, torch.cuda.current_stream(device)).result()
