"""Capturing a function's call in a CUDA graph, so that it can be timed without the host's gaps between launches."""

import contextlib
from collections.abc import Callable

import torch


class GraphRecorder:
    """The maker of one search's graphs. They share a memory pool, since they run in turns and keep no results."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        # A pool lasts only as long as some graph uses it.
        self._latest: torch.cuda.CUDAGraph | None = None
        self._has_failed = False

    def capture(self, call: Callable[[], None]) -> Callable[[], None] | None:
        """A function that replays the call. None if it cannot be captured, and from then on for every call."""
        if self._has_failed:
            return None
        try:
            self._latest = graph = self._record(call, self._pool)
        except Exception:
            self._has_failed = True
            self._recover()
            return None
        replay: Callable[[], None] = graph.replay
        return replay

    def _record(self, call: Callable[[], object], pool: object) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would collect garbage and empty the allocator's cache, which takes longer than a trial.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                call()
            finally:
                graph.capture_end()
        return graph

    def _recover(self) -> None:
        """After a failed capture, torch's allocator and its random generator still believe that one is under way."""
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), self._pool)
        self._record(lambda: torch.zeros(1, device="cuda"), None)
