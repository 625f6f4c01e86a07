"""Exports: winners as one JSON file that a library can check in."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from smarttune.core.errors import InputError, SettingError
from smarttune.core.files import check_json_size, read_user_file
from smarttune.store.format import FORMAT
from smarttune.store.winner import Winner


def to_json(winners: Iterable[Winner]) -> str:
    """The same winners always give the same text."""
    records = list(map(Winner.to_export, sorted(winners, key=Winner.order)))
    return json.dumps({"format": FORMAT, "winners": records}, indent=2, sort_keys=True) + "\n"


def exports_in_variable(but_for: Path | None = None) -> dict[Path, list[Winner]]:
    """The winners of each export that `SMARTTUNE_WINNERS` names."""
    names = os.environ.get("SMARTTUNE_WINNERS", "").split(os.pathsep)
    paths = [Path(name.strip()).expanduser() for name in names if name.strip()]
    try:
        return {path: read_export(path) for path in paths if but_for is None or path.resolve() != but_for.resolve()}
    except InputError as error:
        raise SettingError(f"SMARTTUNE_WINNERS: {error}") from None


def read_json(path: Path) -> object:
    content = read_user_file(path)
    check_json_size(path, content)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no valid JSON: {error}") from None


def read_export(path: Path) -> list[Winner]:
    data = read_json(path)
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
