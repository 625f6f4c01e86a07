"""What may be tried: a space, and the `triton.Config` that stands for each of its points."""

import copy
import functools
import json
from collections.abc import Collection, Mapping
from typing import Any

import triton

from smarttune.calls.kernel_arguments import python_values, read_configs, triton_config
from smarttune.core.config import CONFIG_OPTIONS, Config, config_key, digest, set_digest
from smarttune.core.errors import InputError, warn_once
from smarttune.core.fingerprints import exact
from smarttune.search.space import ABSENT, Space
from smarttune.store.winner import Winner
from smarttune.triton_compat.compiler import lacking_options
from smarttune.triton_compat.targets import UNEVEN_OPTIONS, Target

# A list of up to so many configs is read anew for each key.
SHORT_LIST = 32


class ConfigSet:
    """A `space=` or a `configs=` of the user's, as a `Space` with a digest for the store."""

    def __init__(self, space: Space, listed: dict[str, triton.Config]) -> None:
        """`listed` has a list's own `triton.Config`s by their keys, and is empty for a space of values."""
        self.space = space
        self.listed = listed
        self.notes: tuple[str, ...] = ()
        # The launch options that were dropped because the target lacks them.
        self.left_out: tuple[str, ...] = ()
        self._fitted: dict[tuple[str, ...], ConfigSet] = {}
        self._alike: dict[str, Config | None] = {}
        # The last call of `with_baseline`, as text, and what it gave.
        self._extended: tuple[str, ConfigSet] | None = None

    @property
    def baseline(self) -> Config | None:
        return None if self.space.baseline is None else self.space.config(self.space.baseline)

    @classmethod
    def read(cls, space: Any = None, configs: Any = None, constraint: Any = None) -> "ConfigSet":
        if (space is None) == (configs is None):
            raise InputError("give one of space= and configs=" + ("" if space is None else ", not both"))
        if configs is None:
            return cls(Space.of_values(space, constraint), {})
        pairs = read_configs(configs)
        points = Space.of_configs([config for config, _ in pairs], constraint)
        return cls(points, {config_key(points.labelled(config)): own for config, own in pairs})

    @classmethod
    def of_list(cls, configs: list[triton.Config], constraint: Any) -> "ConfigSet":
        """`read` for a tuner's pruned list. A long one takes 0.1 s to read, and is mostly the same at the next key."""
        if len(configs) <= SHORT_LIST or not all(isinstance(config, triton.Config) for config in configs):
            return cls.read(configs=configs, constraint=constraint)
        return _read_long_list(_ListState(configs, constraint))

    def is_covered_by(self, winner: Winner) -> bool:
        """Whether the winner was chosen from all of these configs."""
        return winner.was_chosen_from(self.digest, self.keys)

    def alike(self, key: str) -> Config | None:
        """The config with this key, whether or not the two spell out the launch options that have their defaults."""
        if key not in self._alike:
            config = json.loads(key)
            tuned = {axis.name: axis for axis in self.space.axes}
            for name, default in CONFIG_OPTIONS.items():
                if config.get(name, default) == default:
                    config.pop(name, None)
                    if name in tuned and tuned[name].index(default) is not None:
                        config[name] = default
            self._alike[key] = self.space.find(config) or self.space.find(json.loads(key))
        return self._alike[key]

    @functools.cached_property
    def has_pre_hooks(self) -> bool:
        return any(config.pre_hook is not None for config in self.listed.values())

    @property
    def uneven_options(self) -> list[str]:
        """Its launch options that some target lacks. Every `triton.Config` has `num_ctas=1`, which all take."""
        axes = (axis for axis in self.space.axes if (axis.name, axis.values) != ("num_ctas", (1,)))
        return [axis.name for axis in axes if axis.name in UNEVEN_OPTIONS]

    def for_target(self, target: Target, kernel: str, parameters: Collection[str]) -> "ConfigSet":
        """This set without the options that the target lacks. Configs that differ only in those become one."""
        names = tuple(
            name for name in self.uneven_options if name not in parameters and name in lacking_options(target)
        )
        if not names:
            return self
        if names not in self._fitted:
            if self.listed:
                owns = (self.listed[config_key(config)] for config in self.configs or ())
                self._fitted[names] = ConfigSet.read(configs=[_without(own, names) for own in owns])
            else:
                self._fitted[names] = ConfigSet(self.space.without(names), {})
        fitted = self._fitted[names]
        fitted.left_out = names
        note = f"{target.name} has no {' or '.join(names)}, so {kernel} is tuned without"
        fitted.notes = (f"{note}: {fitted.space.size:,} configs in place of {self.space.size:,}",)
        warn_once(note, fitted.notes[0])
        return fitted

    def with_baseline(self, baseline: object, defaults: Mapping[str, Any]) -> "ConfigSet":
        """This set with the baseline, if there is one. `defaults` has the values for what a config does not name."""
        if baseline is None:
            return self
        own = baseline if isinstance(baseline, triton.Config) else None
        named = baseline if own is None else own.all_kwargs()
        if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
            raise InputError(f'baseline must be a config, such as {{"BLOCK": 64, "num_warps": 4}}; got {baseline!r}')
        if own is not None and own.pre_hook is not None and not self.listed:
            raise InputError("a baseline can have a pre_hook only beside configs=")
        axes = {axis.name: axis for axis in self.space.axes}
        config = {}
        for name, value in python_values(named).items():
            is_default = exact(value) == exact(defaults.get(name, ABSENT))
            if name not in self.left_out and (name in axes or not is_default):
                config[name] = value
        for name, axis in axes.items():
            if name not in config and axis.index(ABSENT) is None:
                if name not in defaults:
                    raise InputError(f"baseline has no value for {name}, which is tuned")
                config[name] = defaults[name]
        asked = repr((sorted((name, exact(value)) for name, value in config.items()), id(own)))
        known = self._extended
        if known is not None and known[0] == asked:
            return known[1]
        space = self.space.with_baseline(config)
        listed = dict(self.listed)
        extended = ConfigSet(space, listed)
        if listed:
            listed.setdefault(config_key(extended.baseline or {}), own or triton_config(config))
        extended.notes = self.notes
        self._extended = (asked, extended)
        return extended

    @functools.cached_property
    def configs(self) -> list[Config] | None:
        """All configs, or None for a space too large to list."""
        return None if self.space.points is None else [self.space.config(point) for point in self.space.points]

    @functools.cached_property
    def keys(self) -> set[str] | None:
        return None if self.configs is None else set(map(config_key, self.configs))

    @functools.cached_property
    def digest(self) -> str:
        if self.keys is None:
            return digest({axis.name: axis.labels for axis in self.space.axes})
        return set_digest(self.keys)


class _ListState:
    """A list's configs and their present values, as a cache key. A pruner may change configs in place."""

    def __init__(self, configs: list[triton.Config], constraint: Any) -> None:
        self.configs = list(configs)
        self.constraint = constraint
        self._ids = (id(constraint), *map(id, configs))
        self._values = [vars(config) | {"kwargs": dict(config.kwargs)} for config in configs]

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ListState) and (self._ids, self._values) == (other._ids, other._values)


@functools.lru_cache(maxsize=32)
def _read_long_list(state: _ListState) -> ConfigSet:
    return ConfigSet.read(configs=state.configs, constraint=state.constraint)


@functools.lru_cache(maxsize=1 << 14)
def with_default_options(key: str) -> str:
    """A kernel config's key as it would be for a `triton.Config`, which always names warps, stages and CTAs."""
    config = CONFIG_OPTIONS | json.loads(key)
    return config_key(
        {name: value for name, value in config.items() if name not in CONFIG_OPTIONS or value is not None}
    )


def _without(config: triton.Config, names: Collection[str]) -> triton.Config:
    smaller = copy.copy(config)
    smaller.kwargs = {name: value for name, value in config.kwargs.items() if name not in names}
    for name in CONFIG_OPTIONS.keys() & set(names):
        setattr(smaller, name, CONFIG_OPTIONS[name])
    return config if smaller == config else smaller
