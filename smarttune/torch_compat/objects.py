"""The private members of torch's tensors, modules and operators, and seeing each operator that torch runs."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from smarttune.triton_compat.autotuner import keep_dynamo_out

# The attribute that counts a tensor's changes.
VERSION_COUNTER = "_version"
# The attributes of a `torch.nn.Module` that hold its tensors and its children, and those that change what a call runs.
MODULE_TENSORS = ("_parameters", "_buffers")
MODULE_CHILDREN = "_modules"
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl")
# The operators behind `Tensor.to` and `Tensor.item`.
TO_COPY = "_to_copy"
READ_SCALAR = "_local_scalar_dense"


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


def children_of(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """By name, the submodules among a module's attributes."""
    children: dict[str, Any] = attributes.get(MODULE_CHILDREN, {})
    return children


def with_registered_members(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A module's attributes, with each parameter, buffer and child under its own name."""
    members = dict(attributes)
    for holder in (*MODULE_TENSORS, MODULE_CHILDREN):
        members |= members.pop(holder)
    return members


def is_compiled_function(value: object) -> bool:
    """Whether it is a function that `torch.compile` has made."""
    members = vars(value) if inspect.isfunction(value) else {}
    return "_torchdynamo_orig_callable" in members and not members.get("_torchdynamo_disable")


def is_compiled_module(value: object) -> bool:
    """Whether it is a module that `torch.compile` has made."""
    return type(value).__name__ == "OptimizedModule"


def is_compiled_in_place(value: Any) -> bool:
    """Whether it is a module whose `compile` method has been called."""
    return issubclass(type(value), torch.nn.Module) and vars(value).get("_compiled_call_impl") is not None


def custom_op_functions(operator: torch.library.CustomOpDef) -> list[Any]:
    """The user's functions behind a `torch.library.custom_op`. The decorated one comes first."""
    return [operator._init_fn, operator._backward_fn, *operator._backend_fns.values()]


def operator_path(value: Any) -> str | None:
    """The dotted name of an operator or a namespace inside `torch.ops`, which itself has "". None for other values."""
    if value is torch.ops:
        return ""
    if isinstance(value, torch._ops._OpNamespace):
        return str(value.name)
    if isinstance(value, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return str(value)
    return None


def operator_at(path: str) -> Any:
    """The inverse of `operator_path`."""
    return functools.reduce(getattr, filter(None, path.split(".")), torch.ops)


def missing_namespace(error: BaseException) -> str | None:
    """The namespace of `torch.ops` in which an operator was not found, if the error is about that."""
    found = re.search(r"'_OpNamespace' '(\w+)' object has no attribute", str(error))
    return found[1] if found else None


class OperatorMode(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that passes each operator on real tensors to `run_operator`. Compiled code stays compiled."""

    supports_higher_order_operators = True

    def run_operator(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the operator. Its `name` has a namespace unless it is ATen's."""
        raise NotImplementedError

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with _disable_current_modes():
            yield

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import Dynamo, which takes seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would run compiled functions eagerly, now and from then on."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # DTensor works out shapes on fake tensors.
        if getattr(operator, "_schema", None) is None or is_faking():
            return operator(*args, **kwargs)
        if any(map(is_wrapper, types)):
            # The wrapper goes first, and its operations on the tensors inside come back here.
            return NotImplemented
        return self.run_operator(operator, operator._schema.name.removeprefix("aten::"), args, kwargs)


keep_dynamo_out(OperatorMode.__torch_dispatch__)


def is_in_operator_mode() -> bool:
    return isinstance(_get_current_dispatch_mode(), OperatorMode)


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    return [
        args[place] if place < len(args) else kwargs.get(parameter.name)
        for place, parameter in enumerate(operator._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]
