"""Finding the memory behind an address: for tables of addresses, and for objects that only give a `data_ptr()`."""

import contextlib
import gc
import types
import weakref
from typing import Any

import numpy as np
import torch

from smarttune.bench import driver
from smarttune.core.errors import UnsupportedError

# Looking through all of a process's objects takes a tenth of a second, so what was found is remembered.
_owners: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def tensor_behind(pointer: Any) -> Any:
    """A tensor that starts at the object's address, over the memory that the address leads into."""
    address = int(pointer.data_ptr() or 0)
    if not address:
        return torch.empty(0, dtype=torch.uint8, device="cuda" if torch.cuda.is_available() else "cpu")
    owner = _attribute_at(pointer, address, depth=2)
    if owner is None:
        owner = _owners.get(address)
    if owner is None or not _holds(owner, address):
        owners = (each for each in live_tensors() if _holds(each, address))
        owner = max(owners, key=lambda each: (each.data_ptr() == address, each.numel()), default=None)
    if owner is None:
        return _device_allocation(pointer, address)
    _owners[address] = owner
    if owner.data_ptr() == address:
        return owner
    storage = owner.untyped_storage()
    return torch.empty(0, dtype=torch.uint8, device=owner.device).set_(storage)[address - storage.data_ptr() :]


def live_tensors() -> list[Any]:
    found = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    return [item for item in found if has_memory(item)]


def device_bytes(address: int, size: int) -> Any:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def _attribute_at(value: Any, address: int, depth: int) -> Any:
    if isinstance(value, np.ndarray) and value.flags.c_contiguous and value.flags.writeable:
        value = torch.from_numpy(value.reshape(-1).view(np.uint8))
    if isinstance(value, torch.Tensor):
        return value if has_memory(value) and _holds(value, address) else None
    found = (_attribute_at(each, address, depth - 1) for each in getattr(value, "__dict__", {}).values() if depth)
    return next((each for each in found if each is not None), None)


def _device_allocation(pointer: Any, address: int) -> Any:
    """For memory that another library has allocated."""
    if torch.cuda.is_available() and torch.version.hip is None:
        with contextlib.suppress(driver.DriverError), driver.current_context(torch.cuda.current_device()):
            start, size = driver.allocation_around(address)
            return device_bytes(start, size)[address - start :]
    raise UnsupportedError(f"the memory behind a {type(pointer).__name__} belongs to no tensor, so it cannot be copied")


def _holds(tensor: Any, address: int) -> bool:
    storage = tensor.untyped_storage()
    return bool(0 <= address - storage.data_ptr() < storage.nbytes())


def has_memory(tensor: Any) -> bool:
    try:
        return tensor.layout == torch.strided and bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return False
