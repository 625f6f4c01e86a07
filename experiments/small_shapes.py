"""Does timing beside compilation bias the readings of small kernels, or change the winner?

    python experiments/small_shapes.py --out DIR [--sizes 256 1024] [--repeats 4] [--quick]

Each kernel's configs are tuned again and again, under each timer, in these arms:

    reference        every binary is cached, so the machine is idle; the medians of its long readings are the true times
    idle again       the same with ordinary readings, which shows the noise
    no overlap       from an empty cache, and nothing is timed while anything compiles
    overlap          from an empty cache, timing beside compilation; the best first reading wins
    overlap, top k   the same run, after the fastest configs are timed again; this is smarttune's default

In the table, "under load" is the share of readings taken while a compilation ran. The bias is the geometric mean of a
reading over the reference's, with a 95% interval over the repeats. Spearman is the rank correlation with the true
times. `do_bench` is judged by the default timer's true times, because its own long readings are too noisy.
"""

import argparse
import contextlib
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
from statistics import fmean
from typing import Any

import torch
import triton
from triton.testing import do_bench

sys.path.insert(0, str(Path(__file__).parent.parent))

import smarttune
from experiments.kernels import PROBLEMS, Launch
from experiments.overlap import bias_report
from experiments.overlap.bias_report import ARMS, CONTROL, REFERENCE, TRUTH_BY, Run
from experiments.overlap.caller_timer import timing_in_the_caller
from experiments.reporting import make_parser
from smarttune.calls.kernel_arguments import triton_config
from smarttune.core.config import format_config
from smarttune.dispatch.lookup import fallback_configs
from smarttune.search.space import Space

KERNELS = ("matmul", "layernorm", "rmsnorm", "softmax", "cross_entropy")
QUICK_KERNELS = ("softmax",)
SMALL, LARGE = 16, 4096
# The longest list that is always tried in full: two waves of 15 workers and a little.
CONFIGS = 32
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
    problem = PROBLEMS[name]
    shape = (size,) * (3 if name == "matmul" else 2)
    values = space or problem.space
    if device == "cpu":
        # The interpreter's time goes by the number of programs.
        tile = min(max(triton.next_power_of_2(size), 16), 32)
        values = {name: own if name.startswith("num_") else [tile, 2 * tile] for name, own in values.items()}
    configs = fallback_configs(Space.of_values(values, problem.allowed))[:count]
    label = f"{name} {'x'.join(map(str, shape))}{' (control)' if space else ''}"
    return Case(label, problem.kernel, problem.launch(shape, device), list(map(triton_config, configs)))


def short_do_bench(call: Callable[[], Any]) -> float:
    """Triton's timer, cut short: its default length would make the experiment several times as long."""
    return float(do_bench(call, warmup=3, rep=15, return_mode="median"))


def tune(case: Case, timer: str, cache: Path, *, overlap: bool, top_k: int | None = None) -> smarttune.Result:
    launch = case.launch
    in_caller = timing_in_the_caller(case.kernel, launch, short_do_bench)
    with tempfile.TemporaryDirectory() as store, in_caller if timer == "do_bench" else contextlib.nullcontext():
        os.environ |= {"TRITON_CACHE_DIR": str(cache), "SMARTTUNE_DIR": store}
        result = smarttune.optimize(
            case.kernel,
            launch.args,
            launch.grid,
            kwargs=launch.fixed,
            configs=case.configs,
            expected=launch.expectation(case.kernel),
            overlap=overlap,
            top_k=top_k,
            timer="wall" if timer == "wall" else "device",
        )
    for trial in result.trials:
        if trial.status != "ok":
            raise SystemExit(f"{case.name}, {format_config(trial.config)}: {trial.status}: {trial.error}")
    return result


def as_run(result: smarttune.Result, case: Case, timer: str, arm: str, repeat: int, *, with_finals: bool) -> Run:
    readings = {format_config(trial.config): trial.ms or 0.0 for trial in result.trials}
    finals = {format_config(trial.config): trial.final_ms for trial in result.trials if trial.final_ms and with_finals}
    judged = finals or readings
    seconds = sum(result.breakdown.values()) - (0 if with_finals else result.breakdown["finals"])
    builds = [(trial.start_s or 0.0, trial.end_s or 0.0) for trial in result.trials if not trial.cached]
    loaded = fmean(any(start < (trial.timed_s or 0.0) < end for start, end in builds) for trial in result.trials)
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
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the CSV files and the figure")
    parser.add_argument("--sizes", type=int, nargs="+", default=[], metavar="N", help="also run at N x N")
    parser.add_argument("--repeats", type=int, help="default: 4, or 2 with --quick")
    parser.add_argument("--quick", action="store_true", help="one kernel and a small control; also runs with no GPU")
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
    options = parse_arguments()
    began = time.perf_counter()
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    count = 3 if options.quick else CONFIGS
    torch.manual_seed(0)
    sizes = dict.fromkeys([SMALL, *options.sizes])
    names = QUICK_KERNELS if options.quick else KERNELS
    cases = [make_case(name, size, count, device) for size in sizes for name in names]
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
                scores = bias_report.score(runs)
                bias_report.write_files(runs, scores, title, options.out)
    print(f"{title}\n\n{bias_report.table(scores)}\n")
    if on_gpu:
        found = "; ".join(bias_report.misses(scores, "device")) or "none"
        print(f"Effects of overlap beyond {bias_report.TOLERANCE:.0%} and the noise, with the default timer: {found}")
    else:
        print("These are the interpreter's times, which say nothing of a GPU.")


if __name__ == "__main__":
    main()
