"""A plain function that launches Triton kernels, as a tunable."""

import contextlib
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from smarttune.bench.compare import coarsest
from smarttune.bench.launch import Launch, Problem, Unready
from smarttune.bench.output_rules import Reduction
from smarttune.bench.tensors import Workspace
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.function_arguments import FunctionCall
from smarttune.calls.function_identity import (
    FunctionSource,
    Place,
    are_kernels_unchanged,
    kernel_traits,
    settings_of,
)
from smarttune.calls.function_packing import FunctionLoader, PackedCall, TensorPlace, modules_with_operators
from smarttune.calls.function_worker import CallContext
from smarttune.calls.identity import binary_variables, compiler_name, describe_arguments
from smarttune.calls.on_device import DeviceTunable, coarsest_float
from smarttune.core.backend import Binary, CompiledConfig, Incomplete, Measurement, Role, Task
from smarttune.core.checks import Checks
from smarttune.core.config import Config, config_key, digest, plain
from smarttune.core.errors import TuningError, warn_once
from smarttune.core.keys import StudyKey
from smarttune.torch_compat.side_effects import Collectives, is_distributed
from smarttune.torch_compat.state import TorchState
from smarttune.triton_compat.compile_worker import CompileJob, compile_job
from smarttune.triton_compat.shipping import pack


class FunctionTunable(DeviceTunable):
    """One call of a function, whose binaries and results are found by calling it in the timing worker."""

    has_functions = specialises_in_worker = True
    # The function may derive constexprs from the sizes of its tensors.
    shares_binaries = False
    kind_of_compilation = Task

    def __init__(
        self,
        call: FunctionCall,
        config_set: ConfigSet,
        timer: str,
        expected: object,
        checks: Checks,
        prepare: Callable[[], object] | None = None,
        packed: PackedCall | None = None,
    ) -> None:
        """`prepare` runs in the timing worker before the function does. A call may have been `packed` earlier."""
        call.check_space(config_set.space)
        self._call = call
        self._prepare = prepare
        self._packed = packed or PackedCall.of(call)
        inputs = call.read_inputs(timer, expected, checks)
        key, specialisation, sizes = describe_arguments(call.keyed_arguments(), (), inputs.layout.as_address)
        conditions = function_conditions(call.source)
        identity = call.name, call.source.digest, inputs.machine.name, compiler_name(), timer
        study_key = StudyKey(
            *identity,
            key,
            digest(specialisation, conditions),
            sizes,
            conditions=conditions,
            architecture=inputs.machine.target.name,
        )
        super().__init__(study_key, config_set, inputs)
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
        # By config key: the kernels that it has launched, and that the function's code does not name.
        self._unnamed: dict[str, set[Place]] = {}

    @contextlib.contextmanager
    def opened(self, scratch_folder: Callable[[], Path]) -> Iterator[None]:
        with super().opened(scratch_folder):
            yield
        self._collectives.raise_refusal()

    def compile_task(self, config: Config) -> Incomplete:
        return Incomplete()

    def launch_of(self, compiled: CompiledConfig) -> Launch:
        kernels: Mapping[str, Binary] = compiled.binary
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

    def shapes_of(self, config: Config, measurement: Measurement) -> Mapping[str, Any]:
        reductions = self.rules.reductions
        returned = ((name, shape) for name, (_, shape) in measurement.returned.items() if name in reductions)
        return {name: torch.empty(shape, dtype=reductions[name].view.dtype, device="meta") for name, shape in returned}

    def sources_of(self, config: Config) -> Mapping[str, str]:
        return kernel_traits(self._unnamed.get(config_key(config), set())) | {"settings": self._settings}

    def are_unchanged(self, sources: Mapping[str, str]) -> bool:
        kernels = dict(sources)
        if is_unchanged := kernels.pop("settings", self._settings) == self._settings and are_kernels_unchanged(kernels):
            self.kernel_traits |= kernels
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
        captured = {index for each in self._call.captured if (index := layout.block_of(each.value)) is not None}
        # An address in a captured table would lead to an original.
        self._move_to_caller(range(len(layout.blocks)) if layout.holds_addresses({}) else captured)

    def _trial_launch(self, compiled: CompiledConfig) -> Launch:
        launch = replace(self.launch_of(compiled), is_first_call=True)
        # The first whole call fills a library's cache. If that has an entry for each config, all calls must be whole.
        if not self._is_primed or self._times_spoiled > 1:
            return launch
        return replace(launch, if_missing="go on dry" if self._may_go_dry and not self._in_caller else "stop")

    def _note(self, compiled: CompiledConfig, measurement: Measurement) -> None:
        self._is_primed = True
        for name, tensor in self._call.tensors.items():
            if not tensor.is_leaf and f"{name}.grad" in measurement.returned:
                message = (
                    f"in trials of {self.name}, the backward pass stops at {name}, which was computed outside it. "
                    "To tune the kernels of that part of the backward pass, compute it inside the function."
                )
                warn_once((self.name, self.study_key.source, "backward"), message)

    def _provide(self, config: Config, unready: Unready) -> Incomplete:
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
        places = {each.place for each in unready.missing.values()} - self._call.source.places
        self._unnamed.setdefault(config_key(config), set()).update(places)
        self.kernel_traits |= kernel_traits(places)
        for name, (dtype, shape) in unready.returned.items():
            if math.prod(shape):
                self._make_room(name, dtype, math.prod(shape))
        jobs = {
            name: CompileJob(each.kernel, each.specialisation, self.machine.target, self._environment)
            for name, each in unready.missing.items()
        }
        fatal = unready.has_ruined_context or unready.has_left_garbage
        return Incomplete({name: self.kind_of_compilation(compile_job, (job,)) for name, job in jobs.items()}, fatal)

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
        call = self._call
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
        loader = FunctionLoader(sent, places, call.positional_names, context, self._prepare, imports)
        return replace(super()._plan(), load_function=loader, expected_shapes=shapes)


def function_conditions(source: FunctionSource) -> dict[str, str]:
    found = {"variables": binary_variables(), "deterministic": settings_of(source).get("deterministic", "")}
    return {name: value for name, value in found.items() if value}


def _is_plain(config: Config) -> bool:
    """`pack` takes milliseconds to find the user's modules, which numbers and strings do not need."""
    return all(plain(value) is value for value in config.values())
