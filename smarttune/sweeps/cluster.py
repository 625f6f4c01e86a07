"""A sweep on a Dask cluster, seen from the caller. A shape is a task, and the caller's store is the only one."""

import contextlib
import pickle
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from smarttune.core.errors import InputError, TuningError, describe, warn
from smarttune.core.libraries import import_extra
from smarttune.core.modes import read_mode
from smarttune.engine.session import SESSION
from smarttune.store.format import store_root
from smarttune.store.remote import apply_changes, files_for
from smarttune.sweeps.cluster_worker import SweepJob, poll, tune_remotely
from smarttune.sweeps.columns import Shape
from smarttune.sweeps.result import Row
from smarttune.triton_compat.shipping import pack, pack_each

CONNECT_SECONDS = 20
_LOST = "the sweep has lost the cluster. Finished shapes are stored, and running it again resumes"


def joblibs_client() -> Any:
    """The client behind `joblib.parallel_config(backend="dask")`, if that is in force."""
    if "joblib._dask" not in sys.modules:
        return None
    from joblib.parallel import get_active_backend

    backend = get_active_backend()[0]
    return backend.client if isinstance(backend, sys.modules["joblib._dask"].DaskDistributedBackend) else None


def run_on_cluster(
    function: Callable[..., Any],
    shapes: Sequence[tuple[int, Shape]],
    scheduler: Any,
    on_done: Callable[[int, Row], None],
    effort: str,
    *,
    only_checks: bool,
) -> None:
    distributed = import_extra("distributed", "dask")
    packed = pack(function, "make_launch")
    with _connected(distributed, scheduler) as client, contextlib.ExitStack() as stack:
        hosts = Counter(worker["host"] for worker in client.scheduler_info(n_workers=-1)["workers"].values())
        if not hosts:
            warn("the cluster has no workers yet, so the sweep waits for one")
        exported = SESSION.store.exported_winners() if only_checks else []
        job = SweepJob(f"smarttune-{uuid.uuid4().hex}", packed, read_mode(), effort, dict(hosts), only_checks, exported)
        requests = stack.enter_context(contextlib.closing(distributed.Queue(job.name, client)))
        root = store_root()
        # A worker that is still tuning then finds its task cancelled, and stops.
        running: dict[Any, tuple[int, Shape]] = {}
        stack.callback(lambda: client.cancel(list(running)))
        shared = client.submit(pickle.loads, pickle.dumps(job), key=job.name)
        packed_shapes = pack_each([shape for _, shape in shapes], "a shape")
        for turn, (place, shape) in enumerate(shapes):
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
