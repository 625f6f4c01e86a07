"""One search on real workers, from its stored study to its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import optuna

from smarttune.core.backend import Backend, Candidate, Launches
from smarttune.core.config import Config, config_key
from smarttune.core.keys import Experience, Subject
from smarttune.core.settings import Settings
from smarttune.core.timeline import Stopwatch, Timeline
from smarttune.core.trial import Status, Trial, has_news
from smarttune.report.progress import progress_bar
from smarttune.report.warnings import report_compile_errors, report_troubles
from smarttune.scheduler.deadlines import LEAST_RUN_SECONDS, Deadlines, Payback
from smarttune.scheduler.scheduler import Scheduler
from smarttune.scheduler.vote import QUORUM
from smarttune.search.compile_model import Prior, load_prior
from smarttune.search.libraries import load_regressor
from smarttune.search.policy_search import DrivenSearch, Driver
from smarttune.search.search import Knowledge, Search, is_tried_in_full
from smarttune.search.space import Space
from smarttune.store.past_searches import load_experiences, save_experience
from smarttune.store.store import warn_unwritable
from smarttune.store.studies import StudyLog
from smarttune.workers.interface import Workers


@dataclass(frozen=True)
class Costs:
    """What compiling costs and is up against, where that is not as for a lone Triton kernel on an NVIDIA GPU."""

    prior: Prior | None = None
    is_compiled: Callable[[Config], bool] | None = None
    rival_ms: float | None = None
    most_registers: int = Knowledge.most_registers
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
    champion: Candidate | None = None


def run_study(
    subject: Subject,
    space: Space,
    backend: Backend,
    workers: Workers,
    settings: Settings,
    launches: Launches,
    sampler: optuna.samplers.BaseSampler | None = None,
    storage: optuna.storages.BaseStorage | Path | None = None,
    *,
    resume: bool = True,
    driver: Driver | None = None,
    judge: Callable[[list[Trial]], list[Trial]] | None = None,
    costs: Costs | None = None,
) -> Outcome:
    """A `driver` requests configs and picks the winner, in the sampler's place. A `judge` ranks the finalists anew."""
    in_full, costs = is_tried_in_full(space, settings), costs or Costs()
    log = StudyLog(subject, storage, space.labels, launches)
    log.began = datetime.now() - timedelta(seconds=workers.now())
    earlier = log.earlier_trials(space.find)
    # Without `resume` every time is taken anew, but a verdict stands until a comparison clears it.
    suspects = {trial.key: trial.error or "" for trial in earlier if trial.status is Status.WRONG_RESULT}
    resumed = [trial for trial in earlier if resume and not _deserves_more_time(trial, settings)]
    experiences = load_experiences(subject)
    knowledge = Knowledge(costs.prior or load_prior(), subject, resumed, experiences, (), costs.most_registers)
    driven = DrivenSearch(space, knowledge, settings, driver) if driver else None
    search = driven or Search(space, knowledge, settings, sampler)
    payback = None
    if settings.expected_calls is not None:
        is_compiled = costs.is_compiled or _compiled_before(subject, experiences)
        payback = Payback(
            settings.expected_calls,
            is_compiled,
            costs.rival_ms,
            QUORUM if backend.votes and not costs.has_expected else 1,
        )
    if not in_full:
        load_regressor(wait=False)
    with progress_bar(subject.kernel, space.size - len(resumed) if in_full and not driven else None) as advance:

        def on_result(trial: Trial) -> None:
            log.add(trial)
            advance(trial)
            launches.on_result(trial)

        deadlines = Deadlines(search, settings, payback)
        scheduler = Scheduler(
            search, backend, workers, settings, on_result=on_result, deadlines=deadlines, suspects=suspects
        )
        try:
            finalists = scheduler.run(driven.drive) if driven else scheduler.run()
        except BaseException:
            log.flush()
            raise
    if not finalists:
        if payback and any(trial.status is Status.COMPILE_TIMEOUT for trial in search.trials):
            # The next shape need not find out again how slow the compiler is.
            _leave_experience(subject, search.trials)
        return Outcome(search.trials, scheduler.stopwatch)
    if driven:
        finalists = driven.put_choice_first(finalists, subject.kernel)
    elif judge and len(finalists) > 1:
        finalists = judge(finalists)
        scheduler.stopwatch.charge("finals")
    # A run that only confirmed the finalists would replace the picture of the search with an empty one.
    timeline = scheduler.timeline
    study = log.finish(finalists, sampler, timeline if has_news(search.trials) else None)
    _leave_experience(subject, search.trials)
    jury = scheduler.jury
    report_compile_errors(subject.kernel, search.trials, is_tritons=costs.prior is None)
    report_troubles(subject.kernel, search.trials, jury.undecided, jury.unsteady)
    return Outcome(search.trials, scheduler.stopwatch, finalists[0], study, timeline, scheduler.candidate(finalists[0]))


def _compiled_before(subject: Subject, experiences: Sequence[Experience]) -> Callable[[Config], bool]:
    alike = (each for each in experiences if each.specialisation == subject.specialisation)
    keys = {trial.key for experience in alike for trial in experience.trials if trial.built}
    return lambda config: config_key(config) in keys


def _leave_experience(subject: Subject, trials: Sequence[Trial]) -> None:
    try:
        save_experience(subject, trials)
    except OSError as error:
        warn_unwritable(error)


def _deserves_more_time(trial: Trial, settings: Settings) -> bool:
    limit = settings.run_timeout or LEAST_RUN_SECONDS
    return trial.status is Status.RUN_TIMEOUT and limit > (trial.run_limit_s or 0.0)
