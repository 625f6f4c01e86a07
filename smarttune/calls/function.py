"""A call of a plain function that launches Triton kernels, as a call to tune."""

import contextlib
import functools
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from triton import JITFunction

from smarttune.bench.compare import coarsest
from smarttune.bench.launch import Launch, MissingBinary, Problem, Unready
from smarttune.bench.machine import Machine
from smarttune.bench.output_rules import Reduction
from smarttune.bench.sandbox import Snapshot, SnapshotBlocks
from smarttune.bench.tensors import Layout, Workspace, launch_device
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.function_arguments import BoundFunction
from smarttune.calls.function_packing import FunctionLoader, PackedCall, TensorPlace, modules_with_operators
from smarttune.calls.function_worker import CallContext
from smarttune.calls.identity import (
    Place,
    are_kernels_unchanged,
    binary_variables,
    call_traits,
    describe_arguments,
    kernel_at,
    kernel_traits,
    settings_of,
)
from smarttune.calls.keyed import Description, KeyedCall
from smarttune.calls.on_device import Inputs, coarsest_float
from smarttune.core.backend import Binary, CompiledConfig, Measurement, Needs, Role, Task
from smarttune.core.checks import Checks
from smarttune.core.config import Config, config_key, digest, plain
from smarttune.core.errors import TuningError, UnsupportedError, warn_once
from smarttune.core.fingerprints import inexact_values
from smarttune.torch_compat.side_effects import Collectives, is_distributed
from smarttune.torch_compat.state import TorchState
from smarttune.triton_compat.compile_worker import CompileJob, binary_task
from smarttune.triton_compat.compiler import Specialisation
from smarttune.triton_compat.shipping import pack


class FunctionCall(KeyedCall):
    """One call of a function, whose binaries and results are found by calling it in the timing worker."""

    has_functions = specialises_in_worker = True
    # The function may derive constexprs from the sizes of its tensors.
    shares_binaries = False
    # Each trial calls the function under watch, and then captures it in a graph.
    trial_cost = 6.0

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        configs: ConfigSet,
        prepare_worker: Callable[[], object] | None = None,
        **how: Any,
    ) -> None:
        """`prepare_worker` runs in the timing worker before the function does. `how` is for `KeyedCall`."""
        super().__init__(args, kwargs, **how)
        self.config_set = configs
        self._function = function
        self._prepare_worker = prepare_worker
        # A snapshot's pickle of the function, with its state at the time of the call.
        self._packed_earlier: PackedCall | None = None
        # By config key: the binaries that its trial has asked for.
        self._asked_for: dict[str, dict[str, MissingBinary]] = {}

    @functools.cached_property
    def bound(self) -> BoundFunction:
        return BoundFunction(self._function, self.args, self.kwargs)

    @functools.cached_property
    def machine(self) -> Machine:  # type: ignore[override]
        return Machine.of(launch_device(list(self.bound.tensors.items())))

    @property
    def inputs(self) -> Mapping[str, Any]:
        return self.bound.tensors

    def conditions(self, constants: Mapping[str, Any]) -> dict[str, str]:
        inexact = inexact_values(constants)
        found = {
            "variables": binary_variables(),
            "deterministic": settings_of(self.bound.source).get("deterministic", ""),
            "constants": digest(inexact) if inexact else "",
        }
        return {name: value for name, value in found.items() if value}

    def describe(self, is_address: Callable[[Any], object]) -> Description:
        return Description(*describe_arguments(self.bound.keyed_arguments(), (), is_address))

    def launch_traits(self, tuned: Mapping[str, Any]) -> dict[str, str]:
        return super().launch_traits(tuned) | self._call_traits

    def winner_traits(self, config: Mapping[str, Any]) -> dict[str, str]:
        return super().winner_traits(config) | self._kernel_traits

    def foreseen_launches(self, config: Config) -> list[tuple[JITFunction, Specialisation]]:
        asked = self._asked_for.get(config_key(config), {}).values()
        found = ((kernel_at(*each.place), each.specialisation) for each in asked)
        return [(kernel, pickle.loads(spec)) for kernel, spec in found if isinstance(kernel, JITFunction)]

    def compute_expected(self) -> Any:
        # Only the rank that searches calls `expected`, so that must not wait for the others.
        collectives = Collectives(f"the `expected` of {self.name}", ", though only one rank may call it")
        with collectives.intercepting(), collectives.around_call():
            return super().compute_expected()

    def layout_to_copy(self, *, reads_tables: bool) -> Layout:
        """The function is pickled now, with all its state. That also finds the last of its tensors."""
        self._packed_earlier = PackedCall.of(self.bound)
        if self._packed_earlier.error:
            raise UnsupportedError(f"it cannot be sent to another process: {self._packed_earlier.error}")
        return Layout(self.bound.tensors, reads_tables=reads_tables)

    def on_snapshot(self, layout: Layout, shared: SnapshotBlocks | None = None) -> "FunctionCall":
        snapshot = Snapshot(layout, {}, shared, keeps_grad=True)
        bound = self.bound.on_copies(snapshot.counterpart)
        moved = self._moved_to(snapshot, bound.args, bound.kwargs)
        vars(moved).update(bound=bound, _call_traits=self._call_traits)
        return moved

    def load(self, inputs: Inputs) -> None:
        call = self.bound
        super().load(inputs)
        conditions = self.conditions({})
        description = self.describe(inputs.layout.as_address)
        description = description._replace(specialisation=digest(description.specialisation, conditions))
        self.study_key = self._study_key(description, conditions)
        # What a winner has to store of the kernels that were launched, and that the study's key does not cover.
        self._kernel_traits: dict[str, str] = {}
        self._state = TorchState.capture(inputs.layout.device)
        self._environment = self._packed.environment
        # All that a trial depends on beside its key. Stored trials that had other settings are not resumed.
        modes = self._state.has_grad, self._state.is_inference, str(self._state.autocast)
        self._settings = digest(self._packed.conditions, *modes)
        self._collectives = Collectives(call.name, ", so it cannot give what is `expected`" * self.has_expected)
        self._precision = coarsest_float(call.own_tensors)
        # A dry run that has ruined the worker's context once would do so for every config.
        self._may_go_dry = True
        # How often an unfinished call has left garbage in the worker, and whether a whole call has run since.
        self._times_spoiled = 0
        self._is_primed = True
        # The namespaces of `torch.ops` that the worker has lacked, with the modules that it now imports for each.
        self._imports: dict[str, list[str]] = {}
        # The modules that the function imports, and that need the program's state first.
        self._stateful: list[str] = []
        self._configs: dict[str, bytes] = {}
        self._needed_elsewhere: dict[str, dict[str, MissingBinary]] = {}
        # By config key: the kernels that it has launched, and that the function's code does not name.
        self._unnamed: dict[str, set[Place]] = {}

    @contextlib.contextmanager
    def opened(self, scratch_folder: Callable[[], Path]) -> Iterator[None]:
        with super().opened(scratch_folder):
            yield
        self._collectives.raise_refusal()

    def share_among_shapes(self, shared: dict[str, Any]) -> None:
        self._needed_elsewhere = shared

    def builds(self, config: Config) -> Needs:
        """The binaries that the config has needed at another shape mostly save this one its dry run."""
        likely = self._needed_elsewhere.get(config_key(config))
        return replace(self._provide(config, Unready(likely)), is_whole=True) if likely else Needs()

    def launch_of(self, compiled: CompiledConfig) -> Launch:
        kernels: Mapping[str, Binary] = compiled.binaries
        whole = Binary({}, "", {}, None, coarsest(self._precision, *(binary.precision for binary in kernels.values())))
        key = config_key(compiled.config)
        config = dict(compiled.config)
        if key not in self._configs:
            self._configs[key] = pickle.dumps(config) if _is_plain(config) else pack(config, "a config")
        return Launch(key, whole, (1, 1, 1), self._configs[key], (), kernels=kernels)

    def time_task(self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        task = super().time_task(compiled, references, timeout)

        def complete(answer: Measurement | Unready) -> Any:
            if isinstance(answer, Unready):
                return self._provide(compiled.config, answer)
            self._note(compiled, answer)
            return task.then and task.then(answer)

        return replace(task, then=complete)

    def can_batch(self) -> bool:
        return super().can_batch() and not self._times_spoiled

    def shapes_of(self, config: Config, measurement: Measurement) -> Mapping[str, Any]:
        reductions = self.rules.reductions
        returned = ((name, shape) for name, (_, shape) in measurement.returned.items() if name in reductions)
        return {name: torch.empty(shape, dtype=reductions[name].view.dtype, device="meta") for name, shape in returned}

    def sources_of(self, config: Config) -> Mapping[str, str]:
        return kernel_traits(self._unnamed.get(config_key(config), set())) | {"settings": self._settings}

    def are_unchanged(self, sources: Mapping[str, str]) -> bool:
        kernels = dict(sources)
        if is_unchanged := kernels.pop("settings", self._settings) == self._settings and are_kernels_unchanged(kernels):
            self._kernel_traits |= kernels
        return is_unchanged

    def timing_role(self) -> Role | None:
        if self._packed.error:
            self.cannot_open(f"it cannot be sent to another: {self._packed.error}")
            return None
        return super().timing_role()

    def cannot_open(self, reason: str) -> None:
        layout = self._layout
        if self._in_caller or not self.may_run_in_caller:
            raise TuningError(f"cannot run trials of {self.name}: {reason}")
        if self.lack_of_room():
            super().cannot_open(reason)
            return
        message = (
            f"{self.name} runs in this process while it is tuned, so a config that crashes or hangs is not contained. "
            f"The cause is that {reason}"
        )
        warn_once((self.name, self.study_key.source, "in this process"), message)
        captured = {index for each in self.bound.captured if (index := layout.block_of(each.value)) is not None}
        # An address in a captured table would lead to an original.
        self._move_to_caller(range(len(layout.blocks)) if layout.holds_addresses({}) else captured)

    @functools.cached_property
    def _call_traits(self) -> dict[str, str]:
        return call_traits(self.bound.roots, self.bound.source)

    def _read_inputs(self, expected: object) -> Inputs:
        self.bound.check_space(self.config_set.space)
        # Pickling finds the last of the function's tensors, so it comes first.
        self._packed = self._packed_earlier or PackedCall.of(self.bound)
        return self.bound.read_inputs(self.timer, expected, self.checks)

    def _trial_launch(self, compiled: CompiledConfig) -> Launch:
        launch = replace(self.launch_of(compiled), is_first_call=True)
        # The first whole call fills a library's cache. If that has an entry for each config, all calls must be whole.
        if not self._is_primed or self._times_spoiled > 1:
            return launch
        return replace(launch, if_missing="go on dry" if self._may_go_dry and not self._in_caller else "stop")

    def _note(self, compiled: CompiledConfig, measurement: Measurement) -> None:
        self._is_primed = True
        key = config_key(compiled.config)
        asked = self._asked_for.get(key, {})
        self._needed_elsewhere.setdefault(key, {name: asked[name] for name in compiled.binaries if name in asked})
        for name, tensor in self.bound.tensors.items():
            if not tensor.is_leaf and f"{name}.grad" in measurement.returned:
                message = (
                    f"in trials of {self.name}, the backward pass stops at {name}, which was computed outside it. "
                    "To tune the kernels of that part of the backward pass, compute it inside the function."
                )
                warn_once((self.name, self.study_key.source, "backward"), message)

    def _provide(self, config: Config, unready: Unready) -> Needs:
        self._collectives.raise_refusal()
        if unready.needs_caller:
            self.cannot_open(unready.needs_caller)
        if unready.lacks_state_of:
            self._stateful = [*self._stateful, *unready.lacks_state_of]
            self._problem = None
        self._may_go_dry &= not unready.has_ruined_context
        if unready.has_left_garbage:
            self._times_spoiled = self._times_spoiled + 1
            self._is_primed = False
        if (namespace := unready.lacks_operators) in self._imports:
            self.cannot_open(f"no other process has its operator in torch.ops.{namespace}")
        elif namespace:
            self._imports[namespace] = modules_with_operators(namespace)
            self._problem = None
        self._asked_for.setdefault(config_key(config), {}).update(unready.missing)
        places = {each.place for each in unready.missing.values()} - self.bound.source.places
        self._unnamed.setdefault(config_key(config), set()).update(places)
        self._kernel_traits |= kernel_traits(places)
        for name, (dtype, shape) in unready.returned.items():
            if math.prod(shape):
                self._make_room(name, dtype, math.prod(shape))
        binaries = {
            name: binary_task(
                CompileJob(each.kernel, each.specialisation, self.machine.target, self._environment), name
            )
            for name, each in unready.missing.items()
        }
        launchers = self._launchers(each.signature for each in unready.missing.values())
        return Needs(binaries, launchers, fatal=unready.has_ruined_context or unready.has_left_garbage)

    def _make_room(self, name: str, dtype: str, count: int) -> None:
        """Have the copies include a region for a result. It keeps the dtype that the first config gave."""
        dtype = next((each.dtype for each in self._layout.workspaces.values() if each.name == name), dtype)
        sample = torch.empty(0, dtype=getattr(torch, dtype), device=self._layout.device)
        self._layout.make_room(
            None, Workspace(name, dtype, count * sample.itemsize, is_argument=True, is_returned=True)
        )
        if callable(rule := self.rules.checks.rule_for(name)):
            reduction = Reduction(rule, sample, self.rules.expected.get(name))
            self.rules = replace(self.rules, reductions={**self.rules.reductions, name: reduction})

    def _plan(self) -> Problem:
        call = self.bound
        checks = self.rules.checks
        exemptions = Checks(
            {name: False if rule is False else None for name, rule in checks.rules.items()}, checks.is_on
        )
        context = CallContext(
            *(self.machine.target, self._state, exemptions, self._timer, self._in_caller),
            *(self._packed.uses_torch_compile, is_distributed(), self._collectives),
        )
        places = {
            name: TensorPlace(self._layout.view_pointer(t), type(t), t.requires_grad)
            for name, t in call.tensors.items()
        }
        shapes = {
            name: tuple(values.shape)
            for name, values in self.rules.expected.items()
            if call.is_result(name) and not callable(checks.rule_for(name))
        }
        sent = call if self._in_caller else self._packed
        imports = [name for names in self._imports.values() for name in names] + self._stateful
        loader = FunctionLoader(sent, places, call.positional_names, context, self._prepare_worker, imports)
        return replace(super()._plan(), load_function=loader, expected_shapes=shapes)


def _is_plain(config: Config) -> bool:
    """`pack` takes milliseconds to find the user's modules, which numbers and strings do not need."""
    return all(plain(value) is value for value in config.values())
