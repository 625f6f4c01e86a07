"""What `choose` gives back."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from smarttune.core.errors import printable
from smarttune.report.summary import failures_by_cause, time_by_phase
from smarttune.session.result import Result


@dataclass(frozen=True, eq=False, kw_only=True)
class Choice:
    """The best implementation and its config. `print(choice)` gives a summary.

    Attributes
    ----------
    best : str
        The winning implementation's name.
    best_config : dict or triton.Config
    best_ms : float
    times : dict of str to float
        The milliseconds of each implementation's winner, timed in turns with the others. The fastest comes first.
    results : dict of str to Result
        The search of each implementation that has a valid config.
    skipped : dict of str to str
        Each other implementation, and the reason.
    breakdown : dict of str to float
        The elapsed seconds, by phase.
    """

    best: str
    best_config: Any
    best_ms: float
    times: dict[str, float]
    results: dict[str, Result] = field(repr=False)
    skipped: dict[str, str]
    breakdown: dict[str, float] = field(repr=False)
    _launcher: Callable[[], Callable[..., Any]] = field(repr=False)

    @functools.cached_property
    def launch(self) -> Callable[..., Any]:
        """The winner, loaded into this process. It takes the operation's arguments by position."""
        return self._launcher()

    def __str__(self) -> str:
        lines = [f"{self.best} wins: {self.best_ms:.4g} ms on {self.results[self.best]._where}"]
        for name, ms in self.times.items():
            result = self.results[name]
            tried = f"{len(result.trials)} configs in {sum(result.breakdown.values()):.2f} s"
            lines += [f"{name}: {ms:.4g} ms, {tried}", f"  {result._line}", *result._notes]
            lines += failures_by_cause(result.trials)
        lines += skipped_lines(self.skipped)
        return printable("\n".join([*lines, *time_by_phase(self.breakdown)]))


def skipped_lines(skipped: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(f"{name} was skipped: {reason}" for name, reason in skipped.items())
