"""The Triton matmul against CUTLASS: does `expected_calls` spend nvcc's time only where it can pay?

    python -m experiments.benchmarks.cutlass [--calls 1e6] [--sizes 64 4096]

Each search has empty caches and an empty store. Where CUTLASS is skipped, the search is run again without
`expected_calls`, which shows the time saved and what was given up.
"""

import sys
import time

import torch

import smarttune
from experiments.kernels import PROBLEMS, check_output, cutlass_gemm
from experiments.processes import empty_caches
from experiments.reporting import make_parser, print_header, print_row, require_gpu
from smarttune.demo.matmul import SPACE, grid, matmul


def choose(size: int, calls: float | None) -> smarttune.Choice:
    launch = PROBLEMS["matmul"].launch((size,) * 3, "cuda")
    offered = smarttune.TritonImplementation("triton", matmul, grid, space=SPACE), cutlass_gemm.implementation()
    args = dict(zip(matmul.arg_names, launch.args, strict=False))
    with empty_caches():
        began = time.perf_counter()
        choice = smarttune.choose(offered, args, expected=launch.expectation(matmul), expected_calls=calls)
        seconds = time.perf_counter() - began
        choice.launch(*launch.args)
    check_output(launch)
    print(choice, file=sys.stderr)
    times = (f"{1e3 * choice.times[name]:.1f}" if name in choice.times else "skipped" for name in ("triton", "cutlass"))
    print_row(f"{size}x{size}x{size}", f"{calls:,.0f}" if calls else "none", f"{seconds:.1f}", *times, choice.best)
    return choice


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--calls", type=float, default=1e6)
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 4096], metavar="N")
    options = parser.parse_args()
    require_gpu()
    if torch.cuda.get_device_capability()[0] != 9:
        parser.error("this needs an H100 or H200")
    print_header("Shape", "expected_calls", "Seconds", "Triton (us)", "CUTLASS (us)", "Winner")
    for size in options.sizes:
        if "cutlass" in choose(size, options.calls).skipped:
            choose(size, None)


if __name__ == "__main__":
    main()
