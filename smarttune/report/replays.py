"""The table that `smarttune replay` prints."""

from collections.abc import Sequence
from statistics import fmean, geometric_mean

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from smarttune.core.errors import printable


def print_replays(name: str, runs: Sequence[tuple[str, float, float, int]]) -> None:
    """Each run is its shape, its seconds, its winner's slowdown and its number of configs."""
    table = Table("shape", title=Text(f"{printable(name)}, on the replay clock"), box=box.SIMPLE)
    for heading in ("runs", "configs", "seconds", "slowdown", "worst", "within 2%"):
        table.add_column(heading, justify="right")
    groups = {shape: [run for run in runs if run[0] == shape] for shape, *_ in runs}
    for shape, group in [*groups.items(), *([("all", list(runs))] if len(groups) > 1 else [])]:
        _, seconds, slowdowns, configs = zip(*group, strict=True)
        means = f"{fmean(configs):.0f}", f"{geometric_mean(seconds):.2f}", f"{geometric_mean(slowdowns):.3f}"
        near = fmean(slowdown <= 1.02 for slowdown in slowdowns)
        table.add_row(Text(printable(shape)), str(len(group)), *means, f"{max(slowdowns):.3f}", f"{near:.0%}")
    Console().print(table)
