"""Finding the first usable config for a caller who waits, while the search goes on."""

import math
from collections.abc import Callable, Sequence

from smarttune.core.trial import Status, Trial
from smarttune.scheduler.vote import OutputVote

# The only config that has run is taken once the others have had so many times its compile time, and at least so many
# seconds. They count as unable to run then.
OUTLIER_FACTOR, MIN_OUTLIER_SECONDS = 10.0, 10.0


class Race:
    """The watch for a config that has run on copies without a fault, and whose output something has confirmed.

    That is `expected`, the baseline, or a clear majority of the configs that have run so far. If none of these comes,
    the caller waits for the vote to close, for the search's winner, or until no other config can be expected to run.
    """

    def __init__(self, on_usable: Callable[[Trial], None], favourite: str | None = None) -> None:
        """`favourite` is the key of a config that is worth waiting for, as the winner of an earlier source is."""
        self._on_usable, self._favourite = on_usable, favourite
        self.is_over = False
        # When the race has to be looked at again, even without news.
        self.next_check = math.inf

    def update(self, trials: Sequence[Trial], vote: OutputVote, now: float, *, is_timing: bool) -> None:
        """`is_timing` says whether some binary is being launched, or waits for that."""
        self.next_check = math.inf
        if self.is_over:
            return
        favourite = next((trial for trial in trials if trial.key == self._favourite), None)
        if favourite is not None and favourite.status is Status.SKIPPED and favourite.error is None:
            return
        # A trial that an earlier run has stored counts only once it has been launched on this call's inputs.
        valid = [trial for trial in trials if trial.status is Status.OK and vote.is_flawless(trial)]
        usable = [trial for trial in valid if vote.needs_no_vote(trial)] or vote.supported(valid)
        if not usable and len({trial.program or trial for trial in valid}) == 1 and not vote.was_rejected(valid[0]):
            end = (valid[0].timed_s or 0.0) + max(OUTLIER_FACTOR * (valid[0].compile_s or 0.0), MIN_OUTLIER_SECONDS)
            self.next_check = end if now < end else math.inf
            has_rival = any(trial.status is Status.OK and trial not in valid for trial in trials)
            usable = [] if now < end or is_timing or has_rival else valid
        if usable:
            self.is_over = True
            self._on_usable(min(usable, key=lambda trial: (trial is not favourite, trial.ms)))
