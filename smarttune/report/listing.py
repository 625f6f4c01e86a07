"""The tables that `smarttune show`, `clean` and `replay` print."""

import itertools
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, geometric_mean
from typing import TYPE_CHECKING, NamedTuple

from rich import box, filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from smarttune.core.config import counted, format_config
from smarttune.core.errors import printable
from smarttune.core.trial import RESOURCES
from smarttune.report.columns import in_columns
from smarttune.report.summary import brief_config

if TYPE_CHECKING:
    from smarttune.store.cleaning import Cleaned
    from smarttune.store.studies import StoredStudy
    from smarttune.store.winner import Winner

RESOURCE_HEADINGS = ("regs", "spills", "shared")
# What `clean` calls one and several of each kind.
_CLEANED = {
    "winner": ("winner", "winners"),
    "study": ("study", "studies"),
    "past search": ("past search", "past searches"),
    "binaries": ("folder of binaries", "folders of binaries"),
    "launches": ("record of launches", "records of launches"),
    "leftover": ("leftover file", "leftover files"),
}


class ReplayRow(NamedTuple):
    """The result of one replayed search."""

    shape: str
    seconds: float
    slowdown: float  # The winner's time divided by the best in the landscape.
    configs: int


def print_winners(winners: Sequence["Winner"]) -> None:
    """A table for each kernel, source, device, compiler and timer. The winners must be sorted by those."""
    for title, group in itertools.groupby(winners, title_of):
        rows = []
        doubts = []
        for each in group:
            key = brief_key(each.key)
            rows.append((key, brief_config(each.config), f"{each.ms:.4g}", str(len(each.timings))))
            if each.doubt:
                doubts.append(f"The output check could not vouch for the winner of {key}: {each.doubt}.")
        columns = Column("key", overflow="fold"), Column("winner", overflow="fold"), *number_columns("ms", "tried")
        _print_rows(title, columns, rows, *doubts)


def print_trials(studies: Sequence["StoredStudy"]) -> None:
    for study in studies:
        rows = []
        for trial in study.ranked_trials():
            cells = trial.status.value, f"{trial.ms:.4g}" if trial.ms else "", *resource_cells(trial)
            rows.append((brief_config(trial.config), *cells, _cause(trial.error or "")))
        columns = [Column("config", overflow="fold"), Column("status", no_wrap=True)]
        columns += [*number_columns("ms", *RESOURCE_HEADINGS), Column("cause", overflow="fold")]
        source, device, compiler, timer = map(study.identity.get, ("source", "device", "compiler", "timer"))
        _print_rows(_heading(study.name, str(source), device, compiler, timer), columns, rows)


def _print_rows(title: str, columns: Sequence[Column], rows: Sequence[Sequence[str]], *notes: str) -> None:
    """A terminal gets a table that is folded to its width. A pipe or a file may get thousands, and needs no folding."""
    if sys.stdout.isatty():
        table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
        for row in rows:
            table.add_row(*map(Text, row))
        _print_table(title, table, *notes)
        return
    alignments = "".join(">" if each.justify == "right" else "<" for each in columns)
    lines = in_columns([[str(each.header) for each in columns], *rows], alignments)
    print(printable("\n".join([title, "", *lines, "", *notes])))


def number_columns(*headings: str) -> list[Column]:
    return [Column(heading, justify="right", no_wrap=True) for heading in headings]


def resource_cells(binary: object) -> list[str]:
    """The cells under `RESOURCE_HEADINGS`. One whose count is not known is empty."""
    counts = (getattr(binary, name) for name in RESOURCES)
    return ["" if count is None else str(count) for count in counts]


def brief_key(key: Mapping[str, object]) -> str:
    return format_config(key).replace(".dtype=", ": ")


def _cause(error: str) -> str:
    """An error in one line. If its first line only says where, as Triton's "at 2:36:" does, its last says why."""
    lines = printable(error).strip().split("\n")
    return f"{lines[0]} {lines[-1].strip()}" if len(lines) > 1 and lines[0].endswith(":") else lines[0]


def open_console() -> Console:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # In a pipe or a file, each row stays on one line.
    return console


def _print_table(title: str, table: Table, *notes: str) -> None:
    console = open_console()
    console.print(Text(printable(title), style="bold"), table)
    for note in notes:
        console.print(Text(printable(note)))


def title_of(winner: "Winner") -> str:
    return _heading(winner.kernel, winner.source, winner.device, winner.compiler_with_variables, winner.timer)


def _heading(name: str, source: str, device: object, compiler: object, timer: object) -> str:
    return f"{name} (source {source[:8]}) on {device}, {compiler}, timer: {timer}"


def print_cleaned(cleaned: "Cleaned", root: object, *, is_dry_run: bool) -> None:
    def amount(counts: Counter[str], size: int) -> str:
        parts = [counted(counts[kind], *words) for kind, words in _CLEANED.items() if counts[kind]]
        return f"{', '.join(parts)} ({filesize.decimal(size)})"

    lines = [f"{name}: {amount(each, cleaned.sizes[name])}" for name, each in sorted(cleaned.counts.items()) if each]
    lines += [f"{name}: left alone where a search is running" for name in sorted(cleaned.busy)]
    total = sum(cleaned.counts.values(), Counter[str]())
    removed = amount(total, cleaned.sizes.total()) if total else "nothing"
    print(printable("\n".join([*lines, f"{'Would remove' if is_dry_run else 'Removed'} {removed} from {root}."])))


def print_predictions(name: str, rows: Sequence[tuple[str, Mapping[str, object], float | None]]) -> None:
    """Each row is a shape, its predicted config, and that config's slowdown if the landscape has it."""
    table = Table("shape", Column("config", overflow="fold"), Column("slowdown", justify="right"), box=box.SIMPLE_HEAD)
    for shape, config, slowdown in rows:
        table.add_row(Text(printable(shape)), Text(brief_config(config)), "" if slowdown is None else f"{slowdown:.3f}")
    if known := [slowdown for _, _, slowdown in rows if slowdown is not None]:
        table.add_row("mean", "", f"{geometric_mean(known):.3f}")
        table.add_row("worst", "", f"{max(known):.3f}")
    _print_table(f"{name}, at shapes that were not tuned", table)


def print_replays(name: str, runs: Sequence[ReplayRow], *, is_one_job: bool = False) -> None:
    """If the shapes were searched as one job, their seconds count from its start, and those of all are the latest."""
    table = Table("shape", title=Text(f"{printable(name)}, on the replay clock"), box=box.SIMPLE)
    for heading in ("runs", "configs", "seconds", "slowdown", "worst", "within 2%"):
        table.add_column(heading, justify="right")
    groups = {each.shape: [run for run in runs if run.shape == each.shape] for each in runs}
    for shape, group in [*groups.items(), *([("all", list(runs))] if len(groups) > 1 else [])]:
        _, seconds, slowdowns, configs = zip(*group, strict=True)
        if is_one_job and shape == "all":
            seconds = tuple(max(seconds[at : at + len(groups)]) for at in range(0, len(runs), len(groups)))
        means = f"{fmean(configs):.0f}", f"{geometric_mean(seconds):.2f}", f"{geometric_mean(slowdowns):.3f}"
        near = fmean(slowdown <= 1.02 for slowdown in slowdowns)
        table.add_row(Text(printable(shape)), str(len(group)), *means, f"{max(slowdowns):.3f}", f"{near:.0%}")
    Console().print(table)
