"""A progress bar on a terminal, and nothing anywhere else."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from smarttune.core.errors import printable
from smarttune.core.trial import Trial

# The terminal has room for one bar: a sweep's, or that of the first search.
_shown = threading.Lock()


def is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


@contextlib.contextmanager
def bar(title: str, total: int | None) -> Iterator[Callable[[int, Callable[[], str]], None]]:
    """Show a bar. Yields `update(count, describe)`, which calls `describe` for its text only if the bar is shown."""
    if not (is_terminal() and _shown.acquire(blocking=False)):
        yield lambda count, describe: None
        return
    try:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        heading = TextColumn("{task.fields[title]}", markup=False)
        description = TextColumn("{task.description}")
        columns = heading, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), description
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as shown:
            task = shown.add_task("", total=total, title=printable(title))
            yield lambda count, describe: shown.update(task, completed=count, description=describe())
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
