"""Copies in the caller's process: a sandbox for a config's hooks and grid, and a snapshot that outlasts a call."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from smarttune.bench.launch import FileSource, Pointer, map_leaves
from smarttune.bench.planning import CHUNK_BYTES, Staging
from smarttune.bench.tensors import (
    Layout,
    Workspace,
    dtype_name,
    has_memory,
    is_tensor,
    span_bytes,
    storage_bytes,
    unwrap,
    view_like,
)
from smarttune.core.threads import in_thread
from smarttune.torch_compat.dynamo import may_use_cuda_graphs
from smarttune.torch_compat.objects import VERSION_COUNTER, map_tensors, without_torch_functions

_ALIGNMENT = 512
# These operations describe a tensor without giving access to its memory, so they need no copy.
METADATA = {
    *("size", "stride", "numel", "nelement", "dim", "element_size", "is_contiguous", "storage_offset", "get_device"),
    *("is_floating_point", "is_pinned", "__len__", "__hash__", "shape", "dtype", "device", "ndim", "is_cuda", "layout"),
    *("requires_grad", "itemsize", "nbytes", VERSION_COUNTER, "is_leaf", "grad_fn"),
}
# A callback may take a small tensor's address to write to it without torch, so it gets the copy's. A larger tensor's
# address is assumed to be wanted only for its alignment, which is not worth a copy.
_MAX_TABLE_BYTES = 1 << 20
# Every allocator aligns to this, and a copy keeps its original's offset from it.
_SNAPSHOT_ALIGNMENT = 64
# A snapshot's bytes, by the address and the size of their originals.
SnapshotBlocks = dict[tuple[int, int], torch.Tensor]


class Sandbox:
    """Copies of a layout's blocks, each made when it is first needed.

    What a config's callbacks write to them becomes a patch for the timing worker's copies.
    """

    def __init__(
        self, layout: Layout, staging: Staging, counterpart: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> None:
        """If the layout is that of a snapshot, `counterpart` leads there from the caller's own tensors."""
        self._layout = layout
        self._staging = staging
        self._counterpart = counterpart
        self._copies: dict[int, torch.Tensor] = {}
        self._last_patches: dict[int, tuple[torch.Tensor, FileSource]] = {}
        # For the current config: the blocks in use, and each original tensor with its stand-in, by the original's id.
        self._used: set[int] = set()
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # Also for that config: the bytes that its tensors need in each block, and the regions that it has made.
        self._sizes: dict[int, int] = {}
        self._made: dict[int, tuple[int, FileSource]] = {}
        # Whether some callback has reached an original, as through a closure.
        self.has_redirected = False

    def begin(self) -> None:
        """Forget what the last config's callbacks have done."""
        for index in self._used:
            if self._has_grown(index):
                del self._copies[index]
        self._used = set()
        self._stand_ins = {}
        self._sizes = {}
        self._made = {}

    def arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: map_leaves(value, self._stand_in_leaf, name) for name, value in arguments.items()}

    def redirecting(self) -> TorchFunctionMode:
        """A context in which this thread's torch operations on the originals go to the copies."""
        return Redirect(self._redirect)

    def current(self, leaf: Any) -> Any:
        """The tensor's stand-in, which a callback may have resized, or the tensor itself if it has none."""
        return self._stand_ins.get(id(leaf), (leaf, leaf))[1]

    def original_address(self, address: int) -> int:
        for index in self._used:
            if 0 <= address - self._copies[index].data_ptr() <= self._layout.blocks[index].size:
                return int(self._layout.blocks[index].start + address - self._copies[index].data_ptr())
        return address

    def pointer(self, tensor: Any, name: str, *, is_argument: bool) -> Pointer:
        """The tensor's place among the timing worker's copies, which get room for whatever a callback has grown."""
        view = unwrap(tensor)
        dtype = dtype_name(tensor)
        layout = self._layout
        storage = view.untyped_storage()
        for index in self._used:
            if self._copies[index].untyped_storage().data_ptr() == storage.data_ptr() and view.numel():
                offset = view.data_ptr() - self._copies[index].data_ptr()
                self._sizes[index] = max(self._sizes.get(index, 0), offset + span_bytes(view))
                if self._sizes[index] > layout.blocks[index].size:
                    layout.make_room(index, Workspace(name, dtype, self._sizes[index], is_argument=True))
                return Pointer(index, offset, dtype)
        if not view.numel() or layout.block_of(view) is not None:
            return layout.pointer(tensor)
        if storage.data_ptr() not in self._made:
            index = layout.make_room(None, Workspace(name, dtype, storage.nbytes(), is_argument))
            self._made[storage.data_ptr()] = index, self._staging.write(storage_bytes(view))
        return Pointer(self._made[storage.data_ptr()][0], view.data_ptr() - storage.data_ptr(), dtype)

    def patches(self) -> dict[int, FileSource]:
        """The regions that the callbacks have changed, once `pointer` has seen all tensors of the launch."""
        found = dict(self._made.values())
        sizes = self._sizes
        for index in self._used:
            copy = self._copies[index]
            block = self._layout.blocks[index]
            if sizes.get(index, 0) > block.size:
                found[index] = self._staging.write(storage_bytes(copy)[copy.storage_offset() :][: sizes[index]])
            elif not _equal(copy, block.content()):
                # Most hooks write the same for every config.
                if index not in self._last_patches or not _equal(copy, self._last_patches[index][0]):
                    self._last_patches[index] = _aligned_copy(copy, 0), self._staging.write(copy)
                found[index] = self._last_patches[index][1]
        return found

    def is_beside_originals(self) -> bool:
        return all(self._copy(index).device == block.device for index, block in enumerate(self._layout.blocks))

    @contextlib.contextmanager
    def as_backup(self) -> Iterator[None]:
        """Let the originals be written to, and restore them from the copies afterwards."""
        copies = [self._copy(index) for index in range(len(self._layout.blocks))]
        try:
            yield
        finally:
            if self._layout.device.type == "cuda":
                torch.cuda.synchronize()
            for block, copy in zip(self._layout.blocks, copies, strict=True):
                for part in (storage_bytes(unwrap(view)) for _, view in block.views):
                    start = part.data_ptr() - block.start
                    if 0 <= start <= block.size - part.numel():  # Unless a hook has resized it.
                        part.copy_(copy[start:][: part.numel()])

    def _copy(self, index: int) -> torch.Tensor:
        if index not in self._used:
            block = self._layout.blocks[index]
            if index in self._copies:
                self._copies[index].copy_(block.content())
            else:
                self._copies[index] = _aligned_copy(block.content(), block.start)
            self._used.add(index)
        return self._copies[index]

    def _has_grown(self, index: int) -> bool:
        copy = self._copies[index]
        storage = copy.untyped_storage().data_ptr()
        end = copy.data_ptr() + copy.numel()
        views = (view for _, view in self._stand_ins.values() if view.untyped_storage().data_ptr() == storage)
        return any(view.data_ptr() + span_bytes(view) > end for view in views)

    def _stand_in_leaf(self, leaf: object, name: str) -> object:
        if not is_tensor(leaf):
            return leaf
        stand_in = self._stand_in(unwrap(leaf))
        return stand_in if isinstance(leaf, torch.Tensor) else PointerStandIn(leaf, stand_in)

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of the copy, of the tensor's own class and with its attributes."""
        if id(tensor) not in self._stand_ins:
            index = self._layout.block_of(tensor)
            place = None
            if index is not None:
                copy = self._copy(index)
                offset = tensor.untyped_storage().data_ptr() - self._layout.blocks[index].start
                place = copy.untyped_storage(), copy.storage_offset() + offset
            stand_in = view_like(tensor, place, requires_grad=tensor.requires_grad and tensor.is_leaf)
            self._stand_ins[id(tensor)] = tensor, stand_in
        return self._stand_ins[id(tensor)][1]

    def _redirect(self, tensor: torch.Tensor, operation: str) -> torch.Tensor:
        tensor = self._counterpart(tensor) if self._counterpart else tensor
        if operation in METADATA or id(tensor) in self._stand_ins:
            self.has_redirected |= operation not in METADATA
            return self.current(tensor)
        index = self._layout.block_of(tensor)
        if index is None and not any(tensor is each for each in self._layout.empties):
            return tensor
        is_large = index is not None and self._layout.blocks[index].size > _MAX_TABLE_BYTES
        if operation == "data_ptr" and is_large and index not in self._used:
            return tensor
        self.has_redirected = True
        return self._stand_in(tensor)


class Redirect(TorchFunctionMode):  # type: ignore[misc]
    """A torch function mode that replaces every tensor argument of an operation."""

    def __init__(self, redirect: Callable[[torch.Tensor, str], torch.Tensor]) -> None:
        super().__init__()
        self._redirect = redirect

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        # Reading an attribute arrives as the `__get__` of its descriptor.
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        args, kwargs = map_tensors(lambda tensor: self._redirect(tensor, name), (args, kwargs or {}))
        if name not in ("resize_", "resize_as_"):
            return function(*args, **kwargs)
        # Whatever the new memory happens to hold would look like a difference between configs.
        size = args[0].untyped_storage().nbytes()
        result = function(*args, **kwargs)
        storage_bytes(args[0])[size:].zero_()
        return result


class PointerStandIn:
    """A stand-in for a pointer argument that is not a tensor, with the original's attributes and the copy's memory."""

    def __init__(self, original: Any, tensor: torch.Tensor) -> None:
        self._original = original
        self.base = tensor
        self.dtype = original.dtype

    def data_ptr(self) -> int:
        return int(self.base.data_ptr())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base if hasattr(torch.Tensor, name) else self._original, name)


def _aligned_copy(content: torch.Tensor, like: int) -> torch.Tensor:
    try:
        room = torch.zeros(content.numel() + _ALIGNMENT, dtype=torch.uint8, device=content.device)
    except torch.OutOfMemoryError:
        room = torch.zeros(content.numel() + _ALIGNMENT, dtype=torch.uint8)
    return room[(like - room.data_ptr()) % _ALIGNMENT :][: content.numel()].copy_(content)


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    pairs = zip(first.split(CHUNK_BYTES), second.split(CHUNK_BYTES), strict=True)
    return all(torch.equal(ours, theirs.to(ours.device)) for ours, theirs in pairs)


def equal_blocks(layout: Layout, earlier: Iterable[tuple[tuple[int, int], torch.Tensor]]) -> SnapshotBlocks:
    """The blocks of earlier snapshots that still equal the layout's, as a model's weights do at each shape."""
    blocks = {(each.start, each.size): each for at, each in enumerate(layout.blocks) if not layout.addresses_in(at)}
    with torch.no_grad(), without_torch_functions():
        return {place: copy for place, copy in earlier if place in blocks and _equal(copy, blocks[place].content())}


class Snapshot:
    """A copy of each block of a layout, queued on the caller's stream. It keeps none of the originals alive."""

    def __init__(
        self,
        layout: Layout,
        arguments: Mapping[str, Any],
        shared: SnapshotBlocks | None = None,
        *,
        keeps_grad: bool = False,
    ) -> None:
        """The `shared` blocks are not copied again. With `keeps_grad`, a copy of no leaf requires a gradient too."""
        self.blocks = dict(shared or {})
        self._keeps_grad = keeps_grad
        # For each original storage: the storage of its copy, and the byte at which the copy starts there.
        self._copies: dict[StorageWeakRef, tuple[torch.UntypedStorage, int]] = {}
        self._counterparts = WeakIdKeyDictionary()
        # A tensor made in inference mode could not be written by the search's thread.
        with torch.inference_mode(False), torch.no_grad(), without_torch_functions():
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
        padding = block.start % _SNAPSHOT_ALIGNMENT
        is_pinned = block.device != layout.device
        if (copy := self.blocks.get((block.start, block.size))) is None:
            room = _allocate(padding + block.size, block.device, is_pinned=is_pinned)
            if padding:
                room[:padding].zero_()
            copy = self.blocks[block.start, block.size] = room[padding:].copy_(block.content())
        for storage in (unwrap(view).untyped_storage() for _, view in block.views):
            self._copies[StorageWeakRef(storage)] = copy.untyped_storage(), padding + storage.data_ptr() - block.start
        return copy


def _allocate(size: int, device: torch.device, *, is_pinned: bool) -> torch.Tensor:
    """Memory that may outlast the call.

    While Inductor's CUDA graphs warm up, they own all that the calling thread allocates, so another thread does it.
    """
    if device.type != "cuda" or not may_use_cuda_graphs():
        return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=is_pinned)

    def allocate(stream: torch.cuda.Stream) -> torch.Tensor:
        with torch.cuda.stream(stream):
            return torch.empty(size, dtype=torch.uint8, device=device)

    return in_thread(allocate, torch.cuda.current_stream(device)).result()
