"""The recorded landscapes, and versions of them that would tempt a search to give up on the winner."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

from models.train_ir import HELD_OUT, config_text, fit_without, read_compilations
from smarttune.calls.landscape import Landscape, Row, read_landscape
from smarttune.core.backend import IrForecast
from smarttune.core.trial import Status

FOLDER = Path(__file__).parent.parent / "models" / "landscapes"
# Here the differences between configs are near the timer's noise.
TOO_SMALL = ("16x16", "16x16x16")


@functools.cache
def recorded(path: Path) -> Landscape:
    landscape = read_landscape(path)
    return replace(landscape, shapes=tuple(shape for shape in landscape.shapes if shape not in TOO_SMALL))


def with_ir(landscape: Landscape) -> Landscape:
    """A recorded landscape with the IR model's forecasts, from a model that was trained on none of its kernels."""
    forecasts = _forecasts()
    # A compilation that was cut off has no time until LLVM, so it is charged the longest.
    longest = max(row.before_llir_s or 0.0 for row in landscape.rows.values())

    def foreseen(row: Row) -> Row:
        seconds = forecasts.get((landscape.name, config_text(row.config)))
        return row if seconds is None else replace(row, forecast=IrForecast(row.before_llir_s or longest, seconds))

    return _altered(landscape, foreseen)


@functools.cache
def _forecasts() -> dict[tuple[str, str], float]:
    compilations = read_compilations()
    model, ours = fit_without(HELD_OUT, compilations), (each for each in compilations if each.source == HELD_OUT)
    return {(each.kernel, each.config): model.seconds(each.features) for each in ours}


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
