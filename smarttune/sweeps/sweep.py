"""`smarttune.sweep`."""

import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from smarttune.bench.machine import current_device
from smarttune.core.errors import InputError, TuningError
from smarttune.core.modes import FROZEN, overriding_mode, read_effort, read_mode
from smarttune.core.settings import checked_int
from smarttune.engine.session import SESSION
from smarttune.report.summary import bar, is_terminal
from smarttune.store.format import store_root
from smarttune.sweeps.cluster import joblibs_client, run_on_cluster
from smarttune.sweeps.columns import Shape
from smarttune.sweeps.devices import run_on_devices
from smarttune.sweeps.one_shape import Entry, Pass
from smarttune.sweeps.result import Limited, Row, SweepResult
from smarttune.sweeps.shapes import read_shapes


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


def sweep(
    make_launch: Callable[..., Any],
    shapes: Any,
    *,
    ngpus: int | Iterable[Any] | None = None,
    scheduler: Any = None,
    effort: str | None = None,
    max_configs: int | None = None,
) -> SweepResult:
    """Tune kernels for a table of shapes ahead of time, into the store that the decorator reads.

    Large spaces are searched at many shapes together. A shape that fails does not stop the rest. Running a sweep again
    resumes it.

    Parameters
    ----------
    make_launch : callable
        `make_launch(**row)` makes one shape's tensors on "cuda", and launches autotuned kernels on them, as the program
        would. It may instead return the launch as a function, or `optimize`'s arguments as a dict. If it has a
        parameter `device`, that gets the device's name.
    shapes : path, list of dict or data frame
        A CSV or JSON file, or its rows. Columns are matched to the function's parameters in any letter case.
    ngpus : int or list, optional
        How many GPUs to time on, or which. By default the current one.
    scheduler : str or distributed.Client, optional
        A Dask cluster to run on. By default that of joblib's Dask backend, if it is in force.
    effort : {"default", "thorough"}, default "default"
        As in `optimize`, for every search that has no `effort` of its own.
    max_configs : int, optional
        The most distinct winners for each kernel. They are chosen for the least slowdown over the table, and
        `make_launch` is then called several times for a shape.

    Returns
    -------
    SweepResult

    Raises
    ------
    TuningError
        For bad input, before anything is tuned.

    Examples
    --------
    >>> def launch(M, N, K):
    ...     a, b, c = (torch.randn(shape, device="cuda").half() for shape in ((M, K), (K, N), (M, N)))
    ...     matmul[grid](a, b, c, M, N, K)
    >>> print(smarttune.sweep(launch, "shapes.csv", ngpus=4))
    """
    result = run_sweep(make_launch, shapes, ngpus, scheduler, effort, max_configs)
    if is_terminal():
        print(result, file=sys.stderr)
    return result


def run_sweep(
    make_launch: Callable[..., Any],
    shapes: Any,
    ngpus: Any,
    scheduler: Any,
    effort: str | None,
    max_configs: int | None = None,
    *,
    only_checks: bool = False,
) -> SweepResult:
    """With `only_checks`, nothing is timed or stored, and each row lists its keys that have no current winner."""
    began = time.perf_counter()
    effort = read_effort(effort)
    max_configs = checked_int("max_configs", max_configs)
    if max_configs and only_checks:
        raise InputError("a check chooses no configs, so it cannot take --max-configs")
    entries = in_tuning_order(read_shapes(shapes, make_launch))
    if scheduler is not None and ngpus is not None:
        raise InputError("give ngpus or scheduler, not both: on a cluster, each worker has one GPU")
    if scheduler is None and ngpus is None:
        scheduler = joblibs_client()
    devices = resolve_devices(ngpus) if scheduler is None else []
    if only_checks:
        # A bad export is one error, and not one for each row.
        SESSION.store.exported_winners()
    else:
        _check_that_winners_can_be_stored()

    def run_pass(title: str, entries: Sequence[Entry], how: Pass) -> dict[int, Row]:
        rows: dict[int, Row] = {}
        with bar(title, len(entries)) as update:

            def on_done(place: int, row: Row) -> None:
                rows[place] = row
                update(len(rows), lambda: f"{sum(each.error is not None for each in list(rows.values()))} failed")

            if scheduler is None:
                run_on_devices(make_launch, entries, devices, on_done, how)
            else:
                run_on_cluster(make_launch, entries, scheduler, on_done, how)
        return rows

    if not SESSION.sweep_lock.acquire(blocking=False):
        raise TuningError("this process is running a sweep already")
    limits: Sequence[Limited] = ()
    try:
        how = Pass(effort, only_checks, is_limited=bool(max_configs), records=not max_configs)
        rows = run_pass("checking" if only_checks else "sweeping", entries, how)
        if max_configs:
            # This imports Optuna, which a sweep that finds all its winners stored does without.
            from smarttune.sweeps.limiting import Limiter

            limiter = Limiter(entries, rows, max_configs)
            with overriding_mode("tune"):
                limiter.limit(lambda again: run_pass("choosing configs", again, how))
                if scheduler is None:
                    limiter.add(run_pass("launching the winners", limiter.launching(), replace(how, records=True)))
            rows = limiter.rows()
            limits = limiter.costs()
    finally:
        SESSION.sweep_lock.release()
    in_order = [rows[place] for place in range(len(entries))]
    return SweepResult(rows=in_order, seconds=time.perf_counter() - began, limits=limits)


def in_tuning_order(table: Sequence[Shape]) -> list[Entry]:
    """Small shapes first, so that those which are searched together are alike."""

    def size(shape: Shape) -> float:
        return sum(math.log(value) for value in shape.values() if type(value) is int and value > 0)

    return sorted((Entry(*placed) for placed in enumerate(table)), key=lambda entry: size(entry.shape))


def _check_that_winners_can_be_stored() -> None:
    """Other entry points only warn of an unwritable store, but storing winners is a sweep's whole purpose."""
    if read_mode() in FROZEN:
        raise InputError(f"SMARTTUNE_MODE is {read_mode()}, so a sweep would tune nothing")
    root = store_root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=root) as file:
            file.write(b"A full disk may still take an empty file.")
    except OSError as error:
        raise InputError(f"a sweep cannot store its winners in {root}: {error.strerror}; set SMARTTUNE_DIR") from None
