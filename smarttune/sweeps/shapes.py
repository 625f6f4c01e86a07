"""A sweep's shapes, from a file or from Python, as keyword arguments of its function."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from smarttune.core.config import config_key, python_value
from smarttune.core.errors import InputError
from smarttune.core.tables import Table, read_text, tables_in, text_lines
from smarttune.sweeps.columns import Columns, Shape, TableRow

MAX_SHAPES = 10_000
# Parsed JSON takes twenty times the size of its text, so the rows of a longer text are first counted one by one.
_LONG_JSON = 1 << 18
_MAX_JSON_COLUMNS = 100


class _TooManyShapes(InputError):
    """An error for a table with more than `MAX_SHAPES` different shapes."""


def read_shapes(shapes: object, function: Callable[..., object]) -> list[Shape]:
    """Each shape once, in the table's order."""
    columns = Columns(function)
    if isinstance(shapes, str | os.PathLike):
        path = Path(shapes).expanduser()
        rows = _distinct(str(path), _from_file(path, columns))
        columns.check_kinds(rows)
    else:
        rows = _distinct("shapes", _from_data("shapes", _frame_to_records(shapes), columns, is_typed=True))
    return [row.shape for row in rows]


def _distinct(source: str, rows: Iterator[TableRow]) -> list[TableRow]:
    """The first row of each shape. It stops reading as soon as there are too many."""
    found: dict[str, TableRow] = {}
    for row in rows:
        found.setdefault(_identity(row.shape), row)
        if len(found) > MAX_SHAPES:
            raise _TooManyShapes(
                f"{source} has at least {len(found):,} shapes, and the limit is {MAX_SHAPES:,}: split it"
            )
    if not found:
        raise InputError(f"{source} has no rows: add one for each shape to tune")
    return list(found.values())


def _frame_to_records(shapes: Any) -> object:
    if not hasattr(shapes, "iloc"):
        return shapes.to_dict("records") if hasattr(shapes, "to_dict") else shapes
    parts = (shapes.iloc[start : start + MAX_SHAPES] for start in range(0, len(shapes), MAX_SHAPES))
    return (record for part in parts for record in part.to_dict("records"))


def _identity(row: Shape) -> str:
    """A key for finding repeated shapes. Objects count by identity, since two that print alike may differ."""
    known = int, float, str, tuple, list, type(None)
    return config_key({name: value if isinstance(value, known) else id(value) for name, value in row.items()})


def _from_file(path: Path, columns: Columns) -> Iterator[TableRow]:
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r"\s*(\{|\[[{\[\n\r ])", text):
        if len(text) > _LONG_JSON:
            _refuse_long_json(str(path), text, Columns(columns.function, warns=False))
        yield from _from_data(str(path), _parse_json(path, text), columns, is_typed=False)
        return
    table = _find_table(path, text, columns)
    try:
        names = columns.match(table.header)
    except ValueError as error:
        raise InputError(f"{path}, line {table.header_line}: {error}") from None
    seen: set[tuple[str, ...]] = set()
    for number, cells in table.lines():
        if tuple(cells) in seen:
            continue
        if len(seen) < MAX_SHAPES:
            seen.add(tuple(cells))
        try:
            named = zip(names, table.header, table.padded(cells), strict=True)
            row = {}
            for name, heading, cell in named:
                if cell and not heading and any(names[: table.header.index(heading)]):
                    raise ValueError(f"{cell!r} is in a column that has no name: name it in the header")
                if name and cell:
                    row[name] = columns.from_text(name, cell, decimal_comma=table.decimal_comma)
            yield TableRow(f"{path}, line {number}", columns.complete(row))
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from None


def _find_table(path: Path, text: str, columns: Columns) -> Table:
    """The header is the line that names most parameters. Among equals it is the widest, and then the first."""

    def merit(table: Table) -> tuple[int, int]:
        return columns.count_named(table.header), sum(map(bool, table.header))

    table = max(tables_in(path, text, columns.could_be_header), key=merit, default=None)
    if table is None:
        raise InputError(f"{path} has no header: add a first line that names the parameters of {columns}")
    return table


def _refuse_long_json(source: str, text: str, columns: Columns) -> None:
    """Raise if the text has too many rows in any layout that it may have. Other faults are reported by the parser."""

    def values(start: int) -> Iterator[object]:
        """The values of the JSON list or object that opens at `start`."""
        decoder, separator = json.JSONDecoder(), re.compile(r'\s*[\[{,]\s*(?:"[^"]*"\s*:\s*)?')
        while found := separator.match(text, start):
            item, start = decoder.raw_decode(text, found.end())
            yield item

    def across_columns() -> Iterator[object]:
        openings = itertools.islice(re.finditer(r":\s*[\[{]", text), _MAX_JSON_COLUMNS)
        ends = ((text.rfind('"', 0, found.start()), found.end() - 1) for found in openings)
        named = {text[text.rfind('"', 0, end) + 1 : end]: values(start) for end, start in ends}
        for cells in zip(*named.values(), strict=False):
            yield dict(zip(named, cells, strict=True))

    short_lines = itertools.takewhile(lambda line: len(line) < _LONG_JSON, filter(str.strip, text_lines(text)))
    listed, by_name = (values(text.find(opening)) if opening in text else () for opening in "[{")
    for records in (listed, map(json.loads, short_lines), across_columns(), by_name):
        try:
            _distinct(source, _from_data(source, records, columns, is_typed=False))
        except (ValueError, RecursionError) as error:
            if isinstance(error, _TooManyShapes):
                raise


def _parse_json(path: Path, text: str) -> object:
    """Parse one JSON document, or JSON Lines."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{path}, line {error.lineno}: this is no valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            rows += [json.loads(line, object_pairs_hook=_without_repeats)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: this is no valid JSON: {getattr(error, 'msg', error)}") from None
    return rows


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"an object has a name twice among {', '.join(name for name, _ in pairs)}: remove one")
    return found


def _from_data(source: str, data: object, columns: Columns, *, is_typed: bool) -> Iterator[TableRow]:
    """The rows of lists and dicts. Unless `is_typed`, they are from a file, and may hold numbers as text."""
    for number, record in enumerate(_records(source, data, columns), 1):
        if record in (None, [], {}):
            continue
        try:
            if isinstance(record, list):
                record = columns.by_position(record)
            if not isinstance(record, Mapping) or not all(isinstance(name, str) for name in record):
                raise ValueError(f"it must map names to values, and is {record!r:.80}")
            named = zip(columns.match(list(record)), record.values(), strict=True)
            row = {name: python_value(value) for name, value in named if name}
            if not is_typed:
                row = columns.from_json(row)
            yield TableRow(f"{source}, row {number}", columns.complete(row))
        except ValueError as error:
            raise InputError(f"{source}, row {number}: {error}") from None


def _records(source: str, data: object, columns: Columns) -> Iterable[object]:
    if isinstance(data, Mapping):
        if data and all(isinstance(value, Mapping) for value in data.values()):
            # A dict of dicts holds either named rows, or columns as pandas writes them.
            if not columns.count_named(list(map(str, data))):
                return data.values()
            indices = dict.fromkeys(index for column in data.values() for index in column)
            return ({name: column.get(index) for name, column in data.items()} for index in indices)
        lists = {name: value for name, value in data.items() if isinstance(value, list | tuple | range)}
        if len(lists) == 1 and not columns.count_named(list(map(str, data))):
            # The rows are wrapped in an object, as in {"title": ..., "shapes": [...]}.
            (only,) = lists.values()
            if all(isinstance(item, Mapping | list) for item in only):
                return _records(source, only, columns)
        if not lists:
            return [data]
        if len(lists) < len(data) or len({len(value) for value in lists.values()}) > 1:
            raise InputError(f"{source} must be a list of rows, or columns of one length, and has {', '.join(data)}")
        return (dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True))
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise InputError(f"{source} must be a list of rows, or the path of a CSV or JSON file; got {data!r:.80}")
    return _under_header(source, map(columns.listed, data), columns)


def _under_header(source: str, records: Iterator[object], columns: Columns) -> Iterator[object]:
    """If the first record is a list of names, the others are lists of their values."""
    first = next(records, None)
    if not (isinstance(first, list) and all(isinstance(cell, str) for cell in first) and columns.count_named(first)):
        yield from itertools.chain([first], records)
        return
    for number, cells in enumerate(records, 1):
        if not isinstance(cells, list) or len(cells) != len(first):
            raise InputError(f"{source}, row {number}: it must be a list of {len(first)} values, as the header is")
        yield dict(zip(first, cells, strict=True))
