"""Finding a config for a key that is not in memory: in exports, in the store, by a guess or by a search."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import triton

from smarttune.core.config import config_key
from smarttune.core.errors import (
    EmptyLaunch,
    InputError,
    NothingLaunched,
    SettingError,
    TuningError,
    UnsupportedError,
    describe,
)
from smarttune.core.trial import FAULTS, Trial
from smarttune.dispatch.kernel_request import KernelRequest
from smarttune.dispatch.request import Pick, Request
from smarttune.dispatch.searching import search
from smarttune.engine.events import EMPTY_GRID, Decision, Origin, why_not_current, why_searched
from smarttune.engine.options import SearchOptions
from smarttune.engine.result import NoValidConfigError
from smarttune.engine.session import SESSION
from smarttune.store.locks import exclusive
from smarttune.store.winners import Winner, WinnerFiles
from smarttune.torch_compat.state import unobserved
from smarttune.triton_compat.routing import outside_route

# Gives the picks for a key without a winner. It takes the request, and the stored winners that did not fit it.
Otherwise = Callable[[Request, list[Winner]], Iterator[Pick]]


def picks(request: Request, mode: str, otherwise: Otherwise) -> Iterator[Pick]:
    """Configs in the order of preference. The caller asks for the next only if one does not fit its arguments."""
    try:
        offered = (pick for pick in _picks(request, mode, otherwise) if pick.config is not None)
        while True:
            with unobserved():
                pick = next(offered, None)
            if pick is None:
                return
            yield pick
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
    files = SESSION.store.winners_of(request.key)
    tried = []
    if mode != "retune":
        for winner in _exported(request):
            if mode != "frozen" and request.can_check_better(winner):
                continue
            tried.append(winner)
            yield from _if_trusted(request, winner, "export")
        for winner in _stored(request, files, mode):
            tried.append(winner)
            yield from _if_trusted(request, winner, "store")
    yield from otherwise(request, tried)


def _if_trusted(request: Request, winner: Winner, origin: Origin) -> Iterator[Pick]:
    if (trusted := request.trusted(winner)) is not None:
        yield Pick(request.live(trusted.config), origin, trusted)


def _exported(request: Request) -> list[Winner]:
    found = [each for each in SESSION.store.exported(request.key) if request.still_holds(each, but_for=["constraint"])]
    return sorted(found, key=lambda winner: not winner.has_space(request.config_set.digest))


def _stored(request: Request, files: WinnerFiles, mode: str) -> Iterator[Winner]:
    space = request.config_set.digest
    if mode == "frozen":
        # Nothing can be timed, so the winner of another list is better than a guess.
        usable = [each for each in files.winners(space) if request.still_holds(each, but_for=["constraint"])]
        yield from sorted(usable, key=lambda winner: not request.is_current(winner))
        return
    for winner in filter(request.is_current, files.winners(space)):
        if mode != "check":
            files.adopt(winner, has_hook=request.has_hook(winner.config), is_pruned=request.is_pruned)
        yield winner


def searched(request: Request, tried: list[Winner], how: SearchOptions) -> Iterator[Pick]:
    """One process searches. The others wait for its lock, and then find its winner.

    `tried` has the winners that did not fit this call. Unless the search may `resume`, older winners do not count.
    """
    key = request.key
    space = request.config_set.digest
    is_retune = not how.resume
    files = SESSION.store.winners_of(key)
    # Another host's clock may differ from ours, so a winner's time only serves to recognise it.
    older = {each.published for each in files.winners()} if is_retune else set()
    while True:
        with _turn_to_search(request, files, how):
            untried = (each for each in files.winners(space) if each not in tried and each.published not in older)
            fresh = next(filter(request.is_current, untried), None)
            if fresh is None:
                otherwise = request.why_stale
                if any(map(request.can_check_better, files.winners())):
                    otherwise = "the stored winner was checked only on inputs that hide errors"
                elif tried:
                    is_trusted = all(map(request.trusted, tried))
                    otherwise = f"the stored winner {'does not fit this call' if is_trusted else 'was found wrong'}"
                name = request.search_name + request.budget
                mode = "retune" if is_retune else "tune"
                reason = why_searched(SESSION.store, key, space, name, otherwise, mode, request.effort)
                found, trials = _search(request, how)
                rivals = [each for each in files.winners() if each.holds_under(key) and each.has_space(space)]
                is_stale = not all(map(request.still_holds, rivals)) or any(map(request.can_check_better, rivals))
                winner = SESSION.publish(key, found, trials, replace=is_retune or bool(tried) or is_stale)
                break
        tried.append(fresh)
        yield from _if_trusted(request, fresh, "store")
    if winner is not found:
        yield from _if_trusted(request, winner, "store")
    yield Pick(request.live(found.config), "search", found, reason)


def _search(request: Request, how: SearchOptions) -> tuple[Winner, list[Trial]]:
    """Search, and weigh the winner against what other searches have rejected."""
    rejections = request.rejections
    try:
        with outside_route():
            found, trials = search(request, how)
    except NoValidConfigError as error:
        note_faults(request, error.trials)
        raise
    found = replace(found, is_cleared=rejections.get(request.usual_key(config_key(found.config)), False))
    return request.trusted(found) or found, trials


def note_faults(request: Request, trials: Iterable[Trial]) -> None:
    """Keep the configs that were wrong, crashed or hung from being guessed, even if the search finds no winner."""
    if faulty := [trial.key for trial in trials if trial.status in FAULTS]:
        SESSION.store.note_rejected(request.key, faulty)


@contextlib.contextmanager
def _turn_to_search(request: Request, files: WinnerFiles, how: SearchOptions) -> Iterator[None]:
    """Where locks fail, or a caller waits for a first config and so cannot stand in line, `publish` settles it."""
    purpose = f"tuning {request.name}"
    priority = how.priority
    if priority is None:
        # The lock may be held by a background search of this very process.
        with SESSION.background.hurried(), exclusive(files.lock_path, purpose):
            yield
    else:
        with exclusive(files.lock_path, purpose, gives_up=lambda: priority.is_awaited or priority.is_cancelled):
            priority.raise_if_cancelled()
            yield


def explained(request: Request, config: triton.Config, guess: Decision) -> Decision:
    """The guess, with the reason why `tune` would search. An empty launch needs no winner, and never gets one."""
    if isinstance(request, KernelRequest):
        _, grid = request.call.resolve({**request.given, **config.all_kwargs()})
        if 0 in grid:
            return replace(guess, origin="only", winner=None, notes=(EMPTY_GRID,))
    space = request.config_set.digest
    search = request.search_name + request.budget
    reason = why_not_current(SESSION.store, request.key, space, search, request.why_stale, request.effort)
    return replace(guess, reason=reason)
