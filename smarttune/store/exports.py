"""Exports: winners as one JSON file that a library can check in."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from smarttune.core.errors import InputError, printable
from smarttune.core.files import check_json_size, read_user_file, write_user_file
from smarttune.store.format import FORMAT
from smarttune.store.winners import Winner


def to_json(winners: Iterable[Winner]) -> str:
    """The same winners always give the same text."""
    records = list(map(Winner.to_export, sorted(winners, key=Winner.order)))
    return json.dumps({"format": FORMAT, "winners": records}, indent=2, sort_keys=True) + "\n"


def write_export(text: str, count: int, path: Path | None) -> None:
    """Write the text of `count` winners to the file, or to standard output."""
    if path is None:
        sys.stdout.write(text)
    else:
        write_user_file(path, text.encode())
        print(printable(f"{count} winner{'s' * (count != 1)} written to {path}"), file=sys.stderr)


def paths_in_variable() -> list[Path]:
    """The exports that `SMARTTUNE_WINNERS` names."""
    names = os.environ.get("SMARTTUNE_WINNERS", "").split(os.pathsep)
    return [Path(name.strip()).expanduser() for name in names if name.strip()]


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
