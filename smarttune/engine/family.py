"""What searches of one kernel share while they run: compile times, resources and timings."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import deque
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from smarttune.core.keys import PastSearch, StudyKey

if TYPE_CHECKING:
    from smarttune.search.search import Search

# A search learns from so many others, those with the nearest shapes.
MAX_RELATIVES = 8
# Learning costs milliseconds, so a search reads the others again only once their results have grown by this factor,
# and by so many more.
GROWTH = 1.25
MARGIN = 4


class Family:
    """The searches of one kernel on one device, from the start of the first until none is running."""

    def __init__(self) -> None:
        self.running: dict[Search, StudyKey] = {}
        # Of a search that has ended only the trials are kept, since the search itself keeps its call's tensors alive.
        # A server's kernel may always have a search running, so new ones read the earlier ones from the store.
        self._ended: deque[PastSearch] = deque(maxlen=MAX_RELATIVES)
        self._ended_results = 0
        # For each running search, how many results the others had when it last read them.
        self._read: dict[Search, int] = {}

    def teach(self, search: Search) -> None:
        """Give the search what the others have found, if enough of that is new."""
        if not search.learns_from_family:
            return
        others = {other: key for other, key in self.running.copy().items() if other is not search}
        found = self._ended_results + sum(other.result_count for other in others)
        if found >= GROWTH * self._read.get(search, 0) + MARGIN:
            self._read[search] = found
            distance = self.running[search].distance
            shapes = {other: PastSearch(key.specialisation, key.sizes, ()) for other, key in others.items()}
            nearest = sorted(shapes, key=lambda other: distance(shapes[other]))[:MAX_RELATIVES]
            relatives = [*self._ended.copy(), *(_so_far(other, others[other]) for other in nearest)]
            search.learn_from(sorted(relatives, key=distance)[:MAX_RELATIVES])

    def end(self, search: Search) -> None:
        if len(self._ended) < MAX_RELATIVES:
            self._ended_results += search.result_count
        self._ended.append(_so_far(search, self.running.pop(search)))
        self._read.pop(search, None)


def _so_far(search: Search, key: StudyKey) -> PastSearch:
    """The trials are copied, since another thread may be changing them."""
    return PastSearch(key.specialisation, key.sizes, list(map(copy.copy, search.trials)))


def family_name(key: StudyKey) -> Hashable:
    return key.kernel, key.source, key.device, key.compiler, key.timer


class Families:
    """The families that have a search running."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._families: dict[Hashable, Family] = {}

    @contextlib.contextmanager
    def joined(self, search: Search, key: StudyKey) -> Iterator[Family]:
        name = family_name(key)
        with self._lock:
            family = self._families.setdefault(name, Family())
            family.running[search] = key
        try:
            yield family
        finally:
            with self._lock:
                family.end(search)
                if not family.running:
                    del self._families[name]
