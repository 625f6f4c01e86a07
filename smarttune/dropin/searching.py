"""Searching for an autotuner's winner, with its policy, its `expected` and its own timer."""

import inspect
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from smarttune.backends.triton.backend import TritonBackend
from smarttune.backends.triton.launch import map_leaves
from smarttune.backends.triton.launching import DOES_NOT_FIT
from smarttune.backends.triton.tensors import is_tensor, unwrap
from smarttune.core.config import Config, format_config
from smarttune.core.errors import InputError, TuningError, warn
from smarttune.core.imports import import_apart
from smarttune.core.settings import resolve_settings
from smarttune.core.trial import Trial
from smarttune.dropin.policies import Bench
from smarttune.dropin.request import Request, listed
from smarttune.job import Job
from smarttune.store.winners import Winner

if TYPE_CHECKING:
    from smarttune.search.driven import Driver, Measure

# After this many searches of one kernel, its key is probably too fine.
MANY_KEYS = 16
QUANTILES = (0.5, 0.2, 0.8)


def search(request: Request, *, resume: bool) -> Winner:
    began, options, candidates = time.perf_counter(), request.engine.options, request.candidates
    policy, sampler = options.policy, None
    settings = resolve_settings()
    if policy not in ("bayesian", "random"):
        listed(candidates, "this policy")
        settings = replace(settings, exhaustive=True)
    if policy == "random":
        import_apart("optuna")
        from optuna.samplers import RandomSampler

        sampler = RandomSampler()
    if not request.tuner.user_defined_pre_hook:
        # The launch would zero them anyway, and now the copies start from zeros too.
        zero_outputs(request)
    job = Job(request.call, candidates, settings, _expected(request), sampler)
    driver = None if isinstance(policy, str) else _driver(request, policy)
    judge = None if request.do_bench is None else lambda finalists: _judge(request, job.backend, finalists)
    result, best = job.run(began, resume=resume, driver=driver, judge=judge)
    _count_key(request)
    return Winner.of(request.subject, best, result.trials, candidates.digest, request.search_name, job.subject)


def zero_outputs(request: Request, arguments: Mapping[str, Any] | None = None) -> None:
    for name in request.tuner.reset_to_zero:
        for tensor in _tensors((arguments or request.arguments).get(name)):
            tensor.zero_()


def _tensors(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(value, lambda leaf, _: leaves.append(leaf), "")
    return [unwrap(leaf).detach() for leaf in leaves if is_tensor(leaf)]


def _expected(request: Request) -> Any:
    """The function takes a dict of the arguments, as a heuristic does, or those that it names."""
    function, given = request.engine.options.expected, request.call.given
    if function is None:
        return None
    parameters = list(inspect.signature(function).parameters.values())
    required = [each for each in parameters if each.default is each.empty]
    named = [each.name for each in required if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    kinds = {each.kind for each in parameters}
    with torch.no_grad():
        if len(required) == len(named) == 1 and named[0] not in given:
            return function(dict(given))
        if set(named) <= given.keys() and inspect.Parameter.VAR_POSITIONAL not in kinds:
            wanted = given if inspect.Parameter.VAR_KEYWORD in kinds else [each.name for each in parameters]
            return function(**{name: given[name] for name in wanted if name in given})
        return function(*request.args, **dict(list(given.items())[len(request.args) :]))


def _driver(request: Request, policy: Callable[..., Any]) -> "Driver":
    configs = {request.live(config): config for config in listed(request.candidates, "this policy")}
    kwargs = dict(list(request.call.given.items())[len(request.args) :])

    def own(config: Any, verb: str) -> Config:
        if not hasattr(config, "all_kwargs") or config not in configs:
            raise InputError(f"the policy of {request.engine.name} {verb} {config}, which is not among its configs")
        return configs[config]

    def drive(measure: "Measure") -> Config:
        bench = Bench(lambda asked: [trial.ms for trial in measure([own(each, "asks for") for each in asked])])
        answer = policy(bench, list(configs), request.args, kwargs)
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise InputError(f"a policy must return (best config, timings), got {answer!r}")
        return own(answer[0], "chose")

    return drive


def _judge(request: Request, backend: TritonBackend, finalists: list[Trial]) -> list[Trial]:
    """Rank the finalists by the user's timer. They have all survived in the timing worker."""
    with backend.scratch_arguments() as arguments:
        if arguments is None:
            return finalists
        times = [_users_time(request, arguments, trial) for trial in finalists]
    if min(times) == math.inf:
        return finalists
    for trial, ms in zip(finalists, times, strict=True):
        trial.final_ms = ms if ms < math.inf else None
    return sorted((trial for trial in finalists if trial.final_ms is not None), key=lambda trial: trial.final_ms or 0)


def _users_time(request: Request, arguments: dict[str, Any], trial: Trial) -> float:
    tuner, config, count = request.tuner, request.live(trial.config), len(request.args)
    args, tuned = tuple(arguments.values())[:count], config.all_kwargs()
    kwargs = request.kwargs | dict(list(arguments.items())[count:])
    everything, run = arguments | kwargs | tuned, request.engine.launcher(tuner)
    restored = [(tensor, tensor.clone()) for name in tuner.restore_value for tensor in _tensors(arguments.get(name))]

    def kernel_call() -> None:
        if config.pre_hook is not None:
            config.pre_hook(everything)
        if tuner.user_defined_pre_hook:
            tuner.pre_hook(everything)
        else:
            zero_outputs(request, arguments)
        run(*args, **kwargs, **tuned)
        if tuner.user_defined_post_hook:
            tuner.post_hook(everything, exception=None)
        else:
            for tensor, saved in restored:
                tensor.copy_(saved)

    try:
        answer = request.do_bench(kernel_call, quantiles=QUANTILES)
    except (*DOES_NOT_FIT, torch.OutOfMemoryError):
        return math.inf
    try:
        ms = float(np.ravel(answer)[0])
    except (TypeError, ValueError, IndexError):
        raise TuningError(f"do_bench must give a time, and gave {answer!r} for {format_config(trial.config)}") from None
    return math.inf if math.isnan(ms) else ms


def _count_key(request: Request) -> None:
    keys = request.engine.searched
    keys.append(request.subject.key)
    if len(keys) == MANY_KEYS:
        name = max(keys[-1], key=lambda name: len({key.get(name) for key in keys}), default="its key")
        warn(
            f"{request.engine.name} has now been tuned for {MANY_KEYS} keys, mostly because {name} keeps changing. "
            'With smarttune.autotune(strategy="log"), similar sizes share a winner.'
        )
