"""Turning each of `choose`'s implementations into a call, and its winner into a launch."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import triton
from triton.runtime import Autotuner

from smarttune.api.implementation import Implementation, TritonImplementation
from smarttune.calls.external import ExternalCall, Toolchain
from smarttune.calls.external_worker import compile_into
from smarttune.calls.identity import describe_arguments
from smarttune.calls.kernel import KernelCall
from smarttune.calls.on_device import DeviceCall, Inputs
from smarttune.core.backend import Binary
from smarttune.core.config import Config, digest
from smarttune.core.fingerprints import name_with_data
from smarttune.core.keys import StudyKey
from smarttune.core.modes import CHECK, read_mode
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.engine.session import SESSION
from smarttune.search.compile_model import Prior
from smarttune.search.constants import DEFAULT_CONSTANTS
from smarttune.store.binaries import Binaries, kept_binaries
from smarttune.store.store import load_past_searches
from smarttune.triton_compat.cpu_launch import stand_in_launcher


@dataclass
class Contender:
    """An implementation on one set of inputs, ready to be searched."""

    name: str
    call: DeviceCall
    settings: Settings
    resumes: bool
    # What the first binary is expected to cost: 0 if it is Triton's or compiled already, and None if nothing is known.
    entry_seconds: float | None
    # Makes the function that launches a winner, from its config and its binary.
    launcher: Callable[[Any, Binary], Callable[..., Any]]
    # Gives a config's binary during `sweep --check`. A Triton kernel's launch needs none.
    binary_without_worker: Callable[[Any], Binary] = lambda config: Binary({}, "", {}, None, "")

    @property
    def order(self) -> tuple[bool, float]:
        """Those that compile quickly come first. Their time then shows how much a slower compiler could save."""
        return self.call.has_functions, math.inf if self.entry_seconds is None else self.entry_seconds


def study_key_for(inputs: Inputs, name: str, source: str, compiler: str) -> StudyKey:
    """A user's compiler never sees the arguments, so all shapes have one specialisation."""
    key, _, sizes = describe_arguments(inputs.arguments, (), inputs.layout.as_address)
    device = inputs.machine.name if inputs.machine.gpu else "the CPU"
    architecture = inputs.machine.target.name if inputs.machine.gpu else ""
    return StudyKey(name, source, device, compiler, inputs.timer, key, "", sizes, architecture=architecture)


def identify_choice(contenders: Iterable[Contender], inputs: Inputs) -> tuple[StudyKey, str]:
    """The key of the overall winner, and the digest of all configs that it is chosen from."""
    calls = {each.name: each.call for each in sorted(contenders, key=lambda each: each.name)}
    sources = digest([(each.study_key.source, each.study_key.compiler) for each in calls.values()])
    key = study_key_for(inputs, " or ".join(calls), sources, "several compilers")
    return key, digest([each.config_set.digest for each in calls.values()])


def kernel_contender(kernel: TritonImplementation, inputs: Inputs, settings: Settings) -> Contender:
    arguments = kernel.kernel_arguments(inputs.arguments)
    call = KernelCall(kernel.kernel, (), arguments, kernel.grid, kernel.config_set)
    call.load(inputs)
    launcher = functools.partial(_kernel_launcher, kernel, tuple(inputs.arguments))
    return Contender(kernel.name, call, settings, True, 0.0, launcher)


def external_contender(implementation: Implementation, inputs: Inputs, settings: Settings) -> Contender:
    name = implementation.name
    version = implementation.version
    machine = inputs.machine
    compile_ = implementation.compile
    load = implementation.load
    built_by = digest(name_with_data(compile_), version, machine.gpu and machine.target.name)
    may_write = read_mode() != CHECK
    kept = None if version is None else kept_binaries(name, built_by, may_write=may_write)
    writable = (kept if may_write else None) or Binaries(implementation.own_folder.path / built_by)
    tools = Toolchain(compile_, load, writable, implementation.precision)
    key = study_key_for(inputs, name, digest(built_by, name_with_data(load)), "its own compiler")
    call = ExternalCall(key, implementation.config_set, inputs, tools)
    seconds = _min_compile_seconds(key, implementation.compile_seconds)
    # Triton's prior knows nothing of this compiler. With no guess either, the first compilations are free to try.
    call.prior = Prior(math.log(seconds or 1e-3), ())
    entry_seconds = 0.0 if call.has_binaries() else seconds
    binary = functools.partial(_binary_without_worker, tools, kept)
    return Contender(name, call, settings, version is not None, entry_seconds, implementation.launcher, binary)


def _binary_without_worker(tools: Toolchain, kept: Binaries | None, config: Config) -> Binary:
    """The store's binary, or else one that this process compiles into the toolchain's temporary folder."""
    artifact = (kept and kept.read(config)) or tools.binaries.read(config)
    artifact = artifact or compile_into(tools.binaries, tools.compile, config)
    return Binary({}, tools.binaries.folder_of(config).name, {}, None, "", artifact)


def _min_compile_seconds(study_key: StudyKey, guess: float | None) -> float | None:
    """A measured time replaces the guess. A killed compilation can only raise it."""
    past = load_past_searches(SESSION.store.folder_of(study_key), study_key)
    trials = [trial for each in past for trial in each.trials if not trial.cached]
    built = [trial.compile_s for trial in trials if trial.built and trial.compile_s]
    killed = [trial.compile_s or 0.0 for trial in trials if trial.status is Status.COMPILE_TIMEOUT]
    return min(built, default=max(guess or 0.0, DEFAULT_CONSTANTS.retry_factor * min(killed, default=0.0))) or None


def _kernel_launcher(
    implementation: TritonImplementation, names: tuple[str, ...], config: triton.Config, binary: Binary
) -> Callable[..., Any]:
    kernel = implementation.kernel
    while isinstance(kernel, Autotuner):
        kernel = kernel.fn
    run = stand_in_launcher(kernel) or kernel.run

    def launch(*values: Any) -> None:
        arguments = implementation.kernel_arguments(dict(zip(names, values, strict=True))) | config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(arguments)
        run(grid=implementation.grid, warmup=False, **arguments)

    return launch
