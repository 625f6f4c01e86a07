"""`smarttune.helion_autotuner`. It has a module of its own, so that its name exists where Helion is not installed."""

from collections.abc import Sequence
from typing import Any


def helion_autotuner(bound: Any, args: Sequence[Any], **_: Any) -> Any:
    """smarttune as one Helion kernel's tuner. Helion's cache keeps the winner.

    Examples
    --------
    >>> @helion.kernel(autotuner_fn=smarttune.helion_autotuner)
    ... def add(x, y): ...
    """
    from smarttune.integrations import helion, helion_hooks  # noqa: F401  (the first registers the tuner)

    return helion_hooks.in_helions_cache(bound, args)
