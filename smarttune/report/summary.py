"""How a search is shown: its progress bar, its result as text, HTML or a data frame, and its warnings."""

import contextlib
import enum
import json
import math
import sys
import textwrap
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

from smarttune.core.config import CONFIG_OPTIONS, counted, format_config, plain, plain_config
from smarttune.core.errors import log_warning, printable, warn, warn_or_log
from smarttune.core.libraries import import_extra
from smarttune.core.trial import PHASES, Status, Trial

# Triton's names for its dtypes, as they are written in a kernel.
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}

COLUMNS = ("ms", "final_ms", "compile_s", "predicted_compile_s", "registers", "spills", "shared_bytes", "error")
MAX_ROWS = 5
# The terminal has room for one bar: a sweep's, or that of the first search.
_shown = threading.Lock()


def summary(
    kernel: str,
    device: str,
    winner: str,
    best_ms: float,
    trials: Sequence[Trial],
    breakdown: Mapping[str, float],
    notes: Sequence[str] = (),
) -> str:
    valid = sum(trial.status is Status.OK for trial in trials)
    resumed = sum(trial.resumed for trial in trials)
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


def spill_note(spills: int | None) -> list[str]:
    """What a summary says of a winner with so many spills, if anything."""
    return [f"the winner spills {counted(spills, 'register')} per thread"] if spills else []


def dict_to_paste(config: Mapping[str, object]) -> str:
    entries = (f"{json.dumps(name, ensure_ascii=False)}: {_as_python(value)}" for name, value in config.items())
    return f"{{{', '.join(entries)}}}"


def line_to_paste(config: Mapping[str, object]) -> str:
    constants = dict_to_paste({name: value for name, value in config.items() if name not in CONFIG_OPTIONS})
    options = (name for name in CONFIG_OPTIONS if config.get(name) is not None)
    shown = (name for name in options if name in ("num_warps", "num_stages") or config[name] != CONFIG_OPTIONS[name])
    return f"triton.Config({constants}{''.join(f', {name}={config[name]!r}' for name in shown)})"


def failures_by_cause(trials: Sequence[Trial]) -> list[str]:
    """A count and an example for each way in which trials failed."""
    lines = []
    for status in Status:
        failed = [trial for trial in trials if trial.status is status]
        if failed and status is not Status.OK:
            lines.append(f"  {len(failed)} {status}, such as {format_config(failed[0].config)}:")
            lines.append(textwrap.indent(failed[0].error or "no reason given", "      "))
    return lines


def dtype_to_paste(name: str) -> str:
    return f"tl.{_DTYPES.get(name, name.replace('fp8', 'float8'))}"


def _as_python(value: Any) -> str:
    if isinstance(value, enum.Enum):
        kind = type(value).__qualname__.rpartition("<locals>.")[2]
        return f"{kind}.{value.name}" if str(value.name).isidentifier() else f"{kind}({value.value!r})"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return f"{type(value).__name__}({', '.join(map(_as_python, value))})"
    if isinstance(value, tuple):
        return f"({', '.join(map(_as_python, value))}{',' if len(value) == 1 else ''})"
    if type(value).__name__ == "dtype" and type(value).__module__.startswith("triton"):
        return dtype_to_paste(value.name)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if not (callable(value) and hasattr(value, "__name__")):
        return repr(value)
    is_builtin = getattr(sys.modules.get("triton.language"), value.__name__, None) is value
    return f"tl.{value.__name__}" if is_builtin else str(value.__name__)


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
    names = list(dict.fromkeys(name for trial in valid[:MAX_ROWS] for name in trial.config))
    fastest = [
        [*(plain(t.config.get(name, "")) for name in names), f"{t.final_ms or t.ms:.4g}", t.registers, t.spills]
        for t in valid[:MAX_ROWS]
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


def report_compile_errors(kernel: str, trials: Sequence[Trial], *, warns: bool) -> None:
    """Report compile errors. It `warns` where Triton's own tuner would have raised, and otherwise logs."""
    failed = [trial for trial in trials if trial.status is Status.COMPILE_ERROR and not trial.resumed]
    # A static assertion is how a kernel's author rules configs out on purpose.
    if failed := [trial for trial in failed if "CompileTimeAssertionFailure" not in (trial.error or "")]:
        message = f"{len(failed)} of {len(trials)} configs of {kernel} failed to compile, such as {_example(failed)}"
        (warn_or_log if warns else log_warning)(message)


def warn_about_results(
    kernel: str, trials: Sequence[Trial], doubt: str, disputed: Sequence[str], *, baseline_may_not_fit: bool
) -> None:
    """Warn of failures. `doubt` is why the winner may be wrong, and `disputed` has the outputs at issue."""

    def count(some: Sequence[Trial]) -> str:
        return f"{len(some)} of {len(trials)} configs of {kernel}"

    if troubled := [trial for trial in trials if trial.had_host_trouble]:
        warn_or_log(
            f"{count(troubled)} met trouble with the host, so no winner is stored and the next run tries them again. "
            f"One is {_example(troubled)}"
        )
    excused = Status.OK, Status.SKIPPED, *[Status.OUT_OF_RESOURCES] * baseline_may_not_fit
    if failed := [trial for trial in trials if trial.is_baseline and trial.status not in excused]:
        warn(f"the baseline of {kernel} ended as {failed[0].status}, so there is no speedup. It is {_example(failed)}")
    rejected = [trial for trial in trials if trial.status is Status.WRONG_RESULT and not trial.is_baseline]
    if wrong := [trial for trial in rejected if not trial.differing]:
        warn(f"{count(wrong)} give wrong results and cannot win, such as {_example(wrong)}")
    if differing := [trial for trial in rejected if not set(trial.differing) <= set(disputed)]:
        outputs = [name for trial in differing for name in trial.differing]
        warn(
            f"the output of {count(differing)} differs from the others', so they cannot win. "
            f"One is {_example(differing)}. {_advice(kernel, outputs)}"
        )
    if disputed:
        warn(
            f"the winner of {kernel} may be wrong, because {doubt}. It was chosen from the configs that agree with "
            f"the baseline, or else with the largest group, or else with the list's first. {_advice(kernel, disputed)}"
        )
    elif doubt:
        warn(f"the winner of {kernel} may be wrong, because {doubt}")


def _example(trials: Sequence[Trial]) -> str:
    return f"{format_config(trials[0].config)}: {trials[0].error}"


def _advice(kernel: str, outputs: Iterable[str]) -> str:
    # Arguments that share their memory are compared as one, under the name "a and b".
    names = dict.fromkeys(name for output in outputs for name in output.split(" and "))

    def rules(rule: str) -> str:
        return "{" + ", ".join(f'"{name}": {rule}' for name in names) + "}"

    tolerance = rules('{"rtol": 0.05}')
    exemption = rules("False")
    return (
        "Pass expected= to show which configs are right. If the difference is intended, give a tolerance, as in "
        f"check={tolerance}, or a function that returns what must agree. Only for scratch memory that nothing reads, "
        f'write check={exemption}, or install(check={{"{kernel}": {exemption}}}).'
    )


def is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


@contextlib.contextmanager
def bar(title: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Show a bar. Yields `update(count, describe, total=None)`, which calls `describe` only if the bar is shown."""
    if not (is_terminal() and _shown.acquire(blocking=False)):
        yield lambda count, describe, total=None: None
        return
    try:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        heading = TextColumn("{task.fields[title]}", markup=False)
        description = TextColumn("{task.description}")
        columns = heading, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), description
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as shown:
            task = shown.add_task("", total=total, title=printable(title))
            yield lambda count, describe, total=None: shown.update(
                task, total=total, completed=count, description=describe()
            )
    finally:
        _shown.release()


@contextlib.contextmanager
def progress_bar(kernel: str, total: int | None) -> Iterator[Callable[[Trial], None]]:
    """Show a search's bar. Yields the function to call with each result. `total` is None if it may stop early."""
    trials: set[Trial] = set()

    def describe() -> str:
        times = [each.ms for each in trials if each.ms]
        best = f"best {min(times):.4g} ms, " if times else ""
        return f"{best}{len(trials) - len(times)} failed or skipped"

    with bar(f"tuning {kernel}", total) as update:

        def advance(trial: Trial) -> None:
            trials.add(trial)
            update(len(trials), describe)

        yield advance
