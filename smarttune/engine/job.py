"""A job is one piece of the engine's work, such as a search. It is a generator that yields whenever it has to wait."""

import contextlib
import enum
import math
import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from smarttune.core.errors import TuningError, describe

T = TypeVar("T")
# Work that never blocks. It yields the most seconds for which it may be left alone, and is resumed sooner on news.
Steps = Generator[float, None, T]
Context = Callable[[], contextlib.AbstractContextManager[object]]
# How often a job looks again at something that does not wake it, such as the end of another job.
POLL_SECONDS = 0.05


class Priority(enum.IntEnum):
    """Who waits for a job. The lower number gets the workers and the GPU first."""

    # A caller waits for its end.
    BLOCKING = 0
    # A caller waits for its first usable config, after which it goes on in the background.
    FIRST_CONFIG = 1
    # It compiles what a caller will soon wait for.
    AHEAD = 2
    # A sweep has gone on to later shapes, and waits for it only at its end.
    SWEEP = 3
    BACKGROUND = 4


class Loop(Protocol):
    """What a job needs of the engine."""

    lock: "threading.RLock"

    def now(self) -> float: ...

    def run_until(self, is_over: Callable[[], bool]) -> None: ...


@dataclass(eq=False)
class _Frame:
    """A generator, and what has become of it."""

    steps: Steps[Any]
    is_running: bool = False
    has_ended: bool = False
    value: Any = None
    error: BaseException | None = None

    def result(self) -> Any:
        if self.error is None:
            return self.value
        raise self._take_error(self.error)

    def _take_error(self, error: BaseException) -> BaseException:
        """An error's traceback leads back to this frame. Keeping it would keep the caller's tensors alive."""
        self.error = TuningError(f"the search has failed: {describe(error)}")
        return error


class Job(Generic[T]):
    """A job and its future result. One thread steps it, whenever that thread runs the engine's loop."""

    def __init__(
        self,
        loop: Loop,
        work: Callable[["Job[T]"], Steps[T]],
        priority: Priority,
        news: threading.Event,
        on_end: Callable[[], None] | None,
    ) -> None:
        """`news` wakes the job's thread. That thread calls `on_end`, even if the job is cancelled before it starts."""
        self.priority = priority
        self.news = news
        # When its clock read zero, and when it is next due. Both are on the engine's clock.
        self.began = self.due = loop.now()
        # Whether it has reached the part in which the user's hooks and grids may run.
        self.is_searching = False
        # Whether it must not begin a turn on the GPU, since its thread is about to go back to the user's code.
        self.is_paused = False
        self._loop = loop
        self._on_end = on_end
        self._stop: type[BaseException] | None = None
        # There is a second one while a plain function, such as a user's policy, waits inside the job.
        self._frames = [_Frame(work(self))]

    def done(self) -> bool:
        return self._frames[0].has_ended

    def result(self) -> T:
        """Run this thread's jobs until this one has ended. Raises what the job raised."""
        self._loop.run_until(self.done)
        value: T = self._frames[0].result()
        return value

    def cancel(self, error: type[BaseException] = CancelledError) -> None:
        """Have the job end with this error in place of its next step. Any thread may ask for that."""
        self._stop = error
        self.wake()

    def now(self) -> float:
        """The seconds since the job began, less those for which it had to rest."""
        return self._loop.now() - self.began

    def wait(self, until: float) -> Steps[None]:
        """Pause until there is news for the job, or `now()` reaches `until`."""
        # A hair longer, so that rounding cannot leave a simulated clock just short of that time.
        yield max(until - self.now(), 0.0) + 1e-9

    def wake(self) -> None:
        with self._loop.lock:
            self.due = min(self.due, self._loop.now())
        self.news.set()

    def finish(self, steps: Steps[None]) -> None:
        """Run further steps to their end, for a plain function that the job has called. Other jobs go on meanwhile."""
        frame = _Frame(steps)
        self._frames.append(frame)
        self.wake()
        try:
            self._loop.run_until(lambda: frame.has_ended)
        finally:
            self._frames.pop()
        frame.result()

    @property
    def can_step(self) -> bool:
        return not (self._frames[-1].is_running or self._frames[-1].has_ended)

    @property
    def is_cancelled(self) -> bool:
        return self._stop is not None

    def step(self) -> None:
        """Advance until the job has to wait. Only an error such as `KeyboardInterrupt` is raised here."""
        frame = self._frames[-1]
        frame.is_running = True
        self.due = math.inf
        try:
            if self._stop is not None:
                frame.steps.close()
                raise self._stop
            seconds = next(frame.steps)
        except StopIteration as end:
            frame.value = end.value
            self._end(frame)
        except Exception as error:
            frame.error = error
            self._end(frame)
        except BaseException as error:
            frame.error = CancelledError(describe(error))
            self._end(frame)
            raise
        else:
            with self._loop.lock:
                self.due = min(self.due, self._loop.now() + seconds)
        finally:
            frame.is_running = False

    def _end(self, frame: _Frame) -> None:
        frame.has_ended = True
        if self.done() and self._on_end is not None:
            on_end, self._on_end = self._on_end, None
            on_end()


def within(context: Context, steps: Steps[T], most_seconds: Callable[[], float] = lambda: math.inf) -> Steps[T]:
    """The same steps, each inside a new context. Other jobs run in the thread between two steps, and must not see it.

    No pause lasts longer than `most_seconds` says.
    """
    while True:
        with context():
            try:
                seconds = next(steps)
            except StopIteration as end:
                value: T = end.value
                return value
        try:
            yield min(seconds, most_seconds())
        except GeneratorExit:
            with context():
                steps.close()
            raise
