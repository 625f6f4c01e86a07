"""What `smarttune.autotune` makes of a jit function."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import triton
from triton.runtime import Autotuner, KernelInterface

from smarttune.calls.config_set import ConfigSet
from smarttune.core.errors import InputError, describe, warn_or_log
from smarttune.dispatch.dispatcher import Dispatcher
from smarttune.dispatch.request import TunerOptions
from smarttune.dispatch.traced import baseline_of, for_torch, is_torch_compiling, shortlist
from smarttune.integrations.takeover import PRIVATE_API_ERRORS
from smarttune.search.space import Axis, Space
from smarttune.triton_compat.autotuner import interception, keep_dynamo_out


class _Shortlist(list[triton.Config]):
    """What `.configs` gives in place of the tuner's own space or list. Assigning it back restores those."""

    def __init__(self, configs: list[triton.Config], options: TunerOptions) -> None:
        super().__init__(configs)
        self.space = options.space
        self.own = options.configs

    def stands_for(self, options: TunerOptions) -> bool:
        return self.space is options.space and self.own is options.configs


class Tuner(Autotuner):  # type: ignore[misc]
    """An `Autotuner` whose searches are smarttune's. It keeps nothing of a call, so threads may share it."""

    def __init__(self, fn: KernelInterface, key: Sequence[str], options: TunerOptions, **tritons: Any) -> None:
        for argument in ("reset_to_zero", "restore_value"):
            for name in set(tritons[argument] or ()) - set(fn.arg_names):
                raise InputError(f"{argument} names {name!r}, but the kernel's arguments are {', '.join(fn.arg_names)}")
        self._options = options
        space = options.space
        # What torch has been shown, and a tuner for just those configs.
        self._shown: _Shortlist | None = None
        self._for_torch: Tuner | None = None
        # Whether torch traces a stand-in, and so never chooses among this tuner's configs.
        self.has_stand_in = False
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
        """torch would time every config that it finds here on the caller's tensors, so it is left no choice."""
        options = self._options
        is_torch = is_torch_compiling() or _is_called_by("torch.")
        if is_torch:
            # torch reads this just before it traces a launch. Other programs are spared the hook and its imports.
            _hook_torch()
        elif options.configs is not None:
            return options.configs
        # A stand-in's pruner gets several configs. torch checks them at each call, which may seem to be the user's.
        is_for_pruner = self.has_stand_in and self._is_pruned
        kept = self._for_pruner if is_for_pruner else self._shown if is_torch else None
        if kept is not None and kept.stands_for(options):
            return kept
        made = _Shortlist((for_torch if is_torch and not is_for_pruner else shortlist)(self, options), options)
        if is_for_pruner:
            self._for_pruner = made
        elif is_torch:
            # torch computes its grid, and reads it again in later stages and at every call.
            self._shown = made
            self._for_torch = None
        return made

    @configs.setter
    def configs(self, configs: list[triton.Config]) -> None:
        own = (configs.space, configs.own) if isinstance(configs, _Shortlist) else (None, configs)
        self._options.space, self._options.configs = own

    @property
    def early_config_prune(self) -> Callable[..., Any] | None:
        """Without a stand-in, torch gets a pruner that leaves it one config."""
        prune: Callable[..., Any] | None = vars(self)["early_config_prune"]
        if self._is_pruned and not self.has_stand_in and (_is_called_by("torch.") or is_torch_compiling()):
            return _keeping_one(prune)
        return prune

    @early_config_prune.setter
    def early_config_prune(self, prune: Callable[..., Any] | None) -> None:
        self.__dict__["early_config_prune"] = prune

    @property
    def _is_pruned(self) -> bool:
        return bool(vars(self)["early_config_prune"] or self.perf_model)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if self._shown is not None and _is_called_by("torch.") and self._shown != self._options.configs:
            # What `wrap_triton` gives has the user's own grid. Any other part of torch has the grid that it traced.
            if sys._getframe(1).f_code.co_name == "__call__":
                return functools.partial(self.run, grid=grid, warmup=False)
            return functools.partial(self._run_shown, grid=grid, warmup=False)
        launch: Callable[..., Any] = super().__getitem__(grid)
        return launch

    def __copy__(self) -> "Tuner":
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), _options=replace(self._options), _dispatcher=copy.copy(self._dispatcher))
        twin._dispatcher.options = twin._options
        return twin

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if Autotuner.run is _INTERCEPTION.function:
            return self._dispatcher.run(self, args, kwargs, self._options.configs)
        # A patch of the base class comes first. Its call of Triton's `run` ends in `run_unpatched`.
        _INTERCEPTION.begin()
        return super().run(*args, **kwargs)

    def run_unpatched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._dispatcher.run(self, args, kwargs, self._options.configs)

    def _bench(self, *args: Any, config: triton.Config, **kwargs: Any) -> list[float]:
        """A patch of `run` that has its own loop over the configs calls this to time each."""
        return self._dispatcher.time_of(self, args, kwargs, config)

    def among(self, is_allowed: Callable[[Mapping[str, Any]], bool]) -> "Tuner":
        """A tuner with only the allowed ones of this one's configs. What torch has been shown must include some."""
        options = self._options
        shown = list(self._for_pruner or ())
        prune = self.early_config_prune

        def constraint(config: Mapping[str, Any]) -> bool:
            return is_allowed(config) and (options.constraint is None or bool(options.constraint(config)))

        def prune_to_allowed(configs: list[triton.Config], named: Mapping[str, Any], **kwargs: Any) -> Any:
            # A pruner that compares configs with each other may keep none of those that it kept for torch.
            pruned = (prune(each, named, **kwargs) if prune else each for each in (configs, shown))
            return next(filter(None, ([c for c in each if is_allowed(c.all_kwargs())] for each in pruned)), [])

        baseline = next((options.baseline for own in baseline_of(self, options) if is_allowed(own.all_kwargs())), None)
        if prune or self.perf_model:
            twin = self._twin(baseline=baseline)
            twin.early_config_prune = prune_to_allowed
            return twin
        space = options.space and ConfigSet(Space(options.space.space.axes, constraint), {})
        return self._twin(space=space, constraint=constraint, baseline=baseline)

    def overriding(self, values: Mapping[str, Any]) -> "Tuner":
        """A tuner whose configs all have these values of their launch options."""
        options = self._options

        def changed(config: triton.Config) -> triton.Config:
            twin = copy.copy(config)
            vars(twin).update(values)
            return twin

        baseline = next(map(changed, baseline_of(self, options)), None)
        if options.space is None:
            return self._twin(configs=list(dict.fromkeys(map(changed, options.configs or ()))), baseline=baseline)
        space = options.space.space
        axes = [Axis(axis.name, [values[axis.name]]) if axis.name in values else axis for axis in space.axes]
        return self._twin(space=ConfigSet(Space(axes, space.constraint), {}), baseline=baseline)

    def _twin(self, **changes: Any) -> "Tuner":
        twin = copy.copy(self)
        twin._options = replace(self._options, **changes)
        twin.cache = {}
        twin._dispatcher = Dispatcher(twin, twin._options)
        return twin

    def _run_shown(self, *args: Any, **kwargs: Any) -> Any:
        """torch has a grid only for the config that it was shown."""
        twin = self._for_torch = self._for_torch or self._twin(
            space=None, configs=list(self._shown or ()), baseline=None
        )
        launched = twin.run(*args, **kwargs)
        self.best_config: triton.Config = twin.best_config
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


@functools.cache
def _keeping_one(prune: Callable[..., Any] | None) -> Callable[..., Any]:
    """It is cached, because torch checks at each call that a pruner is the one that it has traced."""

    def prune_to_one(configs: list[triton.Config], named: Mapping[str, Any], **kwargs: Any) -> Any:
        return list(configs if prune is None else prune(configs, named, **kwargs))[:1]

    return prune_to_one


def _options_of(kernel: object) -> TunerOptions | None:
    return kernel._options if isinstance(kernel, Tuner) else None


def _is_called_by(package: str) -> bool:
    """Whether the caller of this function was itself called from that package."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(package)


_INTERCEPTION = interception()
keep_dynamo_out(Tuner.run, Tuner.__getitem__, Tuner._bench, Tuner._run_shown)
