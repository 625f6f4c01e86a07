"""One search on real workers, from its stored study to its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import optuna

from smarttune.core.backend import Backend, Candidate
from smarttune.core.config import Config, config_key, format_config, plain
from smarttune.core.errors import warn
from smarttune.core.phases import Stopwatch
from smarttune.core.settings import Settings
from smarttune.core.subject import Experience, Subject
from smarttune.core.timeline import Timeline
from smarttune.core.trial import Status, Trial, has_news
from smarttune.pipeline.deadlines import LEAST_RUN_SECONDS, Deadlines
from smarttune.pipeline.payback import Payback
from smarttune.pipeline.scheduler import Scheduler
from smarttune.pipeline.workers import Workers
from smarttune.report.progress import progress_bar
from smarttune.search.driven import DrivenSearch, Driver
from smarttune.search.libraries import load_regressor
from smarttune.search.prior import Prior, load_prior
from smarttune.search.search import Knowledge, Search, is_tried_in_full
from smarttune.search.space import ABSENT, Space
from smarttune.store.experience import load_experiences, save_experience
from smarttune.store.places import warn_unwritable
from smarttune.store.studies import StudyLog

# Without `expected`, a wrong config can be outvoted only by two others.
LEAST_VOTERS = 3


@dataclass(frozen=True)
class Costs:
    """What compiling costs and is up against, where that is not as for a lone Triton kernel on an NVIDIA GPU."""

    prior: Prior | None = None
    is_compiled: Callable[[Config], bool] | None = None
    rival_ms: float | None = None
    most_registers: int = Knowledge.most_registers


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
    grid_of: Callable[[Config], Sequence[int] | None],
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
    values = {axis.name: [plain(value) for value in axis.values if value is not ABSENT] for axis in space.axes}
    log = StudyLog(subject, storage, values, grid_of)
    log.began = datetime.now() - timedelta(seconds=workers.now())
    earlier = log.earlier_trials(space.find) if resume else []
    resumed = [trial for trial in earlier if not _deserves_more_time(trial, settings)]
    experiences = load_experiences(subject)
    knowledge = Knowledge(costs.prior or load_prior(), subject, resumed, experiences, (), costs.most_registers)
    driven = DrivenSearch(space, knowledge, settings, driver) if driver else None
    search = driven or Search(space, knowledge, settings, sampler)
    payback = None
    if settings.expected_calls is not None:
        is_compiled = costs.is_compiled or _compiled_before(subject, experiences)
        payback = Payback(settings.expected_calls, is_compiled, costs.rival_ms, LEAST_VOTERS if backend.votes else 1)
    if not in_full:
        load_regressor(wait=False)
    with progress_bar(subject.kernel, space.size - len(resumed) if in_full and not driven else None) as advance:

        def on_result(trial: Trial) -> None:
            log.add(trial)
            advance(trial)

        deadlines = Deadlines(search, settings, payback)
        scheduler = Scheduler(search, backend, workers, settings, on_result=on_result, deadlines=deadlines)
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
    _report_disagreements(subject.kernel, search.trials, scheduler.jury.undecided)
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


def _report_disagreements(kernel: str, trials: Sequence[Trial], undecided: Sequence[str]) -> None:
    wrong = [trial for trial in trials if trial.status is Status.WRONG_RESULT]
    if wrong:
        example = f"{format_config(wrong[0].config)}: {wrong[0].error}"
        warn(f"{len(wrong)} of {len(trials)} configs of {kernel} give wrong results and cannot win, such as {example}")
    if undecided:
        warn(
            f"the configs of {kernel} disagree on {', '.join(undecided)} with no clear majority, so that output is "
            "not checked. If it should not depend on the config, pass expected=."
        )
