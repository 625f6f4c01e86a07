"""Whether a compilation can pay for itself over the calls that are expected."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from smarttune.core.config import Config
from smarttune.core.trial import Trial


@dataclass(frozen=True)
class Payback:
    calls: float
    is_compiled: Callable[[Config], bool]
    # The time of another implementation, which is there to be used.
    rival_ms: float | None = None
    # How many valid configs are needed before the fastest is believed.
    least_results: int = 1

    def could_save(self, ranking: Sequence[Trial] = ()) -> float:
        """Seconds. Nothing is known of a config before it has run, so this is all the time that the calls take now."""
        own = ranking[0].ms if len(ranking) >= self.least_results else None
        return self.calls * min(self.rival_ms or math.inf, own or math.inf) / 1e3

    def objection(self, compile_s: float, ranking: Sequence[Trial] = ()) -> str | None:
        if compile_s <= self.could_save(ranking):
            return None
        return f"predicted to compile for {compile_s:.3g} s, and {self.explain(ranking)}"

    def explain(self, ranking: Sequence[Trial]) -> str:
        return f"it could save at most {self.could_save(ranking):.3g} s over {self.calls:,.0f} expected calls"
