"""A launch of a Triton kernel as a call to tune."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton import JITFunction
from triton.runtime.errors import OutOfResources

from smarttune.bench.launch import FileSource, Launch, Pointer, map_leaves
from smarttune.bench.machine import Machine
from smarttune.bench.sandbox import Sandbox, Snapshot, SnapshotBlocks
from smarttune.bench.tensors import Layout, dtype_name, is_tensor, launch_device, named_tensors, unwrap
from smarttune.calls.compile_cost import predicted_launch_seconds
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.function_clones import is_self_contained, with_present_variables
from smarttune.calls.identity import (
    conditions_of,
    describe_arguments,
    file_digest,
    heuristic_values,
    ordered_arguments,
    outline_digest,
)
from smarttune.calls.kernel_arguments import MAX_WARPS, BoundKernel, GridTable, final_arguments
from smarttune.calls.keyed import Description, KeyedCall
from smarttune.calls.on_device import Inputs
from smarttune.core.backend import CompiledConfig, Failure, Measurement, Needs, Task
from smarttune.core.config import Config, Plain, config_key, digest, format_config
from smarttune.core.errors import (
    EmptyLaunch,
    InputError,
    TuningError,
    UnsupportedError,
    describe,
    warn_once,
    warn_or_log,
)
from smarttune.core.fingerprints import exact, inexact_values
from smarttune.core.host import is_host_trouble
from smarttune.core.trial import Status, Trial
from smarttune.search.space import ABSENT
from smarttune.torch_compat.objects import without_torch_functions
from smarttune.torch_compat.state import keeping_random_state
from smarttune.triton_compat.compile_worker import ShippedKernel, compile_here
from smarttune.triton_compat.compiler import Specialisation, Specialiser, compiler_hooks, is_cached, option_defaults
from smarttune.triton_compat.shipping import ship

# So many configs are tried for one that can be launched, before the call itself is blamed.
MAX_CHECKED = 128


@dataclass(frozen=True)
class _Prepared:
    """A config after its hooks, heuristics and grid have run, which they do once."""

    specialisation: Specialisation
    grid: tuple[int, int, int]
    arguments: bytes
    regions: tuple[int | None, ...]
    patches: tuple[tuple[int, FileSource], ...]
    # The values that heuristics or a wrapper have set.
    derived: Mapping[str, Plain]
    # Tensors without memory, of the shapes that hooks have given to arguments.
    resized: Mapping[str, torch.Tensor]


class KernelCall(KeyedCall):
    """One launch of a Triton kernel, to be compiled and launched with any config."""

    # An autotuner's own `pre_hook` and `post_hook`, which run around trials only.
    trial_hooks: tuple[Callable[..., Any] | None, Callable[..., Any] | None] = None, None
    # Whether options that a config leaves out are passed as a `triton.Config` would pass them.
    passes_default_options = True

    def __init__(
        self, kernel: Any, args: Any, kwargs: Any, grid: Any, configs: ConfigSet, baseline: object = None, **how: Any
    ) -> None:
        """`how` is for `KeyedCall`."""
        super().__init__(args, kwargs, **how)
        self._kernel = kernel
        self._grid = grid
        self._configs = configs
        self._baseline = baseline
        # By key, what the configs of a search were compiled for. That outlasts the search.
        self._tried: dict[str, Specialisation] = {}

    @functools.cached_property
    def bound(self) -> BoundKernel:
        bound = BoundKernel(self._kernel, self.args, self.kwargs, self._grid)
        bound.before_trial, bound.after_trial = self.trial_hooks
        if not self.passes_default_options:
            bound.option_defaults = {}
        return bound

    @functools.cached_property
    def machine(self) -> Machine:  # type: ignore[override]
        return machine_of(self.bound.given)

    @functools.cached_property
    def config_set(self) -> ConfigSet:  # type: ignore[override]
        """The configs as the target can take them, with the baseline."""
        configs = self._configs
        if configs.uneven_options:
            configs = configs.for_target(self.machine.target, self.name, self.bound.parameters)
        return configs if self._baseline is None else configs.with_baseline(self._baseline, self.bound.defaults)

    def load(self, inputs: Inputs) -> None:
        bound = self.bound
        super().load(inputs)
        values = {axis.name: [value for value in axis.values if value is not ABSENT] for axis in self.space.axes}
        always = [axis.name for axis in self.space.axes if len(values[axis.name]) == len(axis)]
        bound.check_space(values, always, option_defaults(self.machine.target), is_list=bool(self.config_set.listed))
        arguments, constants = ordered_arguments(bound)
        conditions = self.conditions({name: arguments[name] for name in constants})
        description = self.describe(inputs.layout.as_address)
        if conditions:
            # Other conditions give other binaries.
            description = description._replace(specialisation=digest(description.specialisation, conditions))
        self.study_key = self._study_key(description, conditions)
        try:
            self._shipped = ShippedKernel(bound.function, self.machine.target, self._environment)
        except Exception as error:
            raise InputError(f"{self.name} cannot be compiled: {describe(error)}") from error
        self.waits_for_launchers = inputs.timer == "wall"
        self._tensors = dict(named_tensors(bound.given))
        self._compiles_here = bool(compiler_hooks()) and not bound.is_interpreted
        self._prepared: dict[str, _Prepared | Exception] = {}
        self._sandbox: Sandbox | None = None

    def conditions(self, constants: Mapping[str, Any]) -> dict[str, str]:
        return conditions_of(self.bound, constants)

    def describe(self, is_address: Callable[[Any], object]) -> Description:
        return Description(*describe_arguments(*ordered_arguments(self.bound), is_address))

    def specialisation_of(self, config: Config | None) -> str:
        bound = self.bound
        arguments = final_arguments(bound, config) if bound.heuristics and config is not None else None
        derived = outline_digest({name: arguments[name] for name, _ in bound.heuristics}) if arguments else ""
        return self.description.specialisation + derived

    def has_binary(self, config: Config) -> bool | None:
        spec = self.foreseen_specialisation(config)
        with contextlib.suppress(Exception):
            return None if spec is None else is_cached(self.bound.function, spec, self.machine.target)
        return None

    def foreseen_specialisation(self, config: Config) -> Specialisation | None:
        """What the config's launch would compile, if that is known without running a hook or reading a tensor."""
        bound = self.bound
        if bound.is_interpreted or bound.has_hooks or self.config_set.has_pre_hooks:
            return None
        if (arguments := final_arguments(bound, config)) is not None:
            # Whatever is wrong with the config shows when it is launched.
            with contextlib.suppress(Exception):
                return self.specialise(arguments)
        return None

    def foreseen_launches(self, config: Config) -> list[tuple[JITFunction, Specialisation]]:
        spec = self._tried.get(config_key(config)) or self.foreseen_specialisation(config)
        return [] if spec is None or self.bound.is_interpreted else [(self.bound.function, spec)]

    def predicted_compile_s(self, config: Config) -> float | None:
        bound = self.bound
        arguments = None if bound.is_interpreted else final_arguments(bound, config)
        return None if arguments is None else predicted_launch_seconds(bound.function, bound.defaults | arguments)

    def is_cached(self, config: Config) -> bool:
        with contextlib.suppress(Exception):
            return is_cached(self.bound.function, self._prepare(config).specialisation, self.machine.target)
        return False

    def specialise(self, arguments: Mapping[str, Any]) -> Specialisation:
        """What Triton's own launch would hand to the compiler, for these arguments by name."""
        return self._specialiser(arguments)

    def launch_traits(self, tuned: Mapping[str, Any]) -> dict[str, str]:
        traits = super().launch_traits(tuned)
        if tuned.get("ir_override"):
            traits["values"] = digest(inexact_values(tuned) | {"ir_override": file_digest(tuned["ir_override"])})
        # A heuristic may rightly give another value for other arguments of the same key.
        if self.bound.heuristics and (values := heuristic_values(self.bound, tuned)) is not None:
            traits[f"heuristics at {outline_digest(self.bound.given)}"] = values
        return traits

    def has_empty_grids(self) -> bool:
        return self._grids.is_empty()

    def layout_to_copy(self, *, reads_tables: bool) -> Layout:
        if self.has_empty_grids():
            raise EmptyLaunch
        return Layout(self.bound.given, reads_tables=reads_tables)

    def on_snapshot(self, layout: Layout, shared: SnapshotBlocks | None = None) -> "KernelCall":
        snapshot = Snapshot(layout, self.bound.given, shared)
        bound = copy.copy(self.bound)
        bound.given = snapshot.arguments
        bound.counterpart = snapshot.counterpart
        bound.grid = None if self._grids.fill() else with_present_variables(bound.grid, snapshot.counterpart)
        grids = self._grids.detached()
        bound.known_grid = grids.of
        moved = self._moved_to(snapshot, *bound.split(bound.given))
        vars(moved).update(bound=bound, _grids=grids, _grid=bound.grid)
        return moved

    def freeze_callbacks(self) -> bool:
        assert self.snapshot is not None
        bound = self.bound
        snapshot = self.snapshot
        frozen = [bound.grid, bound.wrapper]

        def freeze(callback: Any) -> Any:
            frozen.append(with_present_variables(callback, snapshot.counterpart))
            return frozen[-1]

        bound.heuristics = [(name, freeze(heuristic)) for name, heuristic in bound.heuristics]
        bound.run_hooks = list(map(freeze, bound.run_hooks))
        bound.before_trial = freeze(bound.before_trial)
        bound.after_trial = freeze(bound.after_trial)
        if self.config_set.has_pre_hooks:
            hooks = {id(config.pre_hook): config.pre_hook for config in self.config_set.listed.values()}
            bound.frozen_hooks = {place: freeze(hook) for place, hook in hooks.items()}
        return is_self_contained(tuple(frozen), snapshot.is_copy)

    def check(self) -> None:
        """If none of the first configs can be launched, the fault is in the grid, the hooks or the arguments."""
        failures = []
        self.launches_nothing = False
        points = itertools.islice(itertools.chain(self.space.examples, self.space.points or ()), MAX_CHECKED)
        for config in map(self.space.config, points):
            try:
                self.launches_nothing = 0 in self._prepare(config).grid
            except Exception as error:
                failures.append((config, error))
            else:
                if not self.launches_nothing:
                    return
        if self.launches_nothing:
            return
        config, first = failures[0]
        cause = str(first) if isinstance(first, TuningError) else describe(first)
        kind = UnsupportedError if isinstance(first, UnsupportedError) else InputError
        raise kind(f"{self.bound.name} cannot be launched with {format_config(config)}: {cause}") from first

    def grid_of(self, config: Config) -> tuple[int, ...] | None:
        with contextlib.suppress(Exception):
            return self._prepare(config).grid
        return None

    def foreseen_grid(self, config: Config) -> tuple[int, ...] | None:
        return self.bound.known_grid(config) or self._grids.of(config)

    def traits_of(self, config: Config) -> Mapping[str, Any]:
        with contextlib.suppress(Exception):
            override = config.get("ir_override")
            return {**self._prepare(config).derived, **({"ir_override": file_digest(override)} if override else {})}
        return {}

    def shapes_of(self, config: Config, measurement: Measurement) -> Mapping[str, Any]:
        return self._prepare(config).resized

    def builds(self, config: Config) -> Needs | Failure:
        if type(warps := config.get("num_warps")) is int and warps > MAX_WARPS:
            too_many = OutOfResources(warps, MAX_WARPS, "warps")
            error = f"needs {warps} warps, and the limit is {MAX_WARPS}"
            return Failure(Status.OUT_OF_RESOURCES, error, exception=too_many)
        try:
            self.bound.check_config(config)
        except InputError as invalid:
            return Failure(Status.COMPILE_ERROR, str(invalid), exception=invalid)
        try:
            prepared = self._prepare(config)
            task = self._shipped.task(prepared.specialisation)
        except Exception as failure:
            return Failure(Status.LAUNCH_ERROR, describe(failure), exception=failure)
        if 0 in prepared.grid and not self.launches_nothing:
            return Failure(Status.LAUNCH_ERROR, f"its grid {prepared.grid} is empty, and other configs have work to do")
        if self._compiles_here:
            message = (
                "this process has hooks in Triton's compiler, which no worker has. Configs are compiled here, one "
                "after another and with no deadline."
            )
            warn_once("compiler hooks", message, warn_or_log)
            arguments = self.bound.function, prepared.specialisation, self.machine.target
            task = Task(compile_here, arguments, in_caller=True, name=task.name)
        return Needs({task.name: task}, self._launchers([prepared.specialisation.plain_signature]), is_whole=True)

    def launch_of(self, compiled: CompiledConfig) -> Launch:
        ready = self._prepare(compiled.config)
        key = config_key(compiled.config)
        code = self._shipped.pickled if self.machine.gpu is None else b""
        return Launch(key, compiled.binary, ready.grid, ready.arguments, ready.regions, ready.patches, code)

    def on_result(self, trial: Trial) -> None:
        """Pass a failure to the autotuner's `post_hook`. The pre-hooks run again first, as it may undo their work."""
        has_failed = trial.status not in (Status.OK, Status.WRONG_RESULT, Status.SKIPPED)
        # If the config could not even be prepared, the hook has been called already.
        if self.bound.after_trial and has_failed and not isinstance(self._prepared.get(trial.key), Exception):
            with self._after_pre_hooks(trial.config) as passed:
                self.bound.after_trial(passed, exception=trial.exception or TuningError(trial.error))

    def as_users_config(self, config: Config) -> triton.Config:
        return self.config_set.listed.get(config_key(config)) or self.bound.triton_config(config)

    @contextlib.contextmanager
    def scratch_arguments(self) -> Iterator[dict[str, Any] | None]:
        """Arguments on which the caller's process may launch, or None if the GPU has no room for them."""
        given = self.bound.given
        blocks = self._layout.blocks
        sandbox = self._fresh_sandbox()
        if self._in_caller or not sandbox.is_beside_originals():
            yield None
        elif self._layout.holds_addresses(given) or any(block.device != self._layout.device for block in blocks):
            # Copies cannot serve: addresses in them would lead to the originals, and they would not be pinned.
            with sandbox.as_backup():
                yield given
        else:
            # Redirecting slows down every torch operation, so it is only for callbacks that were seen to need it.
            with sandbox.redirecting() if sandbox.has_redirected else contextlib.nullcontext():
                yield sandbox.arguments(given)

    @functools.cached_property
    def _specialiser(self) -> Specialiser:
        return Specialiser(self.bound.function, self.machine.target)

    @functools.cached_property
    def _grids(self) -> GridTable:
        return GridTable(self.bound, self.config_set.space, has_pre_hooks=self.config_set.has_pre_hooks)

    def _read_inputs(self, expected: object) -> Inputs:
        return Inputs.read(self.bound.given, self.timer, expected, self.checks)

    def _fresh_sandbox(self) -> Sandbox:
        assert self._staging is not None
        self._sandbox = self._sandbox or Sandbox(self._layout, self._staging, self.bound.counterpart)
        self._sandbox.begin()
        return self._sandbox

    def _release(self) -> None:
        self._sandbox = None
        self._prepared = {}
        super()._release()

    @contextlib.contextmanager
    def _after_pre_hooks(self, config: Config) -> Iterator[dict[str, Any]]:
        """Meanwhile, the user's callbacks reach only copies of the tensors."""
        bound = self.bound
        pre_hook = getattr(self.config_set.listed.get(config_key(config)), "pre_hook", None)
        sandbox = self._fresh_sandbox()
        has_hooks = pre_hook is not None or bound.has_hooks
        given = sandbox.arguments(bound.given) if has_hooks else bound.given
        random_state = keeping_random_state() if has_hooks else contextlib.nullcontext()
        with self.machine.as_triton_target(), random_state, sandbox.redirecting():
            yield bound.after_pre_hooks(config, given, pre_hook)

    def _prepare(self, config: Config) -> _Prepared:
        key = config_key(config)
        if key not in self._prepared:
            try:
                self.bound.check_config(config)
                self._prepared[key] = prepared = self._run_callbacks(config)
                self._tried[key] = prepared.specialisation
            except Exception as error:
                if is_host_trouble(describe(error)):
                    raise
                self._prepared[key] = error
        if isinstance(found := self._prepared[key], Exception):
            raise found
        return found

    def _run_callbacks(self, config: Config) -> _Prepared:
        bound = self.bound
        with self._after_pre_hooks(config) as passed:
            assert self._sandbox is not None
            try:
                arguments, grid = bound.resolve(passed, bound.known_grid(config))
                with without_torch_functions():
                    prepared = self._detach(self._sandbox, arguments, passed, grid)
            except Exception as error:
                if bound.after_trial is not None:
                    bound.after_trial(passed, exception=error)
                raise
            if bound.after_trial is not None:
                bound.after_trial(passed, exception=None)
        return prepared

    def _detach(
        self, sandbox: Sandbox, arguments: Mapping[str, Any], passed: Mapping[str, Any], grid: tuple[int, int, int]
    ) -> _Prepared:
        pointers: list[Pointer] = []
        resized = {}
        derived = {}

        def detach(leaf: Any, name: str) -> Any:
            if not is_tensor(leaf):
                return (type(leaf) is int and self._layout.as_address(sandbox.original_address(leaf))) or leaf
            pointers.append(sandbox.pointer(leaf, name, is_argument=name in self._tensors))
            if name in self._tensors and (view := unwrap(leaf)).shape != unwrap(self._tensors[name]).shape:
                resized[name] = torch.empty_strided(view.shape, view.stride(), dtype=view.dtype, device="meta")
            return pointers[-1]

        def note(leaf: Any, name: str) -> None:
            is_address = type(leaf) is int and self._layout.as_address(sandbox.original_address(leaf))
            derived[name] = dtype_name(leaf) if is_tensor(leaf) else "address" if is_address else exact(leaf)

        for name, value in arguments.items():
            if name not in passed or passed[name] is not value:
                map_leaves(value, note, name)
        current = {name: map_leaves(v, lambda leaf, _: sandbox.current(leaf), name) for name, v in arguments.items()}
        specialisation = self.specialise(current)
        detached = ship({name: map_leaves(value, detach, name) for name, value in self.bound.bound(current).items()})
        regions = tuple(pointer.region for pointer in pointers)
        patches = tuple(sandbox.patches().items())
        return _Prepared(specialisation, grid, detached, regions, patches, derived, resized)


def machine_of(arguments: Mapping[str, Any]) -> Machine:
    """The device on which a kernel with these arguments is launched."""
    views = named_tensors(arguments)
    for name, view in views:
        if (device := unwrap(view).device).type not in ("cpu", "cuda"):
            raise UnsupportedError(f"smarttune cannot time kernels on {device}, where {name} is")
    return Machine.of(launch_device(views))
