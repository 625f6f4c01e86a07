"""Guessing a config for a key without a winner, from all that is stored of its kernel."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from cachetools import TTLCache

from smarttune.core.config import config_key
from smarttune.core.keys import KeyShape
from smarttune.core.threads import fork_safe_lock
from smarttune.dispatch.lookup import Lookup, Pick
from smarttune.engine.session import SESSION
from smarttune.search.prediction import MAX_KNOWN_SHAPES, TimedShape, rank_configs
from smarttune.store.winner import Winner

# For a caller who must not wait, so many of the best guesses are looked up in Triton's cache, at some 0.4 ms each.
MAX_LOOKED_UP = 6
# The most configs that are remembered as having run in this process.
MAX_USED = 64
# The most winners whose timings are kept in the predictor's form.
MAX_KEPT = 8 * MAX_KNOWN_SHAPES
# A ranking, or that a binary exists, is remembered for so long. Another process's new winner is not noticed sooner.
MEMORY_SECONDS = 30.0
# A missing binary may be compiled at any moment, so it is soon looked for again.
MISSING_SECONDS = 1.0
MAX_REMEMBERED = 1024
# Shapes share a ranking if their sizes round up to the same numbers with so many binary digits, such as 1025 to 1152.
# They then differ by an eighth at most, and have as many tiles of any power of two that is large enough to matter.
SIZE_DIGITS = 4
_UNSEEN: Any = object()
# Launches of several threads read and fill the caches.
_lock = fork_safe_lock()


class Guesser:
    """One tuner's source of guesses, with what this process has learned that the store does not have yet."""

    def __init__(self) -> None:
        # The keys of the configs that have passed a trial or won here, the latest first.
        self._used: list[str] = []
        # Whether a search is known to have rejected a config, which puts the guesses that are in use in doubt.
        self.has_seen_fault = False
        # Whether its tensors may hold addresses. Only the first snapshot looks if they do not, as that takes a wait.
        self.may_see_tables = True
        self._rankings = TTLCache[Hashable, dict[str, Winner]](MAX_REMEMBERED, MEMORY_SECONDS)
        self._compiled = TTLCache[Hashable, bool | None](MAX_REMEMBERED, MEMORY_SECONDS)
        self._not_compiled = TTLCache[Hashable, bool | None](MAX_REMEMBERED, MISSING_SECONDS)

    def note_winner(self, key: str) -> None:
        self.note_use(key)
        with _lock:
            # A ranking that another thread is still working out goes into the old cache.
            self._rankings = TTLCache(MAX_REMEMBERED, MEMORY_SECONDS)
            self._not_compiled.clear()

    def note_use(self, key: str) -> None:
        # The list is replaced and never changed, since other threads may be going through it.
        self._used = [key, *(each for each in self._used if each != key)][:MAX_USED]

    def picks(self, lookup: Lookup, misfits: object = None) -> Iterator[Pick]:
        """The configs to launch where no search can run, the best guess first."""
        fallbacks = (Pick(config, "fallback") for config in lookup.fallbacks())
        if not lookup.may_guess:
            return fallbacks
        own = SESSION.store.nearby_winners(lookup.key, lookup.call.description.arguments, MAX_KNOWN_SHAPES)
        best = _as_picks(lookup, self._ranked(lookup, own, minds_binaries=True))
        return _least_doubted_first(lookup, itertools.chain(best, self._from_afar(lookup), fallbacks))

    def hurried_picks(self, lookup: Lookup) -> Iterator[Pick]:
        """Configs that have worked before, and the baseline. Those that are compiled come first, even if slower."""
        if not lookup.may_guess:
            return self.picks(lookup)
        ranked = self._recently_ranked(lookup)
        used = self._used
        best = itertools.islice(ranked, MAX_LOOKED_UP)
        likely = itertools.chain(best, filter(set(used).__contains__, ranked), used)
        ready = filter(functools.partial(self._has_binary, lookup), likely)
        own = (
            Pick(lookup.live_alike(key), "nearest" if key in ranked else "trial", ranked.get(key))
            for key in itertools.chain(ready, ranked, used)
        )
        return _least_doubted_first(lookup, itertools.chain(own, self._from_afar(lookup)))

    def _recently_ranked(self, lookup: Lookup) -> dict[str, Winner]:
        """A prediction is half of a new key's time, so a shape takes over that of one which rounds to the same."""
        key = lookup.key
        shape = KeyShape.of({**key.key, **lookup.call.description.arguments})
        sizes = {name: _rounded_up(size) for name, size in shape.sizes.items()}
        place = _kernel_of(lookup), lookup.config_set.digest, repr((sizes, shape.others))
        with _lock:
            rankings = self._rankings
            found = rankings.get(place)
        if found is None:
            own = SESSION.store.nearby_winners(key, lookup.call.description.arguments, MAX_KNOWN_SHAPES)
            found = self._ranked(lookup, own, minds_binaries=False)
            if own:
                with _lock:
                    rankings[place] = found
        return found

    def _from_afar(self, lookup: Lookup) -> Iterator[Pick]:
        """Winners of another Triton or GPU, then the baseline, and then those that have never run with this source."""
        related = SESSION.store.related_winners(lookup.key, lookup.call.description.arguments, MAX_KNOWN_SHAPES)
        rejected = set(
            map(lookup.usual_key, SESSION.store.rejections(lookup.key, with_related=True) if related else ())
        )

        def picks_of(*, edited: bool) -> Iterator[Pick]:
            winners = [winner for winner in related if is_of_edited_source(lookup, winner) == edited]
            ranked = self._ranked(lookup, winners, minds_binaries=False)
            return _as_picks(lookup, {key: ranked[key] for key in sorted(ranked, key=rejected.__contains__)})

        yield from picks_of(edited=False)
        if (baseline := lookup.config_set.baseline) is not None:
            yield Pick(lookup.live(baseline), "fallback")
        yield from picks_of(edited=True)

    def _has_binary(self, lookup: Lookup, key: str) -> bool:
        config = lookup.config_set.alike(key)
        place = _kernel_of(lookup), key, lookup.call.specialisation_of(config)
        with _lock:
            known = self._compiled.get(place) or self._not_compiled.get(place, _UNSEEN)
        if known is _UNSEEN:
            known = None if config is None else lookup.call.has_binary(config)
            with _lock:
                (self._compiled if known else self._not_compiled)[place] = known
        return key in self._used if known is None else bool(known)

    def _ranked(self, lookup: Lookup, winners: Sequence[Winner], *, minds_binaries: bool) -> dict[str, Winner]:
        """By config key, the best guess first, the stored winner that speaks for it."""
        if not winners:
            return {}
        shape = KeyShape.of({**lookup.key.key, **lookup.call.description.arguments})
        known = [(winner, *_read(winner, lookup.usual_key)) for winner in winners]

        def unlikeness(winner: Winner, theirs: KeyShape) -> tuple[str, int]:
            differing = sum(shape.others.get(name, value) != value for name, value in theirs.others.items())
            return winner.mismatch(lookup.key), differing

        # Times with another dtype, or of another source, are not comparable with the nearest ones.
        least = unlikeness(*known[0][:2])
        alike = [timed for winner, theirs, timed in known if unlikeness(winner, theirs) == least]
        # Exports have no timings. What they give must not depend on a machine's cache, or ranks would differ.
        minds_binaries &= any(winner.timings for winner in winners)
        is_allowed = functools.cache(lambda key: lookup.config_set.alike(key) is not None)

        def grid_of(key: str) -> Sequence[int] | None:
            config = lookup.config_set.alike(key)
            return None if config is None else lookup.call.foreseen_grid(config)

        ranking = rank_configs(
            alike,
            shape.sizes,
            is_allowed=is_allowed,
            grid_of=grid_of,
            has_binary=lambda key: minds_binaries and self._has_binary(lookup, key),
            processors=lookup.machine.processors,
        )
        # The nearest winner with that very config speaks for it, or else the nearest that has a time for it.
        sources: dict[str, Winner] = {}
        for winner, _, timed in reversed(known):
            sources |= dict.fromkeys(timed.slowness, winner)
        sources |= {timed.winner: winner for winner, _, timed in reversed(known)}
        return {key: sources[key] for key in [*ranking, *filter(is_allowed, (timed.winner for _, _, timed in known))]}


@functools.lru_cache(maxsize=MAX_KEPT)
def _read(winner: Winner, usual_key: Callable[[str], str]) -> tuple[KeyShape, TimedShape]:
    """A winner's shape and timings, in the predictor's form."""
    shape = winner.shape
    best = usual_key(config_key(winner.config))
    ms = {usual_key(key): each for key, each in winner.timings.items()} | {best: winner.ms}
    return shape, TimedShape(shape.sizes, best, ms, {usual_key(key): grid for key, grid in winner.grids.items()})


def is_of_edited_source(lookup: Lookup, winner: Winner | None) -> bool:
    return winner is not None and winner.provenance.differences(lookup.key)[0]


def _least_doubted_first(lookup: Lookup, picks: Iterable[Pick]) -> Iterator[Pick]:
    """A config that was rejected at another key goes last, and one that was rejected at this key is left out."""
    doubted = []
    for pick in picks:
        if pick.config is not None:
            is_rejected_here = (
                lookup.rejections.get(lookup.usual_key(lookup.key_of(pick.config))) if lookup.rejections else None
            )
            if is_rejected_here is None:
                yield pick
            elif not is_rejected_here:
                doubted.append(pick)
    yield from doubted


def _as_picks(lookup: Lookup, ranked: dict[str, Winner]) -> Iterator[Pick]:
    return (Pick(lookup.live_alike(key), "nearest", winner) for key, winner in ranked.items())


def _kernel_of(lookup: Lookup) -> Hashable:
    key = lookup.key
    return key.source, key.device, key.compiler, *key.conditions.items()


def _rounded_up(size: float) -> float:
    if not isinstance(size, int):
        return size
    step = 1 << max((size - 1).bit_length() - SIZE_DIGITS, 0)
    return -(-size // step) * step
