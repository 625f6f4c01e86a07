"""What every script's command line and output have in common. Tables are printed as Markdown, and logs go to stderr."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton

import smarttune


def make_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def host() -> str:
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    return f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, {versions}"


def require_gpu() -> None:
    """Print the hardware, or exit if there is no GPU."""
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU")
    print(host(), flush=True)


def print_header(*headings: str) -> None:
    print()
    print_row(*headings)
    print("|---" * len(headings) + "|", flush=True)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def log(record: Mapping[str, Any]) -> None:
    print(json.dumps(record), file=sys.stderr, flush=True)


def log_result(result: smarttune.Result) -> None:
    statuses = Counter(str(trial.status) for trial in result.trials)
    phases = {phase: round(seconds, 2) for phase, seconds in result.breakdown.items()}
    log({"ms": result.best_ms, "baseline_ms": result.baseline_ms, "trials": statuses, "seconds": phases})


def after_each_search(callback: Callable[[smarttune.Result], None] = log_result) -> AbstractContextManager[Any]:
    """Within this context, hand the result of every search that finds a winner to the callback."""
    # The rest of this module also serves other checkouts, which may lack these private names.
    from smarttune.engine.events import Listener
    from smarttune.engine.session import SESSION

    def on_search(phases: object, result: smarttune.Result | None) -> None:
        if result is not None:
            callback(result)

    return SESSION.listening(Listener(on_search=on_search))
