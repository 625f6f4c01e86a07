"""A table of shapes, which finds those nearest to another in a few operations on arrays."""

import heapq
import math
from array import array
from typing import NamedTuple

import numpy as np

from smarttune.core.aliases import former_forms
from smarttune.core.key_shapes import KeyShape

# Shapes that have no size in common count as this many doublings apart.
UNRELATED_DOUBLINGS = 10.0


class Neighbour(NamedTuple):
    """A row of a table. Neighbours sort by distance, and then so that every process has the same order."""

    distance: float
    sizes: tuple[float, ...]
    name: str


class ShapeTable:
    """Named shapes, which can be added and removed one at a time.

    Two shapes are compared on the names that both have. Their distance is the root mean square of the doublings
    between their sizes, plus a penalty for each other value that differs.
    """

    def __init__(self) -> None:
        self._blocks: dict[tuple[tuple[str, ...], tuple[str, ...]], _Block] = {}
        self._block_of: dict[str, _Block] = {}

    def add(self, name: str, shape: KeyShape) -> None:
        self.remove(name)
        columns = tuple(sorted(shape.sizes)), tuple(sorted(shape.others))
        if columns not in self._blocks:
            self._blocks[columns] = _Block(*columns)
        self._block_of[name] = self._blocks[columns]
        self._blocks[columns].add(name, shape)

    def remove(self, name: str) -> None:
        if name in self._block_of:
            self._block_of.pop(name).remove(name)

    def nearest(self, shape: KeyShape, count: int, penalty: float) -> list[Neighbour]:
        blocks = self._blocks.values() if count > 0 else ()
        return sorted(each for block in blocks if block.rows for each in block.nearest(shape, count, penalty))[:count]


class _Block:
    """The rows that have the same names, as a column for each: sizes as logarithms, and other values as codes."""

    def __init__(self, sizes: tuple[str, ...], others: tuple[str, ...]) -> None:
        self.rows: list[tuple[tuple[float, ...], str]] = []
        self._places: dict[str, int] = {}
        self._sizes = {name: array("d") for name in sizes}
        self._others = {name: array("d") for name in others}
        self._codes: dict[str, dict[object, int]] = {name: {} for name in others}

    def add(self, name: str, shape: KeyShape) -> None:
        self._places[name] = len(self.rows)
        self.rows.append((tuple(map(shape.sizes.__getitem__, self._sizes)), name))
        for column, logarithms in self._sizes.items():
            logarithms.append(_doublings(shape.sizes[column]))
        for column, codes in self._codes.items():
            self._others[column].append(codes.setdefault(shape.others[column], len(codes)))

    def remove(self, name: str) -> None:
        """The last row takes its place."""
        place = self._places[name]
        self._places[self.rows[-1][1]] = place
        del self._places[name]
        self.rows[place] = self.rows[-1]
        self.rows.pop()
        for column in (*self._sizes.values(), *self._others.values()):
            column[place] = column[-1]
            column.pop()

    def nearest(self, shape: KeyShape, count: int, penalty: float) -> list[Neighbour]:
        distances = self._distances(shape, penalty)
        last = min(count, len(distances)) - 1
        limit = np.partition(distances, last)[last]
        nearer = np.flatnonzero(distances < limit).tolist()
        tied = map(self.rows.__getitem__, np.flatnonzero(distances == limit).tolist())
        found = [Neighbour(float(distances[place]), *self.rows[place]) for place in nearer]
        return found + [Neighbour(float(limit), *row) for row in heapq.nsmallest(count - len(found), tied)]

    def _distances(self, shape: KeyShape, penalty: float) -> np.ndarray:
        shared, squares = [name for name in self._sizes if name in shape.sizes], np.zeros(len(self.rows))
        for name in shared:
            apart = np.frombuffer(self._sizes[name]) - _doublings(shape.sizes[name])
            squares += np.square(apart, out=apart)
        if shared:
            distances = np.sqrt(squares / len(shared))
        else:
            distances = squares + (UNRELATED_DOUBLINGS if shape.sizes or self._sizes else 0.0)
        # A name that is a size in one shape and something else in the other, such as None, differs too.
        differing = len(self._sizes.keys() & shape.others.keys()) + len(self._others.keys() & shape.sizes.keys())
        for name in self._others.keys() & shape.others.keys():
            value, known = shape.others[name], self._codes[name]
            # An earlier release has stored a value such as a jit function under its alias.
            forms = [value, *former_forms(value)] if isinstance(value, str) else [value]
            codes = [known[form] for form in forms if form in known]
            if not codes:
                differing += 1
            elif len(known) > 1:
                distances += penalty * np.all([np.frombuffer(self._others[name]) != code for code in codes], axis=0)
        # Rounding keeps equal distances equal, whatever the order of the sums.
        return np.round(distances + penalty * differing, 9)


def _doublings(size: float) -> float:
    return math.log2(abs(size) or 1)
