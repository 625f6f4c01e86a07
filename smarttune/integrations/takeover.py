"""What an installation shares with its tuner for another compiler. Imports neither torch nor Triton."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from smarttune.core.checks import Checks
from smarttune.core.errors import UnsupportedError

# What a hook meets in a release whose private API has changed.
PRIVATE_API_ERRORS = (ImportError, AttributeError, LookupError, TypeError, ValueError, UnsupportedError)
# Those in which the hooks into torch's private API have been read and run.
TORCH_RELEASES = ("2.11", "2.12", "2.13", "2.14")


def check_torch_release(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TORCH_RELEASES:
        raise UnsupportedError(
            f"smarttune knows torch {TORCH_RELEASES[0]} to {TORCH_RELEASES[-1]}, and this is {version}"
        )


@contextlib.contextmanager
def hooked(owner: object, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, calls of the owner's function go to `hook`, which gets that function as its first argument."""
    original, is_active = vars(owner)[name], True

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        is_active = False
        # If a library has wrapped ours meanwhile, it has to stay. It then passes all calls on.
        if vars(owner)[name] is call:
            setattr(owner, name, original)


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
