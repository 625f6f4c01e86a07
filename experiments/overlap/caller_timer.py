"""A call whose times come from a timer in the caller's process, such as `triton.testing.do_bench`."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from experiments.kernels import Launch
from smarttune.core.backend import CompiledConfig, Measurement, Task, Timing
from smarttune.engine.session import SESSION
from smarttune.triton_compat.cpu_launch import stand_in_launcher

FINAL_ROUNDS = 3
Timer = Callable[[Callable[[], Any]], float]


@contextlib.contextmanager
def timing_in_the_caller(kernel: Any, launch: Launch, timer: Timer) -> Iterator[None]:
    """Within this context, `optimize` takes every reading with this timer. The public API offers it only finalists."""
    submit = SESSION.submit

    def submit_wrapped(call: Any, *args: Any, **kwargs: Any) -> Any:
        wrapped: Any = CallerTimed(call, kernel, launch, timer)
        return submit(wrapped, *args, **kwargs)

    with mock.patch.object(SESSION, "submit", submit_wrapped):
        yield


class CallerTimed:
    """Compiles as `compiler` does. Launches are on the caller's tensors, so it is only for kernels that are trusted."""

    checks_outputs = votes = False

    def __init__(self, compiler: Any, kernel: Any, launch: Launch, timer: Timer) -> None:
        self._compiler = compiler
        self._launch = launch
        self._timer = timer
        self._run = stand_in_launcher(kernel) or kernel.run
        self._expected = launch.expected()
        self._originals = [(arg, arg.clone()) for arg in launch.args if isinstance(arg, torch.Tensor)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiler, name)

    def timing_role(self) -> None:
        return None

    def open_task(self, kept: Sequence[str]) -> Task:
        return Task(lambda: None, in_caller=True)

    def close_task(self, kept: Sequence[str]) -> Task:
        return Task(self._restore, in_caller=True)

    def time_task(self, candidate: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        return Task(self._read, (candidate,), in_caller=True)

    def finals_task(self, finalists: Sequence[CompiledConfig], timeout: float) -> Task:
        def finals() -> list[Timing]:
            rounds = [[self._timer(self._call(each)) for each in finalists] for _ in range(FINAL_ROUNDS)]
            return [Timing(statistics.median(times)) for times in zip(*rounds, strict=True)]

        return Task(finals, in_caller=True)

    def _read(self, candidate: CompiledConfig) -> Measurement:
        call = self._call(candidate)
        expected = self._expected
        self._restore()
        call()
        is_right = torch.allclose(self._launch.out, expected, rtol=2e-2, atol=2e-2 * float(expected.float().std()))
        return Measurement(self._timer(call), None if is_right else "the output is not PyTorch's")

    def _call(self, candidate: CompiledConfig) -> Callable[[], Any]:
        launch = self._launch
        return lambda: self._run(*launch.args, grid=launch.grid, warmup=False, **launch.fixed, **candidate.config)

    def _restore(self) -> None:
        for tensor, original in self._originals:
            tensor.copy_(original)
