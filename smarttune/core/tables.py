"""Reading a CSV file as people and spreadsheets save it."""

import csv
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from smarttune.core.errors import InputError, warn
from smarttune.core.files import read_user_file

# The header must be within this many lines of the top, not counting blank lines and comments.
MAX_TITLE_LINES = 2000
# A row's characters, without the empty cells at its end. Its cells take up to thirty times that in memory.
MAX_ROW_LENGTH = 1 << 17
# What a spreadsheet shows for a broken formula in any language, or for a number that is too wide for its column.
SPREADSHEET_ERROR = re.compile(r"#[^\sa-z#]{2,12}[!?]|#N/[ADB]|#NV|Err:\d{3}|#{3,}")
_WORDS = {"true": True, "false": False, "none": None, "": None}
_NUMBER = re.compile(r"[+-]?\d[\d.,]*")
# A table that was pasted from Markdown has fences, which count as comments.
_COMMENT = re.compile(r" *(#+( |$)|```\w*$)")
_NO_PADDING = re.compile(r"[^\s,;|]")
_REST_OF_LINE = re.compile(r"[^\s,;|][^\r\n]*")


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
        """The number and the cells of each row below the header, parsed lazily.

        A line that looks like a row is never passed over in silence.
        """
        skipped: list[int] = []
        try:
            for number, cells in _lines(self.text, self.delimiter):
                if number == self.header_line or cells == self.header:
                    continue
                if number > self.header_line and self._is_row(cells):
                    self._check_quotes(number, cells)
                    yield number, cells
                elif len(skipped) < 10 and self._looks_like_row(cells, any if number > self.header_line else all):
                    skipped.append(number)
        except csv.Error as error:
            raise InputError(f"{self.path} is no CSV file ({error}): check its quotes, or save it as CSV") from None
        if skipped:
            warn(
                f"{self.path}, line {', '.join(map(str, skipped))}: this looks like a row, but it is above the header "
                "or begins with '#', so it is left out. A comment begins with '# '"
            )

    def padded(self, cells: list[str]) -> list[str]:
        """One cell for each column. Raises `ValueError` if there are more."""
        if len(cells) > len(self.header):
            raise ValueError(f"it has {len(cells)} cells for {len(self.header)} columns: remove or quote a separator")
        return cells + [""] * (len(self.header) - len(cells))

    def _is_row(self, cells: list[str]) -> bool:
        """A '#' may begin a spreadsheet's error or a label such as '#2', but else it comments the line out."""
        first = cells[0]
        if not first.startswith("#") or SPREADSHEET_ERROR.fullmatch(first):
            return True
        return first[1:2].isdigit() and len(cells) > 1 and 0 not in self._numeric_columns

    def _looks_like_row(self, cells: list[str], how_many: Callable[[Iterator[object]], bool] = all) -> bool:
        """Whether it has numbers where the first row has them."""
        has_numbers = (at < len(cells) and _NUMBER.fullmatch(cells[at].lstrip("#")) for at in self._numeric_columns)
        return bool(self._numeric_columns) and how_many(has_numbers)

    @functools.cached_property
    def _numeric_columns(self) -> list[int]:
        """The places of the numbers in the first row."""
        rows = (cells for number, cells in _lines(self.text, self.delimiter) if number > self.header_line)
        # A row that begins with '#' counts only if all do.
        cells = min(itertools.islice(rows, MAX_TITLE_LINES), key=lambda row: row[0].startswith("#"), default=[])
        return [place for place, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]

    def _check_quotes(self, number: int, cells: list[str]) -> None:
        """A quote that is left open takes the next rows into its cell."""
        for line in (line for cell in cells if "\n" in cell for line in cell.split("\n")[1:]):
            if self._looks_like_row([cell.strip() for cell in line.split(self.delimiter)]):
                raise InputError(f"{self.path}, line {number}: a quote is left open, and takes in the row {line!r:.60}")


def read_text(path: Path) -> str:
    content = read_user_file(path)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook: save the sheet as CSV")
    return str(UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup)


def tables_in(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> Iterator[Table]:
    """A table for each delimiter and each line that could be the header. Lines above the header are ignored."""
    has_header = False
    trouble = None
    for delimiter in ",;\t|":
        try:
            for number, cells in itertools.islice(_lines(text, delimiter), MAX_TITLE_LINES):
                if (cells[0] == "#" or not cells[0].startswith("#")) and is_header(cells):
                    has_header = True
                    yield Table(path, text, delimiter, cells, number)
        except csv.Error as error:
            trouble = error
    if trouble and not has_header:
        raise InputError(f"{path} is no CSV file ({trouble}): check its quotes, or save it as CSV")


def text_lines(text: str) -> Iterator[tuple[int, int, int]]:
    """The number, the start and the end of each line that has more than spaces and delimiters. Nothing is copied."""
    number = 1
    end = 0
    for found in _REST_OF_LINE.finditer(text):
        start = max(end - 1, *(text.rfind(ending, end, found.start()) for ending in "\r\n")) + 1
        number += text.count("\n", end, start) + text.count("\r", end, start) - text.count("\r\n", end, start)
        end = found.end()
        yield number, start, end


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The first line's number and the cells of each record, without comments and without empty cells at the end."""
    first_line = 0
    length = 0

    def without_padding() -> Iterator[str]:
        nonlocal first_line, length
        for number, start, end in text_lines(text):
            if not length:
                first_line = number
                if _COMMENT.match(text, start, end):
                    continue
            line = text[start : min(end, start + MAX_ROW_LENGTH)]
            stripped = line.rstrip(f" {delimiter}")
            length += len(stripped) + 1
            if length > MAX_ROW_LENGTH or _NO_PADDING.search(text, start + len(line), end):
                raise csv.Error(f"the row in line {first_line} has over {MAX_ROW_LENGTH:,} characters")
            yield stripped + "\n"

    for record in csv.reader(without_padding(), delimiter=delimiter, skipinitialspace=True):
        cells = [cell.strip() for cell in record]
        length = 0
        while cells and not cells[-1]:
            cells.pop()
        # A spreadsheet puts quotes around a comment that has a delimiter.
        if cells and not (len(cells) == 1 and _COMMENT.match(cells[0])):
            yield first_line, cells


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
    if text.isdecimal():
        return int(text)
    return int(value) if value.is_integer() else value
