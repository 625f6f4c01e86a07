"""Stored winners: a file for each key and each list of configs that it was tuned on."""

import contextlib
import fnmatch
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from smarttune.core.config import digest
from smarttune.core.files import write_atomically
from smarttune.core.keys import StoreKey
from smarttune.store.folders import SUFFIX as SUFFIX
from smarttune.store.folders import kernel_folder, read_winner, subfolders
from smarttune.store.format import FORMAT, store_root, study_id, warn_unwritable
from smarttune.store.locks import exclusive
from smarttune.store.winner import Winner as Winner


class WinnerFiles:
    """The stored winners of one key. Trouble with them costs one warning, never the launch."""

    def __init__(self, folder: Path, key: StoreKey) -> None:
        self._key, self._folder, self._id = key, folder, study_id(key)
        # Why the last winner could not be stored.
        self.error: OSError | None = None

    @property
    def lock_path(self) -> Path:
        """The file that `locked` locks."""
        return self._folder / f"{self._id}.lock"

    def winners(self) -> list[Winner]:
        """Those of this key. The oldest comes first, so that all processes take the same."""
        found = self._files().values()
        return sorted((winner for winner in found if winner.is_of(self._key)), key=lambda each: each.published)

    def of_same_name(self) -> list[Winner]:
        """Those with this key's values, of every kernel with this name, whatever its source, device and compiler."""
        folders = subfolders(self._folder.parent).of(self._key.kernel)
        found = (winner for folder in folders for winner in folder.at_key(self._key.key))
        return [winner for winner in found if winner.kernel == self._key.kernel]

    def publish(self, winner: Winner, *, replace: bool) -> Winner:
        """Gives the winner that is now stored. Without `replace`, that is another process's if it came first."""
        names = [winner.space, winner.search, *filter(None, [winner.conditions])]
        path, text = self._folder / f"{self._id}-{digest(*names)}{SUFFIX}", _as_text(winner)
        try:
            try:
                write_atomically(path, text, replace=replace)
            except FileExistsError:
                first = read_winner(path)
                if first is not None and first.holds_under(self._key):
                    return first
                write_atomically(path, text)
            for other, older in self._files().items():
                outdated = replace or older.timings.keys() <= winner.timings.keys()
                if other != path and older.search == winner.search and outdated and self._supersedes(older):
                    other.unlink(missing_ok=True)
        except OSError as error:
            self.error = error
            warn_unwritable(error)
        return winner

    def adopt(self, winner: Winner) -> None:
        """Store the present conditions with a winner that has none, so that a later change to them is noticed."""
        if winner.conditions is not None or self._key.has_variables:
            return
        adopted = replace(winner, conditions=dict(self._key.conditions), is_adopted=True)
        with contextlib.suppress(OSError):
            for path, found in self._files().items():
                if found == winner:
                    write_atomically(path, _as_text(adopted))

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """One process searches, and the others wait for its winner. Where locks fail, `publish` still settles it."""
        return exclusive(self.lock_path, f"tuning {self._key.kernel}")

    def _files(self) -> dict[Path, Winner]:
        return kernel_folder(self._folder).winners_with_id(self._id)

    def _supersedes(self, older: Winner) -> bool:
        """A winner that was found under other conditions is kept, since those may come back."""
        return not self._key.has_variables if older.conditions is None else older.holds_under(self._key)


def _as_text(winner: Winner) -> str:
    return json.dumps({"format": FORMAT, **winner.to_json()}) + "\n"


def stored_winners(kernel: str = "*") -> list[Winner]:
    paths: Sequence[Path] = ()
    with contextlib.suppress(OSError):
        paths = sorted(store_root().glob(f"v{FORMAT}/*/*{SUFFIX}"))
    found = filter(None, map(read_winner, paths))
    return sorted((winner for winner in found if fnmatch.fnmatchcase(winner.kernel, kernel)), key=Winner.order)
