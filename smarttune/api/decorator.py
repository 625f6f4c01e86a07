"""`smarttune.autotune`, and what it makes of a plain function."""

import functools
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import triton

from smarttune.api.install import install
from smarttune.api.kernel_tuner import Tuner
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.function_arguments import Parameters
from smarttune.core.checks import Checks
from smarttune.core.errors import InputError
from smarttune.core.modes import checked_mode
from smarttune.core.settings import resolve_settings
from smarttune.dispatch.functions import FunctionConfig, FunctionDispatcher
from smarttune.dispatch.keys import resolve_strategies
from smarttune.dispatch.lookup import TunerOptions
from smarttune.dispatch.policies import resolve_policy
from smarttune.triton_compat.autotuner import keep_dynamo_out


class FunctionTuner:
    """A function that is called without its tuned arguments. Like an `Autotuner`, it has `best_config` and `cache`."""

    __wrapped__: Callable[..., Any]
    # In the timing worker, the tuners inside the function get smarttune's search, which compiles in other processes.
    prepare = staticmethod(install)

    def __init__(self, function: Callable[..., Any], key: Sequence[str], options: TunerOptions) -> None:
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
