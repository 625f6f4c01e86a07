"""Finding a config for a key that is not in memory: in exports, in the store, by a guess or by a search."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import triton

from smarttune.core.errors import (
    EmptyLaunch,
    InputError,
    NothingLaunched,
    SettingError,
    TuningError,
    UnsupportedError,
    describe,
)
from smarttune.dispatch.request import Request
from smarttune.dispatch.searching import search
from smarttune.session.events import Origin, why_searched
from smarttune.session.session import SESSION
from smarttune.store.winners import Winner, WinnerFiles
from smarttune.triton_compat.routing import outside_route

# So many winners of other keys are tried for one that fits.
MAX_GUESSES = 16


class Pick(NamedTuple):
    """A config to launch, and where it came from."""

    config: triton.Config
    origin: Origin
    winner: Winner | None = None
    # Why a search was needed.
    reason: str = ""


def picks(request: Request, mode: str) -> Iterator[Pick]:
    """Configs in the order of preference. The caller asks for the next only if one does not fit its arguments."""
    try:
        yield from (pick for pick in _picks(request, mode) if pick.config is not None)
    except (SettingError, EmptyLaunch, Warning):
        raise
    except Exception as error:
        # With no GPU Triton's tuner fails too, and its error would hide the report on the trials.
        is_refusal = request.is_foreign and isinstance(error, InputError | UnsupportedError)
        if is_refusal or request.triton_can_take_over:
            raise NothingLaunched(str(error) if isinstance(error, TuningError) else describe(error)) from error
        raise


def _picks(request: Request, mode: str) -> Iterator[Pick]:
    space = request.config_set.space
    if space.size == 1:
        yield Pick(request.live(space.config(space.examples[0])), "only")
        return
    mode = "check" if SESSION.only_checks else mode
    files, asked, tried = SESSION.store.winners_of(request.key), time.time(), []
    if mode != "retune":
        for winner in _exported(request):
            tried.append(winner)
            yield Pick(request.live(winner.config), "export", winner)
        for winner in _stored(request, files, mode):
            tried.append(winner)
            yield Pick(request.live(winner.config), "store", winner)
    if mode in ("frozen", "check"):
        yield from _guesses(request)
    else:
        yield from _searched(request, files, tried, newer_than=asked if mode == "retune" else None)


def _exported(request: Request) -> list[Winner]:
    found = [each for each in SESSION.store.exported(request.key) if request.still_holds(each, but_for=["constraint"])]
    return sorted(found, key=lambda winner: not winner.has_space(request.config_set.digest))


def _stored(request: Request, files: WinnerFiles, mode: str) -> Iterator[Winner]:
    if mode == "frozen":
        # Nothing can be timed, so the winner of another list is better than a guess.
        usable = [each for each in files.winners() if request.still_holds(each, but_for=["constraint"])]
        yield from sorted(usable, key=lambda winner: not request.is_current(winner))
        return
    for winner in filter(request.is_current, files.winners()):
        if mode != "check":
            files.adopt(winner)
        yield winner


def _guesses(request: Request) -> Iterator[Pick]:
    for winner in SESSION.store.nearby_winners(request.key, {}, MAX_GUESSES) if request.may_guess else ():
        yield Pick(request.live(winner.config), "nearest", winner)
    for config in request.fallbacks():
        yield Pick(config, "fallback")


def _searched(request: Request, files: WinnerFiles, tried: list[Winner], newer_than: float | None) -> Iterator[Pick]:
    """One process searches. The others wait for its lock, and then find its winner.

    `tried` has the winners that did not fit this call. With `newer_than`, older winners and times do not count.
    """
    key, is_retune = request.key, newer_than is not None
    while True:
        with files.locked():
            untried = (each for each in files.winners() if each not in tried and each.published >= (newer_than or 0))
            fresh = next(filter(request.is_current, untried), None)
            if fresh is None:
                otherwise = "the stored winner does not fit this call" if tried else request.why_stale
                reason = why_searched(SESSION.store, key, request.config_set.digest, request.search_name, otherwise)
                with outside_route():
                    found, trials = search(request, resume=not is_retune)
                is_stale = any(not request.still_holds(each) for each in files.winners() if each.holds_under(key))
                winner = SESSION.publish(key, found, trials, replace=is_retune or bool(tried) or is_stale)
                break
        tried.append(fresh)
        yield Pick(request.live(fresh.config), "store", fresh)
    if winner is not found:
        yield Pick(request.live(winner.config), "store", winner)
    yield Pick(request.live(found.config), "search", found, reason)
