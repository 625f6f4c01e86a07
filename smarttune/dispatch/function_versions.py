"""Noticing that something which a tuned function reads has changed, quickly enough to do it at every call."""

import collections
import contextlib
import copy
import functools
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from smarttune.core.errors import warn
from smarttune.core.syntax import instructions
from smarttune.tunables.function_identity import FunctionSource, call_traits, settings_of, state_in
from smarttune.tunables.function_variables import SCALARS, Reach, attributes_of, is_library_module

# A program may switch between a few versions, and their guards are kept.
_KEPT_GUARDS = 8
MANY_VERSIONS = 16
# Comparing a larger NumPy array would take longer than a launch, so that counts only as the same object.
_MAX_ARRAY_BYTES = 4096
_MODULE_INTERNALS = {"_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl"}


class _Test(NamedTuple):
    """One comparison in a guard."""

    variable: str
    expression: str
    # Whether it is about what a container or an array holds.
    is_of_content: bool = False


class Guard:
    """A test of whether all that a function reads is still as it was when the guard was made."""

    def __init__(self, roots: Sequence[object], source: FunctionSource, ignored: Collection[str]) -> None:
        """The `ignored` variables are not tested, and nor is what they hold."""
        self._scope: dict[str, Any] = {}
        state = state_in(Reach(*roots, enters_packages=False))
        reach = Reach(*roots, enters_packages=False, ignored={*ignored, *state, *_MODULE_INTERNALS})
        self._tests = [*self._of_settings(source), *self._of_variables(reach), *self._of_contents(reach)]
        # One expression takes a fraction of the time that a loop would.
        self.holds = self._function(" and ".join(test.expression for test in self._tests))

    def failed_tests(self) -> list[_Test]:
        return [test for test in self._tests if not self._function(test.expression)()]

    def _function(self, expression: str) -> Callable[[], bool]:
        made: dict[str, Callable[[], bool]] = {}
        body = f"try: return True if {expression} else False\n except Exception: return False"
        exec(f"def holds():\n {body}", self._scope, made)
        return made["holds"]

    def _of_settings(self, source: FunctionSource) -> Iterator[_Test]:
        getters = [torch._C._get_deterministic_algorithms]
        if "tf32" in settings_of(source):
            getters.append(functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"))
        for getter in getters:
            yield _Test("a setting of torch", self._same(f"{self._name(getter)}()", getter()))

    def _of_variables(self, reach: Reach) -> Iterator[_Test]:
        for variable, value in reach.variables:
            if isinstance(value, types.ModuleType) and is_library_module(value.__name__):
                continue
            if isinstance(variable.owner, dict | type):
                members = variable.owner if isinstance(variable.owner, dict) else vars(variable.owner)
                place = f"{self._name(members)}[{variable.name!r}]"
            else:
                place = f"{self._name(variable.owner)}.{variable.attribute}"
            yield _Test(variable.name, self._same(place, value))
        # A notebook's autoreload changes a helper in place.
        for function in reach.functions[1:]:
            yield _Test(function.__name__, self._same(f"{self._name(function)}.__code__", function.__code__))
        # An object may yet get its own value for what it now has from its class.
        defaults = [each for each, value in reach.variables if isinstance(each.owner, type) and not callable(value)]
        for each in reach.objects:
            members = attributes_of(each)
            for name in {name for kind, name in defaults if kind in type(each).__mro__} - members.keys():
                yield _Test(name, f"{name!r} not in {self._name(members)}")

    def _of_contents(self, reach: Reach) -> Iterator[_Test]:
        holders = collections.defaultdict(set)
        for variable, value in reach.variables:
            holders[id(value)].add(variable.name)
            if type(value) is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES:
                yield _Test(variable.name, f"{self._name(value)}.tobytes() == {self._name(value.tobytes())}", True)
        for name, container in reach.containers:
            if name and not isinstance(container, tuple | frozenset):
                keys = _keys_read(reach, holders[id(container)]) if type(container) is dict else None
                yield from (_Test(name, each, True) for each in self._of_container(container, keys))

    def _of_container(self, container: Any, keys: set[Any] | None) -> Iterator[str]:
        name = self._name(container)
        items = dict(container) if isinstance(container, dict) else dict(enumerate(container))
        if keys is not None and keys <= items.keys():
            items = {key: items[key] for key in keys}
        elif isinstance(container, set) or all(type(item) in SCALARS for item in items.values()):
            yield f"{name} == {self._name(items if isinstance(container, dict) else copy.copy(container))}"
            return
        else:
            yield f"len({name}) == {len(items)}"
        yield from (self._same(f"{name}[{self._name(key)}]", item) for key, item in items.items())

    def _same(self, place: str, value: Any) -> str:
        """A tensor counts only as being one, and is not kept alive."""
        if isinstance(value, torch.Tensor):
            return f"{place}.__class__ is {self._name(type(value))}"
        is_comparable = type(value) in (int, float, str) and value == value
        return f"{place} {'==' if is_comparable else 'is'} {self._name(value)}"

    def _name(self, value: object) -> str:
        name = f"_{len(self._scope)}"
        self._scope[name] = value
        return name


def _keys_read(reach: Reach, names: set[str]) -> set[Any] | None:
    """The keys of a dict that the code reads, if it only ever writes `NAME["key"]`. The other items may change."""
    keys = set()
    for steps in (instructions(function.__code__) for function in reach.functions):
        for place, step in enumerate(steps):
            if isinstance(step.argval, str) and step.argval in names and step.opname.startswith("LOAD"):
                key, use = steps[place + 1], steps[min(place + 2, len(steps) - 1)]
                if key.opname != "LOAD_CONST" or not (use.opname == "BINARY_SUBSCR" or use.argrepr == "[]"):
                    return None
                keys.add(key.argval)
    return keys or None


class Versions:
    """The versions of one function. A new one begins when a global, a closure variable or a helper of it changes.

    What the function changes itself is state, and begins none. Its source shows most of that. The rest is found by
    testing the guard after a call too, which is done for the first calls of each new version.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        # The function, and the classes of its arguments so far.
        self._roots: list[object] = [function]
        self._numbers: dict[str, int] = {}
        self._state: set[str] = set()
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        # Each with the number of its version. The present one comes first.
        self._guards: list[tuple[Guard, int]] = []
        self._calls_to_watch = 0
        # Whether a call can do without `around_call`.
        self.is_settled: Callable[[], bool] = bool

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_name", "_roots", "_numbers", "_state")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    @contextlib.contextmanager
    def around_call(self) -> Iterator[int]:
        """Gives the number of the present version."""
        with self._lock:
            self.is_settled = bool
            if (found := next((each for each in self._guards if each[0].holds()), None)) is None:
                self._begin_version()
            else:
                self._guards.sort(key=lambda each: each is not found)
            number = self._guards[0][1]
        yield number
        with self._lock:
            guard, present = self._guards[0]
            failed = [] if present != number or guard.holds() else guard.failed_tests()
            if failed and all(test.is_of_content for test in failed):
                self._state |= {test.variable for test in failed}
                self._renew_guard()
            self._calls_to_watch -= 1
            if self._calls_to_watch <= 0 and present == number:
                self.is_settled = self._guards[0][0].holds

    def add_classes(self, classes: Iterable[type]) -> None:
        """An argument such as `self` brings code of its own."""
        with self._lock:
            if new := [each for each in classes if each not in self._roots]:
                self._roots += new
                self.is_settled = bool
                self._renew_guard()

    def _begin_version(self) -> None:
        known = len(set(self._numbers.values()))
        self._guards = [self._new_guard(known), *self._guards][:_KEPT_GUARDS]
        # If the function changes something only now and then, a longer watch will see it.
        self._calls_to_watch = 8 ** min(known, 4)
        if self._guards[0][1] == known == MANY_VERSIONS and len(self._guards) > 1:
            changed = sorted({test.variable for test in self._guards[1][0].failed_tests()})
            warn(
                f"{self._name} has now been tuned for {MANY_VERSIONS} values of {', '.join(changed)}. "
                "Pass a value that keeps changing as an argument, which counts only if it is in key=."
            )

    def _renew_guard(self) -> None:
        if self._guards:
            number = self._guards[0][1]
            self._guards = [(self._new_guard(number)[0], number)]

    def _new_guard(self, number: int) -> tuple[Guard, int]:
        """A guard for the present state, with its version's number. That is `number`, if the state is a new one."""
        source = FunctionSource(tuple(self._roots))
        name = f"{source.digest} {settings_of(source)} {call_traits(self._roots, source)}"
        return Guard(self._roots, source, self._state), self._numbers.setdefault(name, number)
