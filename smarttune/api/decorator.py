"""`smarttune.autotune`, and what it makes of a jit function or a plain function."""

import copy
import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import triton
from triton.runtime import Autotuner, KernelInterface

from smarttune.api.install import install
from smarttune.api.launch_hooks import follow_launches
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.function_arguments import Parameters
from smarttune.core.checks import Checks
from smarttune.core.errors import InputError, describe, warn_or_log
from smarttune.core.modes import checked_mode
from smarttune.core.settings import resolve_settings
from smarttune.dispatch.dispatcher import Dispatcher
from smarttune.dispatch.functions import FunctionConfig, FunctionDispatcher
from smarttune.dispatch.keys import resolve_strategies
from smarttune.dispatch.lookup import TunerOptions
from smarttune.dispatch.policies import resolve_policy
from smarttune.dispatch.traced import baseline_of, for_torch, shortlist
from smarttune.integrations.takeover import PRIVATE_API_ERRORS
from smarttune.search.space import Axis, Space
from smarttune.torch_compat.dynamo import (
    TraceableTuner,
    is_called_by_torch,
    is_called_by_wrap_triton,
    is_torch_compiling,
)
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
        follow_launches()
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


class FunctionTuner:
    """A function that is called without its tuned arguments. Like an `Autotuner`, it has `best_config` and `cache`."""

    __wrapped__: Callable[..., Any]
    # In the timing worker, the tuners inside the function get smarttune's search, which compiles in other processes.
    prepare = staticmethod(install)

    def __init__(self, function: Callable[..., Any], key: Sequence[str], options: TunerOptions) -> None:
        follow_launches()
        functools.update_wrapper(self, function, updated=())
        parameters = Parameters(function)
        self.__name__ = parameters.name
        self.base_fn = self
        self.keys = list(key)
        self.arg_names = parameters.names + [
            name for name in key if parameters.takes_any and name not in parameters.names
        ]
        self.cache: dict[Any, FunctionConfig] = {}
        self.best_config: FunctionConfig | None = None
        self._dispatcher = FunctionDispatcher(self, options, parameters.variadic)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._dispatcher
        if dispatcher.versions.is_settled():
            return dispatcher.run(self, args, kwargs, None)
        return dispatcher.run_present_version(self, args, kwargs)

    def __get__(self, owner: object, _: type | None = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)


keep_dynamo_out(FunctionTuner.__call__)


def autotune(
    configs: Iterable[triton.Config] | None = None,
    key: Sequence[str] | None = None,
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    space: Mapping[str, Iterable[Any]] | None = None,
    constraint: Callable[[dict[str, Any]], bool] | None = None,
    expected: Callable[..., Mapping[str, Any]] | None = None,
    check: Mapping[str, Any] | bool | None = None,
    baseline: Mapping[str, Any] | triton.Config | None = None,
    strategy: Any = None,
    policy: Any = None,
    compile_timeout: float | None = None,
    run_timeout: float | None = None,
    mode: str | None = None,
    max_seconds: float | None = None,
    max_trials: int | None = None,
    timer: str | None = None,
    effort: str | None = None,
) -> Callable[[Any], Any]:
    """A drop-in for `triton.autotune`, whose arguments come first and mean the same.

    Each key is tuned once and its winner stored, whatever `cache_results` says. Trials run on copies in another
    process, so the caller's tensors see one launch. `do_bench` times only the finalists.

    It also takes a plain function that launches kernels. That gets the config as keyword arguments, and is timed whole.

    Parameters
    ----------
    space : dict of str to list, optional
        The values of each tuned parameter and launch option, in place of `configs`.
    constraint : callable, optional
        Takes a config as a dict, and says whether it may be tried.
    expected : callable, optional
        Takes the arguments, as one dict or by name, and gives a dict of what tensors must hold after the launch.
    check : dict or False, optional
        How arguments are compared, as in `optimize`.
    baseline : dict or triton.Config, optional
        The config to beat, as in `optimize`. It is also the first fallback where no search can run.
    strategy : str, callable, list or dict, default "exact"
        Maps a key argument to its bucket: "exact", "log", "align32", a registered name or a function. One for all keys,
        a list with one for each, or a dict by name.
    policy : str, callable or Policy, default "bayesian"
        "bayesian", "exhaustive", "random", a registered name, a `Policy`, or a function like `Policy.choose`.
    mode : {"tune", "background", "frozen", "strict", "retune"}, optional
        What a new key does: wait for a search, launch a guess while one runs, guess, raise, or always time again. By
        default the mode that `install` was given, or `SMARTTUNE_MODE`.
    compile_timeout, run_timeout, max_seconds, max_trials, timer, effort : optional
        As in `optimize`, for each key's search.

    Examples
    --------
    >>> @smarttune.autotune(space={"BLOCK": [256, 1024], "num_warps": [4, 8]}, key=["n"], strategy="log")
    ... @triton.jit
    ... def scale(x, out, n, BLOCK: tl.constexpr): ...
    """
    if callable(configs) or hasattr(configs, "arg_names"):
        raise InputError("autotune needs its arguments: write @smarttune.autotune(configs=..., key=...)")
    for argument, names in (("key", key), ("reset_to_zero", reset_to_zero), ("restore_value", restore_value)):
        if isinstance(names, str):
            raise InputError(f"{argument} must be a list of argument names, such as [{names!r}]")
    for argument, function in (("expected", expected), ("constraint", constraint), ("do_bench", do_bench)):
        if not (function is None or callable(function)):
            raise InputError(f"{argument} must be a function, got {type(function).__name__}")
    keys = list(key or ())
    config_set = None if space is None else ConfigSet.read(space, configs, constraint)
    if not (configs is None or isinstance(configs, list)):
        configs = list(configs)
    limits: dict[str, Any] = {"compile_timeout": compile_timeout, "run_timeout": run_timeout}
    limits |= {"max_seconds": max_seconds, "max_trials": max_trials, "timer": timer, "effort": effort}
    resolve_settings(workers=1, overlap=True, **limits)
    mode = checked_mode(mode)
    chosen = resolve_policy(policy), resolve_strategies(strategy, keys), limits, Checks.read(check), baseline
    for_kernels = {
        "prune_configs_by": prune_configs_by,
        "reset_to_zero": reset_to_zero,
        "pre_hook": pre_hook,
        "post_hook": post_hook,
        "warmup": warmup,
        "rep": rep,
        "do_bench": do_bench,
    }

    def decorate(fn: Any) -> Tuner | FunctionTuner:
        if not hasattr(fn, "arg_names"):
            if not callable(fn):
                raise InputError(f"autotune must stand above @triton.jit or a plain function, but got {fn!r}")
            points = Parameters(fn).read_configs(space, configs, constraint, baseline)
            for name in (name for name, value in for_kernels.items() if value is not None):
                raise InputError(f"{name} needs autotune to stand above @triton.jit, and {fn!r} is a plain function")
            return FunctionTuner(fn, keys, TunerOptions(points, None, constraint, expected, *chosen, mode=mode))
        return Tuner(
            fn,
            keys,
            TunerOptions(config_set, configs, constraint, expected, *chosen, mode=mode),
            reset_to_zero=reset_to_zero,
            restore_value=restore_value,
            pre_hook=pre_hook,
            post_hook=post_hook,
            prune_configs_by=prune_configs_by,
            warmup=warmup,
            rep=rep,
            use_cuda_graph=use_cuda_graph,
            do_bench=do_bench,
            cache_results=cache_results,
        )

    return decorate
