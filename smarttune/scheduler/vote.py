"""Deciding whose output is right.

Wrong configs are often fast, and the sampler crowds around them. So configs chosen blind to time vote, and others only
to make up the quorum. Each output has a vote of its own, because a workspace may rightly depend on the config while
the result does not. A config that an earlier run has rejected has no vote, and stays rejected unless it
is seen to agree with a config that is none.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from smarttune.core.backend import Measurement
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


class OutputVote:
    def __init__(self, *, votes: bool, most_voters: int, rejected_before: Mapping[str, str] | None = None) -> None:
        """`rejected_before` has the earlier verdict of each, by its config's key."""
        self._most_voters, self._rejected_before = most_voters, rejected_before or {}
        self._measurements: dict[Trial, Measurement] = {}
        self._voters: list[Trial] = []
        self._fewest_anomalies: dict[str, int] = {}
        self.is_open = votes
        # Until a quorum has voted, each further output opens the vote again.
        self.lacks_quorum = votes
        # The configs whose outputs each new one is compared with: one of each kind, and after the vote the majority's.
        self.references: list[Trial] = []
        self._kinds: list[Trial] = []
        self._majorities: dict[str, Trial] = {}
        # Outputs on which configs disagree with no clear majority.
        self.undecided: list[str] = []
        # Outputs that no config gives alike on every launch.
        self.unstable: list[str] = []

    def was_rejected(self, trial: Trial) -> bool:
        return trial.key in self._rejected_before

    def add_voter(self, trial: Trial, *, for_quorum: bool = False) -> None:
        may_vote = (trial.blind or for_quorum) and not self.was_rejected(trial)
        if self.is_open and may_vote and trial not in self._voters and len(self._voters) < self._most_voters:
            self._voters.append(trial)

    def remove_voter(self, trial: Trial) -> None:
        """The config will have no output."""
        if trial in self._voters and trial not in self._trusted():
            self._voters.remove(trial)

    def awaits(self, trial: Trial) -> bool:
        return self.is_open and trial in self._voters and trial not in self._measurements

    def has_output(self, trial: Trial) -> bool:
        return trial in self._measurements

    def votes_needed(self) -> int:
        return max(QUORUM - len(self._trusted()), 0) if self.lacks_quorum else 0

    def record(self, trial: Trial, measurement: Measurement) -> None:
        if trial in self._kinds:
            return  # It was timed again after trouble with the host, and others have been judged by its first output.
        self._measurements[trial] = measurement
        if measurement.mismatch is not None:
            self.remove_voter(trial)
            return
        for anomaly, count in measurement.anomalies.items():
            self._fewest_anomalies[anomaly] = min(count, self._fewest_anomalies.get(anomaly, count))
        self.is_open = self.lacks_quorum
        if self.is_open and (not self._kinds or any(self._kind(trial, name) is trial for name in self._disputed())):
            self._kinds.append(trial)
            self.references = list(self._kinds)

    def close_if_decided(self, *, more_to_come: bool) -> None:
        """Close the vote if no vote that is still missing could change it."""
        if not self.is_open:
            return
        cast = [trial for trial in self._voters if trial in self._measurements]
        missing = (self._most_voters if more_to_come else len(self._voters)) - len(cast)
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
        cast = [trial for trial in self._voters if trial in self._measurements]
        cast += [trial for trial in self._trusted() if trial not in cast][: max(QUORUM - len(cast), 0)]
        if not cast:
            return
        found = {name: self._majority(name, cast, 0) for name in self._disputed()}
        self.undecided = [name for name, reference in found.items() if reference is None]
        # The first reference speaks for every output on which all have agreed so far.
        self._majorities = {"": self._kinds[0], **{name: w for name, w in found.items() if w is not None}}
        if len(cast) >= QUORUM:
            self.lacks_quorum, self.references = False, list(dict.fromkeys(self._majorities.values()))

    def is_final(self, trial: Trial) -> bool:
        """Whether `verdict` can no longer change."""
        measurement = self._measurements.get(trial)
        if measurement is None or self.verdict(trial) is not None:
            return True
        return not (self.lacks_quorum or any(measurement.anomalies.values()))

    def is_proven(self, trial: Trial) -> bool:
        """Whether the config has passed a check that needs no vote, so that its result may be stored already."""
        measurement = self._measurements[trial]
        return measurement.needs_no_vote and not any(measurement.anomalies.values())

    def verdict(self, trial: Trial) -> Verdict | None:
        measurement = self._measurements[trial]
        found = self._on_its_own(measurement)
        if found is not None or self.is_open:
            return found
        faults = {name: self._outvoted(name, self._disagreement(trial, name)) for name in self._decided()}
        return _differing(faults) or (self._uncleared(trial) if self.was_rejected(trial) else None)

    def verdict_on_repeats(self, measurement: Measurement) -> Verdict | None:
        """For a finalist that has been launched again, several times."""
        faults: dict[str, str | None] = {}
        for reference, differences in measurement.differences.items():
            faults |= {name: how for name, how in differences.items() if self._majority_for(name).key == reference}
        faults |= measurement.unstable
        unchecked = {*self.undecided, *self.unstable}
        return self._on_its_own(measurement) or _differing(
            {
                name: f"{name} changes from launch to launch: {how}"
                for name, how in faults.items()
                if name not in unchecked
            }
        )

    def _on_its_own(self, measurement: Measurement) -> Verdict | None:
        anomalies = (
            anomaly
            for anomaly, count in measurement.anomalies.items()
            if count > self._fewest_anomalies.get(anomaly, count)
        )
        reason = measurement.mismatch or "; ".join(anomalies)
        return Verdict(reason, measurement.unlike_other_winner) if reason else None

    def _trusted(self) -> list[Trial]:
        return [
            t
            for t, measurement in self._measurements.items()
            if measurement.mismatch is None and not self.was_rejected(t)
        ]

    def _uncleared(self, trial: Trial) -> Verdict | None:
        trusted = self._trusted()
        compared = all(self._kind(trial, name) in {self._kind(t, name) for t in trusted} for name in self.undecided)
        if self._measurements[trial].needs_no_vote or (trusted and compared):
            return None
        return Verdict(self._rejected_before[trial.key].removesuffix(_UNCLEARED) + _UNCLEARED, tuple(self._disputed()))

    def _disputed(self) -> list[str]:
        differences = (
            found for measurement in self._measurements.values() for found in measurement.differences.values()
        )
        return sorted({name for found in differences for name in found})

    def _decided(self) -> list[str]:
        return [name for name in self._disputed() if self._majorities and name not in self.undecided]

    def _majority_for(self, name: str) -> Trial:
        return self._majorities.get(name) or self._kinds[0]

    def _kind(self, trial: Trial, name: str) -> Trial:
        """The first reference that agrees with the trial on this output, or the trial itself."""
        differences = self._measurements[trial].differences
        agreeing = (w for w in self._kinds if w.key in differences and name not in differences[w.key])
        return next(agreeing, trial)

    def _disagreement(self, trial: Trial, name: str) -> str | None:
        reference = self._majority_for(name)
        if trial is reference:
            return None
        for first, second in ((trial, reference), (reference, trial)):
            if second.key in self._measurements[first].differences:
                return self._measurements[first].differences[second.key].get(name)
        # The trial was timed first and agreed with an earlier reference, from which this one differs.
        return "the values differ"

    def _outvoted(self, name: str, how: str | None) -> str | None:
        return (
            how
            and f"{name} is not what most configs give, such as {format_config(self._majority_for(name).config)}: {how}"
        )

    def _majority(self, name: str, cast: list[Trial], missing: int) -> Trial | None:
        """The kind with more than half of the votes and twice those of the next, even if all missing go against it."""
        (kind, votes), *others = Counter(self._kind(trial, name) for trial in cast).most_common(2)
        next_votes = (others[0][1] if others else 0) + missing
        return kind if 2 * votes > len(cast) + missing and votes >= 2 * next_votes else None


def _differing(faults: Mapping[str, str | None]) -> Verdict | None:
    found = {name: fault for name, fault in faults.items() if fault}
    return Verdict("; ".join(found.values()), tuple(found)) if found else None
