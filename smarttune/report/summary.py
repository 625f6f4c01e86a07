"""The text that tells how a search ended."""

import enum
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from smarttune.core.config import CONFIG_OPTIONS, format_config
from smarttune.core.errors import printable
from smarttune.core.timeline import PHASES
from smarttune.core.trial import Status, Trial

# Triton's names for its dtypes, as they are written in a kernel.
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def summary(
    kernel: str,
    device: str,
    winner: str,
    best_ms: float,
    trials: Sequence[Trial],
    breakdown: Mapping[str, float],
    notes: Sequence[str] = (),
) -> str:
    valid, resumed = sum(trial.status is Status.OK for trial in trials), sum(trial.resumed for trial in trials)
    lines = [
        f"{kernel}: {best_ms:.4g} ms on {device}",
        f"  {winner}",
        *notes,
        f"{len(trials)} configs, {valid} ok" + (f", {resumed} from an earlier run" if resumed else ""),
        *failures_by_cause(trials),
        *time_by_phase(breakdown),
    ]
    return printable("\n".join(lines))


def time_by_phase(
    breakdown: Mapping[str, float], total: str = "in all", phases: Mapping[str, str] = PHASES
) -> list[str]:
    lines = [f"  {phase:8}{seconds:7.2f} s  {phases[phase]}" for phase, seconds in breakdown.items()]
    return [f"{sum(breakdown.values()):.2f} s {total}", *lines]


def brief_config(config: Mapping[str, object]) -> str:
    return format_config({name: value for name, value in config.items() if (name, value) != ("num_ctas", 1)})


def line_to_paste(config: Mapping[str, object]) -> str:
    constants = ", ".join(
        f'"{name}": {_as_python(value)}' for name, value in config.items() if name not in CONFIG_OPTIONS
    )
    options = (name for name in CONFIG_OPTIONS if config.get(name) is not None)
    shown = (name for name in options if name in ("num_warps", "num_stages") or config[name] != CONFIG_OPTIONS[name])
    return f"triton.Config({{{constants}}}{''.join(f', {name}={config[name]!r}' for name in shown)})"


def failures_by_cause(trials: Sequence[Trial]) -> list[str]:
    """A count and an example for each way in which trials failed."""
    lines = []
    for status in Status:
        failed = [trial for trial in trials if trial.status is status]
        if failed and status is not Status.OK:
            lines.append(f"  {len(failed)} {status}, such as {format_config(failed[0].config)}:")
            lines.append(textwrap.indent(failed[0].error or "no reason given", "      "))
    return lines


def _as_python(value: Any) -> str:
    if isinstance(value, enum.Enum):
        kind = type(value).__qualname__.rpartition("<locals>.")[2]
        return f"{kind}.{value.name}" if str(value.name).isidentifier() else f"{kind}({value.value!r})"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return f"{type(value).__name__}({', '.join(map(_as_python, value))})"
    if isinstance(value, tuple):
        return f"({', '.join(map(_as_python, value))}{',' * (len(value) == 1)})"
    if type(value).__name__ == "dtype" and type(value).__module__.startswith("triton"):
        return f"tl.{_DTYPES.get(value.name, value.name.replace('fp8', 'float8'))}"
    if isinstance(value, float) and value - value != 0:
        return f'float("{value}")'
    if not (callable(value) and hasattr(value, "__name__")):
        return repr(value)
    is_builtin = getattr(sys.modules.get("triton.language"), value.__name__, None) is value
    return f"tl.{value.__name__}" if is_builtin else str(value.__name__)
