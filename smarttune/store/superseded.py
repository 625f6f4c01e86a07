"""Which winners later ones have replaced, for `export` and `clean`. In doubt, a winner is not superseded."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from smarttune.core.aliases import renamed
from smarttune.core.config import TRITON_OPTIONS, stable_digest
from smarttune.core.keys import StoreKey
from smarttune.store.chronology import Usage
from smarttune.store.format import kernel_place, store_root
from smarttune.store.winners import Winner


def variables_of(winner: Winner) -> str:
    """The settings that changed the binaries when the winner was found. Ordinarily there are none."""
    return str((winner.conditions or {}).get("variables", ""))


def tuned_by(winner: Winner) -> str:
    """The entry point that stored the winner. Each has its own form of key, and reads only its own winners."""
    return winner.search if winner.search in ("optimize", "choose") else "autotune"


def grouped(winners: Iterable[Winner], by: Callable[[Winner], Hashable]) -> list[list[Winner]]:
    groups = defaultdict(list)
    for winner in winners:
        groups[by(winner)].append(winner)
    return list(groups.values())


class Source:
    """The winners of one source of a kernel, which have the same device, compiler, timer, variables and entry point."""

    def __init__(self, winners: Sequence[Winner]) -> None:
        self.winners = winners
        first = winners[0]
        key = StoreKey(first.kernel, renamed(first.source), first.device, first.compiler, first.timer, {})
        self._usage = Usage(store_root() / kernel_place(key))
        self._first_stored = min(winner.published for winner in winners)
        self.last_used = max(self._usage.used, *(winner.published for winner in winners))

    def last_use_of(self, winner: Winner) -> tuple[float, float]:
        """When it was last used, and when it was stored."""
        return self._usage.last_use_of(winner), winner.published

    def superseded(self, namesakes: Iterable["Source"]) -> list[Winner]:
        # Sources that were in use side by side are different kernels, or an edit that was reverted.
        later = [other for other in namesakes if other._first_stored > self.last_used and self._may_be_edited_to(other)]
        if self._usage.definitions and any(other._usage.definitions for other in later):
            return list(self.winners)
        # Without a record of where both are defined, only a key that was tuned again is evidence of an edit.
        tuned_again = {outline for other in later for outline in other._outlines}
        found = []
        for rivals in grouped(self.winners, _exact_key):
            for each in rivals:
                replacing = [other.published for other in rivals if _may_replace(other, each)]
                is_replaced = replacing and self._usage.last_use_of(each) < max(replacing)
                if is_replaced or (later and _outline(each) in tuned_again):
                    found.append(each)
        return found

    @functools.cached_property
    def _outlines(self) -> set[Hashable]:
        return set(map(_outline, self.winners))

    def _may_be_edited_to(self, other: "Source") -> bool:
        ours = self._usage
        theirs = other._usage
        if ours.is_from_factory or theirs.is_from_factory:
            return False
        return not theirs.definitions or ours.definitions <= theirs.definitions


def sources_by_kernel(winners: Iterable[Winner]) -> list[list[Source]]:
    """Each list has the sources that could replace each other."""

    def slot(winner: Winner) -> Hashable:
        return winner.kernel, winner.device, winner.compiler, winner.timer, variables_of(winner), tuned_by(winner)

    return [list(map(Source, grouped(alike, lambda each: each.source))) for alike in grouped(winners, slot)]


def superseded_ids(winners: Iterable[Winner]) -> set[int]:
    """The `id` of each winner that another of them has replaced. A winner cannot be hashed."""
    return {
        id(winner)
        for namesakes in sources_by_kernel(winners)
        for source in namesakes
        for winner in source.superseded(namesakes)
    }


def _may_replace(later: Winner, earlier: Winner) -> bool:
    """For two winners of one key. Another program may have its own list, and pruning gives one for each call."""
    is_of_another_program = later.program and earlier.program and later.program != earlier.program
    is_of_another_call = later.is_pruned and earlier.is_pruned and later.space != earlier.space
    return later.published > earlier.published and not (is_of_another_program or is_of_another_call)


def _exact_key(winner: Winner) -> str:
    """Key arguments that print alike, such as two lambdas, differ only in the condition `constants`."""
    return stable_digest(winner.key, (winner.conditions or {}).get("constants"))


def _outline(winner: Winner) -> Hashable:
    return _exact_key(winner), frozenset(winner.config.keys() - TRITON_OPTIONS)
