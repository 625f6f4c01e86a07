"""Following a function's values through its torch operations and kernels, to see what they are rounded to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from smarttune.bench.roundings import Computed, Found, Origin, Roundings
from smarttune.bench.tensors import dtype_name, has_memory
from smarttune.core.backend import Binary

# These operations move or select values. They round only if they also narrow them.
_MOVING = {
    *("_to_copy", "to", "copy", "clone", "contiguous", "cat", "stack", "repeat", "constant_pad_nd", "flip", "roll"),
    *("index", "index_select", "gather", "embedding", "where", "masked_fill", "tril", "triu", "abs", "neg", "relu"),
    *("max", "min", "amax", "amin", "maximum", "minimum", "sort", "topk"),
}
# These take at most a shape from their arguments.
_CONSTANT = ("zero", "ones", "full", "new_zeros", "new_ones", "new_full", "rand", "arange", "scalar_tensor")
# Tensor cores may compute these, in less precision than the result has.
_PRODUCTS = ("mm", "matmul", "linear", "conv", "attention")


class TorchRoundings(Roundings):
    """The record of one call of a function."""

    def note_operation(
        self, name: str, given: Sequence[torch.Tensor], results: Sequence[torch.Tensor], *, writes: bool
    ) -> None:
        """`name` has a namespace unless it is ATen's. `results` has the tensors that it changes or returns."""
        name, sources = name.removesuffix("_"), list(map(self._origin, given))
        if name == "_local_scalar_dense":
            self.read_by_host += sources
        if "empty" in name or name.startswith(("resize", "set")):
            return
        memories = set(map(_memory, given))
        made = [each for each in results if writes or _memory(each) not in memories]
        if name.startswith(_CONSTANT):
            given, sources = (), []
        elif name == "copy":
            given, sources = given[1:], sources[1:]
        types = _rounded_to(name, given, made) if made else set()
        if all(each.numel() == 1 for each in given) and all(isinstance(each, Found) for each in sources):
            types = set()  # Every config rounds a scalar argument alike.
        for tensor in made:
            self._note_result(tensor, types, [*sources, *filter(None, [self.origin_of(_memory(tensor))])])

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
