"""Searching for an autotuner's winner, with its policy, its `expected` and its own timer."""

import functools
import inspect
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from smarttune.core.config import Config
from smarttune.core.errors import InputError, warn
from smarttune.core.libraries import import_in_thread
from smarttune.core.settings import resolve_settings
from smarttune.core.trial import Trial
from smarttune.dispatch.policies import Bench
from smarttune.dispatch.request import Request, listed
from smarttune.dispatch.user_timer import judge_finalists
from smarttune.session.events import current_watch
from smarttune.session.session import Job
from smarttune.store.winners import Winner
from smarttune.triton_compat.loading import hash_triton
from smarttune.tunables.kernel import KernelTunable

if TYPE_CHECKING:
    from smarttune.search.policy_search import Measure, PolicyFunction

# After this many searches of one kernel, its key is probably too fine.
MANY_KEYS = 16


def search(request: Request, *, resume: bool) -> tuple[Winner, list[Trial]]:
    began, options, config_set = time.perf_counter(), request.engine.options, request.config_set
    policy, sampler = options.policy, None
    settings = replace(resolve_settings(**options.timeouts), has_fallback=request.triton_can_take_over)
    if policy not in ("bayesian", "random"):
        listed(config_set, "this policy")
        settings = replace(settings, exhaustive=True)
    if policy == "random":
        import_in_thread("optuna")
        from optuna.samplers import RandomSampler

        sampler = RandomSampler()
    if not request.tuner.user_defined_pre_hook:
        # The launch would zero them anyway, and now the copies start from zeros too.
        request.zero_outputs()
    job = replace(Job.of_call(request.call, config_set, settings, _expected(request), options.checks), sampler=sampler)
    backend = job.backend
    assert isinstance(backend, KernelTunable)
    driver = None if isinstance(policy, str) else _driver(request, policy)
    judge = None if request.do_bench is None else lambda finalists: judge_finalists(request, backend, finalists)
    _warm_up_triton()
    result, best = job.run(began, resume=resume, driver=driver, judge=judge, needs_work=True)
    if current_watch() is None:  # A sweep meets many keys on purpose.
        _count_key(request)
    winner = Winner.of(request.study_key, best, result.trials, config_set.digest, request.search_name, job.study_key)
    return replace(winner, traits=request.traits_of(winner.config)), result.trials


@functools.cache
def _warm_up_triton() -> None:
    """The winner's launch will hash Triton's own files, for 0.3 s. That can happen while the workers start."""
    threading.Thread(target=hash_triton).start()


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
        return function(*request.args, **request.call.split(given)[1])


def _driver(request: Request, policy: Callable[..., Any]) -> "PolicyFunction":
    configs = {request.live(config): config for config in listed(request.config_set, "this policy")}
    kwargs = request.call.split(request.call.given)[1]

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


def _count_key(request: Request) -> None:
    keys = request.engine.searched
    keys.append(request.study_key.key)
    if len(keys) == MANY_KEYS:
        name = max(keys[-1], key=lambda name: len({key.get(name) for key in keys}), default="its key")
        warn(
            f"{request.engine.name} has now been tuned for {MANY_KEYS} keys, mostly because {name} keeps changing. "
            'With smarttune.autotune(strategy="log"), similar sizes share a winner.'
        )
