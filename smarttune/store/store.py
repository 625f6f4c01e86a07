"""The store as a session sees it."""

import os
from pathlib import Path

from smarttune.core.errors import InputError, SettingError
from smarttune.core.keys import StoreKey
from smarttune.store.exports import read_export
from smarttune.store.format import kernel_place, store_root
from smarttune.store.winners import Winner, WinnerFiles


class Store:
    """The folder that `SMARTTUNE_DIR` names, and the exports that are used ahead of it."""

    def __init__(self) -> None:
        # The winners of each file that `load_winners` has read, and of each value that SMARTTUNE_WINNERS has had.
        self.exports: dict[Path, list[Winner]] = {}
        self._by_variable: dict[str, list[Winner]] = {}

    def folder_of(self, key: StoreKey) -> Path:
        return store_root() / kernel_place(key)

    def winners_of(self, key: StoreKey) -> WinnerFiles:
        return WinnerFiles(self.folder_of(key), key)

    def exported_winners(self) -> list[Winner]:
        names = os.environ.get("SMARTTUNE_WINNERS", "")
        if names not in self._by_variable:
            paths = [Path(name.strip()).expanduser() for name in names.split(os.pathsep) if name.strip()]
            try:
                self._by_variable[names] = [winner for path in paths for winner in read_export(path)]
            except InputError as error:
                raise SettingError(f"SMARTTUNE_WINNERS: {error}") from None
        return [*self._by_variable[names], *(winner for winners in self.exports.values() for winner in winners)]
