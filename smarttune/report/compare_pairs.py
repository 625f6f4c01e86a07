"""Which winner of one store or export is set beside which of another, across an edit of the kernel."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from smarttune.core.concealing import concealed_name, text_digest_of
from smarttune.core.config import Plain
from smarttune.core.keys import parse_tensor
from smarttune.core.noise import least_difference_ms
from smarttune.export.selection import RejectedConfigs, superseded_winners, timed_key
from smarttune.store.origins import Origin
from smarttune.store.usage import grouped, versions_by_kernel
from smarttune.store.winner import Winner


@dataclass(frozen=True)
class Pair:
    """A key's winner on each side. At most one of them is missing."""

    old: Winner | None
    new: Winner | None
    # Whether the old one is only the fastest of several that could have come before the new one.
    is_ambiguous: bool = False

    @property
    def winner(self) -> Winner:
        either = self.new or self.old
        assert either is not None
        return either

    @functools.cached_property
    def obstacle(self) -> str:
        """Why the times cannot be compared. Empty if they can."""
        old, new = self.old, self.new
        if old is None or new is None:
            return "only old" if new is None else "only new"
        if not (0 < old.ms < math.inf and 0 < new.ms < math.inf):
            return "no time"
        if None not in (old.conditions, new.conditions) and old.condition("timer") != new.condition("timer"):
            return "other timer"
        return "other sizes" if _have_other_sizes(old, new) else ""

    @property
    def ratio(self) -> float | None:
        return self.new.ms / self.old.ms if self.old and self.new and not self.obstacle else None

    @property
    def noise_ms(self) -> float | None:
        is_gpu_timing = not self.winner.is_interpreted
        return None if self.obstacle or not self.old else least_difference_ms(self.old.ms, is_gpu_timing=is_gpu_timing)

    def is_slower_than(self, ratio: float) -> bool:
        """Whether the new time is over `ratio` times the old one, by more than the noise."""
        noise_ms = self.noise_ms
        return bool(self.old and self.new and noise_ms is not None and self.new.ms > ratio * self.old.ms + noise_ms)

    @functools.cached_property
    def status(self) -> str:
        if self.obstacle or not (self.old and self.new):
            return self.obstacle
        if self.old.identity == self.new.identity:
            return "not timed again"
        if self.is_slower_than(1):
            return "slower"
        return "faster" if self.new.ms < self.old.ms - (self.noise_ms or 0.0) else "same"


def _have_other_sizes(old: Winner, new: Winner) -> bool:
    """Whether they are known to have been timed at different sizes, as within one bucket."""
    if not (old.arguments and new.arguments) or old.arguments == new.arguments:
        return False
    theirs = timed_key(new)
    if any(type(size) is int and theirs.get(name, size) != size for name, size in timed_key(old).items()):
        return True
    tensors = ((parse_tensor(entry), parse_tensor(new.arguments.get(name))) for name, entry in old.arguments.items())
    return any(ours and other and ours.shape != other.shape for ours, other in tensors)


def current_winners(origin: Origin) -> list[Winner]:
    """The winners that would be launched today, as far as the origin tells. An export does not say which came last."""
    winners = origin.winners
    for root in origin.roots:
        replaced = superseded_winners(winners, (), root)
        winners = [winner for winner in winners if winner not in replaced] if replaced else winners
        winners = [each for alike in grouped(winners, _kernel_of) for each in _used_last(alike, origin)]
    rejections = RejectedConfigs(origin.winners, origin.roots)
    return [winner for winner in winners if not rejections.at_own_key(winner)]


def place_of(winner: Winner) -> tuple[str, str, str]:
    """What the winners of a pair must have in common, besides their key."""
    return winner.kernel, winner.device, winner.timer


def _kernel_of(winner: Winner) -> Hashable:
    return place_of(winner), winner.variables, winner.entry_point


def _used_last(winners: list[Winner], origin: Origin) -> Iterator[Winner]:
    """Of each key, the winners of the version that was used last, as after an upgrade or an edit that was reverted.

    Kernels that only share their name are no versions of each other.
    """
    versions = [version for alike in versions_by_kernel(winners, origin.roots) for version in alike]
    if len(versions) == 1:
        yield from winners
        return
    last_used: dict[Hashable, float] = {}
    for version in sorted(versions, key=lambda each: -each.last_used):
        kernel = version.winners[0].source if version.is_from_factory else version.definitions
        for winner in version.winners:
            if last_used.setdefault((kernel, winner.key_text), version.last_used) == version.last_used:
                yield winner


def pairs_of(old: Iterable[Winner], new: Iterable[Winner]) -> list[Pair]:
    """Every winner in a pair. Only those of one kernel's name, device, timer and key come together."""
    pairs: list[Pair] = []
    for before, after in _sides(old, new, place_of):
        key_of = functools.partial(_comparable_key, but_for=_added_or_removed(before, after))
        for of_key in _sides(before, after, key_of):
            # A key may stand for several calls. If the sides have none in common, the edit has changed the call.
            calls = _sides(*of_key, _call_of)
            for sides in calls if any(map(all, calls)) else [of_key]:
                pairs += _paired(*sides)
    return pairs


def _sides(
    old: Iterable[Winner], new: Iterable[Winner], by: Callable[[Winner], Hashable]
) -> list[tuple[list[Winner], list[Winner]]]:
    groups: dict[Hashable, tuple[list[Winner], list[Winner]]] = defaultdict(lambda: ([], []))
    for side, winners in enumerate((old, new)):
        for winner in winners:
            groups[by(winner)][side].append(winner)
    return list(groups.values())


def _added_or_removed(old: Sequence[Winner], new: Sequence[Winner]) -> Set[str]:
    """The entries for the tensor arguments that an edit has added, or else for those that it has removed."""

    def only_in(ours: Sequence[Winner], theirs: Sequence[Winner]) -> set[str]:
        names = set.intersection(*(set(winner.key) for winner in ours)).difference(*(each.key for each in theirs))
        return {name for name in names if name.endswith(".dtype")}

    added, removed = (only_in(new, old), only_in(old, new)) if old and new else (set(), set())
    # A renamed argument may have another dtype too.
    return set() if added and removed else added | removed


def _comparable_key(winner: Winner, but_for: Set[str]) -> Hashable:
    return frozenset(_comparable_entry(name, value) for name, value in winner.key.items() if name not in but_for)


@functools.lru_cache(maxsize=4096, typed=True)
def _comparable_entry(name: str, value: Plain) -> tuple[str, str]:
    """Earlier releases stored strings in clear that are digests today."""
    is_clear = isinstance(value, str) and not value.startswith("str#")
    return concealed_name(name), repr(text_digest_of(str(value)) if is_clear else value)


def _call_of(winner: Winner) -> Hashable:
    sizes = repr(sorted(timed_key(winner).items())) if winner.is_pruned else ""
    return winner.variables, winner.condition("constants"), sizes


def _paired(old: Sequence[Winner], new: Sequence[Winner]) -> list[Pair]:
    """The pairs for one call, of which either side may still have several versions."""
    if not (old and new):
        return [*(Pair(winner, None) for winner in old), *(Pair(None, winner) for winner in new)]
    if len(old) == len(new) == 1:
        return [Pair(old[0], new[0])]
    old = sorted(old, key=lambda winner: winner.ms)
    copies = {winner.identity for winner in old} & {winner.identity for winner in new}
    sources = {winner.source for winner in new}
    by_source = {alike[0].source: alike for alike in grouped(old, lambda winner: winner.source)}
    # A new source is an edit of one that has gone. If none has, the new side still holds the one before the edit.
    edited = [winner for winner in old if winner.source not in sources] or old
    pairs = []
    for winner in (each for each in new if each.identity not in copies):
        rivals = by_source.get(winner.source, edited)
        if winner.source in by_source:
            rivals = [each for each in rivals if each.compiler == winner.compiler] or rivals
            rivals = [each for each in rivals if each.space == winner.space] or rivals
        pairs.append(Pair(rivals[0], winner, is_ambiguous=len(rivals) > 1))
    taken = {id(pair.old) for pair in pairs}
    left = (winner for winner in old if id(winner) not in taken)
    return pairs + [Pair(winner, winner if winner.identity in copies else None) for winner in left]
