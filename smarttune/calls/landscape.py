"""A recorded landscape as a call to tune, and reading its CSV file as it was recorded or saved by a spreadsheet."""

import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smarttune.core.backend import (
    Compiled,
    CompiledConfig,
    Failure,
    Measurement,
    Needs,
    Simulated,
    Task,
    Timing,
)
from smarttune.core.config import TRITON_OPTIONS, Config, config_key
from smarttune.core.errors import InputError
from smarttune.core.keys import StudyKey
from smarttune.core.tables import SPREADSHEET_ERROR, Table, cell_value, column_name, read_text, tables_in
from smarttune.core.trial import Status
from smarttune.engine.call import Call
from smarttune.search.compile_model import load_prior
from smarttune.search.space import Space

# What the replay clock charges, in seconds.
TIMING_OVERHEAD = 0.008
SHARED_MEMORY_CHECK = 0.02
CACHE_HIT = 0.02
# The H200's shared memory. A row that is out of resources with less failed only after its whole compilation.
SHARED_LIMIT = 232448
# The multiprocessors of an H100 or an H200.
PROCESSORS = 132


@dataclass(frozen=True)
class Row:
    """What was recorded of one config."""

    config: Config
    status: Status
    compile_s: float
    before_llir_s: float | None
    shared_bytes: int | None
    registers: int | None
    spills: int | None
    # By shape: the truth, and the noisier measurement that a search gets.
    ms: dict[str, float]
    quick_ms: dict[str, float]
    # Its compile time as predicted from the kernel's source. A landscape's file has none.
    predicted_s: float | None = None


@dataclass(frozen=True)
class Landscape:
    """A space in which every config has been compiled and timed, at one or more shapes."""

    name: str
    shapes: tuple[str, ...]
    rows: dict[str, Row]

    @functools.cached_property
    def space(self) -> Space:
        return Space.of_configs([row.config for row in self.rows.values()])

    def best_ms(self, shape: str) -> float:
        return min(row.ms[shape] for row in self.rows.values() if row.status is Status.OK and row.ms.get(shape))

    def slowdown(self, config: Config, shape: str) -> float:
        return self.rows[config_key(config)].ms[shape] / self.best_ms(shape)


class LandscapeCall(Call):
    """One shape of a landscape. Its tasks answer at once, with the time that they stand for."""

    processors = PROCESSORS

    def __init__(
        self, landscape: Landscape, shape: str, binaries: Collection[str] = (), study_key: StudyKey | None = None
    ) -> None:
        """`binaries` plays the compiler's cache: it has the keys of the configs that earlier searches compiled."""
        self.study_key = study_key or StudyKey(landscape.name, "", "", "", "", {}, "", sizes_in(shape))
        self.name = self.study_key.kernel
        self.space = landscape.space
        self._rows = landscape.rows
        self._shape = shape
        self._binaries = binaries
        self.prior = load_prior(for_replay=True)

    def builds(self, config: Config) -> Needs | Failure:
        key = config_key(config)
        return Needs({key: Task(self._compile, (key,), name=f"{self.name} {key}")}, is_whole=True)

    def predicted_compile_s(self, config: Config) -> float | None:
        return self._rows[config_key(config)].predicted_s

    def is_cached(self, config: Config) -> bool:
        return config_key(config) in self._binaries

    def open_task(self, kept: Sequence[str]) -> Task:
        return Task(Simulated, (0.0, None))

    def time_task(self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        key = config_key(compiled.config)
        row = self._rows[key]
        if row.status is not Status.OK or self._shape not in row.ms:
            status = Status.LAUNCH_ERROR if row.status is Status.OK else row.status
            return Task(Simulated, (TIMING_OVERHEAD, Failure(status, "as recorded")))
        seconds = TIMING_OVERHEAD + min(10 * row.ms[self._shape], 50) / 1e3
        return Task(Simulated, (seconds, Measurement(row.quick_ms[self._shape])))

    def finals_task(self, finalists: Sequence[CompiledConfig], timeout: float) -> Task:
        times = [self._rows[config_key(finalist.config)].ms[self._shape] for finalist in finalists]
        return Task(
            Simulated, (sum(TIMING_OVERHEAD + min(25 * ms, 125) / 1e3 for ms in times), list(map(Timing, times)))
        )

    def close_task(self, kept: Sequence[str]) -> Task:
        return Task(Simulated, (0.0, None))

    def _compile(self, key: str) -> Simulated:
        row = self._rows[key]
        cached = key in self._binaries
        if row.status is Status.COMPILE_TIMEOUT:
            return Simulated(math.inf, None)
        if row.status is Status.COMPILE_ERROR:
            return Simulated(row.compile_s, Failure(row.status, "as recorded"))
        if row.status is Status.OUT_OF_RESOURCES:
            early = row.before_llir_s is not None and (row.shared_bytes or 0) > SHARED_LIMIT
            seconds = (row.before_llir_s or 0) + SHARED_MEMORY_CHECK if early else row.compile_s
            return Simulated(seconds, Failure(row.status, "as recorded", shared_bytes=row.shared_bytes))
        seconds = CACHE_HIT if cached else row.compile_s
        return Simulated(seconds, Compiled(key, seconds, cached, row.shared_bytes, row.registers, row.spills))


def sizes_in(shape: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", shape)))


def read_landscape(path: str | Path, unread: Collection[str] = ()) -> Landscape:
    """The shapes in `unread` get no times, whatever their columns hold."""
    path = Path(path)
    tables = tables_in(path, read_text(path), lambda cells: len(cells) > 2 and "status" in map(str.lower, cells))
    table = next(tables, None)
    if table is None:
        raise InputError(f"{path} is no landscape: no line names the parameters, 'status' and 'compile_s'")
    header = table.header
    decimal_comma = table.decimal_comma
    columns = [re.sub(r"\s*@\s*", "@", column_name(name)) for name in header]
    for name in columns:
        if name and columns.count(name) > 1:
            raise InputError(f"{path}, line {table.header_line}: the header has two columns named {name!r}")
    for name in columns[: columns.index("status")]:
        if name in ("compile_s", "before_llir_s") or name.startswith(("ms@", "quick_ms@")):
            raise InputError(f"{path}: {name!r} comes before 'status', where only parameters belong; move it after")
    # Parameters keep their spelling, but Triton's options are recognised in any spelling.
    parameters = [
        (place, columns[place] if columns[place] in TRITON_OPTIONS else name)
        for place, name in enumerate(header[: columns.index("status")])
        if name
    ]
    if not parameters:
        raise InputError(f"{path}: the parameters' columns must come before 'status', and there are none")
    shapes = tuple(name.removeprefix("ms@") for name in columns if name.startswith("ms@"))
    timed = tuple(shape for shape in shapes if shape not in unread)
    _check_for_thousands(table, parameters)
    rows: dict[str, Row] = {}
    for number, cells in table.lines():
        try:
            cells = table.padded(cells)
            config = {name: cell_value(cells[place], decimal_comma) for place, name in parameters}
            for name, value in config.items():
                if isinstance(value, str) and re.match(r"\d[\d.,]*\s", value):
                    raise ValueError(f"{name} is {value!r}: write the number alone")
                if isinstance(value, str) and SPREADSHEET_ERROR.fullmatch(value):
                    raise ValueError(f"{name} is {value!r}, which is a spreadsheet's error: repair the cell")
            row = _row(config, dict(zip(columns, cells, strict=False)), timed, decimal_comma)
            if rows.setdefault(config_key(config), row) != row:
                raise ValueError(f"an earlier line has the same config, {config}, with other results")
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise InputError(f"{path} has a header and no rows")
    return Landscape(path.stem, shapes, rows)


def _check_for_thousands(table: Table, parameters: list[tuple[int, str]]) -> None:
    """In a column with 256 and 512, the value 1.024 most likely has a thousands separator."""
    # For each column, the first line of each value.
    values: dict[int, dict[str, int]] = {place: {} for place, _ in parameters}
    for number, cells in table.lines():
        for place, cell in enumerate(cells[: max(values) + 1]):
            values.get(place, {}).setdefault(cell, number)
    for place, name in parameters:
        fractions = [cell for cell in values[place] if re.fullmatch(r"\d+[.,]\d+", cell)]
        all_grouped = fractions and all(re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) for cell in fractions)
        if all_grouped and any(cell.isdecimal() for cell in values[place]):
            where = f"{table.path}, line {values[place][fractions[0]]}"
            raise InputError(f"{where}: {name} is {fractions[0]!r}: write it without a thousands separator")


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
