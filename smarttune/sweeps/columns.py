"""Matching a table's columns to a function's parameters, and its cells to their types."""

import difflib
import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from smarttune.core.errors import InputError, warn
from smarttune.core.tables import SPREADSHEET_ERROR, cell_value, column_name

Shape = dict[str, Any]
# The sweep passes this parameter itself, so it needs no column.
DEVICE = "device"
_MAX_HEADINGS = 20_000
_GROUPED = re.compile(r"[1-9]\d{0,2}(([.,'\u2019\s])\d{3})(\2\d{3})*")
_FLAGS = {"yes": True, "no": False, "y": True, "n": False, "1": True, "0": False, "true": True, "false": False}


class TableRow(NamedTuple):
    """A shape and where it was read, such as "shapes.csv, line 3"."""

    place: str
    shape: Shape


class Columns:
    """The parameters of a sweep's function, as table columns. Bad input raises `ValueError`; callers add the line."""

    def __init__(self, function: Callable[..., object], *, warns: bool = True) -> None:
        try:
            every = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise InputError(f"make_launch must be a function of one shape's sizes, got {function!r}") from None
        self._name = getattr(function, "__name__", "make_launch")
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in every)
        named = (each for each in every if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
        self._parameters = {each.name: each for each in named}
        self.takes_device = self._parameters.pop(DEVICE, None) is not None
        self.function = function
        self.warns = warns
        self._ignored: set[str] = set()
        self._matches: dict[tuple[str, ...], list[str | None]] = {}

    def __str__(self) -> str:
        return f"{self._name}({', '.join(self._parameters)})"

    def count_named(self, headings: Sequence[str]) -> int:
        return len({name for heading in headings for name in self._parameters_for(heading)})

    def could_be_header(self, cells: list[str]) -> bool:
        is_names = all(column_name(cell).isidentifier() for cell in cells if cell)
        return bool(self.count_named(cells)) or (self._takes_any and is_names)

    def match(self, headings: Sequence[str]) -> list[str | None]:
        """Each column's parameter, or None for a column that is ignored."""
        if tuple(headings) in self._matches:
            return self._matches[tuple(headings)]
        if len(headings) + len(self._ignored) + len(self._matches) > _MAX_HEADINGS:
            raise ValueError(f"the rows have over {_MAX_HEADINGS:,} different columns or orders: give all the same few")
        names = [self._match(heading) for heading in headings]
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise ValueError(f"two columns are named {name}: remove or rename one")
        unused = [heading for heading, name in zip(headings, names, strict=True) if heading and not name]
        missing = {name.lower(): name for name in self._parameters if name not in names}
        for heading in unused:
            if close := difflib.get_close_matches(column_name(heading), missing, 1, 0.7):
                raise ValueError(f"{heading!r} is no parameter of {self}; did you mean {missing[close[0]]!r}?")
        self.complete(dict.fromkeys(filter(None, names)), "there is no column for")
        news = [heading for heading in unused if heading not in self._ignored]
        if self.warns and news:
            self._ignored.update(news)
            warn(f"the sweep passes over the column {', '.join(map(repr, news))}, which {self} does not take")
        self._matches[tuple(headings)] = names
        return names

    def complete(self, row: Shape, lack: str = "it has no value for") -> Shape:
        missing = [name for name, each in self._parameters.items() if each.default is each.empty and name not in row]
        if missing:
            raise ValueError(f"{lack} {', '.join(missing)}, which {self} needs: add it, or give it a default")
        return row

    def listed(self, record: Any) -> object:
        """A named tuple as a dict, and an array, a tuple or a single number as a list. Others stay as they are."""
        values = record.tolist() if hasattr(record, "tolist") else record
        if hasattr(values, "_asdict"):
            return values._asdict()
        if isinstance(values, int | float):
            return [values]
        return list(values) if isinstance(values, tuple) else values

    def by_position(self, values: Sequence[object]) -> Shape:
        if len(values) > len(self._parameters):
            raise ValueError(f"it has {len(values)} values, more than {self} takes: remove some, or name the columns")
        return dict(zip(self._parameters, values, strict=False))

    def _from_text(self, name: str, text: str, *, decimal_comma: bool) -> object:
        if SPREADSHEET_ERROR.fullmatch(text):
            raise ValueError(f"{name} is {text!r}, which is a spreadsheet's error: repair the cell")
        kind = self._kind(name)
        if kind == "str":
            return text
        if kind == "bool":
            if text.lower() not in _FLAGS:
                raise ValueError(f"{name} must be true or false, and is {text!r}")
            return _FLAGS[text.lower()]
        if grouped := _GROUPED.fullmatch(text):
            if kind == "int" or grouped[3] or grouped[2] not in ".,":
                return int(text.replace(grouped[2], ""))
            if kind != "float":
                raise ValueError(
                    f"{name} is {text!r}, which may have a decimal or a thousands separator: write it without, or "
                    f"annotate {name} as int or float"
                )
        return self._typed(name, cell_value(text, decimal_comma, is_number=kind in ("int", "float")))

    def from_file(self, name: str, value: object, *, decimal_comma: bool) -> object:
        """A cell of a CSV file, or a value in JSON."""
        if isinstance(value, str):
            return self._from_text(name, value.strip(), decimal_comma=decimal_comma)
        if isinstance(value, float) and math.isnan(value):
            raise ValueError(f"{name} is NaN: write a number, or null for its default")
        return self._typed(name, int(value) if isinstance(value, float) and value.is_integer() else value)

    def check_kinds(self, rows: Sequence[TableRow]) -> None:
        """Refuse text in a column of numbers, which is usually a typo or a unit."""
        numeric = {name for row in rows for name, value in row.shape.items() if type(value) in (int, float)}
        for place, shape in rows:
            for name, value in shape.items():
                if isinstance(value, str) and name in numeric and self._kind(name) is None:
                    raise InputError(f"{place}: {name} is {value!r}, where other rows have numbers: write a number")

    def _match(self, heading: str) -> str | None:
        names = self._parameters_for(heading)
        if len(names) > 1:
            raise ValueError(f"the column {heading!r} could be {' or '.join(names)}: spell it as the parameter is")
        if names or not (self._takes_any and heading.strip()):
            return next(iter(names), None)
        return re.sub(r"[\s-]+", "_", heading.strip())

    def _parameters_for(self, heading: str) -> list[str]:
        if heading.strip() in self._parameters:
            return [heading.strip()]
        wanted = column_name(heading)
        return [name for name in self._parameters if name.lower() == wanted]

    def _kind(self, name: str) -> str | None:
        """The name of a parameter's type, from its annotation, or else from a default that is a bool or a float."""
        parameter = self._parameters.get(name)
        if parameter is None:
            return None
        if parameter.annotation is parameter.empty:
            return type(parameter.default).__name__ if type(parameter.default) in (bool, float) else None
        kind = str(getattr(parameter.annotation, "__name__", parameter.annotation))
        return kind if kind in ("int", "float", "bool", "str") else "other"

    def _typed(self, name: str, value: Any) -> object:
        kind = self._kind(name)
        if kind == "int" and type(value) is not int:
            raise ValueError(f"{name} must be a whole number, and is {value!r}")
        if kind == "float" and type(value) not in (int, float):
            raise ValueError(f"{name} must be a number, and is {value!r}")
        if isinstance(value, str) and kind is None and re.fullmatch(r"\d[\d.,]*\s+\D+", value):
            raise ValueError(f"{name} is {value!r}: write the number alone")
        return float(value) if kind == "float" else value
