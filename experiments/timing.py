"""Measuring times and errors without smarttune's code."""

import ctypes
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

Call = Callable[[], object]
T = TypeVar("T")
# Several times the L2 of any GPU. Writing it also keeps the GPU busy while the host queues the call.
FLUSH_BYTES = 256 * 2**20
WARM_UP_ROUNDS = 2
# A graph rotates through so many bytes of arguments, within these limits on the number of their sets.
ROTATED_BYTES = 400 * 2**20
MIN_SETS = 3
MAX_SETS = 100
GRAPH_ROUNDS = 15
GRAPH_REPLAYS = 4


class Graphs:
    """Graphs to be compared. They share a memory pool, so that none gains from where its buffers happen to lie."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self.replays: list[Call] = []

    def add(self, call: Call) -> None:
        """The call is made once before its capture, which compiles and loads its kernels."""
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            call()
        self.replays.append(graph.replay)


def time_in_turns(calls: Sequence[Call], rounds: int, prepare: Call = lambda: None) -> list[float]:
    """Each call's median in milliseconds, with a cold L2 cache. `prepare` comes before every call, untimed."""
    events: list[list[tuple[Any, Any]]] = [[] for _ in calls]
    turns = list(zip(calls, events, strict=True))
    for _ in range(WARM_UP_ROUNDS + rounds):
        for call, pairs in turns:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            prepare()
            _flush_buffer().zero_()
            start.record()
            call()
            end.record()
            pairs.append((start, end))
        turns.reverse()
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in pairs[WARM_UP_ROUNDS:]) for pairs in events]


def rotating(make: Callable[[], T], arguments_of: Callable[[T], Sequence[Any]]) -> list[T]:
    """Sets of arguments that together are far larger than the L2 cache."""
    first = make()
    size = sum(each.nbytes for each in arguments_of(first) if torch.is_tensor(each))
    count = min(max(math.ceil(ROTATED_BYTES / size), MIN_SETS), MAX_SETS)
    return [first, *(make() for _ in range(count - 1))]


def time_over_rotating_inputs(series: Sequence[Sequence[Call]]) -> list[float]:
    """The median milliseconds of a call of each series, whose calls follow each other in a CUDA graph."""
    graphs = Graphs()
    for calls in series:
        # The list keeps what the calls return, so that their outputs rotate too.
        graphs.add(functools.partial(lambda calls: [call() for call in calls], calls))
    times: list[list[float]] = [[] for _ in series]
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(GRAPH_ROUNDS):
        for replay, calls, own in zip(graphs.replays, series, times, strict=True):
            release_kept_lines()
            # The first replay leaves the cache as this series does, and keeps the GPU busy while the rest is queued.
            replay()
            start.record()
            for _ in range(GRAPH_REPLAYS):
                replay()
            end.record()
            end.synchronize()
            own.append(start.elapsed_time(end) / GRAPH_REPLAYS / len(calls))
    return [statistics.median(own) for own in times]


def release_kept_lines() -> None:
    """What one config loads with `evict_last` stays in the L2 through a flush, and would speed up the other configs."""
    torch.cuda.synchronize()
    if error := ctypes.CDLL("libcuda.so.1").cuCtxResetPersistingL2Cache():
        raise SystemExit(f"the L2's persisting lines could not be released: CUDA error {error}")


def seconds(call: Call, repeats: int = 1) -> float:
    """The wall-clock time of one call, until the GPU has finished it."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def kernel_ms(call: Call, prefix: str | tuple[str, ...] = "", repeats: int = 10) -> float:
    """The GPU time of one call's kernels whose names start with `prefix`. Unlike events, the profiler omits gaps."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(call, repeats)
    kernels = [each for each in profile.key_averages() if each.key.startswith(prefix)]
    return float(sum(each.self_device_time_total for each in kernels)) / 1e3 / repeats


def relative_error(output: torch.Tensor, reference: torch.Tensor) -> float:
    """The norm of the difference over the norm of the reference."""
    return float((output.detach().float() - reference.float()).norm() / reference.float().norm())


def largest_error(outputs: Sequence[torch.Tensor], references: Sequence[torch.Tensor]) -> float:
    errors = [relative_error(*pair) for pair in zip(outputs, references, strict=True)]
    return float(torch.tensor(errors).max())  # Python's `max` could hide a NaN.


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
