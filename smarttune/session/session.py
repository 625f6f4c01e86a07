"""One search, from its checked input to its result. `optimize`, `choose` and the decorator all end here."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from smarttune.bench.machine import Machine
from smarttune.bench.output_rules import OutputRules
from smarttune.bench.tensors import Layout
from smarttune.core.backend import CompiledConfig
from smarttune.core.checks import Checks
from smarttune.core.config import Config
from smarttune.core.errors import EmptyLaunch
from smarttune.core.keys import StudyKey
from smarttune.core.libraries import import_in_thread
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.search.space import ABSENT, Space
from smarttune.session.events import note_time
from smarttune.session.result import NoValidConfigError, Result
from smarttune.triton_compat.compile_worker import COMPILER
from smarttune.triton_compat.compiler import option_names
from smarttune.tunables.call import Call
from smarttune.tunables.config_set import ConfigSet
from smarttune.tunables.identity import identify
from smarttune.tunables.kernel import KernelTunable
from smarttune.tunables.on_device import DeviceTunable
from smarttune.workers.lease import Lease
from smarttune.workers.pool import POOL

if TYPE_CHECKING:
    from smarttune.search.compile_model import Prior
    from smarttune.search.policy_search import PolicyFunction

# So many configs are tried for one that can be launched, before the call itself is blamed.
MOST_CHECKED = 128
_thread = threading.local()


def is_searching() -> bool:
    """Whether this thread is inside a search, as a hook or a timer is."""
    return getattr(_thread, "searching", False)


def check_call(backend: DeviceTunable, space: Space) -> None:
    points = itertools.islice(itertools.chain(space.examples, space.points or ()), MOST_CHECKED)
    backend.check(map(space.config, points))


@contextlib.contextmanager
def workers_for(
    backend: DeviceTunable, space: Space, settings: Settings, began: float, *, needs_work: bool = False
) -> Iterator[Lease]:
    """With `needs_work`, an empty grid raises `EmptyLaunch`."""
    was_searching, _thread.searching = is_searching(), True
    # Without overlap, searches on other GPUs must not compile meanwhile either.
    alone = contextlib.nullcontext() if settings.overlap else POOL.turn("the cores")
    try:
        with POOL.turn(backend.machine.place), alone, backend.session(POOL.scratch_folder):
            check_call(backend, space)
            if needs_work and backend.launches_nothing:
                raise EmptyLaunch
            # A process that tunes a second kernel will tune more, so all workers start while this one compiles.
            count = settings.workers if POOL.has_workers() else min(settings.workers, space.size)
            with POOL.lease(COMPILER, count, backend.timing_role(), began) as leased:
                # Imported only now, while the workers start.
                import_in_thread("smarttune.session.search_run")
                yield leased
                if backend.machine.is_crowded():
                    leased.timer.kill()
    finally:
        _thread.searching = was_searching


@dataclass
class Job:
    """Making one checks the input, and starts nothing."""

    backend: DeviceTunable
    study_key: StudyKey
    config_set: ConfigSet
    settings: Settings
    sampler: Any = None
    storage: Any = None
    # For another compiler than Triton's: what it costs, and what its cache holds.
    prior: "Prior | None" = None
    is_compiled: Callable[[Config], bool] | None = None
    # The winner with its binary, once there is one.
    champion: CompiledConfig | None = None

    @classmethod
    def of_call(
        cls, call: Call, config_set: ConfigSet, settings: Settings, expected: Any = None, checks: Checks | None = None
    ) -> "Job":
        layout = Layout(call.given)
        return cls.in_layout(
            call, config_set, settings, layout, OutputRules.read(call.given, expected, checks or Checks())
        )

    @classmethod
    def in_layout(
        cls, call: Call, config_set: ConfigSet, settings: Settings, layout: Layout, rules: OutputRules
    ) -> "Job":
        machine = Machine.of(layout.device)
        config_set = config_set.for_target(machine.target, call.name, call.parameters)
        axes = config_set.space.axes
        values = {axis.name: [value for value in axis.values if value is not ABSENT] for axis in axes}
        always = [axis.name for axis in axes if len(values[axis.name]) == len(axis)]
        call.check_space(values, always, option_names(machine.target), is_list=bool(config_set.listed))
        pre_hooks = {key: config.pre_hook for key, config in config_set.listed.items()}
        backend = KernelTunable(call, layout, machine, pre_hooks, rules, settings.timer)
        return cls(backend, identify(call, layout, machine.name, settings.timer), config_set, settings)

    def run(
        self,
        began: float,
        *,
        resume: bool = True,
        driver: "PolicyFunction | None" = None,
        judge: Callable[[list[Trial]], list[Trial]] | None = None,
        rival_ms: float | None = None,
        needs_work: bool = False,
    ) -> tuple[Result, Trial]:
        """The result and the winning trial. `began` is on `time.perf_counter`'s clock."""
        backend, space, machine = self.backend, self.config_set.space, self.backend.machine
        with workers_for(backend, space, self.settings, began, needs_work=needs_work) as leased:
            from smarttune.session.search_run import Costs, run_study

            costs = Costs(
                self.prior, self.is_compiled, rival_ms, machine.target.most_registers, bool(backend.rules.expected)
            )
            parts = self.study_key, space, backend, leased, self.settings, backend, self.sampler, self.storage
            outcome = run_study(*parts, resume=resume, driver=driver, judge=judge, costs=costs)
        outcome.stopwatch.charge("setup")
        note_time(outcome.stopwatch.seconds)
        winner, listed, self.champion = outcome.winner, self.config_set.listed, outcome.champion
        if winner is None or winner.final_ms is None or outcome.study is None:
            raise NoValidConfigError(backend.name, outcome.trials, outcome.stopwatch.seconds)
        result = Result(
            best_config=listed[winner.key] if listed else backend.as_users_config(winner.config),
            best_ms=winner.final_ms,
            trials=outcome.trials,
            breakdown=outcome.stopwatch.seconds,
            study=outcome.study,
            device=self.study_key.device,
            is_gpu_timing=machine.gpu is not None,
            _kernel=backend.name,
            _timeline=outcome.timeline,
            _notes=self.config_set.notes,
        )
        return result, winner
