"""`smarttune.optimize`."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import triton

from smarttune.api.checking import check_optimize, with_effort, with_traits
from smarttune.api.decorator import FunctionTuner
from smarttune.api.install import install
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.function import FunctionTunable
from smarttune.calls.function_arguments import FunctionCall, is_plain_function
from smarttune.calls.kernel import KernelTunable
from smarttune.calls.kernel_arguments import Call
from smarttune.calls.on_device import Inputs
from smarttune.core.checks import Checks
from smarttune.core.errors import InputError
from smarttune.core.libraries import import_in_thread
from smarttune.core.settings import read_mode, resolve_settings
from smarttune.core.trial import has_new_results
from smarttune.engine.events import Decision, Origin, why_searched
from smarttune.engine.options import SearchOptions
from smarttune.engine.result import Result
from smarttune.engine.session import SESSION
from smarttune.report.progress import is_terminal
from smarttune.store.locks import searching_in
from smarttune.store.store import note_use
from smarttune.store.winners import Winner
from smarttune.torch_compat.state import require_data, unobserved
from smarttune.triton_compat.routing import outside_route

if TYPE_CHECKING:
    import optuna


@unobserved()
def optimize(
    kernel: triton.KernelInterface | Callable[..., Any],
    args: Sequence[Any],
    grid: Sequence[int] | Callable[[dict[str, Any]], Sequence[int]] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    space: Mapping[str, Iterable[Any]] | None = None,
    configs: Iterable[triton.Config | Mapping[str, Any]] | None = None,
    constraint: Callable[[dict[str, Any]], bool] | None = None,
    expected: Mapping[str, Any] | None = None,
    check: Mapping[str, Any] | bool | None = None,
    baseline: Mapping[str, Any] | triton.Config | None = None,
    max_trials: int | None = None,
    max_seconds: float | None = None,
    compile_timeout: float | None = None,
    run_timeout: float | None = None,
    workers: int | None = None,
    overlap: bool | None = None,
    timer: str | None = None,
    top_k: int | None = None,
    sampler: "optuna.samplers.BaseSampler | None" = None,
    storage: "str | os.PathLike[str] | optuna.storages.BaseStorage | None" = None,
    seed: int | None = None,
    expected_calls: float | None = None,
    effort: str | None = None,
) -> Result:
    """Find the fastest valid config for `kernel[grid](*args, **kwargs, **config)`.

    A plain function takes no grid: it is called as `function(*args, **kwargs, **config)`, launches what it likes, and
    is timed as a whole.

    Trials run in another process, on copies: the tensors are left as they were. With CPU tensors, configs are compiled
    for `SMARTTUNE_TARGET` (sm_90) and launched in Triton's interpreter.

    Parameters
    ----------
    kernel : triton.JITFunction or function
        May be wrapped in `triton.heuristics`, or in `triton.autotune`, whose own configs are then ignored.
    args, grid, kwargs
        As in a launch, less what is tuned.
    space : dict of str to list, optional
        The values of each tuned parameter and launch option. Give this or `configs`.
    configs : list of triton.Config, optional
        For a function, a list of dicts.
    constraint : callable, optional
        Takes a config as a dict, and says whether it may be tried.
    expected : dict of str to torch.Tensor, optional
        What arguments must hold after one launch, and under "return" what a function must return. For all other
        outputs, configs are compared with each other.
    check : dict or False, optional
        How arguments are compared, by name: `False` for not at all, `{"atol": ..., "rtol": ...}`, or a function of the
        tensor and the config, whose results are compared in its place. `check=False` compares nothing.
    baseline : dict or triton.Config, optional
        The config in use now. It is always timed, need not be in the space, and wins unless another is faster by more
        than the noise. Without `expected`, its output is the reference.
    max_trials : int, optional
        The most configs to try, those of earlier runs of the same study included.
    max_seconds : float, optional
        When to stop and run the finals. The search goes on until one config is valid.
    compile_timeout : float, default 120
        The most seconds for one compilation. A space too large to try in full also gets relative deadlines.
    run_timeout : float, optional
        The most seconds for one launch. By default 100 times the best time so far and at least 5, or 60 until then.
    workers : int, optional
        Compile workers. By default `SMARTTUNE_WORKERS`, or one less than the cores.
    overlap : bool, optional
        Whether timing runs beside compilation. By default `SMARTTUNE_OVERLAP_COMPILATION`, or on unless `timer="wall"`.
    timer : {"device", "wall"}, default "device"
        GPU time with a cold L2 cache, or the host's time to launch and wait.
    top_k : int, optional
        How many of the fastest configs are timed again to pick the winner: 5, or 10 in a thorough search.
    sampler : optuna.samplers.BaseSampler, optional
    storage : str, path or optuna.storages.BaseStorage, optional
        A database URL or a journal's path. By default a journal under `SMARTTUNE_DIR`.
    seed : int, optional
        Seeds the default sampler. Timings still vary from run to run.
    expected_calls : float, optional
        How often the kernel will be launched. A config that would take longer to compile than it could save is skipped.
    effort : {"default", "thorough"}, default "default"
        A thorough search takes several times as long, and misses the best config less often.

    Returns
    -------
    Result

    Raises
    ------
    TuningError
        For bad input, before any worker starts, and if no config is valid.
    """
    began = time.perf_counter()
    require_data((args, kwargs))
    settings = resolve_settings(
        workers=workers,
        overlap=overlap,
        timer=timer,
        top_k=top_k,
        max_trials=max_trials,
        max_seconds=max_seconds,
        compile_timeout=compile_timeout,
        run_timeout=run_timeout,
        seed=seed,
        expected_calls=expected_calls,
        effort=effort,
    )
    tunable: KernelTunable | FunctionTunable
    if grid is None and is_plain_function(kernel):
        function = FunctionCall(kernel.__wrapped__ if isinstance(kernel, FunctionTuner) else kernel, args, kwargs)
        config_set = function.parameters.read_configs(space, configs, constraint, baseline)
        tunable = FunctionTunable(function, config_set, settings.timer, expected, Checks.read(check), install)
    else:
        call = Call(kernel, args, kwargs, grid)
        config_set = ConfigSet.read(space, configs, constraint)
        inputs = Inputs.read(call.given, settings.timer, expected, Checks.read(check))
        tunable = KernelTunable(call, config_set, inputs, baseline)
    resolved = _check_optuna_arguments(sampler, storage)
    if SESSION.only_checks:
        return check_optimize(tunable, has_storage=storage is not None, effort=settings.effort)
    key = tunable.study_key
    digest = tunable.config_set.digest
    reason = why_searched(SESSION.store, key, digest, "optimize", "the study had configs left to try")
    options = SearchOptions(began=began, sampler=sampler, storage=resolved, resume=read_mode() != "retune")
    with outside_route(), searching_in(SESSION.store.folder_of(key)):
        outcome = SESSION.submit(tunable, settings, options).result()
    result = outcome.result
    winner = outcome.with_findings(Winner.of(key, outcome.winner, result.trials, digest, "optimize"))
    winner = replace(winner, has_hook=getattr(result.best_config, "pre_hook", None) is not None)
    winner = with_effort(with_traits(winner, tunable, outcome.winner.config), key, settings.effort)
    if storage is None and not tunable.launches_nothing:
        SESSION.publish(key, winner, result.trials, replace=True)
        note_use(SESSION.store, key, winner, kernel if grid is None else call.function.fn, is_new=True)
    origin: Origin = "search" if has_new_results(result.trials) else "store"
    SESSION.announce(Decision.of(winner, origin, seconds=time.perf_counter() - began, reason=reason))
    if is_terminal():
        print(result, file=sys.stderr)
    return result


def _check_optuna_arguments(sampler: Any, storage: Any) -> Any:
    if sampler is None and storage is None:
        return None
    import_in_thread("smarttune.store.studies")
    from optuna.samplers import BaseSampler

    from smarttune.store.studies import resolve_storage

    if not isinstance(sampler, BaseSampler | None):
        raise InputError(f"sampler must be an Optuna sampler, such as optuna.samplers.TPESampler(); got {sampler!r}")
    return None if storage is None else resolve_storage(storage)
