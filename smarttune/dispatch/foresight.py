"""In the fork of a look-ahead: what takes the place of launches and searches, and reports the builds that they need."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest import mock

import cloudpickle
import triton
from triton import JITFunction

from smarttune.core.libraries import import_in_thread
from smarttune.dispatch.expecting import Deferred, Expecting, topic_of
from smarttune.dispatch.guessing import Guesser
from smarttune.dispatch.lookup import Lookup, Pick
from smarttune.dispatch.searching import settings_of
from smarttune.engine.ahead import Expected
from smarttune.search.constants import RACERS
from smarttune.search.pruning import LONGEST_LIST, outliers
from smarttune.search.space import Point
from smarttune.triton_compat.compiler import Specialisation, Specialiser
from smarttune.triton_compat.functions import is_interpreted
from smarttune.triton_compat.sources import compilable_with_hash


class Foreseen(NamedTuple):
    """What the fork reports of one launch."""

    topic: Hashable
    builds: list[Expected]
    # None unless the launch will be searched. For a large space it has the initial design that the builds are of.
    design: Sequence[Point] | None = None


class Foresight:
    """The route of all launches, which runs none of them."""

    def __init__(self, pipe: Connection, expecting: Expecting) -> None:
        self._pipe = pipe
        self._expecting = expecting
        self._specialisers: dict[int, tuple[JITFunction, JITFunction, Specialiser]] = {}
        self._seen: dict[int, Specialisation] = {}
        # While a tuner's configs are gone through, the new launches so far.
        self._of_tuner: list[tuple[JITFunction, Specialisation]] | None = None
        self._compiled = mock.MagicMock()

    def launch(
        self, kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool
    ) -> Any:
        if is_interpreted(kernel) and self._of_tuner is None:
            return None  # Only a search compiles it.
        if id(kernel) not in self._specialisers:
            function = compilable_with_hash(kernel)
            specialiser = Specialiser(function, self._expecting.target, remembers=True)
            # The kernel is kept, so that no other gets its id.
            self._specialisers[id(kernel)] = kernel, function, specialiser
        _, function, specialiser = self._specialisers[id(kernel)]
        spec = specialiser.of_call(args, kwargs)
        if id(spec) not in self._seen:
            self._seen[id(spec)] = spec
            if self._of_tuner is not None:
                self._of_tuner.append((function, spec))
            else:
                self._report(function.__name__, [(function, spec)])
        return self._compiled

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def config_for(self, lookup: Lookup, launch: Callable[[triton.Config], object]) -> triton.Config:
        """The config for a new key. If the real call will search, all that it is sure to try are launched first."""
        topic: Hashable = lookup.name
        # A look-up may need values, or a GPU.
        with contextlib.suppress(Exception):
            topic = topic_of(lookup)
            return next(_picks_without_search(lookup)).config
        points, is_whole = _first_points(lookup)
        configs = [lookup.live(lookup.config_set.space.config(point)) for point in points]
        outer, self._of_tuner = self._of_tuner, []
        working = []
        for config in configs:
            with contextlib.suppress(Exception):
                launch(config)
                working.append(config)
        launches, self._of_tuner = self._of_tuner, outer
        is_list = is_whole and lookup.config_set.space.is_list
        may_drop = is_list and lookup.effort != "thorough" and lookup.options.policy == "bayesian"
        deferred = _all_but_racers if lookup.mode.name == "background" else outliers if may_drop else None
        self._report(topic, launches, () if is_whole else points, deferred)
        return next(iter(working or configs))

    def _report(
        self,
        topic: Hashable,
        launches: list[tuple[JITFunction, Specialisation]],
        design: Sequence[Point] | None = None,
        deferred: Deferred = None,
    ) -> None:
        # A kernel that cannot be sent to a worker gets its error from the real call.
        with contextlib.suppress(Exception):
            builds = self._expecting.builds(launches, deferred)
            self._pipe.send_bytes(cloudpickle.dumps(Foreseen(topic, builds, design)))


def _picks_without_search(lookup: Lookup) -> Iterator[Pick]:
    guesser = Guesser()
    if not lookup.mode.may_time:
        return lookup.picks("frozen", guesser.picks)
    if lookup.mode.name == "background":
        return lookup.picks("tune", lambda *_: guesser.hurried_picks(lookup))
    return lookup.picks(lookup.mode.name, lambda *_: iter(()))


def _all_but_racers(seconds: Sequence[float]) -> list[bool]:
    """In background mode, a caller waits only for the cheapest few configs."""
    racers = sorted(range(len(seconds)), key=seconds.__getitem__)[:RACERS]
    return [at not in racers for at in range(len(seconds))]


def _first_points(lookup: Lookup) -> tuple[list[Point], bool]:
    """The configs to compile for a search, and whether they are all of its space.

    A search of a few dozen configs tries most of them, in rounds. Compiling all of them at once takes less time.
    """
    space = lookup.config_set.space
    is_limited = lookup.options.limits.get("max_trials") is not None
    is_small = space.size <= LONGEST_LIST and not is_limited
    if space.points is not None and (is_small or lookup.options.policy == "exhaustive"):
        return list(space.points), True
    import_in_thread("smarttune.search.search")
    from smarttune.search.search import first_points

    settings = settings_of(lookup)
    points = first_points(space, settings)
    return points, len(points) == space.size
