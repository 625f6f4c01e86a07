"""A key's first call in a process: take a stored winner, search for one, or make do."""

import contextlib
import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import triton

from smarttune.core.config import plain_config
from smarttune.core.errors import (
    EmptyLaunch,
    InputError,
    NothingLaunched,
    SettingError,
    TuningError,
    UnsupportedError,
    describe,
    warn_once,
)
from smarttune.core.settings import read_mode
from smarttune.dispatch.dispatcher import Engine
from smarttune.dispatch.request import Request
from smarttune.dispatch.searching import search
from smarttune.session.events import TunedKernel, is_unsettled, note_winner
from smarttune.session.publishing import publish
from smarttune.session.session import is_searching
from smarttune.store.exports import loaded_winners
from smarttune.store.winners import Winner, WinnerFiles, nearest_first
from smarttune.triton_compat.cpu_launch import DOES_NOT_FIT
from smarttune.triton_compat.functions import innermost, tell_listener
from smarttune.workers.pool import POOL


def first_call(tuner: Any, engine: Engine, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    request, mode = Request(tuner, engine, args, kwargs), read_mode()
    if not can_search(request):
        return _make_do(request, key)
    with POOL.turn((engine, key)), contextlib.suppress(EmptyLaunch):
        if (known := engine.known(tuner, key)) is not None and not is_unsettled((engine, key)):
            # Another thread has settled it.
            return engine.launch(tuner, known, args, kwargs)
        began, choices = time.perf_counter(), _Attempts(request, resets=True)
        for config, winner, how in choices.of(options(request, mode)):
            with choices.attempt(config, is_last=how in ("searched", "only")):
                launched = engine.launch(tuner, config, args, kwargs)
                engine.remember(tuner, key, config)
                tuner.bench_time = time.perf_counter() - began
                _report(request, key, config, winner, how)
                return launched
        raise choices.exhausted()
    launched = _make_do(request, key)
    config, notes = plain_config(tuner.best_config.all_kwargs()), ("the grid is empty, so nothing was tuned",)
    note_winner(TunedKernel(engine.name, config, None, 0, False, notes))
    return launched


def can_search(request: Request) -> bool:
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (capturing or is_searching() or request.kwargs.get("warmup"))


def options(request: Request, mode: str) -> Iterator[tuple[Any, Winner | None, str]]:
    """Configs in the order of preference. The next is asked for only if one does not fit."""
    try:
        yield from _options(request, mode)
    except (SettingError, EmptyLaunch, Warning):
        raise
    except Exception as error:
        # With no GPU Triton's tuner fails too, and its error would hide the report on the trials.
        is_refusal = request.engine.is_foreign and isinstance(error, InputError | UnsupportedError)
        if is_refusal or request.triton_can_take_over:
            raise NothingLaunched(str(error) if isinstance(error, TuningError) else describe(error)) from error
        raise


def _options(request: Request, mode: str) -> Iterator[tuple[Any, Winner | None, str]]:
    space = request.config_set.space
    if space.size == 1:
        yield request.live(space.config(space.examples[0])), None, "only"
        return
    if mode == "frozen":
        yield from _without_timing(request)
        return
    files, asked = WinnerFiles(request.study_key), time.time()
    rejected = [] if mode == "retune" else [*_loaded(request), *filter(request.is_current, files.winners())]
    for winner in rejected:
        if winner.published:
            files.adopt(winner)
        yield request.live(winner.config), winner, "stored"
    while True:
        with files.locked():
            stored = [each for each in filter(request.is_current, files.winners()) if each not in rejected]
            fresh = [each for each in stored if mode != "retune" or each.published >= asked]
            if not fresh:
                found, trials = search(request, resume=mode != "retune")
                is_stale = any(
                    not request.still_holds(each) for each in files.winners() if each.holds_under(request.study_key)
                )
                winner = publish(
                    request.study_key, found, trials, replace=mode == "retune" or bool(rejected) or is_stale
                )
                break
        rejected.append(fresh[0])
        yield request.live(fresh[0].config), fresh[0], "stored"
    if winner is not found and request.live(winner.config) is not None:
        yield request.live(winner.config), winner, "stored"
    yield request.live(found.config), found, "searched"


def _loaded(request: Request) -> list[Winner]:
    found = [each for each in loaded_winners() if each.is_of(request.study_key) and request.live(each.config)]
    found = [each for each in found if request.still_holds(each, but_for=["constraint"])]
    return sorted(found, key=lambda winner: winner.space != request.config_set.digest)


def _without_timing(request: Request) -> Iterator[tuple[Any, Winner | None, str]]:
    study_key, files = request.study_key, WinnerFiles(request.study_key)
    stored = [each for each in files.winners() if request.still_holds(each, but_for=["constraint"])]
    stored.sort(key=lambda winner: not request.is_current(winner))
    for winner in [*_loaded(request), *stored]:
        yield request.live(winner.config), winner, "stored"
    others = [each for each in loaded_winners() if each.is_of_kernel(study_key)] + files.at_any_key()
    for winner in nearest_first(others, study_key.key):
        yield request.live(winner.config), winner, "guessed"
    for config in request.in_order():
        yield config, None, "guessed"


def _make_do(request: Request, key: Any) -> Any:
    """Launch without a search, and leave the key open for a later call to tune."""
    tuner, engine = request.tuner, request.engine
    choices = _Attempts(request, resets=key not in engine.fallbacks and not request.kwargs.get("warmup"))
    known = [(engine.fallbacks.get(key), None, "guessed")]
    for config, _, how in choices.of(itertools.chain(known, options(request, "frozen"))):
        with choices.attempt(config, is_last=how == "only"):
            launched = engine.launch(tuner, config, request.args, request.kwargs)
            if not request.kwargs.get("warmup"):
                engine.fallbacks[key] = config
            return launched
    raise choices.exhausted()


class _Attempts:
    """Goes through configs until one launches."""

    def __init__(self, request: Request, *, resets: bool) -> None:
        self._request, self._resets = request, resets
        self._errors: dict[Any, BaseException] = {}

    def of(self, choices: Iterable[tuple[Any, Winner | None, str]]) -> Iterator[tuple[Any, Winner | None, str]]:
        for config, winner, how in choices:
            if config is not None and (config not in self._errors or how == "searched"):
                yield config, winner, how

    @contextlib.contextmanager
    def attempt(self, config: Any, *, is_last: bool) -> Iterator[None]:
        request = self._request
        if self._resets and request.tuner.user_defined_pre_hook:
            request.tuner.pre_hook(request.arguments | config.all_kwargs(), reset_only=True)
        elif self._resets:
            request.zero_outputs()
        try:
            yield
        except DOES_NOT_FIT as error:
            if is_last:
                raise
            self._errors[config] = error

    def exhausted(self) -> TuningError:
        config, error = next(iter(self._errors.items()))
        name, count = self._request.engine.name, len(self._errors)
        return TuningError(f"none of {count} configs of {name} fits, such as {config}: {describe(error)}")


def announce(request: Request, key: Any, config: Any, winner: Winner | None, how: str) -> None:
    """Tell the installation and the sweep, if there is one, how a key was settled."""
    engine = request.engine
    if engine.on_choice is not None:
        engine.on_choice(engine, how)
    if winner is None:
        note_winner(TunedKernel(engine.name, plain_config(config.all_kwargs()), None, 0, False), (engine, key))
    else:
        note_winner(TunedKernel.of(winner, searched=how == "searched"), (engine, key))


def _report(request: Request, key: Any, config: Any, winner: Winner | None, how: str) -> None:
    tuner, engine = request.tuner, request.engine
    announce(request, key, config, winner, how)
    if how == "guessed":
        source = "the first config that fits" if winner is None else f"the winner for {dict(winner.key)}"
        warn_once(
            engine,
            f"SMARTTUNE_MODE is frozen, and {engine.name} has no stored winner for {dict(request.study_key.key)}: "
            f"it uses {source}. Further keys of this kernel are not reported.",
        )
    elif winner is not None:
        tuner.configs_timings = {config: [ms] * 3 for config, ms in live_timings(request, winner).items()}
        tell_listener(tuner, innermost(tuner.fn), key[0], searched=how == "searched")
    if how == "searched" and triton.knobs.autotuning.print:
        print(f"smarttune: {engine.name} with key {key[0]} took {tuner.bench_time:.2f} s; best: {config}")


def live_timings(request: Request, winner: Winner) -> dict[Any, float]:
    # A list keeps its own order. A space may have thousands of configs, of which few were tried.
    keys = [key for key in request.config_set.listed or winner.timings if key in winner.timings]
    configs = ((request.live(json.loads(key)), winner.timings[key]) for key in keys)
    found = {config: ms or math.inf for config, ms in configs if config is not None}
    return found | {request.live(winner.config): winner.ms}
