"""One search of a Triton kernel, from its checked input to its result. `optimize` and the decorator both end here."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from smarttune.backends.triton import private
from smarttune.backends.triton.backend import TritonBackend
from smarttune.backends.triton.call import Call
from smarttune.backends.triton.compile_worker import COMPILER
from smarttune.backends.triton.identity import identify
from smarttune.backends.triton.machine import Machine
from smarttune.backends.triton.tensors import Layout
from smarttune.candidates import Candidates
from smarttune.core.imports import import_apart
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.pipeline.pool import POOL
from smarttune.result import NoValidConfigError, Result
from smarttune.search.space import ABSENT

if TYPE_CHECKING:
    from smarttune.search.driven import Driver

_thread = threading.local()


def is_searching() -> bool:
    """Whether this thread is inside a search, as a hook or a timer is."""
    return getattr(_thread, "searching", False)


class Job:
    """Making one checks the input, and starts nothing."""

    def __init__(
        self,
        call: Call,
        candidates: Candidates,
        settings: Settings,
        expected: Any = None,
        sampler: Any = None,
        storage: Any = None,
    ) -> None:
        self._call, self._candidates, self._settings = call, candidates, settings
        self._sampler, self._storage = sampler, storage
        layout, axes = Layout(call.given), candidates.space.axes
        self._machine = machine = Machine.of(layout.device)
        values = {axis.name: [value for value in axis.values if value is not ABSENT] for axis in axes}
        always = [axis.name for axis in axes if len(values[axis.name]) == len(axis)]
        call.check_space(values, always, private.option_names(machine.target))
        pre_hooks = {key: config.pre_hook for key, config in candidates.listed.items()}
        self.backend = TritonBackend(call, layout, machine, pre_hooks, call.check_expected(expected), settings.timer)
        self.subject = identify(call, layout, machine.name, settings.timer)

    def run(
        self,
        began: float,
        *,
        resume: bool = True,
        driver: "Driver | None" = None,
        judge: Callable[[list[Trial]], list[Trial]] | None = None,
    ) -> tuple[Result, Trial]:
        """The result and the winning trial. `began` is on `time.perf_counter`'s clock."""
        backend, space, settings, machine = self.backend, self._candidates.space, self._settings, self._machine
        was_searching, _thread.searching = is_searching(), True
        try:
            with POOL.lock, backend.session(POOL.scratch_folder):
                backend.check([space.config(point) for point in space.examples])
                # A process that tunes a second kernel will tune more, so all workers start while this one compiles.
                count = settings.workers if POOL.has_workers() else min(settings.workers, space.size)
                with POOL.lease(COMPILER, count, backend.timing_role(), began) as leased:
                    # Imported only now, while the workers start.
                    import_apart("smarttune.study_run")
                    from smarttune.study_run import run_study

                    parts = self.subject, space, backend, leased, settings, backend.grid_of
                    outcome = run_study(*parts, self._sampler, self._storage, resume=resume, driver=driver, judge=judge)
                    if machine.is_crowded():
                        leased.timer.kill()
        finally:
            _thread.searching = was_searching
        winner, listed = outcome.winner, self._candidates.listed
        if winner is None or winner.final_ms is None or outcome.study is None:
            raise NoValidConfigError(self._call.name, outcome.trials)
        outcome.stopwatch.charge("setup")
        result = Result(
            best_config=listed[winner.key] if listed else self._call.triton_config(winner.config),
            best_ms=winner.final_ms,
            trials=outcome.trials,
            breakdown=outcome.stopwatch.seconds,
            study=outcome.study,
            device=machine.name,
            is_gpu_timing=machine.gpu is not None,
            _kernel=self._call.name,
            _timeline=outcome.timeline,
        )
        return result, winner
