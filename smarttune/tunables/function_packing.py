"""Pickling a call of a user's function, so that the timing worker can make it anew for each trial."""

import contextvars
import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime import KernelInterface

from smarttune.core.fingerprints import LIBRARIES
from smarttune.triton_compat.functions import is_jit
from smarttune.triton_compat.packing import dump, users_modules
from smarttune.triton_compat.shipping import by_value
from smarttune.tunables.function_call import FunctionCall
from smarttune.tunables.reachable import LRU_CACHE, Reached, is_users_function

# What stands in for the tensors, by name, and for the kernels, by number, while a pickle is loaded.
_stand_ins: contextvars.ContextVar[Mapping[str | int, Any]] = contextvars.ContextVar("stand_ins")


@dataclass(frozen=True)
class PackedCall:
    """A function with its args and kwargs. Its kernels are pickled apart, since they are slow to load."""

    call: bytes
    kernels: bytes

    @classmethod
    def of(cls, call: FunctionCall) -> "PackedCall":
        """Tensors that only the pickler finds are added to the call's.

        The user's modules always go by value. Imported anew, they would lack what the program has put into them.
        """
        names = {id(tensor): name for name, tensor in reversed(call.tensors.items())}
        kernels: list[object] = []

        def reduce_data(value: object) -> tuple[Any, ...] | None:
            if not (isinstance(value, torch.Tensor) and call.is_copied(value)):
                return _reduce_operator(value) or _reduce_cache(value)
            if id(value) not in names:
                names[id(value)] = name = f"captured[{len(call.captured)}]"
                call.tensors[name] = value
                call.captured.append(Reached(name, value, False))
            return _stand_in, (names[id(value)],), vars(value) or None, None, None, set_attributes

        def reduce(value: object) -> tuple[Any, ...] | None:
            if not (isinstance(value, KernelInterface) or is_jit(value)):
                return reduce_data(value)
            kernels.append(value)
            return _stand_in, (len(kernels) - 1,)

        with by_value(users_modules()):
            return cls(dump((call.function, call.args, call.kwargs), reduce), dump(kernels, reduce_data))

    def load_kernels(self, tensors: Mapping[str, torch.Tensor]) -> list[object]:
        return list(_load(self.kernels, tensors, ()))

    def load_call(self, tensors: Mapping[str, torch.Tensor], kernels: Sequence[object]) -> Any:
        return _load(self.call, tensors, kernels)


def _load(packed: bytes, tensors: Mapping[str, torch.Tensor], kernels: Sequence[object]) -> Any:
    context = contextvars.copy_context()
    context.run(_stand_ins.set, dict([*tensors.items(), *enumerate(kernels)]))
    return context.run(pickle.loads, packed)


def _stand_in(name: str | int) -> Any:
    return _stand_ins.get()[name]


def set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _reduce_operator(value: Any) -> tuple[Any, ...] | None:
    """`torch.ops` and what is in it go by name."""
    if value is torch.ops:
        return _operator, ("",)
    if isinstance(value, torch._ops._OpNamespace):
        return _operator, (value.name,)
    return (
        (_operator, (str(value),)) if isinstance(value, torch._ops.OpOverloadPacket | torch._ops.OpOverload) else None
    )


def _operator(name: str) -> Any:
    return functools.reduce(getattr, filter(None, name.split(".")), torch.ops)


def _reduce_cache(value: Any) -> tuple[Any, ...] | None:
    """A user's function under `functools.cache` would go by name, and keep what it has cached from trial to trial."""
    if isinstance(value, LRU_CACHE) and inspect.isfunction(value.__wrapped__) and is_users_function(value.__wrapped__):
        return _cached, (value.__wrapped__, value.cache_parameters())
    return None


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def modules_with_operators(namespace: str) -> list[str]:
    """The imported modules that may have registered this namespace of `torch.ops`, as `vllm._C` does `_C`."""
    names = [name for name in list(sys.modules) if name.rpartition(".")[2] == namespace]
    return [name for name in names if name.partition(".")[0] not in LIBRARIES]
