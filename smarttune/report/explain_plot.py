"""The picture of `smarttune explain --plot`: the best time with each value of each parameter, and the short list."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from smarttune.core.errors import printable
from smarttune.core.libraries import import_extra
from smarttune.report.effects import VERDICTS, Effect
from smarttune.report.explanation import Explanation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_DRAWN = 6
MAX_PARAMETERS = 11
_COLUMNS = 3
_BLUE = "#4c78a8"
_GREY = "#999999"
_ORANGE = "#f2a541"


def draw_explanations(explanations: Sequence[Explanation]) -> Any:
    drawn = explanations[:MAX_DRAWN]
    effects = [[each for each in found.parameters if _timed_values(each)][:MAX_PARAMETERS] for found in drawn]
    rows = [math.ceil((len(each) + 1) / _COLUMNS) for each in effects]
    size = 4 * _COLUMNS, 3 * sum(rows) + 0.4 * len(rows)
    figure = import_extra("matplotlib.figure", "plots").Figure(figsize=size, layout="constrained")
    parts = figure.subfigures(len(drawn), squeeze=False, height_ratios=rows).flat
    for part, found, shown, count in zip(parts, drawn, effects, rows, strict=True):
        part.suptitle(printable(f"{found.kernel} (source {found.source[:8]}) on {found.device}"), parse_math=False)
        grid = part.add_gridspec(count, _COLUMNS)
        panels = [part.add_subplot(grid[place]) for place in range(len(shown) + 1)]
        for axes, effect in zip(panels, shown, strict=False):
            if axes is not panels[0]:
                axes.sharey(panels[0])
            _draw_effect(axes, effect, has_several_keys=len(found.keys) > 1)
        if shown:
            panels[0].legend(fontsize="small")
        (_draw_runners_up if len(found.keys) == 1 else _draw_coverage)(panels[-1], found)
    return figure


def _timed_values(effect: Effect) -> list[int]:
    return [place for place, each in enumerate(effect.values) if each.keys]


def _draw_effect(axes: "Axes", effect: Effect, *, has_several_keys: bool) -> None:
    places = _timed_values(effect)
    timed = [effect.values[place] for place in places]
    if has_several_keys:
        axes.plot(
            places,
            [each.worst_slowdown or 1 for each in timed],
            "v:",
            color=_ORANGE,
            label="the best found, at the worst key",
        )
        axes.plot(
            places, [each.median_slowdown or 1 for each in timed], "o-", color=_BLUE, label="and at the median key"
        )
    else:
        swapped = [1.0 if each.wins else each.swapped_slowdown or math.nan for each in timed]
        axes.plot(places, [each.worst_slowdown or 1 for each in timed], ".:", color=_GREY, label="the best one found")
        axes.plot(places, swapped, "o", color=_BLUE, label="the winner with this value")
    labels = [printable(str(each.value))[:16] + "\nfailed" * (not each.keys) for each in effect.values]
    is_crowded = sum(map(len, labels)) > 40
    axes.set_xticks(range(len(labels)), labels, parse_math=False, rotation=60 if is_crowded else 0)
    axes.set_title(printable(f"{effect.name}: {VERDICTS[effect.verdict]}"), parse_math=False)
    axes.set(yscale="log", ylabel="slowdown")
    ticker = import_extra("matplotlib.ticker", "plots")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.2, 1.5, 2, 3, 5)))
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(axis="y", alpha=0.3)


def _draw_runners_up(axes: "Axes", found: Explanation) -> None:
    (only,) = found.keys
    behind = [100 * (each.slowdown - 1) for each in (only.winner, *only.runners_up)]
    axes.axhspan(0, 100 * only.noise, color="#e5e5e5", label="noise")
    axes.plot(behind, "o", color=_BLUE, clip_on=False)
    axes.set_xticks(range(len(behind)), ["winner", *map(str, range(2, len(behind) + 1))])
    axes.set(title="The runners-up", ylabel="behind the winner (%)")
    axes.legend(fontsize="small")


def _draw_coverage(axes: "Axes", found: Explanation) -> None:
    steps = found.coverage
    lengths = [each.length for each in steps]
    axes.plot(lengths, [100 * (each.worst_slowdown - 1) for each in steps], "v:", color=_ORANGE, label="at worst")
    axes.plot(lengths, [100 * (each.mean_slowdown - 1) for each in steps], "o-", color=_BLUE, label="on average")
    axes.set_xticks(lengths, [f"{each.length}\n{each.untimed_keys or ''}".strip() for each in steps], fontsize="small")
    untimed = ", and keys at which none was timed" if any(each.untimed_keys for each in steps) else ""
    axes.set(title="The short list", xlabel=f"configs{untimed}", ylabel="behind the winners (%)")
    axes.grid(axis="y", alpha=0.3)
    axes.legend(fontsize="small")
