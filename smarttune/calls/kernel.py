"""A Triton kernel as a tunable."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from smarttune.bench.launch import FileSource, Launch, Pointer, map_leaves
from smarttune.bench.sandbox import Sandbox
from smarttune.bench.tensors import dtype_name, is_tensor, named_tensors, unwrap
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.grids import GridTable
from smarttune.calls.identity import file_digest, identify
from smarttune.calls.kernel_arguments import MAX_WARPS, Call
from smarttune.calls.on_device import DeviceTunable, Inputs
from smarttune.core.backend import CompiledConfig, DroppableTask, Failure, Measurement, Task
from smarttune.core.config import Config, Plain, config_key, format_config
from smarttune.core.errors import InputError, TuningError, UnsupportedError, describe, warn_once, warn_or_log
from smarttune.core.fingerprints import exact
from smarttune.core.host import is_host_trouble
from smarttune.core.trial import Status, Trial
from smarttune.search.space import ABSENT
from smarttune.torch_compat.state import keeping_random_state
from smarttune.triton_compat.compile_worker import CompileJob, compile_here, compile_job
from smarttune.triton_compat.compiler import Specialisation, Specialiser, compiler_hooks, option_defaults
from smarttune.triton_compat.shipping import ship, ship_kernel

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


class KernelTunable(DeviceTunable):
    """One call of a Triton kernel, to be compiled and launched with any config."""

    def __init__(
        self,
        call: Call,
        config_set: ConfigSet,
        inputs: Inputs,
        baseline: object = None,
        specialise: Callable[[Mapping[str, Any]], Specialisation] | None = None,
    ) -> None:
        """`specialise` takes a launch's arguments by name. By default it does what Triton's own launch does."""
        machine = inputs.machine
        config_set = config_set.for_target(machine.target, call.name, call.parameters).with_baseline(
            baseline, call.defaults
        )
        axes = config_set.space.axes
        listed = config_set.listed
        values = {axis.name: [value for value in axis.values if value is not ABSENT] for axis in axes}
        always = [axis.name for axis in axes if len(values[axis.name]) == len(axis)]
        call.check_space(values, always, option_defaults(machine.target), is_list=bool(listed))
        super().__init__(identify(call, inputs.layout, machine, inputs.timer), config_set, inputs)
        self._pre_hooks = {key: config.pre_hook for key, config in listed.items()}
        self._call = call
        self._tensors = dict(named_tensors(call.given))
        try:
            self._kernel = ship_kernel(call.function)
        except Exception as error:
            raise InputError(f"{call.name} cannot be compiled: {describe(error)}") from error
        self._specialise = specialise or Specialiser(call.function, machine.target)
        self._compiles_here = bool(compiler_hooks()) and not call.is_interpreted
        self._prepared: dict[str, _Prepared | Exception] = {}
        self._sandbox: Sandbox | None = None
        self._grids = GridTable(call, config_set.space, has_pre_hooks=config_set.has_pre_hooks)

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
        raise kind(f"{self._call.name} cannot be launched with {format_config(config)}: {cause}") from first

    def grid_of(self, config: Config) -> tuple[int, ...] | None:
        with contextlib.suppress(Exception):
            return self._prepare(config).grid
        return None

    def foreseen_grid(self, config: Config) -> tuple[int, ...] | None:
        return self._call.known_grid(config) or self._grids.of(config)

    def traits_of(self, config: Config) -> Mapping[str, Any]:
        with contextlib.suppress(Exception):
            override = config.get("ir_override")
            return {**self._prepare(config).derived, **({"ir_override": file_digest(override)} if override else {})}
        return {}

    def shapes_of(self, config: Config, measurement: Measurement) -> Mapping[str, Any]:
        return self._prepare(config).resized

    def compile_task(self, config: Config) -> Task | Failure:
        if type(warps := config.get("num_warps")) is int and warps > MAX_WARPS:
            too_many = OutOfResources(warps, MAX_WARPS, "warps")
            error = f"needs {warps} warps, and the limit is {MAX_WARPS}"
            return Failure(Status.OUT_OF_RESOURCES, error, exception=too_many)
        try:
            self._call.check_config(config)
        except InputError as invalid:
            return Failure(Status.COMPILE_ERROR, str(invalid), exception=invalid)
        try:
            prepared = self._prepare(config)
            shipped = ship(prepared.specialisation)
        except Exception as failure:
            return Failure(Status.LAUNCH_ERROR, describe(failure), exception=failure)
        if 0 in prepared.grid and not self.launches_nothing:
            return Failure(Status.LAUNCH_ERROR, f"its grid {prepared.grid} is empty, and other configs have work to do")
        if not self._compiles_here:
            return DroppableTask(
                compile_job, (CompileJob(self._kernel, shipped, self.machine.target, self._environment),)
            )
        message = (
            "this process has hooks in Triton's compiler, which no worker has. Configs are compiled here, one after "
            "another and with no deadline."
        )
        warn_once("compiler hooks", message, warn_or_log)
        return Task(compile_here, (self._call.function, prepared.specialisation, self.machine.target), in_caller=True)

    def launch_of(self, compiled: CompiledConfig) -> Launch:
        ready = self._prepare(compiled.config)
        key = config_key(compiled.config)
        code = self._kernel if self.machine.gpu is None else b""
        return Launch(key, compiled.binary, ready.grid, ready.arguments, ready.regions, ready.patches, code)

    def on_result(self, trial: Trial) -> None:
        """Pass a failure to the autotuner's `post_hook`. The pre-hooks run again first, as it may undo their work."""
        has_failed = trial.status not in (Status.OK, Status.WRONG_RESULT, Status.SKIPPED)
        # If the config could not even be prepared, the hook has been called already.
        if self._call.after_trial and has_failed and not isinstance(self._prepared.get(trial.key), Exception):
            with self._after_pre_hooks(trial.config) as passed:
                self._call.after_trial(passed, exception=trial.exception or TuningError(trial.error))

    def as_users_config(self, config: Config) -> triton.Config:
        return self.config_set.listed.get(config_key(config)) or self._call.triton_config(config)

    @contextlib.contextmanager
    def scratch_arguments(self) -> Iterator[dict[str, Any] | None]:
        """Arguments on which the caller's process may launch, or None if the GPU has no room for them."""
        given = self._call.given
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

    def _fresh_sandbox(self) -> Sandbox:
        assert self._staging is not None
        self._sandbox = self._sandbox or Sandbox(self._layout, self._staging, self._call.counterpart)
        self._sandbox.begin()
        return self._sandbox

    def _release(self) -> None:
        self._sandbox = None
        self._prepared = {}
        super()._release()

    @contextlib.contextmanager
    def _after_pre_hooks(self, config: Config) -> Iterator[dict[str, Any]]:
        """Meanwhile, the user's callbacks reach only copies of the tensors."""
        call = self._call
        pre_hook = self._pre_hooks.get(config_key(config))
        sandbox = self._fresh_sandbox()
        has_hooks = pre_hook is not None or call.has_hooks
        given = sandbox.arguments(call.given) if has_hooks else call.given
        random_state = keeping_random_state() if has_hooks else contextlib.nullcontext()
        with self.machine.as_triton_target(), random_state, sandbox.redirecting():
            yield call.after_pre_hooks(config, given, pre_hook)

    def _prepare(self, config: Config) -> _Prepared:
        key = config_key(config)
        if key not in self._prepared:
            try:
                self._call.check_config(config)
                self._prepared[key] = self._run_callbacks(config)
            except Exception as error:
                if is_host_trouble(describe(error)):
                    raise
                self._prepared[key] = error
        if isinstance(found := self._prepared[key], Exception):
            raise found
        return found

    def _run_callbacks(self, config: Config) -> _Prepared:
        call = self._call
        with self._after_pre_hooks(config) as passed:
            assert self._sandbox is not None
            try:
                arguments, grid = call.resolve(passed, call.known_grid(config))
                with torch._C.DisableTorchFunction():
                    prepared = self._detach(self._sandbox, arguments, passed, grid)
            except Exception as error:
                if call.after_trial is not None:
                    call.after_trial(passed, exception=error)
                raise
            if call.after_trial is not None:
                call.after_trial(passed, exception=None)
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
        specialisation = self._specialise(current)
        self._signature = specialisation.plain_signature
        detached = ship({name: map_leaves(value, detach, name) for name, value in self._call.bound(current).items()})
        regions = tuple(pointer.region for pointer in pointers)
        patches = tuple(sandbox.patches().items())
        return _Prepared(specialisation, grid, detached, regions, patches, derived, resized)
