"""Finding the first usable config for a caller who waits, while the search goes on."""

import math
from collections.abc import Callable, Sequence

from smarttune.core.trial import Status, Trial
from smarttune.scheduler.vote import QUORUM, OutputVote

# An output that nothing has confirmed is accepted once a second config has had this share of the first one's compile
# time, and at least so many seconds, to catch up. Configs that start together mostly end within that.
GRACE_SHARE, MIN_GRACE_SECONDS = 0.5, 0.25


class Race:
    """The watch for a config that has run on copies without a fault, and whose output is as certain as it soon can be.

    That is so if it matches `expected`, if another config agrees with it, or if it leads among three.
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
        valid = [trial for trial in trials if trial.status is Status.OK]
        # A resumed trial has passed the vote of an earlier run.
        usable = [trial for trial in valid if not vote.has_output(trial) or vote.needs_no_vote(trial)]
        if not usable and valid:
            support = {trial: sum(vote.agree(trial, other) for other in valid) for trial in valid}
            if len(valid) >= QUORUM or min(support.values()) > 1:
                usable = [trial for trial in valid if support[trial] == max(support.values())]
            elif len(valid) == 1:
                end = (valid[0].timed_s or 0.0) + max(GRACE_SHARE * (valid[0].compile_s or 0.0), MIN_GRACE_SECONDS)
                self.next_check = end if now < end else math.inf
                usable = [] if now < end or is_timing else valid
        if usable:
            self.is_over, self.next_check = True, math.inf
            self._on_usable(min(usable, key=lambda trial: (trial is not favourite, trial.ms)))
