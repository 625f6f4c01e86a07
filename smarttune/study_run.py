"""One search on real workers, from its stored study to its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

import optuna

from smarttune.core.backend import Backend
from smarttune.core.config import Config, format_config, plain
from smarttune.core.errors import warn
from smarttune.core.phases import Stopwatch
from smarttune.core.settings import Settings
from smarttune.core.subject import Subject
from smarttune.core.timeline import Timeline
from smarttune.core.trial import Status, Trial
from smarttune.pipeline.deadlines import LEAST_RUN_SECONDS
from smarttune.pipeline.scheduler import Scheduler
from smarttune.pipeline.workers import Workers
from smarttune.report.progress import progress_bar
from smarttune.search.driven import DrivenSearch, Driver
from smarttune.search.libraries import load_regressor
from smarttune.search.search import Knowledge, Search, is_tried_in_full
from smarttune.search.space import ABSENT, Space
from smarttune.store.experience import load_experiences, save_experience
from smarttune.store.places import warn_unwritable
from smarttune.store.studies import StudyLog


@dataclass(frozen=True)
class Outcome:
    trials: list[Trial]
    stopwatch: Stopwatch
    # Both None if no config is valid.
    winner: Trial | None = None
    study: optuna.Study | None = None
    timeline: Timeline = field(default_factory=Timeline)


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
) -> Outcome:
    """A `driver` requests configs and picks the winner, in the sampler's place. A `judge` ranks the finalists anew."""
    in_full = is_tried_in_full(space, settings)
    values = {axis.name: [plain(value) for value in axis.values if value is not ABSENT] for axis in space.axes}
    log = StudyLog(subject, storage, values, grid_of)
    log.began = datetime.now() - timedelta(seconds=workers.now())
    earlier = log.earlier_trials(space.find) if resume else []
    resumed = [trial for trial in earlier if not _deserves_more_time(trial, settings)]
    knowledge = Knowledge(subject=subject, resumed=resumed, experiences=load_experiences(subject))
    driven = DrivenSearch(space, knowledge, settings, driver) if driver else None
    search = driven or Search(space, knowledge, settings, sampler)
    if not in_full:
        load_regressor(wait=False)
    with progress_bar(subject.kernel, space.size - len(resumed) if in_full and not driven else None) as advance:

        def on_result(trial: Trial) -> None:
            log.add(trial)
            advance(trial)

        scheduler = Scheduler(search, backend, workers, settings, on_result=on_result)
        try:
            finalists = scheduler.run(driven.drive) if driven else scheduler.run()
        except BaseException:
            log.flush()
            raise
    if not finalists:
        return Outcome(search.trials, scheduler.stopwatch)
    if driven:
        finalists = driven.put_choice_first(finalists, subject.kernel)
    elif judge and len(finalists) > 1:
        finalists = judge(finalists)
        scheduler.stopwatch.charge("finals")
    # A run that only confirmed the finalists would replace the picture of the search with an empty one.
    is_news = not all(trial.resumed or trial.status is Status.SKIPPED for trial in search.trials)
    timeline = scheduler.timeline
    study = log.finish(finalists, sampler, timeline if is_news else None)
    try:
        save_experience(subject, search.trials)
    except OSError as error:
        warn_unwritable(error)
    _report_disagreements(subject.kernel, search.trials, scheduler.jury.undecided)
    return Outcome(search.trials, scheduler.stopwatch, finalists[0], study, timeline)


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
