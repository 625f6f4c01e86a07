"""`smarttune clean`: removing results from the store. It goes by the names of files, and follows no symbolic link."""

import contextlib
import fnmatch
import functools
import math
import os
import re
import shutil
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from smarttune.core.errors import InputError
from smarttune.store import records
from smarttune.store.format import FORMAT, REJECTED_SUFFIX, UNREADABLE, WINNER_SUFFIX, store_root, store_time
from smarttune.store.index import winner_in
from smarttune.store.legacy import ALIAS_NAME, USAGE_FILE, Aliases
from smarttune.store.locks import AbandonedLocks, remove_if_empty
from smarttune.store.usage import USE_NAME, superseded
from smarttune.store.winner import Winner

# A temporary file is renamed within milliseconds, unless its process was killed.
STALE_SECONDS = 60.0
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "": 86400}
_FOLDER = re.compile(r"(.+)-[0-9a-f]{16}", re.DOTALL)
_ID = "[0-9a-f]{16}"
# Exactly the names that any release has written. Every other file is someone else's.
_KINDS = {
    "winner": re.compile(rf"{_ID}-{_ID}{re.escape(WINNER_SUFFIX)}"),
    "study": re.compile(rf"{_ID}\.journal(\.damaged-\d+)?"),
    "past search": re.compile(rf"{_ID}\.jsonl|{_ID}-{_ID}{re.escape(REJECTED_SUFFIX)}"),
    "lock": re.compile(rf"(({_ID}(\.journal)?|search-\d+)\.lock|{_ID}\.journal\.append)(\.break)*"),
    "draft": re.compile(r"\.[0-9a-f]{32}\.tmp"),
    # These only describe a folder's results, and go with the last of them.
    "record": re.compile(f"{re.escape(USAGE_FILE)}|{USE_NAME.pattern}"),
}
_KIND = re.compile("|".join(f"(?P<{kind.replace(' ', '_')}>{name.pattern})" for kind, name in _KINDS.items()))
_RESULTS = ("winner", "study", "past search")


def read_age(text: str) -> float:
    """Seconds, from a text such as `30d`."""
    found = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+) *([smhdw]?)", text.strip())
    if found is None:
        raise InputError(f"--older-than takes days, or a number with s, m, h, d or w, as in 12h or 30d; got {text!r}")
    return float(found[1]) * _UNITS[found[2]]


@dataclass
class Cleaned:
    """What a cleaning has removed, or in a dry run would remove."""

    # By kernel, how many of each kind: "winner", "study", "past search", "binaries", "launches" or "leftover".
    counts: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    sizes: Counter[str] = field(default_factory=Counter)
    # The kernels that were left alone because a search is running.
    busy: set[str] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Folder:
    """A kernel's folder, with the files that it still has by kind."""

    path: Path
    kernel: str
    # The names of the files.
    files: dict[str, set[str]]
    # None for a damaged file.
    winners: dict[str, Winner | None]

    @property
    def sound_winners(self) -> list[Winner]:
        return [winner for name, winner in self.winners.items() if winner and name in self.files["winner"]]

    def paths(self, kind: str) -> list[Path]:
        return [self.path / name for name in sorted(self.files[kind])]

    @property
    def has_results(self) -> bool:
        return any(self.files[kind] for kind in _RESULTS)


class Cleaning:
    """One run of `smarttune clean`. A result goes only if it passes all filters."""

    def __init__(self, kernel: str, age: float | None, *, only_superseded: bool, is_dry_run: bool) -> None:
        self._pattern = kernel
        self._only_superseded = only_superseded
        self._is_dry_run = is_dry_run
        self._report = Cleaned()
        self._root = store_root()
        self._now = store_time(self._root)
        self._cutoff = None if age is None else self._now - age
        self._locks = AbandonedLocks(())
        # The implementations that only removed winners of `choose` name. Their results are stored under these names.
        self._implementations: set[str] = set()
        self._aliases_of = functools.cache(Aliases)

    def run(self) -> Cleaned:
        folders = [self._read(path, kernel) for path, kernel in self._folders_in(f"v{FORMAT}")]
        binaries = self._folders_in("binaries")
        locks = [*(folder.paths("lock") for folder in folders), *(_locks_in(path) for path, _ in binaries)]
        self._locks = AbandonedLocks(lock for of_folder in locks for lock in of_folder)
        before = [winner for folder in folders for winner in folder.sound_winners]
        named = (winner for winner in before if self._is_named(winner.kernel))
        removable = superseded(named) if self._only_superseded else None
        had_results = {folder for folder in folders if folder.has_results}
        busy = set()
        for folder in folders:
            if self._is_busy(folder.path):
                busy.add(folder)
            else:
                self._remove_winners(folder, removable)
        kept = [winner for folder in folders for winner in folder.sound_winners]
        released_names = _implementations(before) - _implementations(kept)
        self._implementations = released_names | {name[:80] for name in released_names}
        # A winner of `choose` has its study in another folder.
        used = {winner.study for winner in kept}
        released = {winner.study for winner in before} - used
        for folder in folders:
            # A search may have begun since the winners were removed.
            if folder in busy or self._is_busy(folder.path):
                busy.add(folder)
                continue
            self._remove_studies(folder, used, released)
            if self._is_named(folder.kernel):
                self._remove_leftovers(folder)
            if not folder.has_results and (folder in had_results or self._is_abandoned(folder)):
                self._remove_folder(folder)
        self._report.busy |= {folder.kernel for folder in busy if self._is_named(folder.kernel)}
        with_results = {folder.kernel[:80] for folder in folders if folder.has_results or folder in busy}
        self._remove_binaries(binaries, with_results)
        for kernel in {folder.path.name.rpartition("-")[0] for folder in had_results} - with_results:
            self._remove_aliases(kernel)
        self._remove_launches()
        return self._report

    def _folders_in(self, name: str) -> list[tuple[Path, str]]:
        parent = self._root / name
        try:
            found = [] if parent.is_symlink() or not parent.exists() else sorted(parent.iterdir())
        except OSError as error:
            raise InputError(f"cannot read {parent}: {error.strerror}") from None
        named = ((path, _FOLDER.fullmatch(path.name)) for path in found if _is_real(path, Path.is_dir))
        return [(path, match[1]) for path, match in named if match]

    def _read(self, path: Path, kernel: str) -> _Folder:
        files: dict[str, set[str]] = {kind: set() for kind in _KINDS}
        for entry in _entries(path):
            if (match := _KIND.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                files[str(match.lastgroup).replace("_", " ")].add(entry.name)
        winners = {name: _read_winner(path / name, self._aliases_of(kernel)) for name in sorted(files["winner"])}
        # A folder's name has only the start of a long name.
        return _Folder(path, next((each.kernel for each in winners.values() if each), kernel), files, winners)

    def _is_busy(self, folder: Path) -> bool:
        return any(map(self._locks.is_held, _locks_in(folder)))

    def _is_named(self, kernel: str) -> bool:
        is_spelled_out = kernel in (self._pattern, self._pattern[:80]) or kernel in self._implementations
        return is_spelled_out or fnmatch.fnmatchcase(kernel, self._pattern)

    def _is_old(self, when: float) -> bool:
        return self._cutoff is None or when < self._cutoff

    def _is_selected(self, kernel: str, paths: Iterable[Path]) -> bool:
        """Whether the files pass the filters. This is not for sound winners, which know when they were stored."""
        if self._only_superseded or not self._is_named(kernel):
            return False
        return self._cutoff is None or self._is_old(max(map(_modified, paths)))

    def _remove_winners(self, folder: _Folder, removable: set[Winner] | None) -> None:
        """If there is a set of `removable` winners, all other sound ones stay."""
        for name, winner in folder.winners.items():
            if winner is None:
                goes = self._is_selected(folder.kernel, [folder.path / name])
            else:
                goes = self._is_named(winner.kernel) and (removable is None or winner in removable)
                goes = goes and self._is_old(winner.published or _modified(folder.path / name))
            if goes:
                self._remove_file(folder, "winner", name)

    def _remove_studies(self, folder: _Folder, used: set[str], released: set[str]) -> None:
        studies: dict[str, dict[str, str]] = defaultdict(dict)
        for kind in ("study", "past search"):
            for name in sorted(folder.files[kind]):
                studies[name.partition(".")[0]][name] = kind
        for study, files in studies.items():
            paths = map(folder.path.joinpath, files)
            if study in released or (study not in used and self._is_selected(folder.kernel, paths)):
                for name, kind in files.items():
                    self._remove_file(folder, kind, name)

    def _is_abandoned(self, folder: _Folder) -> bool:
        """Whether a folder that had no results to begin with should go."""
        records = folder.paths("record")
        return self._is_selected(folder.kernel, records) if records else self._is_named(folder.kernel)

    def _remove_leftovers(self, folder: _Folder) -> None:
        """Remove what killed processes have left."""
        stale = [path for path in folder.paths("draft") if _modified(path) < self._now - STALE_SECONDS]
        for path in stale:
            self._remove(folder.kernel, "leftover", path, _unlink)
        for path in folder.paths("lock"):
            self._remove(folder.kernel, "leftover", path, self._locks.remove)

    def _remove_folder(self, folder: _Folder) -> None:
        for path in folder.paths("record"):
            self._remove(folder.kernel, None, path, _unlink)
        if not self._is_dry_run:
            remove_if_empty(folder.path)

    def _remove_binaries(self, folders: Iterable[tuple[Path, str]], with_results: set[str]) -> None:
        for path, name in folders:
            if name in with_results:
                continue
            has_lost_results = any(self._report.counts.get(name, Counter())[kind] for kind in _RESULTS)
            if has_lost_results or self._is_selected(name, [path, *_children(path, Path.is_dir)]):
                if self._is_busy(path):
                    self._report.busy.add(name)
                else:
                    configs = [each for each in _children(path, Path.is_dir) if re.fullmatch(_ID, each.name)]
                    self._remove_parts(name, "binaries", path, configs + _locks_in(path))

    def _remove_launches(self) -> None:
        """A program's record of launches goes by the name of its first kernel."""
        folder = self._root / records.FOLDER
        for path in _children(folder, Path.is_file) if _is_real(folder, Path.is_dir) else ():
            if (named := records.FILE_NAME.fullmatch(path.name)) and self._is_selected(named[1], [path]):
                self._remove_parts(named[1], "launches", folder, [path])

    def _remove_aliases(self, kernel: str) -> None:
        folder = Aliases(kernel).folder
        if _is_real(folder, Path.is_dir):
            self._remove_parts(kernel, None, folder, _children(folder, Path.is_file, ALIAS_NAME))

    def _remove_parts(self, kernel: str, kind: str | None, folder: Path, parts: list[Path]) -> None:
        """Remove what smarttune has written in the folder, and the folder too if that was all."""
        removed = [self._remove(kernel, None, each, shutil.rmtree if each.is_dir() else _unlink) for each in parts]
        if kind and removed and all(removed):
            self._report.counts[kernel][kind] += 1
        if not self._is_dry_run:
            remove_if_empty(folder)

    def _remove_file(self, folder: _Folder, kind: str, name: str) -> None:
        if self._remove(folder.kernel, kind, folder.path / name, _unlink):
            folder.files[kind].remove(name)

    def _remove(self, kernel: str, kind: str | None, path: Path, remove: Callable[[Path], object]) -> bool:
        """Remove the path, and say whether it is gone. Without a `kind`, only its bytes are counted."""
        size = _size(path)
        try:
            if not self._is_dry_run:
                remove(path)
        except OSError as error:
            self._report.errors.append(f"cannot remove {path}: {error.strerror}")
            return False
        if kind:
            self._report.counts[kernel][kind] += 1
        self._report.sizes[kernel] += size
        return True


def _implementations(winners: Iterable[Winner]) -> set[str]:
    return {name for winner in winners if winner.entry_point == "choose" for name in winner.kernel.split(" or ")}


def _read_winner(path: Path, aliases: Aliases) -> Winner | None:
    try:
        return aliases.renamed_winner(winner_in(path, with_timings=False))
    except UNREADABLE:
        return None


def _is_real(path: Path, is_of_kind: Callable[[Path], bool]) -> bool:
    return not path.is_symlink() and is_of_kind(path)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """There are none if the folder is gone or cannot be read."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []


def _children(folder: Path, is_of_kind: Callable[[Path], bool], named: re.Pattern[str] | None = None) -> list[Path]:
    """The folder's files or folders, without links."""
    paths = (folder / entry.name for entry in _entries(folder) if named is None or named.fullmatch(entry.name))
    with contextlib.suppress(OSError):
        return sorted(path for path in paths if _is_real(path, is_of_kind))
    return []


def _locks_in(folder: Path) -> list[Path]:
    return _children(folder, Path.is_file, _KINDS["lock"])


def _modified(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.lstat().st_mtime
    return math.inf


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        found = path.lstat()
        return sum(map(_size, _children(path, Path.exists))) if stat.S_ISDIR(found.st_mode) else found.st_size
    return 0


def _unlink(path: Path) -> None:
    path.unlink(missing_ok=True)
