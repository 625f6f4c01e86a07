"""`smarttune.autotune`."""

import copy
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import triton
from triton.runtime import Autotuner, KernelInterface

from smarttune.api.function_tuner import FunctionTuner
from smarttune.core.checks import Checks
from smarttune.core.errors import InputError
from smarttune.core.settings import checked_mode, resolve_settings
from smarttune.dispatch.dispatcher import Dispatcher
from smarttune.dispatch.keys import resolve_strategies
from smarttune.dispatch.policies import resolve_policy
from smarttune.dispatch.request import TunerOptions
from smarttune.dispatch.shortlist import baseline_of, is_torch_compiling, shortlist
from smarttune.search.space import Space
from smarttune.triton_compat.autotuner import interception, keep_dynamo_out
from smarttune.tunables.config_set import ConfigSet
from smarttune.tunables.function_call import Parameters


class _Shortlist(list[triton.Config]):
    """What `.configs` gives in place of the tuner's own space or list. Assigning it back restores those."""

    def __init__(self, configs: list[triton.Config], options: TunerOptions) -> None:
        super().__init__(configs)
        self.space, self.own = options.space, options.configs

    def stands_for(self, options: TunerOptions) -> bool:
        return self.space is options.space and self.own is options.configs


class Tuner(Autotuner):  # type: ignore[misc]
    """An `Autotuner` whose searches are smarttune's. It keeps nothing of a call, so threads may share it."""

    def __init__(self, fn: KernelInterface, key: Sequence[str], options: TunerOptions, **tritons: Any) -> None:
        for argument in ("reset_to_zero", "restore_value"):
            for name in set(tritons[argument] or ()) - set(fn.arg_names):
                raise InputError(f"{argument} names {name!r}, but the kernel's arguments are {', '.join(fn.arg_names)}")
        self._options, space = options, options.space
        # What torch has been shown, and a tuner for just those configs.
        self._shown: _Shortlist | None = None
        self._for_torch: Tuner | None = None
        # Newer releases of Triton refuse a key that is no argument. Here it costs a warning.
        super().__init__(fn, fn.arg_names, options.configs, [name for name in key if name in fn.arg_names], **tritons)
        if space is not None:
            options.space, options.configs = space, None
        self.keys = list(key)
        self._dispatcher = Dispatcher(self, options)

    @property
    def configs(self) -> list[triton.Config]:
        """torch compiles and times every config that it finds here, so it gets only a shortlist of a large space."""
        options = self._options
        is_torch = _is_called_by("torch.") or is_torch_compiling()
        if is_torch_compiling():
            # torch reads this just before it traces a launch. Other programs are spared the hook and its imports.
            from smarttune.integrations.tracing_hooks import hook_tracing

            hook_tracing(_options_of)
        if options.configs is not None and not is_torch:
            return options.configs
        if self._shown is not None and self._shown.stands_for(options):
            return self._shown
        shown = _Shortlist(shortlist(self, options), options)
        if is_torch:
            # torch computes a grid for each, and reads them again in later stages and at every call.
            self._shown, self._for_torch = shown, None
        return shown

    @configs.setter
    def configs(self, configs: list[triton.Config]) -> None:
        own = (configs.space, configs.own) if isinstance(configs, _Shortlist) else (None, configs)
        self._options.space, self._options.configs = own

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if (
            self._shown is not None
            and _is_called_by("torch._higher_order_ops.")
            and self._shown != self._options.configs
        ):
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
        options, shown, prune = self._options, list(self._shown or ()), self.early_config_prune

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

    def _twin(self, **changes: Any) -> "Tuner":
        twin = copy.copy(self)
        twin._options, twin.cache = replace(self._options, **changes), {}
        twin._dispatcher = Dispatcher(twin, twin._options)
        return twin

    def _run_shown(self, *args: Any, **kwargs: Any) -> Any:
        """torch's grid function knows only the configs that torch was shown, so the search is among those."""
        twin = self._for_torch = self._for_torch or self._twin(
            space=None, configs=list(self._shown or ()), baseline=None
        )
        launched = twin.run(*args, **kwargs)
        self.best_config: triton.Config = twin.best_config
        return launched


def _options_of(kernel: object) -> TunerOptions | None:
    return kernel._options if isinstance(kernel, Tuner) else None


def _is_called_by(package: str) -> bool:
    """Whether the caller of this function was itself called from that package."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(package)


_INTERCEPTION = interception()
keep_dynamo_out(Tuner.run, Tuner.__getitem__, Tuner._bench, Tuner._run_shown)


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
    mode : {"tune", "background", "frozen", "retune"}, optional
        What a new key does: wait for a search, launch a guess while one runs, never time, or always time again. By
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
