"""Where the elapsed time went. Every second belongs to one phase."""

from collections.abc import Callable

PHASES = {
    "setup": "checks, imports, copies and the store",
    "start": "waiting for workers to start",
    "sampler": "the sampler, its models and the scheduler",
    "compile": "waiting for compilations, while timing too",
    "timing": "waiting for timing alone",
    "finals": "timing the top k again",
}


class Stopwatch:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self._mark = now, 0.0
        self.seconds = dict.fromkeys(PHASES, 0.0)

    def charge(self, phase: str) -> None:
        """The time since the last charge was spent on this phase."""
        now = self._now()
        self.seconds[phase] += now - self._mark
        self._mark = now
