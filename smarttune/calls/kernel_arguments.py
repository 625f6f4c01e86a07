"""Validating a user's kernel, arguments and configs, and resolving them into a launch and its grid.

A grid function is mostly a closure over the call's sizes. A background search cannot call it later, when those
variables may have other values.
"""

import copy
import difflib
import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton import JITFunction
from triton.runtime import Autotuner, Heuristics

from smarttune.bench.launch import Grid, is_descriptor, map_leaves
from smarttune.bench.sandbox import METADATA, Redirect
from smarttune.bench.tensors import is_tensor
from smarttune.core.config import CONFIG_OPTIONS, Config, python_value
from smarttune.core.errors import InputError, UnsupportedError
from smarttune.core.fingerprints import exact
from smarttune.search.space import ABSENT, Space
from smarttune.triton_compat.functions import (
    by_name,
    defaults_of,
    is_interpreted,
    is_jit,
    launch_hooks,
    parameters_of,
    variadic_name,
)
from smarttune.triton_compat.patches import intercepted
from smarttune.triton_compat.sources import Source, compilable_with_hash
from smarttune.triton_compat.tuners import tuner_name

# Tells apart configs of a list that differ only in their `pre_hook`.
HOOK_NUMBER = "pre_hook"
MAX_WARPS = 32
# The most calls of a grid function with which a table is filled. Each takes some 20 us.
MAX_CALLS = 256


def _is_power_of_two(value: object, limit: int) -> bool:
    return type(value) is int and 1 <= value <= limit and value & (value - 1) == 0


# For each launch option: a test of its value, and what the error message says that it must be.
_OPTION_RULES: Mapping[str, tuple[Callable[[object], bool], str]] = {
    "num_warps": (lambda value: _is_power_of_two(value, MAX_WARPS), f"a power of two from 1 to {MAX_WARPS}"),
    "num_ctas": (lambda value: _is_power_of_two(value, 16), "a power of two from 1 to 16"),
    "num_stages": (lambda value: type(value) is int and value >= 0, "a whole number of at least 0"),
    "maxnreg": (lambda value: value is None or (type(value) is int and value > 0), "None or a whole number above 0"),
}


class _Launched(BaseException):
    """The signal that stops a wrapper at its launch, so that it records nothing of a launch that did not happen."""


class BoundKernel:
    """A user's call of a kernel with the config left open: `kernel[grid](*args, **kwargs, **config)`."""

    def __init__(self, kernel: Any, args: Any, kwargs: Any, grid: Any) -> None:
        self.heuristics: list[tuple[str, Callable[[dict[str, Any]], Any]]] = []
        while isinstance(kernel, Autotuner | Heuristics):
            if isinstance(kernel, Heuristics):
                self.heuristics += kernel.values.items()
            kernel = kernel.fn
        # A tracer or the like, which gets the launch first and passes it on.
        self.wrapper = None if is_jit(kernel) else kernel
        while not is_jit(kernel) and hasattr(kernel, "fn") and hasattr(kernel, "run"):
            if isinstance(kernel, Autotuner):
                raise UnsupportedError(f"{tuner_name(kernel)} has another autotuner below a wrapper; remove that one")
            kernel = kernel.fn
        self._kernel = kernel
        if not (isinstance(kernel, JITFunction) or is_interpreted(kernel)):
            hint = "; to tune a plain function, leave out the grid" if callable(kernel) else ""
            raise InputError(f"kernel must be a function decorated with @triton.jit, got {kernel!r}{hint}")
        self.run_hooks = launch_hooks(kernel)
        # An autotuner's own `pre_hook` and `post_hook`, which run around trials only.
        self.before_trial: Callable[..., Any] | None = None
        self.after_trial: Callable[..., Any] | None = None
        # The options that every `triton.Config` passes.
        self.option_defaults = {name: value for name, value in CONFIG_OPTIONS.items() if value is not None}
        self.function = compilable_with_hash(kernel)
        self.name: str = self.function.__name__
        self.source = Source.of(kernel)
        self.is_interpreted = self.function is not kernel
        self.parameters = parameters_of(self.function)
        self._variadic = variadic_name(self.function)
        self._names = list(getattr(self.wrapper, "arg_names", self.parameters))
        self.given = self._bind(args, kwargs, self._names)
        self.positional = len(self.given) - len(kwargs or ())
        if not callable(grid):
            canonical_grid(grid)
        self.grid = grid
        # If the arguments are a snapshot: the grids as they were at the call, and the way from its tensors to these.
        self.known_grid: Callable[[Config], Grid | None] = lambda config: None
        self.counterpart: Callable[[Any], Any] | None = None
        # And for each config's `pre_hook`, by its id, a copy whose variables are as they were at the call.
        self.frozen_hooks: Mapping[int, Callable[..., Any]] = {}

    @property
    def has_hooks(self) -> bool:
        return bool(self.run_hooks or self.before_trial or self.after_trial or self.wrapper is not None)

    @property
    def defaults(self) -> dict[str, Any]:
        """The values that apply where a config names none."""
        return defaults_of(self.function) | CONFIG_OPTIONS

    def check_space(
        self, axes: Mapping[str, Iterable[Any]], always: Collection[str], options: Collection[str], *, is_list: bool
    ) -> None:
        """`axes` has every value of every tuned name, and `always` the names that each config sets.

        A list's entries are checked one by one, by `check_config`, so that an invalid one does not stop the rest.
        """
        if self.wrapper is not None:
            return  # It may add, take and convert arguments.
        known = [*self.parameters, *sorted(options)]
        for name in (*self.given, *axes):
            if name not in known and name != HOOK_NUMBER:
                close = difflib.get_close_matches(name, known, 1)
                raise InputError(
                    f"{name!r} is neither a parameter of {self.name}({', '.join(self.parameters)}) nor a launch option"
                    + (f"; did you mean {close[0]!r}?" if close else "")
                )
        for name, values in axes.items():
            if name in self.given:
                where = "args" if name in list(self.given)[: self.positional] else "kwargs"
                raise InputError(f"{name} is tuned, but {where} gives it too; remove it from {where}")
            for value in () if is_list else values:
                self._check_value(name, value, tuned=True)
        for name, value in self.given.items():
            self._check_value(name, value, tuned=False)
        supplied = {*self.given, *always, *dict(self.heuristics), self._variadic}
        required = (name for name, param in self.parameters.items() if param.default is inspect.Parameter.empty)
        missing = [name for name in required if name not in supplied]
        if missing:
            raise InputError(
                f"{self.name} has no value for {', '.join(missing)}: args has {self.positional} arguments, "
                "and the rest must come from kwargs or from every config"
            )

    def check_config(self, config: Config) -> None:
        for name, value in config.items():
            self._check_value(name, value, tuned=True)

    def after_pre_hooks(
        self, config: Config, given: Mapping[str, Any], pre_hook: Callable[..., Any] | None
    ) -> dict[str, Any]:
        """Run the pre-hooks, and return the arguments by name, as an autotuner would pass them on."""
        arguments = {**self.option_defaults, **given, **config}
        arguments.pop(HOOK_NUMBER, None)
        if pre_hook is not None:
            self.frozen_hooks.get(id(pre_hook), pre_hook)(dict(arguments))
        if self.before_trial is not None:
            self.before_trial(dict(arguments))
        return arguments

    def resolve(self, passed: Mapping[str, Any], known_grid: Grid | None = None) -> tuple[dict[str, Any], Grid]:
        """Apply the heuristics, any wrapper and the jit function's hooks. Returns the final arguments and the grid."""
        arguments = dict(passed)
        grid = known_grid or self.grid
        for name, heuristic in self.heuristics:
            arguments[name] = heuristic(dict(arguments))
        args, kwargs = self.split(arguments)
        if self.wrapper is not None:
            args, kwargs, grid = self._through_wrapper(args, kwargs)
            arguments = self._bind(args, kwargs, list(self.parameters))
        for hook in self.run_hooks:
            hook(*args, **kwargs)
        return arguments, canonical_grid(grid(self.bound(arguments)) if callable(grid) else grid)

    def split(self, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments as `args` and `kwargs`, split as the caller passed them."""
        keywords = dict(arguments)
        args: list[Any] = []
        for name in self._names[: self.positional]:
            args += keywords.pop(name) if name == self._variadic else [keywords.pop(name)]
        return tuple(args), keywords

    def bound(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The kernel's parameters in order, as a grid function gets them."""
        defaults = ((name, () if name == self._variadic else param.default) for name, param in self.parameters.items())
        return {name: arguments.get(name, default) for name, default in defaults}

    def triton_config(self, config: Config) -> triton.Config:
        return triton_config({name: value for name, value in self.given.items() if name in CONFIG_OPTIONS} | config)

    def _through_wrapper(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        def stop(*args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
            raise _Launched(args, kwargs, grid)

        assert self.wrapper is not None
        try:
            with intercepted(self._kernel, stop):
                self.wrapper.run(*args, grid=self.grid, warmup=False, **kwargs)
        except _Launched as launched:
            return launched.args
        kind = type(self.wrapper).__name__
        raise UnsupportedError(f"the {kind} around {self.name} does not pass its launch on; tune the kernel without it")

    def _bind(self, args: object, kwargs: Mapping[str, Any] | None, names: list[str]) -> dict[str, Any]:
        if not isinstance(args, tuple | list):
            raise InputError(f"args must be a tuple of the kernel's arguments, got {type(args).__name__}")
        if not isinstance(kwargs, Mapping | None):
            raise InputError(f"kwargs must be a dict, got {type(kwargs).__name__}")
        if len(args) > len(names) and self._variadic is None:
            raise InputError(f"args has {len(args)} arguments, but {self.name}({', '.join(names)}) takes {len(names)}")
        given = by_name(self.function, args, names)
        if repeated := [name for name in kwargs or () if name in given]:
            raise InputError(f"{repeated[0]} is given in both args and kwargs")
        return {**given, **(kwargs or {})}

    def _check_value(self, name: str, value: object, *, tuned: bool) -> None:
        if name in _OPTION_RULES and not _OPTION_RULES[name][0](value):
            raise InputError(f"{name} must be {_OPTION_RULES[name][1]}, got {value!r}")
        if name not in self.parameters:
            return
        constant = tuned or self.parameters[name].is_constexpr

        def check(leaf: object, where: str) -> None:
            if leaf is None or isinstance(leaf, int | float | str | tl.dtype | tl.constexpr) or is_jit(leaf):
                return
            if _is_constant(leaf) if constant else is_tensor(leaf):
                return
            kinds = "a number, a string, None, a tuple, " + ("a dtype or a jit function" if constant else "or a tensor")
            shown = "<a tensor>" if is_tensor(leaf) else repr(leaf)[:80]
            raise InputError(f"Triton cannot take {where}={shown}: it must be {kinds}")

        map_leaves(value, check, name)


def _is_constant(value: object) -> bool:
    """Whether a value can be a constexpr, as enums, layouts and functions can. A bare `object()` cannot."""
    if is_tensor(value) or is_descriptor(value) or isinstance(value, np.ndarray):
        return False
    return type(value).__hash__ is not None and type(value) is not object


def canonical_grid(grid: Any) -> Grid:
    try:
        sizes = [operator.index(size) for size in grid]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise InputError(
            f"grid must be a tuple of one to three whole numbers, or a function that gives one; got {grid!r}"
        )
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def triton_config(config: Config) -> triton.Config:
    options = {name: value for name, value in config.items() if name in CONFIG_OPTIONS}
    return triton.Config({name: value for name, value in config.items() if name not in CONFIG_OPTIONS}, **options)


def read_configs(configs: object) -> list[tuple[Config, triton.Config]]:
    """Each `triton.Config` of a list once, with the dict that stands for it."""
    if isinstance(configs, Mapping) or not isinstance(configs, Iterable):
        raise InputError(f"configs must be a list of triton.Config, got {type(configs).__name__}")
    variants: dict[str, list[triton.Config]] = {}
    for index, config in enumerate(configs):
        if not isinstance(config, triton.Config):
            raise InputError(f"configs[{index}] must be a triton.Config, got {config!r}")
        alike = variants.setdefault(repr(sorted((name, exact(v)) for name, v in config.all_kwargs().items())), [])
        if all(config.pre_hook is not other.pre_hook for other in alike):
            alike.append(config)
    return [
        (python_values(config.all_kwargs()) | ({HOOK_NUMBER: number} if len(alike) > 1 else {}), config)
        for alike in variants.values()
        for number, config in enumerate(alike)
    ]


def python_values(config: Mapping[str, Any]) -> Config:
    return {name: python_value(value) for name, value in config.items()}


class _NeedsData(BaseException):
    """The signal that stops a callback which reaches for a tensor's memory."""


def only_metadata(*, and_addresses: bool = False) -> Redirect:
    """A context in which this thread can ask for a tensor's shape and dtype, and do nothing else with it."""

    def check(tensor: torch.Tensor, operation: str) -> torch.Tensor:
        if operation not in METADATA and not (and_addresses and operation == "data_ptr"):
            raise _NeedsData
        return tensor

    return Redirect(check)


class _Arguments(Mapping[str, Any]):
    """A launch's arguments, which note the names that are read. A heuristic runs only if its value is wanted."""

    def __init__(self, call: BoundKernel, values: Mapping[str, Any], read: set[str], heuristics: int) -> None:
        """Only the first so many `heuristics` have run."""
        self._call = call
        self._values = values
        self._read = read
        self._heuristics = call.heuristics[:heuristics]

    def __getitem__(self, name: str) -> Any:
        for place, (sets, heuristic) in reversed(list(enumerate(self._heuristics))):
            if sets == name:
                return heuristic(_Arguments(self._call, self._values, self._read, place))
        self._read.add(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values.keys() | dict(self._heuristics).keys())

    def __len__(self) -> int:
        return sum(1 for _ in self)


class GridTable:
    """The grids of one call. Configs that agree in all that the grid function reads share one call of it.

    A grid is None if the function fails or needs a tensor's contents, or if hooks or a wrapper could change it.
    """

    def __init__(self, call: BoundKernel, space: Space, *, has_pre_hooks: bool) -> None:
        self._call: BoundKernel | None = None if call.has_hooks or has_pre_hooks else call
        self._space = space
        defaults = {name: value for name, value in call.defaults.items() if name in call.parameters}
        self._untuned = defaults | call.option_defaults | call.given
        self._names: tuple[str, ...] = ()
        self._grids: dict[tuple[Any, ...], Grid | None] = {}

    def of(self, config: Mapping[str, Any]) -> Grid | None:
        if self._call is not None and self._read_values(config) not in self._grids:
            read = set(self._names)
            grid = self._evaluate(self._call, config, read)
            names = tuple(axis.name for axis in self._space.axes if axis.name in read)
            if names != self._names:
                self._names = names
                self._grids = {}
            self._grids[self._read_values(config)] = grid
        return self._grids.get(self._read_values(config))

    def fill(self) -> bool:
        """Work out all grids. Says whether every config has one."""
        names = None
        is_whole = False
        while self._call is not None and names != self._names:
            names = self._names
            configs = _one_of_each(self._space, self._names)
            is_whole = configs is not None and all(self.of(config) for config in configs if names == self._names)
        return is_whole

    def is_empty(self) -> bool:
        """Whether no config would launch anything."""
        is_first_empty = 0 in (self.of(self._space.config(self._space.examples[0])) or ())
        return is_first_empty and self.fill() and all(grid and 0 in grid for grid in self._grids.values())

    def detached(self) -> "GridTable":
        """The grids so far, without the call and its tensors."""
        table = copy.copy(self)
        vars(table).update(_call=None, _untuned={}, _grids=dict(self._grids))
        return table

    def _read_values(self, config: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(config.get(name, ABSENT) for name in self._names)

    def _evaluate(self, call: BoundKernel, config: Mapping[str, Any], read: set[str]) -> Grid | None:
        if not callable(call.grid):
            return canonical_grid(call.grid)
        arguments = _Arguments(call, {**self._untuned, **config}, read, len(call.heuristics))
        try:
            with only_metadata():
                return canonical_grid(call.grid(arguments))
        except (Exception, _NeedsData):
            return None


@functools.lru_cache(maxsize=32)
def _one_of_each(space: Space, names: tuple[str, ...]) -> list[Config] | None:
    """A config for each combination of these parameters' values, or None if there are too many."""
    example = space.examples[0]
    places = [place for place, axis in enumerate(space.axes) if axis.name in names]
    points = space.points
    if points is None:
        if math.prod(len(space.axes[place]) for place in places) > MAX_CALLS:
            return None
        ways = (range(len(axis)) if at in places else [example[at]] for at, axis in enumerate(space.axes))
        points = list(itertools.product(*ways))
    distinct = dict(zip(map(operator.itemgetter(*places), points), points, strict=True)) if places else {0: example}
    return list(map(space.config, distinct.values())) if len(distinct) <= MAX_CALLS else None


def final_arguments(call: BoundKernel, config: Config) -> dict[str, Any] | None:
    """The arguments with the heuristics' values, or None if those fail or need a tensor's contents."""
    # A heuristic gets copies of the tensor descriptors, which it may change.
    given = {name: map_leaves(value, lambda leaf, _: leaf, name) for name, value in call.given.items()}
    arguments = call.option_defaults | given | config
    try:
        with only_metadata(and_addresses=True):
            for name, heuristic in call.heuristics:
                arguments[name] = heuristic(dict(arguments))
    except (Exception, _NeedsData):
        return None
    return arguments
