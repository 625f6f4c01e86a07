"""Sweep a fused MoE layer over 18 batch sizes from empty caches, and estimate what serial brute force would take.

    python -m experiments.benchmarks.moe [--sizes 16 256] [--sample 16] [--beside CHECKOUT]

The sweep checks every config against PyTorch, and its time includes the workers' start and making the inputs and the
references. Each winner is then checked again in another process, and timed in turns with the other checkout's.

Brute force is estimated from a random sample of the configs. One process with an empty Triton cache compiles each in
turn, and at every batch size captures it in a graph and replays that 20 times. A config that does not fit counts the
time that it takes to fail. The estimate is a lower bound: it leaves out that process's start and the checking of
outputs, and a config that is cut off at `--limit` counts only the limit.
"""

import contextlib
import functools
import multiprocessing
import os
import random
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import triton

import smarttune
from experiments.moe import BATCH_SIZES, CONFIGS, SPACE, Layer, moe, reference
from experiments.processes import checkouts, empty_caches, in_new_process
from experiments.reporting import log, make_parser, print_header, print_row, require_gpu
from experiments.timing import Graphs, relative_error, time_in_turns

REPLAYS = 20
COMPARED_ROUNDS = 60
# Rounding to bfloat16 between the steps gives a relative error of about 0.004.
TOLERANCE = 0.02


def sweep(sizes: list[int]) -> dict[str, Any]:
    layer = Layer()

    def launch(tokens: int) -> dict[str, Any]:
        args = layer.inputs(tokens)
        return {"kernel": moe, "args": args, "space": SPACE, "expected": {"return": reference(*args)}}

    with empty_caches():
        result = smarttune.sweep(launch, [{"tokens": tokens} for tokens in sizes])
    print(result, flush=True)
    if result.failed:
        raise SystemExit(1)
    return {"seconds": result.seconds, "winners": [dict(row.winners[0].config) for row in result.rows]}


def compare(sizes: list[int], sweeps: dict[str, dict[str, Any]]) -> None:
    """Check the winners, and time them in turns."""
    layer = Layer()
    inputs = [layer.inputs(tokens) for tokens in sizes]
    calls = [
        [functools.partial(moe, *args, **each["winners"][at]) for each in sweeps.values()]
        for at, args in enumerate(inputs)
    ]
    smarttune.warmup(lambda: [call() for own in calls for call in own])
    ratios = []
    for tokens, args, own in zip(sizes, inputs, calls, strict=True):
        expected = reference(*args)
        graphs = Graphs()
        for call in own:
            if not (error := relative_error(call(), expected)) <= TOLERANCE:
                raise SystemExit(f"a winner for {tokens} tokens has a relative error of {error:.3g}")
            graphs.add(call)
        times = time_in_turns(graphs.replays, COMPARED_ROUNDS)
        ratios.append([ms / times[-1] for ms in times])
    print_header("Checkout", "Seconds", "Winners over the last row's", "At worst")
    for (label, each), own_ratios in zip(sweeps.items(), zip(*ratios, strict=True), strict=True):
        print_row(label, f"{each['seconds']:.1f}", f"{statistics.fmean(own_ratios):.3f}", f"{max(own_ratios):.3f}")


def time_config(args: Sequence[torch.Tensor], config: dict[str, int]) -> None:
    graphs = Graphs()
    graphs.add(functools.partial(moe, *args, **config))
    time_in_turns(graphs.replays, REPLAYS)


def try_in_turn(layer: Layer, sizes: list[int], configs: list[dict[str, int]], parent: Connection) -> None:
    """Runs in a new process. It says when it is ready, and then sends each config's outcome and seconds."""
    os.setsid()  # Killing the group then ends a running ptxas too.
    inputs = [layer.inputs(tokens) for tokens in sizes]
    # A config from outside the space pays for what is done only once, such as compiling the routing kernels.
    time_config(inputs[0], CONFIGS[0] | {"num_stages": 1})
    parent.send("ready")
    for config in configs:
        began = time.perf_counter()
        outcome = "ok"
        try:
            for args in inputs:
                time_config(args, config)
        except triton.TritonError as error:
            outcome = type(error).__name__
        parent.send((outcome, time.perf_counter() - began))


def brute_force(layer: Layer, sizes: list[int], configs: list[dict[str, int]], limit: float) -> Iterator[Any]:
    """Each config with its outcome and seconds. Only a kill stops the compiler, so a cut-off takes a new process."""
    context = multiprocessing.get_context("spawn")
    waiting = list(configs)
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


def estimate_brute_force(sizes: list[int], count: int, limit: float) -> None:
    costs = []
    for config, outcome, seconds in brute_force(Layer(), sizes, random.Random(0).sample(CONFIGS, count), limit):
        log({"config": config, "outcome": outcome, "seconds": seconds})
        costs.append(seconds)
    total = len(CONFIGS) * statistics.mean(costs)
    error = len(CONFIGS) * statistics.stdev(costs) / count**0.5
    print(f"Brute force over {len(CONFIGS):,} configs takes at least {total:,.0f} s (standard error {error:,.0f}).")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=BATCH_SIZES, metavar="TOKENS")
    parser.add_argument("--sample", type=int, default=16, help="configs to estimate brute force from; 0 skips it")
    parser.add_argument("--limit", type=float, default=10.0, help="seconds after which a sampled config is cut off")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="also measure this checkout of smarttune")
    options = parser.parse_args()
    if options.sample and not 2 <= options.sample <= len(CONFIGS):
        parser.error(f"--sample must be 0, or from 2 to {len(CONFIGS)}")
    require_gpu()
    paths = checkouts(options.beside)
    sweeps = {label: in_new_process(sweep, options.sizes, checkout=path) for label, path in paths.items()}
    log(sweeps)
    with empty_caches():
        compare(options.sizes, sweeps)
    if options.sample:
        with empty_caches():
            estimate_brute_force(options.sizes, options.sample, options.limit)


if __name__ == "__main__":
    main()
