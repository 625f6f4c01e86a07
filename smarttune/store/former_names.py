"""Finding what earlier releases stored under digests of code as it was written, which `core/aliases.py` describes.

Nothing is moved or rewritten, so a read-only store works, and so does an earlier release that shares the store. An
alias can be worked out only from the old text. It is therefore written down when it is first met, and then outlasts
new comments.
"""

import contextlib
import functools
import json
import os
import re
import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from smarttune.core.aliases import (
    alias_as_written,
    digests_in,
    digests_of_values,
    former_forms,
    note_alias,
    present_digests_of,
)
from smarttune.core.concealing import revealed
from smarttune.core.files import write_atomically
from smarttune.core.keys import StoreKey, StudyKey
from smarttune.store.format import FORMAT, kernel_place, store_root, study_id
from smarttune.store.listing import Listing

ALIASES_SUFFIX = ".aliases"
_EDITED = ".edited"
_PAIR = re.compile(r"([0-9a-f]{8,16})-([0-9a-f]{8,16})")
ALIAS_NAME = re.compile(rf"{_PAIR.pattern}|[0-9a-f]{{16}}{re.escape(_EDITED)}")


class AliasFolder:
    """One kernel's aliases in the store. Each is the name of a file, so processes need no lock to add one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._listing = Listing(path)
        self._lock = threading.Lock()
        self._names: set[str] = set()

    def load(self) -> None:
        with self._lock:
            for name, is_there in sorted(self._listing.changes().items()):
                (self._names.add if is_there else self._names.discard)(name)
                if is_there and (pair := _PAIR.fullmatch(name)):
                    note_alias(pair[2], pair[1], is_as_written=False)

    def present_digests(self) -> set[str]:
        with self._lock:
            return {name.partition("-")[2] for name in self._names}

    def was_edited(self, source: str) -> bool:
        """Whether a run has seen other comments or formatting than the old results of this source were stored with."""
        return f"{source}{_EDITED}" in self._names

    def remember(self, source: str, digests: Iterable[str]) -> None:
        """Write down those of the digests that are aliases. They have been found in results of this present source."""
        pairs = [(alias, present) for alias in digests for present in present_digests_of(alias)]
        names = {f"{alias}-{present}" for alias, present in pairs}
        if any(alias_as_written(present) not in (None, alias) for alias, present in pairs):
            names.add(f"{source}{_EDITED}")
        # In a read-only store, old results are still found for as long as the code keeps its old text.
        with contextlib.suppress(OSError):
            for name in names - self._names:
                write_atomically(self.path / name, "\n")


def alias_folder(folder: Path, key: StoreKey) -> AliasFolder:
    """`folder` is that of the key's results."""
    return _alias_folder(folder.with_name(f"{key.kernel[:80]}{ALIASES_SUFFIX}"))


def load_all_aliases() -> list[AliasFolder]:
    """For commands that read the whole store, and have no kernel to work aliases out from."""
    found = []
    with contextlib.suppress(OSError):
        found = list(map(_alias_folder, store_root().glob(f"v{FORMAT}/*{ALIASES_SUFFIX}")))
    for each in found:
        each.load()
    return found


def former_keys(folder: Path, key: StoreKey) -> list[StoreKey]:
    """The key as earlier releases may have had it."""
    alias_folder(folder, key).load()
    in_clear = revealed(key.key)
    forms = map(json.loads, former_forms(json.dumps([key.source, key.timer, in_clear])))
    with_aliases = [replace(key, source=source, timer=timer, key=values) for source, timer, values in forms]
    return with_aliases if in_clear == key.key else [replace(key, key=in_clear), *with_aliases]


def places_of(folder: Path, key: StoreKey) -> list[tuple[Path, StoreKey]]:
    """The key's folder with the key, and then each former key that has a folder."""
    former = [(folder.with_name(kernel_place(each).name), each) for each in former_keys(folder, key)]
    found = [(path, each) for path, each in former if os.access(path, os.F_OK)]
    for _, each in found:
        remember_key(folder, key, each.source)
    return [(folder, key), *found]


def folders_of(folder: Path, key: StoreKey) -> list[Path]:
    return list(dict.fromkeys(path for path, _ in places_of(folder, key)))


def study_file(folder: Path, key: StoreKey, suffix: str) -> Path:
    """A study that an earlier release began goes on in its old file."""
    paths = [path / f"{study_id(each)}{suffix}" for path, each in places_of(folder, key)]
    return next((path for path in paths if os.access(path, os.F_OK)), paths[0])


def remember_key(folder: Path, key: StoreKey, former_source: str) -> None:
    """Write down the aliases of a key whose kernel has old results."""
    if former_source == key.source:
        return
    rest = key.timer, key.key, key.conditions, key.specialisation if isinstance(key, StudyKey) else ""
    aliases = alias_folder(folder, key)
    # The text that was met first is the likeliest to be that of the old results.
    unknown = (digests_in(repr(rest)) | digests_of_values()) - aliases.present_digests()
    aliases.remember(key.source, [former_source, *filter(None, map(alias_as_written, unknown))])


@functools.lru_cache(maxsize=4096)
def _alias_folder(path: Path) -> AliasFolder:
    return AliasFolder(path)


os.register_at_fork(after_in_child=_alias_folder.cache_clear)
