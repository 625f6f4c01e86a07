"""The table with which a sweep ends."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from smarttune.core.config import format_config
from smarttune.core.errors import printable
from smarttune.report.summary import brief_config, time_by_phase

_HEADINGS = ("shape", "kernel", "winner", "ms", "tried", "seconds")
_NUMBERS_FROM = _HEADINGS.index("ms")


def sweep_summary(
    rows: Sequence[Any], seconds: float, breakdown: Mapping[str, float], phases: Mapping[str, str]
) -> str:
    failed = sum(row.error is not None for row in rows)
    searched = sum(row.error is None and any(each.searched for each in row.winners) for row in rows)
    counts = f"{searched} searched, {len(rows) - searched - failed} from the store, {failed} failed"
    devices = len({row.device for row in rows if row.device})
    lines = [*_table(rows), ""]
    for row in rows:
        lines += [f"{format_config(row.shape)}: {note}" for each in row.winners for note in each.notes]
        if row.error is not None:
            lines += [f"{format_config(row.shape)} failed:", textwrap.indent(row.error, "    ")]
    lines.append(f"{len(rows)} shape{'s' * (len(rows) != 1)} in {seconds:.2f} s: {counts}")
    lines += time_by_phase(breakdown, f"on {devices} devices" if devices > 1 else "by phase", phases)
    return printable("\n".join(lines))


def _table(rows: Sequence[Any]) -> list[str]:
    cells = [_HEADINGS]
    for row in rows:
        found = [
            (each.kernel, brief_config(each.config), "" if each.ms is None else f"{each.ms:.4g}", str(each.tried))
            for each in row.winners
        ]
        if row.error is not None:
            found.append(("", "failed", "", ""))
        cells.append((format_config(row.shape), *found[0], f"{row.seconds:.2f}"))
        cells += [("", *further, "") for further in found[1:]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if at < _NUMBERS_FROM else '>'}{widths[at]}}" for at, cell in enumerate(line)).rstrip()
        for line in cells
    ]
