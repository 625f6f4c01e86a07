"""Reading a CSV file as people and spreadsheets save it."""

import codecs
import csv
import functools
import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smarttune.core.errors import InputError
from smarttune.core.user_files import read_user_file

_WORDS = {"true": True, "false": False, "none": None, "": None}


@dataclass(frozen=True)
class Table:
    header: list[str]
    header_line: int
    # Each line's number and its cells, those of the title too.
    every_line: list[tuple[int, list[str]]]
    # Whether a comma may be a decimal point.
    decimal_comma: bool

    @functools.cached_property
    def lines(self) -> list[tuple[int, list[str]]]:
        """Those below the header. Any line may be tried as the header, so they are listed only for the chosen one."""
        return [line for line in self.every_line if line[0] > self.header_line and line[1] != self.header]

    def padded(self, cells: list[str]) -> list[str]:
        """One cell for each column. Raises `ValueError` if there are more."""
        if any(cells[len(self.header) :]):
            raise ValueError(f"it has {len(cells)} cells, and the header has {len(self.header)}")
        return [*cells, *[""] * len(self.header)][: len(self.header)]


def read_text(path: Path) -> str:
    content = read_user_file(path)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook: save the sheet as CSV")
    try:
        return content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def tables_in(text: str, is_header: Callable[[list[str]], bool]) -> Iterator[Table]:
    """A reading for each delimiter and each line that could be the header. What stands above that is a title."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error:
            continue
        lines = [(number, cells) for number, cells in lines if any(cells) and not cells[0].startswith("#")]
        yield from (Table(cells, number, lines, delimiter != ",") for number, cells in lines if is_header(cells))


def column_name(heading: str) -> str:
    """In lower case, with underscores between its words."""
    return re.sub(r"(?<=\w)[\s-]+(?=\w)", "_", heading.strip().lower())


def cell_value(text: str, decimal_comma: bool) -> Any:
    """A number, a flag, None, or else the text. Raises `ValueError` for a number that could be two."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) and not decimal_comma:
        raise ValueError(f"{text!r} may have a decimal comma or a thousands separator; write it without")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return text
    if not math.isfinite(value):
        return text
    return int(text) if text.isdecimal() else int(value) if value.is_integer() else value
