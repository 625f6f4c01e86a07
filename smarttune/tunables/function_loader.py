"""Setting up a user's function in the timing worker, with copies in the place of its tensors."""

import contextlib
import copy
import functools
import importlib
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton
from torch.multiprocessing.reductions import StorageWeakRef

from smarttune.bench.function_calls import Unready
from smarttune.bench.launch import Device, Pointer
from smarttune.bench.tensors import tensor_at
from smarttune.bench.torch_settings import apply_settings
from smarttune.triton_compat.packing import is_users
from smarttune.tunables.function_call import FunctionCall
from smarttune.tunables.function_clones import Cloner
from smarttune.tunables.function_instance import Instance
from smarttune.tunables.function_packages import WorkersPackages
from smarttune.tunables.function_packing import PackedCall, load, set_attributes
from smarttune.tunables.function_worker import CallContext, LoadedFunction
from smarttune.tunables.reachable import inner_tensors


class _UsersImports:
    """A worker's guard against modules that it imported for one search, and that the user edited before the next."""

    def __init__(self) -> None:
        self._import_path, self._seen = list(sys.path), set(sys.modules)
        # By module: its file, and that file's stamp when it was imported.
        self._stamps: dict[str, tuple[str, object]] = {}

    def note_new(self) -> None:
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            if isinstance(module := sys.modules[name], types.ModuleType) and is_users(module) and name != "__main__":
                self._stamps[name] = str(module.__file__), _stamp(str(module.__file__))

    def forget_if_stale(self) -> None:
        self.note_new()
        if sys.path != self._import_path or any(_stamp(file) != stamp for file, stamp in self._stamps.values()):
            for name in self._stamps:
                sys.modules.pop(name, None)
            self._seen, self._stamps = set(sys.modules), {}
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
        call, find_lack = self.call, None
        if isinstance(call, PackedCall):
            self._prepare_worker(call, copies)
            kernels, packages = call.load_kernels(self._stand_ins(copies)), WorkersPackages(call.packages)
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
        for name in [*self.imports, *["torch._dynamo"] * call.uses_torch_compile]:
            importlib.import_module(name)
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


def _lack_of_state(packages: WorkersPackages) -> Unready | None:
    _IMPORTS.note_new()
    return packages.lack()


def _in_caller(call: FunctionCall, names: Sequence[str], tensors: dict[str, torch.Tensor]) -> Instance:
    """A copy of the caller's function, with copies as its arguments. Captured tensors stay the originals."""
    captured, copies = {id(each.value) for each in call.captured}, dict[int, torch.Tensor]()
    for name, original in call.tensors.items():
        if id(original) in captured:
            tensors[name] = original
        set_attributes(copies.setdefault(id(original), tensors[name]), dict(vars(original)))

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in copies or inner_tensors(tensor):
            return copies.get(id(tensor), tensor)
        return copy.deepcopy(tensor) if isinstance(tensor, torch.nn.Parameter) else tensor.clone()

    cloner = Cloner(call.reach, stand_in)
    function, args, kwargs = cloner.of((call.function, call.args, call.kwargs))
    held = [each._replace(holder=cloner.known(each.holder)) for each in call.captured if id(each.value) in copies]
    return Instance(function, args, kwargs, names, tensors, cloner.overlay(), held)
