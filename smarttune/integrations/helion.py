"""Searching in place of Helion's own autotuner. A Helion kernel is a function whose source depends on the config."""

import contextlib
import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import helion
import torch
from triton import knobs

from smarttune.bench.launch import Launch
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.function import FunctionCall
from smarttune.calls.function_arguments import BoundFunction
from smarttune.calls.function_variables import reachable
from smarttune.core.backend import Compiled, CompiledConfig, Needs, Role, Task
from smarttune.core.checks import Checks
from smarttune.core.config import Config, config_key, digest
from smarttune.core.errors import LOGGER, SettingError, UnsupportedError, describe
from smarttune.core.settings import read_flag, resolve_settings
from smarttune.core.syntax import text_digest
from smarttune.dispatch.strict import refusal
from smarttune.engine.events import Decision
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import SESSION
from smarttune.integrations import helion_hooks, helion_worker
from smarttune.integrations.helion_hooks import RUNTIME, VERSION, HelionKernel, Untimed
from smarttune.integrations.helion_source import HostFunction
from smarttune.integrations.helion_worker import Generated, Generator
from smarttune.integrations.takeover import Takeover
from smarttune.search.constants import HIGH_DIMENSIONAL
from smarttune.search.space import Axis, SeededSpace, Space
from smarttune.triton_compat.compile_worker import COMPILER

# A fork that has not generated the first source by then has met a lock that another thread held.
FORK_SECONDS = 20.0
# What Helion's effort "quick" changes.
QUICK = replace(HIGH_DIMENSIONAL, initial_design=15, min_patience=15, longest_patience=1.5, progress=0.03, tie=0.02)


# That of the installation, while there is one.
_takeovers: list[Takeover] = []
_without_installation = Takeover("Helion")


def space_of(kernel: HelionKernel) -> tuple[Space, list[Config]]:
    """The space, with Helion's default as its baseline if the user's filter allows that, and what to try first."""
    default = kernel.normalise(kernel.default)
    starts = [kernel.default, *kernel.seeds]
    seeds = [config for config in map(kernel.normalise, kernel.seeds) if config is not None]
    known = [*starts, *seeds, *filter(None, [default])]
    axes = []
    for name, values in kernel.values.items():
        axis = Axis(name, [*values, *(config[name] for config in known)])
        axis.is_size = axis.is_size and name in kernel.sizes
        axis.is_minor = name not in kernel.major
        axes.append(axis)
    space = SeededSpace(axes, known, kernel.normalise, kernel.joint_steps)
    if default is None:
        return space, seeds
    start = space.point(default)
    assert start is not None, "the axes have the default's values"
    # The initial design changes one minor parameter at a time, so it cannot show the model what pays only together.
    return space.with_baseline(default), [*seeds, *map(space.config, space.joint_neighbours(start))]


class HelionCall(FunctionCall):
    """One call of a Helion kernel. Each trial runs the whole host function, as generated for its config."""

    # A config that hangs must not take the program with it. Helion's own tuner can contain that too.
    may_run_in_caller = False
    is_users_space = False

    def __init__(self, kernel: HelionKernel, timer: str, checks: Checks) -> None:
        """The user's `checks` come before Helion's tolerances."""
        space, self.first = space_of(kernel)
        self._kernel = kernel
        self._id = uuid.uuid4().hex
        self._example = kernel.source(kernel.default)
        self._host = HostFunction(kernel.name, kernel.arg_names, self._example, RUNTIME)
        super().__init__(self._host, kernel.args, None, ConfigSet(space, {}), RUNTIME.load, timer=timer)
        self.checks = _with_helions_checks(checks, kernel, self.bound)
        self.prepared(_expected(kernel, self.bound) if self.checks.is_on else None)
        # The generated source covers all else that a time depends on, such as helpers, globals and settings.
        conditions = {**self.study_key.conditions, "helion": digest(VERSION, self._example)}
        self.study_key = replace(self.study_key, source=text_digest(kernel.text), conditions=conditions)
        self._generates_in_workers = False

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Around the search. A bound kernel cannot be pickled, so the compile workers are forks of this process."""
        if timer := self.timing_role():
            SESSION.engine.start_early(timer)
        role = Role(f"compile {self._id}", Task(helion_worker.prepare_fork, (self._id,)), forks=True, inherits=True)
        kernel = self._kernel
        helion_worker.GENERATORS[self._id] = Generator(kernel.source, self._host, kernel.args, self._layout.device)
        try:
            # Triton cannot compile in a process that it has set up for its interpreter.
            self._generates_in_workers = not knobs.runtime.interpret and self._works_in_a_fork(role)
            self.compile_role = role if self._generates_in_workers else COMPILER
            yield
        finally:
            del helion_worker.GENERATORS[self._id]
            SESSION.pool.retire(role)

    def builds(self, config: Config) -> Needs:
        if self._generates_in_workers:
            task = Task(helion_worker.build, (self._id, config, self.machine.target))
            return Needs({_source_name(config): task}, is_whole=True)
        return Needs({_source_name(config): Task(helion_worker.generate, (self._id, config), in_caller=True)})

    def launch_of(self, compiled: CompiledConfig) -> Launch:
        kernels = dict(compiled.binaries)
        generated: Generated = kernels.pop(_source_name(compiled.config))
        launch = super().launch_of(CompiledConfig(compiled.config, {**generated.kernels, **kernels}))
        return replace(launch, arguments=pickle.dumps({"source": generated.source}))

    def sources_of(self, config: Config) -> Mapping[str, str]:
        return {}

    def confirm(self, winner: CompiledConfig) -> None:
        """Raise unless Helion, in this process, generates the very source that was checked."""
        if self._kernel.source(winner.config) != _generated(winner).source:
            raise UnsupportedError("its source for the winner differs from one process to another")

    def _works_in_a_fork(self, role: Role) -> bool:
        helion_worker.remember_gpus()
        task = Task(helion_worker.generate, (self._id, self._kernel.default, self.machine.target))
        done = SESSION.engine.run_task(role, task, FORK_SECONDS)
        if isinstance(done.answer, Compiled) and done.answer.binary.source == self._example:
            return True
        reason = done.crash or getattr(done.answer, "error", "they generate another source")
        LOGGER.info("%s has its sources generated one by one, because workers cannot: %s", self.name, reason)
        return False


def _source_name(config: Config) -> str:
    return f"the source of {config_key(config)}"


def _generated(compiled: CompiledConfig) -> Generated:
    found: Generated = compiled.binaries[_source_name(compiled.config)]
    return found


def _with_helions_checks(checks: Checks, kernel: HelionKernel, call: BoundFunction) -> Checks:
    helions = Checks.read(dict.fromkeys(["return", *call.tensors], kernel.tolerance) if kernel.tolerance else None)
    return Checks({**helions.rules, **checks.rules}, checks.is_on and kernel.is_checked)


def _expected(kernel: HelionKernel, call: BoundFunction) -> dict[str, Any] | None:
    """What the user's baseline function returns, and the arguments that it changes."""
    if (outputs := kernel.baseline_outputs()) is None:
        return None
    returned, copies = outputs
    after = (each for name, value in zip(kernel.arg_names, copies, strict=True) for each in reachable(value, name))
    changed = {
        each.name: each.value
        for each in after
        if each.name in call.tensors and not torch.equal(_bytes(each.value), _bytes(call.tensors[each.name]))
    }
    return changed | ({"return": returned} if reachable(returned, "return", is_result=True) else {})


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().flatten().view(torch.uint8)


@contextlib.contextmanager
def installed(takeover: Takeover) -> Iterator[None]:
    """Entering it raises `UnsupportedError` if this Helion lacks the hook."""
    with helion_hooks.as_default_autotuner():
        _takeovers.append(takeover)
        try:
            yield
        finally:
            _takeovers.pop()


def _tune(open_kernel: Callable[[], HelionKernel], name: str, skips_cache: bool) -> helion.Config | None:
    takeover = next(iter(_takeovers), _without_installation)
    if SESSION.mode_of().name == "strict":
        raise refusal(f"Helion's cache has no winner of {name} for this call")
    if not SESSION.mode_of().may_time:
        SESSION.announce(Decision(name, {}, {}, "fallback", reason="Helion's cache has no winner for it"))
        raise Untimed
    try:
        return _search(open_kernel(), takeover, resume=SESSION.mode_of().name != "retune" and not skips_cache)
    except (SettingError, Warning):
        raise
    except Exception as error:
        takeover.leave(name, f"{name} is left to Helion's own tuner: {describe(error)}", name)
        return None


def _search(kernel: HelionKernel, takeover: Takeover, *, resume: bool) -> helion.Config:
    began = time.perf_counter()
    settings = resolve_settings(**kernel.limits, overlap=read_flag("HELION_AUTOTUNE_OVERLAP_COMPILATION"))
    call = HelionCall(kernel, settings.timer, takeover.checks_of(kernel.name))
    constants = QUICK if kernel.is_quick else HIGH_DIMENSIONAL
    options = SearchOptions(began=began, resume=resume, first=call.first, constants=constants)
    with call.generating():
        outcome = SESSION.submit(call, settings, options).result()
    call.confirm(outcome.compiled)
    return kernel.as_own(takeover.keep(call, outcome, "Helion's cache has no winner for it"))


helion_hooks.register(_tune)
