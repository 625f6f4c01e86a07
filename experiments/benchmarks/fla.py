"""Two operations of fla-core, unchanged, forward and backward: under Triton's tuner and under `smarttune.install()`.

    pip install fla-core && python -m experiments.benchmarks.fla [--spare chunk_gla]

Each side starts in a new process with empty caches. A last process then has both sides' caches: it shows what a second
run costs, and times later calls of both sides in turns. Triton's side takes six minutes. With `--spare`, it takes two:
Triton tunes that operation on smarttune's binaries and beside the other, so that its first call is not measured.
"""

import argparse
import gc
import importlib
import json
import math
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from triton.runtime import Autotuner

import smarttune
from experiments.processes import run_part, workers

SHAPE = (2, 1024, 4, 64)
# The folder in `fla.ops`, the operation, and its naive reference.
OPERATIONS = {
    "chunk_gated_delta_rule": ("gated_delta_rule", "naive_recurrent_gated_delta_rule"),
    "chunk_gla": ("gla", "naive_recurrent_gla"),
}


def make_calls(name: str, shape: tuple[int, ...] = SHAPE, device: str = "cuda") -> list[Callable[[], list[Any]]]:
    """fla's operation and its reference, each giving the output and all gradients."""
    folder, reference = OPERATIONS[name]
    fast = getattr(importlib.import_module(f"fla.ops.{folder}"), name)
    naive = getattr(importlib.import_module(f"fla.ops.{folder}.naive"), reference)
    torch.manual_seed(0)
    q, k, v, gate, upstream = (torch.randn(shape, device=device) for _ in range(5))
    inputs = {"q": torch.nn.functional.normalize(q, dim=-1), "k": torch.nn.functional.normalize(k, dim=-1), "v": v}
    inputs["g"] = torch.nn.functional.logsigmoid(gate) / 16
    if name == "chunk_gated_delta_rule":
        inputs |= {"g": inputs["g"][..., 0], "beta": gate[..., 1].sigmoid()}
    inputs = {each: tensor.bfloat16().contiguous().requires_grad_() for each, tensor in inputs.items()}
    upstream = upstream.bfloat16()

    def call(function: Callable[..., Any], names: dict[str, str]) -> list[Any]:
        out = function(**{names.get(each, each): tensor for each, tensor in inputs.items()})[0]
        return [out, *torch.autograd.grad(out, list(inputs.values()), upstream.to(out.dtype))]

    return [lambda: call(fast, {}), lambda: call(naive, {"g": "gk"} if name == "chunk_gla" else {})]


def seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def gpu_seconds(call: Callable[[], Any]) -> float:
    """Queued behind a spin, so that the host's time does not count."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(20_000_000)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def tuners() -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), Autotuner)]


def first_calls(side: str, names: list[str]) -> None:
    installation = smarttune.install() if side == "smarttune" else None
    for name in names:
        fast, naive = make_calls(name)
        row: dict[str, Any] = {"name": name, "first": seconds(fast)}
        pairs = zip(fast(), naive(), strict=True)
        row["errors"] = [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in pairs]
        row["tuned"] = sum(bool(tuner.cache) for tuner in tuners())
        row["through_smarttune"] = len(installation.kernels) if installation else 0
        row["by_kernel"] = {t.base_fn.__name__: round(t.bench_time, 2) for t in tuners() if hasattr(t, "bench_time")}
        print(json.dumps(row), flush=True)


def second_process(sides: list[str]) -> None:
    calls = {name: make_calls(name)[0] for name in OPERATIONS}
    with smarttune.install() as installation:
        firsts = {name: seconds(call) for name, call in calls.items()}
    found = {"searches": installation.searches, "workers": len(workers())}
    caches = {side: [(tuner, tuner.cache if side == "smarttune" else {}) for tuner in tuners()] for side in sides}
    for name, call in calls.items():
        times: dict[str, list[tuple[float, float]]] = {side: [] for side in sides}
        for side in sides * 21:
            for tuner, cache in caches[side]:
                tuner.cache = cache
            if side == "smarttune":
                smarttune.install()
            call()
            times[side].append((seconds(call, 10), gpu_seconds(call)))
            smarttune.uninstall()
        later = {side: list(map(statistics.median, zip(*pairs, strict=True))) for side, pairs in times.items()}
        print(json.dumps({"name": name, "first": firsts[name], "later": later} | found), flush=True)


def report(firsts: dict[str, list[dict[str, Any]]], second: list[dict[str, Any]]) -> None:
    print(f"{torch.cuda.get_device_name()}\n")
    print("| Operation | Tuner | First call (s) | Later, wall (ms) | Later, GPU (ms) | Errors: output, gradients |")
    print("|---|---|---|---|---|---|")
    for index, again in enumerate(second):
        for side, rows in firsts.items():
            wall, gpu = (1e3 * each for each in again["later"][side])
            errors = ", ".join(f"{error:.4f}" for error in rows[index]["errors"])
            print(f"| {again['name']} | {side} | {rows[index]['first']:.1f} | {wall:.3f} | {gpu:.3f} | {errors} |")
    ours, last = firsts["smarttune"][-1], second[-1]
    print(f"\n{ours['through_smarttune']} of {ours['tuned']} tuned kernels went through smarttune.")
    took = " and ".join(f"{row['first']:.1f} s" for row in second)
    print(f"A second process: {last['searches']} searches, {last['workers']} workers; its first calls took {took}.")


def first_part(side: str, names: list[str], caches: Path) -> list[dict[str, Any]]:
    rows = run_part(__spec__.name, ["--first", side, *names], caches)
    print(side, json.dumps(rows), file=sys.stderr, flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--spare", choices=OPERATIONS, help="do not measure this operation's first call under Triton")
    parser.add_argument("--first", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--second", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first:
        return first_calls(options.first[0], options.first[1:])
    if options.second:
        return second_process(["smarttune", "triton"])
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as beside:
        ours, theirs = Path(folder, "smarttune"), Path(folder, "triton")
        firsts = {"smarttune": first_part("smarttune", list(OPERATIONS), ours)}
        spared = beside.submit(first_part, "triton", [options.spare], ours) if options.spare else None
        rows = first_part("triton", [name for name in OPERATIONS if name != options.spare], theirs)
        rows += [row | {"first": math.nan} for row in spared.result()] if spared else []
        firsts["triton"] = sorted(rows, key=lambda row: list(OPERATIONS).index(row["name"]))
        shutil.copytree(theirs, ours, dirs_exist_ok=True)
        return report(firsts, run_part(__spec__.name, ["--second"], ours))


if __name__ == "__main__":
    main()
