"""One search, from its stored study to its result. This is the only place where a scheduler is put together."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import cast

import optuna

from smarttune.core.config import Config, config_key
from smarttune.core.errors import LOGGER, SettingError, printable
from smarttune.core.noise import LEAST_GAIN, LEAST_GAIN_ON_HOST
from smarttune.core.settings import Settings
from smarttune.core.trial import FAULTS, Status, Timeline, Trial, has_new_results
from smarttune.engine.builds import Compilers
from smarttune.engine.call import Call
from smarttune.engine.deadlines import MIN_RUN_SECONDS, Payback
from smarttune.engine.events import log_trial
from smarttune.engine.family import Family, family_name
from smarttune.engine.job import Priority, Steps, T, within
from smarttune.engine.regressor import Regressor
from smarttune.engine.result import Outcome, Result, SearchOptions
from smarttune.engine.scheduler import Race, Scheduler, with_ties_to_baseline
from smarttune.engine.turns import Timer
from smarttune.engine.vote import QUORUM
from smarttune.report.summary import progress_bar, report_compile_errors, spill_note, warn_about_results
from smarttune.search.compile_model import load_prior
from smarttune.search.constants import SearchConstants
from smarttune.search.cover import LimitedSearch
from smarttune.search.exhaustive import is_tried_exhaustively
from smarttune.search.hill_climbing import HillClimbing
from smarttune.search.planner import Planner
from smarttune.search.search import PolicySearch, PriorKnowledge, Search
from smarttune.search.together import SharedSearch
from smarttune.store.format import warn_unwritable
from smarttune.store.store import Store, load_past_searches, save_past_search
from smarttune.store.studies import StudyLog
from smarttune.store.winner import Winner

# A search with no earlier one to learn from starts with the configs of so many exported or related winners.
MAX_STARTING_POINTS = 4


def _starting_points(store: Store, call: Call) -> list[Config]:
    """Winners that have come from elsewhere: in an export, or from another Triton, a sister GPU or an older source."""
    key = call.study_key
    count = 4 * MAX_STARTING_POINTS
    found: dict[str, Winner] = {}
    try:
        winners = store.nearby_winners(key, {}, count) + store.related_winners(key, {}, count)
    except SettingError:
        # An export that cannot be read is reported where a tuner needs it. `optimize` and `retune` do not.
        return []
    for winner in winners:
        if len(found) < MAX_STARTING_POINTS and call.space.find(winner.config) is not None:
            found.setdefault(config_key(winner.config), winner)
    for mismatch in filter(None, dict.fromkeys(winner.mismatch(key) for winner in found.values())):
        LOGGER.debug("%s", printable(f"{call.name} starts its search from winners that were tuned with {mismatch}"))
    return [dict(winner.config) for winner in found.values()]


class SearchRun:
    """A search that has got its workers, with its sampler, its scheduler and its study."""

    def __init__(
        self,
        call: Call,
        settings: Settings,
        options: SearchOptions,
        compilers: Compilers,
        timer: Timer,
        store: Store,
        regressor: Regressor,
    ) -> None:
        self._call = call
        self._settings = settings
        self._options = options
        self._job = timer.job
        self._log: StudyLog | None = None
        self._past = options.past_searches or ()
        key = call.study_key
        space = call.space
        earlier = list(options.resumed)
        first = list(options.first)
        if options.past_searches is None:
            self._folder = store.folder_of(key)
            self._log = StudyLog(self._folder, key, options.storage, space.labels, call)
            self._log.began = datetime.now() - timedelta(seconds=self._job.now())
            earlier = self._log.earlier_trials(space.find)
            self._past = load_past_searches(self._folder, key)
            first += [] if self._past else _starting_points(store, call)
        # Without `resume` every time is taken anew, but a rejected output stays rejected until a comparison clears it.
        rejected = {trial.key: trial.error or "" for trial in earlier if trial.status is Status.WRONG_RESULT}
        self._faulty_before = frozenset(trial.key for trial in earlier if trial.status in FAULTS)
        knowledge = PriorKnowledge(
            prior=call.prior or load_prior(),
            study_key=key,
            resumed=[trial for trial in earlier if options.resume and not self._deserves_more_time(trial)],
            past_searches=self._past,
            first=first,
            design=options.design,
            max_registers=call.max_registers,
            shares_binaries=call.shares_binaries,
            grid_of=call.foreseen_grid,
            compile_s_of=call.predicted_compile_s,
            processors=call.processors,
            trial_cost=call.trial_cost,
            has_expected=call.has_expected,
            cheap_first=options.on_usable is not None,
            fitter=regressor.fit,
        )
        constants = options.constants.for_effort(settings.effort)
        self._policy = options.policy and PolicySearch(space, knowledge, settings, options.policy, constants)
        self.search = self._policy or self._new_search(knowledge, constants)
        if self.search.fits_compile_times:
            regressor.start()
        observers: list[Callable[[Trial], None]] = [functools.partial(log_trial, call.name), call.on_result]
        observers += filter(None, [options.on_result])
        self._observers = observers

        def on_result(trial: Trial) -> None:
            # A method would make a reference cycle, which keeps the caller's tensors alive after the search.
            for observer in observers:
                observer(trial)

        self._scheduler = Scheduler(
            self.search,
            call,
            compilers,
            timer,
            settings,
            on_result=on_result,
            payback=self._payback(),
            rejected_before=rejected,
            race=options.on_usable and Race(options.on_usable, next(map(config_key, options.first), None)),
        )
        self.stopwatch = self._scheduler.stopwatch
        self._finalists: list[Trial] = []
        self._study: optuna.Study | None = None

    def steps(self, family: Family) -> Steps[None]:
        """The search and its finals. Then its study is complete."""
        scheduler = self._scheduler
        policy = self._policy

        def catch_up() -> None:
            # A policy is an ordinary function that waits.
            self._job.finish(within(self._call.active, self._in_steps(scheduler.run_trials(), family)))

        with self._following_trials(), contextlib.closing(self.search):
            steps = scheduler.run(functools.partial(policy.drive, catch_up) if policy else None)
            finalists = yield from self._in_steps(steps, family)
        if finalists and policy:
            finalists = policy.put_choice_first(finalists, self._call.name)
        elif finalists:
            if self._options.rerank and len(finalists) > 1:
                yield from scheduler.take_turn()
                finalists = self._options.rerank(finalists)
                self.stopwatch.charge("finals")
            least_gain = LEAST_GAIN if self._call.is_gpu_timing else LEAST_GAIN_ON_HOST
            finalists = with_ties_to_baseline(finalists, max(least_gain, self._options.least_gain))
        for trial in self.search.trials:
            if trial.ms:
                trial.grid = tuple(self._call.grid_of(trial.config) or ()) or None
        self._finalists = finalists
        self._timeline = Timeline.of(scheduler.recorder.spans, self.search.trials)
        if self._log is not None:
            self._store_and_report(self._log)

    def outcome(self) -> Outcome | None:
        """None if no config is valid."""
        if not self._finalists:
            return None
        call = self._call
        options = self._options
        trials = self.search.trials
        best = self._finalists[0]
        result = Result(
            best_config=call.as_users_config(best.config),
            best_ms=best.final_ms or 0.0,
            baseline_ms=next((trial.final_ms for trial in self._finalists if trial.is_baseline), None),
            timed_by=best.timed_by or self._finalists[-1].timed_by,
            trials=trials,
            breakdown=self.stopwatch.seconds,
            study=cast(optuna.Study, self._study),
            device=call.study_key.device,
            is_gpu_timing=call.is_gpu_timing,
            _kernel=call.name,
            _timeline=self._timeline,
            _spills=best.spills,
            notes=(*spill_note(best.spills), *call.notes),
        )
        study = call.study_key if options.key else None
        winner = Winner.of(options.key or call.study_key, best, trials, call.space_digest, options.name, study)
        uncleared = self._faulty_before - {trial.key for trial in trials if trial.status is Status.OK}
        winner = replace(
            winner,
            doubt=self._doubt,
            rejected=winner.rejected | uncleared,
            dropped=frozenset(trial.key for trial in self._scheduler.dropper.dropped),
            traits=call.winner_traits(best.config),
            effort=self._settings.effort,
            is_limited=options.only is not None,
            has_hook=getattr(result.best_config, "pre_hook", None) is not None,
        )
        return Outcome(result, best, self._scheduler.recorder.compiled_config(best), winner)

    def _new_search(self, knowledge: PriorKnowledge, constants: SearchConstants) -> Search:
        call = self._call
        settings = self._settings
        options = self._options
        if options.climbs_on is not None:
            return HillClimbing(call.space, knowledge, settings, options.climbs_on)
        if options.only is not None:
            return LimitedSearch(call.space, knowledge, settings, options.only, constants)
        if options.planners is None or options.sampler or is_tried_exhaustively(call.space, settings, constants):
            return Search(call.space, knowledge, settings, options.sampler, constants)
        name = family_name(call.study_key), call.space_digest, settings.effort
        call.share_among_shapes(options.planners.setdefault((name, call.study_key.specialisation), {}))
        if name not in options.planners:
            options.planners.setdefault(name, Planner(call.space, knowledge, settings, constants))
        return SharedSearch(call.space, knowledge, settings, options.planners[name], self._job.wake, constants)

    @property
    def _doubt(self) -> str:
        doubts = self._scheduler.vote.doubt, self._call.doubt_about(self._finalists[0].config)
        return ", and ".join(filter(None, doubts))

    @contextlib.contextmanager
    def _following_trials(self) -> Iterator[None]:
        """Meanwhile each result goes to the study, and to the progress bar of a caller who waits."""
        log = self._log
        search = self.search
        with contextlib.ExitStack() as stack:
            if log is not None:
                if self._job.priority is Priority.BLOCKING:
                    is_known = search.is_exhaustive and not self._policy
                    total = search.size - sum(trial.resumed for trial in search.trials) if is_known else None
                    self._observers.insert(0, stack.enter_context(progress_bar(self._call.name, total)))
                self._observers.insert(0, log.add)
                # Failures are held back until a config works, but an interrupted search keeps them.
                stack.push(lambda kind, *_: log.flush() if kind else None)
            yield

    def _in_steps(self, steps: Steps[T], family: Family) -> Steps[T]:
        """The same steps, after each of which the search learns from its family, and may store its trials."""
        log = self._log

        @contextlib.contextmanager
        def around_step() -> Iterator[None]:
            yield
            family.teach(self.search)
            if log is not None:
                log.flush_if_due()

        return within(around_step, steps, lambda: math.inf if log is None else log.seconds_until_due)

    def _store_and_report(self, log: StudyLog) -> None:
        trials = self.search.trials
        name = self._call.name
        vote = self._scheduler.vote
        if self._finalists:
            # A run that only confirmed the finalists would replace the picture of the search with an empty one.
            timeline = self._timeline if has_new_results(trials) else None
            self._study = log.finish(self._finalists, self._options.sampler, timeline)
        # Even a search with no winner spares the next shape from finding out how slow the compiler is.
        was_too_slow = self._settings.expected_calls and any(each.status is Status.COMPILE_TIMEOUT for each in trials)
        if self._finalists or was_too_slow:
            try:
                save_past_search(self._folder, self._call.study_key, trials)
            except OSError as error:
                warn_unwritable(error)
        if self._finalists:
            is_users_space = self._call.is_users_space and not self._settings.needs_baseline
            report_compile_errors(name, trials, warns=self._call.prior is None and is_users_space)
            disputed = sorted({*vote.undecided, *vote.unstable})
            warn_about_results(name, trials, self._doubt, disputed, baseline_may_not_fit=not self._call.is_users_space)

    def _payback(self) -> Payback | None:
        call = self._call
        calls = self._settings.expected_calls
        if calls is None:
            return None
        alike = (each for each in self._past if each.specialisation == call.study_key.specialisation)
        built = {trial.key for past in alike for trial in past.trials if trial.built}

        def is_compiled(config: Config) -> bool:
            known = call.is_compiled(config)
            return config_key(config) in built if known is None else known

        return Payback(
            calls, is_compiled, self._options.rival_ms, QUORUM if call.votes and not call.has_expected else 1
        )

    def _deserves_more_time(self, trial: Trial) -> bool:
        limit = self._settings.run_timeout or MIN_RUN_SECONDS
        return trial.status is Status.RUN_TIMEOUT and limit > (trial.run_limit_s or 0.0)
