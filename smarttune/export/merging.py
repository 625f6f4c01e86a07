"""Merging stores and exports, as those of a job's nodes. The result does not depend on their order."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from smarttune.core.config import counted, key_text
from smarttune.export.selection import RejectedConfigs, listed, named, note, superseded_winners
from smarttune.store.legacy import renamed_winners
from smarttune.store.origins import Origin
from smarttune.store.usage import grouped
from smarttune.store.winner import Winner


def choice_of(winner: Winner, conditions: Mapping[str, str] | None) -> Hashable:
    """The call that a winner was chosen for, and the configs that it was chosen from."""
    under = None if conditions is None else tuple(sorted((name, str(value)) for name, value in conditions.items()))
    return winner.code, winner.timer, winner.key_text, winner.space, under


class Merge:
    """One winner for each call and list of configs that any of the origins has tuned. `_rank` has the rule."""

    def __init__(self, origins: Sequence[Origin], where: Sequence[str]) -> None:
        self._origins = origins
        self.roots = [root for origin in origins for root in origin.roots]
        found = renamed_winners((winner for origin in origins for winner in origin.winners), self.roots)
        # By their `id`, the winners that their own origin has not replaced. Stores say nothing about each other's.
        self._current: set[int] = set()
        remaining = iter(found)
        for origin in origins:
            own = list(itertools.islice(remaining, len(origin.winners)))
            replaced = {winner for root in origin.roots for winner in superseded_winners(own, where, root)}
            self._current.update(id(winner) for winner in own if not replaced or winner not in replaced)
        self._rejections = RejectedConfigs(found, self.roots)
        self.winners: list[Winner] = []
        # Those of `winners` that are current in no origin, and those for which the origins have different configs.
        self.superseded: set[Winner] = set()
        self._disputed: set[Winner] = set()
        for rivals in _rivals(found):
            self._add(rivals)

    def note_differences(self, exported: Sequence[Winner]) -> None:
        if empty := [origin.path for origin in self._origins if not origin.winners]:
            note(f"found no winners to merge in {listed(empty)}")
        disputed = [winner for winner in exported if winner in self._disputed]
        if disputed or len(self._origins) > 1:
            text = f"the origins differed on {len(disputed)} of {counted(len(exported), 'key')}"
            rule = f". Each got the fastest config that none has rejected: {listed(map(named, disputed), 3)}"
            note(text + rule if disputed else text)
        if wrong := [each for each in exported if each.rejected and RejectedConfigs([each], ()).at_own_key(each)]:
            note(
                f"every winner of {counted(len(wrong), 'key')} was rejected elsewhere, and will not be launched. "
                f"Tune again: {listed(map(named, wrong), 3)}"
            )

    def _add(self, rivals: Sequence[Winner]) -> None:
        current = [winner for winner in rivals if id(winner) in self._current]
        best = self._best(rivals)
        changes = {
            "rejected": self._rejections.at_key_of(best),
            # An exported winner lacks these, which put sources and entry points in order.
            "published": max(winner.published for winner in rivals),
            "search": best.search or max(winner.search for winner in rivals),
        }
        is_changed = any(getattr(best, name) != value for name, value in changes.items())
        merged = replace(best, **changes) if is_changed else best  # type: ignore[arg-type]
        self.winners.append(merged)
        if not current:
            self.superseded.add(merged)
        if len({winner.config_text for winner in current or rivals}) > 1:
            self._disputed.add(merged)

    def _best(self, rivals: Sequence[Winner]) -> Winner:
        if len(rivals) == 1:
            return rivals[0]
        ranks = list(map(self._rank, rivals))
        least = min(ranks)
        tied = [winner for winner, rank in zip(rivals, ranks, strict=True) if rank == least]
        if len(tied) == 1:
            return tied[0]
        return min(tied, key=lambda winner: json.dumps(winner.to_export(), sort_keys=True))

    def _rank(self, winner: Winner) -> tuple[bool | float | str, ...]:
        """The least is taken: being right comes before being fast."""
        rejections = self._rejections
        return (
            rejections.at_own_key(winner),
            # Its own search has cleared a rejection, but that may not be the one of another origin.
            rejections.at_own_key(replace(winner, is_cleared=False)) if winner.is_cleared else False,
            rejections.at_any_key(winner),
            id(winner) not in self._current,
            bool(winner.doubt),
            winner.conditions is None,
            winner.ms if winner.ms > 0 else math.inf,
            winner.config_text,
            # Of a stored winner and its copy in an export, the former tells more.
            -winner.published,
        )


def _rivals(winners: Iterable[Winner]) -> list[list[Winner]]:
    """Group the winners by their choice. One without conditions was found under the ordinary ones."""
    groups: list[list[Winner]] = []
    for alike in grouped(winners, lambda winner: choice_of(winner, None)):
        by_conditions: dict[str, list[Winner]] = defaultdict(list)
        for winner in alike:
            if winner.conditions is not None:
                by_conditions[key_text(winner.conditions) if winner.conditions else ""].append(winner)
        if unknown := [winner for winner in alike if winner.conditions is None]:
            ordinary = (text for text, rivals in by_conditions.items() if not rivals[0].variables)
            by_conditions[min(ordinary, default="")] += unknown
        groups += (by_conditions[text] for text in sorted(by_conditions))
    return groups
