"""What an installation shares with its tuner for another compiler. Imports neither torch nor Triton."""

from collections.abc import Callable
from dataclasses import dataclass, field

from smarttune.core.checks import Checks
from smarttune.core.errors import UnsupportedError

# Those in which the hooks into torch's private API have been read and run.
TORCH_RELEASES = ("2.11", "2.12", "2.13", "2.14")


def check_torch_release(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TORCH_RELEASES:
        raise UnsupportedError(
            f"smarttune knows torch {TORCH_RELEASES[0]} to {TORCH_RELEASES[-1]}, and this is {version}"
        )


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
