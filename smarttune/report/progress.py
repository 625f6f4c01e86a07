"""A progress bar on a terminal, and nothing anywhere else."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from smarttune.core.trial import Trial


def is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


@contextlib.contextmanager
def progress_bar(kernel: str, total: int | None) -> Iterator[Callable[[Trial], None]]:
    """Gives the function to call with each result. A search that stops by itself has no `total`."""
    if not is_terminal():
        yield lambda trial: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn(f"tuning {kernel}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    trials: set[Trial] = set()
    with Progress(
        *columns, TextColumn("{task.description}"), console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)

        def advance(trial: Trial) -> None:
            trials.add(trial)
            times = [each.ms for each in trials if each.ms]
            best = f"best {min(times):.4g} ms, " if times else ""
            bar.update(task, completed=len(trials), description=f"{best}{len(trials) - len(times)} failed or skipped")

        yield advance
