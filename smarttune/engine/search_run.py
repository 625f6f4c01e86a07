"""One search, from its stored study to its result. This is the only place where a scheduler is put together."""

import contextlib
import functools
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import cast

import optuna

from smarttune.core.config import Config, config_key
from smarttune.core.errors import LOGGER, SettingError, printable
from smarttune.core.settings import Settings
from smarttune.core.trial import FAULTS, Status, Timeline, Trial, has_new_results
from smarttune.engine.call import Tunable
from smarttune.engine.deadlines import MIN_RUN_SECONDS, Payback
from smarttune.engine.events import log_trial
from smarttune.engine.options import SearchOptions
from smarttune.engine.result import Outcome, Result
from smarttune.engine.scheduler import LEAST_GAIN, LEAST_GAIN_ON_HOST, Race, Scheduler, with_ties_to_baseline
from smarttune.engine.vote import QUORUM
from smarttune.report.progress import progress_bar
from smarttune.report.summary import report_compile_errors, warn_about_results
from smarttune.search.compile_model import load_prior
from smarttune.search.libraries import load_regressor
from smarttune.search.search import PolicySearch, PriorKnowledge, Search
from smarttune.store.format import warn_unwritable
from smarttune.store.store import Store, load_past_searches, save_past_search
from smarttune.store.studies import StudyLog
from smarttune.store.winners import Winner
from smarttune.workers.interface import Steps, Workers
from smarttune.workers.priority import give_way

# A search with no earlier one to learn from starts with the configs of so many exported or related winners.
MAX_STARTING_POINTS = 4


def _starting_points(store: Store, tunable: Tunable) -> list[Config]:
    """Winners that have come from elsewhere: in an export, or from another Triton, a sister GPU or an older source."""
    key = tunable.study_key
    count = 4 * MAX_STARTING_POINTS
    found: dict[str, Winner] = {}
    try:
        winners = store.nearby_winners(key, {}, count) + store.related_winners(key, {}, count)
    except SettingError:
        # An export that cannot be read is reported where a tuner needs it. `optimize` and `retune` do not.
        return []
    for winner in winners:
        if len(found) < MAX_STARTING_POINTS and tunable.space.find(winner.config) is not None:
            found.setdefault(config_key(winner.config), winner)
    for mismatch in filter(None, dict.fromkeys(winner.mismatch(key) for winner in found.values())):
        LOGGER.debug("%s", printable(f"{tunable.name} starts its search from winners that were tuned with {mismatch}"))
    return [dict(winner.config) for winner in found.values()]


class SearchRun:
    """A search that has got its workers, with its sampler, its scheduler and its study."""

    def __init__(
        self, tunable: Tunable, settings: Settings, options: SearchOptions, workers: Workers, store: Store
    ) -> None:
        self._tunable = tunable
        self._settings = settings
        self._options = options
        self._workers = workers
        give_way()
        key = tunable.study_key
        space = tunable.space
        self._past = options.past_searches or ()
        self._log: StudyLog | None = None
        earlier = []
        first = list(options.first)
        if options.past_searches is None:
            self._folder = store.folder_of(key)
            self._log = StudyLog(self._folder, key, options.storage, space.labels, tunable)
            self._log.began = datetime.now() - timedelta(seconds=workers.now())
            give_way()
            earlier = self._log.earlier_trials(space.find)
            self._past = load_past_searches(self._folder, key)
            first += [] if self._past else _starting_points(store, tunable)
        # Without `resume` every time is taken anew, but a rejected output stays rejected until a comparison clears it.
        rejected = {trial.key: trial.error or "" for trial in earlier if trial.status is Status.WRONG_RESULT}
        self._faulty_before = frozenset(trial.key for trial in earlier if trial.status in FAULTS)
        resumed = [trial for trial in earlier if options.resume and not self._deserves_more_time(trial)]
        prior = tunable.prior or load_prior()
        knowledge = PriorKnowledge(
            prior,
            key,
            resumed,
            self._past,
            first,
            tunable.max_registers,
            tunable.shares_binaries,
            tunable.foreseen_grid,
            tunable.processors,
            cheap_first=options.on_usable is not None,
        )
        constants = options.constants.for_effort(settings.effort)
        self._policy = options.policy and PolicySearch(space, knowledge, settings, options.policy, constants)
        self._search = search = self._policy or Search(space, knowledge, settings, options.sampler, constants)
        observers: list[Callable[[Trial], None]] = [functools.partial(log_trial, tunable.name), tunable.on_result]
        observers += filter(None, [options.on_result])
        self._observers = observers

        def on_result(trial: Trial) -> None:
            # A method would make a reference cycle, which keeps the caller's tensors alive after the search.
            for observer in observers:
                observer(trial)

        self._scheduler = Scheduler(
            search,
            tunable,
            workers,
            settings,
            on_result=on_result,
            payback=self._payback(),
            rejected_before=rejected,
            trusts_baseline=not tunable.has_expected,
            race=options.on_usable and Race(options.on_usable, next(map(config_key, options.first), None)),
            position=space.position,
        )
        self.breakdown = self._scheduler.stopwatch.seconds
        self._finalists: list[Trial] = []
        self._study: optuna.Study | None = None

    @property
    def trials(self) -> list[Trial]:
        return self._search.trials

    def steps(self, finish: Callable[[Steps[None]], None]) -> Steps[None]:
        """`finish` runs steps to their end. A policy needs that, since it is an ordinary function that waits."""
        search = self._search
        scheduler = self._scheduler
        policy = self._policy
        log = self._log
        if search.constants.uses_regressor and not search.is_exhaustive:
            load_regressor(wait=False)
        with contextlib.ExitStack() as stack:
            if log is not None:
                total = (
                    search.size - sum(t.resumed for t in self.trials) if search.is_exhaustive and not policy else None
                )
                if self._options.priority is None:
                    self._observers.insert(0, stack.enter_context(progress_bar(self._tunable.name, total)))
                self._observers.insert(0, log.add)
                # Failures are held back until a config works, but an interrupted search keeps them.
                stack.push(lambda kind, *_: log.flush() if kind else None)
            drive = functools.partial(policy.drive, lambda: finish(scheduler.run_trials())) if policy else None
            finalists = yield from scheduler.run(drive)
        if finalists and policy:
            finalists = policy.put_choice_first(finalists, self._tunable.name)
        elif self._options.rerank and len(finalists) > 1:
            while not self._workers.timer.claim():
                yield from self._workers.wait(self._workers.now() + 1.0)
            finalists = self._options.rerank(finalists)
            scheduler.stopwatch.charge("finals")
        if finalists and not policy:
            least_gain = LEAST_GAIN if self._tunable.is_gpu_timing else LEAST_GAIN_ON_HOST
            finalists = with_ties_to_baseline(finalists, max(least_gain, self._options.least_gain))
        for trial in (trial for trial in self.trials if trial.ms):
            trial.grid = tuple(self._tunable.grid_of(trial.config) or ()) or None
        self._finalists = finalists
        self._timeline = Timeline.of(scheduler.recorder.spans, self.trials)
        if log is not None:
            self._store_and_report(log)

    def outcome(self) -> Outcome | None:
        """None if no config is valid."""
        self._scheduler.stopwatch.charge("setup")
        if not self._finalists:
            return None
        tunable = self._tunable
        winner = self._finalists[0]
        result = Result(
            best_config=tunable.as_users_config(winner.config),
            best_ms=winner.final_ms or 0.0,
            baseline_ms=next((trial.final_ms for trial in self._finalists if trial.is_baseline), None),
            timed_by=winner.timed_by or self._finalists[-1].timed_by,
            trials=self.trials,
            breakdown=self.breakdown,
            study=cast(optuna.Study, self._study),
            device=tunable.study_key.device,
            is_gpu_timing=tunable.is_gpu_timing,
            _kernel=tunable.name,
            _timeline=self._timeline,
            _notes=tunable.notes,
        )
        uncleared = self._faulty_before - {trial.key for trial in self.trials if trial.status is Status.OK}
        return Outcome(result, winner, self._scheduler.recorder.compiled_config(winner), self._doubt, uncleared)

    @property
    def _doubt(self) -> str:
        doubts = self._scheduler.vote.doubt, self._tunable.doubt_about(self._finalists[0].config)
        return ", and ".join(filter(None, doubts))

    def _store_and_report(self, log: StudyLog) -> None:
        trials = self.trials
        name = self._tunable.name
        vote = self._scheduler.vote
        if self._finalists:
            # A run that only confirmed the finalists would replace the picture of the search with an empty one.
            timeline = self._timeline if has_new_results(trials) else None
            self._study = log.finish(self._finalists, self._options.sampler, timeline)
        # Even a search with no winner spares the next shape from finding out how slow the compiler is.
        was_too_slow = self._settings.expected_calls and any(each.status is Status.COMPILE_TIMEOUT for each in trials)
        if self._finalists or was_too_slow:
            try:
                save_past_search(self._folder, self._tunable.study_key, trials)
            except OSError as error:
                warn_unwritable(error)
        if self._finalists:
            is_users_space = self._tunable.is_users_space and not self._settings.needs_baseline
            report_compile_errors(name, trials, warns=self._tunable.prior is None and is_users_space)
            warn_about_results(name, trials, self._doubt, sorted({*vote.undecided, *vote.unstable}))

    def _payback(self) -> Payback | None:
        tunable = self._tunable
        calls = self._settings.expected_calls
        if calls is None:
            return None
        alike = (each for each in self._past if each.specialisation == tunable.study_key.specialisation)
        built = {trial.key for past in alike for trial in past.trials if trial.built}

        def is_compiled(config: Config) -> bool:
            known = tunable.is_compiled(config)
            return config_key(config) in built if known is None else known

        return Payback(
            calls, is_compiled, self._options.rival_ms, QUORUM if tunable.votes and not tunable.has_expected else 1
        )

    def _deserves_more_time(self, trial: Trial) -> bool:
        limit = self._settings.run_timeout or MIN_RUN_SECONDS
        return trial.status is Status.RUN_TIMEOUT and limit > (trial.run_limit_s or 0.0)
