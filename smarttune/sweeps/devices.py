"""A sweep on this machine. Each GPU has a thread and a timing worker, and all share the compile workers."""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

from smarttune.api.install import reaching_every_tuner
from smarttune.core.threads import in_thread
from smarttune.dispatch.deferring import SweepGroup
from smarttune.dispatch.recording import recording
from smarttune.engine.session import SESSION
from smarttune.sweeps import one_shape
from smarttune.sweeps.one_shape import Entry, Pass, StartedShape
from smarttune.sweeps.result import Row


class Lane:
    """The shapes of one device. Their functions are called one after another, and their searches run together."""

    def __init__(
        self,
        function: Callable[..., Any],
        device: int,
        how: Pass,
        on_done: Callable[[int, Row], None],
        planners: dict[Hashable, Any] | None,
        *,
        alone: bool = True,
    ) -> None:
        """Without `planners`, each search ends before its launch. Unless it is `alone`, there are other devices."""
        self._function = function
        self._device = device
        self._how = how
        self._on_done = on_done
        self._planners = planners
        self._is_alone = alone
        self._started: list[StartedShape] = []

    def run(self, waiting: deque[Entry]) -> None:
        """Take shapes until none is left, or one has ruined the CUDA context. Those that this cost are put back."""
        group = None if self._planners is None else SweepGroup(self._planners)
        try:
            is_ruined = bool(waiting) and one_shape.is_ruined(self._device)
            while not is_ruined and (entry := _take(waiting)) is not None:
                shape = StartedShape(self._function, entry, self._device, self._how, group, alone=self._is_alone)
                self._started.append(shape)
                is_ruined = one_shape.is_ruined(self._device)
                if not is_ruined:
                    self._report_ended()
            while group is not None and self._started and not is_ruined:
                group.wait_until(lambda: any(shape.has_ended for shape in self._started))
                self._report_ended()
        finally:
            if group is not None:
                group.cancel()
            for shape in self._started:
                shape.close()
        if self._started:
            *others, culprit = self._started
            self._on_done(culprit.entry.place, culprit.row())
            waiting.extendleft(shape.entry for shape in reversed(others))

    def run_anywhere(self, waiting: deque[Entry]) -> None:
        """`run`, and then another process for the shapes that a ruined CUDA context has left."""
        self.run(waiting)
        if waiting and one_shape.is_ruined(self._device):
            with one_shape.in_another_process(self._function, self._device, self._how) as tune:
                while (entry := _take(waiting)) is not None:
                    self._on_done(entry.place, tune(entry))

    def _report_ended(self) -> None:
        for shape in [shape for shape in self._started if shape.has_ended]:
            self._started.remove(shape)
            self._on_done(shape.entry.place, shape.row())


def _take(waiting: deque[Entry]) -> Entry | None:
    """The next shape, unless another thread has just taken the last."""
    with contextlib.suppress(IndexError):
        return waiting.popleft()
    return None


def run_on_devices(
    function: Callable[..., Any],
    entries: Sequence[Entry],
    devices: Sequence[int],
    on_done: Callable[[int, Row], None],
    how: Pass,
) -> None:
    waiting = deque(entries)
    planners: dict[Hashable, Any] | None = {} if len(entries) > 1 else None
    alone = len(devices) == 1

    def work(device: int, shapes: deque[Entry]) -> None:
        Lane(function, device, how, on_done, planners, alone=alone).run_anywhere(shapes)

    with reaching_every_tuner(only_checks=how.only_checks), contextlib.ExitStack() as stack:
        stack.callback(recording().release_withheld)
        # The first shape goes alone, since a function's first call often imports modules or makes shared tensors.
        work(devices[0], waiting if alone or not waiting else deque([waiting.popleft()]))
        lanes = []
        try:
            lanes += [in_thread(work, device, waiting) for device in devices if waiting]
            for lane in wait(lanes, return_when=FIRST_EXCEPTION).done:
                lane.result()
        except BaseException:
            waiting.clear()
            while wait(lanes, 0.05).not_done:
                SESSION.engine.interrupt()
            raise
