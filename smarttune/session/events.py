"""Noting what is tuned during a sweep. Every launch looks here, so it imports neither torch nor Triton."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from smarttune.core.config import Plain
from smarttune.store.winners import Winner


@dataclass(frozen=True)
class TunedKernel:
    """One kernel's winner at one shape. `docs/sweep.md` lists the public attributes."""

    kernel: str
    config: Mapping[str, Plain]
    # None for a list that was pruned to one config.
    ms: float | None
    tried: int
    searched: bool
    # What was left out, and why.
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, winner: Winner, *, searched: bool, notes: tuple[str, ...] = ()) -> "TunedKernel":
        return cls(winner.kernel, winner.config, winner.ms, len(winner.timings), searched, notes)


@dataclass
class Watch:
    tuned: list[TunedKernel] = field(default_factory=list)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    # The tuners' keys that this shape has settled. Any other is looked up in the store, even if its tuner knows it.
    settled: set[Hashable] = field(default_factory=set)
    # Why some winner is not in the store.
    error: str | None = None


# By device and not by thread, since autograd launches from threads of its own. None stands for every device.
WATCHES: dict[int | None, Watch] = {}


@contextlib.contextmanager
def watching(device: int | None) -> Iterator[Watch]:
    WATCHES[device] = Watch()
    try:
        yield WATCHES[device]
    finally:
        del WATCHES[device]


def current_watch() -> Watch | None:
    if not WATCHES:
        return None
    from smarttune.bench.machine import current_device

    return WATCHES.get(None) or WATCHES.get(current_device())


def is_unsettled(key: Hashable) -> bool:
    watch = current_watch()
    return watch is not None and key not in watch.settled


def note_winner(tuned: TunedKernel, key: Hashable = None) -> None:
    if (watch := current_watch()) is not None:
        watch.tuned.append(tuned)
        watch.settled.add(key)


def note_unstored(reason: str) -> None:
    if (watch := current_watch()) is not None:
        watch.error = watch.error or reason


def note_time(breakdown: Mapping[str, float]) -> None:
    if (watch := current_watch()) is not None:
        for phase, seconds in breakdown.items():
            watch.seconds[phase] += seconds
