"""Guessing a config for a key without a winner, from all that is stored of its kernel."""

import functools
import itertools
import math
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence

from smarttune.core.config import config_key
from smarttune.core.keys import KeyShape
from smarttune.dispatch.request import Pick, Request
from smarttune.engine.session import SESSION
from smarttune.search.prediction import MAX_KNOWN_SHAPES, TimedShape, rank_configs
from smarttune.store.winners import Winner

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


class Guesser:
    """One tuner's source of guesses, with what this process has learned that the store does not have yet."""

    def __init__(self) -> None:
        # The keys of the configs that have passed a trial or won here, the latest first.
        self._used: list[str] = []
        # Whether a search is known to have rejected a config, which puts the guesses that are in use in doubt.
        self.has_seen_fault = False
        # Whether its tensors may hold addresses. Only the first snapshot looks if they do not, as that takes a wait.
        self.may_see_tables = True
        self._shapes: dict[int, tuple[Winner, KeyShape, TimedShape]] = {}
        # Each with the time at which it was worked out.
        self._rankings: dict[Hashable, tuple[float, dict[str, Winner]]] = {}
        self._binaries: dict[Hashable, tuple[float, bool | None]] = {}

    def note_winner(self, key: str) -> None:
        self.note_use(key)
        # A ranking that another thread is still working out goes into the old dict.
        self._rankings = {}
        self._binaries = {place: found for place, found in self._binaries.copy().items() if found[1]}

    def note_use(self, key: str) -> None:
        # The list is replaced and never changed, since other threads may be going through it.
        self._used = [key, *(each for each in self._used if each != key)][:MAX_USED]

    def picks(self, request: Request, misfits: object = None) -> Iterator[Pick]:
        """The configs to launch where no search can run, the best guess first."""
        fallbacks = (Pick(config, "fallback") for config in request.fallbacks())
        if not request.may_guess:
            return fallbacks
        own = SESSION.store.nearby_winners(request.key, request.described_arguments, MAX_KNOWN_SHAPES)
        best = _as_picks(request, self._ranked(request, own, minds_binaries=True))
        return _least_doubted_first(request, itertools.chain(best, self._from_afar(request), fallbacks))

    def hurried_picks(self, request: Request) -> Iterator[Pick]:
        """Configs that have worked before, and the baseline. Those that are compiled come first, even if slower."""
        if not request.may_guess:
            return self.picks(request)
        ranked = self._recently_ranked(request)
        used = self._used
        best = itertools.islice(ranked, MAX_LOOKED_UP)
        likely = itertools.chain(best, filter(set(used).__contains__, ranked), used)
        ready = filter(functools.partial(self._has_binary, request), likely)
        own = (
            Pick(request.live_alike(key), "nearest" if key in ranked else "trial", ranked.get(key))
            for key in itertools.chain(ready, ranked, used)
        )
        return _least_doubted_first(request, itertools.chain(own, self._from_afar(request)))

    def _recently_ranked(self, request: Request) -> dict[str, Winner]:
        """A prediction is half of a new key's time, so a shape takes over that of one which rounds to the same."""
        key = request.key
        now = time.monotonic()
        shape = KeyShape.of({**key.key, **request.described_arguments})
        sizes = {name: _rounded_up(size) for name, size in shape.sizes.items()}
        place = _kernel_of(request), request.config_set.digest, repr((sizes, shape.others))
        rankings = self._rankings
        if (found := rankings.get(place)) is None or now > found[0] + MEMORY_SECONDS:
            own = SESSION.store.nearby_winners(key, request.described_arguments, MAX_KNOWN_SHAPES)
            found = now, self._ranked(request, own, minds_binaries=False)
            if len(rankings) >= MAX_REMEMBERED:
                rankings.clear()
            if own:
                rankings[place] = found
        return found[1]

    def _from_afar(self, request: Request) -> Iterator[Pick]:
        """Winners of another Triton or GPU, then the baseline, and then those that have never run with this source."""
        related = SESSION.store.related_winners(request.key, request.described_arguments, MAX_KNOWN_SHAPES)
        rejected = set(
            map(request.usual_key, SESSION.store.rejections(request.key, with_related=True) if related else ())
        )

        def picks_of(*, edited: bool) -> Iterator[Pick]:
            winners = [winner for winner in related if is_of_edited_source(request, winner) == edited]
            ranked = self._ranked(request, winners, minds_binaries=False)
            return _as_picks(request, {key: ranked[key] for key in sorted(ranked, key=rejected.__contains__)})

        yield from picks_of(edited=False)
        if (baseline := request.config_set.baseline) is not None:
            yield Pick(request.live(baseline), "fallback")
        yield from picks_of(edited=True)

    def _has_binary(self, request: Request, key: str) -> bool:
        place = (_kernel_of(request), key, request.specialisation_of(key))
        now = time.monotonic()
        looked, known = self._binaries.get(place, (-math.inf, None))
        if now > looked + (MEMORY_SECONDS if known else MISSING_SECONDS):
            if len(self._binaries) >= MAX_REMEMBERED:
                self._binaries.clear()
            _, known = self._binaries[place] = now, request.has_binary(key)
        return key in self._used if known is None else known

    def _ranked(self, request: Request, winners: Sequence[Winner], *, minds_binaries: bool) -> dict[str, Winner]:
        """By config key, the best guess first, the stored winner that speaks for it."""
        if not winners:
            return {}
        shape = KeyShape.of({**request.key.key, **request.described_arguments})
        known = [self._read(winner, request) for winner in winners]

        def unlikeness(winner: Winner, theirs: KeyShape) -> tuple[str, int]:
            differing = sum(shape.others.get(name, value) != value for name, value in theirs.others.items())
            return winner.mismatch(request.key), differing

        # Times with another dtype, or of another source, are not comparable with the nearest ones.
        least = unlikeness(*known[0][:2])
        alike = [timed for winner, theirs, timed in known if unlikeness(winner, theirs) == least]
        # Exports have no timings. What they give must not depend on a machine's cache, or ranks would differ.
        minds_binaries &= any(winner.timings for winner in winners)
        is_allowed = functools.cache(lambda key: request.config_set.alike(key) is not None)
        ranking = rank_configs(
            alike,
            shape.sizes,
            is_allowed=is_allowed,
            grid_of=request.grid_of,
            has_binary=lambda key: minds_binaries and self._has_binary(request, key),
            processors=request.machine.processors,
        )
        # The nearest winner with that very config speaks for it, or else the nearest that has a time for it.
        speakers: dict[str, Winner] = {}
        for winner, _, timed in reversed(known):
            speakers |= dict.fromkeys(timed.slowness, winner)
        speakers |= {timed.winner: winner for winner, _, timed in reversed(known)}
        return {key: speakers[key] for key in [*ranking, *filter(is_allowed, (timed.winner for _, _, timed in known))]}

    def _read(self, winner: Winner, request: Request) -> tuple[Winner, KeyShape, TimedShape]:
        if (found := self._shapes.get(id(winner))) is None:
            shape = winner.shape
            usual = request.usual_key
            best = usual(config_key(winner.config))
            ms = {usual(key): each for key, each in winner.timings.items()} | {best: winner.ms}
            timed = TimedShape(shape.sizes, best, ms, {usual(key): grid for key, grid in winner.grids.items()})
            if len(self._shapes) >= MAX_KEPT:
                self._shapes = {}
            found = self._shapes[id(winner)] = winner, shape, timed
        return found


def is_of_edited_source(request: Request, winner: Winner | None) -> bool:
    return winner is not None and winner.provenance.differences(request.key)[0]


def _least_doubted_first(request: Request, picks: Iterable[Pick]) -> Iterator[Pick]:
    """A config that was rejected at another key goes last, and one that was rejected at this key is left out."""
    doubted = []
    for pick in picks:
        if pick.config is not None:
            is_rejected_here = request.rejections.get(request.usual_key_of(pick.config)) if request.rejections else None
            if is_rejected_here is None:
                yield pick
            elif not is_rejected_here:
                doubted.append(pick)
    yield from doubted


def _as_picks(request: Request, ranked: dict[str, Winner]) -> Iterator[Pick]:
    return (Pick(request.live_alike(key), "nearest", winner) for key, winner in ranked.items())


def _kernel_of(request: Request) -> Hashable:
    key = request.key
    return key.source, key.device, key.compiler, *key.conditions.items()


def _rounded_up(size: float) -> float:
    if not isinstance(size, int):
        return size
    step = 1 << max((size - 1).bit_length() - SIZE_DIGITS, 0)
    return -(-size // step) * step
