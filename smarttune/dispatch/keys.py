"""A call's key: quickly as a tuple for every launch, and by name for the store."""

from collections.abc import Mapping, Sequence
from typing import Any

from smarttune.core.config import Plain, plain, python_value
from smarttune.dispatch.strategies import Strategy, is_built_in

Key = tuple[Any, ...]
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
        # A numpy integer shares its bucket with Python's, so its dtype is no part of the key.
        self._bucketed = {name for name, _, strategy in self._keys if is_built_in(strategy)}

    def quick(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Key, Key]:
        """Triton's key, and the dtypes inside tuples and descriptors, which that leaves out."""
        key, count = [], len(args)
        inner: list[str] = []
        named = len(self._names)
        if self._bucketed:
            args, kwargs = self._with_python_numbers(args, kwargs)
        for name, place, strategy in self._keys:
            if place < count:
                value = args[place]
            elif name in kwargs:
                value = kwargs[name]
            else:
                continue
            key.append(value if type(value) is int and strategy is None else _bucket(value, strategy))
        for value in args[:named]:
            if type(value) not in _WITHOUT_DTYPE:
                _add_dtypes(value, key, inner)
        if count > named:
            _add_dtypes(tuple(args[named:]), inner, inner)
        for name in kwargs if self._in_call_order else self._names[count:]:
            value = kwargs.get(name)
            if type(value) not in _WITHOUT_DTYPE and name in self._known:
                _add_dtypes(value, key, inner)
        return tuple(key), tuple(inner)

    def values(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _bucket(arguments[name], strategy) for name, _, strategy in self._keys if name in arguments}

    def named(self, arguments: Mapping[str, Any]) -> dict[str, Plain]:
        key = {name: plain(python_value(value)) for name, value in self.values(arguments).items()}
        for name in self._names:
            dtypes: list[str] = []
            _add_dtypes(
                python_value(arguments.get(name)) if name in self._bucketed else arguments.get(name), dtypes, dtypes
            )
            if dtypes:
                key[f"{name}.dtype"] = " ".join(dtypes).replace("torch.", "")
        return key

    def _with_python_numbers(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        for name, place, _ in self._keys:
            value = args[place] if place < len(args) else kwargs.get(name)
            if type(value) is not int and name in self._bucketed and (number := python_value(value)) is not value:
                if place < len(args):
                    args = (*args[:place], number, *args[place + 1 :])
                else:
                    kwargs = {**kwargs, name: number}
        return args, kwargs


def _bucket(value: Any, strategy: Strategy | None) -> Any:
    if hasattr(value, "data_ptr"):
        # A tensor hashes by identity: each would be a new key, and be kept alive.
        value = tuple(getattr(value, "shape", ()))
    return value if strategy is None else strategy(value)


def _add_dtypes(value: Any, key: list[Any], inner: list[str]) -> None:
    dtype = getattr(value, "dtype", None)
    if dtype is not None:
        try:
            key.append(_dtype_texts[dtype])
        except KeyError:
            key.append(_dtype_texts.setdefault(dtype, str(dtype)))
    elif isinstance(value, tuple):
        for item in value:
            _add_dtypes(item, inner, inner)
    elif hasattr(value, "block_shape"):
        _add_dtypes(value.base, inner, inner)
