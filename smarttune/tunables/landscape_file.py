"""Reading a landscape's CSV file, as it was recorded or as a spreadsheet saved it again."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from smarttune.core.config import TRITON_OPTIONS, config_key
from smarttune.core.errors import InputError
from smarttune.core.tables import cell_value, column_name, read_text, tables_in
from smarttune.core.trial import Status
from smarttune.tunables.landscape import Landscape, Row


def read_landscape(path: str | Path) -> Landscape:
    path = Path(path)
    tables = tables_in(path, read_text(path), lambda cells: len(cells) > 2 and "status" in map(str.lower, cells))
    table = next(tables, None)
    if table is None:
        raise InputError(f"{path} is no landscape: no line names the parameters, 'status' and 'compile_s'")
    header, decimal_comma = table.header, table.decimal_comma
    columns = [re.sub(r"\s*@\s*", "@", column_name(name)) for name in header]
    for name in columns:
        if name and columns.count(name) > 1:
            raise InputError(f"{path}, line {table.header_line}: the header has two columns named {name!r}")
    # Parameters keep their spelling, but Triton's options are recognised in any spelling.
    parameters = [
        (place, columns[place] if columns[place] in TRITON_OPTIONS else name)
        for place, name in enumerate(header[: columns.index("status")])
        if name
    ]
    if not parameters:
        raise InputError(f"{path}: the parameters' columns must come before 'status', and there are none")
    shapes = tuple(name.removeprefix("ms@") for name in columns if name.startswith("ms@"))
    lines = list(table.lines())
    _check_for_thousands(path, lines, parameters)
    rows: dict[str, Row] = {}
    for number, cells in lines:
        try:
            cells = table.padded(cells)
            config = {name: cell_value(cells[place], decimal_comma) for place, name in parameters}
            for name, value in config.items():
                if isinstance(value, str) and re.match(r"\d[\d.,]*\s", value):
                    raise ValueError(f"{name} is {value!r}: write the number alone")
            row = _row(config, dict(zip(columns, cells, strict=False)), shapes, decimal_comma)
            if rows.setdefault(config_key(config), row) != row:
                raise ValueError(f"an earlier line has the same config, {config}, with other results")
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise InputError(f"{path} has a header and no rows")
    return Landscape(path.stem, shapes, rows)


def _check_for_thousands(path: Path, lines: list[tuple[int, list[str]]], parameters: list[tuple[int, str]]) -> None:
    """In a column with 256 and 512, the value 1.024 most likely has a thousands separator."""
    for place, name in parameters:
        column = [(number, cells[place]) for number, cells in lines if place < len(cells)]
        fractions = [(number, cell) for number, cell in column if re.fullmatch(r"\d+[.,]\d+", cell)]
        all_grouped = fractions and all(re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) for _, cell in fractions)
        if all_grouped and any(cell.isdecimal() for _, cell in column):
            number, cell = fractions[0]
            raise InputError(f"{path}, line {number}: {name} is {cell!r}: write it without a thousands separator")


def _row(config: dict[str, Any], cells: dict[str, str], shapes: tuple[str, ...], decimal_comma: bool) -> Row:
    def number(name: str, kind: Callable[[Any], Any] = float) -> Any:
        text = cells.get(name, "")
        if text.lower() in ("", "nan", "na", "n/a", "#n/a", "null", "none", "-"):
            return None
        value = cell_value(text, decimal_comma, is_number=True)
        if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or kind(value) != value:
            raise ValueError(f"{name} must be a {'whole ' if kind is int else ''}number of at least 0, got {text!r}")
        return kind(value)

    try:
        status = Status(cells["status"].lower().replace(" ", "_"))
    except ValueError:
        raise ValueError(f"status must be one of {', '.join(Status)}, got {cells['status']!r}") from None
    compile_s = number("compile_s")
    if compile_s is None:
        raise ValueError("compile_s is missing")
    ms = {shape: value for shape in shapes if (value := number(f"ms@{shape}")) is not None}
    if status is Status.OK and shapes and not (ms and all(ms.values())):
        raise ValueError("a config whose status is ok needs times above 0")
    quick = {shape: number(f"quick_ms@{shape}") or value for shape, value in ms.items()}
    shared_bytes, registers, spills = (number(name, int) for name in ("shared_bytes", "registers", "spills"))
    return Row(config, status, compile_s, number("before_llir_s"), shared_bytes, registers, spills, ms, quick)
