"""Stored winners: a file for each key and each list of configs that it was tuned on."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from smarttune.core.config import key_text, stable_digest
from smarttune.core.errors import warn_once
from smarttune.core.files import write_atomically
from smarttune.core.keys import StoreKey
from smarttune.store import legacy
from smarttune.store.format import (
    FORMAT,
    REJECTED_SUFFIX,
    UNREADABLE,
    WINNER_SUFFIX,
    store_root,
    study_id,
    warn_unwritable,
)
from smarttune.store.index import Index, folders_of_same_name, kernel_folder, read_winner
from smarttune.store.usage import stamped
from smarttune.store.winner import Rejection, Winner, write_rejection


class WinnerFiles:
    """The stored winners of one key. Trouble with them costs one warning, never the launch."""

    def __init__(self, folder: Path, key: StoreKey) -> None:
        self._key = key
        self._folder = folder
        self._index = kernel_folder(folder)
        self._id = study_id(key)
        # A process locks this file while it searches the key, so that others wait for its winner.
        self.lock_path = folder / f"{self._id}.lock"
        # Why the last winner could not be stored.
        self.error: OSError | None = None

    def winners(self, space: str = "", search: str = "") -> list[Winner]:
        """The key's winners: first those of this `space`, and the oldest first, so that all processes agree.

        Pass the `space` and the `search` that they will be compared with.
        """
        if os.access(self.lock_path, os.F_OK):
            # Whoever is about to search must see the winner of the process that had the lock before.
            self._index.refresh()
        ours = [winner for winner in self._files(space, search).values() if winner.is_of(self._key)]
        return sorted(ours, key=lambda each: (each.space != space, each.published))

    def of_same_name(self) -> list[Winner]:
        """The winners with this key's values, of every kernel with this name, whatever its source, GPU and compiler."""
        return winners_at_key(folders_of_same_name(self._folder, self._key.kernel), self._folder, self._key)

    def publish(self, winner: Winner, *, replace: bool) -> Winner:
        """Store a winner, and return the one that is now stored.

        Without `replace`, that is another process's if it came first, and its search was no less thorough.
        """
        path = self._path_of(winner)
        self._index.refresh()
        others = self._files(winner.space, winner.search)
        try:
            text = stamped(winner, self._folder, others.values()).to_file()
            try:
                write_atomically(path, text, replace=replace)
            except FileExistsError:
                first = read_winner(path)
                if first is not None and first.suffices_for(winner.effort, None) and first.holds_under(self._key):
                    return first
                write_atomically(path, text)
            for other, older in others.items():
                if other != path and self._replaces(winner, older):
                    other.unlink(missing_ok=True)
            self._revise_rejections(winner)
        except OSError as error:
            self.error = error
            warn_unwritable(error)
        finally:
            self._index.refresh()
        return winner

    def adopt(self, winner: Winner, *, has_hook: bool = False, is_pruned: bool = False) -> None:
        """Store a winner of an earlier release in today's form, with what its tuner shows now."""
        if winner.is_pruned is not None:
            return
        adopted = legacy.adopted(winner, self._key, has_hook=has_hook, is_pruned=is_pruned)
        path = self._path_of(adopted)
        for old_path, found in self._files(winner.space, winner.search).items():
            if (found.published, found.ms) == (winner.published, winner.ms) and (old_path, winner) != (path, adopted):
                with contextlib.suppress(OSError):
                    write_atomically(path, adopted.to_file(), replace=path == old_path)
                    if path != old_path:
                        old_path.unlink()
                self._index.refresh()

    def _path_of(self, winner: Winner) -> Path:
        conditions = [winner.conditions] if winner.conditions else []
        return self._folder / f"{self._id}-{stable_digest(winner.space, winner.search, *conditions)}{WINNER_SUFFIX}"

    def _files(self, space: str, search: str) -> dict[Path, Winner]:
        migration = legacy.Migration(self._folder, self._key)
        files: dict[Path, Winner] = {}
        # The key's own folder comes last, in case another process is just moving a winner there.
        for folder, key in reversed(migration.places()):
            files |= kernel_folder(folder).winners_with_id(study_id(key))
        return {path: migration.converted(winner, space, search) for path, winner in files.items()}

    def _replaces(self, winner: Winner, older: Winner) -> bool:
        """A winner of another list, another kind of search or other conditions is kept, since it may still be used."""
        if (older.space, older.search) != (winner.space, winner.search):
            return False
        return not self._key.has_variables if older.conditions is None else older.holds_under(self._key)

    def _revise_rejections(self, winner: Winner) -> None:
        """Of a search with no winner, keep what this one has neither tried again nor shown to be a false verdict."""
        for path in self._index.files_with_id(self._id, REJECTED_SUFFIX):
            with contextlib.suppress(*UNREADABLE):
                rejected = Rejection.read(path).configs
                untried = rejected - winner.timings.keys()
                if untried == rejected:
                    continue
                if untried and not any(map(winner.timings.get, rejected)):
                    write_rejection(self._folder, self._key, untried)
                path.unlink()


def winners_at_key(indexes: Iterable[Index], folder: Path, key: StoreKey, space: str = "") -> list[Winner]:
    """The winners in some indexes that have the key's values and its kernel's name. `folder` is the key's own."""
    migration = legacy.Migration(folder, key)
    texts = {key_text(each.key) for each in migration.keys}
    found = (winner for index in indexes for winner in index.at_keys(texts))
    return [migration.converted(winner, space) for winner in found if winner.kernel == key.kernel]


def stored_winners(kernel: str = "*", *, root: Path | None = None, with_timings: bool = True) -> list[Winner]:
    """The winners of all kernels whose names fit the pattern. `root` names any store but this machine's."""
    paths = stored_files(root or store_root(), WINNER_SUFFIX, may_fit(kernel))
    read = (read_winner(path, with_timings=with_timings) for path in paths)
    found = (winner for winner in read if winner and fnmatch.fnmatchcase(winner.kernel, kernel))
    renamed = legacy.renamed_winners(found, None if root is None else [root])
    return sorted(renamed, key=lambda winner: (winner.order(), winner.published))


def may_fit(pattern: str) -> Callable[[str], bool]:
    """Whether the kernel of a folder may fit the pattern. A folder has only the first 80 letters of its name."""
    start = re.split(r"[*?[]", pattern)[0][:80]
    return lambda name: name.startswith(start) if len(name) >= 80 else fnmatch.fnmatchcase(name, pattern)


def stored_files(root: Path, suffix: str, is_wanted: Callable[[str], bool]) -> Iterator[Path]:
    """A store's files of one kind. `is_wanted` gets up to 80 letters of a kernel's name."""
    parent = root / f"v{FORMAT}"
    for name in _names_in(parent):
        if is_wanted(name.rpartition("-")[0]):
            folder = parent / name
            yield from (folder / each for each in _names_in(folder) if each.endswith(suffix))


def _names_in(folder: Path) -> list[str]:
    """There are none if it is no folder, or has gone."""
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        warn_once(folder, f"{folder} cannot be read, and is passed over: {error.strerror}")
        return []
