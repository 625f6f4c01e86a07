"""A model's first step in a new process, with each thing that may be known of it, beside Triton with nothing to tune.

    pip install fla-core liger-kernel && python -m experiments.benchmarks.cold_start [--model transformers] [--rows ...]

"Untuned" is Triton with each list cut to its first config. Times run from just before `install` or `warmup` until the
step has ended on the GPU. The row "triton" takes several minutes, and so runs only if it is named. The row
"full search" starts from the binaries of the rows before it, so only its kernels' time is of interest.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

import smarttune
from experiments.kernels.libraries import tuners
from experiments.kernels.model import STEPS
from experiments.processes import empty_caches, in_new_process
from experiments.reporting import make_parser, print_header, print_row, require_gpu
from experiments.timing import kernel_ms, largest_error
from smarttune.search.constants import DEFAULT_CONSTANTS, turn_off_compile_model

# The rows that start from nothing, and those that start from what "warmup" has left.
COLD = ("untuned", "install", "no model", "triton", "warmup")
WARM = ("warm cache", "bundle", "record", "exported record", "full search")


def first_step(model: str, row: str, outputs: str) -> dict[str, float]:
    """`outputs` names the file with the untuned step's outputs."""
    step = STEPS[model]()
    if row == "untuned":
        for tuner in tuners():
            tuner.configs = tuner.configs[:1]
    if row in ("no model", "full search"):
        turn_off_compile_model()
    if row == "full search":
        object.__setattr__(DEFAULT_CONSTANTS, "always_exhaustive", 1000)
    torch.cuda.synchronize()
    began = time.perf_counter()
    if row not in ("untuned", "triton"):
        smarttune.install("retune" if row == "full search" else None)
    found = smarttune.warmup(step) if row in ("warmup", "full search") else step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    binaries = len(list(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.cubin")))
    if row == "untuned":
        torch.save(found, outputs)
    error = largest_error(found, torch.load(outputs)) if Path(outputs).exists() else float("nan")
    names = tuple({tuner.base_fn.__name__ for tuner in tuners()})
    tuned_ms = statistics.median(kernel_ms(step, names, 3) for _ in range(3))
    return {"seconds": seconds, "binaries": binaries, "error": error, "tuned_ms": tuned_ms}


def measure(model: str, row: str, outputs: Path, caches: Path) -> dict[str, Any]:
    """`caches` has what the row "warmup" has left."""
    with empty_caches() as new:
        if row in ("warmup", "warm cache", "full search"):
            os.environ["TRITON_CACHE_DIR"] = str(caches / "triton")
        if row in ("warmup", "warm cache"):
            os.environ["SMARTTUNE_DIR"] = str(caches / "smarttune")
        if row == "record":
            shutil.copytree(caches / "smarttune", new / "smarttune")
        if row == "exported record":
            os.environ["SMARTTUNE_WINNERS"] = export(caches, new / "winners.json", "json")
        if row == "bundle":
            os.environ["SMARTTUNE_WINNERS"] = export(caches, new / "app.bundle", "bundle")
            # Triton is asked for its driver while fla is imported, so this also shows that the bundle has that.
            os.environ.update(SMARTTUNE_MODE="strict", CC="false")
        result: dict[str, Any] = in_new_process(first_step, model, row, str(outputs))
    return result


def export(caches: Path, file: Path, form: str) -> str:
    began = time.perf_counter()
    variables = {"SMARTTUNE_DIR": str(caches / "smarttune"), "TRITON_CACHE_DIR": str(caches / "triton")}
    command = [sys.executable, "-m", "smarttune", "export", str(file), "--format", form]
    subprocess.run(command, env=os.environ | variables, check=True)
    print(json.dumps({form: {"seconds": time.perf_counter() - began, "bytes": file.stat().st_size}}), file=sys.stderr)
    return str(file)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", choices=STEPS, default="hybrid")
    parser.add_argument(
        "--rows", nargs="+", choices=COLD + WARM, default=[row for row in COLD + WARM if row != "triton"]
    )
    options = parser.parse_args()
    require_gpu()
    # fla would otherwise have Triton keep its timings beside the binaries.
    os.environ["FLA_CACHE_RESULTS"] = "0"
    print_header("Row", "First step (s)", "Over untuned", "Binaries", "Tuned kernels (ms)", "Largest error")
    untuned = float("nan")
    with empty_caches() as caches:
        for row in options.rows:
            found = measure(options.model, row, caches / "outputs.pt", caches)
            untuned = found["seconds"] if row == "untuned" else untuned
            times = f"{found['seconds']:.2f}", f"{found['seconds'] / untuned:.2f}"
            print_row(row, *times, found["binaries"], f"{found['tuned_ms']:.3f}", f"{found['error']:.4f}")


if __name__ == "__main__":
    main()
