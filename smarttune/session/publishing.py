"""Storing a search's winner, unless the search does not deserve to be final."""

from collections.abc import Iterable

from smarttune.core.errors import describe
from smarttune.core.keys import StudyKey
from smarttune.core.trial import Trial
from smarttune.session.events import note_unstored
from smarttune.store.winners import Winner, WinnerFiles


def publish(study_key: StudyKey, winner: Winner, trials: Iterable[Trial], *, replace: bool) -> Winner:
    """The winner that stands: without `replace`, another process's if that came first."""
    unlucky = next((trial for trial in trials if trial.had_host_trouble), None)
    if unlucky is not None:
        note_unstored(f"no winner of {study_key.kernel} was stored, because the host had trouble: {unlucky.error}")
        return winner
    files = WinnerFiles(study_key)
    standing = files.publish(winner, replace=replace)
    if files.error is not None:
        note_unstored(f"the winner of {study_key.kernel} could not be stored: {describe(files.error)}")
    return standing
