"""Tuning one shape of a sweep: in this process, or in a new one once a shape has ruined the CUDA context."""

import contextlib
import pickle
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from triton.runtime import Autotuner

from smarttune.api.checking import NoCurrentWinner
from smarttune.api.decorator import FunctionTuner
from smarttune.api.install import reaching_every_tuner
from smarttune.api.optimize import optimize
from smarttune.bench.machine import current_device, on_device
from smarttune.core.backend import Role, Task
from smarttune.core.errors import InputError, SettingError, TuningError, describe
from smarttune.core.host import Environment
from smarttune.core.modes import CHECK, Sweep, read_mode, sweeping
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


class _Recorder:
    """The record of what is tuned for one shape.

    It tells shapes apart by device and not by thread, since the function may launch from threads of its own.
    """

    def __init__(self, device: int | None) -> None:
        """With None, all devices count."""
        self._device = device
        self._thread = threading.get_ident()
        self.tuned: list[TunedKernel] = []
        self.missing: list[Missing] = []
        self.seconds: Counter[str] = Counter()
        # Why some winners are not in the store.
        self.errors: list[str] = []

    def listener(self) -> Listener:
        return Listener(
            on_decision=lambda decision: self._note(decision) if self.is_ours() else None,
            on_search=lambda breakdown, _: self.seconds.update(breakdown) if self.is_ours() else None,
            on_unstored=lambda reason: self.errors.append(reason) if self.is_ours() else None,
        )

    def is_ours(self) -> bool:
        return self._device is None or self._device == current_device()

    def _note(self, decision: Decision) -> None:
        is_checking = read_mode() == CHECK
        if decision.origin in GUESSES and not is_checking and threading.get_ident() != self._thread:
            return  # It is a serving thread's.
        if is_checking and decision.origin in ("nearest", "fallback"):
            if (missing := Missing(decision.kernel, decision.key, decision.reason)) not in self.missing:
                self.missing.append(missing)
            return
        winner = decision.winner
        searched = decision.origin == "search"
        tuned = TunedKernel(decision.kernel, decision.config, None, 0, searched, decision.notes)
        if winner is not None and decision.origin != "nearest":
            tuned = replace(tuned, ms=winner.ms, tried=len(winner.timings), speedup=winner.speedup)
        self.tuned.append(tuned)


def tune_shape(function: Callable[..., Any], shape: Shape, device: int, effort: str, *, alone: bool) -> Row:
    """Unless it is `alone`, other shapes are being tuned on other devices."""
    on_gpu = torch.cuda.is_available()
    began = time.perf_counter()
    error = None
    recorder = _Recorder(None if alone else device)
    name = f"cuda:{device}" if on_gpu else "cpu"
    with SESSION.listening(recorder.listener()):
        try:
            # A backward pass stays in this thread, which is the sweep's.
            in_this_thread = torch.autograd.set_multithreading_enabled(False)
            with (
                in_this_thread,
                sweeping(Sweep(effort, recorder.is_ours)),
                on_device(device),
                contextlib.suppress(NoCurrentWinner),
            ):
                _finish(function(**({DEVICE: name} if Columns(function).takes_device else {}) | shape))
                if on_gpu:
                    torch.cuda.synchronize()
        except SettingError:
            raise
        except Exception as caught:
            error = _explain(caught)
    if on_gpu:
        # Sizes keep changing, so torch would soon hold memory that the copies need.
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()
    breakdown = {**recorder.seconds, OWN_PHASE: time.perf_counter() - began - sum(recorder.seconds.values())}
    error = (
        error or next(iter(recorder.errors), None) or (None if recorder.tuned or recorder.missing else _NOTHING_TUNED)
    )
    where = name if on_gpu else f"interpreter {device}"
    return Row(shape, tuple(recorder.tuned), error, where, breakdown, tuple(recorder.missing))


def _finish(made: Any) -> None:
    """Act on what the user's function returned: nothing, a launch to call, or `optimize`'s arguments."""
    if isinstance(made, Mapping) and "kernel" in made:
        if isinstance(made["kernel"], Autotuner) and made.keys() <= {"kernel", "args", "grid", "kwargs"}:
            made["kernel"][made["grid"]](*made["args"], **made.get("kwargs") or {})
        elif isinstance(made["kernel"], FunctionTuner) and made.keys() <= {"kernel", "args", "kwargs"}:
            made["kernel"](*made["args"], **made.get("kwargs") or {})
        else:
            optimize(**made)
    elif callable(made):
        made()


def _explain(error: Exception) -> str:
    if isinstance(error, TuningError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[1:]
    return describe(error) + "".join(f"\nat {frame.filename}:{frame.lineno}" for frame in frames[:1])


def is_ruined(device: int) -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def in_another_process(function: Callable[..., Any], device: int, effort: str) -> Iterator[Callable[[Shape], Row]]:
    """Gives the function that tunes a shape in another process, which is replaced whenever it is ruined too."""
    role = Role(f"sweep (device {device})", Task(int), holds_device=True)

    def tune(shape: Shape) -> Row:
        try:
            packed = pack(function, "make_launch"), pack(shape, "a shape")
        except InputError as error:
            return Row(shape, error=f"an earlier shape has ruined the CUDA context, and {error}")
        task = Task(_tune, (*packed, device, Environment.capture(), effort, read_mode() == CHECK))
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


def _tune(
    function: bytes, shape: bytes, device: int, environment: Environment, effort: str, only_checks: bool
) -> tuple[Row, bool]:
    environment.apply()
    with reaching_every_tuner(only_checks=only_checks):
        row = tune_shape(unpack(function), pickle.loads(shape), device, effort, alone=True)
    return replace(row, shape={}), is_ruined(device)
