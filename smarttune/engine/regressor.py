"""The worker that fits the compile-time models.

Importing scikit-learn holds the interpreter for over a second, so the caller's process never does.
"""

import importlib
from collections.abc import Callable

from smarttune.core.backend import Role, Task
from smarttune.core.errors import LOGGER
from smarttune.search.compile_model import Correction, Regression
from smarttune.workers.interface import Slot
from smarttune.workers.pool import Pool

OnFit = Callable[[Correction], None]


def _import_regressor() -> None:
    importlib.import_module("sklearn.linear_model")


ROLE = Role("regressor", Task(_import_regressor))


class Regressor:
    """A queue with each model's latest regression. No search waits for a fit: it goes on with the one before."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._queued: dict[OnFit, Regression] = {}
        self._running: tuple[Slot, OnFit] | None = None
        self._is_broken = False

    def start(self) -> None:
        """Start the worker, for a search that will soon have enough compilations to learn from."""
        with self._pool.lock:
            if not self._is_broken:
                self._pool.slots(ROLE, 1)

    def fit(self, regression: Regression, on_fit: OnFit) -> None:
        with self._pool.lock:
            self._queued[on_fit] = regression

    def advance(self) -> None:
        if self._running is not None:
            slot, on_fit = self._running
            result = slot.poll()
            if result is None and slot.busy:
                return
            self._running = None
            if result is not None and result.crash is None:
                on_fit(result.answer)
            elif result is not None:
                self._is_broken = not result.started
                LOGGER.info("compile times are predicted by the prior alone: %s", result.crash)
        if self._is_broken:
            self._queued.clear()
        if self._queued and (slot := self._pool.slots(ROLE, 1)[0]).ready():
            on_fit = next(iter(self._queued))
            slot.submit(Task(self._queued.pop(on_fit).solve))
            self._running = slot, on_fit
