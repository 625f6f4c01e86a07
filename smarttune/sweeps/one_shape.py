"""Tuning one shape of a sweep: in this process, or in a new one once a shape has ruined the CUDA context."""

import contextlib
import pickle
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from triton.runtime import Autotuner

from smarttune.api.checking import NoCurrentWinner
from smarttune.api.decorator import FunctionTuner
from smarttune.api.install import reaching_every_tuner
from smarttune.api.optimize import optimize_in_sweep
from smarttune.bench.machine import current_device, on_device
from smarttune.core.backend import Role, Task
from smarttune.core.errors import InputError, SettingError, TuningError, describe
from smarttune.core.host import Environment
from smarttune.core.modes import CHECK, RUNNING_SWEEPS, Sweep, own_sweep, read_mode, sweeping
from smarttune.dispatch.deferring import SweepGroup
from smarttune.engine.events import GUESSES, Decision, Listener
from smarttune.engine.session import SESSION
from smarttune.sweeps.columns import DEVICE, Columns, Shape
from smarttune.sweeps.result import OWN_PHASE, Missing, Row, TunedKernel
from smarttune.triton_compat.compile_worker import unpack
from smarttune.triton_compat.shipping import pack

_NOTHING_TUNED = (
    "the function launched no autotuned kernel that has several configs, and gave neither a function that does nor a "
    "dict of optimize's arguments"
)


@dataclass(frozen=True)
class Pass:
    """What all shapes of one pass over a table have in common."""

    effort: str
    # Nothing is timed or stored, and each row lists its keys that have no current winner.
    only_checks: bool = False
    # Whether the sweep has `max_configs`, and whether its winners are final, so that their launches are recorded.
    is_limited: bool = False
    records: bool = True


class Entry(NamedTuple):
    """A shape with its place in the table. `only` has the keys to search again, each with the configs that may win."""

    place: int
    shape: Shape
    only: Mapping[Hashable, frozenset[str]] = {}


class StartedShape:
    """A shape whose function has been called. Its searches may still be running in the group."""

    def __init__(
        self,
        function: Callable[..., Any],
        entry: Entry,
        device: int,
        how: Pass,
        group: SweepGroup | None = None,
        *,
        alone: bool = True,
    ) -> None:
        """Unless it is `alone`, other shapes are being tuned on other devices."""
        self.entry = entry
        self._how = how
        self._device = device
        self._is_alone = alone
        self._thread = threading.get_ident()
        self._tuned: list[TunedKernel] = []
        self._missing: list[Missing] = []
        self._errors: list[str] = []
        # By phase: the seconds of the searches that the function has waited for, and of those in the group.
        self._waited_for: Counter[str] = Counter()
        self._grouped: Counter[str] = Counter()
        self._sweep = Sweep(
            how.effort,
            self._is_on_its_device,
            group,
            is_limited=how.is_limited,
            only=dict(entry.only),
            records=how.records,
        )
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(SESSION.listening(self._listener()))
        began = time.perf_counter() - (group.waited if group else 0.0)
        try:
            self._call(function)
        except BaseException:
            self.close()
            raise
        self._own_seconds = time.perf_counter() - (group.waited if group else 0.0) - began

    @property
    def has_ended(self) -> bool:
        return all(search.job.done() for search in self._sweep.searches)

    def close(self) -> None:
        self._listening.close()

    def row(self) -> Row:
        """Its result. This comes last, and ends the shape."""
        self.close()
        searches = self._sweep.searches
        for search in searches:
            with self._noting_errors():
                search.job.result()
        # Searches that have run together divide that time among them.
        share = sum(search.seconds for search in searches) / (self._grouped.total() or 1.0)
        breakdown = Counter({phase: share * seconds for phase, seconds in self._grouped.items()})
        breakdown.update({**self._waited_for, OWN_PHASE: self._own_seconds - self._waited_for.total()})
        error = next(iter(self._errors), None if self._tuned or self._missing else _NOTHING_TUNED)
        where = self._device_name if torch.cuda.is_available() else f"interpreter {self._device}"
        return Row(self.entry.shape, tuple(self._tuned), error, where, dict(breakdown), tuple(self._missing))

    @property
    def _device_name(self) -> str:
        return f"cuda:{self._device}" if torch.cuda.is_available() else "cpu"

    def _call(self, function: Callable[..., Any]) -> None:
        on_gpu = torch.cuda.is_available()
        with (
            self._noting_errors(),
            # A backward pass stays in this thread, which is the sweep's.
            torch.autograd.set_multithreading_enabled(False),
            sweeping(self._sweep),
            on_device(self._device),
            contextlib.suppress(NoCurrentWinner),
        ):
            _finish(
                function(**({DEVICE: self._device_name} if Columns(function).takes_device else {}) | self.entry.shape)
            )
            if on_gpu:
                torch.cuda.synchronize()
        if on_gpu:
            # Sizes keep changing, so torch would soon hold memory that the copies need.
            with contextlib.suppress(RuntimeError):
                torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except SettingError:
            raise
        except Exception as error:
            self._errors.insert(0, _explain(error))

    def _listener(self) -> Listener:
        return Listener(
            on_decision=lambda decision: self._note(decision) if self._is_ours() else None,
            on_search=lambda breakdown, _: self._note_seconds(breakdown) if self._is_ours() else None,
            on_unstored=lambda reason: self._errors.append(reason) if self._is_ours() else None,
        )

    def _is_on_its_device(self) -> bool:
        return self._is_alone or self._device == current_device()

    def _is_ours(self) -> bool:
        """A thread that the function has started has no sweep of its own, and is told by its device."""
        sweep = own_sweep()
        return sweep is self._sweep if sweep else self._sweep in RUNNING_SWEEPS and self._is_on_its_device()

    def _note_seconds(self, breakdown: Mapping[str, float]) -> None:
        is_grouped = any(search.job is SESSION.engine.current_job() for search in self._sweep.searches)
        (self._grouped if is_grouped else self._waited_for).update(breakdown)

    def _note(self, decision: Decision) -> None:
        is_checking = read_mode() == CHECK
        if decision.origin in GUESSES and not is_checking and threading.get_ident() != self._thread:
            return  # It is a serving thread's.
        if is_checking and decision.origin in ("nearest", "fallback"):
            if (missing := Missing(decision.kernel, decision.key, decision.reason)) not in self._missing:
                self._missing.append(missing)
            return
        winner = decision.winner
        searched = decision.origin == "search"
        tuned = TunedKernel(decision.kernel, decision.config, None, 0, searched, decision.notes)
        if winner is not None and decision.origin != "nearest":
            stored = winner if self._how.is_limited else None
            tuned = replace(tuned, ms=winner.ms, tried=len(winner.timings), speedup=winner.speedup, stored=stored)
        self._tuned.append(tuned)


def _finish(made: Any) -> None:
    """Act on what the user's function returned: nothing, a launch to call, or `optimize`'s arguments."""
    if isinstance(made, Mapping) and "kernel" in made:
        if isinstance(made["kernel"], Autotuner) and made.keys() <= {"kernel", "args", "grid", "kwargs"}:
            made["kernel"][made["grid"]](*made["args"], **made.get("kwargs") or {})
        elif isinstance(made["kernel"], FunctionTuner) and made.keys() <= {"kernel", "args", "kwargs"}:
            made["kernel"](*made["args"], **made.get("kwargs") or {})
        else:
            optimize_in_sweep(**made)
    elif callable(made):
        made()


def _explain(error: Exception) -> str:
    if isinstance(error, TuningError):
        return str(error)
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__]
    return describe(error) + "".join(f"\nat {frame.filename}:{frame.lineno}" for frame in frames[:1])


def is_ruined(device: int) -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def in_another_process(function: Callable[..., Any], device: int, how: Pass) -> Iterator[Callable[[Entry], Row]]:
    """Gives the function that tunes a shape in another process, which is replaced whenever it is ruined too."""
    role = Role(f"sweep (device {device})", Task(int), holds_device=True)

    def tune(entry: Entry) -> Row:
        shape = entry.shape
        try:
            packed = pack(function, "make_launch"), pack(entry, "a shape")
        except InputError as error:
            return Row(shape, error=f"an earlier shape has ruined the CUDA context, and {error}")
        task = Task(_tune, (*packed, device, Environment.capture(), how))
        done = SESSION.engine.run_task(role, task)
        if done.answer is None:
            return Row(shape, error=done.crash)
        row: Row = done.answer[0]
        if done.answer[1]:
            SESSION.pool.retire(role)
        return replace(row, shape=shape)

    try:
        yield tune
    finally:
        SESSION.pool.retire(role)


def _tune(function: bytes, entry: bytes, device: int, environment: Environment, how: Pass) -> tuple[Row, bool]:
    environment.apply()
    with reaching_every_tuner(only_checks=how.only_checks):
        row = StartedShape(unpack(function), pickle.loads(entry), device, how).row()
    return replace(row, shape={}), is_ruined(device)
