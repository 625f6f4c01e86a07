"""The first forward and backward pass of fla-core's operations, under Triton's tuner and under `smarttune.install()`.

    pip install fla-core && python -m experiments.benchmarks.fla [--only chunk_gla] [--tuners smarttune]

Each first call has a new process: one with empty caches, one with Triton's cache warm and an empty store, and for
smarttune one with its winners stored too. Under Triton's tuner, the two operations take about seven minutes.
"""

import os
import statistics

import smarttune
from experiments.kernels.libraries import FLA_OPERATIONS, make_calls, tuners
from experiments.processes import empty_caches, in_new_process, new_store
from experiments.reporting import make_parser, print_header, print_row, require_gpu
from experiments.timing import kernel_ms, largest_error, seconds

TUNERS = ("smarttune", "triton")


def first_call(tuner: str, name: str) -> dict[str, float]:
    # fla would otherwise have Triton keep its timings beside the binaries, and tune nothing with a warm cache.
    os.environ["FLA_CACHE_RESULTS"] = "0"
    installation = smarttune.install() if tuner == "smarttune" else None
    call, reference = make_calls(name)
    return {
        "seconds": seconds(call),
        "kernels": sum(bool(each.cache) for each in tuners()),
        "searches": installation.searches if installation else 0,
        "error": largest_error(call(), reference()),
        "wall_ms": 1e3 * statistics.median(seconds(call, 10) for _ in range(21)),
        "gpu_ms": statistics.median(kernel_ms(call) for _ in range(3)),
    }


def measure(tuner: str, name: str) -> None:
    with empty_caches():
        rows = {"empty caches": in_new_process(first_call, tuner, name)}
        new_store()
        rows["cached binaries"] = in_new_process(first_call, tuner, name)
        if tuner == "smarttune":
            rows["stored winners"] = in_new_process(first_call, tuner, name)
    for start, row in rows.items():
        figures = "{seconds:.2f} | {kernels} | {searches} | {wall_ms:.3f} | {gpu_ms:.3f} | {error:.4f}".format(**row)
        print_row(name, tuner, start, figures)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=FLA_OPERATIONS, default=list(FLA_OPERATIONS))
    parser.add_argument("--tuners", nargs="+", choices=TUNERS, default=TUNERS)
    options = parser.parse_args()
    require_gpu()
    later = "Later, wall (ms)", "Later, GPU (ms)", "Largest error"
    print_header("Operation", "Tuner", "Starts with", "First call (s)", "Tuned kernels", "Searches", *later)
    for name in options.only:
        for tuner in options.tuners:
            measure(tuner, name)


if __name__ == "__main__":
    main()
