"""Measuring without smarttune's code: CUDA graphs replayed in turns with a cold L2 cache, and an output's error."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], object]
# Several times the L2 of any GPU. Writing it also keeps the GPU busy while the host queues the call.
FLUSH_BYTES = 256 * 2**20
WARM_UP_ROUNDS = 2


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
    """Each call's median in milliseconds. `prepare` and the flush come before every call, and are not timed."""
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


def relative_error(output: torch.Tensor, reference: torch.Tensor) -> float:
    """The norm of the difference over the norm of the reference."""
    return float((output.detach().float() - reference.float()).norm() / reference.float().norm())


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
