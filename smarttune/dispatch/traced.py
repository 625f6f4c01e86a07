"""A tuner's launch inside code that torch has compiled.

torch keeps no grid function. It calls that while it traces, once for each config that it is shown, and keeps the
grids. So it is shown one config for each combination of the values that the function reads. When the compiled code
runs, the tuner gets the real tensors and looks each config's grid up in that table.
"""

import dis
import functools
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
from triton.runtime import Autotuner, Heuristics

from smarttune.core.config import config_key, digest, format_config
from smarttune.core.errors import TuningError
from smarttune.dispatch.request import TunerOptions, fallback_configs
from smarttune.dispatch.shortlist import baseline_of, own_configs
from smarttune.search.space import MAX_LISTED
from smarttune.triton_compat.functions import innermost
from smarttune.tunables.call import triton_config

# The most grids that torch is asked to trace for one launch. Configs that would need another are not tried.
MAX_GRIDS = 256
_TRACE_AGAIN = "call torch.compiler.reset(), so that torch traces its grids again"
# A config's values of the parameters that decide the grid.
Place = tuple[Any, ...]
# By place, the config that torch was shown for it, with the heuristics' values.
Table = Mapping[Place, Mapping[str, Any]]


class NoGridError(TuningError):
    """A config's grid is not among those that torch has traced."""


def names_read_by(grid: types.CodeType) -> set[str] | None:
    """The names that a grid function looks up in its argument, or None if it does anything else with that."""
    if not grid.co_argcount or grid.co_varnames[0] in grid.co_cellvars:
        return None
    meta, names = grid.co_varnames[0], set()
    code = [each for each in dis.get_instructions(grid) if each.opname != "EXTENDED_ARG"]
    for use, name, lookup in itertools.zip_longest(code, code[1:], code[2:]):
        # Newer Pythons load two variables with one instruction.
        variables = use.argval if isinstance(use.argval, tuple) else (use.argval,)
        if use.opcode not in dis.haslocal or meta not in variables:
            continue
        is_lookup = lookup is not None and (lookup.opname == "BINARY_SUBSCR" or lookup.argrepr == "[]")
        if meta in variables[:-1] or not is_lookup or name.opname != "LOAD_CONST":
            return None
        names.add(name.argval)
    return names


@dataclass(frozen=True)
class CallForm:
    """How the kernel was called in the traced code."""

    # The kernel's parameters that were given, and how many of them by position.
    given: tuple[str, ...]
    positional: int
    # The launch options that were given, such as `num_warps`.
    options: Mapping[str, Any]


class TracedLaunch:
    """One way in which traced code launches a tuner."""

    def __init__(self, tuner: Autotuner, options: TunerOptions, form: CallForm, read: set[str] | None) -> None:
        """`read` has the names that the grid function reads, or is None if those are unknown."""
        self.tuner, self.options, self.form = tuner, options, form
        function, derived = innermost(tuner), _derived_names(tuner.fn)
        self.is_pruned = bool(tuner.early_config_prune or tuner.perf_model)
        self._defaults = {param.name: param.default for param in function.params if param.has_default}
        tuned = (name for name in function.arg_names if name not in {*form.given, *form.options, *derived})
        # A heuristic may read any of them.
        self.deciding = tuple(name for name in tuned if read is None or name in read or read & derived)

    def digest(self) -> str:
        """What the traced grids depend on, besides the traced code. It is the same in every process."""
        baseline = [config_key(own.all_kwargs()) for own in baseline_of(self.tuner, self.options)]
        kernel, configs = innermost(self.tuner), own_configs(self.tuner, self.options)
        return digest(kernel.__module__, kernel.__name__, repr(self.form), self.deciding, configs.digest, baseline)

    def place_of(self, config: Mapping[str, Any]) -> Place:
        return tuple(config.get(name, self._defaults.get(name)) for name in self.deciding)

    def to_show(self) -> list[triton.Config]:
        """torch calls a pruner itself, which may also make up configs. So such a tuner keeps its usual shortlist."""
        return list(self.tuner.configs) if self.is_pruned else list(self._one_for_each_place().values())[:MAX_GRIDS]

    def is_covered_by(self, table: Table) -> bool:
        """Whether every config that the tuner may launch has a grid."""
        if self.is_pruned:
            return False
        space, needed = own_configs(self.tuner, self.options).space, self._one_for_each_place()
        if space.points is None:
            # The space was only sampled, so a combination that is missing may still be allowed.
            values = ([(axis.name, v) for v in axis.values] for axis in space.axes if axis.name in self.deciding)
            if any(self.place_of(dict(each)) not in needed for each in itertools.product(*values)):
                return False
        return needed.keys() <= table.keys()

    def _one_for_each_place(self) -> dict[Place, triton.Config]:
        """torch finds what the kernel writes from the first."""
        config_set = own_configs(self.tuner, self.options)
        space, found = config_set.space, {}
        points = space.points or space.sample(np.random.default_rng(0), MAX_LISTED)
        for own in baseline_of(self.tuner, self.options):
            found[self.place_of(own.all_kwargs())] = own
        for config in itertools.chain([] if space.is_list else fallback_configs(space), map(space.config, points)):
            if (place := self.place_of(config)) not in found:
                found[place] = config_set.listed.get(config_key(config)) or triton_config(config)
        return found


class TableLauncher:
    """The launcher of a traced launch, for the configs whose grids torch has kept."""

    def __init__(self, traced: TracedLaunch, shown: Sequence[Mapping[str, Any]]) -> None:
        self._traced, self.table = traced, {traced.place_of(config): config for config in shown}
        # The tuner or its narrowed twin, and the space or list that the tuner had when that was decided.
        self._tuner: Any = None
        self._choices: object = None

    def launch(self, arguments: dict[str, Any], grid_of: Callable[[Place], Sequence[int]]) -> Any:
        """`grid_of` takes a place in `table`."""
        traced, form = self._traced, self._traced.form
        if (choices := traced.options.space or traced.options.configs) is not self._choices:
            self._tuner = traced.tuner if traced.is_covered_by(self.table) else self._narrowed()
            self._choices = choices
        args = [arguments.pop(name) for name in form.given[: form.positional]]
        kwargs = {**arguments, **form.options, "grid": functools.partial(self._grid, grid_of), "warmup": False}
        try:
            launched = self._tuner.run(*args, **kwargs)
        except NoGridError:
            # The user has put a config of their own into `.cache`, or has added one to the list.
            self._tuner = self._narrowed()
            launched = self._tuner.run(*args, **kwargs)
        traced.tuner.best_config = self._tuner.best_config
        return launched

    def _narrowed(self) -> Any:
        traced = self._traced
        if not (traced.is_pruned or any(traced.place_of(each.all_kwargs()) in self.table for each in traced.to_show())):
            raise NoGridError(f"the configs of {traced.tuner.base_fn.__name__} have been replaced: {_TRACE_AGAIN}")
        return traced.tuner.among(lambda config: traced.place_of(config) in self.table)

    def _grid(self, grid_of: Callable[[Place], Sequence[int]], meta: Mapping[str, Any]) -> Sequence[int]:
        if (place := self._traced.place_of(meta)) not in self.table:
            values = format_config(dict(zip(self._traced.deciding, place, strict=True)))
            raise NoGridError(f"torch has traced no grid for {values}: {_TRACE_AGAIN}")
        return grid_of(place)


def _derived_names(kernel: Any) -> set[str]:
    return {*kernel.values, *_derived_names(kernel.fn)} if isinstance(kernel, Heuristics) else set()
