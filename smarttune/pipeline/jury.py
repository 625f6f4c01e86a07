"""Deciding whose output is right.

Wrong configs are often fast, and the sampler crowds around them. So only configs chosen blind to time vote. Each
output has a vote of its own, because a workspace may rightly depend on the config while the result does not.
"""

from collections import Counter

from smarttune.core.backend import Reading
from smarttune.core.config import format_config
from smarttune.core.trial import Trial


class Jury:
    def __init__(self, *, votes: bool, seats: int) -> None:
        self._seats = seats
        self._readings: dict[Trial, Reading] = {}
        self._voters: list[Trial] = []
        self._least_doubts: dict[str, int] = {}
        self.is_open = votes
        # The configs whose outputs each new one is compared with: one of each kind, and after the vote the majority's.
        self.witnesses: list[Trial] = []
        self._majorities: dict[str, Trial] = {}
        # Outputs on which configs disagree with no clear majority.
        self.undecided: list[str] = []

    def seat(self, trial: Trial) -> None:
        if self.is_open and trial.blind and trial not in self._voters and len(self._voters) < self._seats:
            self._voters.append(trial)

    def excuse(self, trial: Trial) -> None:
        """The config will have no output."""
        if trial in self._voters and trial not in self._readings:
            self._voters.remove(trial)

    def awaits(self, trial: Trial) -> bool:
        return self.is_open and trial in self._voters and trial not in self._readings

    def has_heard(self, trial: Trial) -> bool:
        return trial in self._readings

    def hear(self, trial: Trial, reading: Reading) -> None:
        self._readings[trial] = reading
        if reading.mismatch is None:
            for doubt, count in reading.doubts.items():
                self._least_doubts[doubt] = min(count, self._least_doubts.get(doubt, count))
        if self.is_open and (not self.witnesses or any(self._kind(trial, name) is trial for name in self._disputed())):
            self.witnesses.append(trial)

    def deliberate(self, *, more_to_come: bool) -> None:
        """Close the vote if no vote that is still missing could change it."""
        cast = [trial for trial in self._voters if trial in self._readings]
        missing = (self._seats if more_to_come else len(self._voters)) - len(cast)
        if (
            self.is_open
            and cast
            and (not missing or all(self._majority(n, cast, missing) for n in ["", *self._disputed()]))
        ):
            self.close()

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        cast = [trial for trial in self._voters if trial in self._readings] or list(self._readings)
        if not cast:
            return
        found = {name: self._majority(name, cast, 0) for name in self._disputed()}
        self.undecided = [name for name, witness in found.items() if witness is None]
        # The first witness speaks for every output on which all have agreed so far.
        self._majorities = {"": self.witnesses[0], **{name: w for name, w in found.items() if w is not None}}
        self.witnesses = list(dict.fromkeys(self._majorities.values()))

    def is_final(self, trial: Trial) -> bool:
        """Whether `fault` can no longer change."""
        reading = self._readings.get(trial)
        return reading is None or self.fault(trial) is not None or not (self.is_open or any(reading.doubts.values()))

    def fault(self, trial: Trial) -> str | None:
        reading = self._readings[trial]
        if reading.mismatch is not None:
            return reading.mismatch
        faults = [doubt for doubt, count in reading.doubts.items() if count > self._least_doubts[doubt]]
        for name in [] if self.is_open else self._disputed():
            witness = self._majorities.get(name, self._majorities[""])
            how = None if name in self.undecided else self._disagreement(trial, witness, name)
            if how is not None:
                faults.append(f"{name} is not what most configs give, such as {format_config(witness.config)}: {how}")
        return "; ".join(faults) or None

    def _disputed(self) -> list[str]:
        differences = (found for reading in self._readings.values() for found in reading.differences.values())
        return sorted({name for found in differences for name in found})

    def _kind(self, trial: Trial, name: str) -> Trial:
        """The first witness that agrees with the trial on this output, or the trial itself."""
        differences = self._readings[trial].differences
        agreeing = (w for w in self.witnesses if w.key in differences and name not in differences[w.key])
        return next(agreeing, trial)

    def _disagreement(self, trial: Trial, witness: Trial, name: str) -> str | None:
        if trial is witness:
            return None
        for first, second in ((trial, witness), (witness, trial)):
            if second.key in self._readings[first].differences:
                return self._readings[first].differences[second.key].get(name)
        # The trial was timed first and agreed with an earlier witness, from which this one differs.
        return "the values differ"

    def _majority(self, name: str, cast: list[Trial], missing: int) -> Trial | None:
        """The kind with more than half of the votes and twice those of the next, even if all missing go against it."""
        (kind, votes), *others = Counter(self._kind(trial, name) for trial in cast).most_common(2)
        next_votes = (others[0][1] if others else 0) + missing
        return kind if 2 * votes > len(cast) + missing and votes >= 2 * next_votes else None
