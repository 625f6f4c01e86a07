"""Deciding whose output is right.

Wrong configs are often fast, and the sampler crowds around them. So configs chosen blind to time vote, and others only
to make up the quorum. Each output has a vote of its own, because a workspace may rightly depend on the config while
the result does not. A config that an earlier run has barred is a suspect: it has no vote, and stays barred unless it
is seen to agree with a config that is none.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from smarttune.core.backend import Reading
from smarttune.core.config import format_config
from smarttune.core.trial import Trial

# A config can be outvoted only by two others.
QUORUM = 3
_UNCLEARED = (
    ". An earlier run found that, and this one has no config to compare it with; expected= or check= can clear it"
)


@dataclass(frozen=True)
class Verdict:
    """Why a config cannot win."""

    reason: str
    # The outputs on which it differs from other launches. Empty if it is known to be wrong, as by `expected`.
    outputs: tuple[str, ...] = ()


class Jury:
    def __init__(self, *, votes: bool, seats: int, suspects: Mapping[str, str] | None = None) -> None:
        """`suspects` has the earlier verdict of each, by its config's key."""
        self._seats, self._suspects = seats, suspects or {}
        self._readings: dict[Trial, Reading] = {}
        self._voters: list[Trial] = []
        self._least_doubts: dict[str, int] = {}
        self.is_open = votes
        # Until a quorum has voted, each further output opens the vote again.
        self.lacks_quorum = votes
        # The configs whose outputs each new one is compared with: one of each kind, and after the vote the majority's.
        self.witnesses: list[Trial] = []
        self._kinds: list[Trial] = []
        self._majorities: dict[str, Trial] = {}
        # Outputs on which configs disagree with no clear majority.
        self.undecided: list[str] = []
        # Outputs that no config gives alike on every launch.
        self.unsteady: list[str] = []

    def is_suspect(self, trial: Trial) -> bool:
        return trial.key in self._suspects

    def seat(self, trial: Trial, *, for_quorum: bool = False) -> None:
        may_vote = (trial.blind or for_quorum) and not self.is_suspect(trial)
        if self.is_open and may_vote and trial not in self._voters and len(self._voters) < self._seats:
            self._voters.append(trial)

    def excuse(self, trial: Trial) -> None:
        """The config will have no output."""
        if trial in self._voters and trial not in self._trusted():
            self._voters.remove(trial)

    def awaits(self, trial: Trial) -> bool:
        return self.is_open and trial in self._voters and trial not in self._readings

    def has_heard(self, trial: Trial) -> bool:
        return trial in self._readings

    def votes_needed(self) -> int:
        return max(QUORUM - len(self._trusted()), 0) if self.lacks_quorum else 0

    def hear(self, trial: Trial, reading: Reading) -> None:
        if trial in self._kinds:
            return  # It was timed again after trouble with the host, and others have been judged by its first output.
        self._readings[trial] = reading
        if reading.mismatch is not None:
            self.excuse(trial)
            return
        for doubt, count in reading.doubts.items():
            self._least_doubts[doubt] = min(count, self._least_doubts.get(doubt, count))
        self.is_open = self.lacks_quorum
        if self.is_open and (not self._kinds or any(self._kind(trial, name) is trial for name in self._disputed())):
            self._kinds.append(trial)
            self.witnesses = list(self._kinds)

    def deliberate(self, *, more_to_come: bool) -> None:
        """Close the vote if no vote that is still missing could change it."""
        if not self.is_open:
            return
        cast = [trial for trial in self._voters if trial in self._readings]
        missing = (self._seats if more_to_come else len(self._voters)) - len(cast)
        if missing:
            is_decided = len(cast) >= QUORUM and all(self._majority(n, cast, missing) for n in ["", *self._disputed()])
        else:
            is_decided = not self.votes_needed()
        if is_decided:
            self.close()

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        cast = [trial for trial in self._voters if trial in self._readings]
        cast += [trial for trial in self._trusted() if trial not in cast][: max(QUORUM - len(cast), 0)]
        if not cast:
            return
        found = {name: self._majority(name, cast, 0) for name in self._disputed()}
        self.undecided = [name for name, witness in found.items() if witness is None]
        # The first witness speaks for every output on which all have agreed so far.
        self._majorities = {"": self._kinds[0], **{name: w for name, w in found.items() if w is not None}}
        if len(cast) >= QUORUM:
            self.lacks_quorum, self.witnesses = False, list(dict.fromkeys(self._majorities.values()))

    def is_final(self, trial: Trial) -> bool:
        """Whether `verdict` can no longer change."""
        reading = self._readings.get(trial)
        if reading is None or self.verdict(trial) is not None:
            return True
        return not (self.lacks_quorum or any(reading.doubts.values()))

    def is_proven(self, trial: Trial) -> bool:
        """Whether the config has passed a check that needs no vote, so that its result may be stored already."""
        reading = self._readings[trial]
        return reading.needs_no_vote and not any(reading.doubts.values())

    def verdict(self, trial: Trial) -> Verdict | None:
        reading = self._readings[trial]
        found = self._on_its_own(reading)
        if found is not None or self.is_open:
            return found
        faults = {name: self._outvoted(name, self._disagreement(trial, name)) for name in self._decided()}
        return _differing(faults) or (self._uncleared(trial) if self.is_suspect(trial) else None)

    def verdict_on_repeats(self, reading: Reading) -> Verdict | None:
        """For a finalist that has been launched again, several times."""
        faults: dict[str, str | None] = {}
        for witness, differences in reading.differences.items():
            faults |= {name: how for name, how in differences.items() if self._reference(name).key == witness}
        faults |= reading.unsteady
        unchecked = {*self.undecided, *self.unsteady}
        return self._on_its_own(reading) or _differing(
            {
                name: f"{name} changes from launch to launch: {how}"
                for name, how in faults.items()
                if name not in unchecked
            }
        )

    def _on_its_own(self, reading: Reading) -> Verdict | None:
        doubts = (doubt for doubt, count in reading.doubts.items() if count > self._least_doubts.get(doubt, count))
        reason = reading.mismatch or "; ".join(doubts)
        return Verdict(reason, reading.unlike_reference) if reason else None

    def _trusted(self) -> list[Trial]:
        return [t for t, reading in self._readings.items() if reading.mismatch is None and not self.is_suspect(t)]

    def _uncleared(self, trial: Trial) -> Verdict | None:
        trusted = self._trusted()
        compared = all(self._kind(trial, name) in {self._kind(t, name) for t in trusted} for name in self.undecided)
        if self._readings[trial].needs_no_vote or (trusted and compared):
            return None
        return Verdict(self._suspects[trial.key].removesuffix(_UNCLEARED) + _UNCLEARED, tuple(self._disputed()))

    def _disputed(self) -> list[str]:
        differences = (found for reading in self._readings.values() for found in reading.differences.values())
        return sorted({name for found in differences for name in found})

    def _decided(self) -> list[str]:
        return [name for name in self._disputed() if self._majorities and name not in self.undecided]

    def _reference(self, name: str) -> Trial:
        return self._majorities.get(name) or self._kinds[0]

    def _kind(self, trial: Trial, name: str) -> Trial:
        """The first witness that agrees with the trial on this output, or the trial itself."""
        differences = self._readings[trial].differences
        agreeing = (w for w in self._kinds if w.key in differences and name not in differences[w.key])
        return next(agreeing, trial)

    def _disagreement(self, trial: Trial, name: str) -> str | None:
        witness = self._reference(name)
        if trial is witness:
            return None
        for first, second in ((trial, witness), (witness, trial)):
            if second.key in self._readings[first].differences:
                return self._readings[first].differences[second.key].get(name)
        # The trial was timed first and agreed with an earlier witness, from which this one differs.
        return "the values differ"

    def _outvoted(self, name: str, how: str | None) -> str | None:
        return (
            how
            and f"{name} is not what most configs give, such as {format_config(self._reference(name).config)}: {how}"
        )

    def _majority(self, name: str, cast: list[Trial], missing: int) -> Trial | None:
        """The kind with more than half of the votes and twice those of the next, even if all missing go against it."""
        (kind, votes), *others = Counter(self._kind(trial, name) for trial in cast).most_common(2)
        next_votes = (others[0][1] if others else 0) + missing
        return kind if 2 * votes > len(cast) + missing and votes >= 2 * next_votes else None


def _differing(faults: Mapping[str, str | None]) -> Verdict | None:
    found = {name: fault for name, fault in faults.items() if fault}
    return Verdict("; ".join(found.values()), tuple(found)) if found else None
