"""A sweep on this machine's GPUs: a thread and a timing worker for each, and one pool of compile workers."""

import contextlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

import torch

from smarttune.bench.machine import current_device
from smarttune.core.errors import InputError
from smarttune.core.settings import checked_int
from smarttune.core.threads import in_thread
from smarttune.session.session import SESSION
from smarttune.sweeps import one_shape
from smarttune.sweeps.columns import Shape
from smarttune.sweeps.every_tuner import reaching_every_tuner
from smarttune.sweeps.one_shape import tune_shape
from smarttune.sweeps.result import Row


def resolve_devices(ngpus: object) -> list[int]:
    """The indices of the GPUs. With no GPU, each index stands for an interpreter."""
    if ngpus is None:
        return [current_device()]
    if isinstance(ngpus, str) or not isinstance(ngpus, Iterable):
        devices = list(range(checked_int("ngpus", ngpus) or 0))
    else:
        devices = list(map(_index, ngpus))
    if not devices or len(set(devices)) < len(devices):
        raise InputError(f"ngpus must name one or more devices, each once, got {ngpus!r}")
    if torch.cuda.is_available():
        if max(devices) >= torch.cuda.device_count():
            raise InputError(f"ngpus asks for cuda:{max(devices)}, and {torch.cuda.device_count()} GPUs are visible")
        names = {device: torch.cuda.get_device_name(device) for device in devices}
        if len(set(names.values())) > 1:
            raise InputError(f"winners are stored for each GPU model, so sweep each by itself; ngpus names {names}")
    return devices


def _index(device: object) -> int:
    found = re.fullmatch(r"(?:cuda:)?(\d+)", str(device).strip().lower())
    if found is None:
        raise InputError(f"a device in ngpus must be an index, such as 0 or 'cuda:0', got {device!r}")
    return int(found[1])


def run_on_devices(
    function: Callable[..., Any],
    shapes: Sequence[tuple[int, Shape]],
    devices: Sequence[int],
    on_done: Callable[[int, Row], None],
    *,
    only_checks: bool,
) -> None:
    """The first shape goes alone, so that all others start warm, and no two GPUs ask for the same first binaries."""
    waiting, alone = deque(shapes), len(devices) == 1

    def work(device: int, most: int = len(shapes)) -> None:
        with contextlib.ExitStack() as stack:
            tune_apart = None
            for _ in range(most):
                try:
                    place, shape = waiting.popleft()
                except IndexError:
                    return
                if tune_apart is None and one_shape.is_ruined(device):
                    tune_apart = stack.enter_context(one_shape.stand_in(function, device))
                on_done(place, tune_apart(shape) if tune_apart else tune_shape(function, shape, device, alone=alone))

    with reaching_every_tuner(only_checks=only_checks):
        work(devices[0], len(shapes) if alone else 1)
        lanes = []
        try:
            lanes += [in_thread(work, device) for device in devices if waiting]
            for lane in wait(lanes, return_when=FIRST_EXCEPTION).done:
                lane.result()
        except BaseException:
            waiting.clear()
            while wait(lanes, 0.05).not_done:
                SESSION.pool.interrupt()
            raise
