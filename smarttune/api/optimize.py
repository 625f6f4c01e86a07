"""`smarttune.optimize`."""

import contextlib
import copy
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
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
from smarttune.core.keys import key_name
from smarttune.core.libraries import import_in_thread
from smarttune.core.modes import CHECK, mode_of, read_mode
from smarttune.core.settings import resolve_settings
from smarttune.dispatch.deferring import group_for
from smarttune.engine.job import Job, Steps
from smarttune.engine.result import Outcome, Result, SearchOptions
from smarttune.engine.session import SESSION
from smarttune.report.summary import is_terminal
from smarttune.store.store import note_use
from smarttune.torch_compat.objects import map_tensors
from smarttune.torch_compat.state import TorchState, require_data, unobserved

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
    return _Optimization(**locals()).run()


def optimize_in_sweep(**arguments: Any) -> None:
    """`optimize` for a sweep, which needs no result. The search may go on beside those of later shapes."""
    given = inspect.signature(optimize).bind(**arguments)
    given.apply_defaults()
    with unobserved():
        optimization = _Optimization(**given.arguments)
        if not optimization.defer():
            optimization.run()


class _Optimization:
    """One call of `optimize`, with its arguments checked."""

    def __init__(
        self,
        kernel: Any,
        args: Sequence[Any],
        grid: Any,
        kwargs: Mapping[str, Any] | None,
        space: Any,
        configs: Any,
        constraint: Any,
        expected: Any,
        check: Any,
        baseline: Any,
        sampler: Any,
        storage: Any,
        **limits: Any,
    ) -> None:
        self._began = time.perf_counter()
        require_data((args, kwargs))
        self._settings = resolve_settings(**limits)
        self._expected = expected
        self._call: KernelCall | FunctionCall
        how: dict[str, Any] = {"timer": self._settings.timer, "checks": Checks.read(check)}
        if grid is None and is_plain_function(kernel):
            function = kernel.__wrapped__ if isinstance(kernel, FunctionTuner) else kernel
            config_set = Parameters(function).read_configs(space, configs, constraint, baseline)
            self._call = FunctionCall(function, args, kwargs, config_set, install, **how).prepared(expected)
            self._code = kernel
        else:
            config_set = ConfigSet.read(space, configs, constraint)
            self._call = KernelCall(kernel, args, kwargs, grid, config_set, baseline, **how).prepared(expected)
            self._code = self._call.bound.function.fn
        resolved = _check_optuna_arguments(sampler, storage)
        self._sweep = sweep = mode_of().sweep
        self._options = SearchOptions(
            began=self._began,
            name="optimize",
            sampler=sampler,
            storage=resolved,
            resume=read_mode() != "retune",
            only=sweep.only.get(key_name(self._call.study_key)) if sweep else None,
        )

    def run(self) -> Result:
        call = self._call
        if read_mode() == CHECK:
            return check_optimize(call, has_storage=self._options.storage is not None, effort=self._settings.effort)
        result = self._conclude(call, SESSION.submit(call, self._settings, self._options).result())
        if is_terminal():
            print(result, file=sys.stderr)
        return result

    def defer(self) -> bool:
        """Start the search in the sweep's group, on a snapshot. Says whether that could be done."""
        sweep = self._sweep
        options = self._options
        group = group_for(sweep, self._call, self._settings)
        if sweep is None or group is None or options.sampler or options.only or read_mode() == CHECK:
            return False
        self._options = replace(options, planners=group.planners)
        with contextlib.suppress(torch.OutOfMemoryError):
            room = group.room_for(self._call)
            call = room and self._call.on_snapshot(*room)
            if call and call.snapshot and call.freeze_callbacks():
                call.may_run_in_caller = False
                call.prepared(map_tensors(torch.clone, self._expected))
                state = TorchState.capture(call.machine.device)
                # The search must not keep the caller's tensors alive.
                later = copy.copy(self)
                vars(later).update(_call=call, _expected=None)
                search = group.defer(sweep, call.snapshot, state, later.steps, replace(options, began=None))
                return not group.has_failed_to_start(sweep, search)
        return False

    def steps(self, job: Job[None], options: SearchOptions) -> Steps[None]:
        self._conclude(self._call, (yield from SESSION.search(job, self._call, self._settings, options)))

    def _conclude(self, call: KernelCall | FunctionCall, outcome: Outcome) -> Result:
        stores = self._options.storage is None and not call.launches_nothing
        winner = SESSION.conclude(
            call.study_key,
            outcome.winner,
            outcome.result.trials,
            stores=stores,
            otherwise="the study had configs left to try",
            seconds=time.perf_counter() - self._began,
        )
        if stores:
            note_use(SESSION.store, call.study_key, winner, self._code, is_new=True)
        return outcome.result


def _check_optuna_arguments(sampler: Any, storage: Any) -> Any:
    if sampler is None and storage is None:
        return None
    import_in_thread("smarttune.store.studies")
    from optuna.samplers import BaseSampler

    from smarttune.store.studies import resolve_storage

    if not isinstance(sampler, BaseSampler | None):
        raise InputError(f"sampler must be an Optuna sampler, such as optuna.samplers.TPESampler(); got {sampler!r}")
    return None if storage is None else resolve_storage(storage)
