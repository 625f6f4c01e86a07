"""The base of all calls that are timed by the GPU harness, whoever compiles them."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from smarttune.bench import driver, timing_worker
from smarttune.bench.compare import coarsest_stored
from smarttune.bench.launch import Launch, Problem
from smarttune.bench.machine import Machine
from smarttune.bench.output_rules import OutputRules
from smarttune.bench.planning import Planner, Staging
from smarttune.bench.tensors import Layout, Workspace, dtype_name, named_tensors
from smarttune.calls.checks_on_copies import Check, OtherWinner, OutputChecks
from smarttune.calls.config_set import ConfigSet
from smarttune.core.backend import CompiledConfig, Measurement, Role, Task
from smarttune.core.checks import Checks
from smarttune.core.config import Config, config_key
from smarttune.core.errors import TuningError, warn, warn_once, warn_or_log
from smarttune.core.host import Environment
from smarttune.engine.call import Call
from smarttune.triton_compat.compile_worker import COMPILER, launcher_tasks
from smarttune.triton_compat.routing import outside_route

# The copies of all searches in a timing worker take at most this share of the device's memory, unless they are of one.
RESIDENT_SHARE = 0.1


@dataclass(frozen=True)
class Inputs:
    """The arguments to tune on, with where they lie, how outputs are checked, and which timer is used."""

    arguments: Mapping[str, Any]
    layout: Layout
    machine: Machine
    rules: OutputRules
    timer: str

    @classmethod
    def read(cls, arguments: Mapping[str, Any], timer: str, expected: object, checks: Checks) -> "Inputs":
        layout = Layout(arguments)
        rules = OutputRules.read(arguments, expected, checks)
        return cls(arguments, layout, Machine.of(layout.device), rules, timer)


class DeviceCall(Call):
    """A call whose trials run in a timing worker, on copies of the inputs.

    Making one is cheap, and enough to look its winner up. A search needs `load` first, which reads the inputs.
    """

    config_set: ConfigSet
    machine: Machine
    compile_role = COMPILER
    # Whether some launch is a user's function, and no Triton binary.
    has_functions = False
    # Whether it is such a function that launches the Triton kernels.
    specialises_in_worker = False
    # Whether trials move to the caller's process and its tensors, if no timing worker can take them.
    may_run_in_caller = True
    # Whether the user's `expected` is a function, so that outputs can be checked on other inputs too.
    can_compute_expected = False

    def load(self, inputs: Inputs) -> None:
        """Get ready for one search on these inputs."""
        machine = self.machine = inputs.machine
        self.space = self.config_set.space
        self.space_digest = self.config_set.digest
        self.notes = self.config_set.notes
        self.device = machine.place
        self.is_gpu_timing = machine.gpu is not None
        self.max_registers = machine.target.max_registers
        self.processors = machine.processors
        self.rules = inputs.rules
        self.has_expected = bool(self.rules.expected)
        self.checks_outputs = self.votes = self.rules.checks.is_on
        self._other_winner: OtherWinner | None = None
        self._layout = inputs.layout
        self._timer = inputs.timer
        self._checks = OutputChecks(self._layout)
        # The workspaces that the problem was planned with. If a hook grows one, it is planned again.
        self._workspaces: dict[int, Workspace] = {}
        self._environment = Environment.capture()
        self._staging: Staging | None = None
        self._problem: Problem | None = None
        # Once trials have moved to the caller's process: the blocks for which they use the caller's own memory.
        self._in_place: Collection[int] | None = None

    def compare_with(self, other: OtherWinner) -> None:
        """Have the output of another implementation's winner take the place of the vote."""
        self._other_winner = other
        self.votes = False

    def compute_expected(self) -> Any:
        """Call the user's `expected`, if that is a function."""
        return None

    @abc.abstractmethod
    def launch_of(self, compiled: CompiledConfig) -> Launch:
        """How to launch the config. It stays valid while the call is `opened`."""

    def shapes_of(self, config: Config, measurement: Measurement) -> Mapping[str, Any]:
        """By name, tensors that stand for the outputs whose shapes depend on the config."""
        return {}

    def as_other_winner(self, compiled: CompiledConfig, name: str) -> OtherWinner:
        return self._checks.as_other_winner(self.launch_of(compiled), name)

    def doubt_about(self, config: Config) -> str:
        return self._checks.doubts.get(config_key(config), "")

    @contextlib.contextmanager
    def opened(self, scratch_folder: Callable[[], Path]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._staging is None:
                self._staging = Staging(scratch_folder)
                stack.callback(self._release)
            self.machine.finish_pending_work()
            stack.callback(self._close_in_caller)
            yield

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self.machine.current(), outside_route():
            yield

    def copies(self) -> tuple[str, float]:
        """A user's function may set any state of its process, so it has the worker to itself."""
        assert self._staging is not None
        is_alone = self.has_functions or self._in_caller
        # The working memory, its original and a reference output.
        return self._staging.name, math.inf if is_alone else 3 * self._input_bytes

    def room_for_others(self) -> float:
        return -1.0 if self.is_device_crowded() else RESIDENT_SHARE * self.machine.memory_bytes - self.copies()[1]

    def lack_of_room(self) -> str | None:
        return self.machine.lack_of_room(2 * self._input_bytes)

    def is_device_crowded(self) -> bool:
        return self.machine.is_crowded()

    def timing_role(self) -> Role | None:
        machine = self.machine
        shortage = self.lack_of_room()
        if shortage is not None:
            self.cannot_open(shortage)
            return None
        if machine.index is not None and driver.uses_mps(machine.index):
            message = (
                f"{machine.name} is shared through MPS, where a fault in one process reaches all the others. "
                "A config that crashes or hangs is not contained, and can end this program and its neighbours."
            )
            warn_once(("MPS", machine.place), message, warn_or_log)
        return timing_role_on(machine, has_functions=self.has_functions, specialises=self.specialises_in_worker)

    def open_task(self, kept: Sequence[str]) -> Task:
        return self.timing_task(timing_worker.open_problem, kept)

    def cannot_open(self, reason: str) -> None:
        if self.machine.gpu is None or self._in_caller or not self.may_run_in_caller:
            raise TuningError(f"cannot run trials of {self.name}: {reason}")
        warn(
            f"timing {self.name} in this process, on the caller's own tensors, because {reason}. What it writes "
            "is restored, but a config that hangs or writes out of bounds is not contained."
        )
        self._move_to_caller(range(len(self._layout.blocks)))

    def time_task(self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        return self._checking_task(compiled, references, timeout, repeats=False)

    def repeat_task(self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        return self._checking_task(compiled, references, timeout, repeats=True)

    def finals_task(self, finalists: Sequence[CompiledConfig], timeout: float) -> Task:
        return self.timing_task(
            timing_worker.time_finals, list(map(self.launch_of, finalists)), timeout, self.space.baseline is not None
        )

    def close_task(self, kept: Sequence[str]) -> Task:
        return Task(timing_worker.close_problems, (kept,), in_caller=self._in_caller)

    @property
    def problem(self) -> Problem:
        if self._problem is None or self._workspaces != self._layout.workspaces:
            self._workspaces, self._problem = dict(self._layout.workspaces), self._plan()
        return self._problem

    def timing_task(self, function: Callable[..., Any], *args: Any) -> Task:
        """A task whose function takes the problem and these arguments."""
        return Task(function, (self.problem, *args), in_caller=self._in_caller)

    def planner(self, rules: OutputRules) -> Planner:
        assert self._staging is not None
        return Planner(self._layout, rules, self._staging, self._in_place)

    @property
    def _input_bytes(self) -> int:
        return sum(block.size for block in self._layout.blocks)

    @property
    def _in_caller(self) -> bool:
        return self._in_place is not None

    def _move_to_caller(self, in_place: Collection[int]) -> None:
        self._in_place = in_place
        self._problem = None
        self._checks.fixed_regions = in_place

    def _close_in_caller(self) -> None:
        if self._in_caller and self._staging is not None:
            with contextlib.suppress(driver.DriverError):
                timing_worker.close_problem(self._staging.name)

    def _release(self) -> None:
        assert self._staging is not None
        self._staging.close()
        self._staging = self._problem = None

    def _launchers(self, signatures: Iterable[dict[str, Any]]) -> list[Task]:
        return launcher_tasks(signatures, self.machine.target, self._environment) if self.machine.gpu else []

    def _trial_launch(self, compiled: CompiledConfig) -> Launch:
        return self.launch_of(compiled)

    def _reference_launch(self, compiled: CompiledConfig) -> Launch:
        launch = self.launch_of(compiled)
        return replace(launch, is_confirmed=launch.key in self._checks.confirmed)

    def _checking_task(
        self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float, *, repeats: bool
    ) -> Task:
        other_winner = self._other_winner
        launch = self.launch_of(compiled)
        others = [other_winner.launch] if other_winner else list(map(self._reference_launch, references))
        if repeats:
            task = self.timing_task(timing_worker.check_repeats, launch, others, timeout)
        else:
            task = self.timing_task(
                timing_worker.time_trial, self._trial_launch(compiled), others, timeout, self.best_ms
            )
        check = Check(compiled.config, launch, others, timeout, repeats, other_winner)
        return replace(task, then=functools.partial(self._checks.complete, self, check))

    def _plan(self) -> Problem:
        planner = self.planner(self.rules)
        return planner.problem(self.machine.gpu, self._timer, self._environment, has_functions=self.has_functions)


def timing_role_on(machine: Machine, *, has_functions: bool = False, specialises: bool = False) -> Role:
    with_torch = has_functions or (machine.gpu is not None and machine.target.backend == "hip")
    return timing_worker.timing_role(machine.place, machine.gpu, with_torch=with_torch, specialises=specialises)


def coarsest_float(arguments: Mapping[str, Any]) -> str:
    """The tolerance that the arguments set, for code without IR."""
    return coarsest_stored(dtype_name(tensor) for _, tensor in named_tensors(arguments))
