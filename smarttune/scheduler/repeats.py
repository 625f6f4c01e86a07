"""Launching the finalists again and again, because a config with a race may have passed its one check by luck."""

from collections.abc import Sequence

from smarttune.core.trial import Trial
from smarttune.scheduler.recorder import Ledger
from smarttune.scheduler.timing_queue import Timing
from smarttune.scheduler.vote import Verdict
from smarttune.search.search import Search

# If so many configs in a row give another output on each launch, it is the kernel that does, whatever its config.
MOST_UNSTEADY = 20


class RepeatCheck:
    """Bars finalists whose outputs change from launch to launch, unless every config's do."""

    def __init__(self, search: Search, timing: Timing, ledger: Ledger) -> None:
        self._search, self._timing, self._ledger = search, timing, ledger
        self._passed: set[Trial] = set()
        self._unsteady: dict[Trial, Verdict] = {}

    def all_pass(self, finalists: Sequence[Trial]) -> bool:
        for trial in finalists:
            if trial not in self._passed:
                self._check(trial)
        if not self._passed and (len(self._unsteady) >= MOST_UNSTEADY or not self._search.ranking()):
            self._stop_checking()
        return self._passed.issuperset(finalists)

    def _check(self, trial: Trial) -> None:
        reading = self._timing.repeat(trial)
        if reading is None:
            return
        verdict = self._ledger.jury.verdict_on_repeats(reading)
        if verdict is None:
            self._passed.add(trial)
            return
        self._ledger.barred(trial, verdict)
        if verdict.outputs and reading.mismatch is None:
            self._unsteady[trial] = verdict

    def _stop_checking(self) -> None:
        jury = self._ledger.jury
        outputs = {name for verdict in self._unsteady.values() for name in verdict.outputs}
        jury.unsteady = sorted({*jury.unsteady, *outputs})
        for trial in self._unsteady:
            self._ledger.pardoned(trial)
        self._unsteady.clear()
