"""The keys of kernels that have no tuner."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from triton import JITFunction

from smarttune.bench.launch import is_descriptor
from smarttune.bench.tensors import is_tensor
from smarttune.core.config import Plain, plain
from smarttune.dispatch.keys import CacheKey, Key, Keys
from smarttune.triton_compat.functions import as_compilable, variadic_name

# What `_bucket` gives, with its commonest cases written out.
_INLINE_BUCKET = (
    "({0}.dtype, ({0}.numel() - 1).bit_length()) if _type({0}) is _Tensor "
    "else (({0} - 1).bit_length(), {0} % 16 == 0) if _type({0}) is _int else None if {0} is None else _bucket({0})"
)


class PlainKeys(Keys):
    """The keys of a kernel whose author named none: its constexprs, its dtypes and its sizes in powers of two.

    Whether an integer is a multiple of 16 counts too, because Triton compiles another binary for those.
    """

    has_buckets = True

    def __init__(self, function: JITFunction, options: Mapping[str, Any]) -> None:
        """`options` are the launch options that the caller passes."""
        self._options, self._names = options, tuple(function.arg_names)
        params = as_compilable(function).params
        self._constants = frozenset(param.name for param in params if param.is_constexpr)
        self.of_call = _key_function(function, self._constants)

    def quick(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CacheKey:
        passed = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        return self.of_call(*args, **passed), ()

    def values(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arguments[name] for name in self._names if name in self._constants and name in arguments}

    def named(self, arguments: Mapping[str, Any]) -> dict[str, Plain]:
        found = {name: _describe(_bucket(arguments[name])) for name in self._names if name in arguments}
        return {name: plain(value) for name, value in (found | self.values(arguments) | dict(self._options)).items()}


def _key_function(function: JITFunction, constants: Collection[str]) -> Callable[..., Key]:
    """A function with the kernel's parameters that gives the key.

    Every launch of the program calls it, so it is generated as Triton's binder is, with no loop and few calls.
    """
    names, variadic = function.arg_names, variadic_name(function)
    parameters = "".join(f"*{name}, " if name == variadic else f"{name}=None, " for name in names)
    items = "".join(f"{name if name in constants else _INLINE_BUCKET.format(name)}, " for name in names)
    source = f"lambda {parameters}**_options: ({items}*_options.items(),)"
    made: Callable[..., Key] = eval(source, {"_type": type, "_int": int, "_Tensor": torch.Tensor, "_bucket": _bucket})
    return made


def _bucket(value: Any) -> Any:
    if type(value) is float:
        return "float"
    if value is None or isinstance(value, bool | str):
        return value
    if type(value) is int:
        return (value - 1).bit_length(), value % 16 == 0
    if isinstance(value, torch.Tensor):
        return value.dtype, (value.numel() - 1).bit_length()
    if isinstance(value, tuple):
        return "tuple", *map(_bucket, value)
    if is_descriptor(value):
        return "tuple", _bucket(value.base), str(value.block_shape)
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
