"""Winners as one JSON file that a library can check in."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from smarttune.core.errors import InputError, SettingError
from smarttune.core.files import read_user_file, write_whole
from smarttune.store.paths import FORMAT, store_root
from smarttune.store.winners import Winner, stored_winners

_FIELDS = ("kernel", "source", "device", "compiler", "timer", "key", "config", "ms", "space")
_loaded: dict[Path, list[Winner]] = {}
_named_by_variable: dict[str, list[Winner]] = {}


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
            write_whole(path, to_json(winners))
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from None
    print(f"{len(winners)} winner{'s' * (len(winners) != 1)} written to {file}", file=sys.stderr)


def load_winners(path: "str | os.PathLike[str]") -> int:
    """Use the winners in a file that `smarttune export` wrote, ahead of those in the store.

    A winner applies to the same kernel source, GPU model, Triton version, timer and key, and only if the kernel's
    live list of configs holds it. Keys that were already launched keep their config.

    Returns
    -------
    int
        How many winners the file has.

    Raises
    ------
    TuningError
        If the file cannot be read, or is no export.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must name a file, got {path!r}")
    file = Path(path).expanduser().absolute()
    _loaded[file] = read_export(file)
    return len(_loaded[file])


def loaded_winners() -> list[Winner]:
    names = os.environ.get("SMARTTUNE_WINNERS", "")
    if names not in _named_by_variable:
        paths = [Path(name.strip()).expanduser() for name in names.split(os.pathsep) if name.strip()]
        try:
            _named_by_variable[names] = [winner for path in paths for winner in read_export(path)]
        except InputError as error:
            raise SettingError(f"SMARTTUNE_WINNERS: {error}") from None
    return [*_named_by_variable[names], *(winner for winners in _loaded.values() for winner in winners)]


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
