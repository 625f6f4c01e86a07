"""What `smarttune.autotune` makes of a jit function."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import triton
from triton.runtime import Autotuner, KernelInterface

from smarttune.calls.config_set import ConfigSet
from smarttune.core.errors import InputError, describe, warn_or_log
from smarttune.dispatch.dispatcher import Dispatcher
from smarttune.dispatch.lookup import TunerOptions
from smarttune.dispatch.traced import baseline_of, for_torch, shortlist
from smarttune.integrations.takeover import PRIVATE_API_ERRORS
from smarttune.search.space import Axis, Space
from smarttune.torch_compat.dynamo import is_torch_compiling
from smarttune.torch_compat.traced_tuner import TraceableTuner, is_called_by_torch, is_called_by_wrap_triton
from smarttune.triton_compat.autotuner import interception, keep_dynamo_out
from smarttune.triton_compat.tuners import early_pruner, set_early_pruner


class _Shortlist(list[triton.Config]):
    """What `.configs` gives in place of the tuner's own space or list. Assigning it back restores those."""

    def __init__(self, configs: list[triton.Config], options: TunerOptions) -> None:
        super().__init__(configs)
        self.space = options.space
        self.own = options.configs

    def stands_for(self, options: TunerOptions) -> bool:
        return self.space is options.space and self.own is options.configs


class Tuner(TraceableTuner):
    """An `Autotuner` whose searches are smarttune's. It keeps nothing of a call, so threads may share it."""

    def __init__(self, fn: KernelInterface, key: Sequence[str], options: TunerOptions, **tritons: Any) -> None:
        for argument in ("reset_to_zero", "restore_value"):
            unknown = [name for name in tritons[argument] or () if name not in fn.arg_names]
            if unknown:
                known = ", ".join(fn.arg_names)
                raise InputError(f"{argument} names {unknown[0]!r}, but the kernel's arguments are {known}")
        self._options = options
        space = options.space
        # What torch has been shown, and a tuner for just those configs.
        self._shown: _Shortlist | None = None
        self._for_torch: Tuner | None = None
        # What a stand-in's pruner has been shown.
        self._for_pruner: _Shortlist | None = None
        # Newer releases of Triton refuse a key that is no argument. Here it costs a warning.
        super().__init__(fn, fn.arg_names, options.configs, [name for name in key if name in fn.arg_names], **tritons)
        if space is not None:
            options.space = space
            options.configs = None
        self.keys = list(key)
        self._dispatcher = Dispatcher(self, options)

    @property
    def configs(self) -> list[triton.Config]:
        """The tuner's list, or a few configs of its space. torch would time all that it finds, so it gets one."""
        options = self._options
        is_torch = is_torch_compiling() or is_called_by_torch()
        if is_torch:
            # torch reads this just before it traces a launch. Other programs are spared the hook and its imports.
            _hook_torch()
        elif options.configs is not None:
            return options.configs
        if self.has_stand_in and self.is_pruned:
            # The pruner gets several configs. torch checks them at each call, which may seem to be the user's.
            if self._for_pruner is None or not self._for_pruner.stands_for(options):
                self._for_pruner = _Shortlist(shortlist(self, options), options)
            return self._for_pruner
        if not is_torch:
            return _Shortlist(shortlist(self, options), options)
        # torch computes the grid of what it is shown, and reads that again in later stages and at every call.
        if self._shown is None or not self._shown.stands_for(options):
            self._shown = _Shortlist(for_torch(self, options), options)
            self._for_torch = None
        return self._shown

    @configs.setter
    def configs(self, configs: list[triton.Config]) -> None:
        own = (configs.space, configs.own) if isinstance(configs, _Shortlist) else (None, configs)
        self._options.space, self._options.configs = own

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if self._shown is not None and is_called_by_torch() and self._shown != self._options.configs:
            # What `wrap_triton` gives has the user's own grid. Any other part of torch has the grid that it traced.
            if is_called_by_wrap_triton():
                return functools.partial(self.run, grid=grid, warmup=False)
            return functools.partial(self._run_shown, grid=grid, warmup=False)
        launch: Callable[..., Any] = super().__getitem__(grid)
        return launch

    def __copy__(self) -> "Tuner":
        options = replace(self._options)
        dispatcher = copy.copy(self._dispatcher)
        dispatcher.options = options
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(vars(self), _options=options, _dispatcher=dispatcher)
        return duplicate

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if Autotuner.run is _INTERCEPTION.function:
            return self._dispatcher.run(self, args, kwargs, self._options.configs)
        # A patch of the base class comes first. Its call of Triton's `run` ends in `run_unpatched`.
        _INTERCEPTION.begin()
        return super().run(*args, **kwargs)

    def run_unpatched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._dispatcher.run(self, args, kwargs, self._options.configs)

    def time_config(self, args: tuple[Any, ...], kwargs: dict[str, Any], config: triton.Config) -> list[float]:
        return self._dispatcher.time_of(self, args, kwargs, config)

    def among(self, is_allowed: Callable[[Mapping[str, Any]], bool]) -> "Tuner":
        """A tuner with only the allowed ones of this one's configs. What torch has been shown must include some."""
        options = self._options
        shown = list(self._for_pruner or ())
        prune = early_pruner(self)

        def constraint(config: Mapping[str, Any]) -> bool:
            return is_allowed(config) and (options.constraint is None or bool(options.constraint(config)))

        def prune_to_allowed(configs: list[triton.Config], named: Mapping[str, Any], **kwargs: Any) -> Any:
            # A pruner that compares configs with each other may keep none of those that it kept for torch.
            for candidates in (configs, shown):
                pruned = prune(candidates, named, **kwargs) if prune else candidates
                allowed = [config for config in pruned if is_allowed(config.all_kwargs())]
                if allowed:
                    return allowed
            return []

        has_baseline = any(is_allowed(own.all_kwargs()) for own in baseline_of(self, options))
        baseline = options.baseline if has_baseline else None
        if self.is_pruned:
            variant = self._variant(baseline=baseline)
            set_early_pruner(variant, prune_to_allowed)
            return variant
        space = options.space and ConfigSet(Space(options.space.space.axes, constraint), {})
        return self._variant(space=space, constraint=constraint, baseline=baseline)

    def overriding(self, values: Mapping[str, Any]) -> "Tuner":
        """A tuner whose configs all have these values of their launch options."""
        options = self._options

        def changed(config: triton.Config) -> triton.Config:
            config = copy.copy(config)
            vars(config).update(values)
            return config

        baseline = next(map(changed, baseline_of(self, options)), None)
        if options.space is None:
            return self._variant(configs=list(dict.fromkeys(map(changed, options.configs or ()))), baseline=baseline)
        space = options.space.space
        axes = [Axis(axis.name, [values[axis.name]]) if axis.name in values else axis for axis in space.axes]
        return self._variant(space=ConfigSet(Space(axes, space.constraint), {}), baseline=baseline)

    def _variant(self, **changes: Any) -> "Tuner":
        """A tuner with other options, which knows no keys yet."""
        options = replace(self._options, **changes)
        variant = copy.copy(self)
        variant.__dict__.update(_options=options, cache={})
        variant.__dict__.update(_dispatcher=Dispatcher(variant, options))
        return variant

    def _run_shown(self, *args: Any, **kwargs: Any) -> Any:
        """Launch the config that torch was shown, since it has a grid for no other."""
        if self._for_torch is None:
            self._for_torch = self._variant(space=None, configs=list(self._shown or ()), baseline=None)
        tuner = self._for_torch
        launched = tuner.run(*args, **kwargs)
        self.best_config: triton.Config = tuner.best_config
        return launched


@functools.cache
def _hook_torch() -> None:
    try:
        from smarttune.integrations.tracing_hooks import hook_tracing

        hook_tracing(_options_of)
    except PRIVATE_API_ERRORS as error:
        warn_or_log(
            "this torch lacks a hook by which compiled code reaches a tuner, so each kernel gets one config there. "
            f"Call your kernels once before you compile, so that it is a winner. The cause is {describe(error)}"
        )


def _options_of(kernel: object) -> TunerOptions | None:
    return kernel._options if isinstance(kernel, Tuner) else None  # noqa: SLF001


_INTERCEPTION = interception()
keep_dynamo_out(Tuner.run, Tuner.__getitem__, Tuner._run_shown)  # noqa: SLF001
