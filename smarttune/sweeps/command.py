"""`smarttune sweep`."""

import contextlib
import importlib
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from smarttune.api.install import reaching_every_tuner
from smarttune.core.config import plain_config
from smarttune.core.errors import InputError, TuningError, describe
from smarttune.sweeps.result import SweepResult, TunedKernel, check_summary


def run_command(
    target: str,
    shapes: str,
    ngpus: str | None,
    scheduler: str | None,
    effort: str | None,
    max_configs: int | None,
    *,
    as_json: bool,
    only_checks: bool,
) -> None:
    # A check must not time the kernels that the user's module launches while it is imported.
    with reaching_every_tuner(only_checks=True) if only_checks else contextlib.nullcontext():
        function = _import_function(target)
        # Imported late, because the user's module may set variables that Triton reads when it is imported.
        from smarttune.sweeps.sweep import run_sweep

        result = run_sweep(
            function, shapes, _read_ngpus(ngpus), scheduler, effort, max_configs, only_checks=only_checks
        )
    if as_json:
        print(json.dumps(_as_json(result, only_checks=only_checks), indent=2))
    else:
        print(check_summary(result.rows) if only_checks else result)
    if any(row.missing for row in result.rows):
        count = sum(bool(row.missing or row.error) for row in result.rows)
        raise TuningError(f"{count} of {len(result.rows)} shapes did not pass the check")
    if result.failed:
        raise TuningError(f"{len(result.failed)} of {len(result.rows)} shapes failed")


def _import_function(target: str) -> Callable[..., object]:
    module, _, name = target.rpartition(":")
    if not (module and name):
        raise InputError(f"name the function as module:function or file.py:function, got {target!r}")
    folder = Path.cwd()
    if module.endswith(".py"):
        if not Path(module).is_file():
            raise InputError(f"there is no file {module}: give its path from the current directory")
        folder = Path(module).resolve().parent
        module = Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        found: Any = importlib.import_module(module)
    except (ImportError, SyntaxError, TypeError) as error:
        raise InputError(f"cannot import {module} from {folder} or the import path: {describe(error)}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(f"{module} has no function {name!r}: name one that it defines at its top level")
        found = getattr(found, part)
    function: Callable[..., object] = found
    return function


def _read_ngpus(text: str | None) -> int | list[str] | None:
    if text is None:
        return None
    return int(text) if text.strip().isdecimal() else text.replace(",", " ").split()


def _as_json(result: SweepResult, *, only_checks: bool) -> dict[str, object]:
    rows = [
        {"shape": plain_config(row.shape), "winners": list(map(_winner_as_json, row.winners))}
        | {"error": row.error, "device": row.device, "seconds": row.seconds}
        | ({"missing": list(map(asdict, row.missing))} if only_checks else {})
        for row in result.rows
    ]
    limits = {"limits": list(map(asdict, result.limits))} if result.limits else {}
    return {"seconds": result.seconds, "breakdown": result.breakdown, "rows": rows, **limits}


def _winner_as_json(tuned: TunedKernel) -> dict[str, object]:
    return {name: value for name, value in asdict(tuned).items() if name != "stored"}
