"""The implementations that a user offers to `choose`, and turning each into a call and its winner into a launch."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import triton
from triton.runtime import Autotuner

from smarttune.bench.compare import TOLERANCE
from smarttune.bench.launch import Launch
from smarttune.bench.runner import load_function
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.external import ExternalCall, Toolchain
from smarttune.calls.external_worker import compile_into
from smarttune.calls.identity import describe_arguments
from smarttune.calls.kernel import KernelCall
from smarttune.calls.on_device import DeviceCall, Inputs
from smarttune.core.backend import Binary, CompiledConfig, Failure, Needs
from smarttune.core.config import Config, digest
from smarttune.core.errors import InputError
from smarttune.core.files import ScratchFolder
from smarttune.core.fingerprints import name_with_data
from smarttune.core.keys import StudyKey
from smarttune.core.modes import CHECK, read_mode
from smarttune.core.settings import Settings, checked_positive
from smarttune.core.trial import Status
from smarttune.engine.deadlines import RETRY_FACTOR
from smarttune.engine.session import SESSION
from smarttune.search.compile_model import Prior
from smarttune.search.space import Space
from smarttune.store.binaries import Binaries, kept_binaries
from smarttune.store.store import load_past_searches
from smarttune.triton_compat.cpu_launch import stand_in_launcher

Predicate = Callable[[dict[str, Any]], bool]
NAME = "implementation"


class Entry:
    """The base of both kinds of implementation: a name, configs, and where they are worth trying."""

    def __init__(self, name: str, config_set: ConfigSet, min_size: float | None, when: Predicate | None) -> None:
        if not isinstance(name, str) or not name or "/" in name:
            raise InputError(f"an implementation's name must be a string without a slash, got {name!r}")
        if not (when is None or callable(when)):
            raise InputError(f"when must be a function of the arguments, got {when!r}")
        self.name = name
        self.config_set = config_set
        self._min_size = checked_positive("min_size", min_size)
        self._when = when

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def objection(self, arguments: Mapping[str, Any], size: float) -> str | None:
        if self._min_size is not None and size < self._min_size:
            return f"the problem's size, {size:,.0f}, is under its min_size of {self._min_size:,.0f}"
        if self._when is not None and not self._when(dict(arguments)):
            return "its predicate (when) rules this shape out"
        return None


class Implementation(Entry):
    """An operation as any compiler builds it, for `smarttune.choose`.

    Parameters
    ----------
    name : str
    compile : callable
        `compile(config)` or `compile(config, folder)` runs in a compile worker, which sees no GPU. It returns anything
        that pickles, such as the path of a library that it wrote into `folder`. If it raises, the config has failed.
    load : callable
        Takes what `compile` returned, and gives the function that launches. That takes the arguments by position,
        writes its result into them, and works on torch's current stream.
    space : dict of str to list, optional
    configs : list of dict, optional
        In place of `space`. With neither, there is one config, which is empty.
    constraint : callable, optional
        Takes a config, and says whether it may be tried.
    min_size : float, optional
        The least `size` of a problem on which it is tried.
    when : callable, optional
        Takes the arguments as a dict, and says whether it is tried on them.
    compile_seconds : float, optional
        A guess at one compilation, for `expected_calls`. Measured times take its place.
    version : str, optional
        With one, binaries and timings are kept for later processes. Change it when a file or a tool changes that
        `compile` uses.
    precision : torch.dtype, optional
        The coarsest float type inside it, which sets the tolerance: `torch.float16` for TF32. By default the
        coarsest among the arguments.
    """

    def __init__(
        self,
        name: str,
        compile: Callable[..., Any],
        load: Callable[[Any], Callable[..., Any]],
        *,
        space: Mapping[str, Iterable[Any]] | None = None,
        configs: Iterable[Mapping[str, Any]] | None = None,
        constraint: Predicate | None = None,
        min_size: float | None = None,
        when: Predicate | None = None,
        compile_seconds: float | None = None,
        version: str | None = None,
        precision: Any = None,
    ) -> None:
        for argument, function in (("compile", compile), ("load", load)):
            if not callable(function):
                raise InputError(f"{argument} must be a function, got {function!r}")
        if not isinstance(version, str | None):
            raise InputError(f"version must be a string, got {version!r}")
        self.precision = precision and str(precision).removeprefix("torch.")
        if precision is not None and self.precision not in TOLERANCE:
            raise InputError(f"precision must be one of {', '.join(TOLERANCE)}, got {precision!r}")
        super().__init__(name, ConfigSet(_read_space(space, configs, constraint), {}), min_size, when)
        self.compile = compile
        self.load = load
        self.version = version
        self.compile_seconds = checked_positive("compile_seconds", compile_seconds, "a number of seconds")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "own_folder"}

    @functools.cached_property
    def own_folder(self) -> ScratchFolder:
        """For binaries that go when this object does."""
        return ScratchFolder()

    def launcher(self, config: Any, binary: Binary) -> Callable[..., Any]:
        return load_function(self.load, binary.artifact or b"")


class TritonImplementation(Entry):
    """An operation as a Triton kernel, for `smarttune.choose`.

    The kernel gets those of the operation's arguments that its parameters name.

    Parameters
    ----------
    name : str
    kernel, grid, space, configs, constraint
        As in `optimize`.
    kwargs : dict or callable, optional
        Further arguments of the kernel, or a function that makes them from the operation's, such as strides.
    min_size, when
        As in `Implementation`.
    """

    def __init__(
        self,
        name: str,
        kernel: triton.KernelInterface,
        grid: Sequence[int] | Callable[[dict[str, Any]], Sequence[int]],
        *,
        kwargs: Mapping[str, Any] | Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        space: Mapping[str, Iterable[Any]] | None = None,
        configs: Iterable[triton.Config] | None = None,
        constraint: Predicate | None = None,
        min_size: float | None = None,
        when: Predicate | None = None,
    ) -> None:
        if not hasattr(kernel, "arg_names"):
            raise InputError(f"kernel must be a function decorated with @triton.jit, got {kernel!r}")
        if not (isinstance(kwargs, Mapping | None) or callable(kwargs)):
            raise InputError(f"kwargs must be a dict or a function that gives one, got {type(kwargs).__name__}")
        super().__init__(name, ConfigSet.read(space, configs, constraint), min_size, when)
        self.kernel = kernel
        self.grid = grid
        self._kwargs = kwargs

    def kernel_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        further = self._kwargs(dict(arguments)) if callable(self._kwargs) else self._kwargs
        return {name: arguments[name] for name in self.kernel.arg_names if name in arguments} | dict(further or {})


def _read_space(space: Any, configs: Any, constraint: Predicate | None) -> Space:
    if space is not None:
        if configs is not None:
            raise InputError("give one of space= and configs=, not both")
        return Space.of_values(space, constraint)
    listed = [{}] if configs is None else list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise InputError(f"configs must be a list of one or more dicts, got {configs!r}")
    return Space.of_configs(list(map(dict, listed)), constraint)


class WinnersCall(DeviceCall):
    """A call whose configs are the implementations' names. Each implementation must still be `opened`."""

    def __init__(self, winners: Mapping[str, tuple[DeviceCall, CompiledConfig]], inputs: Inputs) -> None:
        self._winners = winners
        (name, (first, compiled)) = next(iter(winners.items()))
        self.name = "the winners"
        self.study_key = replace(first.study_key, kernel=self.name)
        self.config_set = ConfigSet(Space.of_values({NAME: list(winners)}), {})
        # The user's check functions take real configs, and have passed each winner already.
        self.load(replace(inputs, rules=inputs.rules.without_functions()))
        self.has_functions = any(call.has_functions for call, _ in winners.values())
        self.compare_with(first.as_other_winner(compiled, name))
        # Each winner has been compared with the first on random inputs already, if those were needed.
        self._checks.has_chosen = True

    def builds(self, config: Config) -> Needs | Failure:
        call, compiled = self._winners[config[NAME]]
        return call.builds(compiled.config)

    def launch_of(self, compiled: CompiledConfig) -> Launch:
        call, own = self._winners[compiled.config[NAME]]
        return call.as_other_winner(own, compiled.config[NAME]).launch


@dataclass
class Candidate:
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


def identify_choice(candidates: Iterable[Candidate], inputs: Inputs) -> tuple[StudyKey, str]:
    """The key of the overall winner, and the digest of all configs that it is chosen from."""
    calls = {each.name: each.call for each in sorted(candidates, key=lambda each: each.name)}
    sources = digest([(each.study_key.source, each.study_key.compiler) for each in calls.values()])
    key = study_key_for(inputs, " or ".join(calls), sources, "several compilers")
    return key, digest([each.config_set.digest for each in calls.values()])


def kernel_candidate(kernel: TritonImplementation, inputs: Inputs, settings: Settings) -> Candidate:
    arguments = kernel.kernel_arguments(inputs.arguments)
    call = KernelCall(kernel.kernel, (), arguments, kernel.grid, kernel.config_set)
    call.load(inputs)
    launcher = functools.partial(_kernel_launcher, kernel, tuple(inputs.arguments))
    return Candidate(kernel.name, call, settings, True, 0.0, launcher)


def external_candidate(implementation: Implementation, inputs: Inputs, settings: Settings) -> Candidate:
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
    return Candidate(name, call, settings, version is not None, entry_seconds, implementation.launcher, binary)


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
    return min(built, default=max(guess or 0.0, RETRY_FACTOR * min(killed, default=0.0))) or None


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
