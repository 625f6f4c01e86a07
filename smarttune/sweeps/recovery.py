"""Tuning shapes in a new process, once one has ruined the caller's CUDA context: no call works after such a fault."""

import contextlib
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from smarttune.core.backend import Role, Task
from smarttune.core.environment import Environment
from smarttune.core.errors import InputError
from smarttune.session.session import SESSION
from smarttune.sweeps.columns import Shape
from smarttune.sweeps.one_shape import reaching_every_tuner, tune_shape
from smarttune.sweeps.result import Row
from smarttune.triton_compat.compile_worker import COMPILER, unpack
from smarttune.triton_compat.packing import pack


def is_ruined(device: int) -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def stand_in(function: Callable[..., Any], device: int) -> Iterator[Callable[[Shape], Row]]:
    """Gives the function that tunes a shape in another process, which is replaced whenever it is ruined too."""
    role = Role(f"sweep (device {device})", Task(int), holds_device=True)
    with SESSION.pool.lease(COMPILER, 0, role, time.perf_counter(), role.name) as lease:

        def tune(shape: Shape) -> Row:
            try:
                packed = pack(function, "make_launch"), pack(shape, "a shape")
            except InputError as error:
                return Row(shape, error=f"an earlier shape has ruined the CUDA context, and {error}")
            done = lease.run(lease.timer, Task(_tune, (*packed, device, Environment.capture())))
            if done.answer is None:
                return Row(shape, error=done.crash)
            if done.answer[1]:
                lease.timer.kill()
            row: Row = done.answer[0]
            return replace(row, shape=shape)

        yield tune
        lease.timer.kill()


def _tune(function: bytes, shape: bytes, device: int, environment: Environment) -> tuple[Row, bool]:
    environment.apply()
    with reaching_every_tuner():
        row = tune_shape(unpack(function), pickle.loads(shape), device, alone=True)
    return replace(row, shape={}), is_ruined(device)
