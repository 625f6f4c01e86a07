"""The store as a session sees it, and exports: winners as one JSON file that a library can check in."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from smarttune.core.errors import InputError, SettingError
from smarttune.core.files import read_user_file, write_atomically
from smarttune.core.keys import StoreKey
from smarttune.store.format import FORMAT, kernel_place, store_root
from smarttune.store.winners import Winner, WinnerFiles, stored_winners

_FIELDS = ("kernel", "source", "device", "compiler", "timer", "key", "config", "ms", "space")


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


def to_json(winners: Iterable[Winner]) -> str:
    """The same winners always give the same text."""
    records = list(map(_record, sorted(winners, key=Winner.order)))
    return json.dumps({"format": FORMAT, "winners": records}, indent=2, sort_keys=True) + "\n"


def _record(winner: Winner) -> dict[str, Any]:
    record = {name: getattr(winner, name) for name in _FIELDS}
    # Adopting a winner teaches nothing new about it, so its export does not change.
    if winner.conditions is not None and not winner.is_adopted:
        record["conditions"] = winner.conditions
    return record | ({"traits": winner.traits} if winner.traits else {})


def export_winners(kernel: str, file: str | None) -> None:
    winners = stored_winners(kernel)
    if not winners:
        raise InputError(f"no winners{'' if kernel == '*' else f' of {kernel}'} are stored in {store_root()}")
    if file in (None, "-"):
        sys.stdout.write(to_json(winners))
        return
    path = Path(str(file)).resolve()
    try:
        if path.exists() and not path.is_file():
            path.write_text(to_json(winners))
        else:
            write_atomically(path, to_json(winners))
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    print(f"{len(winners)} winner{'s' * (len(winners) != 1)} written to {file}", file=sys.stderr)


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
