"""Noticing that something which a tuned function reads has changed, quickly enough to do it at every call."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from smarttune.core.errors import warn
from smarttune.tunables.function_identity import FunctionSource, settings_of
from smarttune.tunables.function_variables import SCALARS, Reach, is_library_module

# A program may switch between a few versions, and their guards are kept.
_KEPT_GUARDS = 8
MANY_VERSIONS = 16
_MODULE_INTERNALS = {"_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl"}


class Guard:
    """A test of whether all that a function reads is still as it was when the guard was made."""

    def __init__(self, roots: Iterable[object], source: FunctionSource, ignored: Collection[str]) -> None:
        """The `ignored` variables are not tested, and nor is what they hold."""
        self._scope: dict[str, Any] = {}
        # Each test is an expression, and comes with the name of its variable.
        self._tests = list(self._of_settings(source))
        reach = Reach(*roots, enters_packages=False, ignored={*ignored, *source.state, *_MODULE_INTERNALS})
        self._tests += self._of_variables(reach)
        # One expression takes a fraction of the time that a loop would.
        self.holds = self._function(" and ".join(test for _, test in self._tests))

    def changed(self) -> set[str]:
        return {name for name, test in self._tests if not self._function(test)()}

    def _function(self, test: str) -> Callable[[], bool]:
        made: dict[str, Callable[[], bool]] = {}
        body = f"try: return True if {test} else False\n except Exception: return False"
        exec(f"def holds():\n {body}", self._scope, made)
        return made["holds"]

    def _of_settings(self, source: FunctionSource) -> Iterator[tuple[str, str]]:
        getters = [torch._C._get_deterministic_algorithms]
        if "tf32" in settings_of(source):
            getters.append(functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"))
        for getter in getters:
            yield "a setting of torch", self._same(f"{self._name(getter)}()", getter())

    def _of_variables(self, reach: Reach) -> Iterator[tuple[str, str]]:
        for variable, value in reach.variables:
            if isinstance(value, types.ModuleType) and is_library_module(value.__name__):
                continue
            if isinstance(variable.owner, dict | type):
                members = variable.owner if isinstance(variable.owner, dict) else vars(variable.owner)
                place = f"{self._name(members)}[{variable.name!r}]"
            else:
                place = f"{self._name(variable.owner)}.{variable.attribute}"
            yield variable.name, self._same(place, value)
        for name, container in reach.containers:
            if name and not isinstance(container, tuple | frozenset):
                yield from ((name, test) for test in self._of_container(container))

    def _of_container(self, container: Any) -> Iterator[str]:
        name = self._name(container)
        items = dict(container) if isinstance(container, dict) else dict(enumerate(container))
        if isinstance(container, set) or all(type(item) in SCALARS for item in items.values()):
            yield f"{name} == {self._name(items if isinstance(container, dict) else container.copy())}"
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
            if present == number and not guard.holds():
                self._state |= guard.changed()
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
        source, known = FunctionSource(tuple(self._roots)), len(set(self._numbers.values()))
        number = self._numbers.setdefault(f"{source.digest} {settings_of(source)}", known)
        self._calls_to_watch = 16**known if number == known and known < 4 else max(self._calls_to_watch, 1)
        changed = sorted(self._guards[0][0].changed()) if number == known == MANY_VERSIONS else []
        self._guards = [(Guard(self._roots, source, self._state), number), *self._guards][:_KEPT_GUARDS]
        if changed:
            warn(
                f"{self._name} has now been tuned for {MANY_VERSIONS} values of {', '.join(changed)}. "
                "Pass a value that keeps changing as an argument, which counts only if it is in key=."
            )

    def _renew_guard(self) -> None:
        if self._guards:
            source, number = FunctionSource(tuple(self._roots)), self._guards[0][1]
            self._numbers.setdefault(f"{source.digest} {settings_of(source)}", number)
            self._guards = [(Guard(self._roots, source, self._state), number)]
