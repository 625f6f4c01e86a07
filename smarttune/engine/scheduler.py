"""One search's plan: which config compiles next, which is timed next, when it ends, and who wins the finals."""

import math
from collections.abc import Callable, Mapping, Sequence

from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Stopwatch, Trial
from smarttune.engine.builds import Compilers
from smarttune.engine.call import Call
from smarttune.engine.compile_queue import CompileQueue
from smarttune.engine.deadlines import Deadlines, Payback
from smarttune.engine.dropping import Dropper
from smarttune.engine.job import Steps
from smarttune.engine.recorder import TrialRecorder
from smarttune.engine.timing_queue import RepeatCheck, TimingQueue
from smarttune.engine.turns import Timer
from smarttune.engine.vote import OutputVote, lost_dispute
from smarttune.search.gaussian_process import one_blas_thread
from smarttune.search.sampler import MAX_VOTERS
from smarttune.search.search import Search

# The only config that has run is taken once the others have had so many times its compile time, and at least so many
# seconds. They count as unable to run then.
OUTLIER_FACTOR = 10.0
MIN_OUTLIER_SECONDS = 10.0
# How often configs that met trouble with the host are tried again, each time after all the others.
HOST_RETRIES = 2
# A binary for each worker may wait for the GPU, and at least so many. More would be chosen on stale results.
MIN_BACKLOG = 4
# The search ends after so many proposals in a row that cannot repay their compile time.
MAX_UNPAYING = 20
# After its turn on the GPU, a search of a sweep pauses so long for the next one to start its own.
HAND_OVER_SECONDS = 0.001
_WORTH_LAUNCHING = (Status.SKIPPED, Status.OK, Status.WRONG_RESULT, Status.COMPILE_TIMEOUT)


def with_ties_to_baseline(finalists: Sequence[Trial], least_gain: float) -> list[Trial]:
    """The finalists in their order, but with the baseline first if the fastest gains no more than the noise."""
    fastest = finalists[0]
    baseline = next((trial for trial in finalists if trial.is_baseline), finalists[0])
    baseline_ms = baseline.final_ms or 0.0
    noise_ms = max(baseline.noise_ms + fastest.noise_ms, least_gain * baseline_ms)
    is_tie = baseline_ms - (fastest.final_ms or 0.0) <= noise_ms
    return list(dict.fromkeys([baseline, *finalists] if is_tie else finalists))


def _fastest_resumed(ranking: Sequence[Trial]) -> list[Trial]:
    """An earlier run's best config is a finalist too, since that run's timer or clock rate may have read higher."""
    return [trial for trial in ranking if trial.resumed][:1]


class Race:
    """The watch for a config that has run on copies without a fault, and whose output something has confirmed.

    That is `expected`, the baseline, or a clear majority of the configs that have run so far. If none of these comes,
    the caller waits for the vote to close, for the search's winner, or until no other config can be expected to run.
    """

    def __init__(self, on_usable: Callable[[Trial], None], favourite: str | None = None) -> None:
        """`favourite` is the key of a config that is worth waiting for, as the winner of an earlier source is."""
        self._on_usable = on_usable
        self._favourite = favourite
        self.is_over = False
        # When the race has to be looked at again, even without news.
        self.next_check = math.inf

    def update(self, trials: Sequence[Trial], vote: OutputVote, now: float, *, is_timing: bool) -> None:
        """`is_timing` says whether some binary is being launched, or waits for that."""
        self.next_check = math.inf
        if self.is_over:
            return
        favourite = next((trial for trial in trials if trial.key == self._favourite), None)
        if favourite is not None and favourite.status is Status.SKIPPED and favourite.error is None:
            return
        # A trial that an earlier run has stored counts only once it has been launched on this call's inputs.
        valid = [trial for trial in trials if trial.status is Status.OK and vote.is_flawless(trial)]
        usable = [trial for trial in valid if vote.needs_no_vote(trial)] or vote.supported(valid)
        if not usable and len({trial.program or trial for trial in valid}) == 1 and not vote.was_rejected(valid[0]):
            end = (valid[0].timed_s or 0.0) + max(OUTLIER_FACTOR * (valid[0].compile_s or 0.0), MIN_OUTLIER_SECONDS)
            self.next_check = end if now < end else math.inf
            has_rival = any(trial.status is Status.OK and trial not in valid for trial in trials)
            usable = [] if now < end or is_timing or has_rival else valid
        if usable:
            self.is_over = True
            self._on_usable(min(usable, key=lambda trial: (trial is not favourite, trial.ms)))


class Scheduler:
    """The driver of one search: it hands configs to the compile workers and binaries to the GPU, and runs the finals.

    It never blocks. `run` is a generator that yields whenever the search has to wait, and the engine resumes it.
    """

    def __init__(
        self,
        search: Search,
        call: Call,
        compilers: Compilers,
        timer: Timer,
        settings: Settings,
        *,
        on_result: Callable[[Trial], None] = lambda trial: None,
        payback: Payback | None = None,
        rejected_before: Mapping[str, str] | None = None,
        race: Race | None = None,
    ) -> None:
        """`rejected_before` has, by config key, why earlier runs rejected the outputs of configs not resumed."""
        self._search = search
        self._job = timer.job
        self._settings = settings
        self._race = race
        self._trusts_baseline = call.trusts_baseline
        self._deadlines = Deadlines(search, settings, payback)
        rejected = {trial.key: trial.error or "" for trial in search.trials if trial.status is Status.WRONG_RESULT}
        max_voters = search.size if search.is_exhaustive else MAX_VOTERS
        all_rejected = {**(rejected_before or {}), **rejected}
        self.vote = OutputVote(
            votes=call.votes, max_voters=max_voters, rejected_before=all_rejected, position=call.space.position
        )
        self.recorder = TrialRecorder(search, self.vote, on_result)
        self._compiling = CompileQueue(call, compilers, self.recorder, self._deadlines)
        self._timing = TimingQueue(call, timer, self.recorder, self._deadlines)
        self.dropper = Dropper(search, call, self._compiling, self.recorder)
        self._repeats = RepeatCheck(search, self._timing, self.recorder)
        self.stopwatch = Stopwatch(self._job.now)
        self.baseline = search.baseline_trial()
        # The baseline goes first, whatever the budget and the deadlines. An earlier run's failure to launch stands.
        first = [self.baseline] if self.baseline and self.baseline.status in _WORTH_LAUNCHING else []
        # Without `expected`, its output is the reference.
        if first and not call.has_expected:
            self.vote.follow(first[0])
        # Configs that were killed, or are predicted to compile slowly. They wait until they promise enough.
        self._deferred = [
            trial for trial in search.trials if trial.status is Status.COMPILE_TIMEOUT and trial not in first
        ]
        # Trials to launch again. A study stores no outputs, so resumed voters and finalists have to run once more.
        self._reruns: list[Trial] = []
        if call.votes:
            self._reruns = [trial for trial in self._unchecked_voters() if trial.blind][:max_voters]
            self._reruns += self._call_for_quorum()
        if search.is_exhaustive:
            self._reruns += [trial for trial in search.trials if trial.key in rejected and trial.reading_ms]
        self._reruns = list(dict.fromkeys(first + self._reruns))
        # The search cannot end while one of these is in flight.
        self._needed = set(first)
        # The trials that count against `max_trials`.
        self._started = set(search.trials)
        self._batch = self._unpaying = self._host_retries = 0

    def run(self, policy: Callable[[], None] | None = None) -> Steps[list[Trial]]:
        """Gives the finalists with the winner first, or none if no config is valid.

        A user's `policy` runs first. It asks the search for configs, and has `run_trials` measure them.
        """
        self.stopwatch.charge("setup")
        try:
            if policy is not None:
                policy()
            with one_blas_thread():
                while True:
                    yield from self.run_trials()
                    finalists = [] if self._deadlines.should_fall_back() else self._finalists()
                    self.stopwatch.charge("sampler")
                    is_done = not finalists or (yield from self._all_pass(finalists))
                    self.stopwatch.charge("finals")
                    if is_done:
                        break
            yield from self._timing.close()
            # The caller would build a launcher a second time.
            while finalists and self._compiling.lacks_launchers:
                self._compiling.kill_overdue()
                yield from self._job.wait(self._compiling.next_check)
            self.stopwatch.charge("compile")
        finally:
            # After Ctrl-C too, every result is kept.
            self.recorder.close()
        return sorted(finalists, key=lambda trial: trial.final_ms or 0.0)

    def take_turn(self) -> Steps[None]:
        """Wait until this search has the GPU, which it keeps until its step ends."""
        return self._timing.take_turn()

    def run_trials(self) -> Steps[None]:
        """Compile and time until the search asks for no more."""
        compiling = self._compiling
        timing = self._timing
        while True:
            had_turn = bool(timing.running)
            timing.collect()
            while timing.lacking:
                compiling.add(*timing.lacking.pop(0))
            timing.queue += compiling.collect()
            more_voters = bool(self._reruns) or (self._may_ask() and self._search.owes_initial_design())
            self.recorder.judge(more_voters=more_voters)
            timing.queue = [each for each in timing.queue if not self.recorder.share_result(each, self._job.now())]
            self.dropper.review(self._job.now(), more_voters=more_voters)
            self._deferred += self.dropper.take_back()
            self._deferred += compiling.kill_overdue()
            if self._race is not None:
                is_timing = bool(timing.queue or timing.running)
                self._race.update(self._search.trials, self.vote, self._job.now(), is_timing=is_timing)
                if self._race.is_over:
                    self._race = None
                    self._search.end_race()
            if (self._deadlines.should_fall_back() and not timing.running) or self._is_over():
                break
            if self._settings.overlap or not (timing.queue or timing.running):
                compiling.feed()
            self._feed_timer()
            self.recorder.report()
            if had_turn and not timing.running and self._search.is_planned:
                # Planning takes about as long as a trial, so the next shape gets the GPU first.
                yield from self._job.wait(self._job.now() + HAND_OVER_SECONDS)
                continue
            yield from self._wait(has_more=self._feed_compiler())
        compiling.abandon()
        while timing.queue:
            self.recorder.skipped(timing.queue.pop(), "the search ended before it was timed")
        self.recorder.report()

    def _all_pass(self, finalists: list[Trial]) -> Steps[bool]:
        """The repeat check and the finals."""
        checked = [trial for trial in finalists if not (trial.is_baseline and self._trusts_baseline)]
        if not checked:
            finalists[0].final_ms = finalists[0].ms
            return True
        checked += [trial for trial in self._search.chosen if trial.status is Status.OK]
        return (yield from self._repeats.all_pass(checked)) and (yield from self._timing.finals(finalists))

    def _finalists(self) -> list[Trial]:
        """The baseline and the fastest configs. Of those that are one program, the first stands for all."""
        ranking = self._search.likely_winners()
        first = {trial.program or trial: trial for trial in reversed(ranking)}
        first |= {trial.program or trial: trial for trial in ranking if trial.is_baseline}
        distinct = (trial for trial in ranking if first[trial.program or trial] is trial)
        also = _fastest_resumed(ranking)
        return [t for at, t in enumerate(distinct) if at < self._settings.top_k or t.is_baseline or t in also]

    def _feed_timer(self) -> None:
        timing = self._timing
        count = self._settings.workers
        if not timing.queue:
            timing.open_early()
        if not (timing.queue and timing.can_start()):
            return
        if not self._settings.overlap:
            if self._compiling.is_busy or (self._batch < count and self._has_more_to_start()):
                return
            self._batch = count
        in_any_order = self._search.tries_all or self.recorder.comes_in_rounds
        # A launch that finds binaries is short, and gives the compile workers their work.
        urgent = (
            lambda trial: trial is timing.doubted,
            self._compiling.needs_launch,
            lambda trial: trial.is_baseline,
            self.vote.awaits,
            lambda trial: in_any_order,
        )
        trial = next((trial for is_urgent in urgent for trial in timing.queue if is_urgent(trial)), None)
        trial = trial or max(timing.queue, key=lambda trial: self._search.expected_improvement(trial) or 0.0)
        others = [each for each in timing.queue if each is not trial] if in_any_order else []
        self.stopwatch.charge("sampler")
        timing.start([trial, *others][: timing.batch_size])
        self.stopwatch.charge("timing")

    def _feed_compiler(self) -> bool:
        """Start at most one config, so that the GPU is fed between two proposals. Says whether to look again."""
        timing = self._timing
        count = self._settings.workers
        if self._search.is_planned:
            return self._follow_plan()
        if not self._settings.overlap:
            if not (self._compiling.running or timing.queue or timing.running):
                self._batch = 0
            if self._batch >= count:
                return False
        elif len(timing.queue) >= self._backlog() and not self._search.is_exhaustive:
            return False
        at_timer = [*timing.queue, *timing.running]
        if not (self._compiling.has_room(at_timer) and self._has_more_to_start()):
            return False
        self._start_next()
        return True

    def _follow_plan(self) -> bool:
        """Start all that the planner has asked for, since it has seen to the room. Says whether to look again."""
        has_started = False
        self._search.plan()
        while self._has_more_to_start() and self._search.is_planned:
            has_started = True
            self._start_next()
        if not self._may_ask():
            self._search.close()
        return has_started or not self._search.is_planned

    def _start_next(self) -> None:
        if (trial := self._next_trial()) is not None:
            self._batch += 1
            self._started.add(trial)
            self._compiling.start(trial)

    def _backlog(self) -> float:
        """How many binaries may wait for the GPU."""
        constants = self._search.constants
        usual = max(self._settings.workers, MIN_BACKLOG)
        return usual if self._timing.is_open or self._search.ranking() else max(usual, constants.first_backlog)

    def _next_trial(self) -> Trial | None:
        if self._reruns:
            return self._reruns.pop(0)
        trial = self._due_deferred()
        if trial is not None:
            self._deferred.remove(trial)
            return trial
        trial = self._search.ask()
        if trial is not None and self.dropper.drop_unstarted(trial):
            return None
        if trial is None or self._deadlines.is_affordable(trial):
            self._unpaying = 0
            return trial
        objection = self._deadlines.cannot_pay(trial)
        self._unpaying += objection is not None and not self._search.is_exhaustive
        self._deferred.append(trial)
        too_slow = f"predicted to compile for {trial.predicted_compile_s:.3g} s, and unlikely to be faster"
        self.recorder.skipped(trial, objection or too_slow)
        return None

    def _due_deferred(self) -> Trial | None:
        """A deferred or killed config whose expected improvement now justifies its cost."""
        if self._is_out_of_time():
            return None
        may_spend = self._may_ask()
        due = (trial for trial in self._deferred if may_spend or trial in self._started)
        return next((t for t in due if self._deadlines.is_affordable(t) and self._search.is_worth_waiting_for(t)), None)

    def _has_more_to_start(self) -> bool:
        asks = self._may_ask() and not self._search.is_settled()
        return asks or bool(self._reruns) or self._due_deferred() is not None

    def _may_ask(self) -> bool:
        has_budget = len(self._started) < (self._settings.max_trials or math.inf)
        return has_budget and self._unpaying < MAX_UNPAYING and not self._is_out_of_time()

    def _is_out_of_time(self) -> bool:
        """A search with no valid config yet goes on: a late answer is of more use than none."""
        return self._job.now() >= (self._settings.max_seconds or math.inf) and bool(self._search.ranking())

    def _is_over(self) -> bool:
        compiling = self._compiling.running
        queue = self._timing.queue
        if self._timing.running or self._search.is_planned or self._has_more_to_start():
            return False
        if any(trial in self._needed for trial in (*compiling, *queue)):
            return False
        if self._is_out_of_time():
            if any(map(self.vote.awaits, queue)):
                return False
        elif queue or any(self.vote.awaits(trial) or self._search.is_worth_waiting_for(trial) for trial in compiling):
            return False
        troubled = [trial for trial in self._search.trials if trial.had_host_trouble]
        if troubled and self._host_retries < HOST_RETRIES and not self._is_out_of_time():
            self._host_retries += 1
            return self._rerun(troubled)
        if self._search.awaits_policy:
            return True
        if voters := self._call_for_quorum():
            return self._rerun(voters)
        if self.vote.is_open:
            # The vote may reject the best config so far, and the search then goes on.
            self.vote.close()
            self.recorder.judge(more_voters=False)
            self._deferred += self.dropper.take_back()
            return self._is_over()
        # Stored times are trusted. Outputs are checked again, because the data or `expected` may have changed.
        timed = (t for t in self._search.trials if t.reading_ms and (t.ms or not self.vote.has_output(t)))
        fastest = sorted(timed, key=lambda trial: trial.reading_ms or 0.0)[: self._settings.top_k]
        likely = self._search.likely_winners()
        fastest += likely[: self._settings.top_k] + _fastest_resumed(likely)
        fastest_and_chosen = dict.fromkeys([*fastest, *(trial for trial in self._search.chosen if trial.reading_ms)])
        return self._rerun([trial for trial in fastest_and_chosen if not self.vote.has_output(trial)])

    def _rerun(self, trials: list[Trial]) -> bool:
        """Have these compiled and launched before the search ends. Says whether there are none."""
        busy = {*self._compiling.running, *self._timing.queue}
        self._reruns = [trial for trial in trials if trial not in busy]
        self._needed = set(trials)
        return not trials

    def _unchecked_voters(self) -> list[Trial]:
        resumed = (trial for trial in self._search.trials if trial.status is Status.OK or lost_dispute(trial))
        return [trial for trial in resumed if not (self.vote.has_output(trial) or self.vote.was_rejected(trial))]

    def _call_for_quorum(self) -> list[Trial]:
        """Pick resumed trials to complete the vote. The slowest are taken, since wrong configs are often fast."""
        needed = max(self.vote.votes_needed() - len(self._reruns), 0)
        others = (trial for trial in self._unchecked_voters() if trial not in self._reruns)
        called = sorted(others, key=lambda trial: trial.reading_ms or 0.0, reverse=True)[:needed]
        for trial in called:
            self.vote.add_voter(trial, for_quorum=True)
        return called

    def _wait(self, *, has_more: bool) -> Steps[None]:
        """Pause until there is news. A search that `has_more` to do only lets the other jobs have their turn."""
        timing = self._timing
        now = self._job.now()
        if self._compiling.is_busy and (timing.is_open or not timing.queue):
            phase = "compile"
        else:
            phase = "timing" if timing.running or timing.is_open else "start"
        budget = self._settings.max_seconds or math.inf
        self.stopwatch.charge("sampler")
        if has_more:
            yield 0.0
        else:
            next_check = min(self._compiling.next_check, self.dropper.next_check)
            until = min(next_check, timing.deadline, now + 60, budget if budget > now else math.inf)
            yield from self._job.wait(min(until, self._race.next_check) if self._race else until)
        self.stopwatch.charge(phase)
