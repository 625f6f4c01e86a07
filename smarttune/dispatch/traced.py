"""A tuner's launch inside code that torch has compiled, and the configs that torch is shown.

torch times the configs that it may choose from on the caller's own tensors, and checks no output. So it never gets a
choice: where the tuner cannot pick at the launch, torch gets the one config that there is most reason to trust.

torch keeps no grid function. It calls that while it traces, once for each config that it is shown, and keeps the
grids. So it is shown one config for each combination of the values that the function reads. When the compiled code
runs, the tuner gets the real tensors and looks each config's grid up in that table. Where the compiled code
runs without the tuner, it launches the first of the configs that torch was shown.
"""

import dis
import functools
import itertools
import sys
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime import Autotuner, Heuristics

from smarttune.bench.machine import Machine
from smarttune.calls.config_set import ConfigSet, with_default_options
from smarttune.calls.kernel_arguments import python_values, triton_config
from smarttune.core.config import CONFIG_OPTIONS, Config, Plain, config_key, digest, format_config
from smarttune.core.errors import TuningError, warn_once, warn_or_log
from smarttune.core.keys import DispatchKey
from smarttune.core.modes import FROZEN
from smarttune.dispatch.lookup import TunerOptions, fallback_configs
from smarttune.engine.session import SESSION
from smarttune.search.space import MAX_LISTED
from smarttune.store.winner import Winner
from smarttune.triton_compat.compiler import compiler_name
from smarttune.triton_compat.functions import defaults_of, innermost
from smarttune.triton_compat.sources import Source
from smarttune.triton_compat.targets import UNEVEN_OPTIONS
from smarttune.triton_compat.tuners import base_function, has_pruning, tuner_name

MAX_SHOWN = 8
SHORT_LIST = 32
# The most grids that torch is asked to trace for one launch. Configs that would need another are not tried.
MAX_GRIDS = 256
_TRACE_AGAIN = "call torch.compiler.reset(), so that torch traces its grids again"
# A config's values of the parameters that decide the grid.
Place = tuple[Any, ...]
# By place, the config that torch was shown for it, with the heuristics' values.
Table = Mapping[Place, Mapping[str, Any]]


class Preference:
    """The order in which a tuner's configs are trusted: winners, the baseline, the others, and last the rejected."""

    def __init__(
        self, tuner: Autotuner, options: TunerOptions, key: Mapping[str, Plain] | None = None, *, winners: bool = True
    ) -> None:
        """The winner of the launch's `key` comes before the other winners, and those with large keys before small."""
        own = own_configs(tuner, options)
        baseline = baseline_of(tuner, options)
        usual = [*baseline, *(_as_listed(own, config) for config in own.configs or fallback_configs(own.space))]
        only_exports = SESSION.reads_only_exports(SESSION.mode_of(options.mode))
        rejections = SESSION.store.rejections(_store_key(tuner), only_exports=only_exports)
        self._rejected = set(map(with_default_options, rejections))
        won: list[triton.Config] = []
        # Whether `first` has passed the output check at this very key.
        self.is_checked = False
        for winner in (
            sorted(stored_winners_of(tuner, options.mode), key=lambda each: each.key != key) if winners else ()
        ):
            found = own.space.find(winner.config)
            name = with_default_options(config_key(winner.config))
            live = [each for each in baseline if _name_of(each) == name] if found is None else [_as_listed(own, found)]
            if live and name not in self._rejected:
                self.is_checked |= winner.key == key
                won += live
        self._places: dict[str, int] = {}
        for config in (*won, *baseline):
            self._places.setdefault(_name_of(config), len(self._places))
        self.first = self.ordered([*won, *usual])[0]

    def ordered(self, configs: Iterable[triton.Config], derived: Collection[str] = ()) -> list[triton.Config]:
        """`derived` are the names that heuristics have added to the configs."""

        def rank(config: triton.Config) -> tuple[bool, int]:
            name = _name_of(config, derived)
            return name in self._rejected, self._places.get(name, len(self._places))

        return sorted(configs, key=rank)


def for_torch(tuner: Autotuner, options: TunerOptions) -> list[triton.Config]:
    """What torch finds in `.configs`. It calls a pruner itself, which needs several configs, and leaves it one."""
    if options.configs is not None and len(options.configs) == 1 and options.baseline is None:
        return launchable(tuner, options.configs)
    preference = Preference(tuner, options)
    if has_pruning(tuner):
        return preference.ordered(shortlist(tuner, options))
    return [preference.first]


def shortlist(tuner: Autotuner, options: TunerOptions) -> list[triton.Config]:
    """A few configs that stand for a space or a long list, with the baseline. In frozen mode there is only one."""
    shown = _from_own_configs(tuner, options)
    if options.baseline is None:
        return shown
    (own,) = baseline_of(tuner, options)
    if SESSION.mode_of(options.mode).name not in FROZEN:
        return shown if own in shown else [*shown, own]
    return shown if any(winner.speedup != 1 for winner in stored_winners_of(tuner, options.mode)) else [own]


def baseline_of(tuner: Autotuner, options: TunerOptions) -> list[triton.Config]:
    """The baseline as it can be launched, or nothing."""
    if (baseline := options.baseline) is None:
        return []
    return launchable(tuner, [baseline if isinstance(baseline, triton.Config) else triton_config(dict(baseline))])


def own_configs(tuner: Autotuner, options: TunerOptions) -> ConfigSet:
    """The tuner's space or list, without the options that the target lacks."""
    return _for_target(tuner, options.space or ConfigSet.read(configs=options.configs, constraint=options.constraint))


def _from_own_configs(tuner: Autotuner, options: TunerOptions) -> list[triton.Config]:
    """The winners so far, or failing that a few configs with mid-sized tiles."""
    frozen = SESSION.mode_of(options.mode).name in FROZEN
    own = options.configs
    is_pruned = has_pruning(tuner)
    if own is not None and (is_pruned or len(own) == 1):
        is_constrained = options.constraint is not None and len(own) > 1
        return launchable(tuner, [each for each in own if _allows(options.constraint, each)] if is_constrained else own)
    if own is not None and len(own) <= SHORT_LIST and not frozen and options.constraint is None:
        return launchable(tuner, own)
    config_set = own_configs(tuner, options)
    stored = (config_set.space.find(winner.config) for winner in stored_winners_of(tuner, options.mode))
    chosen = [config for config in stored if config is not None]
    if is_pruned:
        # At another shape the pruner may remove all of the winners, so others must be there too.
        chosen += fallback_configs(config_set.space)
    if not chosen and tuner.cache and not frozen:
        return list(dict.fromkeys(tuner.cache.values()))[-MAX_SHOWN:]
    chosen = chosen or (own and config_set.configs) or fallback_configs(config_set.space)
    distinct = {config_key(config): config for config in chosen}
    shown = [_as_listed(config_set, config) for config in distinct.values()]
    return shown[: SHORT_LIST if is_pruned else 1 if frozen else MAX_SHOWN]


def launchable(tuner: Autotuner, configs: list[triton.Config]) -> list[triton.Config]:
    """The configs without the options that the target lacks."""
    settings = (setting for config in configs for setting in config.all_kwargs().items())
    if all(name not in UNEVEN_OPTIONS or (name, value) == ("num_ctas", 1) for name, value in settings):
        return configs
    return list(_for_target(tuner, ConfigSet.read(configs=configs)).listed.values())


def _as_listed(config_set: ConfigSet, config: Config) -> triton.Config:
    return config_set.listed.get(config_key(config)) or triton_config(config)


def _name_of(config: triton.Config, derived: Collection[str] = ()) -> str:
    values = {name: value for name, value in python_values(config.all_kwargs()).items() if name not in derived}
    return with_default_options(config_key(values))


def _allows(constraint: Any, config: triton.Config) -> bool:
    return bool(constraint(python_values(config.all_kwargs())))


def _for_target(tuner: Autotuner, config_set: ConfigSet) -> ConfigSet:
    if not config_set.uneven_options:
        return config_set
    return config_set.for_target(Machine.default().target, tuner_name(tuner), tuner.arg_names)


def _store_key(tuner: Autotuner) -> DispatchKey:
    on_gpu = torch.cuda.is_initialized()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    identity = tuner_name(tuner), Source.of(innermost(tuner.fn)).digest, Machine.of(device).name, compiler_name()
    return DispatchKey(*identity, "", {})


def stored_winners_of(tuner: Autotuner, mode: str | None = None, count: int = sys.maxsize) -> list[Winner]:
    """The kernel's stored and exported winners, those with the largest keys first."""
    only_exports = SESSION.reads_only_exports(SESSION.mode_of(mode))
    found = SESSION.store.nearby_winners(_store_key(tuner), {}, count, only_exports=only_exports)
    return sorted(found, key=Winner.order, reverse=True)


class NoGridError(TuningError):
    """A config's grid is not among those that torch has traced."""


def names_read_by(grid: types.CodeType) -> set[str] | None:
    """The names that a grid function looks up in its argument, or None if it does anything else with that."""
    if not grid.co_argcount or grid.co_varnames[0] in grid.co_cellvars:
        return None
    meta = grid.co_varnames[0]
    names = set()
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

    def __init__(
        self,
        tuner: Autotuner,
        options: TunerOptions,
        form: CallForm,
        read: set[str] | None,
        key: Mapping[str, Plain] | None = None,
        *,
        has_tuner: bool = True,
    ) -> None:
        """`read` has the names that the grid function reads, or is None if those are unknown.

        `key` is given for code that is meant to run without the tuner, and makes its winner the first config. Other
        code does not depend on winners, so that torch's caches still have it after a search.
        """
        self.tuner = tuner
        self.options = options
        self.form = form
        self._has_tuner = has_tuner
        self._key = key
        self._preference = Preference(tuner, options, key, winners=key is not None)
        function = innermost(tuner)
        derived = _derived_names(tuner.fn)
        # torch lets a launch override the options of a config, which Triton refuses.
        tuned_options = CONFIG_OPTIONS.keys() if options.space is None else options.space.space.labels.keys()
        self.overrides = {name: value for name, value in form.options.items() if name in tuned_options}
        self.is_pruned = has_pruning(tuner)
        self._defaults = defaults_of(function)
        tuned = (name for name in function.arg_names if name not in {*form.given, *form.options, *derived})
        # A heuristic may read any of them.
        self.deciding = tuple(name for name in tuned if read is None or name in read or read & derived)

    def digest(self) -> str:
        """What the traced grids depend on, besides the traced code. It is the same in every process."""
        baseline = [config_key(own.all_kwargs()) for own in baseline_of(self.tuner, self.options)]
        kernel = innermost(self.tuner)
        configs = own_configs(self.tuner, self.options)
        shown = [config_key(each.all_kwargs()) for each in self.for_graph(self.to_show())]
        launch = repr(self.form), self.deciding, self._has_tuner
        return digest(kernel.__module__, kernel.__name__, launch, configs.digest, baseline, shown)

    def for_graph(self, configs: Sequence[triton.Config]) -> list[triton.Config]:
        """What the graph keeps of the configs that torch has left, after it has applied heuristics and the pruner."""
        ordered = self._preference.ordered(configs, _derived_names(self.tuner.fn))
        return ordered if self._has_tuner else ordered[:1]

    def warn_unless_checked(self) -> None:
        """For code that will run without the tuner."""
        if not self._preference.is_checked:
            name = tuner_name(self.tuner)
            key = dict(self._key or {})
            message = (
                f"the code that torch is building cannot tune {name}, which has no winner for {key}. It gets one "
                "config that was neither timed nor checked there. Call the kernel once before you compile or export."
            )
            warn_once((base_function(self.tuner), "without its tuner"), message, warn_or_log)

    def place_of(self, config: Mapping[str, Any]) -> Place:
        return tuple(config.get(name, self._defaults.get(name)) for name in self.deciding)

    def to_show(self) -> list[triton.Config]:
        """torch calls a pruner itself, which may also make up configs. So such a tuner keeps its usual shortlist."""
        if self.is_pruned:
            return list(self.tuner.configs)
        first = self._preference.first
        others = self.one_for_each_place() if self._has_tuner else {}
        others.pop(self.place_of(first.all_kwargs()), None)
        return [first, *others.values()][:MAX_GRIDS]

    def is_covered_by(self, table: Table) -> bool:
        """Whether every config that the tuner may launch has a grid."""
        if self.is_pruned:
            return False
        space = own_configs(self.tuner, self.options).space
        needed = self.one_for_each_place()
        if space.points is None:
            # The space was only sampled, so a combination that is missing may still be allowed.
            values = ([(axis.name, v) for v in axis.values] for axis in space.axes if axis.name in self.deciding)
            if any(self.place_of(dict(each)) not in needed for each in itertools.product(*values)):
                return False
        return needed.keys() <= table.keys()

    def one_for_each_place(self) -> dict[Place, triton.Config]:
        config_set = own_configs(self.tuner, self.options)
        space = config_set.space
        found = {}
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
        self._traced = traced
        self.table = {traced.place_of(config): config for config in shown}
        # The tuner or its narrowed copy, and the space or list that the tuner had when that was decided.
        self._tuner: Any = None
        self._choices: object = None
        self._options = {name: value for name, value in traced.form.options.items() if name not in traced.overrides}

    def launch(self, arguments: dict[str, Any], grid_of: Callable[[Place], Sequence[int]]) -> Any:
        """`grid_of` takes a place in `table`."""
        traced = self._traced
        form = self._traced.form
        if (choices := traced.options.space or traced.options.configs) is not self._choices:
            self._tuner = self._whole() if traced.is_covered_by(self.table) else self._narrowed()
            self._choices = choices
        args = [arguments.pop(name) for name in form.given[: form.positional]]
        kwargs = {**arguments, **self._options, "grid": functools.partial(self._grid, grid_of), "warmup": False}
        try:
            launched = self._tuner.run(*args, **kwargs)
        except NoGridError:
            # The user has put a config of their own into `.cache`, or has added one to the list.
            self._tuner = self._narrowed()
            launched = self._tuner.run(*args, **kwargs)
        self.best_config = traced.tuner.best_config = self._tuner.best_config
        return launched

    def _whole(self) -> Any:
        traced = self._traced
        return traced.tuner.overriding(traced.overrides) if traced.overrides else traced.tuner

    def _narrowed(self) -> Any:
        traced = self._traced
        if not (traced.is_pruned or traced.one_for_each_place().keys() & self.table.keys()):
            raise NoGridError(f"the configs of {tuner_name(traced.tuner)} have been replaced: {_TRACE_AGAIN}")
        return self._whole().among(lambda config: traced.place_of(config) in self.table)

    def _grid(self, grid_of: Callable[[Place], Sequence[int]], meta: Mapping[str, Any]) -> Sequence[int]:
        if (place := self._traced.place_of(meta)) not in self.table:
            values = format_config(dict(zip(self._traced.deciding, place, strict=True)))
            raise NoGridError(f"torch has traced no grid for {values}: {_TRACE_AGAIN}")
        return grid_of(place)


def _derived_names(kernel: Any) -> set[str]:
    return {*kernel.values, *_derived_names(kernel.fn)} if isinstance(kernel, Heuristics) else set()
