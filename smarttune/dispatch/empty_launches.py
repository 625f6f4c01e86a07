"""Repeated launches with an empty grid, as of an expert that gets no tokens.

Their key never gets a winner, and a later call with it may have work. So each launch has to show that it is empty.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from smarttune.dispatch.keys import CacheKey

_SIZED = frozenset({int, torch.Tensor, torch.nn.Parameter})


class HasWork(Exception):
    """The signal that stops a launch which was taken for an empty one, before anything has run."""


class EmptyLaunches:
    """One tuner's keys for which a call has had an empty grid under every config."""

    def __init__(self) -> None:
        # The sizes of the latest such call.
        self._sizes: dict[CacheKey, list[Any]] = {}

    def __contains__(self, key: CacheKey) -> bool:
        return key in self._sizes

    def add(self, key: CacheKey, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._sizes[key] = _sizes_of(args, kwargs)

    def grid_for(self, key: CacheKey, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A grid that launches nothing or raises `HasWork`, or None if the call needs a closer look."""
        grid = kwargs.get("grid")
        if not callable(grid):
            return grid if grid and 0 in grid else None
        # With other sizes, the grid may be empty under one config only.
        if self._sizes[key] != _sizes_of(args, kwargs):
            return None

        def empty_grid(arguments: Mapping[str, Any]) -> Any:
            if 0 not in (sizes := grid(arguments)):
                raise HasWork
            return sizes

        return empty_grid


def _sizes_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    values = *args, *kwargs.values()
    return [each if type(each) is int else each.shape for each in values if type(each) in _SIZED]
