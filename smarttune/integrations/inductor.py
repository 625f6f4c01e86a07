"""Searching the kernels that `torch.compile` generates, where Inductor would run its coordinate descent.

A model has dozens of such kernels, and Inductor's own configs are mostly near the best. So a search starts with those
and the first one's neighbours, which are compiled before the kernel's first launch. It climbs on only while it
gains. A graph's first run takes a snapshot of each launch, and its searches run together when that run ends.
"""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from smarttune.bench.machine import Machine
from smarttune.bench.sandbox import Snapshot
from smarttune.bench.tensors import Layout
from smarttune.core.config import Config
from smarttune.core.errors import SettingError, describe
from smarttune.core.settings import snapshot_cap
from smarttune.engine.group import MAX_SEARCHES
from smarttune.engine.session import SESSION
from smarttune.integrations.ahead_hooks import after_generating, before_compiling, before_timing_splits
from smarttune.integrations.inductor_hooks import Descent, GeneratedKernel, around_graphs, in_place_of_descent
from smarttune.integrations.inductor_search import (
    InductorCall,
    builds_of,
    compile_ahead,
    search_from,
    start_workers,
    stop_compiling_ahead,
)
from smarttune.integrations.takeover import Takeover
from smarttune.search.features import steps_from
from smarttune.search.space import Space
from smarttune.torch_compat.state import unobserved
from smarttune.triton_compat.compile_worker import COMPILER

# A block size or the number of warps may be doubled or halved so many times.
STEPS = 4
# A kernel with at most so many elements takes about as long as an empty one, whatever its config.
TOO_SMALL = 4096
# A kernel gets more than one round if a run of its graph spends so long in it. A round takes about half a second, and
# gains a few percent at most.
CLIMBING_MS = 0.05


def space_of(kernel: GeneratedKernel) -> Space:
    near = kernel.values(STEPS)
    values = {name: sorted({*near[name], *(each[name] for each in kernel.own_configs)}) for name in near}
    return Space.of_values(values, kernel.allows).with_baseline(kernel.baseline)


def neighbours_of_baseline(space: Space) -> list[Config]:
    return [] if space.baseline is None else list(map(space.config, steps_from(space, space.baseline)))


def is_too_small(kernel: GeneratedKernel) -> bool:
    return bool(kernel.size_hints) and math.prod(kernel.size_hints) <= TOO_SMALL


class _GeneratedCall(InductorCall):
    trusts_baseline = True


def installed(takeover: Takeover) -> contextlib.AbstractContextManager[None]:
    """Entering it raises `UnsupportedError` if this torch lacks the hook."""
    return in_place_of_descent(InductorTuner(takeover))


def starting_workers_early(_: Takeover) -> contextlib.AbstractContextManager[None]:
    return before_compiling(start_workers)


def compiling_ahead(_: Takeover) -> contextlib.AbstractContextManager[None]:
    return after_generating(_foresee, lambda: SESSION.mode_of().may_time)


def compiling_splits_together(_: Takeover) -> contextlib.AbstractContextManager[None]:
    return before_timing_splits(compile_own_configs)


def tuning_graphs_together(_: Takeover) -> contextlib.AbstractContextManager[None]:
    return around_graphs(_graph.running)


def compile_own_configs(kernels: Sequence[GeneratedKernel]) -> None:
    """Inductor then finds their binaries in Triton's cache."""
    if SESSION.mode_of().may_time:
        SESSION.engine.build_all(COMPILER, [task for each in kernels for task in builds_of(each, each.own_configs)])


def _foresee(kernel: GeneratedKernel) -> None:
    """Inductor would compile a kernel's configs one after another, so the workers take those too."""
    is_searched = kernel.will_descend and kernel.baseline and not is_too_small(kernel)
    compile_ahead(kernel, kernel.own_configs, neighbours_of_baseline(space_of(kernel)) if is_searched else ())


class _Graph(threading.local):
    """The searches that the compiled graph which this thread is running has put off until its end."""

    def __init__(self) -> None:
        self.depth = 0
        # By the id of its autotuner, each kernel's search and the bytes of its snapshot.
        self.searches: dict[int, tuple[Generator[None, None, None], int]] = {}
        # How often each has been launched again since.
        self.launches: Counter[int] = Counter()

    def running(self, run: Callable[[], Any]) -> Any:
        self.depth += 1
        try:
            answer = run()
        except BaseException:
            self.searches.clear()
            raise
        finally:
            self.depth -= 1
        if self.searches:
            self.finish()
        return answer

    def finish(self) -> None:
        """The first step of each search starts its job, and the second waits for it."""
        searches = [search for search, _ in self.searches.values()]
        self.searches.clear()
        with unobserved():
            for search in searches * 2:
                next(search, None)
        self.launches.clear()


_graph = _Graph()


class InductorTuner:
    """The tuner of generated kernels, for one installation."""

    def __init__(self, takeover: Takeover) -> None:
        self._takeover = takeover

    def may_time(self) -> bool:
        return SESSION.mode_of().may_time

    def tune(self, descent: Descent, args: Sequence[Any]) -> None:
        if descent.id in _graph.searches:
            _graph.launches[descent.id] += 1
            # The graph's later layers may need the memory that the snapshots hold.
            if Machine.default().is_crowded():
                _graph.finish()
            return
        with self._leaving_on_error(descent):
            kernel = descent.open()
            if not kernel.baseline or is_too_small(kernel):
                descent.settle(kernel.as_own(kernel.baseline))
                return
            snapshot, size = _snapshot_of(args)
            _graph.searches[descent.id] = self._search(descent, kernel, snapshot or args), size
            if snapshot is None:
                _graph.finish()

    def _search(self, descent: Descent, kernel: GeneratedKernel, args: Sequence[Any]) -> Generator[None, None, None]:
        with self._leaving_on_error(descent), contextlib.ExitStack() as stack:
            stack.callback(stop_compiling_ahead, kernel)
            space = space_of(kernel)
            launches = 1 + _graph.launches[descent.id]
            settings, options = search_from(
                [*kernel.own_configs, *neighbours_of_baseline(space)],
                lambda best: launches * (best.ms or 0.0) >= CLIMBING_MS,
                is_thorough=kernel.is_thorough,
            )
            call = _GeneratedCall(kernel, args, space, settings.timer, self._takeover.checks_of(kernel.name)).prepared()
            # Inductor's cache keeps the winner, so the search stores nothing.
            job = SESSION.submit(call, replace(settings, needs_baseline=True), replace(options, past_searches=()))
            yield
            descent.settle(kernel.as_own(self._takeover.keep(call, job.result(), "Inductor has no winner for it")))

    @contextlib.contextmanager
    def _leaving_on_error(self, descent: Descent) -> Iterator[None]:
        try:
            yield
        except SettingError:
            raise
        except Exception as error:
            descent.leave()
            message = f"{descent.name} is left to Inductor's own tuner, as further such kernels will be"
            self._takeover.leave(descent.name, f"{message}: {describe(error)}", "generated")


def _snapshot_of(args: Sequence[Any]) -> tuple[list[Any] | None, int]:
    """Copies of a launch's arguments and their bytes, if its search can wait for the end of the graph."""
    arguments = {str(place): value for place, value in enumerate(args)}
    layout = Layout(arguments, reads_tables=False)
    machine = Machine.of(layout.device)
    size = sum(block.size for block in layout.blocks)
    cap = snapshot_cap(machine.memory_bytes)
    if len(_graph.searches) >= MAX_SEARCHES or sum(held for _, held in _graph.searches.values()) + size > cap:
        _graph.finish()
    # The graph must not run out of memory for it, and the timing worker needs two further copies.
    if not _graph.depth or size > cap or machine.is_crowded() or machine.lack_of_room(3 * size):
        return None, 0
    with unobserved():
        return list(Snapshot(layout, arguments).arguments.values()), size
