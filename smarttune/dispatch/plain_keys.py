"""The key of a kernel whose author named none: its constexprs, its dtypes and its sizes in powers of two.

Whether an integer is a multiple of 16 counts too, because Triton compiles another binary for those.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from triton import JITFunction

from smarttune.bench.launch import is_descriptor
from smarttune.bench.tensors import is_tensor
from smarttune.core.config import Plain, plain
from smarttune.dispatch.keys import CacheKey, Keys
from smarttune.triton_compat.functions import by_name, parameters_of


class PlainKeys(Keys):
    """The keys of one jit function's launches."""

    has_buckets = True

    def __init__(self, function: JITFunction, options: Mapping[str, Any]) -> None:
        """`options` are the launch options that the caller passes."""
        self._function = function
        self._options = options
        self._names = tuple(function.arg_names)
        self._constants = constants_of(function)

    def quick(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CacheKey:
        arguments = {**kwargs, **by_name(self._function, args)}
        given = tuple(name for name in self._names if name in arguments)
        parts = (arguments[name] if name in self._constants else bucket_of(arguments[name]) for name in given)
        return (given, *parts), ()

    def values(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arguments[name] for name in self._names if name in self._constants and name in arguments}

    def named(self, arguments: Mapping[str, Any]) -> dict[str, Plain]:
        found = {name: _describe(bucket_of(arguments[name])) for name in self._names if name in arguments}
        return {name: plain(value) for name, value in (found | self.values(arguments) | dict(self._options)).items()}


def constants_of(function: JITFunction) -> frozenset[str]:
    return frozenset(name for name, each in parameters_of(function).items() if each.is_constexpr)


def bucket_of(value: Any) -> Any:
    if type(value) is float:
        return "float"
    if value is None or isinstance(value, bool | str):
        return value
    if type(value) is int:
        return (value - 1).bit_length(), value % 16 == 0
    if isinstance(value, torch.Tensor):
        return value.dtype, (value.numel() - 1).bit_length()
    if isinstance(value, tuple):
        return "tuple", *map(bucket_of, value)
    if is_descriptor(value):
        return "tuple", bucket_of(value.base), str(value.block_shape)
    if is_tensor(value):
        return str(value.dtype)
    return type(value).__name__


def _describe(bucket: Any) -> Any:
    if not isinstance(bucket, tuple):
        return bucket
    if bucket[0] == "tuple":
        return tuple(map(_describe, bucket[1:]))
    if isinstance(bucket[0], torch.dtype):
        return f"{str(bucket[0]).removeprefix('torch.')}[up to {2 ** bucket[1]}]"
    return f"up to {2 ** bucket[0]}" + " in steps of 16" * bucket[1]
