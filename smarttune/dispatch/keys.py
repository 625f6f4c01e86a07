"""A launch's key, with its buckets of sizes, and with all that a tuner's `early_config_prune` reads besides.

The pruner may read more than the key shows: another size of the same bucket, or an argument that is not in the key.
So it is watched while it runs, and its answer is remembered for the values that it has read.
"""

import dis
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from triton.runtime import Autotuner

from smarttune.bench.launch import is_descriptor
from smarttune.bench.machine import is_capturing
from smarttune.bench.sandbox import METADATA, Redirect
from smarttune.bench.tensors import is_tensor
from smarttune.core.config import Plain, plain, python_value
from smarttune.core.errors import InputError
from smarttune.engine.session import SESSION
from smarttune.torch_compat.objects import inner_tensors
from smarttune.triton_compat.tuners import early_pruner, run_early_pruning

# A function from a key argument to its bucket. Calls in one bucket share a winner.
Strategy = Callable[[Any], Any]
S = TypeVar("S", bound=Strategy)

Key = tuple[Any, ...]
# Triton's own key, and what that leaves out: which arguments its dtypes belong to, which of its arguments were omitted,
# and the dtypes inside tuples and descriptors. A plain tuple is quickest.
CacheKey = tuple[Key, Key]
SCALARS = frozenset({int, float, bool, str, type(None)})
_dtype_texts = {value: str(value) for value in vars(torch).values() if type(value) is torch.dtype}
MAX_REMEMBERED = 1 << 14


def _on_sizes(bucket: Callable[[Any], int]) -> Strategy:
    """One strategy may serve all keys, so this buckets numbers and the sizes in shapes, and leaves the rest alone."""

    def strategy(value: object) -> object:
        if type(value) is int:
            return bucket(value) if value > 0 else value
        value = python_value(value)
        if isinstance(value, tuple):
            return tuple(map(strategy, value))
        is_size = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
        return bucket(math.ceil(value)) if is_size else value

    return strategy


_BUILT_IN: dict[str, Strategy | None] = {
    "exact": None,
    "default": None,
    "log": _on_sizes(lambda size: 1 << (size - 1).bit_length()),
    "align32": _on_sizes(lambda size: -(-size // 32) * 32),
}


def is_built_in(strategy: Strategy | None) -> bool:
    return strategy is not None and any(strategy is each for each in _BUILT_IN.values())


def register_strategy(name: str) -> Callable[[S], S]:
    """A decorator that lets `autotune(strategy=name)` choose a function from a key argument to its bucket.

    Examples
    --------
    >>> @smarttune.register_strategy("decode_or_prefill")
    ... def decode_or_prefill(tokens):
    ...     return tokens > 16
    """
    if not isinstance(name, str) or name in _BUILT_IN:
        raise InputError(f"a strategy's name must be a string other than {', '.join(sorted(_BUILT_IN))}; got {name!r}")

    def register(strategy: S) -> S:
        if not callable(strategy):
            raise InputError(f"a strategy must be a function of one value, got {strategy!r}")
        SESSION.strategies[name] = strategy
        return strategy

    return register


def resolve_strategies(strategy: object, keys: Sequence[str]) -> dict[str, Strategy]:
    """For each key that is not exact, its strategy."""
    if isinstance(strategy, Mapping):
        for name in strategy.keys() - set(keys):
            raise InputError(f"strategy names {name!r}, but the keys are {list(keys)}")
        chosen = dict(strategy)
    elif isinstance(strategy, list | tuple):
        if len(strategy) != len(keys):
            raise InputError(f"strategy has {len(strategy)} entries for the {len(keys)} keys {list(keys)}")
        chosen = dict(zip(keys, strategy, strict=True))
    else:
        _resolve(strategy)
        chosen = dict.fromkeys(keys, strategy)
    return {name: found for name, each in chosen.items() if (found := _resolve(each)) is not None}


def _resolve(strategy: object) -> Strategy | None:
    known = _BUILT_IN | SESSION.strategies
    if isinstance(strategy, str) and strategy in known:
        return known[strategy]
    if strategy is None or callable(strategy):
        found: Strategy | None = strategy
        return found
    raise InputError(f"a strategy must be a function or one of {', '.join(known)}; got {strategy!r}")


class Keys:
    """The maker of one tuner's keys. They equal those of Triton's tuner, because libraries read and fill `.cache`."""

    def __init__(
        self, names: Sequence[str], keys: Sequence[str], strategies: Mapping[str, Strategy], *, in_call_order: bool
    ) -> None:
        """With `in_call_order`, dtypes follow the call's keywords as in Triton, although two calls can then collide."""
        self._names = tuple(names)
        self._known = frozenset(names)
        self._keys = [(name, names.index(name), strategies.get(name)) for name in keys if name in names]
        self._in_call_order = in_call_order
        # The arguments whose values are in the key as they are, and whether there are others in it.
        self.exact = {name for name, _, strategy in self._keys if strategy is None}
        self.has_buckets = len(self.exact) < len({name for name, _, _ in self._keys})
        # A numpy integer shares its bucket with Python's, so its dtype is no part of the key.
        self._bucketed = {name for name, _, strategy in self._keys if is_built_in(strategy)}

    def quick(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CacheKey:
        key = []
        count = len(args)
        inner: list[Any] = []
        named = len(self._names)
        if self._bucketed:
            args, kwargs = self._with_python_numbers(args, kwargs)
        for name, place, strategy in self._keys:
            if place < count:
                value = args[place]
            elif name in kwargs:
                value = kwargs[name]
            else:
                inner.append(place)
                continue
            if type(value) is not int:
                if type(value) is not torch.Tensor:
                    key.append(_bucket(value, strategy))
                    continue
                value = tuple(value.shape)
            key.append(value if strategy is None else strategy(value))
        for name, value in zip(self._names, args):  # noqa: B905
            if (kind := type(value)) not in SCALARS:
                inner.append(name)
                if kind is torch.Tensor:
                    key.append(_dtype_texts[value.dtype])
                else:
                    _add_dtypes(value, key, inner)
        if count > named:
            _add_dtypes(tuple(args[named:]), inner, inner)
        if self._known.isdisjoint(kwargs):
            return tuple(key), tuple(inner)
        for name in kwargs if self._in_call_order else self._names[count:]:
            value = kwargs.get(name, 0)
            if (kind := type(value)) not in SCALARS and name in self._known:
                inner.append(name)
                if kind is torch.Tensor:
                    key.append(_dtype_texts[value.dtype])
                else:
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
        # A tensor counts by its shape. As itself, each would be a new key, and would be kept alive.
        tensor, value = value, tuple(getattr(value, "shape", ()))
        if type(tensor) is not torch.Tensor and isinstance(tensor, torch.Tensor):
            # The kernels of a sharded or packed tensor work on its parts.
            value += tuple(tuple(part.shape) for part in inner_tensors(tensor).values() if part.shape != value)
    elif isinstance(value, list) or (type(value) is tuple and any(hasattr(item, "data_ptr") for item in value)):
        value = tuple(_bucket(item, None) for item in value)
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


class Pruned(NamedTuple):
    """What the pruner has left for one call, and what it has read to decide that."""

    configs: list[triton.Config]
    # The names of the arguments.
    read: set[str]
    # Whether it has read a tensor's contents, which can change while all else stays.
    has_read_data: bool


def prune_early(tuner: Autotuner, configs: list[triton.Config], args: Sequence[Any], kwargs: dict[str, Any]) -> Pruned:
    """Run the tuner's pruning, less its `perf_model`, which only ranks configs that are all valid."""
    positional = _NotingReads(zip(tuner.arg_names, args, strict=False))
    touched: set[int] = set()
    operations: set[str] = set()

    def note(tensor: torch.Tensor, operation: str) -> torch.Tensor:
        operations.add(operation)
        if operation != "dtype":
            touched.add(id(tensor))
        return tensor

    with Redirect(note):
        left = run_early_pruning(tuner, configs, positional, kwargs)
    pruner = early_pruner(tuner)
    keywords = _keywords_read_by(pruner) if pruner else None
    # An argument that is omitted now may be a keyword of a later call.
    possible = {*kwargs, *tuner.arg_names[len(args) :]} - {"grid", "warmup", *(configs[0].kwargs if configs else ())}
    seen = positional.read | (possible if keywords is None else possible & keywords)
    given = kwargs | dict(zip(tuner.arg_names, args, strict=False))
    read = {name for name in seen if not isinstance(given.get(name), torch.Tensor) or id(given[name]) in touched}
    return Pruned(left, read, not operations <= {*METADATA, "data_ptr"})


class PrunedLists:
    """One tuner's memory of which calls have the same pruned list."""

    def __init__(self, names: Sequence[str], exact: Collection[str]) -> None:
        """`names` are the kernel's parameters, and `exact` those whose values are in the key as they are."""
        self._names = list(names)
        self._exact = exact
        # The arguments that the pruner has been seen to read and that the key does not settle, each with its position.
        self._watched: tuple[tuple[str, int], ...] = ()
        self._has_read_data = False
        # Whether calls with one key may have different lists.
        self.varies = False
        self._keys: dict[Hashable, CacheKey] = {}

    def known(self, key: CacheKey, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CacheKey | None:
        """What `learn` gave for a call that the pruner cannot tell from this one."""
        if self._has_read_data and not is_capturing():
            return None
        return self._keys.get(self._place(key, args, kwargs))

    def learn(self, key: CacheKey, args: Sequence[Any], kwargs: Mapping[str, Any], pruned: Pruned) -> CacheKey:
        """The key, with a mark for its pruned list if the key alone does not settle that."""
        given = {**kwargs, **dict(zip(self._names, args, strict=False))}
        unsettled = {name for name in pruned.read if name not in self._exact or type(given.get(name)) not in SCALARS}
        if added := unsettled - dict(self._watched).keys():
            places = {name: place for place, name in enumerate(self._names)}
            self._watched += tuple((name, places.get(name, sys.maxsize)) for name in sorted(added))
        self._has_read_data |= pruned.has_read_data
        self.varies = bool(self._watched) or self._has_read_data
        if not self.varies:
            return key
        if len(self._keys) >= MAX_REMEMBERED:
            self._keys = {}
        mark = hash(tuple(repr(config.all_kwargs()) for config in pruned.configs))
        marked = self._keys[self._place(key, args, kwargs)] = key[0], (*key[1], PrunedList(mark))
        return marked

    def _place(self, key: CacheKey, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
        found: list[Hashable] = [key]
        count = len(args)
        for name, place in self._watched:
            value = args[place] if place < count else kwargs.get(name)
            found.append(value if type(value) in SCALARS else _outline(value))
        return tuple(found)


class PrunedList(int):
    """In a key, the hash of a pruned list."""


def without_list(key: CacheKey) -> CacheKey:
    return key[0], tuple(part for part in key[1] if not isinstance(part, PrunedList))


def _outline(value: Any) -> Hashable:
    """All that a pruner can learn of an argument, short of reading memory."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.storage_offset() % 128
    if isinstance(value, tuple | list):
        return tuple(map(_outline, value))
    if is_descriptor(value):
        return _outline((value.base, value.shape, value.strides))
    if is_tensor(value):
        return _outline(getattr(value, "shape", None))
    return value if isinstance(value, Hashable) else repr(value)


class _NotingReads(dict[str, Any]):
    """A call's positional arguments by name, with the names that have been read. A copy reads them all."""

    @functools.cached_property
    def read(self) -> set[str]:
        return set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        # A dict that has its own iterator is unpacked through `__getitem__`.
        return super().__iter__()

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()


def _keywords_read_by(pruner: Callable[..., Any]) -> frozenset[str] | None:
    """The keyword arguments that a pruner can see, or None if that may be any."""
    while isinstance(pruner, functools.partial):
        pruner = pruner.func
    code = getattr(pruner, "__code__", None)
    return None if code is None else _keywords_in(code)


@functools.lru_cache(maxsize=256)
def _keywords_in(code: types.CodeType) -> frozenset[str] | None:
    named, _, rest = inspect.getargs(code)
    for step in dis.get_instructions(code):
        # Newer Pythons load two variables with one instruction.
        variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opcode in (*dis.haslocal, *dis.hasfree) and rest in variables:
            return None
    return frozenset(named)
