"""Private functions of torch for tensors, and for the containers that hold them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# The attribute that counts a tensor's changes.
VERSION_COUNTER = "_version"


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(convert: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with each tensor converted."""
    return tree_map_only(torch.Tensor, convert, value)


def as_leaf_of_class(tensor: torch.Tensor, kind: type, *, requires_grad: bool) -> torch.Tensor:
    """A new tensor of this class over the same memory. None of the class's own code runs."""
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def is_wrapper(kind: Any) -> bool:
    """Whether this class of tensors has its own code for torch's operations, as `DTensor` has."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """By attribute, the tensors that have the data of a wrapper, such as the local shard of a `DTensor`."""
    if not is_wrapper(type(tensor)):
        return {}
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    members = {name: getattr(tensor, name) for name in names}
    return {name: item for name, item in members.items() if isinstance(item, torch.Tensor) and item is not tensor}


def without_torch_functions() -> contextlib.AbstractContextManager[None]:
    """A context in which neither a mode nor a subclass of tensors has its `__torch_function__` called."""
    context: contextlib.AbstractContextManager[None] = torch._C.DisableTorchFunction()
    return context


def is_faking() -> bool:
    """Whether this thread is in a mode that makes fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
