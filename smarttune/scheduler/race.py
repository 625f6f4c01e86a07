"""Finding the first usable config for a caller who waits, while the search goes on."""

from collections.abc import Callable, Sequence

from smarttune.core.trial import Status, Trial
from smarttune.scheduler.vote import OutputVote


class Race:
    """The watch for a config that has run on copies without a fault, and whose output something has confirmed.

    That is `expected`, the baseline, or a clear majority of the configs that have run so far. If none of these comes,
    the caller waits for the vote to close, or for the search's winner.
    """

    def __init__(self, on_usable: Callable[[Trial], None], favourite: str | None = None) -> None:
        """`favourite` is the key of a config that is worth waiting for, as the winner of an earlier source is."""
        self._on_usable, self._favourite = on_usable, favourite
        self.is_over = False

    def update(self, trials: Sequence[Trial], vote: OutputVote) -> None:
        if self.is_over:
            return
        favourite = next((trial for trial in trials if trial.key == self._favourite), None)
        if favourite is not None and favourite.status is Status.SKIPPED and favourite.error is None:
            return
        # A trial that an earlier run has stored counts only once it has been launched on this call's inputs.
        valid = [trial for trial in trials if trial.status is Status.OK and vote.is_flawless(trial)]
        usable = [trial for trial in valid if vote.needs_no_vote(trial)] or vote.supported(valid)
        if usable:
            self.is_over = True
            self._on_usable(min(usable, key=lambda trial: (trial is not favourite, trial.ms)))
