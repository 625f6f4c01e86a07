"""Finding a config for a key that is not in memory: in exports, in the store, by a guess or by a search."""

import contextlib
import time
from collections.abc import Callable, Iterator

from smarttune.core.errors import (
    EmptyLaunch,
    InputError,
    NothingLaunched,
    SettingError,
    TuningError,
    UnsupportedError,
    describe,
)
from smarttune.dispatch.request import Pick, Request
from smarttune.dispatch.searching import search
from smarttune.session.events import why_searched
from smarttune.session.options import SearchOptions
from smarttune.session.session import SESSION
from smarttune.store.locks import exclusive
from smarttune.store.winners import Winner, WinnerFiles
from smarttune.triton_compat.routing import outside_route

# Gives the picks for a key without a winner. It takes the request, and the stored winners that did not fit it.
Otherwise = Callable[[Request, list[Winner]], Iterator[Pick]]


def picks(request: Request, mode: str, otherwise: Otherwise) -> Iterator[Pick]:
    """Configs in the order of preference. The caller asks for the next only if one does not fit its arguments."""
    try:
        yield from (pick for pick in _picks(request, mode, otherwise) if pick.config is not None)
    except (SettingError, EmptyLaunch, Warning):
        raise
    except Exception as error:
        # With no GPU Triton's tuner fails too, and its error would hide the report on the trials.
        is_refusal = request.is_foreign and isinstance(error, InputError | UnsupportedError)
        if is_refusal or request.triton_can_take_over:
            raise NothingLaunched(str(error) if isinstance(error, TuningError) else describe(error)) from error
        raise


def _picks(request: Request, mode: str, otherwise: Otherwise) -> Iterator[Pick]:
    space = request.config_set.space
    if space.size == 1:
        yield Pick(request.live(space.config(space.examples[0])), "only")
        return
    files, tried = SESSION.store.winners_of(request.key), []
    if mode != "retune":
        for winner in _exported(request):
            tried.append(winner)
            yield Pick(request.live(winner.config), "export", winner)
        for winner in _stored(request, files, mode):
            tried.append(winner)
            yield Pick(request.live(winner.config), "store", winner)
    yield from otherwise(request, tried)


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


def searched(request: Request, tried: list[Winner], how: SearchOptions) -> Iterator[Pick]:
    """One process searches. The others wait for its lock, and then find its winner.

    `tried` has the winners that did not fit this call. Unless the search may `resume`, older winners do not count.
    """
    key, is_retune, newer_than = request.key, not how.resume, 0.0 if how.resume else time.time()
    files = SESSION.store.winners_of(key)
    while True:
        with _turn_to_search(request, files, how):
            untried = (each for each in files.winners() if each not in tried and each.published >= newer_than)
            fresh = next(filter(request.is_current, untried), None)
            if fresh is None:
                otherwise = "the stored winner does not fit this call" if tried else request.why_stale
                name, mode = request.search_name + request.budget, "retune" if is_retune else "tune"
                reason = why_searched(
                    SESSION.store, key, request.config_set.digest, name, otherwise, mode, request.effort
                )
                with outside_route():
                    found, trials = search(request, how)
                is_stale = any(not request.still_holds(each) for each in files.winners() if each.holds_under(key))
                winner = SESSION.publish(key, found, trials, replace=is_retune or bool(tried) or is_stale)
                break
        tried.append(fresh)
        yield Pick(request.live(fresh.config), "store", fresh)
    if winner is not found:
        yield Pick(request.live(winner.config), "store", winner)
    yield Pick(request.live(found.config), "search", found, reason)


@contextlib.contextmanager
def _turn_to_search(request: Request, files: WinnerFiles, how: SearchOptions) -> Iterator[None]:
    """Where locks fail, or a caller waits for a first config and so cannot stand in line, `publish` settles it."""
    purpose, priority = f"tuning {request.name}", how.priority
    if priority is None:
        # The lock may be held by a background search of this very process.
        with SESSION.background.hurried(), exclusive(files.lock_path, purpose):
            yield
    else:
        with exclusive(files.lock_path, purpose, gives_up=lambda: priority.is_awaited or priority.is_cancelled):
            priority.raise_if_cancelled()
            yield
