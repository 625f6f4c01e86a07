"""Sweep a fused MoE layer over 18 batch sizes from empty caches, and estimate what serial brute force would take.

    python -m experiments.benchmarks.moe [--sizes 16 256] [--sample 16] [--winners winners.json]

The sweep checks every config against PyTorch, and its time includes the workers' start and making the inputs and the
references. Each winner is then checked again in this process.

Brute force is estimated from a random sample of the configs. One process with an empty Triton cache compiles each in
turn, and at every batch size captures it in a graph and replays that 20 times. A config that does not fit counts the
time that it takes to fail. The estimate is a lower bound: it leaves out that process's start and the checking of
outputs, and a config that is cut off at `--limit` counts only the limit.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import triton

import smarttune
from experiments.moe import BATCH_SIZES, CONFIGS, SPACE, Layer, brief, moe, reference, time_configs
from experiments.processes import cache_variables
from experiments.timing import relative_error
from smarttune.engine.events import Listener
from smarttune.engine.result import Result
from smarttune.engine.session import SESSION

REPLAYS = 20
# Rounding to bfloat16 between the steps gives a relative error of about 0.004.
TOLERANCE = 0.02


def sweep(layer: Layer, sizes: list[int]) -> tuple[dict[int, Any], float]:
    """The winners by batch size, and the seconds that it took to find them."""

    def launch(tokens: int) -> dict[str, Any]:
        print(f"batch size {tokens}:", flush=True)
        args = layer.inputs(tokens)
        return {"kernel": moe, "args": args, "space": SPACE, "expected": {"return": reference(*args)}}

    def report(breakdown: Mapping[str, float], result: Result | None) -> None:
        statuses = Counter(str(trial.status) for trial in result.trials) if result else {}
        print(f"    {sum(breakdown.values()):.1f} s, {dict(statuses)}", flush=True)

    began = time.perf_counter()
    with SESSION.listening(Listener(on_search=report)):
        result = smarttune.sweep(launch, [{"tokens": tokens} for tokens in sizes])
    seconds = time.perf_counter() - began
    print(f"\n{result}\n\nThe sweep took {seconds:.1f} s (goal: at most 120 s).\n", flush=True)
    return {row.shape["tokens"]: dict(row.winners[0].config) for row in result.rows if row.winners}, seconds


def is_right(layer: Layer, tokens: int, config: dict[str, int]) -> bool:
    args = layer.inputs(tokens)
    error = relative_error(moe(*args, **config), reference(*args))
    print(f"| {tokens} | {brief(config)} | {error:.4f} | {'right' if error <= TOLERANCE else 'WRONG'} |", flush=True)
    return error <= TOLERANCE


def try_in_turn(layer: Layer, sizes: list[int], configs: list[dict[str, int]], parent: Connection) -> None:
    """Runs in a new process. It says when it is ready, and then sends each config's outcome and seconds."""
    os.setsid()  # Killing the group then ends a running ptxas too.
    inputs = [layer.inputs(tokens) for tokens in sizes]
    # A config from outside the space pays for what is done only once, such as compiling the routing kernels.
    time_configs(inputs[0], [CONFIGS[0] | {"num_stages": 1}], REPLAYS)
    parent.send("ready")
    for config in configs:
        began, outcome = time.perf_counter(), "ok"
        try:
            for args in inputs:
                time_configs(args, [config], REPLAYS)
        except triton.TritonError as error:
            outcome = type(error).__name__
        parent.send((outcome, time.perf_counter() - began))


def brute_force(layer: Layer, sizes: list[int], configs: list[dict[str, int]], limit: float) -> Iterator[Any]:
    """Each config with its outcome and seconds. Only a kill stops the compiler, so a cut-off takes a new process."""
    context, waiting = multiprocessing.get_context("spawn"), list(configs)
    while waiting:
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=try_in_turn, args=(layer, sizes, waiting, theirs))
        process.start()
        theirs.close()
        assert process.pid is not None
        try:
            ours.recv()
            while waiting and ours.poll(limit):
                yield waiting.pop(0), *ours.recv()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        if waiting:
            yield waiting.pop(0), "cut off", limit


def compare_with_brute_force(sizes: list[int], count: int, limit: float, sweep_seconds: float) -> None:
    print("\n| Sampled config | Outcome | Seconds |\n|---|---|---|", flush=True)
    costs = []
    for config, outcome, seconds in brute_force(Layer(), sizes, random.Random(0).sample(CONFIGS, count), limit):
        print(f"| {brief(config)} | {outcome} | {seconds:.2f} |", flush=True)
        costs.append(seconds)
    mean, error = statistics.mean(costs), statistics.stdev(costs) / count**0.5
    total, total_error = len(CONFIGS) * mean, len(CONFIGS) * error
    print(
        f"\nA config takes {mean:.2f} +- {error:.2f} s (standard error; cut off at {limit:g} s), "
        f"so all {len(CONFIGS):,} take at least {total:,.0f} +- {total_error:,.0f} s.\n"
        f"That is {total / sweep_seconds:.1f} +- {total_error / sweep_seconds:.1f} times the sweep's "
        f"{sweep_seconds:.1f} s (goal: at least 30).",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=BATCH_SIZES, metavar="TOKENS")
    parser.add_argument("--sample", type=int, default=16, help="configs to estimate brute force from; 0 skips it")
    parser.add_argument("--limit", type=float, default=10.0, help="seconds after which a sampled config is cut off")
    parser.add_argument("--winners", type=Path, help="a JSON file to write the winners to, by batch size")
    options = parser.parse_args()
    if options.sample and not 2 <= options.sample <= len(CONFIGS):
        parser.error(f"--sample must be 0, or from 2 to {len(CONFIGS)}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores\n", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ |= cache_variables(Path(scratch, "sweep"))
        layer = Layer()
        winners, seconds = sweep(layer, options.sizes)
        if options.winners:
            options.winners.write_text(json.dumps(winners, indent=1) + "\n")
        print("| Tokens | Winner | Relative error | Output |\n" + "|---" * 4 + "|")
        verdicts = [tokens in winners and is_right(layer, tokens, winners[tokens]) for tokens in options.sizes]
        if not all(verdicts):
            raise SystemExit("some batch sizes have no winner, or a wrong one")
        if options.sample:
            os.environ |= cache_variables(Path(scratch, "brute_force"))
            compare_with_brute_force(options.sizes, options.sample, options.limit, seconds)


if __name__ == "__main__":
    main()
