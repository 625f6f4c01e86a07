"""What a sweep gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from smarttune.core.config import Plain
from smarttune.core.timeline import PHASES
from smarttune.report.listing import sweep_summary

OWN_PHASE = "launch"
SWEEP_PHASES = {**PHASES, OWN_PHASE: "the function itself: its tensors and its launches"}


@dataclass(frozen=True)
class TunedKernel:
    """One kernel's winner at one shape. `docs/sweep.md` lists the public attributes."""

    kernel: str
    config: Mapping[str, Plain]
    # None for a list that was pruned to one config.
    ms: float | None
    tried: int
    searched: bool
    # What was left out, and why.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    """One shape of a sweep, with its winners or its error. It holds no trials, which keeps a long sweep small."""

    shape: Mapping[str, Any]
    winners: Sequence[TunedKernel] = ()
    error: str | None = None
    # The GPU, or the Dask worker.
    device: str = ""
    breakdown: Mapping[str, float] = field(default_factory=dict, repr=False)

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
    """

    rows: list[Row] = field(repr=False)
    seconds: float

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row.error is not None]

    @property
    def breakdown(self) -> dict[str, float]:
        return {phase: sum(row.breakdown.get(phase, 0.0) for row in self.rows) for phase in SWEEP_PHASES}

    def __str__(self) -> str:
        return sweep_summary(self.rows, self.seconds, self.breakdown, SWEEP_PHASES)
