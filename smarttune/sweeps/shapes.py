"""A sweep's shapes, from a file or from Python, as keyword arguments of its function."""

import functools
import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from smarttune.core.config import config_key, python_value
from smarttune.core.errors import InputError, warn
from smarttune.core.files import check_json_size
from smarttune.core.tables import Table, read_text, tables_in, text_lines
from smarttune.sweeps.columns import Columns, Shape, TableRow

_WORDS = {
    "total": "(?:sub|grand )?totals?|gesamt|gesamtergebnis|totale?",
    "sum": "sum|summe|somme|suma",
    "mean": "average|avg|mean|mittelwert|durchschnitt|moyenne|promedio",
    "other": "median|min|minimum|max|maximum|count|std|stdev",
}
_ANYWHERE = re.compile("|".join(rf"\b(?P<{kind}>{words})\b" for kind, words in _WORDS.items()), re.IGNORECASE)
# What may follow a label that is nothing else, as in "Total:" or "Total (12 shapes)".
_TAIL = re.compile(r"\W*|\s*\(.*\)\W*")
MAX_SHAPES = 10_000
# Parsed JSON takes twenty times the size of its text, so the rows of a longer text are first counted one by one.
_LONG_JSON = 1 << 18
_MAX_JSON_COLUMNS = 100
_MAX_JSON_VALUES = 2_000_000
_MAX_WARNINGS = 20


class _Sums:
    """The sums of some rows, by parameter."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self._first: dict[str, float] = {}
        self._varying: set[str] = set()

    def add(self, numbers: Mapping[str, float]) -> None:
        for name, number in numbers.items():
            self._totals[name] = self._totals.get(name, 0) + number
            self._counts[name] += 1
            if self._first.setdefault(name, number) != number:
                self._varying.add(name)

    def give(self, numbers: Mapping[str, float], kind: str) -> bool:
        """Whether the numbers are these rows' sums, or their rounded means."""
        if not numbers or any(self._counts[name] < 2 for name in numbers):
            return False
        if kind == "mean":
            are_means = (abs(self._totals[name] / self._counts[name] - each) < 1 for name, each in numbers.items())
            return all(are_means) and bool(self._varying & numbers.keys())
        return all(math.isclose(self._totals[name], number) for name, number in numbers.items())


class SummaryRows:
    """Finds the rows that sum up others, such as totals and means. It must see a table's rows in order."""

    def __init__(self) -> None:
        self._all = _Sums()
        self._since_summary = _Sums()
        self._numeric: set[str] = set()
        self._follows_summary = False

    def add_shape(self, numbers: Mapping[str, float]) -> None:
        self._all.add(numbers)
        self._since_summary.add(numbers)
        self._numeric.update(numbers)
        self._follows_summary = False

    def label(self, texts: Iterable[tuple[str | None, str]], numbers: Mapping[str, float]) -> str | None:
        """The text that shows the row to be a summary, if it is one. Each comes with its column's parameter, if any."""
        for name, text in texts:
            found = _ANYWHERE.search(text)
            if found and self._is_summary(name, found, numbers):
                self._since_summary = _Sums()
                self._follows_summary = True
                return text
        return None

    def _is_summary(self, name: str | None, found: re.Match[str], numbers: Mapping[str, float]) -> bool:
        kind = str(found.lastgroup)
        if name in self._numeric or any(each.give(numbers, kind) for each in (self._all, self._since_summary)):
            return kind != "other" or name in self._numeric
        if found.start() or not _TAIL.fullmatch(found.string, found.end()):
            return False
        is_title = found.string[0].isupper()
        if kind == "total":
            return name is None or is_title
        return self._follows_summary or (name is None and is_title and kind != "other")


class _TooManyShapes(InputError):
    """An error for a table with more than `MAX_SHAPES` different shapes."""


class _Named(NamedTuple):
    """A row that has a name outside its columns, as in a data frame's index."""

    name: object
    record: object


class _RowReader:
    """Turns the rows of one table into shapes, and leaves out those that sum up others."""

    def __init__(self, columns: Columns, read: Callable[[str, Any], object]) -> None:
        """`read` gives the value of a parameter from its cell."""
        self._columns = columns
        self._read = read
        self._warnings_left = _MAX_WARNINGS if columns.warns else 0
        self.summaries = SummaryRows()

    def shape(self, place: str, cells: Sequence[tuple[str | None, object]]) -> Shape | None:
        """The row's shape, or None for a summary. Each cell comes with its parameter, if any. Raises `ValueError`."""
        row = {}
        fault = None
        for name, cell in cells:
            try:
                if name:
                    row[name] = self._read(name, cell)
            except ValueError as error:
                fault = fault or error
        numbers = _numbers_in(row)
        if label := self.summaries.label(((name, cell) for name, cell in cells if isinstance(cell, str)), numbers):
            if self._warnings_left:
                self._warnings_left -= 1
                warn(f"{place}: the row {label!r} sums up others, so it is left out. If it is a shape, rename it")
            return None
        if fault:
            raise fault
        self.summaries.add_shape(numbers)
        return self._columns.complete(row)


def _numbers_in(row: Shape) -> dict[str, float]:
    return {name: value for name, value in row.items() if type(value) in (int, float) and abs(value) < 1e300}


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
    named = (pair for part in parts for pair in zip(part.index, part.to_dict("records"), strict=True))
    return (_Named(name, {key: cell for key, cell in row.items() if not _is_nan(cell)}) for name, row in named)


def _is_nan(cell: object) -> bool:
    """Whether it is NaN, as which pandas reads both an empty cell and #N/A."""
    return isinstance(cell, float) and math.isnan(cell)


def _identity(row: Shape) -> str:
    """A key for finding repeated shapes. Objects count by identity, since two that print alike may differ."""
    known = int, float, str, tuple, list, type(None)
    return config_key({name: value if isinstance(value, known) else id(value) for name, value in row.items()})


def _from_file(path: Path, columns: Columns) -> Iterator[TableRow]:
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r"\s*(\{|\[[{\[\n\r ])", text):
        if len(text) > _LONG_JSON:
            check_json_size(path, text, _MAX_JSON_VALUES)
            _refuse_long_json(str(path), text, Columns(columns.function, warns=False))
        yield from _from_data(str(path), _parse_json(path, text), columns, is_typed=False)
        return
    table = _find_table(path, text, columns)
    try:
        names = columns.match(table.header)
    except ValueError as error:
        raise InputError(f"{path}, line {table.header_line}: {error}") from None
    reader = _RowReader(columns, functools.partial(columns.from_file, decimal_comma=table.decimal_comma))
    # Unnamed columns on the left are an index.
    first_named = min(place for place, name in enumerate(names) if name)
    # A log repeats a few rows many times. They need no second reading, but count in a total.
    seen: dict[str, dict[str, float]] = {}
    for number, cells in table.lines():
        line = "\0".join(cells)
        if line in seen:
            reader.summaries.add_shape(seen[line])
            continue
        place = f"{path}, line {number}"
        try:
            for cell, heading in list(zip(table.padded(cells), table.header, strict=True))[first_named:]:
                if cell and not heading:
                    raise ValueError(f"{cell!r} is in a column that has no name: name it in the header")
            shape = reader.shape(place, [(name, cell) for name, cell in zip(names, cells, strict=False) if cell])
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        if shape is not None:
            if len(seen) < MAX_SHAPES:
                seen[line] = _numbers_in(shape)
            yield TableRow(place, shape)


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
        decoder = json.JSONDecoder()
        separator = re.compile(r'\s*[\[{,]\s*(?:"[^"]*"\s*:\s*)?')
        while found := separator.match(text, start):
            item, start = decoder.raw_decode(text, found.end())
            yield item

    def across_columns() -> Iterator[object]:
        openings = itertools.islice(re.finditer(r":\s*[\[{]", text), _MAX_JSON_COLUMNS)
        ends = ((text.rfind('"', 0, found.start()), found.end() - 1) for found in openings)
        named = {text[text.rfind('"', 0, end) + 1 : end]: values(start) for end, start in ends}
        for cells in zip(*named.values(), strict=False):
            yield dict(zip(named, cells, strict=True))

    lines = (text[start : min(end, start + _LONG_JSON)] for _, start, end in text_lines(text))
    listed, by_name = (values(text.find(opening)) if opening in text else () for opening in "[{")
    for records in (listed, map(json.loads, lines), across_columns(), by_name):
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
            found = repr(text[error.pos : error.pos + 20]) if error.pos < len(text) else "the end of the file"
            raise InputError(f"{path}, line {error.lineno}: this is no valid JSON: {error.msg}, at {found}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    rows: list[object] = []
    for number, start, end in text_lines(text):
        if len(rows) >= _MAX_JSON_VALUES:
            raise InputError(f"{path} has more than the limit of {_MAX_JSON_VALUES:,} lines: split it")
        try:
            rows.append(json.loads(text[start:end], object_pairs_hook=_without_repeats))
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
    from_file = functools.partial(columns.from_file, decimal_comma=False)
    reader = _RowReader(columns, (lambda _, value: python_value(value)) if is_typed else from_file)
    for number, entry in enumerate(_records(source, data, columns), 1):
        label, record = entry if isinstance(entry, _Named) else (None, entry)
        if record in (None, [], {}):
            continue
        place = f"{source}, row {number}"
        try:
            if isinstance(record, list):
                record = columns.by_position(record)
            if not isinstance(record, Mapping) or not all(isinstance(name, str) for name in record):
                raise ValueError(f"it must map names to values, and is {record!r:.80}")
            named = zip(columns.match(list(record)), record.values(), strict=True)
            # In a file, an empty value leaves the parameter to its default.
            cells = [(name, value) for name, value in named if is_typed or value not in (None, "")]
            shape = reader.shape(place, [(None, label), *cells])
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        if shape is not None:
            yield TableRow(place, shape)


def _records(source: str, data: object, columns: Columns) -> Iterable[object]:
    if isinstance(data, Mapping):
        if data and all(isinstance(value, Mapping) for value in data.values()):
            # A dict of dicts holds either named rows, or columns as pandas writes them.
            if not columns.count_named(list(map(str, data))):
                return itertools.starmap(_Named, data.items())
            indices = dict.fromkeys(index for column in data.values() for index in column)
            return (_Named(index, {name: column.get(index) for name, column in data.items()}) for index in indices)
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
    return _under_header(source, (each if isinstance(each, _Named) else columns.listed(each) for each in data), columns)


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
