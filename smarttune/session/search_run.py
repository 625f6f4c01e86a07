"""One search on real workers, from its stored study to its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import optuna

from smarttune.core.backend import Backend, CompiledConfig, Launches
from smarttune.core.config import Config, config_key
from smarttune.core.keys import PastSearch, StudyKey
from smarttune.core.settings import Settings
from smarttune.core.timeline import Stopwatch, Timeline
from smarttune.core.trial import Status, Trial, has_new_results
from smarttune.report.progress import progress_bar
from smarttune.report.warnings import report_compile_errors, report_troubles
from smarttune.scheduler.deadlines import LEAST_RUN_SECONDS, Deadlines, Payback
from smarttune.scheduler.scheduler import Scheduler
from smarttune.scheduler.vote import QUORUM
from smarttune.search.compile_model import Prior, load_prior
from smarttune.search.libraries import load_regressor
from smarttune.search.policy_search import PolicyFunction, PolicySearch
from smarttune.search.search import PriorKnowledge, Search, is_tried_exhaustively
from smarttune.search.space import Space
from smarttune.store.past_searches import load_past_searches, save_past_search
from smarttune.store.paths import warn_unwritable
from smarttune.store.studies import StudyLog
from smarttune.workers.interface import Workers


@dataclass(frozen=True)
class Costs:
    """What compiling costs and is up against, where that is not as for a lone Triton kernel on an NVIDIA GPU."""

    prior: Prior | None = None
    is_compiled: Callable[[Config], bool] | None = None
    rival_ms: float | None = None
    most_registers: int = PriorKnowledge.most_registers
    # With `expected`, one valid config is believed. Without it, a vote has to be paid for.
    has_expected: bool = False


@dataclass(frozen=True)
class Outcome:
    trials: list[Trial]
    stopwatch: Stopwatch
    # Both None if no config is valid.
    winner: Trial | None = None
    study: optuna.Study | None = None
    timeline: Timeline = field(default_factory=Timeline)
    champion: CompiledConfig | None = None


def run_study(
    study_key: StudyKey,
    space: Space,
    backend: Backend,
    workers: Workers,
    settings: Settings,
    launches: Launches,
    sampler: optuna.samplers.BaseSampler | None = None,
    storage: optuna.storages.BaseStorage | Path | None = None,
    *,
    resume: bool = True,
    driver: PolicyFunction | None = None,
    judge: Callable[[list[Trial]], list[Trial]] | None = None,
    costs: Costs | None = None,
) -> Outcome:
    """A `driver` requests configs and picks the winner, in the sampler's place. A `judge` ranks the finalists anew."""
    is_exhaustive, costs = is_tried_exhaustively(space, settings), costs or Costs()
    log = StudyLog(study_key, storage, space.labels, launches)
    log.began = datetime.now() - timedelta(seconds=workers.now())
    earlier = log.earlier_trials(space.find)
    # Without `resume` every time is taken anew, but a verdict stands until a comparison clears it.
    rejected_before = {trial.key: trial.error or "" for trial in earlier if trial.status is Status.WRONG_RESULT}
    resumed = [trial for trial in earlier if resume and not _deserves_more_time(trial, settings)]
    past_searches = load_past_searches(study_key)
    knowledge = PriorKnowledge(costs.prior or load_prior(), study_key, resumed, past_searches, (), costs.most_registers)
    driven = PolicySearch(space, knowledge, settings, driver) if driver else None
    search = driven or Search(space, knowledge, settings, sampler)
    payback = None
    if settings.expected_calls is not None:
        is_compiled = costs.is_compiled or _compiled_before(study_key, past_searches)
        payback = Payback(
            settings.expected_calls,
            is_compiled,
            costs.rival_ms,
            QUORUM if backend.votes and not costs.has_expected else 1,
        )
    if not is_exhaustive:
        load_regressor(wait=False)
    with progress_bar(study_key.kernel, space.size - len(resumed) if is_exhaustive and not driven else None) as advance:

        def on_result(trial: Trial) -> None:
            log.add(trial)
            advance(trial)
            launches.on_result(trial)

        deadlines = Deadlines(search, settings, payback)
        scheduler = Scheduler(
            search,
            backend,
            workers,
            settings,
            on_result=on_result,
            deadlines=deadlines,
            rejected_before=rejected_before,
        )
        try:
            finalists = scheduler.run(driven.drive) if driven else scheduler.run()
        except BaseException:
            log.flush()
            raise
    if not finalists:
        if payback and any(trial.status is Status.COMPILE_TIMEOUT for trial in search.trials):
            # The next shape need not find out again how slow the compiler is.
            _save_past_search(study_key, search.trials)
        return Outcome(search.trials, scheduler.stopwatch)
    if driven:
        finalists = driven.put_choice_first(finalists, study_key.kernel)
    elif judge and len(finalists) > 1:
        finalists = judge(finalists)
        scheduler.stopwatch.charge("finals")
    # A run that only confirmed the finalists would replace the picture of the search with an empty one.
    timeline = scheduler.timeline
    study = log.finish(finalists, sampler, timeline if has_new_results(search.trials) else None)
    _save_past_search(study_key, search.trials)
    vote = scheduler.vote
    report_compile_errors(study_key.kernel, search.trials, is_tritons=costs.prior is None)
    report_troubles(study_key.kernel, search.trials, vote.undecided, vote.unstable)
    return Outcome(
        search.trials, scheduler.stopwatch, finalists[0], study, timeline, scheduler.compiled_config(finalists[0])
    )


def _compiled_before(study_key: StudyKey, past_searches: Sequence[PastSearch]) -> Callable[[Config], bool]:
    alike = (each for each in past_searches if each.specialisation == study_key.specialisation)
    keys = {trial.key for past in alike for trial in past.trials if trial.built}
    return lambda config: config_key(config) in keys


def _save_past_search(study_key: StudyKey, trials: Sequence[Trial]) -> None:
    try:
        save_past_search(study_key, trials)
    except OSError as error:
        warn_unwritable(error)


def _deserves_more_time(trial: Trial, settings: Settings) -> bool:
    limit = settings.run_timeout or LEAST_RUN_SECONDS
    return trial.status is Status.RUN_TIMEOUT and limit > (trial.run_limit_s or 0.0)
