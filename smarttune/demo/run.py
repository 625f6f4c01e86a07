"""Tuning the matmul: on the GPU, or else with real compilations and recorded run times."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from smarttune.api.optimize import optimize
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.kernel import KernelCall
from smarttune.calls.landscape import LandscapeCall, read_landscape
from smarttune.core.backend import CompiledConfig, Task
from smarttune.core.settings import resolve_settings
from smarttune.demo.matmul import SPACE, grid, matmul
from smarttune.engine.session import SESSION
from smarttune.report.summary import is_terminal
from smarttune.search.space import Space

SIZE = 2048
SHAPE = f"{SIZE}x{SIZE}x{SIZE}"
RECORDED = "an H200, as recorded (no GPU timing)"


class _RecordedTimes(KernelCall):
    """The matmul for a machine with no GPU. It is compiled for real, and its run times are looked up."""

    def __init__(self, args: Sequence[object]) -> None:
        super().__init__(matmul, args, None, grid, ConfigSet.read(SPACE))
        self.prepared()
        self.study_key = replace(self.study_key, device=RECORDED)
        self.is_gpu_timing = True
        self.checks_outputs = self.votes = False
        self._recorded = LandscapeCall(read_landscape(Path(__file__).with_name("matmul.csv")), SHAPE)

    def timing_role(self) -> None:
        return None

    def open_task(self, kept: Sequence[str]) -> Task:
        return _at_once(self._recorded.open_task(kept))

    def time_task(self, compiled: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        return _at_once(self._recorded.time_task(compiled, references, timeout))

    def finals_task(self, finalists: Sequence[CompiledConfig], timeout: float) -> Task:
        return _at_once(self._recorded.finals_task(finalists, timeout))


def _at_once(simulated: Task) -> Task:
    return Task(lambda: simulated().answer, in_caller=True)


def run_demo(max_trials: int | None) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b, c = (torch.randn(SIZE, SIZE, dtype=torch.float16, device=device) for _ in range(3))
    args = (a, b, c, SIZE, SIZE, SIZE)
    print(f"Tuning a {SHAPE} fp16 matmul over {Space.of_values(SPACE).size:,} configs.", flush=True)
    if device == "cpu":
        print(
            "No GPU here: configs are compiled for sm_90 for real, and run times come from a recording of an H200.",
            flush=True,
        )
        print(SESSION.submit(_RecordedTimes(args), resolve_settings(max_trials=max_trials)).result().result)
        return
    result = optimize(matmul, args, grid, space=SPACE, expected={"c": a @ b}, max_trials=max_trials)
    # On a terminal, `optimize` has shown it already.
    if not (is_terminal() and sys.stdout.isatty()):
        print(result)
