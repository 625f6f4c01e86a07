"""The private members of torch's modules, operators and compiled functions."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch

# The attributes of a `torch.nn.Module` that hold its tensors and its children, and those that change what a call runs.
MODULE_TENSORS = ("_parameters", "_buffers")
MODULE_CHILDREN = "_modules"
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl")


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
