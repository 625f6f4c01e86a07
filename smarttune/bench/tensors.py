"""The caller's tensors as places in blocks of memory, including those that a kernel reaches by a bare address."""

import bisect
import contextlib
import gc
import types
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from smarttune.bench import driver
from smarttune.bench.launch import Address, Output, Pointer, Span, View, host_bytes, item_bytes, map_leaves
from smarttune.core.errors import InputError, UnsupportedError
from smarttune.torch_compat.objects import as_leaf_of_class

# An argument, or an item inside one, with its name.
Named = tuple[str, Any]
# User-space addresses lie in this range; sizes, indices and most seeds do not.
_ADDRESSES = (1 << 40, 1 << 48)
# Tables of addresses are short. Longer int64 tensors are taken for data.
_MAX_ADDRESSES = 1 << 16
_TRITON_FP8 = {
    "fp8e4nv": "float8_e4m3fn",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5": "float8_e5m2",
    "fp8e5b16": "float8_e5m2fnuz",
}
_TRITON_FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64", **_TRITON_FP8}
# Looking through all of a process's objects takes a tenth of a second, so what was found is remembered.
_owners: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


def is_tensor(value: object) -> bool:
    """Triton accepts any object with `data_ptr` and `dtype` as a pointer."""
    return isinstance(value, torch.Tensor) or (hasattr(value, "data_ptr") and hasattr(value, "dtype"))


def may_be_address(value: object) -> bool:
    return type(value) is int and _ADDRESSES[0] <= value < _ADDRESSES[1]


def unwrap(pointer: Any) -> torch.Tensor:
    """The argument itself if it is a torch tensor, or else a tensor over the memory from its `data_ptr()` on."""
    if isinstance(pointer, torch.Tensor):
        return pointer
    address = int(pointer.data_ptr() or 0)
    if not address:
        return torch.empty(0, dtype=torch.uint8, device="cuda" if torch.cuda.is_available() else "cpu")
    owner = _attribute_at(pointer, address, depth=2)
    if owner is None:
        owner = _owners.get(address)
    if owner is None or not _holds(owner, address):
        owners = (each for each in _live_tensors() if _holds(each, address))
        owner = max(owners, key=lambda each: (each.data_ptr() == address, each.numel()), default=None)
    if owner is None:
        return _device_allocation(pointer, address)
    _owners[address] = owner
    if owner.data_ptr() == address:
        return owner
    storage = owner.untyped_storage()
    return torch.empty(0, dtype=torch.uint8, device=owner.device).set_(storage)[address - storage.data_ptr() :]


def _live_tensors() -> list[torch.Tensor]:
    found = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    return [item for item in found if has_memory(item)]


def tensor_at(address: int, dtype: str, view: View, *, on_gpu: bool) -> torch.Tensor:
    """A tensor over memory that torch does not own."""
    if not view.size:
        return torch.empty(view.shape, dtype=getattr(torch, dtype), device="cuda" if on_gpu else "cpu")
    content = _device_bytes(address, view.size) if on_gpu else torch.from_numpy(host_bytes(address, view.size))
    return content.view(getattr(torch, dtype)).as_strided(view.shape, view.strides)


def _device_bytes(address: int, size: int) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def _attribute_at(value: object, address: int, depth: int) -> torch.Tensor | None:
    if isinstance(value, np.ndarray) and value.flags.c_contiguous and value.flags.writeable:
        value = torch.from_numpy(value.reshape(-1).view(np.uint8))
    if isinstance(value, torch.Tensor):
        return value if has_memory(value) and _holds(value, address) else None
    found = (_attribute_at(each, address, depth - 1) for each in getattr(value, "__dict__", {}).values() if depth)
    return next((each for each in found if each is not None), None)


def _device_allocation(pointer: object, address: int) -> torch.Tensor:
    """A tensor over GPU memory that a library other than torch has allocated."""
    if torch.cuda.is_available() and torch.version.hip is None:
        with contextlib.suppress(driver.DriverError), driver.current_context(torch.cuda.current_device()):
            start, size = driver.allocation_around(address)
            return _device_bytes(start, size)[address - start :]
    kind = type(pointer).__name__
    raise UnsupportedError(f"the memory behind a {kind} belongs to no tensor, so it cannot be copied: pass a tensor")


def _holds(tensor: torch.Tensor, address: int) -> bool:
    storage = tensor.untyped_storage()
    return bool(0 <= address - storage.data_ptr() < storage.nbytes())


def has_memory(tensor: torch.Tensor) -> bool:
    try:
        return tensor.layout == torch.strided and bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return False


def dtype_name(tensor: Any) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return _TRITON_FLOATS.get(name, name)


def span_bytes(tensor: torch.Tensor) -> int:
    """The number of bytes from a tensor's first element to the end of its last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size())


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def view_like(
    tensor: torch.Tensor, copy: tuple[torch.UntypedStorage, int] | None, *, requires_grad: bool
) -> torch.Tensor:
    """The same view, with the same class and attributes, of a copy of the tensor's storage.

    `copy` has the storage that holds the copy, and the byte at which it starts. It is None for an empty tensor.
    """
    if copy is None:
        view = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    else:
        start = copy[1] // tensor.element_size() + tensor.storage_offset()
        view = torch.empty(0, dtype=tensor.dtype, device=copy[0].device)
        view.set_(copy[0], start, tensor.shape, tensor.stride())
    leaf = as_leaf_of_class(view, type(tensor), requires_grad=requires_grad)
    vars(leaf).update(vars(tensor))
    return leaf


def named_tensors(arguments: Mapping[str, Any]) -> list[Named]:
    return [(name, leaf) for name, leaf in _leaves(arguments) if is_tensor(leaf)]


def _leaves(arguments: Mapping[str, Any]) -> list[Named]:
    found: list[Named] = []
    for name, value in arguments.items():
        map_leaves(value, lambda leaf, name: found.append((name, leaf)), name)
    return found


@dataclass
class Block:
    """A range of memory, made of the storages that overlap there. Nearly always that is one storage."""

    start: int
    end: int
    views: list[Named] = field(default_factory=list)

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(name for name, _ in self.views))

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def device(self) -> torch.device:
        return unwrap(self.views[0][1]).device

    @property
    def shown(self) -> Span:
        bases = [unwrap(view) for _, view in self.views]
        first = min(base.data_ptr() for base in bases)
        last = max(base.data_ptr() + span_bytes(base) for base in bases)
        return first - self.start, last - self.start

    def content(self) -> torch.Tensor:
        """All bytes as one tensor: the caller's own memory, unless several storages make up the block."""
        parts = [storage_bytes(unwrap(view)) for _, view in self.views]
        whole = next((part for part in parts if part.numel() == self.size), None)
        if whole is None:
            whole = torch.empty(self.size, dtype=torch.uint8, device=self.device)
            for part in parts:
                whole[part.data_ptr() - self.start :][: part.numel()] = part
        return whole


@dataclass(frozen=True)
class Workspace:
    """A region that a config's callbacks have enlarged or made, with room for the largest size so far."""

    name: str
    dtype: str
    size: int
    # Only arguments are compared. The caller never sees a tensor that a heuristic creates.
    is_argument: bool
    # It takes a copy of a tensor that a function returns.
    is_returned: bool = False


class Layout:
    """The blocks behind a launch's arguments, including those that it reaches through stored addresses."""

    def __init__(self, arguments: Mapping[str, Any], *, reads_tables: bool = True) -> None:
        """Reading tensors that may be tables of addresses means waiting for the GPU."""
        self._reads_tables = reads_tables
        views = named_tensors(arguments)
        for name, view in views:
            tensor = unwrap(view)
            if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
                raise InputError(f"argument {name} must be a dense CPU or CUDA tensor, got one on {tensor.device}")
        self.device = launch_device(views)
        scalars = [(name, leaf) for name, leaf in _leaves(arguments) if type(leaf) is int]
        # For each word in an int64 tensor that looks like an address: the word's own address, and its value.
        self._tables: list[tuple[int, int]] = []
        self.blocks = _merge(views + self._reached_by_address(views, scalars))
        self._starts = [block.start for block in self.blocks]
        # Tensors without memory, which a hook may yet resize.
        self.empties = [unwrap(view) for _, view in views if self.block_of(unwrap(view)) is None]
        # By the index of their region, which for a new one lies beyond the blocks.
        self.workspaces: dict[int, Workspace] = {}

    def make_room(self, index: int | None, workspace: Workspace) -> int:
        """Enlarge a region, or add one if `index` is None. Returns the region's index."""
        if index is None:
            added = {each.name: at for at, each in self.workspaces.items() if at >= len(self.blocks)}
            index = added.get(workspace.name, len(self.blocks) + len(added))
        if index not in self.workspaces or self.workspaces[index].size < workspace.size:
            self.workspaces[index] = workspace
        return index

    def block_of(self, tensor: torch.Tensor) -> int | None:
        """The index of the block that holds a tensor's storage."""
        start = tensor.untyped_storage().data_ptr() if has_memory(tensor) else -1
        index = bisect.bisect_right(self._starts, start) - 1
        return index if index >= 0 and start < self.blocks[index].end else None

    def locate(self, address: int) -> Address | None:
        index = bisect.bisect_right(self._starts, address) - 1
        if index < 0 or address > self.blocks[index].end:
            return None
        return Address(index, address - self.blocks[index].start)

    def as_address(self, value: Any) -> Address | None:
        return self.locate(value) if may_be_address(value) else None

    def holds_addresses(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the kernel reaches some block through an integer."""
        in_tables = any(self.locate(held) for _, held in self._tables)
        return in_tables or any(self.as_address(leaf) for _, leaf in _leaves(arguments))

    def pointer(self, tensor: Any) -> Pointer:
        place = self.locate(tensor.data_ptr() or 0)
        return Pointer(place.region if place else None, place.offset if place else 0, dtype_name(tensor))

    def view_pointer(self, tensor: Any) -> Pointer:
        """A pointer from which the tensor itself can be made again."""
        base = unwrap(tensor)
        view = View(tuple(base.shape), tuple(base.stride()), span_bytes(base), on_host=not base.is_cuda)
        return replace(self.pointer(tensor), view=view)

    def addresses_in(self, index: int) -> tuple[tuple[int, Address], ...]:
        block = self.blocks[index]
        inside = ((at - block.start, self.locate(held)) for at, held in self._tables if block.start <= at < block.end)
        return tuple((offset, target) for offset, target in inside if target is not None)

    def outputs(self, index: int) -> list[Output]:
        """The parts of a block to compare. With one dtype that is all of it, so that writes around its views count."""
        block = self.blocks[index]
        dtype, *others = {dtype_name(view) for _, view in block.views}
        if others:
            return [self.output(name, view) for name, view in block.views if unwrap(view).numel()]
        return [Output(block.name, Pointer(index, 0, dtype), block.size // item_bytes(dtype))]

    def output(self, name: str, view: Any) -> Output:
        return Output(name, self.pointer(view), span_bytes(unwrap(view)) // item_bytes(dtype_name(view)))

    def _reached_by_address(self, views: list[Named], scalars: list[Named]) -> list[Named]:
        """The tensors that integers point to, as in a grouped kernel's tables of `data_ptr()`s."""
        wanted = [(name, value) for name, value in scalars if may_be_address(value)]
        unread = list(views)
        reached = {}
        live = None
        while unread or wanted:
            for name, view in unread if self._reads_tables else ():
                table = _possible_addresses(unwrap(view))
                self._tables += table
                wanted += [(f"{name}[{index}]", held) for index, (_, held) in enumerate(table)]
            if wanted and live is None:
                live = _merge([("", tensor) for tensor in _live_tensors() if tensor.device == self.device])
            unread = []
            starts = [block.start for block in live or ()]
            for name, address in wanted:
                at = bisect.bisect_right(starts, address) - 1
                if live and at >= 0 and address < live[at].end and at not in reached:
                    tensors = [tensor for _, tensor in live[at].views]
                    tensor = max(tensors, key=lambda tensor: (tensor.data_ptr() == address, span_bytes(tensor)))
                    reached[at] = (f"the tensor at {name}", tensor)
                    unread.append(reached[at])
            wanted = []
        return list(reached.values())


def launch_device(views: list[Named]) -> torch.device:
    views = [(name, unwrap(view)) for name, view in views]
    gpus = {view.device: name for name, view in views if view.device.type == "cuda"}
    if not gpus:
        on_gpu = torch.cuda.is_available() and all(view.is_pinned() for _, view in views)
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    if len(gpus) > 1:
        places = ", ".join(f"{name} is on {device}" for device, name in gpus.items())
        raise InputError(f"all tensors must be on one GPU, but {places}")
    device, other = gpus.popitem()
    for name, view in views:
        if view.device.type == "cpu" and view.numel() and not view.is_pinned():
            raise InputError(f"argument {name} is on the CPU and {other} on {device}: move {name} there, or pin it")
    return device


def _merge(views: list[Named]) -> list[Block]:
    blocks: list[Block] = []
    for name, view in sorted(views, key=lambda named: unwrap(named[1]).untyped_storage().data_ptr()):
        storage = unwrap(view).untyped_storage()
        start = storage.data_ptr()
        end = storage.data_ptr() + storage.nbytes()
        if start == end:
            continue
        if not blocks or start >= blocks[-1].end:
            blocks.append(Block(start, end))
        blocks[-1].end = max(blocks[-1].end, end)
        blocks[-1].views.append((name, view))
    return blocks


def _possible_addresses(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Where an int64 tensor holds what may be an address, and that address."""
    if tensor.dtype not in (torch.int64, torch.uint64) or not 0 < span_bytes(tensor) <= 8 * _MAX_ADDRESSES:
        return []
    start = tensor.storage_offset() * 8
    words = storage_bytes(tensor)[start : start + span_bytes(tensor)].to("cpu", copy=True).numpy().view("int64")
    places = ((words >= _ADDRESSES[0]) & (words < _ADDRESSES[1])).nonzero()[0]
    return [(tensor.data_ptr() + 8 * int(place), int(words[place])) for place in places]
