"""What all backends share that time on copies of a call's tensors, whoever compiled the kernel."""

import abc
import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from smarttune.backends.triton import runtime, timing_worker
from smarttune.backends.triton.environment import Environment
from smarttune.backends.triton.launch import Launch, Problem
from smarttune.backends.triton.machine import Machine
from smarttune.backends.triton.staging import Stage
from smarttune.backends.triton.tensors import Layout
from smarttune.core.backend import Candidate, Failure, Role, Task
from smarttune.core.config import Config
from smarttune.core.errors import TuningError, warn


class CopyingBackend(abc.ABC):
    # Whether some launch is a user's function, and no Triton binary.
    has_functions = False

    def __init__(
        self, name: str, layout: Layout, machine: Machine, expected: Mapping[str, tuple[Any, Any]], timer: str
    ) -> None:
        self.name, self.machine = name, machine
        self._layout, self._expected, self._timer = layout, expected, timer
        # A launch of another implementation, whose outputs stand in for `expected`.
        self.reference: Launch | None = None
        self._environment = Environment.capture()
        self._stage: Stage | None = None
        self._problem: Problem | None = None
        self._in_place = False
        # For a head start on Triton's launcher.
        self._signature: dict[str, Any] | None = None

    @abc.abstractmethod
    def compile_task(self, config: Config) -> Task | Failure: ...

    @abc.abstractmethod
    def launch_of(self, candidate: Candidate) -> Launch:
        """It is good until the session ends."""

    def check(self, configs: Sequence[Config]) -> None:
        """Raise if none of these configs can be launched, whatever their binaries."""
        return

    def grid_of(self, config: Config) -> tuple[int, ...] | None:
        return None

    def as_users_config(self, config: Config) -> Any:
        return dict(config)

    @property
    def votes(self) -> bool:
        return not self._expected and self.reference is None

    @contextlib.contextmanager
    def session(self, folder: Callable[[], Path]) -> Iterator[None]:
        """All memory and files that the search needs in the caller's process go when the outermost session ends."""
        with contextlib.ExitStack() as stack:
            if self._stage is None:
                self._stage = Stage(folder)
                stack.callback(self._release)
            stack.enter_context(self.machine.current())
            stack.callback(self._close_in_place)
            yield

    def timing_role(self) -> Role | None:
        """The kind of timing worker to start, or None if the GPU has no room for one."""
        machine, regions = self.machine, sum(block.size for block in self._layout.blocks)
        shortage = machine.lack_of_room(2 * regions)
        if shortage is not None:
            self.cannot_open(shortage)
            return None
        with_torch = self.has_functions or (machine.gpu is not None and machine.target.backend == "hip")
        return timing_worker.timing_role(machine.place, machine.gpu, with_torch=with_torch)

    def open_task(self) -> Task:
        signature = self._signature if self.machine.target.backend == "cuda" else None
        return self._timing_task(timing_worker.open_problem, signature)

    def cannot_open(self, reason: str) -> None:
        if self.machine.gpu is None or self._in_place:
            raise TuningError(f"cannot run trials of {self.name}: {reason}")
        warn(
            f"timing {self.name} in this process, on the caller's own tensors, because {reason}. What it writes "
            "is restored, but a config that hangs or writes out of bounds is not contained."
        )
        self._in_place, self._problem = True, None

    def time_task(self, candidate: Candidate, witnesses: Sequence[Candidate], timeout: float) -> Task:
        launch = self.launch_of(candidate)
        if self.reference is not None:
            return self._timing_task(timing_worker.time_against, launch, self.reference, timeout)
        return self._timing_task(timing_worker.time_trial, launch, list(map(self.launch_of, witnesses)), timeout)

    def finals_task(self, finalists: Sequence[Candidate], timeout: float) -> Task:
        return self._timing_task(timing_worker.time_finals, list(map(self.launch_of, finalists)), timeout)

    def close_task(self) -> Task:
        return Task(timing_worker.close_problem, in_caller=self._in_place)

    def _close_in_place(self) -> None:
        if self._in_place:
            with contextlib.suppress(runtime.DriverError):
                timing_worker.close_problem()

    def _release(self) -> None:
        assert self._stage is not None
        self._stage.close()
        self._stage = self._problem = None

    def _timing_task(self, function: Callable[..., Any], *args: Any) -> Task:
        if self._problem is None:
            assert self._stage is not None
            layout, in_place = self._layout, self._in_place
            self._problem = Problem(
                uuid.uuid4().hex,
                self._stage.regions(layout, in_place=in_place),
                layout.outputs(),
                self._stage.expectations(layout, self._expected, in_place=in_place),
                self.machine.gpu,
                in_place,
                self._timer,
                self.has_functions,
                self._environment,
            )
        return Task(function, (self._problem, *args), in_caller=self._in_place)
