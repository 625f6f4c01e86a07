"""What the searches of all of Inductor's kernels share: their calls, their options, and compiling ahead."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from smarttune.bench.machine import Machine
from smarttune.bench.own_kernels import own_builds
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.kernel import KernelCall
from smarttune.calls.on_device import timing_role_on
from smarttune.core.backend import Failure, Needs, Task
from smarttune.core.checks import Checks
from smarttune.core.config import Config
from smarttune.core.host import Environment
from smarttune.core.settings import Settings, default_workers, resolve_settings
from smarttune.core.trial import Trial
from smarttune.engine.ahead import Expected
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import SESSION
from smarttune.integrations.ahead_hooks import use_inductors_tools
from smarttune.integrations.inductor_hooks import GeneratedKernel
from smarttune.search.space import Space
from smarttune.triton_compat.compile_worker import COMPILER, ShippedKernel
from smarttune.triton_compat.compiler import Specialisation

# A build ahead of need is given up after so long. Attention's backward pass takes several seconds.
AHEAD_SECONDS = 20.0


class InductorCall(KernelCall):
    """One launch of one of Inductor's kernels. It is compiled as Inductor would compile it."""

    # A launch that already works is not worth the risk of trials on the model's own tensors.
    may_run_in_caller = False
    # A config that does not compile is no mistake of the user's.
    is_users_space = False

    def __init__(self, kernel: GeneratedKernel, args: Sequence[Any], space: Space, timer: str, checks: Checks) -> None:
        arguments = kernel.fixed_arguments(args)
        grid = functools.partial(kernel.grid, args)
        super().__init__(kernel.function, (), arguments, grid, ConfigSet(space, {}), timer=timer, checks=checks)
        self.name = kernel.name
        self._generated = kernel

    def specialise(self, arguments: Mapping[str, Any]) -> Specialisation:
        return self._generated.specialise(arguments)

    def builds(self, config: Config) -> Needs | Failure:
        """Inductor launches without Triton's launcher, or has built it for its own config already."""
        needs = super().builds(config)
        return needs if isinstance(needs, Failure) else replace(needs, launchers=())


def search_from(
    first: Sequence[Config], goes_on: Callable[[Trial], bool], *, is_thorough: bool, top_k: int = 1
) -> tuple[Settings, SearchOptions]:
    """Hill climbing from the `first` configs, or a thorough search of the whole space."""
    settings = resolve_settings(effort="thorough" if is_thorough else None)
    if settings.effort == "thorough":
        return settings, SearchOptions(first=first)
    return replace(settings, top_k=top_k), SearchOptions(first=first, climbs_on=goes_on)


def start_workers() -> None:
    """The workers take over a second to start, and Inductor takes longer than that to generate a model's kernels."""
    # The search meets the same trouble, and reports it.
    with contextlib.suppress(Exception):
        if SESSION.mode_of().may_time:
            use_inductors_tools()
            SESSION.engine.start_early(COMPILER)
            SESSION.engine.start_early(timing_role_on(Machine.default()))
            _compile_own_kernels(Machine.default())


@functools.cache
def _compile_own_kernels(machine: Machine) -> None:
    if machine.gpu is not None:
        SESSION.ahead.add("own kernels", map(Expected, own_builds(machine.target)), COMPILER, default_workers())


def compile_ahead(kernel: GeneratedKernel, configs: Sequence[Config], later: Sequence[Config] = ()) -> None:
    """The `later` ones wait for all other kernels' `configs`. `stop_compiling_ahead` cancels both."""
    # The search meets the same trouble, and reports it.
    with contextlib.suppress(Exception):
        settings = resolve_settings()
        if SESSION.mode_of().may_time and settings.overlap:
            tasks = enumerate(builds_of(kernel, [*configs, *later]))
            expected = [Expected(task, limit=AHEAD_SECONDS, is_deferred=at >= len(configs)) for at, task in tasks]
            SESSION.ahead.add(id(kernel.function), expected, COMPILER, settings.workers)
            SESSION.engine.start_early(timing_role_on(Machine.default()))


def stop_compiling_ahead(kernel: GeneratedKernel) -> None:
    SESSION.ahead.cancel(id(kernel.function))


def builds_of(kernel: GeneratedKernel, configs: Iterable[Config]) -> list[Task]:
    shipped = ShippedKernel(kernel.function, Machine.default().target, Environment.capture())
    return [shipped.task(kernel.specialise(config)) for config in configs]
