"""Pickling a call of a user's function, and setting it up anew in the timing worker with copies for its tensors."""

import contextlib
import contextvars
import copy
import functools
import importlib
import inspect
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import triton
from torch.multiprocessing.reductions import StorageWeakRef
from triton.runtime import KernelInterface

from smarttune.bench.launch import Device, Pointer, Unready
from smarttune.bench.tensors import tensor_at
from smarttune.calls.function_arguments import BoundFunction
from smarttune.calls.function_clones import Cloner
from smarttune.calls.function_packages import PackageVariable, WorkersPackages, read_packages
from smarttune.calls.function_variables import (
    LRU_CACHE,
    SCALARS,
    Reach,
    Reached,
    is_users_function,
    is_users_module,
)
from smarttune.calls.function_worker import CallContext, Instance, LoadedFunction
from smarttune.calls.identity import state_in
from smarttune.core.config import stable_digest
from smarttune.core.errors import describe
from smarttune.core.fingerprints import LIBRARIES
from smarttune.core.host import Environment
from smarttune.torch_compat.dynamo import import_dynamo
from smarttune.torch_compat.objects import (
    as_leaf_of_class,
    inner_tensors,
    is_compiled_function,
    is_compiled_in_place,
    operator_at,
    operator_path,
)
from smarttune.torch_compat.state import apply_settings, read_settings
from smarttune.triton_compat.cpu_launch import programs_allocator
from smarttune.triton_compat.functions import is_jit
from smarttune.triton_compat.shipping import by_value, dump, is_users, users_modules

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
    def of(cls, call: BoundFunction) -> "PackedCall":
        """Pack the call. Tensors that only the pickler finds are added to the call's.

        The user's modules always go by value. Imported anew, they would lack what the program has put into them.
        """
        packer = _Packer(call)
        reach = call.reach
        pickles = (b"", b"")
        error = ""
        allocator = None
        with by_value(users_modules()):
            try:
                pickles = packer.dump_call()
            except Exception as failure:
                error = describe(failure)
            packages = read_packages(reach, packer.dump_of_package)
            given = programs_allocator()
            if given is not None:
                with contextlib.suppress(Exception):
                    allocator = packer.dump_of_package(given, "Triton's allocator")
        settings = read_settings()
        environment = Environment.capture()
        # A key leaves out the attributes that have a setter.
        own = Reach(call.function, call.args, call.kwargs, enters_packages=False)
        plain = [(each, value) for each, value in own.variables if type(value) in SCALARS]
        state = state_in(own)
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

    def __init__(self, call: BoundFunction) -> None:
        self._call = call
        self._names = {id(tensor): name for name, tensor in reversed(call.tensors.items())}

    def dump_call(self) -> tuple[bytes, bytes]:
        call = self._call
        kernels = list[object]()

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
            return _reduce_special(value)
        name = self._names.get(id(value)) or self._capture(value, "captured")
        return _stand_in, (name,), vars(value) or None, None, None, _set_attributes

    def _capture(self, tensor: torch.Tensor, holder: str) -> str:
        call = self._call
        name = f"{holder}[{len(call.captured)}]"
        self._names[id(tensor)] = name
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


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _reduce_special(value: Any) -> tuple[Any, ...] | None:
    """How to pickle the objects that cloudpickle would get wrong. None for all others."""
    if is_compiled_in_place(value) or (is_compiled_function(value) and is_users_module(value.__module__)):
        # A module would arrive without its compilation, and a function with a copy of half of Dynamo.
        raise pickle.PicklingError(f"torch.compile has compiled {getattr(value, '__name__', type(value).__name__)}")
    path = operator_path(value)
    if path is not None:
        return operator_at, (path,)
    if isinstance(value, LRU_CACHE) and inspect.isfunction(value.__wrapped__) and is_users_function(value.__wrapped__):
        # By name, it would keep what it has cached from trial to trial.
        return _cached, (value.__wrapped__, value.cache_parameters())
    if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
        # A module with a class of its own, such as `torch.backends.cudnn`, goes by name as other modules do.
        for name, module in list(sys.modules.items()):
            if module is value:
                return importlib.import_module, (name,)
    return None


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def modules_with_operators(namespace: str) -> list[str]:
    """The imported modules that may have registered this namespace of `torch.ops`, as `vllm._C` does `_C`."""
    names = [name for name in list(sys.modules) if name.rpartition(".")[2] == namespace]
    return [name for name in names if name.partition(".")[0] not in LIBRARIES]


class _UsersImports:
    """A worker's guard against modules that it imported for one search, and that the user edited before the next."""

    def __init__(self) -> None:
        self._import_path = list(sys.path)
        self._seen = set(sys.modules)
        # By module: its file, and that file's stamp when it was imported.
        self._stamps: dict[str, tuple[str, object]] = {}

    def note_new(self) -> None:
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            module = sys.modules[name]
            if isinstance(module, types.ModuleType) and is_users(module) and name != "__main__":
                self._stamps[name] = str(module.__file__), _stamp(str(module.__file__))

    def forget_if_stale(self) -> None:
        self.note_new()
        if sys.path != self._import_path or any(_stamp(file) != stamp for file, stamp in self._stamps.values()):
            for name in self._stamps:
                sys.modules.pop(name, None)
            self._seen = set(sys.modules)
            self._stamps = {}
            importlib.invalidate_caches()
        self._import_path = list(sys.path)


def _stamp(file: str) -> object:
    with contextlib.suppress(OSError):
        status = Path(file).stat()
        return status.st_mtime_ns, status.st_size
    return None


_IMPORTS = _UsersImports()


@dataclass(frozen=True)
class TensorPlace:
    """Where a tensor's copy lies, and what else makes it like the original."""

    pointer: Pointer
    kind: type
    requires_grad: bool


@dataclass(frozen=True)
class FunctionLoader:
    """What the timing worker needs to call a function. It is a `Problem`'s `load_function`."""

    # In the caller's process, the call itself.
    call: PackedCall | BoundFunction
    places: Mapping[str, TensorPlace]
    # The names of the arguments that are passed by position.
    names: Sequence[str]
    context: CallContext
    # What a worker runs and imports before it loads the function.
    prepare: Callable[[], object] | None
    imports: Sequence[str]

    def __call__(self, device: Device, address_of: Callable[[Pointer], int]) -> LoadedFunction:
        with torch.inference_mode(False):
            copies = {name: _tensor(place.pointer, address_of(place.pointer)) for name, place in self.places.items()}
            _share_storages([each for each in copies.values() if each.is_cpu and each.numel()])
        call = self.call
        find_lack = None
        if isinstance(call, PackedCall):
            self._prepare_worker(call, copies)
            kernels = call.load_kernels(self._stand_ins(copies))
            packages = WorkersPackages(call.packages)
            find_lack = functools.partial(_lack_of_state, packages)

        def instance() -> Instance:
            tensors = self._stand_ins(copies)
            if not isinstance(call, PackedCall):
                return _in_caller(call, self.names, tensors)
            function, args, kwargs = load(call.call, tensors, kernels)
            overlay = packages.overlay(functools.partial(load, tensors=tensors))
            return Instance(function, args, kwargs, self.names, tensors, overlay)

        # If the function cannot be loaded here, that is no config's fault.
        has_wrappers = bool(instance().find_wrappers())
        storages = [(each.data_ptr(), StorageWeakRef(each.untyped_storage())) for each in copies.values()]
        return LoadedFunction(
            self.context, device, lambda: replace(instance(), has_wrappers=has_wrappers), storages, find_lack
        )

    def _prepare_worker(self, call: PackedCall, copies: Mapping[str, torch.Tensor]) -> None:
        apply_settings(call.settings)
        _IMPORTS.forget_if_stale()
        if self.prepare is not None:
            self.prepare()
        for name in self.imports:
            importlib.import_module(name)
        if call.uses_torch_compile:
            import_dynamo()
        if call.allocator is not None:
            triton.set_allocator(load(call.allocator, self._stand_ins(copies)))
        else:
            # A package may set one at its first launch, and remember that from an earlier search.
            device = self.context.state.device
            triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))

    def _stand_ins(self, copies: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """New tensors over the copies, of the originals' classes and with their gradients."""
        with torch.inference_mode(False):
            tensors = {
                name: as_leaf_of_class(copies[name], place.kind, requires_grad=place.requires_grad)
                for name, place in self.places.items()
            }
        for name, tensor in tensors.items():
            if f"{name}.grad" in tensors:
                tensor.grad = tensors[f"{name}.grad"]
        return tensors


def _tensor(pointer: Pointer, address: int) -> torch.Tensor:
    assert pointer.view is not None
    return tensor_at(address, pointer.dtype, pointer.view, on_gpu=not pointer.view.on_host)


def _share_storages(tensors: Sequence[torch.Tensor]) -> None:
    """Give tensors that start at one address the longest storage. Triton's interpreter knows a storage by its start."""
    storages = sorted((each.untyped_storage() for each in tensors), key=len)
    longest = {storage.data_ptr(): storage for storage in storages}
    for tensor in tensors:
        tensor.set_(longest[tensor.data_ptr()], 0, tensor.shape, tensor.stride())


def _lack_of_state(packages: WorkersPackages) -> Unready | None:
    _IMPORTS.note_new()
    return packages.lack()


def _in_caller(call: BoundFunction, names: Sequence[str], tensors: dict[str, torch.Tensor]) -> Instance:
    """A copy of the caller's function, with copies as its arguments. Captured tensors stay the originals."""
    captured = {id(each.value) for each in call.captured}
    copies = dict[int, torch.Tensor]()
    for name, original in call.tensors.items():
        if id(original) in captured:
            tensors[name] = original
        _set_attributes(copies.setdefault(id(original), tensors[name]), dict(vars(original)))

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in copies or inner_tensors(tensor):
            return copies.get(id(tensor), tensor)
        return copy.deepcopy(tensor) if isinstance(tensor, torch.nn.Parameter) else tensor.clone()

    cloner = Cloner(call.reach, stand_in)
    function, args, kwargs = cloner.of((call.function, call.args, call.kwargs))
    held = [each._replace(holder=cloner.known(each.holder)) for each in call.captured if id(each.value) in copies]
    return Instance(function, args, kwargs, names, tensors, cloner.overlay(), held)
