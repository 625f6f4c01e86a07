"""The few configs that torch is shown, since it compiles and times every config in a tuner's `.configs`."""

import sys
from typing import Any

import torch
import triton
from triton.runtime import Autotuner

from smarttune.bench.machine import Machine
from smarttune.core.config import config_key
from smarttune.core.keys import DispatchKey
from smarttune.dispatch.request import TunerOptions, fallback_configs
from smarttune.session.session import SESSION
from smarttune.store.winners import Winner
from smarttune.triton_compat.functions import innermost
from smarttune.triton_compat.sources import Source
from smarttune.triton_compat.targets import UNEVEN_OPTIONS
from smarttune.tunables.call import python_values, triton_config
from smarttune.tunables.config_set import ConfigSet
from smarttune.tunables.identity import compiler_name

MAX_SHOWN = 8
SHORT_LIST = 32


def is_torch_compiling() -> bool:
    return torch._guards.CompileContext.try_get() is not None or torch._guards.TracingContext.try_get() is not None


def shortlist(tuner: Autotuner, options: TunerOptions) -> list[triton.Config]:
    """The baseline is shown too. In frozen mode it is all that is shown, unless it has been beaten."""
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
    shown = [config_set.listed.get(key) or triton_config(config) for key, config in distinct.items()]
    return shown[: SHORT_LIST if is_pruned else 1 if frozen else MAX_SHOWN]


def launchable(tuner: Autotuner, configs: list[triton.Config]) -> list[triton.Config]:
    """The configs without the options that the target lacks."""
    settings = (setting for config in configs for setting in config.all_kwargs().items())
    if all(name not in UNEVEN_OPTIONS or (name, value) == ("num_ctas", 1) for name, value in settings):
        return configs
    return list(_for_target(tuner, ConfigSet.read(configs=configs)).listed.values())


def _allows(constraint: Any, config: triton.Config) -> bool:
    return bool(constraint(python_values(config.all_kwargs())))


def _for_target(tuner: Autotuner, config_set: ConfigSet) -> ConfigSet:
    if not config_set.uneven_options:
        return config_set
    return config_set.for_target(Machine.default().target, tuner.base_fn.__name__, tuner.arg_names)


def _stored(tuner: Autotuner) -> list[Winner]:
    """The kernel's stored and exported winners, those with the largest keys first."""
    on_gpu = torch.cuda.is_initialized()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    identity = tuner.base_fn.__name__, Source.of(innermost(tuner.fn)).digest, Machine.of(device).name, compiler_name()
    found = SESSION.store.nearby_winners(DispatchKey(*identity, "", {}), {}, sys.maxsize)
    return sorted(found, key=Winner.order, reverse=True)
