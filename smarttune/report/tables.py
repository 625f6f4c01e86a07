"""Trials as a data frame, and a result as HTML."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from smarttune.core.config import plain, plain_config
from smarttune.core.libraries import import_extra
from smarttune.core.timeline import PHASES
from smarttune.core.trial import Trial
from smarttune.report.summary import failures_by_cause

COLUMNS = ("ms", "final_ms", "compile_s", "predicted_compile_s", "registers", "spills", "shared_bytes", "error")
MOST_ROWS = 5


def data_frame(trials: Sequence[Trial]) -> Any:
    def row(trial: Trial) -> dict[str, object]:
        facts = {"status": trial.status.value, **{name: getattr(trial, name) for name in COLUMNS}}
        config = plain_config(trial.config).items()
        return {f"config.{name}" if name in facts else name: value for name, value in config} | facts

    frame = import_extra("pandas", "plots").DataFrame(map(row, trials))
    last = ["status", *COLUMNS]
    numbers = {name: "Float64" if name.endswith(("ms", "_s")) else "Int64" for name in COLUMNS[:-1]}
    return frame[[*(name for name in frame if name not in last), *last]].astype(numbers)


def result_html(title: str, winner: str, trials: Sequence[Trial], breakdown: Mapping[str, float]) -> str:
    valid = sorted((trial for trial in trials if trial.ms), key=lambda t: (t.final_ms is None, t.final_ms or t.ms))
    names = list(dict.fromkeys(name for trial in valid[:MOST_ROWS] for name in trial.config))
    fastest = [
        [*(plain(t.config.get(name, "")) for name in names), f"{t.final_ms or t.ms:.4g}", t.registers, t.spills]
        for t in valid[:MOST_ROWS]
    ]
    phases = [[phase, f"{seconds:.2f}", PHASES[phase]] for phase, seconds in breakdown.items()]
    failures = escape("\n".join(failures_by_cause(trials)))
    return (
        f"<div><p><b>{escape(title)}</b></p><pre>{escape(winner)}</pre>"
        f"{_table([*names, 'ms', 'registers', 'spills'], fastest)}"
        f"<details><summary>{len(trials)} configs, {len(valid)} ok</summary><pre>{failures}</pre></details>"
        f"<details><summary>{sum(breakdown.values()):.2f} s in all</summary>{_table(['phase', 's', ''], phases)}"
        "</details></div>"
    )


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table>"
