"""A call's mode: whether it may search, and whether it belongs to a sweep. It is worked out once for each call."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from smarttune.core.errors import InputError, SettingError

MODES = ("tune", "background", "frozen", "strict", "retune")
# The modes that never time a config.
FROZEN = ("frozen", "strict")
# The mode of a process that runs `sweep --check`. Nothing is timed, and only a winner that `tune` would use counts.
CHECK = "check"
EFFORTS = ("default", "thorough")


@dataclass(eq=False)
class Sweep:
    """A sweep, as the calls that its function makes for one shape see it."""

    effort: str
    # Whether this thread's device is the one that the shape is tuned on.
    is_on_its_device: Callable[[], bool] = lambda: False
    # The `SweepGroup` in which searches may go on after their launch, and those of this shape that are in it.
    group: Any = None
    searches: list[Any] = field(default_factory=list)
    # By tuner and key: the checked config that is launched until such a search has ended.
    interim: dict[tuple[object, Hashable], Any] = field(default_factory=dict)
    # Whether it has `max_configs`. Then `only` has the keys to search again, each with the configs that may win.
    is_limited: bool = False
    only: dict[Hashable, frozenset[str]] = field(default_factory=dict)
    # Whether its winners are final. A record of launches leaves out other winners, and interim configs.
    records: bool = True
    is_launching_interim: bool = False
    # The tuners and keys that have been looked up for the shape. Any other is, even if it is in memory.
    settled: set[tuple[object, Hashable]] = field(default_factory=set)


class Mode(NamedTuple):
    """One of the `MODES` or `CHECK`, and the sweep that the call belongs to."""

    name: str
    sweep: Sweep | None = None

    @property
    def may_time(self) -> bool:
        return self.name not in (*FROZEN, CHECK)


# What `install` and `sweep --check` have put in the place of SMARTTUNE_MODE.
_overrides: list[str] = []
_own_sweep: contextvars.ContextVar[Sweep | None] = contextvars.ContextVar("sweep", default=None)
# All sweeps that are running. While there is none, a known key's launch need not work out its mode.
RUNNING_SWEEPS: list[Sweep] = []


def mode_of(own: str | None = None) -> Mode:
    """The mode of a call in this thread, for a tuner that may have its `own`.

    That comes first, except in a sweep, which is there to tune what is later frozen. The threads that a sweep's
    function starts belong to the sweep of their device, unless they serve in a mode that never waits.
    """
    sweep = _own_sweep.get()
    if sweep is not None or CHECK in _overrides:
        own = None
    name = own or read_mode()
    if sweep is None and name not in (*FROZEN, "background"):
        sweep = next((each for each in list(RUNNING_SWEEPS) if each.is_on_its_device()), None)
    return Mode("tune" if sweep is not None and name == "background" else name, sweep)


def read_mode() -> str:
    """The process's mode."""
    if overrides := list(_overrides):
        return CHECK if CHECK in overrides else overrides[-1]
    mode = os.environ.get("SMARTTUNE_MODE", "").strip().lower() or MODES[0]
    if mode not in MODES:
        raise SettingError(f"SMARTTUNE_MODE must be one of {', '.join(MODES)}, got {mode!r}")
    return mode


def read_effort(own: object = None) -> str:
    """A search's own effort comes first, and then that of its sweep."""
    if own is not None and own not in EFFORTS:
        raise InputError(f"effort must be one of {', '.join(EFFORTS)}, got {own!r}")
    sweep = mode_of().sweep if own is None and RUNNING_SWEEPS else None
    return str(own or (sweep.effort if sweep else "default"))


def own_sweep() -> Sweep | None:
    return _own_sweep.get()


@contextlib.contextmanager
def belonging_to(sweep: Sweep) -> Iterator[None]:
    """Meanwhile this thread's calls belong to the sweep."""
    token = _own_sweep.set(sweep)
    try:
        yield
    finally:
        _own_sweep.reset(token)


@contextlib.contextmanager
def sweeping(sweep: Sweep) -> Iterator[None]:
    """Around a shape's function. Its calls belong to the sweep, as do those of threads that it starts."""
    RUNNING_SWEEPS.append(sweep)
    try:
        with belonging_to(sweep):
            yield
    finally:
        RUNNING_SWEEPS.remove(sweep)


@contextlib.contextmanager
def overriding_mode(mode: str) -> Iterator[None]:
    """Meanwhile, this mode takes the place of SMARTTUNE_MODE."""
    _overrides.append(mode)
    try:
        yield
    finally:
        _overrides.remove(mode)


def say_mode(mode: str) -> str:
    """For a message, the words that say which mode is in force."""
    is_variable = os.environ.get("SMARTTUNE_MODE", "").strip().lower() == mode
    return f"{'SMARTTUNE_MODE' if is_variable else 'the mode'} is {mode}"


def checked_mode(mode: object) -> str | None:
    if mode is not None and mode not in MODES:
        raise InputError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    return None if mode is None else str(mode)
