"""Where a search's time went: by phase, and by what each worker and the GPU did."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from smarttune.core.trial import Trial

PHASES = {
    "setup": "checks, imports, copies and the store",
    "start": "waiting for workers to start",
    "sampler": "the sampler, its models and the scheduler",
    "compile": "waiting for compilations, while timing too",
    "timing": "waiting for timing alone",
    "finals": "timing the top k again",
}

GPU_LANE = -1


class Stopwatch:
    """A clock that divides a search's elapsed time among the `PHASES`."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self._mark = now, 0.0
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
