"""The store as a session sees it."""

import contextlib
import functools
import inspect
import itertools
import json
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from smarttune.core.aliases import renamed, stands_for
from smarttune.core.concealing import Redactor
from smarttune.core.config import Plain, key_text
from smarttune.core.errors import InputError, SettingError
from smarttune.core.files import write_atomically
from smarttune.core.host import is_host_trouble
from smarttune.core.keys import PastSearch, StoreKey, StudyKey
from smarttune.core.trial import Status, Trial
from smarttune.store.catalog import (
    Catalog,
    ExportCatalog,
    ExportCatalogs,
    Rejections,
    merged_rejections,
    nearest_winners,
)
from smarttune.store.chronology import Usage, definition_name, stamp_after, stamps_of_other_sources, winner_id
from smarttune.store.exports import paths_in_variable, read_export
from smarttune.store.folders import PAST_SUFFIX, UNREADABLE, kernel_folder, past_shape, subfolders
from smarttune.store.format import FORMAT, from_record, kernel_place, store_root, to_record, warn_unwritable
from smarttune.store.former_names import alias_folder, folders_of, remember_key, study_file
from smarttune.store.winner import Provenance, write_rejection
from smarttune.store.winners import Winner, WinnerFiles

# The `winner_id` of each winner that this process has used.
_used_here: set[str] = set()
# By function, the folders of the sources that it has had in this process, as when a global constant is switched.
_variants_here: weakref.WeakKeyDictionary[object, set[Path]] = weakref.WeakKeyDictionary()
# Only the nearest shapes are read, so that time and memory do not grow with the store.
MAX_PAST_SEARCHES = 8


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
        folder = self.folder_of(key)
        rejected = {config: {key_text(key.key)} for config in configs}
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


def note_use(store: Store, key: StoreKey, winner: Winner, function: object, *, is_new: bool) -> None:
    """Record that a winner of `function` was just stored, or was read from the store.

    A read is recorded only if the winner could otherwise be taken for superseded, so most reads write nothing.
    """
    folder = store.folder_of(key)
    rivals = store.winners_of(key).winners()
    stored = _as_stored(winner, rivals)
    usage = Usage(folder)
    _used_here.add(winner_id(stored))
    with contextlib.suppress(OSError):
        latest = max((each.published for each in rivals), default=0.0)
        for each in rivals:
            # A process that has used several winners of one key has several tuners for it, and needs them all.
            if winner_id(each) in _used_here and usage.last_use_of(each) < latest:
                usage.record(winner_id(each), stamp_after(folder, [latest]) if each is stored else latest)
        definition = definition_name(_definition(function))
        others = stamps_of_other_sources(folder, stored, reads_all=False)
        is_overtaken = any(stamp >= usage.used for stamp in others)
        is_defined_elsewhere = usage.definitions and definition not in usage.definitions
        if (is_new and folder.is_dir()) or is_overtaken or is_defined_elsewhere:
            usage.record(definition, stamp_after(folder, [usage.used, latest, *others]))
        if inspect.isfunction(function):
            variants = _variants_here.setdefault(function, set())
            variants.add(folder)
            for other in variants - {folder}:
                if other.parent == folder.parent and other.is_dir() and (theirs := Usage(other)).used < latest:
                    theirs.record(definition, latest)


def _as_stored(winner: Winner, rivals: list[Winner]) -> Winner:
    """The store may have given a new winner another stamp."""
    marks = winner.identity, winner.space, winner.search, winner.conditions
    return next((each for each in rivals if (each.identity, each.space, each.search, each.conditions) == marks), winner)


def _definition(function: object) -> str:
    """A script counts by its file's name, since every script's module is `__main__`."""
    unwrapped = inspect.unwrap(function) if callable(function) else function
    inner = unwrapped.func if isinstance(unwrapped, functools.partial) else unwrapped
    named = inner if hasattr(inner, "__qualname__") else type(inner)
    module = getattr(named, "__module__", None)
    if module == "__main__":
        module = Path(getattr(named, "__globals__", {}).get("__file__") or module).stem
    return f"{module}:{named.__qualname__}" + ".<object>" * (not inspect.isfunction(unwrapped))


def nearest_past_searches(folder: Path, study_key: StudyKey) -> list[Path]:
    shape = past_shape(study_key.specialisation, study_key.sizes)
    indexes = map(kernel_folder, folders_of(folder, study_key))
    near = [(each, index.path) for index in indexes for each in index.past_searches(shape, MAX_PAST_SEARCHES)]
    return [path / each.name for each, path in sorted(near)[:MAX_PAST_SEARCHES]]


def load_past_searches(folder: Path, study_key: StudyKey) -> list[PastSearch]:
    """The nearest comes first. A file that cannot be read is passed over: it would only have saved time."""
    past_searches = []
    for path in nearest_past_searches(folder, study_key):
        with contextlib.suppress(*UNREADABLE):
            head, *records = map(json.loads, path.read_text().splitlines())
            trials = [each for each in map(from_record, records) if each and not is_host_trouble(each.error)]
            specialisation = renamed(str(head["specialisation"]))
            past_searches.append(PastSearch(specialisation, tuple(map(int, head["sizes"])), trials))
    return past_searches


def save_past_search(folder: Path, study_key: StudyKey, trials: Sequence[Trial]) -> None:
    """Configs that only earlier runs of the study have tried are kept. Raises `OSError`."""
    path = study_file(folder, study_key, PAST_SUFFIX)
    found = {}
    with contextlib.suppress(*UNREADABLE):
        first, *records = map(json.loads, path.read_text().splitlines())
        if renamed(first["specialisation"]) == study_key.specialisation:
            found = {trial.key: trial for trial in map(from_record, records) if trial}
    for trial in map(Redactor(study_key.key).trial, trials):
        if trial.status is not Status.SKIPPED or (trial.built and trial.key not in found):
            found[trial.key] = trial
    head = {"format": FORMAT, "specialisation": study_key.specialisation, "sizes": study_key.sizes}
    write_atomically(path, "".join(json.dumps(line) + "\n" for line in [head, *map(to_record, found.values())]))
