"""Storing a search's winner, unless the search does not deserve to be final."""

from collections.abc import Iterable

from smarttune.core.errors import describe
from smarttune.core.keys import Subject
from smarttune.core.trial import Trial
from smarttune.session.events import note_unstored
from smarttune.store.winners import Shelf, Winner


def publish(subject: Subject, winner: Winner, trials: Iterable[Trial], *, replace: bool) -> Winner:
    """The winner that stands: without `replace`, another process's if that came first."""
    unlucky = next((trial for trial in trials if trial.is_unlucky), None)
    if unlucky is not None:
        note_unstored(f"no winner of {subject.kernel} was stored, because the host had trouble: {unlucky.error}")
        return winner
    shelf = Shelf(subject)
    standing = shelf.publish(winner, replace=replace)
    if shelf.error is not None:
        note_unstored(f"the winner of {subject.kernel} could not be stored: {describe(shelf.error)}")
    return standing
