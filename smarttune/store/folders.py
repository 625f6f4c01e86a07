"""What this process knows of the store's folders, so that a look-up reads only the files that it returns.

The files remain the truth. An index says only where to look, and is brought up to date before each use.
"""

import contextlib
import functools
import io
import json
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from smarttune.core.config import config_key
from smarttune.core.errors import warn_once
from smarttune.core.host import is_host_trouble
from smarttune.core.keys import KeyShape
from smarttune.core.trial import FAULTS
from smarttune.store.catalog import Catalog, Neighbour, ShapeTable
from smarttune.store.listing import Listing
from smarttune.store.winner import REJECTED_SUFFIX, Provenance, Rejection, Winner, stored_config_key

SUFFIX = ".winner.json"
PAST_SUFFIX = ".jsonl"
USE_SUFFIX = ".use"
UNREADABLE = (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError)


class KernelFolder(Catalog):
    """The index of one kernel's folder. A key's own winners are found by the files' names alone.

    The first question about other keys reads every winner once, and later ones read only new files. So it is with
    past searches.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._listing = Listing(path, (SUFFIX, PAST_SUFFIX, REJECTED_SUFFIX, USE_SUFFIX))
        self._latest_stamp = 0.0
        self._by_id: dict[str, set[str]] = {}
        self._past_searches = ShapeTable()
        # The files that are still to be read. One that is damaged stays here, since it may be only half copied.
        self._unread: dict[str, set[str]] = {SUFFIX: set(), PAST_SUFFIX: set(), REJECTED_SUFFIX: set()}

    def load(self, name: str) -> Winner | None:
        return read_winner(self.path / name)

    def winners_with_id(self, study_id: str) -> dict[Path, Winner]:
        return {path: winner for path in self.files_with_id(study_id, SUFFIX) if (winner := read_winner(path))}

    def files_with_id(self, study_id: str, suffix: str) -> list[Path]:
        with self._lock:
            self._follow()
            return [self.path / name for name in sorted(self._by_id.get(study_id, ())) if name.endswith(suffix)]

    def sample(self) -> Provenance | None:
        """That of any one winner. All in a folder have the same source, device and compiler."""
        with self._lock:
            self._follow()
            if self._entries:
                return next(iter(self._entries.values()))[0]
            name = next((name for name in self._unread[SUFFIX] if self._tried(self._index_winner, name)), None)
            self._unread[SUFFIX].discard(name or "")
            return None if name is None else self._entries[name][0]

    def latest_stamp(self, *, reads_all: bool) -> float:
        """When the last of the winners was stored. Without `reads_all`, only those in the index so far count."""
        with self._lock:
            if reads_all:
                self._update()
            return self._latest_stamp

    def past_searches(self, shape: KeyShape, count: int) -> list[Neighbour]:
        """Another specialisation counts as one more doubling of every size."""
        with self._lock:
            self._follow()
            self._index_new(PAST_SUFFIX, self._index_past_search)
            return self._past_searches.nearest(shape, count, penalty=1.0)

    def _update(self) -> None:
        self._follow()
        self._index_new(SUFFIX, self._index_winner)
        self._index_new(REJECTED_SUFFIX, lambda name: self._add_rejection(name, Rejection.read(self.path / name)))

    def _follow(self) -> None:
        for name, is_there in self._listing.changes().items():
            sets = [names for suffix, names in self._unread.items() if name.endswith(suffix)]
            if name.endswith(PAST_SUFFIX):
                self._past_searches.remove(name)
            else:
                self._remove(name)
                sets.append(self._by_id.setdefault(name.partition("-")[0], set()))
            for names in sets:
                (names.add if is_there else names.discard)(name)

    def _index_new(self, suffix: str, index: Callable[[str], None]) -> None:
        self._unread[suffix] = {name for name in self._unread[suffix] if not self._tried(index, name)}

    def _tried(self, index: Callable[[str], None], name: str) -> bool:
        """Whether the file could be added to the index."""
        try:
            index(name)
        except UNREADABLE as error:
            if name.endswith(SUFFIX):
                _report(self.path / name, error)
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
        if _lacks_rejections(content):
            rejected = _with_past_rejections(content, self.path).rejected
        else:
            rejected = frozenset(stored_config_key(dict(config)) for config in data.get("rejected", ()))
        self._latest_stamp = max(self._latest_stamp, float(data.get("published", 0.0)))
        self._remove(name)
        self._add(name, provenance, data["key"], shape)
        self._add_rejection(name, Rejection(provenance, data["key"], rejected))

    def _index_past_search(self, name: str) -> None:
        with (self.path / name).open("rb") as file:
            head = json.loads(file.readline())
        self._past_searches.add(name, past_shape(str(head["specialisation"]), tuple(map(int, head["sizes"]))))


class Subfolders:
    """The folders of all kernels in a store, by the kernel's name."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._listing = Listing(path)
        self._lock = threading.Lock()
        self._by_kernel: dict[str, set[str]] = {}

    def of(self, kernel: str) -> list[KernelFolder]:
        with self._lock:
            for name, is_there in self._listing.changes().items():
                names = self._by_kernel.setdefault(name.rpartition("-")[0], set())
                (names.add if is_there else names.discard)(name)
            found = sorted(self._by_kernel.get(kernel[:80], ()))
        return [kernel_folder(self._path / name) for name in found]


@functools.lru_cache(maxsize=4096)
def kernel_folder(path: Path) -> KernelFolder:
    return KernelFolder(path)


@functools.lru_cache(maxsize=16)
def subfolders(path: Path) -> Subfolders:
    return Subfolders(path)


def past_shape(specialisation: str, sizes: tuple[int, ...]) -> KeyShape:
    """Sizes are compared by their places, and only with as many others."""
    return KeyShape({f"{at} of {len(sizes)}": size for at, size in enumerate(sizes)}, {"": specialisation})


def read_file(path: str | Path) -> bytes:
    """Without `pathlib` and buffers, which would double the time for a small file."""
    with io.FileIO(path) as file:
        return file.readall()


def read_winner(path: Path) -> Winner | None:
    try:
        content = read_file(path)
        return _with_past_rejections(content, path.parent) if _lacks_rejections(content) else _parsed(content)
    except UNREADABLE as error:
        _report(path, error)
        return None


@functools.lru_cache(maxsize=256)
def _parsed(content: bytes) -> Winner:
    return Winner.from_json(json.loads(content))


def _lacks_rejections(content: bytes) -> bool:
    """Whether an earlier release wrote this winner, and noted that some configs failed but not how."""
    return content.rfind(b'"rejected": ') < 0 and b'"ms": null' in content


@functools.lru_cache(maxsize=256)
def _with_past_rejections(content: bytes, folder: Path) -> Winner:
    """The winner, with the rejected configs that its past search tells of."""
    winner = _parsed(content)
    faulty = set()
    with contextlib.suppress(*UNREADABLE):
        for record in map(json.loads, read_file(folder / f"{winner.study}{PAST_SUFFIX}").splitlines()[1:]):
            if record["status"] in FAULTS and not is_host_trouble(record.get("error")):
                faulty.add(config_key(record["config"]))
    return replace(winner, rejected=frozenset(key for key, ms in winner.timings.items() if not ms and key in faulty))


def _without_timings(content: bytes) -> Any:
    """A winner's file as JSON. The timings are nearly all of it, and are cut out if it is laid out as usual."""
    start = content.find(b'"timings": [')
    end = content.rfind(b'], "study": ')
    return json.loads((content[:start] + content[end + 3 :] if 0 < start < end else content).decode())


def _report(path: Path, error: Exception) -> None:
    if not isinstance(error, FileNotFoundError):
        warn_once(path.parent, f"the stored winner {path} is damaged, and is passed over: {error}")


# Another thread may have been changing an index, and may hold its lock.
os.register_at_fork(after_in_child=kernel_folder.cache_clear)
os.register_at_fork(after_in_child=subfolders.cache_clear)
