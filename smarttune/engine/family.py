"""What searches of one kernel share while they run: compile times, resources and timings."""

from __future__ import annotations

import contextlib
import copy
import threading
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
        self.members: dict[Search, StudyKey] = {}
        # For each member, how many results the others had when it last read them.
        self._read: dict[Search, int] = {}

    def teach(self, search: Search) -> None:
        """Give the search what the others have found, if enough of that is new."""
        if len(self.members) == 1 or search.is_exhaustive:
            return
        others = {other: key for other, key in self.members.copy().items() if other is not search}
        found = sum(other.result_count for other in others)
        if found >= GROWTH * self._read.get(search, 0) + MARGIN:
            self._read[search] = found
            shapes = {other: PastSearch(key.specialisation, key.sizes, ()) for other, key in others.items()}
            nearest = sorted(shapes, key=lambda other: self.members[search].distance(shapes[other]))[:MAX_RELATIVES]
            search.learn_from([_so_far(other, others[other]) for other in nearest])

    def forget(self, search: Search) -> None:
        del self.members[search]
        self._read.pop(search, None)


def _so_far(search: Search, key: StudyKey) -> PastSearch:
    """The trials are copied, since another thread may be changing them."""
    return PastSearch(key.specialisation, key.sizes, list(map(copy.copy, search.trials)))


class Families:
    """The families that have a search running."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._families: dict[Hashable, Family] = {}

    @contextlib.contextmanager
    def joined(self, search: Search, key: StudyKey) -> Iterator[Family]:
        name = key.kernel, key.source, key.device, key.compiler, key.timer
        with self._lock:
            family = self._families.setdefault(name, Family())
            # A server's kernel may always have a search running. New ones read those that have ended from the store.
            for ended in [each for each in family.members if each.has_ended][:-MAX_RELATIVES]:
                family.forget(ended)
            family.members[search] = key
        try:
            yield family
        finally:
            with self._lock:
                search.has_ended = True
                if all(each.has_ended for each in family.members):
                    del self._families[name]
