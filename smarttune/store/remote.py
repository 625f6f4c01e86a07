"""Sending parts of the store to a machine that cannot see it, and merging back what that machine has added."""

import hashlib
import json
import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from smarttune.core.files import write_atomically
from smarttune.core.keys import StoreKey, StudyKey
from smarttune.store.format import FORMAT, REJECTED_SUFFIX, WINNER_SUFFIX, kernel_place, study_id
from smarttune.store.index import kernel_folder
from smarttune.store.legacy import ALIASES_SUFFIX, Aliases, Migration
from smarttune.store.store import Store, nearest_past_searches
from smarttune.store.usage import stamped
from smarttune.store.winner import Winner

# By a file's path in the store.
Files = Mapping[str, bytes]
# The digest of what was sent, and what the file holds now. Each is None if there is no such file.
Changes = Mapping[str, tuple[str | None, bytes | None]]
_SUFFIXES = "|".join(map(re.escape, (".journal", ".jsonl", WINNER_SUFFIX, REJECTED_SUFFIX)))
_NAME = re.compile(rf"v{FORMAT}/[^/]+(-[0-9a-f]{{16}}/[0-9a-f-]+({_SUFFIXES})|{re.escape(ALIASES_SUFFIX)}/[0-9a-f-]+)")


def files_for(root: Path, key: StoreKey) -> Files:
    """The key's winners and study, its kernel's aliases, and what a warm start would read."""
    folder = root / kernel_place(key)
    nearest = nearest_past_searches(folder, key) if isinstance(key, StudyKey) else []
    paths = [*folder.glob(f"{study_id(key)}*"), *Aliases(key.kernel, folder.parent).folder.glob("*"), *nearest]
    names = filter(_NAME.fullmatch, (path.relative_to(root).as_posix() for path in paths))
    contents = {name: _read(root / name) for name in names}
    return {name: content for name, content in contents.items() if content}


def apply_changes(root: Path, changes: Changes) -> bool:
    """Merge a worker's changes into the store. Returns False if another winner was stored meanwhile, which stays."""
    for name in changes:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is no file of the store")
    outdated = {name for name, (sent, _) in changes.items() if _digest(_read(root / name)) != sent}
    # Winners go last: once one is there, its shape counts as done.
    for name in sorted(changes, key=lambda name: (changes[name][1] is None, name.endswith(WINNER_SUFFIX))):
        content = changes[name][1]
        if content is not None and name.endswith(".journal"):
            _append_new_lines(root / name, content)
        elif name in outdated:
            if content is not None and name.endswith(".jsonl"):
                _merge_past_search(root / name, content)
        elif content is None:
            (root / name).unlink(missing_ok=True)
        else:
            write_atomically(root / name, _restamped(root / name, content) if name.endswith(WINNER_SUFFIX) else content)
    for folder in {(root / name).parent for name in changes}:
        kernel_folder(folder).refresh()
    return not any(name.endswith(WINNER_SUFFIX) for name in outdated)


def _restamped(path: Path, content: bytes) -> bytes:
    """Stamp a new winner again, since the other machine saw neither this store's clock nor all its sources."""
    try:
        winner = Winner.from_json(json.loads(content))
    except ValueError:
        return content
    folder = kernel_folder(path.parent)
    folder.refresh()
    rivals = folder.winners_with_id(path.name.partition("-")[0])
    if path in rivals and rivals[path].published == winner.published:
        return content
    return stamped(replace(winner, published=time.time()), path.parent, rivals.values()).to_file().encode()


def _append_new_lines(journal: Path, content: bytes) -> None:
    """Append the lines that the journal lacks. Each names its writer, so it can follow what others have appended."""
    from smarttune.store.studies import appending

    journal.parent.mkdir(parents=True, exist_ok=True)
    with appending(journal) as file:
        known = set(journal.read_bytes().splitlines(keepends=True))
        file.writelines(line for line in content.splitlines(keepends=True) if line not in known)


def _merge_past_search(path: Path, content: bytes) -> None:
    ours, theirs = (each.splitlines(keepends=True) for each in (_read(path) or content, content))
    if ours[0] == theirs[0]:
        write_atomically(path, b"".join(dict.fromkeys([*ours, *theirs])))


class RemoteStore(Store):
    """A Dask worker's temporary store. It starts empty, and fetches a key's files from the caller when first asked."""

    keeps_records = False

    def __init__(self, root: Path, fetch: Callable[[StoreKey], Files], local: Store) -> None:
        super().__init__()
        self.root = root
        self._fetch = fetch
        self.exports = local.exports
        self._studies: set[str] = set()
        self._fetched: dict[str, str | None] = {}
        self._lock = threading.Lock()

    def folder_of(self, key: StoreKey) -> Path:
        folder = self.root / kernel_place(key)
        with self._lock:
            if study_id(key) not in self._studies:
                # The key's own files come first, since they include the aliases that give its former names.
                self._fetch_files(key)
                for former in Migration(folder, key).keys[1:]:
                    self._fetch_files(former)
                self._studies.add(study_id(key))
        return folder

    def changes(self) -> Changes:
        here = (path.relative_to(self.root).as_posix() for path in self.root.glob("*/*/*"))
        now = {name: _read(self.root / name) for name in {*self._fetched, *filter(_NAME.fullmatch, here)}}
        return {
            name: (self._fetched.get(name), new) for name, new in now.items() if _digest(new) != self._fetched.get(name)
        }

    def _fetch_files(self, key: StoreKey) -> None:
        for name, content in self._fetch(key).items():
            if _NAME.fullmatch(name) and name not in self._fetched and not (self.root / name).exists():
                write_atomically(self.root / name, content)
                self._fetched[name] = _digest(content)


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes() or None
    except FileNotFoundError:
        return None


def _digest(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()
