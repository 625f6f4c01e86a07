"""An implementation at one problem: its search, whether that can pay, and the launch of its winner."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from triton.runtime import Autotuner

from smarttune.api.implementation import Implementation, TritonImplementation
from smarttune.bench.machine import Machine
from smarttune.bench.output_rules import OutputRules
from smarttune.bench.tensors import Layout
from smarttune.core.config import digest
from smarttune.core.keys import StudyKey
from smarttune.core.naming import function_name
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.scheduler.deadlines import RETRY_FACTOR
from smarttune.search.compile_model import Prior
from smarttune.session.session import Job
from smarttune.store.past_searches import load_past_searches
from smarttune.store.paths import binaries_folder
from smarttune.triton_compat.cpu_launch import stand_in_launcher
from smarttune.tunables.call import Call
from smarttune.tunables.external import ExternalTunable
from smarttune.tunables.identity import describe_arguments
from smarttune.tunables.on_device import OtherWinner

# The default `compile_timeout` of a compiler that may take minutes.
SLOW_COMPILE_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Problem:
    arguments: Mapping[str, Any]
    layout: Layout
    machine: Machine
    rules: OutputRules
    settings: Settings
    # As the user gave it.
    compile_timeout: float | None

    def study_key(self, name: str, source: str, compiler: str) -> StudyKey:
        """A user's compiler never sees the arguments, so all shapes have one specialisation."""
        key, _, sizes = describe_arguments(self.arguments, (), self.layout)
        device = self.machine.name if self.machine.gpu else "the CPU"
        return StudyKey(name, source, device, compiler, self.settings.timer, key, "", sizes)


@dataclass(frozen=True)
class Contender:
    name: str
    job: Job
    resumes: bool
    # What the first binary is expected to cost: 0 if it is Triton's or compiled already, and None if nothing is known.
    entry_seconds: float | None
    # Makes the function that launches a winner, from its config and its binary.
    launcher: Callable[[Any, Any], Callable[..., Any]]

    @property
    def order(self) -> tuple[bool, float]:
        """The cheap come first, so that their time shows what the costly could save."""
        return self.job.backend.has_functions, math.inf if self.entry_seconds is None else self.entry_seconds

    def as_other_winner(self) -> OtherWinner:
        assert self.job.champion is not None
        return self.job.backend.as_other_winner(self.job.champion, self.name)


def enter(implementation: Implementation | TritonImplementation, problem: Problem) -> Contender:
    if isinstance(implementation, TritonImplementation):
        call = Call(
            implementation._kernel, (), implementation._kernel_arguments(problem.arguments), implementation._grid
        )
        job = Job.in_layout(call, implementation._config_set, problem.settings, problem.layout, problem.rules)
        launcher = functools.partial(_kernel_launcher, implementation, tuple(problem.arguments))
        return Contender(implementation.name, job, True, 0.0, launcher)
    return _enter_functions(implementation, problem)


def _enter_functions(implementation: Implementation, problem: Problem) -> Contender:
    name, version, machine = implementation.name, implementation._version, problem.machine
    compile_, load = implementation._compile, implementation._load
    built_by = digest(function_name(compile_, with_values=True), version, machine.gpu and machine.target.name)
    kept = None if version is None else binaries_folder(f"{name[:80]}-{built_by}")
    backend = ExternalTunable(
        name,
        (compile_, load),
        kept or implementation._own_folder.path / built_by,
        implementation._precision,
        problem.arguments,
        problem.layout,
        machine,
        problem.rules,
        problem.settings.timer,
    )
    study_key = problem.study_key(name, digest(built_by, function_name(load, with_values=True)), "its own compiler")
    seconds = _least_compile_seconds(study_key, implementation._compile_seconds)
    settings = replace(problem.settings, compile_timeout=problem.compile_timeout or SLOW_COMPILE_TIMEOUT)
    # Triton's prior knows nothing of this compiler. With no guess either, the first compilations are free to try.
    prior = Prior(math.log(seconds or 1e-3), ())
    job = Job(backend, study_key, implementation._config_set, settings, prior=prior, is_compiled=backend.is_compiled)
    entry_seconds = 0.0 if backend.has_binaries() else seconds
    return Contender(name, job, version is not None, entry_seconds, implementation._launcher)


def _least_compile_seconds(study_key: StudyKey, guess: float | None) -> float | None:
    """A measured time replaces the guess. A killed compilation can only raise it."""
    trials = [trial for each in load_past_searches(study_key) for trial in each.trials if not trial.cached]
    built = [trial.compile_s for trial in trials if trial.built and trial.compile_s]
    killed = [trial.compile_s or 0.0 for trial in trials if trial.status is Status.COMPILE_TIMEOUT]
    return min(built, default=max(guess or 0.0, RETRY_FACTOR * min(killed, default=0.0))) or None


def _kernel_launcher(
    implementation: TritonImplementation, names: tuple[str, ...], config: Any, binary: Any
) -> Callable[..., Any]:
    kernel = implementation._kernel
    while isinstance(kernel, Autotuner):
        kernel = kernel.fn
    run = stand_in_launcher(kernel) or kernel.run

    def launch(*values: Any) -> None:
        arguments = implementation._kernel_arguments(dict(zip(names, values, strict=True))) | config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(arguments)
        run(grid=implementation._grid, warmup=False, **arguments)

    return launch
