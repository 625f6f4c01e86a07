"""What a kernel's call and a function's have in common: a tuner can look their winners up, and take their snapshots."""

import abc
import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from triton import JITFunction

from smarttune.bench.sandbox import Snapshot, SnapshotBlocks
from smarttune.bench.tensors import Layout, may_be_address
from smarttune.calls.function_arguments import BoundFunction
from smarttune.calls.function_clones import with_present_variables
from smarttune.calls.kernel_arguments import BoundKernel
from smarttune.calls.on_device import DeviceCall, Inputs
from smarttune.core.checks import Checks
from smarttune.core.config import Config, Plain
from smarttune.core.keys import DispatchKey, StudyKey
from smarttune.engine.call import value_traits
from smarttune.torch_compat.state import keeping_random_state
from smarttune.triton_compat.compiler import Specialisation, compiler_name

C = TypeVar("C", bound="KeyedCall")


class Description(NamedTuple):
    """A call's arguments, as a study's key has them."""

    arguments: Mapping[str, Plain]
    # Calls with the same one need the same binaries.
    specialisation: str
    sizes: tuple[int, ...]


class KeyedCall(DeviceCall):
    """A user's call with the config left open. Each part of it is worked out when it is first needed."""

    def __init__(
        self,
        args: Any,
        kwargs: Any,
        *,
        timer: str = "device",
        checks: Checks | None = None,
        expected_from: Callable[..., Any] | None = None,
    ) -> None:
        """`expected_from` computes the right outputs from the arguments."""
        self.args = args
        self.kwargs = kwargs
        self.timer = timer
        self.checks = checks or Checks()
        self.can_compute_expected = expected_from is not None
        # The copies that the arguments are views of, if they are.
        self.snapshot: Snapshot | None = None
        self._expected_from = expected_from

    @functools.cached_property
    @abc.abstractmethod
    def bound(self) -> BoundKernel | BoundFunction:
        """The code, with the arguments by name."""

    @abc.abstractmethod
    def conditions(self, constants: Mapping[str, Any]) -> dict[str, str]:
        """What a time depends on besides its key. `constants` are the arguments whose values are part of that key."""

    @abc.abstractmethod
    def describe(self, is_address: Callable[[Any], object]) -> Description:
        """`is_address` says which whole numbers are the addresses of tensors."""

    @abc.abstractmethod
    def layout_to_copy(self, *, reads_tables: bool) -> Layout:
        """The memory that a search needs. Raises `EmptyLaunch` if it is plain that there is nothing to time."""

    @abc.abstractmethod
    def on_snapshot(self, layout: Layout, shared: SnapshotBlocks | None = None) -> "KeyedCall":
        """The same call on copies of that memory, which holds none of the caller's tensors. Some may be `shared`."""

    @abc.abstractmethod
    def _read_inputs(self, expected: object) -> Inputs: ...

    @functools.cached_property
    def name(self) -> str:  # type: ignore[override]
        return self.bound.name

    @functools.cached_property
    def description(self) -> Description:
        """The description that needs no look into any tensor."""
        return self.describe(may_be_address)

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The arguments, under the names that the output check has for their tensors."""
        return self.bound.given

    def prepared(self: C, expected: object = None) -> C:
        """This call, ready for one search on its own arguments. Raises if they or the configs are invalid."""
        self.load(self._read_inputs(self.compute_expected() if self.can_compute_expected else expected))
        return self

    def key_for(self, key: Mapping[str, Plain], timer: str, conditions: Mapping[str, str]) -> DispatchKey:
        """What a tuner's winner is stored under, given the values that the user's `key=` names."""
        return DispatchKey(*self._identity(timer), key, conditions=conditions, architecture=self.machine.target.name)

    def can_batch(self) -> bool:
        has_one_check = self._checks.keeps_the_inputs or (self.trusts_baseline and self.best_ms < math.inf)
        return not self._in_caller and (has_one_check or not self.checks_outputs)

    def specialisation_of(self, config: Config | None) -> str:
        """Calls that give the same text for a config need the same binary for it."""
        return self.description.specialisation

    def has_binary(self, config: Config) -> bool | None:
        """Whether the caller could launch the config without compiling, or None if that cannot be known."""
        return None

    def foreseen_launches(self, config: Config) -> list[tuple[JITFunction, Specialisation]]:
        """The binaries that the config would launch, if a search has found that out or it is plain without one."""
        return []

    def launch_traits(self, tuned: Mapping[str, Any]) -> dict[str, str]:
        """Digests of what a launch with these values depends on, and that a stored config does not show."""
        return value_traits(tuned)

    def freeze_callbacks(self) -> bool:
        """On a snapshot, fix the variables of the user's callbacks. Says whether they can then run after the call."""
        return True

    def compute_expected(self) -> Any:
        """The function takes a dict of the arguments, as a heuristic does, or those that it names."""
        function = self._expected_from
        assert function is not None
        given = self.bound.given
        parameters = list(inspect.signature(function).parameters.values())
        required = [each for each in parameters if each.default is each.empty]
        named = [each.name for each in required if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        kinds = {each.kind for each in parameters}
        on_snapshot = self.snapshot.redirecting() if self.snapshot else contextlib.nullcontext()
        with keeping_random_state(), torch.no_grad(), on_snapshot:
            if len(required) == len(named) == 1 and named[0] not in given:
                return function(dict(given))
            if set(named) <= given.keys() and inspect.Parameter.VAR_POSITIONAL not in kinds:
                wanted = given if inspect.Parameter.VAR_KEYWORD in kinds else [each.name for each in parameters]
                return function(**{name: given[name] for name in wanted if name in given})
            return function(*self.args, **self.kwargs)

    def _identity(self, timer: str) -> tuple[str, str, str, str, str]:
        return self.name, self.bound.source.digest, self.machine.name, compiler_name(), timer

    def _study_key(self, description: Description, conditions: Mapping[str, str]) -> StudyKey:
        architecture = self.machine.target.name
        return StudyKey(*self._identity(self._timer), *description, conditions=conditions, architecture=architecture)

    def _moved_to(self: C, snapshot: Snapshot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> C:
        """A copy with the snapshot's arguments. The subclass gives it their `bound` form."""
        moved = copy.copy(self)
        vars(moved).update(config_set=self.config_set, snapshot=snapshot, args=args, kwargs=kwargs)
        vars(moved).update(_expected_from=with_present_variables(self._expected_from, snapshot.counterpart))
        return moved
