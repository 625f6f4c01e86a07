"""The grids of many configs at one call, worked out quickly and without touching the caller's tensors.

A grid function is mostly a closure over the call's sizes. A background search cannot call it later, when those
variables may have other values.
"""

import copy
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from smarttune.bench.launch import Grid, map_leaves
from smarttune.bench.sandbox import METADATA, Redirect
from smarttune.calls.kernel_arguments import BoundKernel, canonical_grid
from smarttune.core.config import Config
from smarttune.search.space import ABSENT, Space

# The most calls of a grid function with which a table is filled. Each takes some 20 us.
MAX_CALLS = 256


class _NeedsData(BaseException):
    """The signal that stops a callback which reaches for a tensor's memory."""


def only_metadata(*, and_addresses: bool = False) -> Redirect:
    """A context in which this thread can ask for a tensor's shape and dtype, and do nothing else with it."""

    def check(tensor: torch.Tensor, operation: str) -> torch.Tensor:
        if operation not in METADATA and not (and_addresses and operation == "data_ptr"):
            raise _NeedsData
        return tensor

    return Redirect(check)


class _Arguments(Mapping[str, Any]):
    """A launch's arguments, which note the names that are read. A heuristic runs only if its value is wanted."""

    def __init__(self, call: BoundKernel, values: Mapping[str, Any], read: set[str], heuristics: int) -> None:
        """Only the first so many `heuristics` have run."""
        self._call = call
        self._values = values
        self._read = read
        self._heuristics = call.heuristics[:heuristics]

    def __getitem__(self, name: str) -> Any:
        for place, (sets, heuristic) in reversed(list(enumerate(self._heuristics))):
            if sets == name:
                return heuristic(_Arguments(self._call, self._values, self._read, place))
        self._read.add(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values.keys() | dict(self._heuristics).keys())

    def __len__(self) -> int:
        return sum(1 for _ in self)


class GridTable:
    """The grids of one call. Configs that agree in all that the grid function reads share one call of it.

    A grid is None if the function fails or needs a tensor's contents, or if hooks or a wrapper could change it.
    """

    def __init__(self, call: BoundKernel, space: Space, *, has_pre_hooks: bool) -> None:
        self._call: BoundKernel | None = None if call.has_hooks or has_pre_hooks else call
        self._space = space
        defaults = {name: value for name, value in call.defaults.items() if name in call.parameters}
        self._untuned = defaults | call.option_defaults | call.given
        self._names: tuple[str, ...] = ()
        self._grids: dict[tuple[Any, ...], Grid | None] = {}

    def of(self, config: Mapping[str, Any]) -> Grid | None:
        if self._call is not None and self._read_values(config) not in self._grids:
            read = set(self._names)
            grid = self._evaluate(self._call, config, read)
            names = tuple(axis.name for axis in self._space.axes if axis.name in read)
            if names != self._names:
                self._names = names
                self._grids = {}
            self._grids[self._read_values(config)] = grid
        return self._grids.get(self._read_values(config))

    def fill(self) -> bool:
        """Work out all grids. Says whether every config has one."""
        names = None
        is_whole = False
        while self._call is not None and names != self._names:
            names = self._names
            configs = _one_of_each(self._space, self._names)
            is_whole = configs is not None and all(self.of(config) for config in configs if names == self._names)
        return is_whole

    def is_empty(self) -> bool:
        """Whether no config would launch anything."""
        is_first_empty = 0 in (self.of(self._space.config(self._space.examples[0])) or ())
        return is_first_empty and self.fill() and all(grid and 0 in grid for grid in self._grids.values())

    def detached(self) -> "GridTable":
        """The grids so far, without the call and its tensors."""
        table = copy.copy(self)
        vars(table).update(_call=None, _untuned={}, _grids=dict(self._grids))
        return table

    def _read_values(self, config: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(config.get(name, ABSENT) for name in self._names)

    def _evaluate(self, call: BoundKernel, config: Mapping[str, Any], read: set[str]) -> Grid | None:
        if not callable(call.grid):
            return canonical_grid(call.grid)
        arguments = _Arguments(call, {**self._untuned, **config}, read, len(call.heuristics))
        try:
            with only_metadata():
                return canonical_grid(call.grid(arguments))
        except (Exception, _NeedsData):
            return None


@functools.lru_cache(maxsize=32)
def _one_of_each(space: Space, names: tuple[str, ...]) -> list[Config] | None:
    """A config for each combination of these parameters' values, or None if there are too many."""
    example = space.examples[0]
    places = [place for place, axis in enumerate(space.axes) if axis.name in names]
    points = space.points
    if points is None:
        if math.prod(len(space.axes[place]) for place in places) > MAX_CALLS:
            return None
        ways = (range(len(axis)) if at in places else [example[at]] for at, axis in enumerate(space.axes))
        points = list(itertools.product(*ways))
    distinct = dict(zip(map(operator.itemgetter(*places), points), points, strict=True)) if places else {0: example}
    return list(map(space.config, distinct.values())) if len(distinct) <= MAX_CALLS else None


def final_arguments(call: BoundKernel, config: Config) -> dict[str, Any] | None:
    """The arguments with the heuristics' values, or None if those fail or need a tensor's contents."""
    # A heuristic gets copies of the tensor descriptors, which it may change.
    given = {name: map_leaves(value, lambda leaf, _: leaf, name) for name, value in call.given.items()}
    arguments = call.option_defaults | given | config
    try:
        with only_metadata(and_addresses=True):
            for name, heuristic in call.heuristics:
                arguments[name] = heuristic(dict(arguments))
    except (Exception, _NeedsData):
        return None
    return arguments
