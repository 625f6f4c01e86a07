"""A library's first forward and backward pass in background mode, beside stock Triton with nothing to tune.

    pip install fla-core liger-kernel && python -m experiments.benchmarks.first_call [--only chunk_gla] [--runs 2]

Each side starts in a new process with empty caches. For Triton's side, every list is cut to its first config. A last
process then compares the GPU time of later calls with the winners of background mode, and with those of blocking mode.
"""

import statistics
import time
from typing import Any

import torch

import smarttune
from experiments.kernels.libraries import OPERATIONS, make_calls, tuners
from experiments.processes import empty_caches, in_new_process
from experiments.reporting import make_parser, print_header, print_row, require_gpu
from experiments.timing import kernel_ms, largest_error, seconds


def first_call(name: str, background: bool) -> dict[str, float]:
    call, reference = make_calls(name)
    if background:
        smarttune.install("background")
    else:
        for tuner in tuners():
            tuner.configs = tuner.configs[:1]
    outputs: list[torch.Tensor] = []
    began = time.perf_counter()
    first = seconds(lambda: outputs.extend(call()))
    smarttune.wait()
    return {"first": first, "tuned": time.perf_counter() - began, "error": largest_error(outputs, reference())}


def later_calls(name: str) -> tuple[float, int]:
    """The GPU time with the stored winners over that with new ones, and how many keys had no stored winner."""
    call, _ = make_calls(name)
    all_tuners = tuners()
    caches: dict[str, list[dict[Any, Any]]] = {mode: [{} for _ in all_tuners] for mode in ("tune", "retune")}

    def use_winners_of(mode: str) -> None:
        for tuner, cache in zip(all_tuners, caches[mode], strict=True):
            tuner.cache = cache

    searches = {}
    for mode in caches:
        use_winners_of(mode)
        with smarttune.install(mode) as installation:
            call()
        searches[mode] = installation.searches
    times: dict[str, list[float]] = {mode: [] for mode in caches}
    for mode in [*caches] * 5:
        use_winners_of(mode)
        call()
        times[mode].append(kernel_ms(call))
    return statistics.median(times["tune"]) / statistics.median(times["retune"]), searches["tune"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    require_gpu()
    headings = "Untuned (s)", "First call (s)", "Until `wait()` returns (s)", "Later, over blocking", "Keys left"
    print_header("Operation", *headings, "Error, ours / Triton's")
    for name in options.only * options.runs:
        with empty_caches():
            untuned = in_new_process(first_call, name, False)
        with empty_caches():
            ours = in_new_process(first_call, name, True)
            ratio, left = in_new_process(later_calls, name)
        times = (f"{each:.1f}" for each in (untuned["first"], ours["first"], ours["tuned"]))
        print_row(name, *times, f"{ratio:.3f}", left, f"{ours['error']:.4f} / {untuned['error']:.4f}")


if __name__ == "__main__":
    main()
