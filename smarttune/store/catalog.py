"""Indexes of winners, by their keys and by their shapes. The folders of the store and the exports have one each."""

import abc
import heapq
import math
import os
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from smarttune.core.aliases import former_forms, renamed
from smarttune.core.concealing import revealed
from smarttune.core.config import Plain, key_text
from smarttune.core.keys import KeyShape, StoreKey
from smarttune.store.winner import Provenance, Rejection, Winner

# Shapes that have no size in common count as this many doublings apart.
UNRELATED_DOUBLINGS = 10.0
# In doublings. A value that differs, such as a dtype, matters more than any difference of sizes.
OTHER_VALUE_PENALTY = 10_000.0
# By a config's key, the `key_text` of each key at which it was rejected.
Rejections = Mapping[str, Set[str]]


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
        shared = [name for name in self._sizes if name in shape.sizes]
        squares = np.zeros(len(self.rows))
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
            value = shape.others[name]
            known = self._codes[name]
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


class Catalog(abc.ABC):
    """Winners that each have a name. It holds their keys and shapes, and loads only those that are asked for."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tables: dict[Provenance, ShapeTable] = {}
        self._by_key: dict[str, list[str]] = {}
        self._entries: dict[str, tuple[Provenance, str]] = {}
        # By name, the `key_text` of what has rejected configs, with them. They are grouped by config when asked for.
        self._rejected: dict[str, tuple[str, Rejection]] = {}
        self._grouped: dict[Provenance, dict[str, set[str]]] | None = None

    @abc.abstractmethod
    def load(self, name: str) -> Winner | None:
        """None if it has gone, or is damaged."""

    def at_key(self, key: Mapping[str, Plain]) -> list[Winner]:
        """The winners with these values in their key, whatever their kernel."""
        texts = {key_text(key), in_clear := key_text(revealed(key)), *former_forms(in_clear)}
        with self._lock:
            self._update()
            names = sorted(name for text in texts for name in self._by_key.get(text, ()))
        return [winner.with_present_digests() for winner in map(self.load, names) if winner is not None]

    def neighbours(self, is_wanted: Callable[[Provenance], bool], shape: KeyShape, count: int) -> list[Neighbour]:
        with self._lock:
            self._update()
            tables = [table for provenance, table in self._tables.items() if is_wanted(provenance)]
            return [each for table in tables for each in table.nearest(shape, count, OTHER_VALUE_PENALTY)]

    def rejections(self, is_wanted: Callable[[Provenance], bool]) -> list[Rejections]:
        """Those of each wanted provenance. They never change once they have been returned."""
        with self._lock:
            self._update()
            if self._grouped is None:
                self._grouped = {}
                for text, rejection in self._rejected.values():
                    by_config = self._grouped.setdefault(rejection.provenance, {})
                    for config in rejection.configs:
                        by_config.setdefault(config, set()).add(text)
            return [found for provenance, found in self._grouped.items() if is_wanted(provenance)]

    @abc.abstractmethod
    def _update(self) -> None:
        """Add and remove what has changed. The lock is held."""

    def _add(self, name: str, provenance: Provenance, key: Mapping[str, Plain], shape: KeyShape) -> None:
        self._entries[name] = provenance, (text := key_text(key))
        self._by_key.setdefault(text, []).append(name)
        if provenance not in self._tables:
            self._tables[provenance] = ShapeTable()
        self._tables[provenance].add(name, shape)

    def _add_rejection(self, name: str, rejection: Rejection) -> None:
        if rejection.configs:
            self._rejected[name] = renamed(key_text(rejection.key)), rejection
            self._grouped = None

    def _remove(self, name: str) -> None:
        if self._rejected.pop(name, None):
            self._grouped = None
        if name in self._entries:
            provenance, text = self._entries.pop(name)
            self._by_key[text].remove(name)
            self._tables[provenance].remove(name)


class ExportCatalog(Catalog):
    """The winners of an export. They are indexed when the first is asked for."""

    def __init__(self, winners: Sequence[Winner]) -> None:
        super().__init__()
        self.winners = winners

    def sources_of(self, kernel: str) -> set[str]:
        """The source digests of a kernel's winners, as the export has them."""
        with self._lock:
            self._update()
            return {provenance.source for provenance in self._tables if provenance.kernel == kernel}

    def load(self, name: str) -> Winner:
        return self.winners[int(name)]

    def _update(self) -> None:
        for place in range(len(self._entries), len(self.winners)):
            winner = self.winners[place]
            # The zeros make the names sort as the winners do, and ahead of the names of files.
            name = f"{place:020}"
            self._add(name, winner.provenance, winner.key, winner.shape)
            self._add_rejection(name, Rejection(winner.provenance, winner.key, winner.rejected))


class ExportCatalogs:
    """Keeps the catalog of each export for as long as that is loaded."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._by_identity = dict[int, ExportCatalog]()

    def of(self, exports: Iterable[Sequence[Winner]]) -> list[ExportCatalog]:
        # After a fork, a catalog's lock may be held by a thread that no longer exists.
        known = self._by_identity if self._process == os.getpid() else {}
        found = {id(winners): known.get(id(winners)) or ExportCatalog(winners) for winners in exports if winners}
        self._by_identity = found
        self._process = os.getpid()
        return list(found.values())


def merged_rejections(several: Iterable[Rejections]) -> Rejections:
    merged: dict[str, Set[str]] = {}
    for rejections in several:
        for stored, keys in rejections.items():
            config = renamed(stored) if "#" in stored else stored
            merged[config] = merged[config] | keys if config in merged else keys
    return merged


def nearest_winners(
    catalogs: Sequence[Catalog],
    key: StoreKey,
    arguments: Mapping[str, Plain],
    count: int,
    differences: tuple[bool, ...],
) -> list[Winner]:
    """The nearest of the winners whose provenance has just these `differences` from the key.

    A winner that is both exported and stored comes once, with the timings that the store has.
    """

    def is_wanted(provenance: Provenance) -> bool:
        return provenance.differences(key) == differences and provenance.can_run_like(key)

    shape = KeyShape.of({**key.key, **arguments})
    asked = count
    while True:
        near = [(each, catalog) for catalog in catalogs for each in catalog.neighbours(is_wanted, shape, asked)]
        found, unreadable = _load_nearest(near, count)
        # A file may have been damaged since it was indexed, or in a part that the index does not read.
        if count + unreadable <= asked:
            return found
        asked = count + 2 * unreadable


def _load_nearest(near: Iterable[tuple[Neighbour, Catalog]], count: int) -> tuple[list[Winner], int]:
    """The winners, and how many could not be read."""
    found: dict[tuple[object, ...], Winner] = {}
    farthest = 0.0
    unreadable = 0
    for neighbour, catalog in sorted(near, key=lambda pair: pair[0]):
        if len(found) >= count and neighbour.distance > farthest:
            break
        if stored := catalog.load(neighbour.name):
            winner = stored.with_present_digests()
            if winner.identity not in found or winner.timings:
                found[winner.identity] = winner
                farthest = neighbour.distance
        else:
            unreadable += 1
    return list(found.values())[:count], unreadable
