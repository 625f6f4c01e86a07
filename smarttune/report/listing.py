"""The table that `smarttune show` prints."""

import itertools
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from smarttune.core.config import format_config
from smarttune.core.errors import printable
from smarttune.report.summary import brief_config


def print_winners(winners: Sequence[Any]) -> None:
    """A table for each kernel, source, device, compiler and timer. The winners come sorted."""
    console = Console()
    if not console.is_terminal:
        console.width = 1000
    for title, group in itertools.groupby(winners, _title):
        columns = Column("key", overflow="fold"), Column("winner", overflow="fold")
        table = Table(*columns, Column("ms", justify="right"), Column("tried", justify="right"), box=box.SIMPLE_HEAD)
        for each in group:
            key = format_config(each.key).replace(".dtype=", ": ")
            table.add_row(Text(key), Text(brief_config(each.config)), f"{each.ms:.4g}", str(len(each.timings)))
        console.print(Text(printable(title), style="bold"), table)


def _title(winner: Any) -> str:
    compiler = " ".join(filter(None, [winner.compiler, (winner.conditions or {}).get("variables")]))
    return f"{winner.kernel} (source {winner.source[:8]}) on {winner.device}, {compiler}, timer: {winner.timer}"
