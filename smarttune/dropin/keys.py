"""A call's key: quickly as a tuple for every launch, and by name for the store."""

from collections.abc import Mapping, Sequence
from typing import Any

from smarttune.core.config import Plain, plain, python_value
from smarttune.core.errors import InputError
from smarttune.dropin.strategies import Strategy

_WITHOUT_DTYPE = frozenset({int, float, bool, str, type(None)})
_dtype_texts: dict[Any, str] = {}


class Keys:
    """The tuple is the one that Triton's own tuner makes, because libraries read and fill `.cache`."""

    def __init__(
        self, names: Sequence[str], keys: Sequence[str], strategies: Mapping[str, Strategy], *, in_call_order: bool
    ) -> None:
        """Triton lists dtypes in the order of the call's keywords, so that two calls can collide."""
        self._names, self._known = tuple(names), frozenset(names)
        self._keys = [(name, names.index(name), strategies.get(name)) for name in keys if name in names]
        self._in_call_order = in_call_order

    def quick(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        key, count = [], len(args)
        for name, place, strategy in self._keys:
            if place < count:
                value = args[place]
            elif name in kwargs:
                value = kwargs[name]
            else:
                continue
            key.append(value if type(value) is int and strategy is None else _bucket(value, strategy))
        for value in args:
            if type(value) not in _WITHOUT_DTYPE:
                _add_dtypes(value, key)
        for name in kwargs if self._in_call_order else self._names[count:]:
            value = kwargs.get(name)
            if type(value) not in _WITHOUT_DTYPE and name in self._known:
                _add_dtypes(value, key)
        return tuple(key)

    def named(self, arguments: Mapping[str, Any]) -> dict[str, Plain]:
        key: dict[str, Plain] = {}
        for name, _, strategy in self._keys:
            if name in arguments:
                key[name] = plain(python_value(_bucket(arguments[name], strategy)))
                if " at 0x" in str(key[name]):
                    raise InputError(f"the key {name} is {key[name]}, which cannot be stored: use a number or a string")
        for name in self._names:
            dtypes: list[str] = []
            _add_dtypes(arguments.get(name), dtypes)
            if dtypes:
                key[f"{name}.dtype"] = " ".join(dtypes).replace("torch.", "")
        return key


def _bucket(value: Any, strategy: Strategy | None) -> Any:
    if hasattr(value, "data_ptr"):
        # A tensor hashes by identity: each would be a new key, and be kept alive.
        value = tuple(value.shape)
    return value if strategy is None else strategy(value)


def _add_dtypes(value: Any, key: list[Any]) -> None:
    dtype = getattr(value, "dtype", None)
    if dtype is not None:
        try:
            key.append(_dtype_texts[dtype])
        except KeyError:
            key.append(_dtype_texts.setdefault(dtype, str(dtype)))
    elif isinstance(value, tuple):
        for item in value:
            _add_dtypes(item, key)
    elif hasattr(value, "block_shape"):
        _add_dtypes(value.base, key)
