"""The store as a session sees it: winners by key and by distance, rejected configs, and past searches."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path

from smarttune.core.concealing import Redactor
from smarttune.core.config import Plain, key_text
from smarttune.core.files import write_atomically
from smarttune.core.host import is_host_trouble
from smarttune.core.keys import KeyShape, PastSearch, StoreKey, StudyKey
from smarttune.core.trial import Status, Trial
from smarttune.store.bundles import Bundle
from smarttune.store.exports import Export, exports_in_variable
from smarttune.store.format import (
    FORMAT,
    PAST_SUFFIX,
    UNREADABLE,
    from_record,
    kernel_place,
    store_root,
    to_record,
    warn_unwritable,
)
from smarttune.store.index import ExportIndex, Index, Rejections, folders_of_same_name, kernel_folder
from smarttune.store.legacy import Migration
from smarttune.store.usage import record_use
from smarttune.store.winner import Provenance, Winner, write_rejection
from smarttune.store.winners import WinnerFiles, winners_at_key

# Only the nearest shapes are read, so that time and memory do not grow with the store.
MAX_PAST_SEARCHES = 8
# Each way in which a winner's source, device and compiler can differ from a key's, the least first.
_SAME, *_RELATED = sorted(itertools.product((False, True), repeat=3), key=sum)


class Store:
    """The folder that `SMARTTUNE_DIR` names, and the exports that are used ahead of it."""

    # Whether this process's launches are recorded in it.
    keeps_records = True

    def __init__(self) -> None:
        # Each file that `load_winners` has read, and the files of each value that SMARTTUNE_WINNERS has had.
        self.exports: dict[Path, Export] = {}
        self._by_variable: dict[str, list[Export]] = {}
        # By process and by the `id` of an export's list. After a fork, a thread that is gone may hold an index's lock.
        self._export_indexes: dict[tuple[int, int], ExportIndex] = {}
        # By kernel's folder, those that could not be written there.
        self._unstored_rejections: dict[Path, Rejections] = {}

    def is_empty(self) -> bool:
        """Whether nothing was ever stored, and no export is loaded."""
        return not ((store_root() / f"v{FORMAT}").exists() or self._exports())

    def folder_of(self, key: StoreKey) -> Path:
        return store_root() / kernel_place(key)

    def winners_of(self, key: StoreKey) -> WinnerFiles:
        return WinnerFiles(self.folder_of(key), key)

    def exported_winners(self) -> list[Winner]:
        return [winner for index in self._exports() for winner in index.winners]

    def exported(self, key: StoreKey, space: str = "") -> list[Winner]:
        """The exported winners of exactly this key. Pass the `space` that they will be compared with."""
        return [winner for winner in self.exported_of_same_name(key, space) if winner.is_of(key)]

    def exported_of_same_name(self, key: StoreKey, space: str = "") -> list[Winner]:
        """Those with this key's values, of every kernel with this name, whatever its source, device and compiler."""
        indexes = self._exports()
        return winners_at_key(indexes, self.folder_of(key), key, space) if indexes else []

    def nearby_winners(
        self, key: StoreKey, arguments: Mapping[str, Plain], count: int, *, only_exports: bool = False
    ) -> list[Winner]:
        """Up to `count` stored and exported winners of this kernel, source, device and compiler, of any timer.

        `arguments` is like a study's key, and may be empty. Winners with the fewest differing values other than sizes
        come first, and among those the ones with the nearest sizes.
        """
        migration = Migration(self.folder_of(key), key)
        indexes = [*self._exports(), *map(kernel_folder, () if only_exports else migration.folders())]
        return _nearest(indexes, migration, arguments, count, _SAME)

    def related_winners(self, key: StoreKey, arguments: Mapping[str, Plain], count: int) -> list[Winner]:
        """As `nearby_winners`, but of an edited source, another compiler, or another GPU of the same architecture.

        Those that differ in the least come first, and `Winner.mismatch` says in what.
        """
        own = self.folder_of(key)
        migration = Migration(own, key)
        folders: dict[tuple[bool, ...], list[Index]] = {}
        for folder in folders_of_same_name(own, key.kernel):
            theirs = folder.provenance()
            # Other winners in the folder may have recorded the architecture that this one lacks.
            if theirs and (theirs.can_run_like(key) or not theirs.architecture):
                folders.setdefault(theirs.differences(migration.key_for(theirs)), []).append(folder)
        found: list[Winner] = []
        exports = self._exports()
        for differences in _RELATED:
            indexes = [*exports, *folders.get(differences, ())]
            if indexes and len(found) < count:
                found += _nearest(indexes, migration, arguments, count - len(found), differences)
        return found

    def rejections(self, key: StoreKey, *, with_related: bool = False, only_exports: bool = False) -> Rejections:
        """By config key, the `key_text` of each key at which the config gave a wrong result, crashed or hung.

        All that is stored or exported for this kernel, source, device and compiler counts, whatever its list, checks
        and timer. `with_related` adds what was found for the kernels that `related_winners` covers.
        """
        own = self.folder_of(key)
        migration = Migration(own, key)
        folders = folders_of_same_name(own, key.kernel) if with_related else map(kernel_folder, migration.folders())
        found = [] if only_exports else [self._unstored_rejections.get(own, {})]
        for index in [*self._exports(), *(() if only_exports else folders)]:
            for theirs, rejections in index.rejections().items():
                if theirs.can_run_like(key) and (
                    with_related or theirs.differences(migration.key_for(theirs)) == _SAME
                ):
                    found.append(migration.converted_rejections(theirs, rejections))
        return _merged(found)

    def note_rejected(self, key: StoreKey, configs: Iterable[str]) -> None:
        """Add configs, by their keys, to those rejected at a key that has no winner yet. A winner replaces them."""
        folder = self.folder_of(key)
        rejected = {config: {key_text(key.key)} for config in configs}
        if not rejected:
            return
        try:
            write_rejection(folder, key, rejected)
        except OSError as error:
            self._unstored_rejections[folder] = _merged([self._unstored_rejections.get(folder, {}), rejected])
            warn_unwritable(error)
        kernel_folder(folder).refresh()

    def loaded_exports(self) -> list[Export]:
        names = os.environ.get("SMARTTUNE_WINNERS", "")
        if names not in self._by_variable:
            self._by_variable[names] = list(exports_in_variable().values())
        return [*self._by_variable[names], *self.exports.values()]

    def bundles(self) -> list[Bundle]:
        return [each.bundle for each in self.loaded_exports() if each.bundle is not None]

    def _exports(self) -> list[ExportIndex]:
        indexes = {}
        for winners in filter(None, self.loaded_exports()):
            name = os.getpid(), id(winners)
            indexes[name] = self._export_indexes.get(name) or ExportIndex(winners)
        self._export_indexes = indexes
        return list(indexes.values())


def _nearest(
    indexes: Sequence[Index],
    migration: Migration,
    arguments: Mapping[str, Plain],
    count: int,
    differences: tuple[bool, ...],
) -> list[Winner]:
    """The nearest of the winners whose provenance has just these `differences` from the migration's key."""

    @functools.cache
    def shape_for(theirs: Provenance) -> KeyShape | None:
        key = migration.key_for(theirs)
        if theirs.differences(key) != differences or not theirs.can_run_like(key):
            return None
        return KeyShape.of(migration.values_for(theirs, {**migration.key.key, **arguments}))

    asked = count
    while True:
        near = [(neighbour, index) for index in indexes for neighbour in index.neighbours(shape_for, asked)]
        found: dict[object, Winner] = {}
        farthest = 0.0
        unreadable = 0
        for neighbour, index in sorted(near, key=lambda pair: pair[0]):
            if len(found) >= count and neighbour.distance > farthest:
                break
            stored = index.load(neighbour.name)
            if stored is None:
                unreadable += 1
                continue
            winner = migration.converted(stored)
            # A winner that is both exported and stored comes once, with the timings that the store has.
            if winner.identity not in found or winner.timings:
                found[winner.identity] = winner
                farthest = neighbour.distance
        # A file may have been damaged since it was indexed, or in a part that the index does not read.
        if count + unreadable <= asked:
            return list(found.values())[:count]
        asked = count + 2 * unreadable


def _merged(several: Iterable[Rejections]) -> Rejections:
    merged: dict[str, Set[str]] = {}
    for rejections in several:
        for config, keys in rejections.items():
            merged[config] = merged[config] | keys if config in merged else keys
    return merged


def note_use(store: Store, key: StoreKey, winner: Winner, function: object, *, is_new: bool) -> None:
    """Record that a winner of `function` was just stored or was read, so that it does not count as superseded."""
    rivals = store.winners_of(key).winners(winner.space, winner.search)
    record_use(store.folder_of(key), winner, rivals, function, is_new=is_new)


def nearest_past_searches(folder: Path, key: StudyKey) -> list[Path]:
    near = []
    for each in Migration(folder, key).folders():
        neighbours = kernel_folder(each).past_searches(key.specialisation, key.sizes, MAX_PAST_SEARCHES)
        near += [(neighbour, each / neighbour.name) for neighbour in neighbours]
    return [path for _, path in sorted(near)[:MAX_PAST_SEARCHES]]


def load_past_searches(folder: Path, key: StudyKey) -> list[PastSearch]:
    """The nearest past searches, in that order. A damaged one is passed over: it would only have saved time."""
    migration = Migration(folder, key)
    found = []
    for path in nearest_past_searches(folder, key):
        with contextlib.suppress(*UNREADABLE):
            found.append(_read_past_search(path, migration))
    return found


def save_past_search(folder: Path, key: StudyKey, trials: Sequence[Trial]) -> None:
    """Store the trials for warm starts, along with those of the study's earlier runs. Raises `OSError`."""
    migration = Migration(folder, key)
    path = migration.study_file(PAST_SUFFIX)
    found = {}
    with contextlib.suppress(*UNREADABLE):
        earlier = _read_past_search(path, migration)
        if earlier.specialisation == key.specialisation:
            found = {trial.key: trial for trial in earlier.trials}
    for trial in map(Redactor(key.key).trial, trials):
        if trial.status is not Status.SKIPPED or (trial.built and trial.key not in found):
            found[trial.key] = trial
    head = {"format": FORMAT, "specialisation": key.specialisation, "sizes": key.sizes}
    write_atomically(path, "".join(json.dumps(line) + "\n" for line in [head, *map(to_record, found.values())]))


def _read_past_search(path: Path, migration: Migration) -> PastSearch:
    head, *records = map(json.loads, migration.aliases.renamed(path.read_text()).splitlines())
    trials = [trial for trial in map(from_record, records) if trial and not is_host_trouble(trial.error)]
    return PastSearch(str(head["specialisation"]), tuple(map(int, head["sizes"])), trials)
