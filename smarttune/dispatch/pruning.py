"""Holding every call to a tuner's `early_config_prune`, without running that for every call.

The pruner may read more than the key shows: another size of the same bucket, or an argument that is not in the key.
So it is watched while it runs, and its answer is remembered for the values that it has read.
"""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import Autotuner

from smarttune.bench.launch import is_descriptor
from smarttune.bench.sandbox import METADATA, Redirect
from smarttune.bench.tensors import is_tensor
from smarttune.dispatch.keys import SCALARS, CacheKey
from smarttune.triton_compat.tuners import early_pruner, run_early_pruning

MAX_REMEMBERED = 1 << 14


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
        if self._has_read_data and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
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
