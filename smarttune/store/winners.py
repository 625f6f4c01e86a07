"""Stored winners: a file for each key and each list of configs that it was tuned on."""

import contextlib
import fnmatch
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from smarttune.core.aliases import renamed
from smarttune.core.concealing import Redactor
from smarttune.core.config import key_text, stable_digest
from smarttune.core.files import write_atomically
from smarttune.core.keys import StoreKey
from smarttune.store.chronology import stamped
from smarttune.store.folders import SUFFIX as SUFFIX
from smarttune.store.folders import UNREADABLE, kernel_folder, read_winner, subfolders
from smarttune.store.format import FORMAT, store_root, study_id, warn_unwritable
from smarttune.store.former_names import alias_folder, load_all_aliases, places_of
from smarttune.store.winner import REJECTED_SUFFIX, Rejection, write_rejection
from smarttune.store.winner import Winner as Winner


class WinnerFiles:
    """The stored winners of one key. Trouble with them costs one warning, never the launch."""

    def __init__(self, folder: Path, key: StoreKey) -> None:
        self._key = key
        self._folder = folder
        self._id = study_id(key)
        # Why the last winner could not be stored.
        self.error: OSError | None = None

    @property
    def lock_path(self) -> Path:
        """The file that a process locks while it searches this key, so that others wait for its winner."""
        return self._folder / f"{self._id}.lock"

    def winners(self, space: str = "") -> list[Winner]:
        """Those of this key: first those of the list with this digest, and the oldest first, so that all agree."""
        found = (winner.with_present_digests() for winner in self._files().values())
        ours = (winner for winner in found if winner.is_of(self._key))
        return sorted(ours, key=lambda each: (not each.has_space(space), each.published))

    def of_same_name(self) -> list[Winner]:
        """Those with this key's values, of every kernel with this name, whatever its source, device and compiler."""
        alias_folder(self._folder, self._key).load()
        folders = subfolders(self._folder.parent).of(self._key.kernel)
        found = (winner for folder in folders for winner in folder.at_key(self._key.key))
        return [winner for winner in found if winner.kernel == self._key.kernel]

    def publish(self, winner: Winner, *, replace: bool) -> Winner:
        """Gives the winner that is now stored.

        Without `replace`, that is another process's if it came first, and its search was no less thorough.
        """
        names = [winner.space, winner.search, *filter(None, [winner.conditions])]
        path = self._folder / f"{self._id}-{stable_digest(*names)}{SUFFIX}"
        try:
            text = as_text(stamped(winner, self._folder, self._files().values()))
            try:
                write_atomically(path, text, replace=replace)
            except FileExistsError:
                first = read_winner(path)
                is_enough = first is not None and first.suffices_for(winner.effort, None)
                if first is not None and is_enough and first.holds_under(self._key):
                    return first
                write_atomically(path, text)
            for other, stored in self._files().items():
                if other != path and self._replaces(winner, stored.with_present_digests()):
                    other.unlink(missing_ok=True)
            self._revise_rejections(winner)
        except OSError as error:
            self.error = error
            warn_unwritable(error)
        return winner

    def adopt(self, winner: Winner, *, has_hook: bool = False, is_pruned: bool = False) -> None:
        """Store with an earlier release's winner what that did not record, and what its tuner shows now.

        That is its conditions, so that a later change to them is noticed, and whether it has a hook or was pruned.
        """
        # Reading the files also writes down the aliases that checking the winner has brought to light.
        files = self._files()
        learned: dict[str, Any] = {}
        if winner.conditions is None and not self._key.has_variables:
            learned |= {"conditions": dict(self._key.conditions), "is_adopted": True}
        if winner.is_pruned is None and (has_hook or is_pruned):
            learned |= {"has_hook": has_hook, "is_pruned": is_pruned}
        with contextlib.suppress(OSError):
            for path, found in files.items():
                if learned and (found.published, found.ms) == (winner.published, winner.ms):
                    write_atomically(path, as_text(replace(found, **learned)))

    def _files(self) -> dict[Path, Winner]:
        """The key's winners as they are stored, those under its former names included."""
        files: dict[Path, Winner] = {}
        for folder, key in places_of(self._folder, self._key):
            files |= kernel_folder(folder).winners_with_id(study_id(key))
        for winner in files.values():
            alias_folder(self._folder, self._key).remember(self._key.source, winner.digests)
        return files

    def _replaces(self, winner: Winner, older: Winner) -> bool:
        """A winner of another list, another kind of search or other conditions is kept, since it may still be used."""
        if not (older.has_space(winner.space) and older.has_search(winner.search)):
            return False
        return not self._key.has_variables if older.conditions is None else older.holds_under(self._key)

    def _revise_rejections(self, winner: Winner) -> None:
        """Of a search with no winner, keep what this one has neither tried again nor shown to be a false verdict."""
        for path in kernel_folder(self._folder).files_with_id(self._id, REJECTED_SUFFIX):
            with contextlib.suppress(*UNREADABLE):
                rejected = Rejection.read(path).configs
                untried = rejected - winner.timings.keys()
                if untried == rejected:
                    continue
                if untried and not any(map(winner.timings.get, rejected)):
                    write_rejection(self._folder, self._key, untried)
                path.unlink()


def as_text(winner: Winner) -> str:
    doubt = Redactor({**winner.key, **winner.arguments}).text(winner.doubt)
    return json.dumps({"format": FORMAT, **winner.to_json(), "doubt": doubt}) + "\n"


def stored_winners(kernel: str = "*") -> list[Winner]:
    """An earlier release does not see this one's winners, and may store a second one. Only the first is used."""
    first: dict[tuple[object, ...], Winner] = {}
    for winner in sorted(stored_winner_files(kernel).values(), key=lambda each: each.published):
        chosen_by = winner.timer, winner.space, renamed(winner.search), winner.is_adopted, repr(winner.conditions)
        first.setdefault((*winner.provenance[:4], key_text(winner.key), *chosen_by), winner)
    return sorted(first.values(), key=Winner.order)


def stored_winner_files(kernel: str = "*") -> dict[Path, Winner]:
    """The winners of all kernels whose names fit the pattern. Those of the same code have the same `source`.

    An earlier release's winners keep their digests, and so their export stays the same, until their kernel has newer
    winners too, or has been seen with other comments.
    """
    aliases = load_all_aliases()
    paths: Sequence[Path] = ()
    with contextlib.suppress(OSError):
        paths = sorted(store_root().glob(f"v{FORMAT}/*/*{SUFFIX}"))
    found = {path: each for path in paths if (each := read_winner(path)) and fnmatch.fnmatchcase(each.kernel, kernel)}
    forms = Counter(map(renamed, {winner.source for winner in found.values()}))
    moved_on = {source for source in forms if forms[source] > 1 or any(each.was_edited(source) for each in aliases)}
    return {
        path: each.with_present_digests() if renamed(each.source) in moved_on else each for path, each in found.items()
    }
