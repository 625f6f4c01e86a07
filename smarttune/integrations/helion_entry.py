"""`smarttune.helion_autotuner`. It has a module of its own, so that its name exists where Helion is not installed."""

import importlib
from collections.abc import Sequence
from typing import Any

from smarttune.core.errors import describe, warn_once, warn_or_log
from smarttune.core.libraries import once_imported
from smarttune.integrations.takeover import PRIVATE_API_ERRORS


def _register() -> None:
    """Make smarttune's name known to Helion. If Helion has changed too much, the name stands for its own tuner."""
    try:
        importlib.import_module("smarttune.integrations.helion")
    except PRIVATE_API_ERRORS as error:
        _report(error)
        autotuner = importlib.import_module("helion.autotuner")
        autotuner.search_algorithms["smarttune"] = autotuner.LFBOTreeSearch


def helion_autotuner(bound: Any, args: Sequence[Any], **_: Any) -> Any:
    """smarttune as one Helion kernel's tuner. Helion's cache keeps the winner.

    Examples
    --------
    >>> @helion.kernel(autotuner_fn=smarttune.helion_autotuner)
    ... def add(x, y): ...
    """
    try:
        from smarttune.integrations import helion_hooks

        return helion_hooks.in_helions_cache(bound, args)
    except PRIVATE_API_ERRORS as error:
        _report(error)
        return type(bound.settings)().autotuner_fn(bound, args)


def _report(error: Exception) -> None:
    warn_once("Helion's hooks", f"Helion keeps its own tuner: {describe(error)}", warn_or_log)


once_imported("helion", _register)
