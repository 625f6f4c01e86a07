"""One sheet that shows a search: its progress, what every worker did, and how well compile times were predicted."""

import io
import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from smarttune.core.errors import InputError
from smarttune.core.libraries import import_extra
from smarttune.core.trial import GPU_LANE, Status, Timeline, Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OUTCOMES = {
    "ok": ("done", "#4c78a8"),
    "failed": ("failed", "#f2a541"),
    "killed": ("killed", "#d62728"),
    "abandoned": ("no longer needed", "#b8b8b8"),
    "finals": ("finals", "#54a24b"),
}


def draw_sheet(title: str, timeline: Timeline, trials: Sequence[Trial], path: "str | os.PathLike[str] | None") -> Any:
    class Sheet(import_extra("matplotlib.figure", "plots").Figure):  # type: ignore[misc]
        """A figure that a notebook can show without pyplot, which would keep every figure alive."""

        def _repr_png_(self) -> bytes:
            buffer = io.BytesIO()
            self.savefig(buffer, format="png")
            return buffer.getvalue()

    figure = Sheet(figsize=(12, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplot_mosaic([["best", "compile"], ["workers", "compile"]], width_ratios=[5, 3])
    axes["workers"].sharex(axes["best"])
    _draw_best(axes["best"], timeline)
    _draw_workers(axes["workers"], timeline)
    _draw_predictions(axes["compile"], trials)
    if path is not None:
        try:
            figure.savefig(path, dpi=100)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot write {path} ({error}): name a .png file in an existing folder") from error
    return figure


def _draw_best(axes: "Axes", timeline: Timeline) -> None:
    axes.set(title="Best time so far", xlabel="tuning time (s)", ylabel="ms")
    if not timeline.readings:
        _say(axes, "no timeline is stored")
        return
    seconds, times = map(list, zip(*timeline.readings, strict=True))
    best = list(itertools.accumulate(times, min))
    end = max([seconds[-1], *(span.end_s for span in timeline.spans)])
    axes.plot(seconds, times, ".", color="#b8b8b8", label="a valid config")
    axes.step([*seconds, end], [*best, best[-1]], where="post", color="#4c78a8", lw=2, label="the best")
    axes.set(yscale="log", xlim=(0, 1.02 * end or 1))
    _finish_log_plot(axes)


def _draw_workers(axes: "Axes", timeline: Timeline) -> None:
    for outcome, (label, colour) in _OUTCOMES.items():
        spans = [span for span in timeline.spans if span.outcome == outcome]
        if spans:
            lanes, starts, ends, _ = zip(*spans, strict=True)
            widths = [end - start for start, end in zip(starts, ends, strict=True)]
            edges = ["none" if lane == GPU_LANE else "white" for lane in lanes]
            axes.barh(lanes, widths, left=starts, color=colour, edgecolor=edges, linewidth=0.6, label=label)
            if outcome == "killed":
                axes.plot(ends, lanes, "x", color="black", markersize=7)
    every = range(GPU_LANE, max((span.lane for span in timeline.spans), default=0) + 1)
    axes.set_yticks(every, ["timing" if lane == GPU_LANE else str(lane + 1) for lane in every], fontsize="small")
    axes.set(title="Compile workers and the GPU", xlabel="tuning time (s)", ylim=(every[-1] + 0.6, GPU_LANE - 0.6))
    if timeline.spans:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=5, fontsize="small", frameon=False)


def _draw_predictions(axes: "Axes", trials: Sequence[Trial]) -> None:
    axes.set(title="Compile time", xlabel="predicted (s)", ylabel="actual (s)", box_aspect=1)
    known = [trial for trial in trials if trial.predicted_compile_s and trial.compile_s and not trial.cached]
    groups = {
        ("o", "#4c78a8", "compiled"): [trial for trial in known if trial.built],
        ("^", "#d62728", "killed: at least this"): [t for t in known if t.status is Status.COMPILE_TIMEOUT],
    }
    values: list[float] = []
    for (marker, colour, label), group in groups.items():
        if group:
            predicted = [t.predicted_compile_s or 0.0 for t in group]
            actual = [t.compile_s or 0.0 for t in group]
            axes.plot(predicted, actual, marker, color=colour, alpha=0.7, markersize=5, label=label)
            values += predicted + actual
    if not values:
        _say(axes, "every binary was cached")
        return
    limits = min(values) / 1.3, max(values) * 1.3
    axes.plot(limits, limits, color="black", lw=0.8)
    axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
    _finish_log_plot(axes)


def _finish_log_plot(axes: "Axes") -> None:
    """Add the legend, and label each logarithmic axis with plain numbers."""
    ticker = import_extra("matplotlib.ticker", "plots")
    for axis in [axes.xaxis, axes.yaxis] if axes.get_xscale() == "log" else [axes.yaxis]:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.legend(loc="upper left", fontsize="small")


def _say(axes: "Axes", text: str) -> None:
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", color="gray")
