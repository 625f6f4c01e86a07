"""A sweep on a Dask cluster. A shape is a task, and the caller's store is the only one."""

import contextlib
import fcntl
import functools
import os
import pickle
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from smarttune.api.install import reaching_every_tuner
from smarttune.bench.machine import Machine, current_device
from smarttune.core.errors import InputError, TuningError, TuningWarning, describe, warn
from smarttune.core.files import ScratchFolder
from smarttune.core.libraries import import_extra
from smarttune.core.modes import read_mode
from smarttune.engine.session import SESSION
from smarttune.store.exports import Export
from smarttune.store.format import store_root
from smarttune.store.remote import RemoteStore, apply_changes, files_for
from smarttune.store.winner import Winner
from smarttune.sweeps.columns import Shape
from smarttune.sweeps.one_shape import Entry, Pass, StartedShape, is_ruined
from smarttune.sweeps.result import Row
from smarttune.triton_compat.shipping import pack, pack_each

# A caller that has not answered for this long is taken to be gone.
PATIENCE_SECONDS = 600.0
POLL_SECONDS = 0.02
# Unlike the temporary folder, this is the same for all workers of a host.
GPU_LOCKS = Path("/dev/shm")
CONNECT_SECONDS = 20
_LOST = "the sweep has lost the cluster. Finished shapes are stored, and running it again resumes"


@dataclass(frozen=True)
class SweepJob:
    """What all shapes of one sweep on a cluster share."""

    # The queue on which the caller listens has this name too.
    name: str
    function: bytes
    mode: str
    how: Pass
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
        with _environment(SMARTTUNE_MODE=job.mode), warnings.catch_warnings(record=True) as caught:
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
    store.exports = {**store.exports, Path(job.name): Export(job.exported)}
    try:
        with reaching_every_tuner(only_checks=job.how.only_checks):
            row = StartedShape(_unpack(job.function), pickle.loads(packed_shape), current_device(), job.how).row()
        return row, job.how.only_checks or ask("store", store.changes())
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


def joblibs_client() -> Any:
    """The client behind `joblib.parallel_config(backend="dask")`, if that is in force."""
    if "joblib._dask" not in sys.modules:
        return None
    from joblib.parallel import get_active_backend

    backend = get_active_backend()[0]
    return backend.client if isinstance(backend, sys.modules["joblib._dask"].DaskDistributedBackend) else None


def run_on_cluster(
    function: Callable[..., Any],
    entries: Sequence[Entry],
    scheduler: Any,
    on_done: Callable[[int, Row], None],
    how: Pass,
) -> None:
    distributed = import_extra("distributed", "dask")
    packed = pack(function, "make_launch")
    with _connected(distributed, scheduler) as client, contextlib.ExitStack() as stack:
        if not client.scheduler_info()["workers"]:
            warn("the cluster has no workers yet, so the sweep waits for one")
        exported = SESSION.store.exported_winners() if how.only_checks else []
        job = SweepJob(f"smarttune-{uuid.uuid4().hex}", packed, read_mode(), how, exported)
        requests = stack.enter_context(contextlib.closing(distributed.Queue(job.name, client)))
        root = store_root()
        # A worker that is still tuning then finds its task cancelled, and stops.
        running: dict[Any, tuple[int, Shape]] = {}
        stack.callback(lambda: client.cancel(list(running)))
        shared = client.submit(pickle.loads, pickle.dumps(job), key=job.name)
        packed_shapes = pack_each(entries, "a shape")
        for turn, (place, shape, _) in enumerate(entries):
            task = client.submit(tune_remotely, shared, packed_shapes[turn], key=f"{job.name}-{place}", priority=-turn)
            running[task] = place, shape
        while running:
            try:
                for request in poll(requests):
                    _answer(distributed, client, root, request)
            except OSError as error:
                raise TuningError(f"{_LOST}: {error}") from error
            # A result that died with its worker is "lost" until it has been made again.
            for task in [task for task in running if task.done() and task.status != "lost"]:
                place, shape = running.pop(task)
                on_done(place, _outcome(task, shape))


@contextlib.contextmanager
def _connected(distributed: Any, scheduler: Any) -> Iterator[Any]:
    if isinstance(scheduler, distributed.Client):
        yield scheduler
        return
    if not (isinstance(scheduler, str) and scheduler.strip()) and not hasattr(scheduler, "scheduler_address"):
        raise InputError(f"scheduler must be a Dask scheduler's address, a cluster or a Client, got {scheduler!r}")
    try:
        client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the Dask scheduler at {scheduler}: {error}") from None
    with client:
        yield client


def _answer(distributed: Any, client: Any, root: Path, request: bytes) -> None:
    reply_to, verb, content = pickle.loads(request)
    try:
        answer = files_for(root, content) if verb == "fetch" else apply_changes(root, content)
    except OSError as error:
        raise TuningError(f"the sweep cannot use the store at {root}: {describe(error)}") from error
    with contextlib.closing(distributed.Queue(reply_to, client)) as replies:
        replies.put(pickle.dumps(answer))


def _outcome(task: Any, shape: Shape) -> Row:
    if task.status == "cancelled":
        raise TuningError(_LOST)
    if task.status == "error":
        return Row(shape, error=describe(task.exception()))
    row, warnings = task.result()
    for message in warnings:
        warn(message)
    found: Row = replace(row, shape=shape)
    return found
