"""Searching for an autotuner's winner, with its policy, its `expected` and its own timer."""

import contextlib
import functools
import inspect
import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import triton

from smarttune.calls.kernel import KernelTunable
from smarttune.core.config import Config, format_config
from smarttune.core.errors import InputError, TuningError
from smarttune.core.libraries import import_in_thread
from smarttune.core.settings import resolve_settings
from smarttune.core.trial import Trial
from smarttune.dispatch.kernel_request import KernelRequest, tensors_in
from smarttune.dispatch.policies import Bench
from smarttune.dispatch.request import Request, listed
from smarttune.engine.options import SearchOptions
from smarttune.engine.session import SESSION
from smarttune.store.winners import Winner
from smarttune.torch_compat.state import keeping_random_state
from smarttune.triton_compat.cpu_launch import DOES_NOT_FIT
from smarttune.triton_compat.loading import hash_triton

if TYPE_CHECKING:
    from smarttune.search.search import Measure, PolicyFunction

QUANTILES = (0.5, 0.2, 0.8)
# Two timers measure the same thing if they agree within this share, or within these milliseconds. On an H100, Triton's
# `do_bench` reads 0.6 to 1.9 us more than the built-in timer for most short kernels.
AGREEMENT = 0.1
AGREEMENT_MS = 2e-3
# A finalist this far behind cannot then catch up, and Triton's `do_bench` would spend 0.12 s on it.
BEHIND = 1.02


def rank_by_users_timer(request: KernelRequest, tunable: KernelTunable, finalists: list[Trial]) -> list[Trial]:
    """The finalists come in the order of the built-in timer's times."""
    times: dict[Trial, float] = {}
    with tunable.scratch_arguments() as arguments:
        if arguments is None:
            return finalists
        for trial in finalists:
            if trial.is_baseline or not (request.machine.gpu and _is_beaten(trial, times, request.key.timer)):
                times[trial] = _users_time(request, arguments, trial)
    ranked = sorted((trial for trial in times if times[trial] < math.inf), key=times.__getitem__)
    for trial in ranked:
        trial.final_ms = times[trial]
    return ranked or finalists


def _is_beaten(trial: Trial, times: dict[Trial, float], timer: str) -> bool:
    """Whether the finalist need not be timed. Agreement is remembered, as libraries give all kernels one timer."""
    ours = [each.final_ms or 0.0 for each in times]
    pairs = zip(ours, times.values(), strict=True)
    agree = all(math.isclose(a, b, rel_tol=AGREEMENT, abs_tol=AGREEMENT_MS) for a, b in pairs)
    if not agree:
        SESSION.agreeing_timers.discard(timer)
    elif len(times) >= 2:
        SESSION.agreeing_timers.add(timer)
    return bool(times) and timer in SESSION.agreeing_timers and (trial.final_ms or 0.0) > BEHIND * ours[0]


def _users_time(request: KernelRequest, arguments: dict[str, Any], trial: Trial) -> float:
    tuner = request.tuner
    config = request.live(trial.config)
    (args, keywords) = request.call.split(arguments)
    tuned = config.all_kwargs()
    kwargs = request.kwargs | keywords
    everything = arguments | kwargs | tuned
    run = request.launcher
    restored = [(tensor, tensor.clone()) for name in tuner.restore_value for tensor in tensors_in(arguments.get(name))]

    def kernel_call() -> None:
        if config.pre_hook is not None:
            config.pre_hook(everything)
        if tuner.user_defined_pre_hook:
            tuner.pre_hook(everything)
        else:
            request.zero_outputs(arguments)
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


def search(request: Request, how: SearchOptions) -> tuple[Winner, list[Trial]]:
    """`how` has what does not depend on the tuner's options."""
    began = time.perf_counter()
    options = request.options
    config_set = request.config_set
    policy = options.policy
    sampler = None
    settings = resolve_settings(**{**options.limits, "effort": request.effort})
    settings = replace(settings, has_fallback=request.triton_can_take_over)
    if policy not in ("bayesian", "random"):
        listed(config_set, "this policy")
        settings = replace(settings, exhaustive=True)
    if policy == "random":
        import_in_thread("optuna")
        from optuna.samplers import RandomSampler

        sampler = RandomSampler()
    compute_expected = functools.partial(_expected, request)
    tunable = request.tunable(compute_expected)
    tunable.compute_expected = compute_expected
    rerank = None
    if how.priority is not None:
        # Both would launch in this process, between the caller's own kernels.
        tunable.may_run_in_caller = False
    elif isinstance(request, KernelRequest) and isinstance(tunable, KernelTunable) and request.do_bench is not None:
        rerank = functools.partial(rank_by_users_timer, request, tunable)
    how = replace(
        how,
        began=began,
        sampler=sampler,
        policy=None if isinstance(policy, str) else _as_policy_function(request, policy),
        rerank=rerank,
        needs_work=True,
    )
    _warm_up_triton()
    outcome = SESSION.submit(tunable, *request.adjust(settings, how)).result()
    trials = outcome.result.trials
    name = request.search_name + request.budget
    winner = Winner.of(request.key, outcome.winner, trials, config_set.digest, name, tunable.study_key)
    winner = outcome.with_findings(winner)
    traits = request.traits_of(winner.config) | tunable.kernel_traits
    has_hook = request.has_hook(winner.config)
    return replace(
        winner, traits=traits, effort=settings.effort, has_hook=has_hook, is_pruned=request.is_pruned
    ), trials


@functools.cache
def _warm_up_triton() -> None:
    """The winner's launch will hash Triton's own files, for 0.3 s. That can happen while the workers start."""
    threading.Thread(target=hash_triton).start()


def _expected(request: Request) -> Any:
    """Call the user's `expected`. It takes a dict of the arguments, as a heuristic does, or those it names."""
    function = request.options.expected
    given = request.given
    if function is None:
        return None
    parameters = list(inspect.signature(function).parameters.values())
    required = [each for each in parameters if each.default is each.empty]
    named = [each.name for each in required if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    kinds = {each.kind for each in parameters}
    on_snapshot = request.snapshot.redirecting() if request.snapshot else contextlib.nullcontext()
    with keeping_random_state(), torch.no_grad(), on_snapshot:
        if len(required) == len(named) == 1 and named[0] not in given:
            return function(dict(given))
        if set(named) <= given.keys() and inspect.Parameter.VAR_POSITIONAL not in kinds:
            wanted = given if inspect.Parameter.VAR_KEYWORD in kinds else [each.name for each in parameters]
            return function(**{name: given[name] for name in wanted if name in given})
        return function(*request.args, **request.keywords)


def _as_policy_function(request: Request, policy: Callable[..., Any]) -> "PolicyFunction":
    configs = {request.live(config): config for config in listed(request.config_set, "this policy")}

    def own(config: triton.Config, verb: str) -> Config:
        if not hasattr(config, "all_kwargs") or config not in configs:
            raise InputError(f"the policy of {request.name} {verb} {config}, which is not among its configs")
        return configs[config]

    def drive(measure: "Measure") -> Config:
        bench = Bench(lambda asked: [trial.ms for trial in measure([own(each, "asks for") for each in asked])])
        answer = policy(bench, list(configs), request.args, request.keywords)
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise InputError(f"a policy must return (best config, timings), got {answer!r}")
        return own(answer[0], "chose")

    return drive
