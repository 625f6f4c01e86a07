"""How the ranks of a `torch.distributed` job agree on a key's winner, and search it once.

Each key has an entry in the job's key-value store. It is empty, or has the claim of the rank that is searching, or has
the winner, which then never changes. A rank that cannot use that winner goes on to the key's next entry. The only
operation is `compare_set`, so no rank ever waits for one that has not met the key.
"""

import contextlib
import json
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent.futures import Future, wait
from typing import Any

from smarttune.core.config import config_key, stable_digest
from smarttune.core.errors import describe, warn_once, warn_or_log
from smarttune.core.keys import StoreKey
from smarttune.core.threads import in_thread
from smarttune.core.trial import Trial
from smarttune.store.format import FORMAT, study_id
from smarttune.store.locks import HEARTBEAT, acquire, wait_for
from smarttune.store.winner import Winner
from smarttune.store.winners import WinnerFiles

# A rank waits at most so long for another's search. NCCL's timeout is 10 minutes.
PATIENCE_SECONDS = 120.0
# The key-value store lives in one of the job's processes, which may stall too.
ANSWER_SECONDS = 10.0
# Starting workers takes seconds. So a rank that has only waited so far leaves a new key to the others for this long.
HEAD_START_SECONDS = 0.5
# With more ranks than this, each asks less often.
MANY_RANKS = 256


class _Process:
    """What this process remembers of its dealings with the other ranks."""

    def __init__(self) -> None:
        self.has_claimed = self.has_waited = False
        self.unanswered: Future[bytes] | None = None
        # In a fork, the parent's group. Its connection to the key-value store is the parent's to use.
        self.inherited: Callable[[], object] = lambda: None

    def forget_after_fork(self) -> None:
        vars(self).update(vars(_Process()))
        if (group := _group()) is not None:
            self.inherited = weakref.ref(group)


_process = _Process()
os.register_at_fork(after_in_child=_process.forget_after_fork)


def _group() -> Any:
    """The job's default process group, if it has other ranks."""
    group = getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)
    if group is None or group is _process.inherited() or group.size() < 2:
        return None
    return None if sys.modules["torch.distributed"].get_backend() == "fake" else group


def _compare_set(name: str, expected: str, wanted: str) -> str | None:
    """What the entry holds afterwards. None if there are no other ranks, or they cannot be reached."""
    group = _group()
    if group is None or (_process.unanswered is not None and not _process.unanswered.done()):
        return None
    try:
        answer = in_thread(group.get_group_store().compare_set, name, expected, wanted, is_daemon=True)
        if not wait([answer], ANSWER_SECONDS).done:
            _process.unanswered = answer
            raise TimeoutError(f"there was no answer in {ANSWER_SECONDS:g} s")
        return str(answer.result().decode())
    except (RuntimeError, OSError) as error:
        message = "this rank cannot reach the store of torch.distributed, so it may launch other configs than the rest"
        warn_once("the ranks' store", f"{message}: {describe(error, limit=200)}", warn_or_log)
        return None


class Agreement:
    """One key as all ranks see it. In a process that has no other ranks, it is only the key's lock in the store."""

    def __init__(
        self, key: StoreKey, files: WinnerFiles, accepts: Callable[[Winner], bool], terms: object, *, is_on: bool = True
    ) -> None:
        """Ranks agree if their keys and `terms` are equal. `accepts` says whether this one can use a winner."""
        self._files = files
        self._accepts = accepts
        group = _group() if is_on else None
        self._name = group and f"smarttune/{FORMAT}/{stable_digest(study_id(key), key.conditions, terms)}"
        self._slowness = max(group.size() / MANY_RANKS, 1.0) if group else 1.0
        self._replaces = False
        self._round = 0
        self._seen = ""
        # This rank's claim, which each heartbeat changes.
        self._claim = ""
        self._changing = threading.Lock()
        self._not_before = 0.0
        self._before_claim: Callable[[], object] | None = None
        self._winner: Winner | None = None

    def __str__(self) -> str:
        return f"the claim of {self._seen.partition(':')[0] or 'another rank'}"

    def lock(
        self,
        purpose: str,
        stack: contextlib.ExitStack,
        *,
        replaces: bool = False,
        before_claim: Callable[[], object] | None = None,
        gives_up: Callable[[], bool] | None = None,
    ) -> Generator[float, None, Winner | None]:
        """Wait for another rank's winner, or else until no other process is searching the key, as `acquire` does.

        Such a winner is stored here too, and `replaces` any that the store has. A search waits for its GPU, whose work
        may wait for another rank. That must be over before any rank waits for this one, which `before_claim` sees to.
        """
        patience = None
        if self._name:
            began = time.monotonic()
            self._replaces = replaces
            self._before_claim = before_claim
            self._not_before = began + HEAD_START_SECONDS * (_process.has_waited and not _process.has_claimed)
            stack.callback(self._release)
            for seconds in wait_for(self, purpose, gives_up=gives_up, patience=PATIENCE_SECONDS):
                yield seconds * self._slowness
            if self._winner is not None:
                return self._winner
            patience = max(began + PATIENCE_SECONDS - time.monotonic(), 1.0)
        yield from acquire(self._files.lock_path, purpose, stack, gives_up=gives_up, patience=patience)
        return None

    def offer(self, winner: Winner, trials: Iterable[Trial] = ()) -> Winner:
        """The winner that all ranks launch: this one, unless another rank's came first.

        If the host had trouble with any of its search's `trials`, no rank stores it.
        """
        if not self._name:
            return winner
        own = f"{'use' if any(each.had_host_trouble for each in trials) else 'keep'} {winner.to_file()}"
        while self._swap("", own) not in (None, own):
            if self._seen.startswith("rank"):
                self._swap(self._seen, own)
            elif (theirs := self._take_winner(but_for=winner.rejected)) is not None:
                return winner if theirs.identity == winner.identity else theirs
        return winner

    def try_take(self) -> bool:
        """Says whether the wait is over: there is a winner, or this rank has the claim, or it is alone."""
        while self._swap("", "") is not None:
            if self._seen.startswith("rank"):
                _process.has_waited = True
                return False
            if self._seen:
                self._winner = self._take_winner()
                if self._winner is not None:
                    break
            elif time.monotonic() < self._not_before:
                return False
            elif self._try_claim():
                break
        return True

    def state(self) -> str | None:
        return self._seen or None

    def take_away(self, state: str) -> None:
        self._swap(state, "")

    def _swap(self, expected: str, wanted: str) -> str | None:
        found = _compare_set(f"{self._name}/{self._round}", expected, wanted)
        self._seen = found or ""
        return found

    def _take_winner(self, but_for: Collection[str] = ()) -> Winner | None:
        """The winner that was last seen, if this rank can use it. If it cannot, the next entry is due."""
        kind, _, record = self._seen.partition(" ")
        winner = Winner.from_json(json.loads(record))
        if config_key(winner.config) in but_for or not self._accepts(winner):
            self._release()
            self._round += 1
            self._seen = ""
            return None
        stored = self._files.winners(winner.space, winner.search)
        if kind == "keep" and all(each.identity != winner.identity for each in stored):
            self._files.publish(winner, replace=self._replaces or not any(map(self._accepts, stored)))
        return winner

    def _try_claim(self) -> bool:
        prepare, self._before_claim = self._before_claim, None
        if prepare is not None:
            prepare()
        claim = self._new_claim()
        if self._swap("", claim) != claim:
            return False
        self._claim = claim
        _process.has_claimed = True
        HEARTBEAT.add(self._beat)
        return True

    def _new_claim(self) -> str:
        group = _group()
        return f"rank {group and group.rank()}: {uuid.uuid4().hex}"

    def _beat(self) -> None:
        self._change_claim(self._new_claim())

    def _release(self) -> None:
        HEARTBEAT.remove(self._beat)
        self._change_claim("")

    def _change_claim(self, claim: str) -> None:
        with self._changing:
            if self._claim:
                found = _compare_set(f"{self._name}/{self._round}", self._claim, claim)
                self._claim = claim if found == claim else ""
