"""`smarttune.optimize`."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import triton

from smarttune.api.checking import check_optimize
from smarttune.api.decorator import FunctionTuner
from smarttune.api.install import install
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.function import FunctionCall
from smarttune.calls.function_arguments import Parameters, is_plain_function
from smarttune.calls.kernel import KernelCall
from smarttune.core.checks import Checks
from smarttune.core.errors import InputError
from smarttune.core.libraries import import_in_thread
from smarttune.core.modes import CHECK, read_mode
from smarttune.core.settings import resolve_settings
from smarttune.engine.result import Result, SearchOptions
from smarttune.engine.session import SESSION
from smarttune.report.summary import is_terminal
from smarttune.store.store import note_use
from smarttune.torch_compat.state import require_data, unobserved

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
    call: KernelCall | FunctionCall
    how: dict[str, Any] = {"timer": settings.timer, "checks": Checks.read(check)}
    if grid is None and is_plain_function(kernel):
        function = kernel.__wrapped__ if isinstance(kernel, FunctionTuner) else kernel
        config_set = Parameters(function).read_configs(space, configs, constraint, baseline)
        call = FunctionCall(function, args, kwargs, config_set, install, **how).prepared(expected)
        code = kernel
    else:
        call = KernelCall(kernel, args, kwargs, grid, ConfigSet.read(space, configs, constraint), baseline, **how)
        code = call.prepared(expected).bound.function.fn
    resolved = _check_optuna_arguments(sampler, storage)
    mode = read_mode()
    if mode == CHECK:
        return check_optimize(call, has_storage=storage is not None, effort=settings.effort)
    options = SearchOptions(began=began, name="optimize", sampler=sampler, storage=resolved, resume=mode != "retune")
    outcome = SESSION.submit(call, settings, options).result()
    result = outcome.result
    stores = storage is None and not call.launches_nothing
    winner = SESSION.conclude(
        call.study_key,
        outcome.winner,
        result.trials,
        stores=stores,
        otherwise="the study had configs left to try",
        seconds=time.perf_counter() - began,
    )
    if stores:
        note_use(SESSION.store, call.study_key, winner, code, is_new=True)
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
