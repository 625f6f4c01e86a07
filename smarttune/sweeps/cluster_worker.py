"""What a Dask worker does for one shape."""

import contextlib
import fcntl
import functools
import os
import pickle
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from smarttune.bench.machine import Machine, current_device
from smarttune.core.errors import TuningError, TuningWarning
from smarttune.core.files import ScratchFolder
from smarttune.core.settings import default_workers
from smarttune.engine.session import SESSION
from smarttune.store.remote import RemoteStore
from smarttune.store.winner import Winner
from smarttune.sweeps.every_tuner import reaching_every_tuner
from smarttune.sweeps.one_shape import is_ruined, tune_shape
from smarttune.sweeps.result import Row

# A caller that has not answered for this long is taken to be gone.
PATIENCE_SECONDS = 600.0
POLL_SECONDS = 0.02
# Unlike the temporary folder, this is the same for all workers of a host.
GPU_LOCKS = Path("/dev/shm")


@dataclass(frozen=True)
class SweepJob:
    """What all shapes of one sweep on a cluster share."""

    # The queue on which the caller listens has this name too.
    name: str
    function: bytes
    mode: str
    effort: str
    workers_by_host: Mapping[str, int]
    only_checks: bool
    # For a check, the winners in the caller's exports.
    exported: list[Winner]


def tune_remotely(job: SweepJob, packed_shape: bytes) -> tuple[Row, list[str]]:
    """Gives the shape's row and its warnings. All results are in the caller's store before it returns."""
    import distributed

    worker = distributed.get_worker()
    ask = functools.partial(_ask, job.name, worker, worker.get_current_task())
    # The store and the environment are the process's, however many threads the worker has.
    with SESSION.lock_for("a shape from Dask"), _own_gpu():
        if worker.nanny and is_ruined(current_device()):
            # With a ruined CUDA context, this worker would fail every shape.
            # Dask restarts the worker, and hands this shape out again.
            os._exit(1)
        workers = default_workers(job.workers_by_host.get(worker.ip, 1))
        with (
            _environment(SMARTTUNE_MODE=job.mode, SMARTTUNE_WORKERS=str(workers)),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", TuningWarning)
            row, is_first = _tune_and_send(job, packed_shape, ask)
            if not is_first:
                # Another shape has the same key, and its winner came first.
                os.environ["SMARTTUNE_MODE"] = "tune"
                again, _ = _tune_and_send(job, packed_shape, ask)
                row = replace(again, breakdown=row.breakdown)
    messages = [str(each.message) for each in caught if issubclass(each.category, TuningWarning)]
    return replace(row, shape={}, device=str(worker.name)), messages


def _tune_and_send(job: SweepJob, packed_shape: bytes, ask: Callable[[str, object], Any]) -> tuple[Row, bool]:
    folder = ScratchFolder()
    local = SESSION.store
    SESSION.store = store = RemoteStore(folder.path, functools.partial(ask, "fetch"), local)
    store.exports = {**store.exports, Path(job.name): job.exported}
    try:
        with reaching_every_tuner(only_checks=job.only_checks):
            row = tune_shape(
                _unpack(job.function), pickle.loads(packed_shape), current_device(), job.effort, alone=True
            )
        return row, job.only_checks or ask("store", store.changes())
    finally:
        SESSION.store = local
        folder.remove()


@functools.lru_cache(maxsize=1)
def _unpack(function: bytes) -> Any:
    return pickle.loads(function)


def poll(queue: Any) -> list[bytes]:
    """What is in a Dask queue, or nothing after a short wait. Its own timeout would be logged as an error each time."""
    messages: list[bytes] = queue.get(batch=True)
    if not messages:
        time.sleep(POLL_SECONDS)
    return messages


def _ask(queue: str, worker: Any, task: str, verb: str, content: Any) -> Any:
    import distributed

    with (
        contextlib.closing(distributed.Queue(queue, worker.client)) as requests,
        contextlib.closing(distributed.Queue(f"{queue}-{uuid.uuid4().hex}", worker.client)) as replies,
    ):
        requests.put(pickle.dumps((replies.name, verb, content)))
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (
            time.monotonic() < deadline and getattr(worker.state.tasks.get(task), "state", "cancelled") != "cancelled"
        ):
            if answers := poll(replies):
                return pickle.loads(answers[0])
    raise TuningError("the sweep's caller is gone")


@contextlib.contextmanager
def _own_gpu() -> Iterator[None]:
    """Wait, however long it takes, until no other worker uses this GPU, or they would spoil each other's timings.

    They are on one host, where `flock` is held for exactly as long as its holder lives.
    """
    gpu = Machine.default().gpu
    if gpu is None:
        yield
        return
    path = GPU_LOCKS / f"smarttune-gpu-{gpu.hex()}.lock"
    # The file is never removed, and may be another user's.
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o444)
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing is not enough: a child forked meanwhile would keep the lock through its copy of the descriptor.
            fcntl.flock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
