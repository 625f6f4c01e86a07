"""Tuning one shape: running the user's function, and noting what it has tuned."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from triton.runtime import Autotuner

from smarttune.api.install import install, is_installed
from smarttune.api.optimize import optimize
from smarttune.bench.machine import on_device
from smarttune.core.errors import SettingError, TuningError, describe
from smarttune.session.events import watching
from smarttune.sweeps.columns import DEVICE, Columns, Shape
from smarttune.sweeps.result import OWN_PHASE, Row

_NOTHING_TUNED = (
    "the function launched no autotuned kernel that has several configs, and gave neither a function that does nor a "
    "dict of optimize's arguments"
)


@contextlib.contextmanager
def reaching_every_tuner() -> Iterator[None]:
    """Kernels under `triton.autotune` are tuned too, for a program that runs with `smarttune.install`."""
    with contextlib.nullcontext() if is_installed() else install():
        yield


def tune_shape(function: Callable[..., Any], shape: Shape, device: int, *, alone: bool) -> Row:
    """Unless it is `alone`, other shapes are being tuned on other devices."""
    on_gpu, began, error = torch.cuda.is_available(), time.perf_counter(), None
    name = f"cuda:{device}" if on_gpu else "cpu"
    with watching(None if alone else device) as watch:
        try:
            with on_device(device):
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
    breakdown = {**watch.seconds, OWN_PHASE: time.perf_counter() - began - sum(watch.seconds.values())}
    error = error or watch.error or (None if watch.tuned else _NOTHING_TUNED)
    return Row(shape, tuple(watch.tuned), error, name if on_gpu else f"interpreter {device}", breakdown)


def _finish(made: Any) -> None:
    """The function has launched its kernels, or it gives the launch, or `optimize`'s arguments."""
    if isinstance(made, Mapping) and "kernel" in made:
        if isinstance(made["kernel"], Autotuner) and made.keys() <= {"kernel", "args", "grid", "kwargs"}:
            made["kernel"][made["grid"]](*made["args"], **made.get("kwargs") or {})
        else:
            optimize(**made)
    elif callable(made):
        made()


def _explain(error: Exception) -> str:
    if isinstance(error, TuningError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[1:]
    return describe(error) + "".join(f"\nat {frame.filename}:{frame.lineno}" for frame in frames[:1])
