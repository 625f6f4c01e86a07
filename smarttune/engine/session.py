"""The session, to which every entry point submits its searches."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from smarttune.core.errors import EmptyLaunch, TuningError, describe
from smarttune.core.keys import StoreKey
from smarttune.core.libraries import import_in_thread
from smarttune.core.modes import Mode, mode_of, read_mode
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial, has_new_results
from smarttune.engine.ahead import CompileAhead
from smarttune.engine.background import Background
from smarttune.engine.call import Call
from smarttune.engine.engine import Engine
from smarttune.engine.events import Decision, Listener, log_decision, why_searched
from smarttune.engine.family import Families
from smarttune.engine.job import Job, Steps, within
from smarttune.engine.result import NoValidConfigError, Outcome, SearchOptions
from smarttune.search.space import Point
from smarttune.store.locks import searching_in
from smarttune.store.store import Store
from smarttune.store.winner import Winner
from smarttune.workers.pool import Pool
from smarttune.workers.worker_loop import is_worker


class Session:
    """The owner of the engine, the store and the listeners. It runs any number of searches at once."""

    def __init__(self, pool: Pool | None = None) -> None:
        self.pool = pool or Pool()
        self.store = Store()
        self.listeners: list[Listener] = []
        # What `register_policy` and `register_strategy` have added, by name.
        self.policies: dict[str, Any] = {}
        self.strategies: dict[str, Callable[[Any], Any]] = {}
        self._reset()

    def submit(self, call: Call, settings: Settings, options: SearchOptions | None = None) -> Job[Outcome]:
        """Begin a search that this thread will wait for. The job's `result` may raise `NoValidConfigError`."""
        outer = self.engine.current_job()
        if outer is not None and self.engine.builds.has(outer):
            # The outer search could not go on, and might never give the GPU back.
            raise TuningError("a search cannot be started from inside another one's grid, hook or constraint")
        return self.engine.start(lambda job: self.search(job, call, settings, options or SearchOptions()))

    def search(self, job: Job[Any], call: Call, settings: Settings, options: SearchOptions) -> Steps[Outcome]:
        """A whole search, as steps of the job. Every entry point and every mode comes through here."""
        job.began = options.began or job.began
        job.is_searching = True
        try:
            return (yield from within(call.active, self._search(job, call, settings, options)))
        finally:
            job.is_searching = False

    def mode_of(self, own: str | None = None) -> Mode:
        """The mode of a call in this thread. A tuner inside a function that is being timed must end with its winner."""
        mode = mode_of(own)
        return Mode("tune") if mode.name == "background" and is_worker() else mode

    def reads_only_exports(self, mode: Mode) -> bool:
        """In strict mode, no machine's own store may change what it launches."""
        return mode.name == "strict" and bool(self.store.loaded_exports())

    def is_searching(self) -> bool:
        """Whether this thread is inside a search, as a user's hook or timer is."""
        job = self.engine.current_job()
        return job is not None and job.is_searching

    def lock_for(self, topic: Hashable) -> "threading.RLock":
        """The lock by which threads take turns at something, such as a key's first call."""
        with self._lock:
            return self._locks.setdefault(topic, threading.RLock())

    def publish(self, key: StoreKey, winner: Winner, trials: Iterable[Trial], *, replace: bool) -> Winner:
        """Store a winner, unless trouble with the host has kept a config from being tried.

        Gives the winner to use. Without `replace`, that is another process's if it was stored first.
        """
        troubled = next((trial for trial in trials if trial.had_host_trouble), None)
        if troubled is not None:
            reason = f"no winner of {key.kernel} was stored, because the host had trouble: {troubled.error}"
        else:
            files = self.store.winners_of(key)
            winner = files.publish(winner, replace=replace)
            if files.error is None:
                return winner
            reason = f"the winner of {key.kernel} could not be stored: {describe(files.error)}"
        for listener in self.listeners:
            listener.on_unstored(reason)
        return winner

    def conclude(
        self, key: StoreKey, winner: Winner, trials: Sequence[Trial], *, stores: bool, otherwise: str, **details: Any
    ) -> Winner:
        """Store and announce the winner of `optimize` or `choose`, which search whatever the store has.

        `otherwise` is the log's reason for the search if the stored winner was no different, and `details` go into
        the `Decision`.
        """
        reason = why_searched(self.store, key, winner.space, winner.search, otherwise)
        # A search that has resumed a thorough one of the same configs is thorough too.
        for earlier in [] if read_mode() == "retune" else self.store.winners_of(key).winners(winner.space):
            is_resumed = (earlier.search, earlier.space) == (winner.search, winner.space)
            if is_resumed and earlier.effort == "thorough" and earlier.timings.keys() <= winner.timings.keys():
                winner = replace(winner, effort="thorough")
        if stores:
            self.publish(key, winner, trials, replace=True)
        self.announce(Decision.of(winner, "search" if has_new_results(trials) else "store", reason=reason, **details))
        return winner

    def announce(self, decision: Decision) -> None:
        log_decision(decision)
        for listener in self.listeners:
            listener.on_decision(decision)

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        # The list is replaced and never changed, since other threads may be going through it.
        with self._lock:
            self.listeners = [*self.listeners, listener]
        try:
            yield
        finally:
            with self._lock:
                self.listeners = [each for each in self.listeners if each is not listener]

    def forget_after_fork(self) -> None:
        self.pool.forget_after_fork()
        self.background.restore_after_fork()
        self._reset()

    def _reset(self) -> None:
        self.engine = Engine(self.pool)
        self.background = Background(self.engine)
        # What this process will need, and what an earlier run has needed.
        self.ahead = CompileAhead(self.engine)
        self.recalled = CompileAhead(self.engine, gives_way=True)
        # By topic, the initial designs whose binaries `ahead` has.
        self.designs: dict[Hashable, Sequence[Point]] = {}
        # Only in the fork of a look-ahead: what gives a new key its config, in place of a search.
        self.foresee: Callable[..., Any] | None = None
        self.families = Families()
        # Held while this process runs a sweep.
        self.sweep_lock = threading.Lock()
        self._lock = threading.Lock()
        self._locks: weakref.WeakValueDictionary[Hashable, threading.RLock] = weakref.WeakValueDictionary()

    def _search(self, job: Job[Any], call: Call, settings: Settings, options: SearchOptions) -> Steps[Outcome]:
        engine = self.engine
        with contextlib.ExitStack() as stack:
            # A tuner holds its key's lock, which also keeps `clean` out of the kernel's folder.
            if options.past_searches is None and options.key is None:
                stack.enter_context(searching_in(self.store.folder_of(call.study_key)))
            stack.enter_context(call.opened(self.pool.scratch_folder))
            call.check()
            if options.needs_work and call.launches_nothing:
                raise EmptyLaunch
            yield from engine.wait_for_turn(
                job, call.device, stack, overlap=settings.overlap, lacks_room=lambda: bool(call.lack_of_room())
            )
            # A process that tunes a second kernel will tune more, so all workers start while this one compiles.
            at_once = settings.workers if self.pool.has_workers() else min(settings.workers, call.space.size)
            timer = stack.enter_context(engine.timer(job, call.device, call.timing_role()))
            compilers = stack.enter_context(engine.compilers(job, call.compile_role, settings.workers, at_once))
            # Optuna is imported only now, while the workers start.
            import_in_thread("smarttune.engine.search_run")
            from smarttune.engine.search_run import SearchRun

            run = SearchRun(call, settings, options, compilers, timer, self.store, engine.regressor)
            with self.families.joined(run.search, call.study_key) as family:
                yield from run.steps(family)
            if call.is_device_crowded() and len(engine.turns.on(call.device)) == 1:
                timer.kill()
            outcome = run.outcome()
        run.stopwatch.charge("setup")
        for listener in self.listeners:
            listener.on_search(run.stopwatch.seconds, outcome.result if outcome else None)
        if outcome is None:
            raise NoValidConfigError(call.name, run.search.trials, run.stopwatch.seconds)
        return outcome


# The default session. All public functions use it.
SESSION = Session()
os.register_at_fork(after_in_child=SESSION.forget_after_fork)
