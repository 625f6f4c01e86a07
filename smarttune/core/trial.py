"""A trial, which is one config of a search with its result, and the timeline of where a search's time went."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from smarttune.core.config import Config, config_key

PHASES = {
    "setup": "checks, imports, copies and the store",
    "start": "waiting for workers to start",
    "sampler": "the sampler, its models and the scheduler",
    "compile": "waiting for compilations, while timing too",
    "timing": "waiting for timing alone",
    "finals": "timing the top k again",
}

GPU_LANE = -1
# The attributes of a trial that say what its binary uses.
RESOURCES = ("registers", "spills", "shared_bytes")


class Status(str, Enum):
    """The way in which a trial ended. It compares equal to its text."""

    OK = "ok"
    COMPILE_ERROR = "compile_error"
    COMPILE_TIMEOUT = "compile_timeout"
    OUT_OF_RESOURCES = "out_of_resources"
    LAUNCH_ERROR = "launch_error"
    RUN_TIMEOUT = "run_timeout"
    WRONG_RESULT = "wrong_result"
    SKIPPED = "skipped"

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


# The statuses of a config that was launched and gave a wrong result, crashed or hung.
FAULTS = (Status.WRONG_RESULT, Status.LAUNCH_ERROR, Status.RUN_TIMEOUT)


@dataclass(eq=False)
class Trial:
    """A config and what became of it. `docs/reference.md` lists the public attributes."""

    config: Config
    status: Status = Status.SKIPPED
    ms: float | None = None
    final_ms: float | None = None
    compile_s: float | None = None
    predicted_compile_s: float | None = None
    error: str | None = None
    registers: int | None = None
    spills: int | None = None
    shared_bytes: int | None = None
    # When its last compilation started and ended, and when it was timed, in seconds since the search began.
    start_s: float | None = field(default=None, repr=False)
    end_s: float | None = field(default=None, repr=False)
    timed_s: float | None = field(default=None, repr=False)
    grid: tuple[int, ...] | None = field(default=None, repr=False)  # The grid with which it was timed, if it has one.
    built: bool = field(default=False, repr=False)  # It has a binary.
    cached: bool = field(default=False, repr=False)  # The binary was cached, so `compile_s` is not its real cost.
    blind: bool = field(default=False, repr=False)  # It was chosen before any time was known, so its output may vote.
    needs_vote: bool = field(default=True, repr=False)  # Some of its output could only be compared with other configs'.
    is_baseline: bool = field(default=False, repr=False)  # It is what the user would launch without tuning.
    noise_ms: float = field(default=0.0, repr=False)  # The noise of `final_ms`.
    timed_by: str = field(default="", repr=False)  # How `final_ms` was measured.
    program: str | None = field(default=None, repr=False)  # Trials with the same one launch the very same code.
    resumed: bool = field(default=False, repr=False)  # An earlier run measured it.
    reading_ms: float | None = field(default=None, repr=False)  # Its measured time, even if its output was rejected.
    run_limit_s: float | None = field(default=None, repr=False)  # The limit that a `run_timeout` exceeded.
    differing: tuple[str, ...] = field(default=(), repr=False)  # The outputs that differ from other launches'.
    had_host_trouble: bool = field(default=False, repr=False)  # It was skipped for a fault of the host, not its own.
    exception: BaseException | None = field(default=None, repr=False)  # What compiling or launching raised, if known.

    @cached_property
    def key(self) -> str:
        return config_key(self.config)

    @property
    def is_instructive(self) -> bool:
        """Whether it has a binary or a result that a search at another shape can learn from."""
        return self.built or self.status is not Status.SKIPPED

    def fail(self, status: Status, error: str | None) -> None:
        self.status = status
        self.error = error
        self.ms = None
        self.final_ms = None


def has_new_results(trials: Iterable[Trial]) -> bool:
    """Whether a search tried something that no earlier run had."""
    return not all(trial.resumed or trial.status is Status.SKIPPED for trial in trials)


class Stopwatch:
    """A clock that divides a search's elapsed time among the `PHASES`."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._mark = 0.0
        self.seconds = dict.fromkeys(PHASES, 0.0)

    def charge(self, phase: str) -> None:
        """Add the time since the last charge to this phase."""
        now = self._now()
        self.seconds[phase] += now - self._mark
        self._mark = now


class Span(NamedTuple):
    """An interval in which a compile worker or the GPU was busy with one task."""

    lane: int  # A compile worker's number, or `GPU_LANE`.
    start_s: float
    end_s: float
    outcome: str  # "ok", "failed", "killed", "finals", or "abandoned" when the search ended first.


@dataclass(frozen=True)
class Timeline:
    """The record of what happened when in one run of a study, in seconds since the run began."""

    spans: Sequence[Span] = ()
    # When each valid config's time became known, and its milliseconds. Those of earlier runs are known at 0.
    readings: Sequence[tuple[float, float]] = ()

    @classmethod
    def of(cls, spans: Iterable[Span], trials: Iterable[Trial]) -> "Timeline":
        known = ((0.0 if trial.resumed else trial.timed_s or 0.0, trial.ms) for trial in trials if trial.ms)
        return cls(list(spans), sorted(known))

    def to_json(self, max_bytes: float = math.inf) -> dict[str, Any]:
        """If it is too large, keep only the measurements that were the best so far, and then the longest spans."""
        spans = [[span.lane, round(span.start_s, 4), round(span.end_s, 4), span.outcome] for span in self.spans]
        readings = [[round(at, 4), ms] for at, ms in self.readings]
        data: dict[str, Any] = {"spans": spans, "readings": readings}
        if len(json.dumps(data)) > max_bytes:
            best = itertools.accumulate((ms for _, ms in readings), min)
            data["readings"] = [each for each, least in zip(readings, best, strict=True) if each[1] == least]
        while len(json.dumps(data)) > max_bytes:
            if len(data["readings"]) > len(data["spans"]):
                data["readings"] = data["readings"][::-2][::-1]
            else:
                longest = sorted(data["spans"], key=lambda span: span[1] - span[2])[: len(data["spans"]) * 9 // 10]
                data["spans"] = sorted(longest, key=lambda span: span[2])
        return data

    @classmethod
    def from_json(cls, data: Any) -> "Timeline":
        """The stored timeline, or an empty one if the data is missing or damaged."""
        try:
            spans = [Span(int(lane), float(start), float(end), str(how)) for lane, start, end, how in data["spans"]]
            return cls(spans, [(float(at), float(ms)) for at, ms in data["readings"]])
        except (KeyError, TypeError, ValueError):
            return cls()
