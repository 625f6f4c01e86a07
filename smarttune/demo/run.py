"""Tuning the matmul: on the GPU, or else with real compilations and recorded run times."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from smarttune.api.optimize import optimize
from smarttune.bench.machine import Machine
from smarttune.bench.output_rules import OutputRules
from smarttune.bench.tensors import Layout
from smarttune.core.backend import CompiledConfig, Failure, Task
from smarttune.core.config import Config
from smarttune.core.settings import resolve_settings
from smarttune.demo.matmul import SPACE, grid, matmul
from smarttune.report.progress import is_terminal
from smarttune.report.summary import line_to_paste, summary
from smarttune.search.space import Space
from smarttune.session.result import NoValidConfigError
from smarttune.session.search_run import run_study
from smarttune.triton_compat.compile_worker import COMPILER
from smarttune.tunables.call import Call
from smarttune.tunables.identity import identify
from smarttune.tunables.kernel import KernelTunable
from smarttune.tunables.landscape import LandscapeTunable
from smarttune.tunables.landscape_file import read_landscape
from smarttune.workers.pool import POOL

SIZE = 2048
SHAPE = f"{SIZE}x{SIZE}x{SIZE}"
RECORDED = "an H200, as recorded (no GPU timing)"


class _RecordedTimes(LandscapeTunable):
    """Compiles for real, and looks run times up."""

    def __init__(self, compiler: KernelTunable) -> None:
        super().__init__(read_landscape(Path(__file__).with_name("matmul.csv")), SHAPE)
        self._compiler = compiler

    def compile_task(self, config: Config) -> Task | Failure:
        return self._compiler.compile_task(config)

    def open_task(self) -> Task:
        return _at_once(super().open_task())

    def time_task(self, candidate: CompiledConfig, references: Sequence[CompiledConfig], timeout: float) -> Task:
        return _at_once(super().time_task(candidate, references, timeout))

    def finals_task(self, finalists: Sequence[CompiledConfig], timeout: float) -> Task:
        return _at_once(super().finals_task(finalists, timeout))

    def close_task(self) -> Task:
        return _at_once(super().close_task())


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
        print(_tune_with_recorded_times(Call(matmul, args, None, grid), max_trials))
        return
    result = optimize(matmul, args, grid, space=SPACE, expected={"c": a @ b}, max_trials=max_trials)
    # On a terminal, `optimize` has shown it already.
    if not (is_terminal() and sys.stdout.isatty()):
        print(result)


def _tune_with_recorded_times(call: Call, max_trials: int | None) -> str:
    began, settings = time.perf_counter(), resolve_settings(max_trials=max_trials)
    layout = Layout(call.given)
    compiler = KernelTunable(call, layout, Machine.of(layout.device), {}, OutputRules(), settings.timer)
    study_key = identify(call, layout, RECORDED, settings.timer)
    with compiler.session(POOL.scratch_folder), POOL.lease(COMPILER, settings.workers, None, began) as workers:
        outcome = run_study(study_key, Space.of_values(SPACE), _RecordedTimes(compiler), workers, settings, compiler)
    winner = outcome.winner
    if winner is None or winner.final_ms is None:
        raise NoValidConfigError(call.name, outcome.trials)
    line = line_to_paste(winner.config)
    return summary(call.name, RECORDED, line, winner.final_ms, outcome.trials, outcome.stopwatch.seconds)
