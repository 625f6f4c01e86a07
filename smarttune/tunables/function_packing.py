"""Pickling a call of a user's function, so that the timing worker can make it anew for each trial."""

import contextlib
import contextvars
import functools
import importlib
import inspect
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime import KernelInterface

from smarttune.bench.torch_settings import read_settings
from smarttune.core.config import stable_digest
from smarttune.core.errors import describe
from smarttune.core.fingerprints import LIBRARIES
from smarttune.core.host import Environment
from smarttune.triton_compat.functions import is_jit
from smarttune.triton_compat.packing import dump, users_modules
from smarttune.triton_compat.prebuilt import programs_allocator
from smarttune.triton_compat.shipping import by_value
from smarttune.tunables.function_call import FunctionCall
from smarttune.tunables.function_identity import state_in
from smarttune.tunables.function_packages import PackageVariable, read_packages
from smarttune.tunables.function_variables import SCALARS, Reach, is_compiled, is_users_module
from smarttune.tunables.reachable import LRU_CACHE, Reached, is_users_function

# What stands in for the tensors, by name, and for the kernels, by number, while a pickle is loaded.
_stand_ins: contextvars.ContextVar[Mapping[str | int, Any]] = contextvars.ContextVar("stand_ins")


@dataclass(frozen=True)
class PackedCall:
    """A function with its args and kwargs, and with all else of the program that a call depends on, as it is now."""

    # Its kernels are pickled apart, since they are slow to load.
    call: bytes
    kernels: bytes
    # Why the call cannot be pickled, if it cannot.
    error: str
    packages: Sequence[PackageVariable]
    # The pickle of Triton's allocator, if the program has set one that can be sent.
    allocator: bytes | None
    settings: Mapping[str, Any]
    environment: Environment
    uses_torch_compile: bool
    # A digest of all that is not the call itself.
    conditions: str

    @classmethod
    def of(cls, call: FunctionCall) -> "PackedCall":
        """Tensors that only the pickler finds are added to the call's.

        The user's modules always go by value. Imported anew, they would lack what the program has put into them.
        """
        packer, reach = _Packer(call), call.reach
        pickles, error, allocator = (b"", b""), "", None
        with by_value(users_modules()):
            try:
                pickles = packer.dump_call()
            except Exception as failure:
                error = describe(failure)
            packages = read_packages(reach, packer.dump_of_package)
            if (given := programs_allocator()) is not None:
                with contextlib.suppress(Exception):
                    allocator = packer.dump_of_package(given, "Triton's allocator")
        settings, environment = read_settings(), Environment.capture()
        # A key leaves out the attributes that have a setter.
        own = Reach(call.function, call.args, call.kwargs, enters_packages=False)
        plain, state = [(each, value) for each, value in own.variables if type(value) in SCALARS], state_in(own)
        conditions = stable_digest(
            [(name, str(value)) for name, value in settings.items() if name != "threads"],
            sorted((str(each), each.digest or "") for each in packages if not each.is_cache),
            sorted((each.name, repr(value)) for each, value in plain if each.name not in state),
            sorted((name, value) for name, value in environment.variables.items() if name in reach.names),
        )
        return cls(*pickles, error, packages, allocator, settings, environment, reach.uses_torch_compile, conditions)

    def load_kernels(self, tensors: Mapping[str, torch.Tensor]) -> list[object]:
        return list(load(self.kernels, tensors))


class _Packer:
    """The maker of one call's pickles, in which names stand for the tensors that trials get copies of."""

    def __init__(self, call: FunctionCall) -> None:
        self._call = call
        self._names = {id(tensor): name for name, tensor in reversed(call.tensors.items())}

    def dump_call(self) -> tuple[bytes, bytes]:
        call, kernels = self._call, list[object]()

        def reduce(value: object) -> tuple[Any, ...] | None:
            if not (isinstance(value, KernelInterface) or is_jit(value)):
                return self._reduce(value)
            kernels.append(value)
            return _stand_in, (len(kernels) - 1,)

        return dump((call.function, call.args, call.kwargs), reduce), dump(kernels, self._reduce)

    def dump_of_package(self, value: object, holder: str) -> bytes:
        def reduce(part: object) -> tuple[Any, ...] | None:
            if isinstance(part, torch.Tensor) and id(part) not in self._names:
                if part.is_cuda and all(part.device != each.device for each in self._call.tensors.values()):
                    raise pickle.PicklingError(f"it has a tensor on {part.device}")
                if self._call.is_copied(part):
                    self._call.packages_tensors.add(self._capture(part, holder))
            return self._reduce(part)

        return dump(value, reduce)

    def _reduce(self, value: object) -> tuple[Any, ...] | None:
        if not (isinstance(value, torch.Tensor) and self._call.is_copied(value)):
            _refuse_compiled(value)
            return _reduce_operator(value) or _reduce_cache(value) or _reduce_module(value)
        name = self._names.get(id(value)) or self._capture(value, "captured")
        return _stand_in, (name,), vars(value) or None, None, None, set_attributes

    def _capture(self, tensor: torch.Tensor, holder: str) -> str:
        call = self._call
        self._names[id(tensor)] = name = f"{holder}[{len(call.captured)}]"
        call.tensors[name] = tensor
        call.captured.append(Reached(name, tensor, False))
        return name


def load(packed: bytes, tensors: Mapping[str, torch.Tensor], kernels: Sequence[object] = ()) -> Any:
    """Unpickle a part of a `PackedCall`, with these tensors and kernels in their places."""
    context = contextvars.copy_context()
    context.run(_stand_ins.set, dict([*tensors.items(), *enumerate(kernels)]))
    return context.run(pickle.loads, packed)


def _stand_in(name: str | int) -> Any:
    return _stand_ins.get()[name]


def set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _refuse_compiled(value: Any) -> None:
    """A module would arrive without its compilation, and a function with a copy of half of Dynamo."""
    is_in_place = isinstance(value, torch.nn.Module) and value._compiled_call_impl is not None
    if is_in_place or (is_compiled(value) and is_users_module(value.__module__)):
        raise pickle.PicklingError(f"torch.compile has compiled {getattr(value, '__name__', type(value).__name__)}")


def _reduce_module(value: Any) -> tuple[Any, ...] | None:
    """A module with a class of its own, such as `torch.backends.cudnn`, goes by name as other modules do."""
    if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
        name = next((name for name, module in list(sys.modules.items()) if module is value), None)
        return None if name is None else (importlib.import_module, (name,))
    return None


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
