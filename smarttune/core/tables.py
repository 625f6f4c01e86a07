"""Reading a CSV file as people and spreadsheets save it."""

import csv
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from smarttune.core.errors import InputError
from smarttune.core.files import read_user_file

# The header must be within this many lines of the top, not counting blank lines and comments.
MAX_TITLE_LINES = 2000
_WORDS = {"true": True, "false": False, "none": None, "": None}


@dataclass(frozen=True)
class Table:
    """A CSV file, as it reads with one choice of delimiter and header line."""

    path: Path
    text: str
    delimiter: str
    header: list[str]
    header_line: int

    @property
    def decimal_comma(self) -> bool:
        """Whether a comma may be a decimal point."""
        return self.delimiter != ","

    def lines(self) -> Iterator[tuple[int, list[str]]]:
        """The number and the cells of each line below the header, parsed lazily."""
        try:
            for number, cells in _lines(self.text, self.delimiter):
                if number > self.header_line and cells != self.header:
                    yield number, cells
        except csv.Error as error:
            raise InputError(f"{self.path} is no CSV file ({error}): check its quotes, or save it as CSV") from None

    def padded(self, cells: list[str]) -> list[str]:
        """One cell for each column. Raises `ValueError` if there are more."""
        if any(cells[len(self.header) :]):
            raise ValueError(f"it has {len(cells)} cells for {len(self.header)} columns: remove or quote a separator")
        return [*cells, *[""] * len(self.header)][: len(self.header)]


def read_text(path: Path) -> str:
    content = read_user_file(path)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook: save the sheet as CSV")
    return str(UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup)


def tables_in(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> Iterator[Table]:
    """A table for each delimiter and each line that could be the header. Lines above the header are ignored."""
    for delimiter in ",;\t|":
        try:
            lines = list(itertools.islice(_lines(text, delimiter), MAX_TITLE_LINES))
        except csv.Error:
            continue
        yield from (Table(path, text, delimiter, cells, number) for number, cells in lines if is_header(cells))


def text_lines(text: str) -> Iterator[str]:
    """The lines with their endings, lazily. Splitting a large text at once would take many times its memory."""
    return (line[0] for line in re.finditer(r"[^\r\n]+\r?\n?|\r\n?|\n", text))


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(text_lines(text), delimiter=delimiter, skipinitialspace=True)
    for cells in ([cell.strip() for cell in line] for line in reader):
        if any(cells) and not cells[0].startswith("#"):
            yield reader.line_num, cells


def column_name(heading: str) -> str:
    """The heading in lower case, with underscores between its words."""
    return re.sub(r"(?<=\w)[\s-]+(?=\w)", "_", heading.strip().lower())


def cell_value(text: str, decimal_comma: bool, *, is_number: bool = False) -> Any:
    """A number, a flag, None, or else the text. Raises `ValueError` for an ambiguous number, such as 4,096.

    Where commas separate cells, "3,3" is text, such as a pair of sizes, unless the column can only hold a number.
    """
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) and not decimal_comma:
        raise ValueError(f"{text!r} may have a decimal comma or a thousands separator; write it without")
    try:
        value = float(text.replace(",", ".") if decimal_comma or is_number else text)
    except ValueError:
        return text
    if not math.isfinite(value):
        return text
    return int(text) if text.isdecimal() else int(value) if value.is_integer() else value
