"""Exports: winners and records of launches, as one JSON file that a library can check in, or inside a bundle."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from smarttune.core.errors import InputError, SettingError
from smarttune.core.files import check_json_size, read_user_file
from smarttune.store.bundles import Bundle, is_bundle
from smarttune.store.format import FORMAT
from smarttune.store.records import Record, RecordedLaunch
from smarttune.store.winner import Winner


class Export(list[Winner]):
    """A file's winners, with its records, and its binaries if it is a bundle."""

    records: Sequence[Record] = ()
    bundle: Bundle | None = None


def to_json(winners: Iterable[Winner], records: Iterable[Record] = ()) -> str:
    """The same winners and records always give the same text. A launch takes one line."""
    exported = list(map(Winner.to_export, sorted(winners, key=Winner.order)))
    text = json.dumps({"format": FORMAT, "winners": exported}, indent=2, sort_keys=True)
    lines = (dict.fromkeys(json.dumps(each.portable.to_json()) for each in record.launches) for record in records)
    lists = sorted({"    [\n      " + ",\n      ".join(launches) + "\n    ]" for launches in lines if launches})
    if lists:
        text = text.removesuffix("\n}") + ',\n  "launches": [\n' + ",\n".join(lists) + "\n  ]\n}"
    return text + "\n"


def exports_in_variable(but_for: Path | None = None) -> dict[Path, Export]:
    """Each export that `SMARTTUNE_WINNERS` names."""
    names = os.environ.get("SMARTTUNE_WINNERS", "").split(os.pathsep)
    paths = [Path(name.strip()).expanduser() for name in names if name.strip()]
    try:
        return {path: read_export(path) for path in paths if but_for is None or path.resolve() != but_for.resolve()}
    except InputError as error:
        raise SettingError(f"SMARTTUNE_WINNERS: {error}") from None


def read_json(path: Path) -> object:
    return _parse(path, read_user_file(path))


def _parse(path: Path, content: bytes) -> object:
    check_json_size(path, content)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is no valid JSON: {error}") from None


def read_export(path: Path) -> Export:
    bundle = Bundle(path) if is_bundle(path) else None
    data = read_json(path) if bundle is None else _parse(path, bundle.export)
    if not isinstance(data, dict) or not isinstance(data.get("winners"), list):
        raise InputError(f"{path} is no export of smarttune: it has no list named 'winners'")
    if data.get("format") != FORMAT:
        raise InputError(f"{path} has format {data.get('format')!r}, and this smarttune reads format {FORMAT}")
    winners = Export()
    winners.bundle = bundle
    for number, record in enumerate(data["winners"], 1):
        try:
            winners.append(Winner.from_json(record))
        except ValueError as error:
            raise InputError(f"{path}, winner {number}: {error}") from None
    try:
        winners.records = [Record(list(map(RecordedLaunch.from_json, each))) for each in data.get("launches", ())]
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} has an entry under 'launches' that is no launch: {error}") from None
    return winners
