"""Indexes of winners, by their keys and by their shapes. Each folder of the store has one, and so does each export.

A key's own winners are found by the names of their files. The first question about other keys reads every winner of
the kernel once, and later ones read only new files.
"""

import abc
import functools
import heapq
import io
import json
import math
import os
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from smarttune.core.config import Plain, key_text
from smarttune.core.errors import warn_once
from smarttune.core.keys import KeyShape
from smarttune.store import legacy
from smarttune.store.format import PAST_SUFFIX, REJECTED_SUFFIX, UNREADABLE, USE_SUFFIX, WINNER_SUFFIX
from smarttune.store.winner import Provenance, Rejection, Winner, stored_config_key

if TYPE_CHECKING:
    import numpy as np

# Shapes that have no size in common count as this many doublings apart.
UNRELATED_DOUBLINGS = 10.0
# In doublings. A value that differs, such as a dtype, matters more than any difference of sizes.
OTHER_VALUE_PENALTY = 10_000.0
# A folder with more files than this takes a while to list, so look-ups do that at most once in `LAG_SECONDS`.
LARGE_FOLDER = 200
LAG_SECONDS = 1.0
# Some file systems round times to 2 seconds, so for that long after a change a folder may change again unnoticed.
# Times that have fractions of a second are rounded to no more than a hundredth of that.
SETTLE_SECONDS = 2.0
# By a config's key, the `key_text` of each key at which it was rejected.
Rejections = Mapping[str, Set[str]]


class Listing:
    """The names in a folder that have one of some suffixes. It is listed again only if its times say it may differ."""

    def __init__(self, folder: Path, suffixes: tuple[str, ...] = ("",)) -> None:
        self._folder = folder
        self._suffixes = suffixes
        # Each file's inode, which shows when it has been replaced.
        self.inodes: dict[str, int] = {}
        # The folder's inode and times, since when they have been the same, and whether it was listed long after that.
        # Their own values say nothing of their age, since they are from another host's clock.
        self._status: tuple[int, ...] = ()
        self._since = 0.0
        self._is_settled = False

    def changes(self) -> dict[str, bool]:
        """The names that were added, replaced or removed since the last call, each with whether it is there now."""
        before = self.inodes
        try:
            self._update()
        except OSError:
            self.inodes = {}
            self._status = ()
        if before is self.inodes or before == self.inodes:
            return {}
        gone = dict.fromkeys(before.keys() - self.inodes.keys(), False)
        return gone | {name: True for name, inode in self.inodes.items() if before.get(name) != inode}

    def _update(self) -> None:
        # Unlike `stat`, opening a folder makes NFS ask its server.
        file = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            found = os.fstat(file)
        finally:
            os.close(file)
        status = found.st_dev, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
        if status != self._status:
            self._status = status
            self._since = time.monotonic()
        elif self._is_settled:
            return
        rounding = SETTLE_SECONDS / 100 if found.st_ctime_ns % 10**9 else SETTLE_SECONDS
        self._is_settled = time.monotonic() - self._since > rounding
        with os.scandir(self._folder) as entries:
            self.inodes = {entry.name: entry.inode() for entry in entries if entry.name.endswith(self._suffixes)}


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
        import numpy as np  # It would double the time of a command on a small store.

        distances = self._distances(shape, penalty)
        last = min(count, len(distances)) - 1
        limit = np.partition(distances, last)[last]
        nearer = np.flatnonzero(distances < limit).tolist()
        tied = map(self.rows.__getitem__, np.flatnonzero(distances == limit).tolist())
        found = [Neighbour(float(distances[place]), *self.rows[place]) for place in nearer]
        return found + [Neighbour(float(limit), *row) for row in heapq.nsmallest(count - len(found), tied)]

    def _distances(self, shape: KeyShape, penalty: float) -> "np.ndarray":
        import numpy as np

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
            code = self._codes[name].get(shape.others[name])
            if code is None:
                differing += 1
            elif len(self._codes[name]) > 1:
                distances += penalty * (np.frombuffer(self._others[name]) != code)
        # Rounding keeps equal distances equal, whatever the order of the sums.
        return np.round(distances + penalty * differing, 9)


def _doublings(size: float) -> float:
    return math.log2(abs(size) or 1)


class Index(abc.ABC):
    """Winners that each have a name. It holds their keys and shapes, and loads only those that are asked for."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tables: dict[Provenance, ShapeTable] = {}
        # The names of the winners, by their `key_text`.
        self._by_key: dict[str, list[str]] = {}
        self._entries: dict[str, tuple[Provenance, str]] = {}
        # By name, what has rejected configs. They are grouped by provenance and config when they are asked for.
        self._rejections: dict[str, Rejection] = {}
        self._grouped: dict[Provenance, dict[str, set[str]]] | None = None

    @abc.abstractmethod
    def load(self, name: str) -> Winner | None:
        """The winner, or None if it has gone or is damaged."""

    @abc.abstractmethod
    def _update(self) -> None:
        """Add and remove what has changed. The lock is held."""

    def at_keys(self, texts: Iterable[str]) -> list[Winner]:
        """The winners whose key has one of these `key_text`s, whatever their kernel."""
        with self._lock:
            self._update()
            names = sorted(name for text in texts for name in self._by_key.get(text, ()))
        return [winner for winner in map(self.load, names) if winner is not None]

    def neighbours(self, shape_for: Callable[[Provenance], KeyShape | None], count: int) -> list[Neighbour]:
        """The nearest winners of each provenance for which `shape_for` gives a shape."""
        found = []
        with self._lock:
            self._update()
            for provenance, table in self._tables.items():
                if shape := shape_for(provenance):
                    found += table.nearest(shape, count, OTHER_VALUE_PENALTY)
        return found

    def rejections(self) -> Mapping[Provenance, Rejections]:
        """The rejected configs. What is returned never changes afterwards."""
        with self._lock:
            self._update()
            if self._grouped is None:
                self._grouped = {}
                for rejection in self._rejections.values():
                    by_config = self._grouped.setdefault(rejection.provenance, {})
                    for config in rejection.configs:
                        by_config.setdefault(config, set()).add(rejection.key_text)
            return self._grouped

    def _add(self, name: str, provenance: Provenance, key: Mapping[str, Plain], shape: KeyShape) -> None:
        text = key_text(key)
        self._entries[name] = provenance, text
        self._by_key.setdefault(text, []).append(name)
        if provenance not in self._tables:
            self._tables[provenance] = ShapeTable()
        self._tables[provenance].add(name, shape)

    def _add_rejection(self, name: str, rejection: Rejection) -> None:
        if rejection.configs:
            self._rejections[name] = rejection
            self._grouped = None

    def _remove(self, name: str) -> None:
        if self._rejections.pop(name, None):
            self._grouped = None
        if name in self._entries:
            provenance, text = self._entries.pop(name)
            self._by_key[text].remove(name)
            self._tables[provenance].remove(name)


class ExportIndex(Index):
    """The winners of an export. They are indexed when the first is asked for."""

    def __init__(self, winners: Sequence[Winner]) -> None:
        super().__init__()
        self.winners = winners

    def load(self, name: str) -> Winner:
        return self.winners[int(name)]

    def _update(self) -> None:
        for place in range(len(self._entries), len(self.winners)):
            winner = self.winners[place]
            # The zeros make the names sort as the winners do, and ahead of the names of files.
            name = f"{place:020}"
            self._add(name, winner.provenance, winner.key, winner.shape)
            self._add_rejection(name, Rejection(winner.provenance, winner.key, winner.rejected))


class KernelFolder(Index):
    """The index of one kernel's folder, which also has its past searches. It follows the folder as that changes."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._listing = Listing(path, (WINNER_SUFFIX, PAST_SUFFIX, REJECTED_SUFFIX, USE_SUFFIX))
        self._listed_at = -math.inf
        self._latest_stamp = 0.0
        # The names of the files, by what they have before the first hyphen.
        self._by_id: dict[str, set[str]] = {}
        self._past_searches = ShapeTable()
        # The files that are still to be read. One that is damaged stays here, since it may be only half copied.
        self._unread: dict[str, set[str]] = {WINNER_SUFFIX: set(), PAST_SUFFIX: set(), REJECTED_SUFFIX: set()}

    def refresh(self) -> None:
        """Take note of the folder's changes now. Searches and writers call this, since they must not lag."""
        with self._lock:
            for name, is_there in self._listing.changes().items():
                sets = [names for suffix, names in self._unread.items() if name.endswith(suffix)]
                if name.endswith(PAST_SUFFIX):
                    self._past_searches.remove(name)
                else:
                    self._remove(name)
                    sets.append(self._by_id.setdefault(name.partition("-")[0], set()))
                for names in sets:
                    if is_there:
                        names.add(name)
                    else:
                        names.discard(name)
            self._listed_at = time.monotonic()

    def load(self, name: str) -> Winner | None:
        return read_winner(self.path / name)

    def files_with_id(self, study_id: str, suffix: str) -> list[Path]:
        with self._lock:
            self._refresh_if_due()
            return [self.path / name for name in sorted(self._by_id.get(study_id, ())) if name.endswith(suffix)]

    def winners_with_id(self, study_id: str) -> dict[Path, Winner]:
        found = {path: read_winner(path) for path in self.files_with_id(study_id, WINNER_SUFFIX)}
        return {path: winner for path, winner in found.items() if winner is not None}

    def provenance(self) -> Provenance | None:
        """That of any one winner. All in a folder have the same source, device and compiler."""
        with self._lock:
            self._refresh_if_due()
            if not self._entries:
                for name in self._unread[WINNER_SUFFIX]:
                    if self._try_to_index(name):
                        self._unread[WINNER_SUFFIX].remove(name)
                        break
            return next((provenance for provenance, _ in self._entries.values()), None)

    def latest_stamp(self, *, reads_all: bool) -> float:
        """When the last of the winners was stored. Without `reads_all`, only those in the index so far count."""
        with self._lock:
            if reads_all:
                self.refresh()
                self._index_new(WINNER_SUFFIX)
            return self._latest_stamp

    def past_searches(self, specialisation: str, sizes: tuple[int, ...], count: int) -> list[Neighbour]:
        """The nearest past searches. Another specialisation counts as one more doubling of every size."""
        with self._lock:
            self.refresh()
            self._index_new(PAST_SUFFIX)
            return self._past_searches.nearest(_past_shape(specialisation, sizes), count, penalty=1.0)

    def _refresh_if_due(self) -> None:
        if len(self._listing.inodes) <= LARGE_FOLDER or time.monotonic() > self._listed_at + LAG_SECONDS:
            self.refresh()

    def _update(self) -> None:
        self._refresh_if_due()
        self._index_new(WINNER_SUFFIX)
        self._index_new(REJECTED_SUFFIX)

    def _index_new(self, suffix: str) -> None:
        self._unread[suffix] = {name for name in self._unread[suffix] if not self._try_to_index(name)}

    def _try_to_index(self, name: str) -> bool:
        try:
            if name.endswith(WINNER_SUFFIX):
                self._index_winner(name)
            elif name.endswith(REJECTED_SUFFIX):
                self._add_rejection(name, Rejection.read(self.path / name))
            else:
                with (self.path / name).open("rb") as file:
                    head = json.loads(file.readline())
                self._past_searches.add(name, _past_shape(str(head["specialisation"]), tuple(map(int, head["sizes"]))))
        except UNREADABLE as error:
            if name.endswith(WINNER_SUFFIX):
                _warn_damaged(self.path / name, error)
            return False
        return True

    def _index_winner(self, name: str) -> None:
        content = read_file(f"{self.path}/{name}")
        data = _without_timings(content)
        named = data["kernel"], data["source"], data["device"], data["compiler"]
        provenance = Provenance.of(*named, data.get("architecture", ""))
        shape = KeyShape.of({**data["key"], **data.get("arguments", {})})
        # Lists and objects cannot be hashed, and must be refused before the index is changed.
        hash((provenance, *shape.others.values()))
        if legacy.lacks_rejections(content):
            rejected = legacy.with_rejections(_parsed(content), self.path).rejected
        else:
            rejected = frozenset(stored_config_key(**config) for config in data.get("rejected", ()))
        self._latest_stamp = max(self._latest_stamp, float(data.get("published", 0.0)))
        self._remove(name)
        self._add(name, provenance, data["key"], shape)
        self._add_rejection(name, Rejection(provenance, data["key"], rejected))


class _Subfolders:
    """The folders of all kernels in a store, by the kernel's name."""

    def __init__(self, path: Path) -> None:
        self._listing = Listing(path)
        self._lock = threading.Lock()
        self._by_kernel: dict[str, list[str]] = {}

    def of(self, kernel: str) -> list[str]:
        with self._lock:
            if self._listing.changes():
                self._by_kernel = {}
                for name in sorted(self._listing.inodes):
                    self._by_kernel.setdefault(name.rpartition("-")[0], []).append(name)
            return self._by_kernel.get(kernel[:80], [])


kernel_folder = functools.lru_cache(maxsize=4096)(KernelFolder)
_subfolders = functools.lru_cache(maxsize=16)(_Subfolders)
# Another thread may have been changing an index, and may hold its lock.
os.register_at_fork(after_in_child=kernel_folder.cache_clear)
os.register_at_fork(after_in_child=_subfolders.cache_clear)


def folders_of_same_name(folder: Path, kernel: str) -> list[KernelFolder]:
    """The folders beside this one, and itself, of every source, device and compiler of a kernel."""
    return [kernel_folder(folder.with_name(name)) for name in _subfolders(folder.parent).of(kernel)]


def read_file(path: str | Path) -> bytes:
    """Read without `pathlib` and buffers, which would double the time for a small file."""
    with io.FileIO(path) as file:
        return file.readall()


def read_winner(path: Path, *, with_timings: bool = True) -> Winner | None:
    """The winner in a file, or None if that is gone or damaged."""
    try:
        return winner_in(path, with_timings=with_timings)
    except UNREADABLE as error:
        _warn_damaged(path, error)
        return None


def winner_in(path: Path, *, with_timings: bool) -> Winner:
    """`read_winner` that raises. Passing over the timings saves most of the time and the memory."""
    content = read_file(path)
    if legacy.lacks_rejections(content):
        return legacy.with_rejections(_parsed(content), path.parent)
    return _parsed(content) if with_timings else Winner.from_json(_without_timings(content))


@functools.lru_cache(maxsize=256)
def _parsed(content: bytes) -> Winner:
    return Winner.from_json(json.loads(content))


def _without_timings(content: bytes) -> Any:
    """Parse a winner's file. The timings are nearly all of it, and are cut out if it is laid out as usual."""
    start = content.find(b'"timings": [')
    end = content.rfind(b'], "study": ')
    return json.loads((content[:start] + content[end + 3 :] if 0 < start < end else content).decode())


def _past_shape(specialisation: str, sizes: tuple[int, ...]) -> KeyShape:
    """A past search's shape. Sizes are compared by their places, and only with as many others."""
    return KeyShape({f"{at} of {len(sizes)}": size for at, size in enumerate(sizes)}, {"": specialisation})


def _warn_damaged(path: Path, error: Exception) -> None:
    if not isinstance(error, FileNotFoundError):
        warn_once(path.parent, f"the stored winner {path} is damaged, and is passed over: {error}")
