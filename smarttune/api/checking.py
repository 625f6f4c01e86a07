"""What `optimize` and `choose` store with a winner, so that it can be checked later without a search."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from smarttune.core.config import digest
from smarttune.core.fingerprints import inexact_values
from smarttune.store.winners import Winner
from smarttune.tunables.on_device import DeviceTunable


def with_traits(winner: Winner, tunable: DeviceTunable, config: Mapping[str, Any]) -> Winner:
    """Add digests of what the stored form does not show: values that are no plain data, and a function's kernels."""
    values = {"values": digest(inexact)} if (inexact := inexact_values(config)) else {}
    return replace(winner, traits=values | tunable.kernel_traits)
