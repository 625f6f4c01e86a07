"""Dispatching the calls of a plain function, and noticing at each call whether something that it reads has changed."""

import collections
import contextlib
import contextvars
import copy
import functools
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from smarttune.calls.function import FunctionCall
from smarttune.calls.function_arguments import classes_with_code
from smarttune.calls.function_variables import SCALARS, Reach, attributes_of, is_library_module
from smarttune.calls.identity import FunctionSource, are_kernels_unchanged, call_traits, settings_of, state_in
from smarttune.core.config import Config, config_key
from smarttune.core.errors import warn
from smarttune.core.syntax import instructions
from smarttune.dispatch.dispatcher import Dispatcher
from smarttune.dispatch.keys import CacheKey, Keys
from smarttune.dispatch.lookup import Lookup, TunerOptions
from smarttune.store.winner import Winner
from smarttune.torch_compat.objects import MODULE_HOOKS
from smarttune.torch_compat.state import quick_getters
from smarttune.triton_compat.cpu_launch import InterpretingRoute, has_accelerator

# A program may switch between a few versions, and their guards are kept.
_KEPT_GUARDS = 8
MANY_VERSIONS = 16
# Comparing a larger NumPy array would take longer than a launch, so that counts only as the same object.
_MAX_ARRAY_BYTES = 4096
# Set while a tuned function runs. Its kernels have a tuner then, though they look plain.
IN_TUNED_FUNCTION = contextvars.ContextVar("in_tuned_function", default=False)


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
        reach = Reach(*roots, enters_packages=False, ignored={*ignored, *state, *MODULE_HOOKS})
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
        for getter in quick_getters(with_tf32="tf32" in settings_of(source)):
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
                key = steps[place + 1]
                use = steps[min(place + 2, len(steps) - 1)]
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


class FunctionConfig(dict[str, Any]):
    """A function's config. It is a dict, with what the dispatcher and policies need of a `triton.Config`."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(config_key(self))

    @property
    def kwargs(self) -> Config:
        return dict(self)

    def all_kwargs(self) -> Config:
        return dict(self)


class FunctionLookup(Lookup):
    """One call of a tuned function."""

    # A function that fails at its second kernel has run its first, which must not happen twice.
    misfits = ()
    why_stale = "a kernel that it launches was edited, or a setting or an attribute that it reads has changed"

    @functools.cached_property
    def call(self) -> FunctionCall:
        options = self.options
        assert options.space is not None
        function = self.tuner.__wrapped__
        call = FunctionCall(function, self.args, self.kwargs, options.space, self.tuner.prepare, **options.for_call)
        if not self.is_abstract:
            call.bound.check_space(options.space.space)
        return call

    def still_holds(self, winner: Winner, but_for: Collection[str] = ()) -> bool:
        return super().still_holds(winner, but_for) and are_kernels_unchanged(winner.traits)

    @property
    def _constraint(self) -> Callable[..., Any] | None:
        return self.options.constraint

    def _make_live(self, config: Config) -> FunctionConfig:
        return FunctionConfig(config)


class _VariadicKeys(Keys):
    """The keys of a function whose `*args` count as one argument."""

    place = 0

    def quick(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CacheKey:
        return super().quick((*args[: self.place], args[self.place :]) if len(args) > self.place else args, kwargs)


def _with_version(keys: Keys, version: int) -> Keys:
    """The keys of a later version of the function end with its number."""

    def quick(args: Sequence[Any], kwargs: Mapping[str, Any]) -> CacheKey:
        key, inner = keys.quick(args, kwargs)
        return (*key, f"version {version}"), inner

    duplicate = copy.copy(keys)
    vars(duplicate)["quick"] = quick
    return duplicate


class FunctionDispatcher(Dispatcher):
    """The dispatcher of a plain function."""

    def __init__(self, tuner: Any, options: TunerOptions, variadic: str | None) -> None:
        super().__init__(tuner, options)
        if variadic is not None:
            self.keys = keys = _VariadicKeys(tuner.arg_names, tuner.keys, options.strategies, in_call_order=False)
            keys.place = tuner.arg_names.index(variadic)
        self.versions = Versions(tuner.__wrapped__, self.name)
        self._keys_by_version = {0: self.keys}

    def run_present_version(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`run`, for a call at which something that the function reads may have changed."""
        with self.versions.around_call() as version:
            if version not in self._keys_by_version:
                self._keys_by_version[version] = _with_version(self._keys_by_version[0], version)
            self.keys = self._keys_by_version[version]
            return self.run(tuner, args, kwargs, None)

    def _launch(self, tuner: Any, config: FunctionConfig, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._has_launcher:
            self._launcher = None if has_accelerator() else InterpretingRoute().call
            self._has_launcher = True
        tuner.best_config = config
        token = IN_TUNED_FUNCTION.set(True)
        try:
            if self._launcher is not None:
                return self._launcher(functools.partial(tuner.__wrapped__, *args, **kwargs, **config))
            return tuner.__wrapped__(*args, **kwargs, **config)
        finally:
            IN_TUNED_FUNCTION.reset(token)

    def _lookup(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FunctionLookup:
        self.versions.add_classes(classes_with_code([*args, *kwargs.values()]))
        return FunctionLookup(tuner, args, kwargs, self.options, self.keys)
