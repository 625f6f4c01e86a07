"""The recorded landscapes, and versions of them that would tempt a search to give up on the winner."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

from smarttune.calls.landscape import Landscape, Row, read_landscape
from smarttune.core.trial import Status

FOLDER = Path(__file__).parents[2] / "models" / "landscapes"
# Here the differences between configs are near the timer's noise.
TOO_SMALL = ("16x16", "16x16x16")


@functools.cache
def recorded(path: Path) -> Landscape:
    landscape = read_landscape(path)
    return replace(landscape, shapes=tuple(shape for shape in landscape.shapes if shape not in TOO_SMALL))


def on_a_slow_host(landscape: Landscape, shape: str) -> Landscape:
    """Every compilation takes ten times as long."""

    def slowed(row: Row) -> Row:
        return replace(row, compile_s=10 * row.compile_s, before_llir_s=row.before_llir_s and 10 * row.before_llir_s)

    return _altered(landscape, slowed)


def with_costly_winners(landscape: Landscape, shape: str) -> Landscape:
    """The configs within 5% of the best take ten times the median to compile."""
    cost = 10 * median(row.compile_s for row in landscape.rows.values())
    limit = 1.05 * landscape.best_ms(shape)

    def costly(row: Row) -> Row:
        return replace(row, compile_s=cost) if row.status is Status.OK and row.ms[shape] <= limit else row

    return _altered(landscape, costly)


def _altered(landscape: Landscape, change: Callable[[Row], Row]) -> Landscape:
    return replace(landscape, rows={key: change(row) for key, row in landscape.rows.items()})
