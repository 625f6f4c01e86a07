"""Searching the kernels that `torch.compile` generates, where Inductor would run its coordinate descent.

A model has dozens of such kernels, and Inductor's own config is mostly near the best. So a search starts with that
config's neighbours, which are compiled before the kernel's first launch, and it goes further only while it gains.
"""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import triton

from smarttune.bench.machine import Machine
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.kernel import KernelCall
from smarttune.calls.on_device import timing_role_on
from smarttune.core.backend import Failure, Needs, Task
from smarttune.core.checks import Checks
from smarttune.core.config import Config, config_key
from smarttune.core.errors import SettingError, describe, warn_or_log
from smarttune.core.host import Environment
from smarttune.core.settings import resolve_settings
from smarttune.engine.ahead import Expected
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import SESSION
from smarttune.integrations.inductor_hooks import GeneratedKernel, Opener, before_generating, in_place_of_descent
from smarttune.integrations.takeover import Takeover, Untimed
from smarttune.search.constants import DEFAULT_CONSTANTS
from smarttune.search.features import steps_from
from smarttune.search.space import Space
from smarttune.triton_compat.compile_worker import COMPILER, ShippedKernel
from smarttune.triton_compat.compiler import Specialisation

# A block size or the number of warps may be doubled or halved so many times.
STEPS = 4
# So many configs of a kernel are compiled ahead, which is about one for each worker of a usual host.
MAX_AHEAD = 16
# A kernel with at most so many elements takes about as long as an empty one, whatever its config.
TOO_SMALL = 4096
# Beyond the neighbours, a config must repay its compile time within so many launches.
EXPECTED_CALLS = 30_000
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
    min_patience=3,
    patience_per_parameter=3,
    longest_patience=1.0,
    cached_weight=1.0,
    worth_finishing=1.0,
    finalist_improvement=1.0,
    max_deadline_factor=5.0,
)


def space_of(kernel: GeneratedKernel) -> Space:
    return Space.of_values(kernel.values(STEPS), kernel.allows).with_baseline(kernel.baseline)


def neighbours_of_baseline(space: Space) -> list[Config]:
    assert space.baseline is not None
    return list(map(space.config, steps_from(space, space.baseline)))


def is_too_small(kernel: GeneratedKernel) -> bool:
    return bool(kernel.size_hints) and math.prod(kernel.size_hints) <= TOO_SMALL


class GeneratedCall(KernelCall):
    """One launch of a generated kernel. It is compiled as Inductor would compile it."""

    # A launch that already works is not worth the risk of trials on the model's own tensors.
    may_run_in_caller = False

    def __init__(self, kernel: GeneratedKernel, args: Sequence[Any], timer: str, checks: Checks) -> None:
        space = space_of(kernel)
        arguments = kernel.fixed_arguments(args)
        grid = functools.partial(kernel.grid, args)
        super().__init__(kernel.function, (), arguments, grid, ConfigSet(space, {}), timer=timer, checks=checks)
        self.name = kernel.name
        self.neighbours = neighbours_of_baseline(space)
        self._generated = kernel
        self._compiled_ahead = set(map(config_key, self.neighbours))

    def specialise(self, arguments: Mapping[str, Any]) -> Specialisation:
        return self._generated.specialise(arguments)

    def builds(self, config: Config) -> Needs | Failure:
        """Inductor launches without Triton's launcher, or has built it for its own config already."""
        needs = super().builds(config)
        return needs if isinstance(needs, Failure) else replace(needs, launchers=())

    def is_compiled(self, config: Config) -> bool:
        return config_key(config) in self._compiled_ahead


def installed(takeover: Takeover) -> contextlib.AbstractContextManager[None]:
    """Entering it raises `UnsupportedError` if this torch lacks the hook."""
    tuner = InductorTuner(takeover)
    return in_place_of_descent(tuner.tune, tuner.compile_ahead)


def starting_workers_early(_: Takeover) -> contextlib.AbstractContextManager[None]:
    """The workers take over a second to start, and Inductor takes longer than that to generate a model's kernels."""

    def start() -> None:
        # The search meets the same trouble, and reports it.
        with contextlib.suppress(Exception):
            if SESSION.mode_of().may_time:
                SESSION.engine.start_early(COMPILER)
                SESSION.engine.start_early(timing_role_on(Machine.default()))

    return before_generating(start)


class InductorTuner:
    """The tuner of generated kernels, for one installation."""

    def __init__(self, takeover: Takeover) -> None:
        self._takeover = takeover

    def tune(self, name: str, open_kernel: Opener, args: Sequence[Any]) -> triton.Config | None:
        if not SESSION.mode_of().may_time:
            raise Untimed
        try:
            kernel = open_kernel()
            SESSION.ahead.cancel(id(kernel.function))
            is_worth_it = kernel.baseline and not is_too_small(kernel)
            return kernel.as_own(self._search(kernel, args) if is_worth_it else kernel.baseline)
        except SettingError:
            raise
        except Exception as error:
            self._takeover.left.append(name)
            if len(self._takeover.left) == 1:
                warn_or_log(
                    f"{name} is left to Inductor's own tuner, as further such kernels will be: {describe(error)}"
                )
            return None

    def _search(self, kernel: GeneratedKernel, args: Sequence[Any]) -> Config:
        began = time.perf_counter()
        settings = replace(resolve_settings(expected_calls=EXPECTED_CALLS, top_k=TOP_K), needs_baseline=True)
        call = GeneratedCall(kernel, args, settings.timer, self._takeover.checks_of(kernel.name)).prepared()
        # Inductor's cache keeps the winner, so the search stores nothing.
        options = SearchOptions(began=began, past_searches=(), first=call.neighbours, constants=CONSTANTS)
        outcome = SESSION.submit(call, settings, options).result()
        return self._takeover.keep(call, outcome, "Inductor has no winner for it")

    def compile_ahead(self, openers: Sequence[Opener]) -> None:
        # The search meets the same trouble, and reports it.
        with contextlib.suppress(Exception):
            settings = resolve_settings()
            if not (SESSION.mode_of().may_time and settings.overlap):
                return
            kernels = [open_kernel() for open_kernel in openers]
            if not is_too_small(kernels[0]):
                expected = map(Expected, _tasks_ahead(kernels))
                SESSION.ahead.add(id(kernels[0].function), expected, COMPILER, settings.workers)
                SESSION.engine.start_early(timing_role_on(Machine.default()))


def _tasks_ahead(kernels: Sequence[GeneratedKernel]) -> list[Task]:
    """`kernels` is one kernel, seen from each config that Inductor may yet pick. Their neighbours take turns."""
    first = kernels[0]
    machine = Machine.default()
    environment = Environment.capture()
    in_turns = itertools.chain(*itertools.zip_longest(*(neighbours_of_baseline(space_of(each)) for each in kernels)))
    known = [kernel.baseline for kernel in kernels]
    configs = {config_key(config): config for config in in_turns if config and config not in known}
    shipped = ShippedKernel(first.function, machine.target, environment)
    return [shipped.task(first.specialise(config)) for config in list(configs.values())[:MAX_AHEAD]]
