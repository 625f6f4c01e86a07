"""Serving a subclass of `Autotuner` that has its own `run`, and asks for one config's time after another."""

import contextlib
import math
from typing import Any

from smarttune.core.errors import EmptyLaunch
from smarttune.core.settings import read_mode
from smarttune.dispatch.dispatcher import Engine
from smarttune.dispatch.first_call import announce, can_search, live_timings, options
from smarttune.dispatch.request import Request
from smarttune.session.session import is_searching
from smarttune.store.winners import Winner
from smarttune.workers.pool import POOL


def answer(tuner: Any, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any], config: Any) -> list[float]:
    """The first question settles the whole list. The answers rank its winner first, and nothing is launched."""
    engine.launcher(tuner)
    key = engine.keys.quick(args, kwargs)
    # Inside a search, this thread holds the GPU, for which the key's holder may be waiting.
    with contextlib.nullcontext() if is_searching() else POOL.turn((engine, key)):
        known = engine.answers.get(key)
        if known is None or config in known[1]:
            # A config that is asked for again starts a new round, perhaps on a list that was pruned otherwise.
            request = Request(tuner, engine, args, kwargs)
            try:
                best, winner, how = _first(request, read_mode() if can_search(request) else "frozen")
            except EmptyLaunch:
                best, winner, how = _first(request, "frozen")
            times = {} if winner is None else live_timings(request, winner)
            least = times.get(best, 0.0)
            ranked = {each: max(ms, math.nextafter(least, math.inf)) for each, ms in times.items()} | {best: least}
            known = engine.answers[key] = ranked, set()
            announce(request, key, best, winner, how)
        known[1].add(config)
        return [known[0].get(config, math.inf)] * 3


def _first(request: Request, mode: str) -> tuple[Any, Winner | None, str]:
    return next(choice for choice in options(request, mode) if choice[0] is not None)
