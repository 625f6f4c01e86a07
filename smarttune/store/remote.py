"""Lending parts of the store to a machine that cannot see it, and taking back what that machine has added."""

import contextlib
import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from smarttune.core.files import write_whole
from smarttune.core.keys import StudyKey
from smarttune.core.scratch import ScratchFolder
from smarttune.store import paths as places
from smarttune.store.past_searches import nearest_past_searches
from smarttune.store.winners import SUFFIX

# By a file's path in the store.
Files = Mapping[str, bytes]
# The digest of what was lent, and what the file holds now. Each is None if there is no such file.
Changes = Mapping[str, tuple[str | None, bytes | None]]
_NAME = re.compile(rf"v{places.FORMAT}/[^/]+-[0-9a-f]{{16}}/[0-9a-f-]+(\.journal|\.jsonl|{re.escape(SUFFIX)})")


def lend(root: Path, study_key: StudyKey) -> Files:
    """The study_key's winners and study, and what a warm start would read."""
    folder = root / places.kernel_place(study_key)
    paths = [
        *folder.glob(f"{places.study_id(study_key)}*"),
        *(path for path, _ in nearest_past_searches(folder, study_key)),
    ]
    names = {path.relative_to(root).as_posix(): path for path in paths}
    return {name: content for name, path in names.items() if _NAME.fullmatch(name) and (content := _read(path))}


def take_back(root: Path, changes: Changes) -> bool:
    """False if another's winner has come in meanwhile. That stands. Studies that have grown meanwhile are merged."""
    for name in changes:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is no file of the store")
    outdated = {name for name, (lent, _) in changes.items() if _digest(_read(root / name)) != lent}
    # Winners go last: once one is there, its shape counts as done.
    for name in sorted(changes, key=lambda name: (changes[name][1] is None, name.endswith(SUFFIX))):
        content = changes[name][1]
        if content is not None and name.endswith(".journal"):
            _append_news(root / name, content)
        elif name in outdated:
            if content is not None and name.endswith(".jsonl"):
                _merge_past_search(root / name, content)
        elif content is None:
            (root / name).unlink(missing_ok=True)
        else:
            write_whole(root / name, content)
    return not any(name.endswith(SUFFIX) for name in outdated)


def _append_news(journal: Path, content: bytes) -> None:
    """Each line of a journal names its writer, so those that are new can follow whatever others have appended."""
    from smarttune.store.journal import appending

    journal.parent.mkdir(parents=True, exist_ok=True)
    with appending(journal) as file:
        known = set(journal.read_bytes().splitlines(keepends=True))
        file.writelines(line for line in content.splitlines(keepends=True) if line not in known)


def _merge_past_search(path: Path, content: bytes) -> None:
    ours, theirs = (each.splitlines(keepends=True) for each in (_read(path) or content, content))
    if ours[0] == theirs[0]:
        write_whole(path, b"".join(dict.fromkeys([*ours, *theirs])))


class RemoteStore:
    """A store that starts empty, and fetches each study_key's files when it is first asked for them."""

    def __init__(self, root: Path, fetch: Callable[[StudyKey], Files]) -> None:
        self.root, self._fetch = root, fetch
        self._studies: set[str] = set()
        self._lent: dict[str, str | None] = {}
        self._lock = threading.Lock()

    def provide(self, study_key: StudyKey) -> None:
        with self._lock:
            if places.study_id(study_key) in self._studies:
                return
            for name, content in self._fetch(study_key).items():
                if _NAME.fullmatch(name) and name not in self._lent and not (self.root / name).exists():
                    write_whole(self.root / name, content)
                    self._lent[name] = _digest(content)
            self._studies.add(places.study_id(study_key))

    def changes(self) -> Changes:
        here = (path.relative_to(self.root).as_posix() for path in self.root.glob("*/*/*"))
        now = {name: _read(self.root / name) for name in {*self._lent, *filter(_NAME.fullmatch, here)}}
        return {name: (self._lent.get(name), new) for name, new in now.items() if _digest(new) != self._lent.get(name)}


@contextlib.contextmanager
def borrowing(fetch: Callable[[StudyKey], Files]) -> Iterator[RemoteStore]:
    """Meanwhile, this process keeps its winners and studies in a borrowed store."""
    folder = ScratchFolder()
    places.borrowed = RemoteStore(folder.path, fetch)
    try:
        yield places.borrowed
    finally:
        places.borrowed = None
        folder.remove()


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes() or None
    except FileNotFoundError:
        return None


def _digest(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()
