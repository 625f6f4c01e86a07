"""A key in background mode, from its first launch on a guess until its winner is there."""

import contextlib
import json
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import triton

from smarttune.core.config import Config, format_config
from smarttune.core.errors import EmptyLaunch, TuningError, describe, warn_once, warn_or_log
from smarttune.core.settings import snapshot_cap
from smarttune.core.trial import FAULTS, Status, Trial
from smarttune.dispatch.guessing import Guesser, is_of_edited_source
from smarttune.dispatch.lookup import Lookup, Pick
from smarttune.dispatch.searching import note_faults, searched, settle
from smarttune.engine.background import QueuedKey
from smarttune.engine.job import POLL_SECONDS, Job, Priority, Steps, within
from smarttune.engine.result import NoValidConfigError, SearchOptions
from smarttune.engine.session import SESSION
from smarttune.search.constants import DEFAULT_CONSTANTS
from smarttune.store.winner import Winner
from smarttune.torch_compat.state import TorchState, unobserved

# A key is left alone for so long after the GPU had no room for its copies, or its grid turned out to be empty.
RETRY_SECONDS = 5.0


@dataclass(frozen=True)
class _Work:
    """What a search needs of the call that started it."""

    lookup: Lookup
    state: TorchState
    # Whether the caller's stream has got as far as the copies.
    is_ready: Callable[[], bool]
    # False if the lookup has the caller's own tensors, which are safe to read only while the caller waits.
    is_snapshot: bool

    @contextlib.contextmanager
    def in_callers_place(self) -> Iterator[None]:
        """Around each step: the caller's device and torch's modes, but a stream of our own."""
        with self.lookup.machine.behind_caller(), self.state.in_this_thread():
            yield


class PendingKey(QueuedKey):
    """One key's search behind the caller, and the config that is launched meanwhile.

    The caller's thread goes through `first_picks`, and calls `begin` or `abandon` once it has tried to launch.
    """

    def __init__(
        self, guesser: Guesser, choices: object, on_end: Callable[[Lookup, Pick, float], None], *, may_guess: bool
    ) -> None:
        """`on_end` gets the winner and the search's seconds. After a failed search it gets the guess."""
        super().__init__(guesser)
        # The tuner's configs or space at the key's first call.
        self.choices = choices
        # The config that calls launch meanwhile, and its key.
        self.config: triton.Config = None
        self._key = ""
        self._may_guess = may_guess
        self._guesser = guesser
        self._on_end = on_end
        self._queue = SESSION.background
        self._work: _Work | None = None
        self._is_over = False
        # If there is no snapshot: when to try again, and what the user has yet to be told of the cause.
        self._not_before = 0.0
        self._obstacle = ""
        self._refused_at: tuple[int, int] | None = None
        # The stored winners that did not fit the call, and the configs to try first.
        self._misfits: list[Winner] = []
        self._first: list[Config] = []
        # For a caller who waits: what has become of the search, and whether it has got its answer and launched.
        self._job: Job[None] | None = None
        self._error: Exception | None = None
        self._answered = threading.Event()
        self._has_launched = False
        # Whether the user's callbacks can run only while the call lasts.
        self._needs_caller = False
        # Whether `config` is a guess that has had no trial at this key, and whether it has failed one.
        self._is_untried = self._has_failed = False
        self._best_ms = math.inf

    @property
    def is_open(self) -> bool:
        """Whether calls launch `config`. A forked child has lost its parent's searches, and starts anew."""
        return not self._is_over and self._queue is SESSION.background

    @property
    def is_searching(self) -> bool:
        return self._queue.holds(self)

    def wants_snapshot(self) -> bool:
        """Whether it has had to wait for room, and there is room now."""
        # Every launch asks. The answer changes only if a key has left the queue, or this one's calls have doubled.
        state = self._queue.departures, self.calls.bit_length()
        if self.is_searching or state == self._refused_at or time.monotonic() < self._not_before:
            return False
        self._refused_at = None if self._queue.has_room(self) else state
        return self._refused_at is None

    @property
    def is_doubted(self) -> bool:
        """Whether `config` must not be launched again: it has failed its trial, or has had none and another has."""
        return self._has_failed or (self._is_untried and self._guesser.has_seen_fault)

    @property
    def needs_new_start(self) -> bool:
        """Whether the key's next call has to wait, for a trial or for a whole search."""
        return self._needs_caller or self.is_doubted

    def first_picks(self, lookup: Lookup, misfits: list[Winner]) -> Iterator[Pick]:
        """The guesses that need no trial, and then the first usable config of a race.

        The snapshot is taken before any is launched.
        """
        self._misfits = misfits
        self.learns_from_others = lookup.config_set.space.size > DEFAULT_CONSTANTS.always_exhaustive
        has_worker = self._take_snapshot(lookup)
        favourite = None
        is_wary = lookup.options.expected is not None or not self._may_guess or self._guesser.has_seen_fault
        for pick in () if self._needs_caller else self._guesser.hurried_picks(lookup):
            # The winner of an earlier source has never run with this one.
            is_unproven = is_of_edited_source(lookup, pick.winner) or bool(pick.winner and pick.winner.doubt)
            if lookup.may_guess and (is_wary or lookup.rejections or is_unproven):
                favourite = pick
                self._first = [json.loads(lookup.key_of(pick.config))]
                break
            yield pick
        if not (lookup.may_guess or self._needs_caller):
            return
        if has_worker and self._race(lookup):
            yield favourite if favourite and favourite.config is self.config else Pick(self.config, "trial")
        else:
            # No worker can take these trials, or the user's callbacks cannot wait, so the caller has to stand still.
            self._queue.withdraw(self)
            yield from searched(lookup, misfits)

    def begin(self, lookup: Lookup, config: triton.Config) -> None:
        """The caller has launched `config`, which serves until the search has ended."""
        if self._job is None:
            self.config = config
            self._key = lookup.key_of(config)
            self._is_untried = lookup.may_guess
            self._guesser.note_use(lookup.usual_key(self._key))
            self._enqueue()
        self._note_launch()
        self._report_obstacle()

    def abandon(self) -> None:
        """The caller has no use for the search."""
        self._is_over = True
        self._note_launch()
        if self.is_searching:
            self._queue.cancel(self)

    def try_again(self, lookup: Lookup) -> None:
        """Take the snapshot at a later call."""
        try:
            with contextlib.suppress(EmptyLaunch), unobserved():
                self._take_snapshot(lookup)
            self._enqueue()
        except BaseException:
            self._queue.withdraw(self)
            raise
        self._report_obstacle()

    def drop(self) -> None:
        self._work = None
        self._answered.set()

    def steps(self, job: Job[None]) -> Steps[None]:
        assert self._work is not None
        work = self._work
        began = time.perf_counter()
        pick: Pick | None
        try:
            pick = yield from within(work.in_callers_place, self._search(job, work))
        except Exception as error:
            pick = self._after_error(job, work.lookup, error)
        if pick is None:
            return
        if job.priority is Priority.FIRST_CONFIG:
            self._answer(job, pick.config, work.lookup.key_of(pick.config))
        while not self._has_launched:
            yield POLL_SECONDS
        self._end(work.lookup, pick, time.perf_counter() - began)

    def _note_launch(self) -> None:
        self._has_launched = True
        if self._job is not None:
            self._job.wake()

    def _enqueue(self) -> None:
        self._first = [json.loads(self._key)]
        self._queue.enqueue(self)

    def _take_snapshot(self, lookup: Lookup) -> bool:
        """Says whether a worker can take the search. There may still be no snapshot, for lack of room."""
        machine = lookup.machine
        name = lookup.name
        self.device = machine.place
        self.cap = snapshot_cap(machine.memory_bytes)
        # Its size is not known yet, but the queue may be full whatever that is.
        if not self._queue.has_room(self):
            return True
        try:
            # A table that was overlooked makes trials fault, so a fault is a reason to look again.
            may_see_tables = self._guesser.may_see_tables or self._guesser.has_seen_fault or machine.gpu is None
            layout = lookup.call.layout_to_copy(reads_tables=may_see_tables)
        except EmptyLaunch:
            raise
        except Exception as error:
            self._not_before = math.inf
            self._obstacle = f"{name} cannot be tuned in the background: {_text(error)}"
            return False
        self._guesser.may_see_tables = layout.holds_addresses({})
        self.size = sum(each.size for each in layout.blocks)
        if self.size > self.cap:
            sizes = f"take {self.size / 2**20:,.3f} MiB, and SMARTTUNE_SNAPSHOT_MB is {self.cap / 2**20:,.3f}"
            self._obstacle = f"{name} is not tuned for {dict(lookup.key.key)}, since its tensors {sizes}"
        if not self._queue.reserve(self):
            return True
        # Besides the snapshot, the timing worker needs two copies.
        with machine.current():
            shortage = machine.lack_of_room(3 * self.size, may_wait=False)
        with contextlib.suppress(torch.OutOfMemoryError):
            if shortage is None:
                moved = lookup.on_snapshot(layout)
                if not moved.call.freeze_callbacks():
                    self._queue.withdraw(self)
                    self._needs_caller = True
                    return False
                self._work = _Work(moved, TorchState.capture(machine.device), machine.mark_pending_work(), True)
                return True
        self._queue.withdraw(self)
        self._not_before = time.monotonic() + RETRY_SECONDS
        self._obstacle = f"{name} is tuned at a later call, when the GPU has room: {shortage or 'it is full'}"
        return False

    def _report_obstacle(self) -> None:
        obstacle, self._obstacle = self._obstacle, ""
        if obstacle:
            warn_once((self._guesser, "no snapshot"), f"{obstacle}. Further keys are not reported.", warn_or_log)

    def _race(self, lookup: Lookup) -> bool:
        """Start the search, and wait for its first usable config. Says whether there is one."""
        if self._work is None:
            state = TorchState.capture(lookup.machine.device)
            self._work = _Work(lookup, state, lookup.machine.mark_pending_work(), is_snapshot=False)
        self._answered.clear()
        self._job = self._queue.start_for_caller(self)
        if self._job is None:
            return False
        self._answered.wait()
        error, self._error = self._error, None
        if isinstance(error, NoValidConfigError | EmptyLaunch | Warning):
            raise error
        return self.config is not None

    def _search(self, job: Job[None], work: _Work) -> Steps[Pick]:
        lookup = work.lookup

        def on_usable(trial: Trial) -> None:
            self._guesser.note_use(lookup.usual_key(trial.key))
            if work.is_snapshot:
                self._answer(job, lookup.live(trial.config), trial.key)
            else:
                # The caller goes on once the job has let go of its tensors.
                self.config = lookup.live(trial.config)
                self._key = trial.key
                job.cancel()

        while not work.is_ready():
            yield 0.002
        options = SearchOptions(
            first=self._first,
            on_result=lambda trial: self._check_guess(lookup, trial),
            on_usable=on_usable if job.priority is Priority.FIRST_CONFIG else None,
        )
        picks = yield from settle(job, lookup, self._misfits, options)
        return picks[0]

    def _answer(self, job: Job[None], config: triton.Config, key: str) -> None:
        """Let the waiting caller launch this config. The search goes on behind it."""
        self.config = config
        self._key = key
        job.priority = Priority.BACKGROUND
        self._answered.set()

    def _after_error(self, job: Job[None], lookup: Lookup, error: Exception) -> Pick | None:
        if job.is_cancelled:
            return None
        if job.priority is Priority.FIRST_CONFIG:
            self._error = error
        elif isinstance(error, EmptyLaunch):
            self._not_before = time.monotonic() + RETRY_SECONDS
        else:
            return self._fail(lookup, error)
        return None

    def _check_guess(self, lookup: Lookup, trial: Trial) -> None:
        """Note what a trial says of the config that calls launch meanwhile, and of guesses in general."""
        if trial.status is Status.OK:
            self._is_untried &= trial.key != self._key
            if (trial.ms or 0.0) < self._best_ms:
                self._best_ms = trial.ms or 0.0
                self._guesser.note_use(lookup.usual_key(trial.key))
        elif trial.status in FAULTS and lookup.may_guess:
            self._guesser.has_seen_fault = True
            note_faults(lookup, [trial])
            if trial.key == self._key:
                self._has_failed = True
                warn_once(
                    (self._guesser, trial.key),
                    f"{lookup.name} has been launched with {format_config(trial.config)} for {dict(lookup.key.key)}, "
                    f"which has now failed its trial and is not launched again. Those calls' results may be wrong: "
                    f"{trial.error}",
                    warn_or_log,
                )

    def _fail(self, lookup: Lookup, error: Exception) -> Pick | None:
        """The guess stays, unless the search has spoken against it. Then the next call searches, and may raise."""
        self._has_failed |= isinstance(error, NoValidConfigError) and lookup.may_guess
        if self._has_failed:
            return None
        message = f"the background search of {lookup.name} for {dict(lookup.key.key)} has failed, so it keeps its guess"
        warn_once((self._guesser, "failed"), f"{message}. Further keys are not reported. {_text(error)}", warn_or_log)
        return Pick(self.config, "fallback")

    def _end(self, lookup: Lookup, pick: Pick, seconds: float) -> None:
        if not self._is_over:
            self.config = pick.config
            try:
                self._on_end(lookup, pick, seconds)
            except Exception as error:
                warn_or_log(f"after the background search of {lookup.name}: {_text(error)}")
            finally:
                self._is_over = True


def _text(error: Exception) -> str:
    return str(error) if isinstance(error, TuningError) else describe(error)
