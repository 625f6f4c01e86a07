"""Deciding which configs give the right output."""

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
    """A majority vote among configs on the reference output.

    Wrong configs are often fast, and the sampler crowds around them. So the voters are configs that were chosen without
    regard to run time, and others only to make up the quorum. Each output has a vote of its own, because a workspace
    may rightly depend on the config while the result does not.

    A baseline that `follow` names outweighs all other voters, unless it fails.

    `rejected_before` has the reasons of earlier runs' rejections, by config key. Such a config has no vote, and stays
    rejected unless it agrees with a config that was never rejected.
    """

    def __init__(self, *, votes: bool, max_voters: int, rejected_before: Mapping[str, str] | None = None) -> None:
        self._max_voters, self._rejected_before = max_voters, rejected_before or {}
        self._measurements: dict[Trial, Measurement] = {}
        self._voters: list[Trial] = []
        self._baseline: Trial | None = None
        self._fewest_anomalies: dict[str, int] = {}
        self.is_open = votes
        self.lacks_quorum = votes  # Until a quorum has voted, each further output opens the vote again.
        self._distinct: list[Trial] = []  # The first config to give each distinct output.
        self._majorities: dict[str, Trial] = {}  # The config that gave the reference output, by the output's name.
        # Each new output is compared with these: the distinct configs during the vote, and the majority's after it.
        self.references: list[Trial] = []
        self.undecided: list[str] = []  # Outputs on which configs disagree with no clear majority.
        self.unstable: list[str] = []  # Outputs that change from launch to launch with every config.

    def follow(self, baseline: Trial) -> None:
        """Make the baseline's output the reference output."""
        if self.is_open:
            self._rejected_before = {key: why for key, why in self._rejected_before.items() if key != baseline.key}
            self._baseline, self._max_voters = baseline, self._max_voters + 1
            self._voters.append(baseline)

    def was_rejected(self, trial: Trial) -> bool:
        return trial.key in self._rejected_before

    def add_voter(self, trial: Trial, *, for_quorum: bool = False) -> None:
        may_vote = (trial.blind or for_quorum) and not self.was_rejected(trial)
        if self.is_open and may_vote and trial not in self._voters and len(self._voters) < self._max_voters:
            self._voters.append(trial)

    def remove_voter(self, trial: Trial) -> None:
        """Free the seat of a config that will give no valid output."""
        if trial in self._voters and trial not in self._trusted():
            self._voters.remove(trial)
            if trial is self._baseline:
                self._baseline = None

    def awaits(self, trial: Trial) -> bool:
        return self.is_open and trial in self._voters and trial not in self._measurements

    def has_output(self, trial: Trial) -> bool:
        return trial in self._measurements

    def needs_no_vote(self, trial: Trial) -> bool:
        """Whether an output that has not been rejected is right, whatever other configs may give."""
        return self.is_proven(trial) or not (self.is_open or self.lacks_quorum)

    def agree(self, first: Trial, second: Trial) -> bool:
        return all(self._group(first, name) is self._group(second, name) for name in self._disputed())

    def votes_needed(self) -> int:
        return max(QUORUM - len(self._trusted()), 0) if self.lacks_quorum and self._baseline is None else 0

    def record(self, trial: Trial, measurement: Measurement) -> None:
        if trial in self._distinct:
            return  # It was timed again after trouble with the host, and others have been judged by its first output.
        self._measurements[trial] = measurement
        if measurement.mismatch is not None:
            self.remove_voter(trial)
            return
        for anomaly, count in measurement.anomalies.items():
            self._fewest_anomalies[anomaly] = min(count, self._fewest_anomalies.get(anomaly, count))
        self.is_open = self.lacks_quorum
        if self.is_open and (not self._distinct or any(self._group(trial, name) is trial for name in self._disputed())):
            self._distinct.append(trial)
            self.references = list(self._distinct)

    def close_if_decided(self, *, more_to_come: bool) -> None:
        """Close the vote if no vote that is still missing could change it."""
        if not self.is_open:
            return
        cast = [trial for trial in self._voters if trial in self._measurements]
        missing = (self._max_voters if more_to_come else len(self._voters)) - len(cast)
        if self._baseline is not None:
            is_decided = self._baseline in cast
        elif missing:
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
        # The name "" stands for all outputs on which every config has agreed so far, so the first one serves for them.
        self._majorities = {"": self._distinct[0], **{name: t for name, t in found.items() if t is not None}}
        if len(cast) >= QUORUM or self._baseline in cast:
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
        """The verdict on a finalist that has been launched several more times."""
        faults: dict[str, str | None] = {}
        for reference, differences in measurement.differences.items():
            faults |= {name: how for name, how in differences.items() if self._majority_for(name).key == reference}
        faults |= measurement.unstable
        checked = (name for name in faults if name not in self.undecided and name not in self.unstable)
        changes = {name: f"{name} changes from launch to launch: {faults[name]}" for name in checked}
        return self._on_its_own(measurement) or _differing(changes)

    def _on_its_own(self, measurement: Measurement) -> Verdict | None:
        """A verdict that needs no vote: a failed check, or more anomalies than another config has."""
        fewest = self._fewest_anomalies
        anomalies = (anomaly for anomaly, count in measurement.anomalies.items() if count > fewest.get(anomaly, count))
        reason = measurement.mismatch or "; ".join(anomalies)
        return Verdict(reason, measurement.unlike_other_winner) if reason else None

    def _trusted(self) -> list[Trial]:
        return [t for t, seen in self._measurements.items() if seen.mismatch is None and not self.was_rejected(t)]

    def _uncleared(self, trial: Trial) -> Verdict | None:
        """An earlier run's verdict, unless a check or a trusted config has now confirmed the output."""
        trusted = self._trusted()
        compared = all(self._group(trial, name) in {self._group(t, name) for t in trusted} for name in self.undecided)
        if self._measurements[trial].needs_no_vote or (trusted and compared):
            return None
        return Verdict(self._rejected_before[trial.key].removesuffix(_UNCLEARED) + _UNCLEARED, tuple(self._disputed()))

    def _disputed(self) -> list[str]:
        differences = (found for seen in self._measurements.values() for found in seen.differences.values())
        return sorted({name for found in differences for name in found})

    def _decided(self) -> list[str]:
        return [name for name in self._disputed() if self._majorities and name not in self.undecided]

    def _majority_for(self, name: str) -> Trial:
        return self._majorities.get(name) or self._distinct[0]

    def _group(self, trial: Trial, name: str) -> Trial:
        """The first of the distinct configs that agrees with the trial on this output, or else the trial itself."""
        differences = self._measurements[trial].differences
        agreeing = (t for t in self._distinct if t.key in differences and name not in differences[t.key])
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
        if self._baseline in self._measurements:
            return how and f"{name} is not what the baseline gives: {how}"
        example = self._majority_for(name).config
        return how and f"{name} is not what most configs give, such as {format_config(example)}: {how}"

    def _majority(self, name: str, cast: list[Trial], missing: int) -> Trial | None:
        """The group with over half of the votes and twice the runner-up's, even if all missing votes go against it."""
        if self._baseline is not None and self._baseline in cast:
            return self._group(self._baseline, name)
        (group, votes), *others = Counter(self._group(trial, name) for trial in cast).most_common(2)
        next_votes = (others[0][1] if others else 0) + missing
        return group if 2 * votes > len(cast) + missing and votes >= 2 * next_votes else None


def _differing(faults: Mapping[str, str | None]) -> Verdict | None:
    found = {name: fault for name, fault in faults.items() if fault}
    return Verdict("; ".join(found.values()), tuple(found)) if found else None
