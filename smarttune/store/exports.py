"""Exports: winners as one JSON file that a library can check in."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

from smarttune.core.errors import InputError
from smarttune.core.files import read_user_file, write_atomically
from smarttune.store.format import FORMAT
from smarttune.store.winners import Winner


def to_json(winners: Iterable[Winner]) -> str:
    """The same winners always give the same text."""
    records = list(map(Winner.to_export, sorted(winners, key=Winner.order)))
    return json.dumps({"format": FORMAT, "winners": records}, indent=2, sort_keys=True) + "\n"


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
