"""The configs that torch is shown.

torch times the configs that it may choose from on the caller's own tensors, and checks no output. So it never gets a
choice: where the tuner cannot pick at the launch, torch gets the one config that there is most reason to trust.
"""

import contextlib
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import triton
from triton.runtime import Autotuner

from smarttune.bench.machine import Machine
from smarttune.core.config import Config, Plain, config_key
from smarttune.core.keys import DispatchKey
from smarttune.dispatch.request import TunerOptions, fallback_configs
from smarttune.session.session import SESSION
from smarttune.store.winners import Winner
from smarttune.triton_compat.functions import innermost
from smarttune.triton_compat.sources import Source
from smarttune.triton_compat.targets import UNEVEN_OPTIONS
from smarttune.tunables.call import python_values, triton_config
from smarttune.tunables.config_set import ConfigSet, with_default_options
from smarttune.tunables.identity import compiler_name

MAX_SHOWN = 8
SHORT_LIST = 32


def is_torch_compiling() -> bool:
    with contextlib.suppress(AttributeError):
        return torch._guards.CompileContext.try_get() is not None or torch._guards.TracingContext.try_get() is not None
    return bool(torch.compiler.is_compiling())


class Preference:
    """The order in which a tuner's configs are trusted: winners, the baseline, the others, and last the rejected."""

    def __init__(
        self, tuner: Autotuner, options: TunerOptions, key: Mapping[str, Plain] | None = None, *, winners: bool = True
    ) -> None:
        """The winner of the launch's `key` comes before the other winners, and those with large keys before small."""
        own, baseline = own_configs(tuner, options), baseline_of(tuner, options)
        usual = [*baseline, *(_as_listed(own, config) for config in own.configs or fallback_configs(own.space))]
        self._rejected = set(map(with_default_options, SESSION.store.rejections(_store_key(tuner))))
        won: list[triton.Config] = []
        # Whether `first` has passed the output check at this very key.
        self.is_checked = False
        for winner in sorted(_stored(tuner), key=lambda each: each.key != key) if winners else ():
            found, name = own.space.find(winner.config), with_default_options(config_key(winner.config))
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
    if tuner.early_config_prune or tuner.perf_model:
        return preference.ordered(shortlist(tuner, options))
    return [preference.first]


def shortlist(tuner: Autotuner, options: TunerOptions) -> list[triton.Config]:
    """A few configs that stand for a space or a long list, with the baseline. In frozen mode there is only one."""
    shown = _from_own_configs(tuner, options)
    if options.baseline is None:
        return shown
    (own,) = baseline_of(tuner, options)
    if SESSION.mode_of(options.mode) != "frozen":
        return shown if own in shown else [*shown, own]
    return shown if any(winner.speedup != 1 for winner in _stored(tuner)) else [own]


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
    frozen = SESSION.mode_of(options.mode) == "frozen"
    own, is_pruned = options.configs, tuner.early_config_prune or tuner.perf_model
    if own is not None and (is_pruned or len(own) == 1):
        is_constrained = options.constraint is not None and len(own) > 1
        return launchable(tuner, [each for each in own if _allows(options.constraint, each)] if is_constrained else own)
    if own is not None and len(own) <= SHORT_LIST and not frozen and options.constraint is None:
        return launchable(tuner, own)
    config_set = own_configs(tuner, options)
    stored = (config_set.space.find(winner.config) for winner in _stored(tuner))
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
    return config_set.for_target(Machine.default().target, tuner.base_fn.__name__, tuner.arg_names)


def _store_key(tuner: Autotuner) -> DispatchKey:
    on_gpu = torch.cuda.is_initialized()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    identity = tuner.base_fn.__name__, Source.of(innermost(tuner.fn)).digest, Machine.of(device).name, compiler_name()
    return DispatchKey(*identity, "", {})


def _stored(tuner: Autotuner) -> list[Winner]:
    """The kernel's stored and exported winners, those with the largest keys first."""
    return sorted(SESSION.store.nearby_winners(_store_key(tuner), {}, sys.maxsize), key=Winner.order, reverse=True)
