"""Kernels and helpers that several test files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import torch
import triton
import triton.language as tl

import smarttune
from experiments.processes import workers as workers

ROOT = Path(__file__).parent.parent.parent
BLOCKS = {"BLOCK": [64, 128, 256]}
LARGE_SPACE = {"BLOCK": [2**power for power in range(5, 12)], "num_warps": [1, 2, 4, 8], "num_stages": range(1, 9)}


@triton.constexpr_function
def misbehave(fault):
    if fault == "abort":
        __import__("os").abort()
    if fault == "endless":
        # A child, as ptxas is, that a kill must take along.
        __import__("subprocess").run(["sleep", "299"])
    return 0


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = None):
    """out = 2 * x, unless told to go wrong in some way."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) + misbehave(FAULT)
    value = 2 * tl.load(x + at, at < n)
    inside = at < n
    if FAULT == "wrong":
        value *= 1.1
    if FAULT == "one wrong":
        value = tl.where(at == 7, value + 1, value)
    if FAULT == "skips":
        inside = at < n - 8
    if FAULT == "overruns":
        inside = at < n + 8
    if FAULT == "wild":
        tl.store(out + at.to(tl.int64) + 2**44, value)
    if FAULT == "spins":
        # Each load waits for the one before: some 10 seconds on a GPU.
        step = n * 0
        for _ in range(n * 0 + 50_000_000):
            step = (0 * tl.load(x + step, volatile=True)).to(tl.int32)
        value += step
    tl.store(out + at, value, inside)


def over_n(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def doubled(x, *, BLOCK, FAULT=None):
    """A function around the kernel, which allocates its result."""
    out = torch.empty_like(x)
    double[over_n](x, out, len(x), BLOCK=BLOCK, FAULT=FAULT)
    return out


def vectors(device, n=200, dtype=torch.float32):
    return torch.randn(n, device=device).to(dtype), torch.randn(n, device=device).to(dtype), n


def tune_double(args, **options):
    if "configs" not in options:
        options.setdefault("space", BLOCKS)
    return smarttune.optimize(double, args, grid=over_n, **options)


def blocks(*sizes):
    return [triton.Config({"BLOCK": size}) for size in sizes or BLOCKS["BLOCK"]]


def autotuned(kernel=double, **options):
    """A new tuner, which knows only what a new process would."""
    if "space" not in options:
        options.setdefault("configs", blocks())
    return smarttune.autotune(**{"key": ["n"]} | options)(kernel)


def doubles(tuner, device, n=200, dtype=torch.float32):
    """Launch, check the output, and give the config."""
    x, out, _ = vectors(device, n, dtype)
    tuner[over_n](x, out, n)
    assert torch.equal(out, 2 * x)
    return tuner.best_config


def block_of_n(bench, configs, args, kwargs):
    """A policy that makes the winner certain: the largest block that is at most a quarter of n."""
    fitting = [config for config in configs if config.kwargs["BLOCK"] <= args[2] / 4] or configs[:1]
    return fitting[-1], bench.many(configs)


def with_faults(*faults):
    """Three sound configs, and one for each fault."""
    return [*blocks(), *(triton.Config({"BLOCK": 1024, "FAULT": fault}) for fault in faults)]


def statuses(result):
    return sorted(str(trial.status) for trial in result.trials)


def faulty(result):
    return {trial.config["FAULT"]: trial for trial in result.trials if trial.config.get("FAULT")}


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start_script(folder, source, *args, **environment):
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(source))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return subprocess.Popen(
        [sys.executable, str(script), *args],
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_script(folder, source, *args, **environment):
    process = start_script(folder, source, *args, **environment)
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return output, errors
