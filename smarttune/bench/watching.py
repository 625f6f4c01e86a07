"""Watching the torch operations of a user's function during a checked call: what they touch, and how they round."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from smarttune.bench.compare import coarsest
from smarttune.bench.launch import POISON, OutOfBounds
from smarttune.bench.roundings import Computed, Found, Origin, Roundings
from smarttune.bench.runner import GUARD_BYTES
from smarttune.bench.tensors import dtype_name, has_memory, span_bytes, storage_bytes
from smarttune.core.backend import Binary
from smarttune.torch_compat.objects import READ_SCALAR, TO_COPY, OperatorMode, is_wrapper, tensors_in, written_arguments

# These operations move or select values. They round only if they also narrow them.
_MOVING = {
    *(TO_COPY, "to", "copy", "clone", "contiguous", "cat", "stack", "repeat", "constant_pad_nd", "flip", "roll"),
    *("index", "index_select", "gather", "embedding", "where", "masked_fill", "tril", "triu", "abs", "neg", "relu"),
    *("max", "min", "amax", "amin", "maximum", "minimum", "sort", "topk"),
}
# These take at most a shape from their arguments.
_CONSTANT = ("zero", "ones", "full", "new_zeros", "new_ones", "new_full", "rand", "arange", "scalar_tensor")
# Tensor cores may compute these, in less precision than the result has.
_PRODUCTS = ("mm", "matmul", "linear", "conv", "attention")
_ALLOCATING = ("empty", "zeros", "ones", "full", "new_", "clone")
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# The attribute in which a storage keeps the size that it had before its guard bytes were added.
_SIZE = "_smarttune_size"
# The attribute of a storage that `torch.empty` has made for floats, and that only kernels have written since.
_IS_SCRATCH = "_smarttune_is_scratch"


class TorchRoundings(Roundings):
    """The record of one call of a function."""

    def note_operation(
        self, name: str, given: Sequence[torch.Tensor], results: Sequence[torch.Tensor], *, writes: bool
    ) -> None:
        """`name` has a namespace unless it is ATen's. `results` has the tensors that it changes or returns."""
        name = name.removesuffix("_")
        sources = list(map(self._origin, given))
        if name == READ_SCALAR:
            self.read_by_host += sources
        if "empty" in name or name.startswith(("resize", "set")):
            return
        memories = set(map(_memory, given))
        made = [each for each in results if writes or _memory(each) not in memories]
        if name.startswith(_CONSTANT):
            given = ()
            sources = []
        elif name == "copy":
            given = given[1:]
            sources = sources[1:]
        types = _rounded_to(name, given, made) if made else set()
        if all(each.numel() == 1 for each in given) and all(isinstance(each, Found) for each in sources):
            types = set()  # Every config rounds a scalar argument alike.
        for tensor in made:
            earlier = self.origin_of(_memory(tensor))
            self._note_result(tensor, types, sources if earlier is None else [*sources, earlier])

    def note_launch(self, binary: Binary, tensors: Sequence[torch.Tensor]) -> None:
        self.note_kernel(binary, [(_memory(each), _found(each)) for each in tensors])

    def note_returned(self, tensor: torch.Tensor, address: int) -> None:
        """The function has returned the tensor, and it was copied to that address."""
        self.note(address, address, self._origin(tensor))

    def _note_result(self, tensor: torch.Tensor, types: set[str], sources: list[Origin]) -> None:
        self.note(_memory(tensor), _found(tensor).address, Computed(lambda: (types, sources)))

    def _origin(self, tensor: torch.Tensor) -> Origin:
        return self.origin_of(_memory(tensor)) or _found(tensor)


def _memory(tensor: torch.Tensor) -> Any:
    return StorageWeakRef(tensor.untyped_storage()) if has_memory(tensor) else None


def _found(tensor: torch.Tensor) -> Found:
    return Found(tensor.data_ptr() if has_memory(tensor) else 0, dtype_name(tensor))


def _rounded_to(name: str, given: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> set[str]:
    floats = [each for each in given if each.is_floating_point()]
    types = set()
    for result in results:
        is_narrower = any(each.dtype != result.dtype and each.itemsize >= result.itemsize for each in floats)
        if is_narrower or (name not in _MOVING and result.is_floating_point() and result.itemsize > 1):
            types.add(dtype_name(result))
    if "::" in name or any(word in name for word in _PRODUCTS):
        types |= {"bfloat16" if each.itemsize == 1 else dtype_name(each) for each in floats}
        may_use_tf32 = "conv" in name or torch.backends.cuda.matmul.fp32_precision == "tf32"
        if may_use_tf32 and any(each.is_cuda and each.dtype == torch.float32 for each in floats):
            types.add("float16")
    return types


class TensorUse(NamedTuple):
    """A tensor that a kernel gets, and what the kernel may do with it."""

    tensor: torch.Tensor
    name: str
    reads: bool
    writes: bool


class OperatorWatch(OperatorMode):
    """A mode that gives a function's own allocations what the copies of its arguments have.

    They get guard bytes. And `torch.empty` gives poison, since the allocator would hand out the memory that holds the
    previous config's right answer. Integers get zeros, which are safe as indices.
    """

    def __init__(
        self, device: torch.device, on_host_read: Callable[[], None], on_operator: Callable[[str], None]
    ) -> None:
        """`on_operator` gets the name of each operator that is not ATen's."""
        super().__init__()
        self._device = device
        self._on_host_read = on_host_read
        self._on_operator = on_operator
        self.written: set[int] = set()
        self.precision = "float64"
        self.reads_on_host = False
        self.roundings = TorchRoundings()
        self._allocated: set[StorageWeakRef] = set()
        # The bytes that kernels have had so far, as the first address and the end.
        self._used: set[tuple[int, int]] = set()
        # For each tensor that a kernel has had: whether its guard was hit, still on the device.
        self._overruns: list[tuple[str, torch.Tensor]] = []

    def run_operator(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if "::" in name:
            self._on_operator(name)
        if self._waits_for_device(operator, name, args, kwargs):
            self.reads_on_host = True
            self._on_host_read()
        changed = _tensors(written_arguments(operator, args, kwargs))
        for tensor in changed:
            self.written.add(tensor.data_ptr())
            vars(tensor.untyped_storage()).pop(_IS_SCRATCH, None)
            if name.startswith("resize"):
                vars(tensor.untyped_storage()).pop(_SIZE, None)
        result = operator(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        given = {StorageWeakRef(tensor.untyped_storage()) for tensor in inputs}
        for tensor in _tensors(result):
            self._allocated |= {StorageWeakRef(tensor.untyped_storage())} - given
            self.precision = coarsest(self.precision, dtype_name(tensor))
            if name.startswith(_ALLOCATING) and tensor.device == self._device:
                _prepare(tensor, is_empty="empty" in name)
        self.roundings.note_operation(name, inputs, changed or _tensors(result), writes=bool(changed))
        return result

    @contextlib.contextmanager
    def around_launch(self, uses: Sequence[TensorUse]) -> Iterator[None]:
        """Poison a buffer that a library has kept from an earlier call, and look at the guards after the launch."""
        spans = [(use.tensor.data_ptr(), use.tensor.data_ptr() + span_bytes(use.tensor)) for use in uses]
        self._used |= {span for span, use in zip(spans, uses, strict=True) if use.reads}
        for (start, end), (tensor, _, _, writes) in zip(spans, uses, strict=True):
            is_kept = getattr(tensor.untyped_storage(), _IS_SCRATCH, False) and not self.has_allocated(tensor)
            if is_kept and writes and tensor.is_contiguous() and not any(start < b and a < end for a, b in self._used):
                tensor.detach().view(-1).view(torch.uint8).fill_(POISON)
            self._used.add((start, end))
        yield
        for tensor, name, _, writes in uses:
            if not writes:
                continue
            self.written.add(tensor.data_ptr())
            size = getattr(tensor.untyped_storage(), _SIZE, 0)
            if size and tensor.storage_offset() * tensor.element_size() + span_bytes(tensor) <= size:
                self._overruns.append((name, (storage_bytes(tensor)[size:] != POISON).any()))

    def has_allocated(self, tensor: torch.Tensor) -> bool:
        return has_memory(tensor) and StorageWeakRef(tensor.untyped_storage()) in self._allocated

    def has_survivors(self) -> bool:
        """Whether something still holds a tensor that the call has allocated."""
        if not all(storage.expired() for storage in self._allocated):
            gc.collect()
        return not all(storage.expired() for storage in self._allocated)

    def raise_overruns(self) -> None:
        for name, is_hit in self._overruns:
            if is_hit:
                raise OutOfBounds(f"past the end of {name}")

    def _waits_for_device(self, operator: Any, name: str, args: Any, kwargs: Any) -> bool:
        def is_on_device(value: Any) -> bool:
            return any(tensor.device == self._device for tensor in _tensors(value))

        if name in (TO_COPY, "to", "copy_"):
            source = args[1] if name == "copy_" else args[0]
            target = args[0].device if name == "copy_" else kwargs.get("device")
            return is_on_device(source) and target is not None and target.type != self._device.type
        if name == "index":
            return is_on_device(args[0]) and any(index.dtype == torch.bool for index in _tensors(args[1]))
        has_size = kwargs.get("output_size") is not None
        return not (has_size or _DATA_DEPENDENT.isdisjoint(operator.tags)) and is_on_device(args)


def _tensors(value: object) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if not is_wrapper(type(tensor)) and has_memory(tensor)]


def _prepare(tensor: torch.Tensor, *, is_empty: bool) -> None:
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    if storage.resizable():
        storage.resize_(size + GUARD_BYTES)
        setattr(storage, _SIZE, size)
    content = storage_bytes(tensor)
    content[size:].fill_(POISON)
    if is_empty and (tensor.is_floating_point() or tensor.is_complex()):
        content[:size].fill_(POISON)
        setattr(storage, _IS_SCRATCH, True)
    elif is_empty:
        content[:size].fill_(0)
