"""Does timing beside compilation bias the readings of small kernels, or change the winner?

    python experiments/small_shapes.py --out DIR [--sizes 256 1024] [--repeats 4] [--quick]

Each kernel's configs are tuned again and again, from an empty compiler cache, with and without overlap. Two more runs
in each repeat find every binary cached, and so time on an idle machine: one is the reference, the other the control.
"""

import argparse
import itertools
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from triton.testing import do_bench

from smarttune.calls.kernel import KernelTunable
from smarttune.calls.on_device import Inputs
from smarttune.core.checks import Checks
from smarttune.engine.options import SearchOptions
from smarttune.engine.session import SESSION
from smarttune.search.constants import DEFAULT_CONSTANTS

sys.path.insert(0, str(Path(__file__).parent.parent))

from experiments.kernels import PROBLEMS, Launch
from experiments.overlap import bias_report
from experiments.overlap.bias_report import ARMS, CONTROL, REFERENCE, TRUTH_BY, Run
from experiments.overlap.caller_timer import CallerTimed
from smarttune import Result
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.kernel_arguments import Call, triton_config
from smarttune.core.config import TRITON_OPTIONS, format_config
from smarttune.core.settings import resolve_settings
from smarttune.core.trial import GPU_LANE
from smarttune.dispatch.request import fallback_configs
from smarttune.search.space import Space

KERNELS = ("matmul", "layernorm", "rmsnorm", "softmax", "cross_entropy")
SMALL, LARGE = 16, 4096
# The longest list that is always tried in full: two waves of 15 workers and a little.
CONFIGS = DEFAULT_CONSTANTS.always_exhaustive
LARGE_TILES = {
    "BLOCK_M": [64, 128],
    "BLOCK_N": [64, 128],
    "BLOCK_K": [32, 64],
    "num_warps": [4, 8],
    "num_stages": [3, 4],
}


@dataclass(frozen=True)
class Case:
    name: str
    kernel: Any
    launch: Launch
    configs: list[Any]


def make_case(name: str, size: int, count: int, device: str, space: dict[str, list[int]] | None = None) -> Case:
    problem, shape = PROBLEMS[name], (size,) * (3 if name == "matmul" else 2)
    values = space or problem.space
    if device == "cpu":
        # The interpreter's time goes by the number of programs.
        tile = min(max(triton.next_power_of_2(size), 16), 32)
        values = {name: own if name in TRITON_OPTIONS else [tile, 2 * tile] for name, own in values.items()}
    configs = fallback_configs(Space.of_values(values, problem.allowed))[:count]
    label = f"{name} {'x'.join(map(str, shape))}{' (control)' if space else ''}"
    return Case(label, problem.kernel, problem.launch(shape, device), list(map(triton_config, configs)))


def short_do_bench(call: Callable[[], Any]) -> float:
    """Triton's default length would take the experiment far past its eight minutes."""
    return float(do_bench(call, warmup=3, rep=15, return_mode="median"))


def tune(case: Case, timer: str, cache: Path, *, overlap: bool, top_k: int | None = None) -> Result:
    launch = case.launch
    settings = resolve_settings(overlap=overlap, top_k=top_k, timer="wall" if timer == "wall" else "device")
    with tempfile.TemporaryDirectory() as store:
        os.environ |= {"TRITON_CACHE_DIR": str(cache), "SMARTTUNE_DIR": store}
        began, call = time.perf_counter(), Call(case.kernel, launch.args, launch.fixed, launch.grid)
        inputs = Inputs.read(call.given, settings.timer, launch.expectation(case.kernel), Checks())
        tunable: Any = KernelTunable(call, ConfigSet.read(configs=case.configs), inputs)
        if timer == "do_bench":
            tunable = CallerTimed(tunable, case.kernel, launch, short_do_bench)
        result = SESSION.submit(tunable, settings, SearchOptions(began=began)).result().result
    for trial in result.trials:
        if trial.status != "ok":
            raise SystemExit(f"{case.name}, {format_config(trial.config)}: {trial.status}: {trial.error}")
    return result


def as_run(result: Result, case: Case, timer: str, arm: str, repeat: int, *, with_finals: bool) -> Run:
    readings = {format_config(trial.config): trial.ms or 0.0 for trial in result.trials}
    finals = {format_config(trial.config): trial.final_ms for trial in result.trials if trial.final_ms and with_finals}
    judged = finals or readings
    seconds = sum(result.breakdown.values()) - (0 if with_finals else result.breakdown["finals"])
    spans = result._timeline.spans
    timed = [span for span in spans if span.lane == GPU_LANE and span.outcome == "ok"]
    builds = [] if all(trial.cached for trial in result.trials) else [span for span in spans if span.lane != GPU_LANE]
    loaded = sum(any(build.start_s <= span.start_s < build.end_s for build in builds) for span in timed) / len(timed)
    return Run(case.name, timer, arm, repeat, seconds, readings, finals, min(judged, key=judged.__getitem__), loaded)


def one_repeat(case: Case, timer: str, repeat: int, full_cache: Path) -> Iterator[Run]:
    """The two arms with overlap share a run, since the top k are timed only after all that they have in common."""
    order = [REFERENCE, *ARMS[:3]]
    for arm in random.Random(f"{case.name} {timer} {repeat}").sample(order, len(order)):
        with tempfile.TemporaryDirectory() as empty_cache:
            # Without its launcher, the timing worker would wait for gcc until most compilations are over.
            for launcher in full_cache.glob("*/*.so"):
                shutil.copytree(launcher.parent, Path(empty_cache, launcher.parent.name), dirs_exist_ok=True)
            cache = full_cache if arm in (REFERENCE, CONTROL) else Path(empty_cache)
            top_k = len(case.configs) if arm == REFERENCE and TRUTH_BY[timer] == timer else None
            result = tune(case, timer, cache, overlap=arm == "overlap", top_k=top_k)
        yield as_run(result, case, timer, arm, repeat, with_finals=arm in (REFERENCE, CONTROL))
        if arm == "overlap":
            yield as_run(result, case, timer, ARMS[3], repeat, with_finals=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the CSV files and the figure")
    parser.add_argument("--sizes", type=int, nargs="+", default=[], metavar="N", help="also run at N x N")
    parser.add_argument("--repeats", type=int, help="default: 4, or 2 with --quick")
    parser.add_argument("--quick", action="store_true", help="few configs and a small control; also runs with no GPU")
    options = parser.parse_args()
    if options.repeats is None:
        options.repeats = 2 if options.quick else 4
    if options.repeats < 2 or min(options.sizes, default=1) < 1:
        parser.error("--repeats must be at least 2, and each of --sizes at least 1")
    if not (options.quick or torch.cuda.is_available()):
        parser.error("there is no GPU; --quick runs in Triton's interpreter")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {options.out}: {error.strerror}")
    return options


def main() -> None:
    options, on_gpu, began = parse_arguments(), torch.cuda.is_available(), time.perf_counter()
    device, count = "cuda" if on_gpu else "cpu", 3 if options.quick else CONFIGS
    torch.manual_seed(0)
    sizes = dict.fromkeys([SMALL, *options.sizes])
    cases = [make_case(name, size, count, device) for size in sizes for name in KERNELS]
    cases.append(make_case("matmul", 64 if options.quick else LARGE, count, device, LARGE_TILES))
    # The interpreter has one clock, and `do_bench` needs a GPU.
    timers = ["device", "do_bench", "wall"] if on_gpu else ["device"]
    runs: list[Run] = []
    with tempfile.TemporaryDirectory() as full_cache:
        # This also starts the workers, and loads the kernels that `do_bench` launches.
        for case, timer in itertools.product(cases, timers[:2]):
            where = tune(case, timer, Path(full_cache), overlap=True, top_k=1).device
        for repeat in range(options.repeats):
            for case, timer in itertools.product(cases, timers):
                runs += one_repeat(case, timer, repeat, Path(full_cache))
            print(f"repeat {repeat + 1} of {options.repeats}: {time.perf_counter() - began:.0f} s", file=sys.stderr)
            if repeat:
                title = f"{where}, {os.cpu_count()} cores, Triton {triton.__version__}"
                bias_report.write_files(runs, scores := bias_report.score(runs), title, options.out)
    print(f"{title}\n\n{bias_report.table(scores)}\n")
    missed = bias_report.misses(scores, "device")
    if not on_gpu:
        print("These are the interpreter's times, which say nothing of a GPU.")
    else:
        print(
            "With the default timer, overlap", f"misses its goal: {'; '.join(missed)}" if missed else "meets its goal"
        )


if __name__ == "__main__":
    main()
