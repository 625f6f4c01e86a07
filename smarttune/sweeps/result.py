"""What a sweep gives back."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from smarttune.core.config import Plain, counted, format_config
from smarttune.core.errors import printable
from smarttune.core.trial import PHASES
from smarttune.report.summary import brief_config, time_by_phase
from smarttune.store.winner import Winner

OWN_PHASE = "launch"
SWEEP_PHASES = {**PHASES, OWN_PHASE: "the function itself: its tensors and its launches"}


@dataclass(frozen=True)
class TunedKernel:
    """One kernel's winner at one shape. `docs/reference.md` lists the public attributes."""

    kernel: str
    config: Mapping[str, Plain]
    # None for a list that was pruned to one config.
    ms: float | None
    tried: int
    searched: bool
    # What was left out, and why.
    notes: tuple[str, ...] = ()
    # None without a baseline.
    speedup: float | None = None
    # Only while a sweep with `max_configs` runs: the winner with all its timings.
    stored: Winner | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Limited:
    """The configs that `max_configs` has left a kernel, and what that costs.

    A key's slowdown is its winner's time over the best that its search has measured.
    """

    kernel: str
    configs: Sequence[Mapping[str, Plain]]
    mean_slowdown: float
    worst_slowdown: float

    def __str__(self) -> str:
        return (
            f"{self.kernel} uses {counted(len(self.configs), 'config')}, which costs {self.mean_slowdown - 1:.1%} on "
            f"average and {self.worst_slowdown - 1:.1%} at worst, against each shape's best"
        )


@dataclass(frozen=True)
class Missing:
    """A kernel and a key for which a check has found no current winner."""

    kernel: str
    key: Mapping[str, Plain]
    reason: str


@dataclass(frozen=True)
class Row:
    """One shape of a sweep, with its winners or its error. It holds no trials, which keeps a long sweep small."""

    shape: Mapping[str, Any]
    winners: Sequence[TunedKernel] = ()
    error: str | None = None
    # The GPU, or the Dask worker.
    device: str = ""
    breakdown: Mapping[str, float] = field(default_factory=dict, repr=False)
    missing: Sequence[Missing] = field(default=(), repr=False)

    @property
    def seconds(self) -> float:
        return sum(self.breakdown.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class SweepResult:
    """The winners of a sweep. `print(result)` gives their table, and the time by phase.

    Attributes
    ----------
    rows : list
        One for each shape, in the table's order, with `shape`, `winners`, `error`, `device` and `seconds`.
    failed : list
        The rows that have an error.
    seconds : float
        The elapsed time.
    breakdown : dict of str to float
        Seconds by phase, summed over the GPUs.
    limits : list
        With `max_configs`, one for each kernel, with `kernel`, `configs`, `mean_slowdown` and `worst_slowdown`.
    """

    rows: list[Row] = field(repr=False)
    seconds: float
    limits: Sequence[Limited] = ()

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row.error is not None]

    @property
    def breakdown(self) -> dict[str, float]:
        return {phase: sum(row.breakdown.get(phase, 0.0) for row in self.rows) for phase in SWEEP_PHASES}

    def __str__(self) -> str:
        rows = self.rows
        lines = [*_table_lines(rows), ""]
        for row in rows:
            lines += [f"{format_config(row.shape)}: {note}" for each in row.winners for note in each.notes]
            lines += _error_lines(row)
        lines += map(str, self.limits)
        failed = len(self.failed)
        searched = sum(row.error is None and any(each.searched for each in row.winners) for row in rows)
        counts = f"{searched} searched, {len(rows) - searched - failed} from the store, {failed} failed"
        lines.append(f"{counted(len(rows), 'shape')} in {self.seconds:.2f} s: {counts}")
        devices = len({row.device for row in rows if row.device})
        lines += time_by_phase(self.breakdown, f"on {devices} devices" if devices > 1 else "by phase", SWEEP_PHASES)
        return printable("\n".join(lines))


def check_summary(rows: Sequence[Row]) -> str:
    """The report of a check. It lists only the rows that do not pass."""
    lines = []
    for row in rows:
        if row.missing:
            lines.append(f"{format_config(row.shape)} has no current winner of:")
        for each in row.missing:
            lines.append(f"    {each.kernel}{f' ({format_config(each.key)})' if each.key else ''}: {each.reason}")
        lines += _error_lines(row)
    failed = sum(row.error is not None for row in rows)
    lacking = sum(row.error is None and bool(row.missing) for row in rows)
    counts = f"{len(rows) - lacking - failed} with current winners, {lacking} without, {failed} failed"
    return printable("\n".join([*lines, f"{counted(len(rows), 'shape')} checked: {counts}"]))


def _error_lines(row: Row) -> list[str]:
    return [] if row.error is None else [f"{format_config(row.shape)} failed:", textwrap.indent(row.error, "    ")]


def _table_lines(rows: Sequence[Row]) -> list[str]:
    has_speedups = any(each.speedup for row in rows for each in row.winners)
    numbers = ["ms", "speedup", "tried", "seconds"] if has_speedups else ["ms", "tried", "seconds"]
    headings = ["shape", "kernel", "winner", *numbers]
    columns = (Column(heading, justify="right" if heading in numbers else "left") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        lines = list(map(_cells, row.winners))
        if row.error is not None:
            lines.append({"winner": "failed"})
        lines[0] |= {"shape": format_config(row.shape), "seconds": f"{row.seconds:.2f}"}
        for line in lines:
            table.add_row(*(line.get(heading, "") for heading in headings))
    console = Console(width=100_000, markup=False, emoji=False, highlight=False)
    return [line.rstrip() for line in "".join(piece.text for piece in console.render(table)).splitlines()]


def _cells(tuned: TunedKernel) -> dict[str, str]:
    return {
        "kernel": tuned.kernel,
        "winner": brief_config(tuned.config),
        "ms": "" if tuned.ms is None else f"{tuned.ms:.4g}",
        "speedup": f"{tuned.speedup:.2f}x" if tuned.speedup else "",
        "tried": str(tuned.tried),
    }
