"""Searching for an autotuner's winner, with its policy, its `expected` and its own timer."""

import contextlib
import functools
import inspect
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import triton

from smarttune.bench.unobserved import keeping_random_state
from smarttune.core.config import Config
from smarttune.core.errors import InputError
from smarttune.core.libraries import import_in_thread
from smarttune.core.settings import resolve_settings
from smarttune.core.trial import Trial
from smarttune.dispatch.kernel_request import KernelRequest
from smarttune.dispatch.policies import Bench
from smarttune.dispatch.request import Request, listed
from smarttune.dispatch.user_timer import rank_by_users_timer
from smarttune.session.options import SearchOptions
from smarttune.session.session import SESSION
from smarttune.store.winners import Winner
from smarttune.triton_compat.loading import hash_triton
from smarttune.tunables.kernel import KernelTunable

if TYPE_CHECKING:
    from smarttune.search.policy_search import Measure, PolicyFunction


def search(request: Request, how: SearchOptions) -> tuple[Winner, list[Trial]]:
    """`how` has what does not depend on the tuner's options."""
    began, options, config_set = time.perf_counter(), request.options, request.config_set
    policy, sampler = options.policy, None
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
    function, given = request.options.expected, request.given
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
