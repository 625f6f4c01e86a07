"""The session, to which every entry point submits its searches."""

import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from smarttune.core.errors import EmptyLaunch, TuningError, describe
from smarttune.core.keys import StoreKey
from smarttune.core.libraries import import_in_thread
from smarttune.core.settings import Settings, read_mode
from smarttune.core.trial import Trial
from smarttune.engine.ahead import CompileAhead
from smarttune.engine.background import Background
from smarttune.engine.call import Tunable
from smarttune.engine.events import Decision, Listener, log_decision
from smarttune.engine.options import SearchOptions
from smarttune.engine.result import NoValidConfigError, Outcome
from smarttune.engine.stepping import POLL_SECONDS, SearchFuture, Stepper
from smarttune.store.store import Store
from smarttune.store.winners import Winner
from smarttune.workers.interface import Steps
from smarttune.workers.pool import Pool
from smarttune.workers.priority import Priority
from smarttune.workers.worker_loop import is_worker

_IS_SWEEPING = contextvars.ContextVar("is_sweeping", default=False)


class Session:
    """The owner of the workers, the store and the listeners. It runs any number of searches at once.

    The searches share the compile workers, and each holds its GPU only while it measures.
    """

    def __init__(self, pool: Pool | None = None) -> None:
        self.pool = pool or Pool()
        self.store = Store()
        self.listeners: list[Listener] = []
        # Set during a sweep, whose listeners want to hear about keys that are in memory already.
        self.rechecks_keys = False
        # Set during `sweep --check`. Nothing is timed then, and only a winner that `tune` would use counts as stored.
        self.only_checks = False
        # What `register_policy` and `register_strategy` have added, by name.
        self.policies: dict[str, Any] = {}
        self.strategies: dict[str, Callable[[Any], Any]] = {}
        # The users' timers that have been seen to agree with the built-in one.
        self.agreeing_timers: set[str] = set()
        self._reset()

    def submit(
        self, tunable: Tunable, settings: Settings, options: SearchOptions | None = None
    ) -> SearchFuture[Outcome]:
        """Begin a search. The future's `result` raises `NoValidConfigError` if no config works."""
        if any(future.has_waited for future in self._stepper.stack):
            # The outer search could not go on, and might never give its workers back.
            raise TuningError("a search cannot be started from inside another one's grid, hook or constraint")
        return self._stepper.start(self._search(tunable, settings, options or SearchOptions()), tunable.active)

    def mode_of(self, own: str | None = None) -> str:
        """A tuner's own mode comes first, except in a sweep, which is there to tune what is later frozen."""
        is_sweeping = self.is_sweeping()
        mode = read_mode() if is_sweeping else own or read_mode()
        # A sweep, and a tuner inside a function that is being timed, must end with the winner.
        return "tune" if mode == "background" and (is_sweeping or is_worker()) else mode

    @contextlib.contextmanager
    def sweeping(self) -> Iterator[None]:
        """Meanwhile this thread's calls belong to a sweep. Those of other threads, such as a server's, do not."""
        token = _IS_SWEEPING.set(True)
        try:
            yield
        finally:
            _IS_SWEEPING.reset(token)

    def is_sweeping(self) -> bool:
        """`sweep --check` has its process to itself, and must keep every thread from timing."""
        return _IS_SWEEPING.get() or self.only_checks

    def may_time(self) -> bool:
        """Whether a tuner with no mode of its own may search."""
        return self.mode_of() != "frozen" and not self.only_checks

    def is_searching(self) -> bool:
        """Whether this thread is inside a search, as a user's hook or timer is."""
        return bool(self._stepper.stack)

    def lock_for(self, topic: Hashable) -> "threading.RLock":
        """The lock by which threads take turns at something, such as a key's first call."""
        with self._lock:
            return self._locks.setdefault(topic, threading.RLock())

    def publish(self, key: StoreKey, winner: Winner, trials: Iterable[Trial], *, replace: bool) -> Winner:
        """Store a winner, unless trouble with the host has kept a config from being tried.

        Gives the winner to use. Without `replace`, that is another process's if it was stored first.
        """
        if troubled := next((trial for trial in trials if trial.had_host_trouble), None):
            reason = f"no winner of {key.kernel} was stored, because the host had trouble: {troubled.error}"
        else:
            files = self.store.winners_of(key)
            winner = files.publish(winner, replace=replace)
            reason = f"the winner of {key.kernel} could not be stored: {describe(files.error)}" if files.error else ""
        for listener in self.listeners if reason else ():
            listener.on_unstored(reason)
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
        self._stepper = Stepper(self.pool.sleep)
        self._lock = threading.Lock()
        self.background = Background(self.pool.wake)
        self.ahead = CompileAhead(self.pool)
        # Held while this process runs a sweep.
        self.sweep_lock = threading.Lock()
        self._locks: weakref.WeakValueDictionary[Hashable, threading.RLock] = weakref.WeakValueDictionary()
        # The searches in the order of their start, each with whether it allows overlap, and with its priority.
        self._running: dict[object, tuple[bool, Priority | None]] = {}

    def _search(self, tunable: Tunable, settings: Settings, options: SearchOptions) -> Steps[Outcome]:
        with tunable.opened(self.pool.scratch_folder):
            tunable.check()
            if options.needs_work and tunable.launches_nothing:
                raise EmptyLaunch
            if options.priority is not None:
                options.priority.workers = settings.workers
            yield 0.0
            with contextlib.ExitStack() as stack:
                yield from self._wait_for_turn(tunable, settings.overlap, options.priority, stack)
                # A process that tunes a second kernel will tune more, so all workers start while this one compiles.
                count = settings.workers if self.pool.has_workers() else min(settings.workers, tunable.space.size)
                roles = tunable.compile_role, count, tunable.timing_role()
                workers = stack.enter_context(self.pool.lease(*roles, options.began, tunable.device, options.priority))
                tunable.warm_up()
                # Optuna is imported only now, while the workers start.
                import_in_thread("smarttune.engine.search_run")
                from smarttune.engine.search_run import SearchRun

                run = SearchRun(tunable, settings, options, workers, self.store)
                yield from run.steps(lambda steps: self._stepper.start(steps).result())
                if tunable.is_device_crowded():
                    workers.timer.kill()
        outcome = run.outcome()
        for listener in self.listeners:
            listener.on_search(run.breakdown, outcome.result if outcome else None)
        if outcome is None:
            raise NoValidConfigError(tunable.name, run.trials, run.breakdown)
        return outcome

    def _wait_for_turn(
        self, tunable: Tunable, overlap: bool, priority: Priority | None, stack: contextlib.ExitStack
    ) -> Steps[None]:
        """A search without overlap runs alone. One with no room for its copies waits for the others on its GPU.

        Whoever is waited for does not queue behind background searches, which stand back instead.
        """
        ticket = object()
        running = self._running
        is_urgent = priority is None or priority.is_awaited
        with self._lock:
            conflicts = [
                other
                for other, (their_overlap, their_priority) in running.copy().items()
                if not (overlap and their_overlap) and not (is_urgent and their_priority is not None)
            ]
            running[ticket] = overlap, priority
        stack.callback(running.pop, ticket)
        while any(other in running for other in conflicts) or (
            self.pool.is_in_use(tunable.device) and tunable.lack_of_room()
        ):
            if priority is not None:
                priority.raise_if_cancelled()
            yield POLL_SECONDS


# The default session. All public functions use it.
SESSION = Session()
os.register_at_fork(after_in_child=SESSION.forget_after_fork)
