"""Deciding which configs give the right output."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from smarttune.core.backend import Measurement
from smarttune.core.config import Config, format_config
from smarttune.core.trial import Status, Trial

# A config can be outvoted only by two others.
QUORUM = 3
_UNCLEARED = (
    ". An earlier run found that, and this one has no config to compare it with; expected= or check= can clear it"
)
# A study keeps a trial's error, so this ending tells a later run that the config was never shown to be wrong.
_NO_MAJORITY = " (no output has a clear majority)"


@dataclass(frozen=True)
class Verdict:
    """Why a config cannot win."""

    reason: str
    # The outputs on which it differs from other launches. Empty if it is known to be wrong, as by `expected`.
    outputs: tuple[str, ...] = ()


def lost_dispute(trial: Trial) -> bool:
    """Whether the config was rejected only because another was preferred where no output had a majority."""
    return trial.status is Status.WRONG_RESULT and (trial.error or "").endswith(_NO_MAJORITY)


class OutputVote:
    """A majority vote among configs on the reference output.

    Wrong configs are often fast, and the sampler crowds around them. So the voters are configs that were chosen without
    regard to run time, and others only to make up the quorum. Each output has a vote of its own, because a workspace
    may rightly depend on the config while the result does not.

    A baseline that `follow` names outweighs all other voters, unless it fails.

    With no clear majority, the reference output is the baseline's, or else that of the largest group of configs that
    agree. A tie goes to the config with the lowest `position`.

    `rejected_before` has the reasons of earlier runs' rejections, by config key. Such a config has no vote, and stays
    rejected unless it agrees with a config that was never rejected.
    """

    def __init__(
        self,
        *,
        votes: bool,
        max_voters: int,
        rejected_before: Mapping[str, str] | None = None,
        position: Callable[[Config], tuple[int, ...]] = lambda config: (),
    ) -> None:
        self._max_voters = max_voters
        self._position = position
        earlier = (rejected_before or {}).items()
        self._rejected_before = {key: why for key, why in earlier if not why.endswith(_NO_MAJORITY)}
        self._measurements: dict[Trial, Measurement] = {}
        self._disputed: list[str] = []  # The outputs on which any two configs have differed.
        self._voters: list[Trial] = []
        self._baseline: Trial | None = None
        self._fewest_anomalies: dict[str, int] = {}
        self.is_open = votes
        self.lacks_quorum = votes  # Until a quorum has voted, each further output opens the vote again.
        self._distinct: list[Trial] = []  # The first config to give each distinct output.
        self._majorities: dict[str, Trial] = {}  # The config that gave the reference output, by the output's name.
        # Each new output is compared with these: the distinct configs during the vote, and the majority's after it.
        self.references: list[Trial] = []
        self.decisions = 0  # How often the reference outputs have been chosen.
        self.undecided: list[str] = []  # Outputs on which configs disagree with no clear majority.
        self.unstable: list[str] = []  # Outputs that change from launch to launch with every config.
        self._kept: Trial | None = None  # If there are such outputs, the only config that may win.

    @property
    def doubt(self) -> str:
        """Why the vote cannot vouch for the configs that it accepts. Empty if it can."""
        if self.unstable:
            return f"{', '.join(self.unstable)} differs from launch to launch with every config"
        return f"the configs disagree on {', '.join(self.undecided)} with no clear majority" if self.undecided else ""

    def follow(self, baseline: Trial) -> None:
        """Make the baseline's output the reference output."""
        if self.is_open:
            self._rejected_before = {key: why for key, why in self._rejected_before.items() if key != baseline.key}
            self._baseline = baseline
            self._max_voters = self._max_voters + 1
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

    def is_flawless(self, trial: Trial) -> bool:
        """Whether it has given an output, without an anomaly that a better config would turn into a fault."""
        return trial in self._measurements and not any(self._measurements[trial].anomalies.values())

    def needs_no_vote(self, trial: Trial) -> bool:
        """Whether an output that has not been rejected is right, whatever other configs may give."""
        return self.is_proven(trial) or not (self.is_open or self.lacks_quorum)

    def supported(self, valid: Collection[Trial]) -> list[Trial]:
        """Those of the trials that a clear majority of them agrees with, while the vote is still open.

        Equal programs count once, and it takes two. A baseline that is yet to give its output leaves none.
        """
        cast = list({trial.program or trial: trial for trial in valid if not self.was_rejected(trial)}.values())
        if len(cast) < 2 or self._baseline is not None:
            return []
        found = {name: self._majority(name, cast, 0) for name in self._disputed}
        return [trial for trial in cast if self._belongs(trial, found)]

    def can_spare_voters(self, *, more_to_come: bool) -> bool:
        """Whether the configs that have not voted could not outvote those that have, which are a quorum and agree."""
        if not self.is_open:
            return not (self.lacks_quorum or self.doubt)
        cast = [trial for trial in self._cast() if trial in self._voters]
        seats = self._max_voters if more_to_come else len(self._voters)
        return self._baseline is None and not self._disputed and len(cast) >= max(QUORUM, seats / 2)

    def votes_needed(self) -> int:
        return max(QUORUM - len(self._trusted()), 0) if self.lacks_quorum and self._baseline is None else 0

    def record(self, trial: Trial, measurement: Measurement) -> None:
        if trial in self._distinct:
            return  # It was timed again after trouble with the host, and others have been judged by its first output.
        self._measurements[trial] = measurement
        if measurement.mismatch is not None:
            self.remove_voter(trial)
            return
        self._disputed = sorted(set(self._disputed).union(*measurement.differences.values()))
        for anomaly, count in measurement.anomalies.items():
            self._fewest_anomalies[anomaly] = min(count, self._fewest_anomalies.get(anomaly, count))
        self.is_open = self.lacks_quorum
        if self.is_open and (not self._distinct or any(self._group(trial, name) is trial for name in self._disputed)):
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
            is_decided = len(cast) >= QUORUM and all(self._majority(n, cast, missing) for n in ["", *self._disputed])
        else:
            is_decided = not self.votes_needed()
        if is_decided:
            self.close()

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        cast = self._cast()
        if len(cast) >= QUORUM or self._baseline in cast:
            self.lacks_quorum = False
        self._decide(cast)

    def decide_among_losers(self) -> None:
        """Give the configs that lost a dispute another chance, after all that won it have failed."""
        self._decide([trial for trial in self._cast() if lost_dispute(trial)])

    def keep_one(self, candidates: Collection[Trial], unstable: Collection[str]) -> Trial:
        """Choose the only config that may win, because no config repeats these outputs."""
        self.unstable = sorted({*self.unstable, *unstable})
        self._kept = self._preferred(candidates, self._cast(), self._disputed)
        self._follow_outputs({name: self._group(self._kept, name) for name in self._disputed})
        return self._kept

    def is_final(self, trial: Trial) -> bool:
        """Whether `verdict` can no longer change."""
        if trial not in self._measurements or self.verdict(trial) is not None:
            return True
        return not self.lacks_quorum and self.is_flawless(trial)

    def is_proven(self, trial: Trial) -> bool:
        """Whether the config has passed a check that needs no vote, so that its result may be stored already."""
        return self.is_flawless(trial) and self._measurements[trial].needs_no_vote

    def verdict(self, trial: Trial) -> Verdict | None:
        if self._kept is not None and trial is not self._kept:
            reason = f"{self.doubt}, so only {format_config(self._kept.config)} may win{_NO_MAJORITY}"
            return Verdict(reason, tuple(self.unstable))
        found = self._on_its_own(self._measurements[trial])
        if found is not None or self.is_open:
            return found
        compared = self._disputed if self._majorities else []
        found = _differing({name: self._outvoted(name, self._disagreement(trial, name)) for name in compared})
        if found is None:
            return self._uncleared(trial) if self.was_rejected(trial) else None
        is_disputed = set(found.outputs) <= set(self.undecided) and not self.was_rejected(trial)
        return Verdict(found.reason + _NO_MAJORITY * is_disputed, found.outputs)

    def verdict_on_repeats(self, measurement: Measurement) -> Verdict | None:
        """The verdict on a finalist that has been launched several more times."""
        faults: dict[str, str | None] = {}
        for reference, differences in measurement.differences.items():
            faults |= {name: how for name, how in differences.items() if self._majority_for(name).key == reference}
        faults |= measurement.unstable
        checked = (name for name in faults if name not in self.unstable)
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

    def _cast(self) -> list[Trial]:
        """The configs whose outputs count: the voters, and as many others as the quorum needs."""
        trusted = [trial for trial in self._trusted() if self._on_its_own(self._measurements[trial]) is None]
        voters = set(self._voters)
        cast = [trial for trial in trusted if trial in voters]
        return cast + [trial for trial in trusted if trial not in voters][: max(QUORUM - len(cast), 0)]

    def _decide(self, cast: list[Trial]) -> None:
        if not cast:
            return
        found = {name: self._majority(name, cast, 0) for name in self._disputed}
        decided = {name: group for name, group in found.items() if group is not None}
        # Each output may have a majority, and yet no config be part of them all.
        candidates = [trial for trial in cast if self._belongs(trial, decided)]
        self.undecided = [name for name in found if name not in decided or not candidates]
        if self.undecided:
            preferred = self._preferred(candidates or cast, cast, self.undecided)
            decided |= {name: self._group(preferred, name) for name in self.undecided}
        self._follow_outputs(decided)

    def _follow_outputs(self, groups: Mapping[str, Trial]) -> None:
        # The name "" stands for all outputs on which every config has agreed so far, so the first one serves for them.
        self._majorities = {"": self._distinct[0], **groups}
        self.decisions += 1
        if not self.lacks_quorum:
            self.references = list(dict.fromkeys(self._majorities.values()))

    def _preferred(self, candidates: Collection[Trial], cast: list[Trial], names: Collection[str]) -> Trial:
        """The baseline, or else the candidate with the most votes on these outputs, or else the first in the list."""
        votes = Counter((name, self._group(trial, name)) for trial in cast for name in names)

        def order(trial: Trial) -> tuple[bool, int, tuple[int, ...]]:
            support = sum(votes[name, self._group(trial, name)] for name in names)
            return not trial.is_baseline, -support, self._position(trial.config)

        return min(candidates, key=order)

    def _belongs(self, trial: Trial, groups: Mapping[str, Trial | None]) -> bool:
        return all(self._group(trial, name) is group for name, group in groups.items())

    def _uncleared(self, trial: Trial) -> Verdict | None:
        """An earlier run's verdict, unless a check or a trusted config has now confirmed the output."""
        if self._measurements[trial].needs_no_vote or self._trusted():
            return None
        return Verdict(self._rejected_before[trial.key].removesuffix(_UNCLEARED) + _UNCLEARED, tuple(self._disputed))

    def _majority_for(self, name: str) -> Trial:
        return self._majorities.get(name) or self._distinct[0]

    def _group(self, trial: Trial, name: str) -> Trial:
        """The config that first gave this trial's value of the output, which may be the trial itself."""
        differences = self._measurements[trial].differences if trial in self._measurements else {}
        agreeing = (t for t in self._distinct if t.key in differences and name not in differences[t.key])
        found = next(agreeing, trial)
        return trial if found is trial else self._group(found, name)

    def _disagreement(self, trial: Trial, name: str) -> str | None:
        reference = self._majority_for(name)
        if self._group(trial, name) is reference:
            return None
        for first, second in ((trial, reference), (reference, trial)):
            seen = self._measurements[first]
            if second.key in seen.differences and second.key not in seen.uncompared:
                return seen.differences[second.key].get(name)
        # The trial was timed first and agreed with an earlier reference, from which this one differs.
        return "the values differ"

    def _outvoted(self, name: str, how: str | None) -> str | None:
        if self._baseline in self._measurements:
            return how and f"{name} is not what the baseline gives: {how}"
        example = format_config(self._majority_for(name).config)
        if name in self.undecided:
            return how and f"{name} is not what {example} gives: {how}"
        return how and f"{name} is not what most configs give, such as {example}: {how}"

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
