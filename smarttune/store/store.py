"""The store as a session sees it, and exports: winners as one JSON file that a library can check in."""

import fnmatch
import glob
import itertools
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from smarttune.core.config import Plain
from smarttune.core.errors import InputError, SettingError
from smarttune.core.files import read_user_file, write_atomically
from smarttune.core.keys import StoreKey
from smarttune.store.catalog import Catalog, ExportCatalog, ExportCatalogs, nearest_winners
from smarttune.store.folders import kernel_folder, subfolders
from smarttune.store.format import FORMAT, kernel_place, store_root
from smarttune.store.former_names import alias_folder, folders_of
from smarttune.store.winners import Winner, WinnerFiles, stored_winners

# The fields that `--where` can name, besides the entries of a key.
_SELECTABLE = ("device", "compiler", "timer", "source")


class Store:
    """The folder that `SMARTTUNE_DIR` names, and the exports that are used ahead of it."""

    def __init__(self) -> None:
        # The winners of each file that `load_winners` has read, and of each value that SMARTTUNE_WINNERS has had.
        self.exports: dict[Path, list[Winner]] = {}
        self._by_variable: dict[str, list[Winner]] = {}
        self._export_catalogs = ExportCatalogs()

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
            alias_folder(self.folder_of(key), key).load()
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

    def _exports(self) -> list[ExportCatalog]:
        names = os.environ.get("SMARTTUNE_WINNERS", "")
        if names not in self._by_variable:
            paths = [Path(name.strip()).expanduser() for name in names.split(os.pathsep) if name.strip()]
            try:
                self._by_variable[names] = [winner for path in paths for winner in read_export(path)]
            except InputError as error:
                raise SettingError(f"SMARTTUNE_WINNERS: {error}") from None
        return self._export_catalogs.of([self._by_variable[names], *self.exports.values()])


def to_json(winners: Iterable[Winner]) -> str:
    """The same winners always give the same text."""
    records = list(map(Winner.to_export, sorted(winners, key=Winner.order)))
    return json.dumps({"format": FORMAT, "winners": records}, indent=2, sort_keys=True) + "\n"


@dataclass(frozen=True)
class Where:
    """One `--where NAME=VALUE`. In the value, `*` stands for any text, and all else for itself."""

    name: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Where":
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise InputError(f"--where takes NAME=VALUE, as in --where N=768; got {text!r}")
        return cls(name, value)

    def matches(self, winner: Winner) -> bool:
        """An argument may be named like a field, such as `device`. Then either of the two may match."""
        pattern = "*".join(map(glob.escape, self.value.split("*")))
        entry = winner.key.get(self.name)
        texts = [] if entry is None else [str(entry)]
        if self.name == "source":
            if fnmatch.fnmatchcase(winner.source, f"{pattern}*"):
                return True
        elif self.name in _SELECTABLE:
            texts += [getattr(winner, self.name), _shown_field(winner, self.name)]
        # An argument that is None leaves no dtype in a key, so a missing entry counts as None.
        is_missing = entry is None and self.value == "None"
        return is_missing or any(fnmatch.fnmatchcase(text, pattern) for text in texts)


def variables_of(winner: Winner) -> str:
    """The settings that changed the binaries when the winner was found. Ordinarily there are none."""
    return (winner.conditions or {}).get("variables", "")


def _shown_field(winner: Winner, name: str) -> str:
    """The field as `smarttune show` prints it."""
    if name == "compiler":
        return f"{winner.compiler} {variables_of(winner)}".strip()
    return winner.source[:8] if name == "source" else str(getattr(winner, name))


def listed(values: Iterable[object], limit: int = 12) -> str:
    """The distinct values for a message, cut short if there are many."""
    texts = list(dict.fromkeys(map(str, values)))
    separator = "; " if any("," in text for text in texts) else ", "
    return separator.join([*texts[:limit], *["..."] * (len(texts) > limit)])


def select_winners(kernel: str, where: Sequence[str]) -> list[Winner]:
    """The stored winners that `--kernel` and every `--where` match. There is at least one."""
    filters, winners = list(map(Where.parse, where)), stored_winners(kernel)
    if not winners:
        raise InputError(f"no winners{'' if kernel == '*' else f' of {kernel}'} are stored in {store_root()}")
    names = [*sorted({name for winner in winners for name in winner.key}), *_SELECTABLE]
    for index, each in enumerate(filters):
        problem = f"no winner matches --where {' and '.join(where[: index + 1])}"
        if each.name not in names:
            raise InputError(f"{problem}: none has {each.name!r}. The names are {listed(names, len(names))}")
        matching = list(filter(each.matches, winners))
        if not matching:
            is_field = each.name in _SELECTABLE
            values = [_shown_field(one, each.name) if is_field else one.key.get(each.name) for one in winners]
            raise InputError(f"{problem}. The values of {each.name} are {listed(values)}")
        winners = matching
    return winners


def export_winners(kernel: str, where: Sequence[str], file: str | None) -> None:
    winners = select_winners(kernel, where)
    write_export(to_json(winners), len(winners), file)


def write_export(text: str, count: int, file: str | None) -> None:
    """Write the text of `count` winners to the file, or to standard output."""
    if file in (None, "-"):
        sys.stdout.write(text)
        return
    path = Path(str(file)).resolve()
    try:
        if path.exists() and not path.is_file():
            path.write_text(text)
        else:
            write_atomically(path, text)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    print(f"{count} winner{'s' * (count != 1)} written to {file}", file=sys.stderr)


def read_export(path: Path) -> list[Winner]:
    content = read_user_file(path)
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no valid JSON: {error}") from None
    if not isinstance(data, dict) or not isinstance(data.get("winners"), list):
        raise InputError(f"{path} is no export of smarttune: it has no list named 'winners'")
    if data.get("format") != FORMAT:
        raise InputError(f"{path} has format {data.get('format')!r}, and this smarttune reads format {FORMAT}")
    winners = []
    for number, record in enumerate(data["winners"], 1):
        try:
            winners.append(Winner.from_json(record))
        except ValueError as error:
            raise InputError(f"{path}, winner {number}: {error}") from None
    return winners
