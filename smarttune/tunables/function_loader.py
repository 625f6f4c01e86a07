"""Setting up a user's function in the timing worker, with copies in the place of its tensors."""

import importlib
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from torch.multiprocessing.reductions import StorageWeakRef

from smarttune.bench.launch import Device, Pointer
from smarttune.bench.tensors import tensor_at
from smarttune.triton_compat.packing import users_modules
from smarttune.tunables.function_call import FunctionCall
from smarttune.tunables.function_instance import Instance
from smarttune.tunables.function_packing import PackedCall, set_attributes
from smarttune.tunables.function_worker import CallContext, LoadedFunction
from smarttune.tunables.reachable import with_tensors


class _UsersImports:
    """A worker's guard against modules that it imported for one search, and that the user edited before the next."""

    def __init__(self) -> None:
        self._since, self._import_path, self._own = 0.0, list(sys.path), set(sys.modules)

    def forget_if_stale(self) -> None:
        modules = [module for module in users_modules() if module.__name__ not in self._own]
        files = (Path(str(module.__file__)) for module in modules)
        if sys.path != self._import_path or any(not f.exists() or f.stat().st_mtime >= self._since for f in files):
            for module in modules:
                del sys.modules[module.__name__]
            importlib.invalidate_caches()
        self._since, self._import_path = time.time(), list(sys.path)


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
    call: PackedCall | FunctionCall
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
        call, kernels = self.call, []
        if isinstance(call, PackedCall):
            self._prepare_worker()
            kernels = call.load_kernels(self._stand_ins(copies))

        def instance() -> Instance:
            tensors = self._stand_ins(copies)
            if isinstance(call, PackedCall):
                function, args, kwargs = call.load_call(tensors, kernels)
                return Instance(function, args, kwargs, self.names, tensors)
            return _in_caller(call, self.names, tensors)

        # If the function cannot be loaded here, that is no config's fault.
        instance()
        storages = [(each.data_ptr(), StorageWeakRef(each.untyped_storage())) for each in copies.values()]
        return LoadedFunction(self.context, device, instance, storages)

    def _prepare_worker(self) -> None:
        state = self.context.state
        state.apply_to_process()
        _IMPORTS.forget_if_stale()
        for name in self.imports:
            importlib.import_module(name)
        if self.prepare is not None:
            self.prepare()
        # Kernels that make descriptors on the device need an allocator, which the program may have set at its start.
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=state.device))

    def _stand_ins(self, copies: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """New tensors over the copies, of the originals' classes and with their gradients."""
        with torch.inference_mode(False):
            tensors = {
                name: torch.Tensor._make_subclass(place.kind, copies[name], place.requires_grad)
                for name, place in self.places.items()
            }
        for name in (name for name in tensors if f"{name}.grad" in tensors):
            tensors[name].grad = tensors[f"{name}.grad"]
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


def _in_caller(call: FunctionCall, names: Sequence[str], tensors: dict[str, torch.Tensor]) -> Instance:
    """The caller's own function, with copies as its arguments. Captured tensors stay the originals."""
    captured, copies = {id(each.value) for each in call.captured}, dict[int, torch.Tensor]()
    for name, original in call.tensors.items():
        if id(original) in captured:
            tensors[name] = original
        set_attributes(copies.setdefault(id(original), tensors[name]), dict(vars(original)))
    args, kwargs = with_tensors(
        (call.args, call.kwargs), lambda each: copies[id(each)] if id(each) in copies else each.clone()
    )
    return Instance(call.function, args, kwargs, names, tensors, call.captured)
