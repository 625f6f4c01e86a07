"""Running several searches in one thread.

A search is a generator that yields whenever it has to wait. It runs in the thread that submitted it, because a user's
grid, hooks and timer may depend on that thread's device, stream, grad mode and locks.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Generic

from smarttune.core.errors import TuningError, describe
from smarttune.workers.interface import Steps, T
from smarttune.workers.priority import give_way

# How often a search looks again at something that does not wake it, such as the end of another search.
POLL_SECONDS = 0.05
Context = Callable[[], contextlib.AbstractContextManager[None]]


class SearchFuture(Generic[T]):
    """A submitted search. It advances whenever its thread waits for the result of any search."""

    def __init__(self, stepper: "Stepper", steps: Steps[T], context: Context) -> None:
        self._stepper = stepper
        self._steps = steps
        self._context = context
        self._outcome: list[T] | BaseException | None = None
        self.has_waited = False

    def done(self) -> bool:
        return self._outcome is not None

    def result(self) -> T:
        """Run this thread's searches until this one has ended. Raises what the search raised."""
        self._stepper.run_until(self)
        if isinstance(self._outcome, list):
            return self._outcome[0]
        raise self._take_error()

    def cancel(self) -> None:
        """End the search, and give its workers back. Its finished trials are stored."""
        if not self.done():
            self._outcome = CancelledError()
            with self._context():
                self._steps.close()

    def step(self) -> float:
        """Advance until the search has to wait. Gives the most seconds until its next step."""
        try:
            with self._context():
                seconds = next(self._steps)
        except StopIteration as end:
            self._outcome = [end.value]
        except Exception as error:
            self._outcome = error
            self._steps.close()
        else:
            self.has_waited = True
            return seconds
        return 0.0

    def _take_error(self) -> BaseException:
        """An error's traceback leads back to this future. Keeping it would keep the caller's tensors alive."""
        error = self._outcome
        assert isinstance(error, BaseException)
        self._outcome = TuningError(f"the search has failed: {describe(error)}")
        return error


class Stepper(threading.local):
    """Each thread's unfinished searches, and the loop that steps them in turns."""

    def __init__(self, sleep: Callable[[float], None]) -> None:
        self._sleep = sleep
        self._futures: list[SearchFuture[Any]] = []
        # The searches that are in the middle of a step. There are two while a policy waits for its measurements.
        self.stack: list[SearchFuture[Any]] = []

    def start(self, steps: Steps[T], context: Context = contextlib.nullcontext) -> SearchFuture[T]:
        """Take the first step at once. `context` is entered around each step."""
        future = SearchFuture(self, steps, context)
        self._step(future)
        self._futures.append(future)
        return future

    def run_until(self, wanted: SearchFuture[Any]) -> None:
        try:
            while not wanted.done():
                waits = [self._step(each) for each in list(self._futures) if not (each.done() or each in self.stack)]
                if not wanted.done():
                    self._sleep(min(waits, default=POLL_SECONDS))
        except BaseException:
            # Ctrl-C is meant for all of this thread's searches.
            with contextlib.ExitStack() as cancelling:
                for future in set(self._futures) - set(self.stack):
                    cancelling.callback(future.cancel)
            raise
        finally:
            self._futures = [each for each in self._futures if not each.done()]

    def _step(self, future: SearchFuture[Any]) -> float:
        give_way()
        self.stack.append(future)
        try:
            return future.step()
        finally:
            self.stack.pop()
