"""Searching for a tuner's winner: one process searches, and the others wait for its lock and then find its winner."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import triton

from smarttune.calls.keyed import KeyedCall
from smarttune.core.config import Config, config_key
from smarttune.core.errors import InputError
from smarttune.core.keys import key_name
from smarttune.core.libraries import import_in_thread
from smarttune.core.settings import Settings, resolve_settings
from smarttune.core.threads import SEARCH_THREAD, in_thread
from smarttune.core.trial import FAULTS, Trial
from smarttune.dispatch.expecting import topic_of
from smarttune.dispatch.lookup import Lookup, Pick, listed
from smarttune.dispatch.policies import Bench
from smarttune.dispatch.recording import recording
from smarttune.engine.events import why_searched
from smarttune.engine.job import POLL_SECONDS, Job, Priority, Steps
from smarttune.engine.result import NoValidConfigError, Outcome, SearchOptions
from smarttune.engine.session import SESSION
from smarttune.store.winner import Winner
from smarttune.torch_compat.state import TorchState
from smarttune.triton_compat.loading import hash_triton
from smarttune.triton_compat.routing import outside_route

if TYPE_CHECKING:
    from smarttune.search.search import Measure, PolicyFunction


def search_options(lookup: Lookup) -> SearchOptions:
    return SearchOptions(resume=lookup.mode.name != "retune", only=lookup.only)


def settings_of(lookup: Lookup) -> Settings:
    return resolve_settings(**{**lookup.options.limits, "effort": lookup.effort})


def searched(lookup: Lookup, tried: list[Winner], planners: dict[Hashable, Any] | None = None) -> Iterator[Pick]:
    """The picks of a caller who waits for the whole search. `tried` has the winners that did not fit its call."""
    options = replace(search_options(lookup), planners=planners)
    recording().compile_ahead(lookup.name)
    while True:
        picks = SESSION.engine.start(lambda job: settle(job, lookup, tried, options)).result()
        yield from picks
        if picks[-1].origin == "search":
            return


def settle(
    job: Job[Any], lookup: Lookup, tried: list[Winner], options: SearchOptions, after: Job[Any] | None = None
) -> Steps[list[Pick]]:
    """Under the key's lock, take a winner that has appeared meanwhile, or else search and store one.

    It first waits for the job `after`, which is searching the same key.
    """
    key = lookup.key
    space = lookup.config_set.digest
    files = SESSION.store.winners_of(key)
    # Another host's clock may differ from ours, so a winner's time only serves to recognise it.
    older = set() if options.resume else {each.published for each in files.winners()}
    while after is not None and not after.done():
        yield POLL_SECONDS
    sweep = lookup.mode.sweep
    agreement = lookup.agreement(tried)
    with contextlib.ExitStack() as lock:
        wait = functools.partial(agreement.lock, f"tuning {lookup.name}", lock, replaces=not options.resume)
        if sweep and sweep.group and sweep.group.stands_still:
            # One of its searches may have the lock. `publish` then settles who wins.
            theirs = yield from wait(gives_up=lambda: True)
        elif job.priority is Priority.BLOCKING or sweep:
            # The lock may be held by a background search of this very process.
            with SESSION.engine.hurried():
                theirs = yield from wait(before_claim=lookup.machine.finish_pending_work)
        else:
            # A caller who waits for a first config cannot stand in line. `publish` then settles who wins.
            theirs = yield from wait(gives_up=lambda: job.priority is Priority.FIRST_CONFIG)
        if theirs is not None:
            tried.append(theirs)
            return lookup.if_trusted(theirs, "store")
        stored = files.winners(space, lookup.search_name)
        for winner in stored:
            if winner not in tried and winner.published not in older and lookup.is_current(winner):
                agreed = agreement.offer(winner) if lookup.trusted(winner) else winner
                tried.append(agreed)
                if picks := lookup.if_trusted(agreed, "store"):
                    return picks
        reason = _reason(lookup, stored, tried, "tune" if options.resume else "retune")
        rejections = lookup.rejections
        outcome = yield from search(job, lookup, options)
        found = replace(
            outcome.winner,
            traits={**outcome.winner.traits, **lookup.traits_of(outcome.winner.config)},
            is_pruned=lookup.is_pruned,
            is_cleared=rejections.get(lookup.usual_key(config_key(outcome.winner.config)), False),
        )
        found = lookup.trusted(found) or found
        rivals = [each for each in files.winners(space) if each.holds_under(key) and each.space == space]
        is_stale = not all(map(lookup.still_holds, rivals)) or any(map(lookup.can_check_better, rivals))
        is_limited = found.is_limited or any(each.is_limited for each in rivals)
        replaces = not options.resume or bool(tried) or is_stale or is_limited
        if sweep:
            sweep.only.pop(key_name(key), None)
        winner = SESSION.publish(key, found, outcome.result.trials, replace=replaces)
        winner = agreement.offer(winner, trials=outcome.result.trials)
    others = [] if winner is found else lookup.if_trusted(winner, "store")
    return [*others, Pick(lookup.live(found.config), "search", found, reason)]


def search(job: Job[Any], lookup: Lookup, options: SearchOptions) -> Steps[Outcome]:
    """The search itself, with the tuner's limits and its policy."""
    began = time.perf_counter()
    policy = lookup.options.policy
    settings = replace(settings_of(lookup), has_fallback=lookup.triton_can_take_over)
    options = replace(options, began=began, name=lookup.search_with_budget, key=lookup.key, needs_work=True)
    if policy == "random":
        import_in_thread("optuna")
        from optuna.samplers import RandomSampler

        options = replace(options, sampler=RandomSampler())
    elif policy != "bayesian":
        listed(lookup.config_set, "this policy")
        settings = replace(settings, exhaustive=True)
    if not isinstance(policy, str) and options.only is None:
        options = replace(options, policy=_as_policy_function(lookup, policy))
    # Behind the caller, trials in this process would launch between the caller's own kernels.
    lookup.call.may_run_in_caller = job.priority is Priority.BLOCKING
    settings, options = lookup.before_search(settings, options)
    if job.priority is Priority.BLOCKING or lookup.mode.sweep or not lookup.call.can_compute_expected:
        with outside_route():
            call = lookup.call.prepared()
    else:
        call = yield from _prepared_in_a_thread(job, lookup)
    _warm_up_triton()
    topic = topic_of(lookup)
    options = replace(options, design=SESSION.designs.get(topic, ()))
    try:
        return (yield from SESSION.search(job, call, settings, options))
    except NoValidConfigError as error:
        note_faults(lookup, error.trials)
        raise
    finally:
        SESSION.ahead.cancel(topic)


def note_faults(lookup: Lookup, trials: Iterable[Trial]) -> None:
    """Keep the configs that were wrong, crashed or hung from being guessed, even if the search finds no winner."""
    if faulty := [trial.key for trial in trials if trial.status in FAULTS]:
        SESSION.store.note_rejected(lookup.key, faulty)


def _prepared_in_a_thread(job: Job[Any], lookup: Lookup) -> Steps[KeyedCall]:
    """The user's `expected` may be slow, or launch a kernel whose own search needs the background thread."""
    state = TorchState.capture(lookup.machine.device)

    def prepare() -> KeyedCall:
        threading.current_thread().name = SEARCH_THREAD
        with lookup.machine.behind_caller(), state.in_this_thread():
            return lookup.call.prepared()

    prepared = in_thread(prepare)
    prepared.add_done_callback(lambda _: job.wake())
    while not prepared.done():
        yield math.inf
    return prepared.result()


def _reason(lookup: Lookup, stored: list[Winner], tried: list[Winner], mode: str) -> str:
    """Why there is a search, for the log."""
    if any(map(lookup.can_check_better, stored)):
        otherwise = "the stored winner was checked only on inputs that hide errors"
    elif lookup.only is not None or any(each.is_limited for each in stored):
        otherwise = "max_configs has changed which configs may win"
    elif not tried:
        otherwise = lookup.why_stale
    elif all(map(lookup.trusted, tried)):
        otherwise = "the stored winner does not fit this call"
    else:
        otherwise = "the stored winner was found wrong"
    space = lookup.config_set.digest
    return why_searched(SESSION.store, lookup.key, space, lookup.search_with_budget, otherwise, mode, lookup.effort)


@functools.cache
def _warm_up_triton() -> None:
    """The winner's launch will hash Triton's own files, for 0.3 s. That can happen while the workers start."""
    threading.Thread(target=hash_triton).start()


def _as_policy_function(lookup: Lookup, policy: Callable[..., Any]) -> "PolicyFunction":
    configs = {lookup.live(config): config for config in listed(lookup.config_set, "this policy")}

    def own(config: triton.Config, verb: str) -> Config:
        if not hasattr(config, "all_kwargs") or config not in configs:
            raise InputError(f"the policy of {lookup.name} {verb} {config}, which is not among its configs")
        return configs[config]

    def drive(measure: "Measure") -> Config:
        bench = Bench(lambda asked: [trial.ms for trial in measure([own(each, "asks for") for each in asked])])
        answer = policy(bench, list(configs), lookup.call.args, lookup.call.kwargs)
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise InputError(f"a policy must return (best config, timings), got {answer!r}")
        return own(answer[0], "chose")

    return drive
