"""The store as a session sees it."""

import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from smarttune.core.aliases import stands_for
from smarttune.core.config import Plain, key_text
from smarttune.core.errors import InputError, SettingError
from smarttune.core.keys import StoreKey
from smarttune.store.catalog import (
    Catalog,
    ExportCatalog,
    ExportCatalogs,
    Rejections,
    merged_rejections,
    nearest_winners,
)
from smarttune.store.exports import paths_in_variable, read_export
from smarttune.store.folders import kernel_folder, subfolders
from smarttune.store.format import FORMAT, kernel_place, store_root, warn_unwritable
from smarttune.store.former_names import alias_folder, folders_of, remember_key
from smarttune.store.rejections import write_rejection
from smarttune.store.winner import Provenance
from smarttune.store.winners import Winner, WinnerFiles


class Store:
    """The folder that `SMARTTUNE_DIR` names, and the exports that are used ahead of it."""

    def __init__(self) -> None:
        # The winners of each file that `load_winners` has read, and of each value that SMARTTUNE_WINNERS has had.
        self.exports: dict[Path, list[Winner]] = {}
        self._by_variable: dict[str, list[Winner]] = {}
        self._export_catalogs = ExportCatalogs()
        # By kernel's folder, those that could not be written there.
        self._unstored_rejections: dict[Path, Rejections] = {}

    def is_empty(self) -> bool:
        """Whether nothing was ever stored, and no export is loaded."""
        return not ((store_root() / f"v{FORMAT}").exists() or self.exported_winners())

    def folder_of(self, key: StoreKey) -> Path:
        return store_root() / kernel_place(key)

    def winners_of(self, key: StoreKey) -> WinnerFiles:
        return WinnerFiles(self.folder_of(key), key)

    def exported_winners(self) -> list[Winner]:
        return [winner for catalog in self._exports() for winner in catalog.winners]

    def exported(self, key: StoreKey) -> list[Winner]:
        """The exported winners of exactly this key."""
        return [winner for winner in self.exported_of_same_name(key) if winner.is_of(key)]

    def exported_of_same_name(self, key: StoreKey) -> list[Winner]:
        """Those with this key's values, of every kernel with this name, whatever its source, device and compiler."""
        if catalogs := self._exports():
            alias_folder(folder := self.folder_of(key), key).load()
            for source in {source for catalog in catalogs for source in catalog.sources_of(key.kernel)} - {key.source}:
                if stands_for(source, key.source):
                    remember_key(folder, key, source)
        found = (winner for catalog in catalogs for winner in catalog.at_key(key.key))
        return [winner for winner in found if winner.kernel == key.kernel]

    def nearby_winners(self, key: StoreKey, arguments: Mapping[str, Plain], count: int) -> list[Winner]:
        """Up to `count` stored and exported winners of this kernel, source, device and compiler, of any timer.

        `arguments` is like a study's key, and may be empty. Winners with the fewest differing values other than sizes
        come first, and among those the ones with the nearest sizes.
        """
        catalogs = [*self._exports(), *map(kernel_folder, folders_of(self.folder_of(key), key))]
        return nearest_winners(catalogs, key, arguments, count, (False, False, False))

    def related_winners(self, key: StoreKey, arguments: Mapping[str, Plain], count: int) -> list[Winner]:
        """As `nearby_winners`, but of an edited source, another compiler, or another GPU of the same architecture.

        Those that differ in the least come first, and `Winner.mismatch` says in what.
        """
        folders: dict[tuple[bool, ...], list[Catalog]] = {}
        alias_folder(own := self.folder_of(key), key).load()
        for folder in subfolders(own.parent).of(key.kernel):
            # Other winners in the folder may have recorded the architecture that this one lacks.
            if (sample := folder.sample()) and (sample.can_run_like(key) or not sample.architecture):
                folders.setdefault(sample.differences(key), []).append(folder)
        found: list[Winner] = []
        for differences in sorted(itertools.product((False, True), repeat=3), key=sum)[1:]:
            if len(found) < count:
                catalogs = [*self._exports(), *folders.get(differences, ())]
                found += nearest_winners(catalogs, key, arguments, count - len(found), differences)
        return found

    def rejections(self, key: StoreKey, *, with_related: bool = False) -> Rejections:
        """By config key, the `key_text` of each key at which the config gave a wrong result, crashed or hung.

        All that is stored or exported for this kernel, source, device and compiler counts, whatever its list, checks
        and timer. `with_related` adds what was found for the kernels that `related_winners` covers.
        """
        own = self.folder_of(key)
        folders = list(map(kernel_folder, folders_of(own, key)))
        if with_related:
            folders += [each for each in subfolders(own.parent).of(key.kernel) if each not in folders]

        def is_wanted(provenance: Provenance) -> bool:
            return provenance.can_run_like(key) and (with_related or not any(provenance.differences(key)))

        stored = [each for catalog in [*self._exports(), *folders] for each in catalog.rejections(is_wanted)]
        return merged_rejections([*stored, self._unstored_rejections.get(own, {})])

    def note_rejected(self, key: StoreKey, configs: Iterable[str]) -> None:
        """Add configs, by their keys, to those rejected at a key that has no winner yet. A winner replaces them."""
        folder, rejected = self.folder_of(key), {config: {key_text(key.key)} for config in configs}
        try:
            if rejected:
                write_rejection(folder, key, rejected)
        except OSError as error:
            self._unstored_rejections[folder] = merged_rejections([self._unstored_rejections.get(folder, {}), rejected])
            warn_unwritable(error)

    def _exports(self) -> list[ExportCatalog]:
        names = os.environ.get("SMARTTUNE_WINNERS", "")
        if names not in self._by_variable:
            try:
                self._by_variable[names] = [winner for path in paths_in_variable() for winner in read_export(path)]
            except InputError as error:
                raise SettingError(f"SMARTTUNE_WINNERS: {error}") from None
        return self._export_catalogs.of([self._by_variable[names], *self.exports.values()])
