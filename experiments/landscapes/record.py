"""Record every config of a kernel in `hard_kernels.py` as a landscape.

    python -m experiments.landscapes.record tma_matmul --cache /tmp/tma --output tma_matmul.csv

smarttune's exhaustive policy compiles the configs, checks them against PyTorch and times them. After `--seconds` it
stops between two searches, and the same command resumes it.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

import torch

from experiments.kernels import Problem
from experiments.kernels.hard import HARD_PROBLEMS
from experiments.landscapes.recording import Recording, add_options


def record(problem: Problem, device: str, options: argparse.Namespace) -> None:
    def launch(shape: str, tuner: Callable[..., Any]) -> None:
        call = problem.launch(tuple(map(int, shape.split("x"))), device)
        expected, tensors = call.expectation(problem.kernel), problem.kernel.arg_names[:2]
        tuned = tuner(key=tensors, expected=lambda arguments: expected)(problem.kernel)
        tuned[call.grid](*call.args, **call.fixed)

    shapes = ["x".join(map(str, shape)) for shape in problem.shapes]
    for shape in Recording(problem.space, shapes, launch, options).record(split_by="num_stages"):
        print(f"{shape} is complete", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernel", choices=HARD_PROBLEMS)
    add_options(parser)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores\n", flush=True)
    record(HARD_PROBLEMS[options.kernel], "cuda", options)


if __name__ == "__main__":
    main()
