"""How far a background search stands back for the program that it runs behind."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

# All background searches together may keep the GPU or this process's interpreter busy for this share of the time.
TIME_SHARE = 0.1
# They may save up so many seconds while there is nothing to do, which lets a short search end without a rest.
BURST_SECONDS = 1.0
# They may use this share of the compile workers.
WORKER_SHARE = 0.5
# A key's first call has the interpreter to itself for at most so long. One that takes longer is waiting for a binary.
FIRST_CALL_SECONDS = 0.03
_thread = threading.local()


class Cancelled(BaseException):
    """The signal that ends a background search. Its finished trials are stored."""


class Allowance:
    """The seconds that background searches may still spend, as a token bucket. They are free while someone waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seconds = BURST_SECONDS
        self._counted = time.monotonic()
        self._waiters = 0
        # When the latest first call of a key began, and the event that marks its end.
        self._first_call = -math.inf, threading.Event()

    @property
    def is_lifted(self) -> bool:
        return self._waiters > 0

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        with self._lock:
            self._waiters += 1
        try:
            yield
        finally:
            with self._lock:
                self._waiters -= 1

    @contextlib.contextmanager
    def caller_first(self) -> Iterator[None]:
        """Meanwhile searches stop at their next `give_way`. One that computes would halve the caller's speed."""
        _, ended = self._first_call = time.monotonic(), threading.Event()
        try:
            yield
        finally:
            ended.set()

    def wait_for_caller(self) -> None:
        began, ended = self._first_call
        if not self.is_lifted and (seconds := began + FIRST_CALL_SECONDS - time.monotonic()) > 0:
            ended.wait(seconds)

    def spend(self, seconds: float) -> None:
        with self._lock:
            now = time.monotonic()
            saved = min(self._seconds + TIME_SHARE * (now - self._counted), BURST_SECONDS)
            self._seconds = max(saved, 0.0) if self.is_lifted else saved - seconds
            self._counted = now

    def rest_seconds(self) -> float:
        """How long it takes until nothing is owed."""
        self.spend(0.0)
        return max(-self._seconds / TIME_SHARE, 0.0)


class Priority:
    """The standing of one background search, which has a thread of its own. A blocking search has none."""

    def __init__(self, allowance: Allowance, *, is_awaited: bool) -> None:
        # The number of compile workers is that of the search's settings.
        self.allowance = allowance
        self.workers = 1
        # While a caller waits for its first usable config, it goes ahead of the other background searches.
        self.is_awaited = is_awaited
        self.is_cancelled = False
        self.was_awaited = is_awaited
        # Whether other searches wait for its results. It then gets a larger share of the workers.
        self.has_followers = False
        self._thread_seconds = 0.0

    @property
    def most_workers(self) -> int:
        """How many compile workers all background searches may have together."""
        return self.workers if self.allowance.is_lifted else max(int(self.workers * WORKER_SHARE), 1)

    def charge(self, gpu_seconds: float = 0.0) -> None:
        """Pay for the GPU, and for what the search's thread has computed since the last call."""
        before = self._thread_seconds
        self.waive()
        self.allowance.spend(gpu_seconds + self._thread_seconds - before)

    def waive(self) -> None:
        """What the search has done since the last call is free."""
        self._thread_seconds = time.thread_time()

    def own_this_thread(self) -> None:
        _thread.priority = self

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise Cancelled


def give_way() -> None:
    """A search calls this every few milliseconds, with no lock held. In the background, a new key's call goes first."""
    priority: Priority | None = getattr(_thread, "priority", None)
    if priority is not None and not priority.is_awaited:
        priority.allowance.wait_for_caller()
