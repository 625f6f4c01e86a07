"""Searching the kernels that `torch.compile` generates, where Inductor would run its coordinate descent.

A model has dozens of such kernels, and Inductor's own configs are mostly near the best. So a search starts with those
and the first one's neighbours, which are compiled before the kernel's first launch. It goes further only while it
gains. A graph's first run takes a snapshot of each launch, and its searches run together when that run ends.
"""

import contextlib
import functools
import math
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from smarttune.bench.machine import Machine
from smarttune.bench.own_kernels import own_builds
from smarttune.bench.sandbox import Snapshot
from smarttune.bench.tensors import Layout
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.kernel import KernelCall
from smarttune.calls.on_device import timing_role_on
from smarttune.core.backend import Failure, Needs, Task
from smarttune.core.checks import Checks
from smarttune.core.config import Config, config_key
from smarttune.core.errors import SettingError, describe
from smarttune.core.host import Environment
from smarttune.core.modes import read_effort
from smarttune.core.settings import Settings, default_workers, resolve_settings, snapshot_cap
from smarttune.engine.ahead import Expected
from smarttune.engine.group import MAX_SEARCHES
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import SESSION
from smarttune.integrations.inductor_hooks import (
    Descent,
    GeneratedKernel,
    around_graphs,
    before_compiling,
    before_timing_splits,
    in_place_of_descent,
)
from smarttune.integrations.takeover import Takeover
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants
from smarttune.search.features import steps_from
from smarttune.search.space import Space
from smarttune.torch_compat.state import unobserved
from smarttune.triton_compat.compile_worker import COMPILER, ShippedKernel
from smarttune.triton_compat.compiler import Specialisation

# A block size or the number of warps may be doubled or halved so many times.
STEPS = 4
# A build ahead of need is given up after so long. Attention's backward pass takes several seconds.
AHEAD_SECONDS = 20.0
# A kernel with at most so many elements takes about as long as an empty one, whatever its config.
TOO_SMALL = 4096
# A search goes beyond its first configs only for a kernel that takes as long in so many steps as a compilation does.
# Later rounds gain a few percent at most, so they then repay their time within some ten thousand steps.
STEPS_PER_COMPILATION = 1000
# The baseline and so many others are timed again.
TOP_K = 2
CONSTANTS = replace(
    DEFAULT_CONSTANTS,
    always_exhaustive=0,
    exhaustive_per_worker=0,
    # Inductor's output is the reference, so no initial design is needed for a vote.
    initial_design=0,
    # Only a gain of 3% is worth another round of compilations, and at the end only neighbours are waited for.
    progress=0.03,
    tie=0.03,
    patience_per_parameter=3,
    longest_patience=1.0,
    cached_weight=1.0,
    worth_finishing=1.0,
    finalist_improvement=1.0,
    max_deadline_factor=5.0,
)


def space_of(kernel: GeneratedKernel) -> Space:
    near = kernel.values(STEPS)
    values = {name: sorted({*near[name], *(each[name] for each in kernel.alternatives)}) for name in near}
    return Space.of_values(values, kernel.allows).with_baseline(kernel.baseline)


def neighbours_of(space: Space, config: Config) -> list[Config]:
    point = space.point(config)
    return [] if point is None else list(map(space.config, steps_from(space, point)))


def first_configs(kernel: GeneratedKernel, space: Space) -> list[Config]:
    """Inductor's configs, and the neighbours of its first."""
    configs = [kernel.baseline, *kernel.alternatives, *neighbours_of(space, kernel.baseline)]
    return list({config_key(config): config for config in configs}.values())


def short_search(first: Sequence[Config]) -> SearchConstants:
    """For a search that starts near the best. It waits for all those configs, and queues up no guesses meanwhile."""
    return replace(CONSTANTS, most_in_flight=len(first), min_patience=len(first))


def short_settings(launches: int, top_k: int) -> Settings:
    """For a kernel that a step launches so often. A thorough search does not weigh its time against the gain."""
    if read_effort(None) == "thorough":
        return resolve_settings()
    return resolve_settings(expected_calls=launches * STEPS_PER_COMPILATION, top_k=top_k)


def is_too_small(kernel: GeneratedKernel) -> bool:
    return bool(kernel.size_hints) and math.prod(kernel.size_hints) <= TOO_SMALL


class InductorCall(KernelCall):
    """One launch of one of Inductor's kernels. It is compiled as Inductor would compile it."""

    # A launch that already works is not worth the risk of trials on the model's own tensors.
    may_run_in_caller = False

    def __init__(
        self,
        kernel: GeneratedKernel,
        args: Sequence[Any],
        space: Space,
        first: Sequence[Config],
        timer: str,
        checks: Checks,
    ) -> None:
        """The `first` configs are tried whatever they cost, and have mostly been compiled ahead."""
        arguments = kernel.fixed_arguments(args)
        grid = functools.partial(kernel.grid, args)
        super().__init__(kernel.function, (), arguments, grid, ConfigSet(space, {}), timer=timer, checks=checks)
        self.name = kernel.name
        self._generated = kernel
        self._first = set(map(config_key, first))

    def is_compiled(self, config: Config) -> bool:
        return config_key(config) in self._first

    def specialise(self, arguments: Mapping[str, Any]) -> Specialisation:
        return self._generated.specialise(arguments)

    def builds(self, config: Config) -> Needs | Failure:
        """Inductor launches without Triton's launcher, or has built it for its own config already."""
        needs = super().builds(config)
        return needs if isinstance(needs, Failure) else replace(needs, launchers=())


def installed(takeover: Takeover) -> contextlib.AbstractContextManager[None]:
    """Entering it raises `UnsupportedError` if this torch lacks the hook."""
    return in_place_of_descent(InductorTuner(takeover))


def starting_workers_early(_: Takeover) -> contextlib.AbstractContextManager[None]:
    return before_compiling(start_workers)


def compiling_splits_together(_: Takeover) -> contextlib.AbstractContextManager[None]:
    return before_timing_splits(compile_own_configs)


def tuning_graphs_together(_: Takeover) -> contextlib.AbstractContextManager[None]:
    return around_graphs(_graph.running)


def start_workers() -> None:
    """The workers take over a second to start, and Inductor takes longer than that to generate a model's kernels."""
    # The search meets the same trouble, and reports it.
    with contextlib.suppress(Exception):
        if SESSION.mode_of().may_time:
            SESSION.engine.start_early(COMPILER)
            SESSION.engine.start_early(timing_role_on(Machine.default()))
            _compile_own_kernels(Machine.default())


@functools.cache
def _compile_own_kernels(machine: Machine) -> None:
    if machine.gpu is not None:
        SESSION.ahead.add("own kernels", map(Expected, own_builds(machine.target)), COMPILER, default_workers())


def compile_ahead(kernel: GeneratedKernel, configs: Iterable[Config]) -> None:
    """Its search cancels these builds by the id of the kernel's function."""
    # The search meets the same trouble, and reports it.
    with contextlib.suppress(Exception):
        settings = resolve_settings()
        if SESSION.mode_of().may_time and settings.overlap:
            expected = [Expected(task, limit=AHEAD_SECONDS) for task in _builds_of(kernel, configs)]
            SESSION.ahead.add(id(kernel.function), expected, COMPILER, settings.workers)
            SESSION.engine.start_early(timing_role_on(Machine.default()))


def compile_own_configs(kernels: Sequence[GeneratedKernel]) -> None:
    """Inductor then finds their binaries in Triton's cache."""
    if SESSION.mode_of().may_time:
        tasks = [task for each in kernels for task in _builds_of(each, [each.baseline, *each.alternatives])]
        SESSION.engine.build_all(COMPILER, tasks)


def _builds_of(kernel: GeneratedKernel, configs: Iterable[Config]) -> list[Task]:
    shipped = ShippedKernel(kernel.function, Machine.default().target, Environment.capture())
    return [shipped.task(kernel.specialise(config)) for config in configs]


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

    def foresee(self, kernel: GeneratedKernel) -> None:
        if kernel.baseline and not is_too_small(kernel):
            compile_ahead(kernel, first_configs(kernel, space_of(kernel)))

    def _search(self, descent: Descent, kernel: GeneratedKernel, args: Sequence[Any]) -> Generator[None, None, None]:
        with self._leaving_on_error(descent), contextlib.ExitStack() as stack:
            stack.callback(SESSION.ahead.cancel, id(kernel.function))
            settings = replace(short_settings(1 + _graph.launches[descent.id], TOP_K), needs_baseline=True)
            space = space_of(kernel)
            first = first_configs(kernel, space)
            call = InductorCall(kernel, args, space, first, settings.timer, self._takeover.checks_of(kernel.name))
            # Inductor's cache keeps the winner, so the search stores nothing.
            options = SearchOptions(first=first, constants=short_search(first), past_searches=())
            job = SESSION.submit(call.prepared(), settings, options)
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
