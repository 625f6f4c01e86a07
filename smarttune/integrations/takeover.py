"""What an installation shares with its tuner for another compiler. Imports neither torch nor Triton."""

from collections.abc import Callable
from dataclasses import dataclass, field

from smarttune.core.checks import Checks


class Untimed(Exception):
    """The signal that a kernel keeps its compiler's own config, which must not be stored as a winner."""


@dataclass
class Takeover:
    """The user's checks for another compiler's kernels, and the record of what became of those."""

    checks_of: Callable[[str], Checks] = lambda name: Checks()
    # Each kernel that was searched, with its speedup over the compiler's own config.
    searched: list[tuple[str, float]] = field(default_factory=list)
    # Those that the compiler had to tune itself.
    left: list[str] = field(default_factory=list)
