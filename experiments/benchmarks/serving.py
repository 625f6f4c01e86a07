"""A serving loop over the 1,500-config matmul in background mode, with a new M every few steps.

    python -m experiments.benchmarks.serving [--seconds 30]

A step is 32 launches and a wait for the GPU. One M of each specialisation is tuned first, from empty caches. The loop
then runs while searches go on, and once more over the same steps and configs with no search.

With no GPU the launches are left out and the matrices are tiny, so only smarttune's own work on the host is measured.
The searches are real.
"""

import argparse
import logging
import logging.handlers
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import smarttune
from experiments.processes import cache_variables
from smarttune.demo.matmul import SPACE, grid, matmul
from smarttune.engine.session import SESSION
from smarttune.store.winners import stored_winners

LAUNCHES, STEPS_PER_KEY = 32, 4
ON_GPU = torch.cuda.is_available()
WIDTH, MAX_M = (4096, 4096) if ON_GPU else (32, 4096)
# With no GPU, a step waits for so many seconds, about as long as 32 launches take on one.
DRY_STEP_SECONDS = 0.003


class Server:
    """The matmul under the decorator, with its weights."""

    def __init__(self) -> None:
        self.tuner: Any = smarttune.autotune(space=SPACE, key=["M", "N", "K"], mode="background")(matmul)
        self._options: dict[str, Any] = {"device": "cuda" if ON_GPU else "cpu", "dtype": torch.float16}
        self._weights = torch.randn(WIDTH, WIDTH, **self._options)
        self._tokens = torch.randn(MAX_M, WIDTH, **self._options)
        if not ON_GPU:
            self.tuner._dispatcher._launcher, self.tuner._dispatcher._has_launcher = lambda *_, **__: None, True

    def step(self, m: int, *, checks: bool = False, launches: int = LAUNCHES) -> float:
        """Gives the host's seconds for the first launch."""
        tokens, times = self._tokens[:m].clone(), []
        for _ in range(launches):
            out, began = torch.empty(m, WIDTH, **self._options), time.perf_counter()
            self.tuner[grid](tokens, self._weights, out, m, WIDTH, WIDTH)
            times.append(time.perf_counter() - began)
        if not ON_GPU:
            time.sleep(DRY_STEP_SECONDS)
        elif checks:
            torch.testing.assert_close(out, tokens @ self._weights, rtol=2e-2, atol=0.5)
        else:
            torch.cuda.synchronize()
        return times[0]


def trial_seconds(server: Server, m: int) -> float:
    """What a new key's call would take if it waited for its guess's trial, with nothing else going on."""
    logger, lines = logging.getLogger("smarttune"), logging.handlers.BufferingHandler(10_000)
    logger.addHandler(lines)
    logger.setLevel(logging.DEBUG)
    began = time.time()
    server.step(m, launches=1)
    smarttune.wait()
    logger.removeHandler(lines)
    logger.setLevel(logging.NOTSET)
    return next(line.created for line in lines.buffer if line.levelno == logging.DEBUG) - began


def run(seconds: float) -> None:
    server, tuned_first = Server(), (1, 64, 100)
    for m in tuned_first:
        server.step(m, checks=True)
        smarttune.wait()
    sizes = [m for m in range(1, MAX_M + 1) if m not in tuned_first]
    random.Random(0).shuffle(sizes)
    # A trial under the interpreter says nothing about one on a GPU.
    with_trial = [trial_seconds(server, sizes.pop()) for _ in range(3 if ON_GPU else 0)]
    host_times, configs, busy_steps, began = [], {}, 0, time.perf_counter()
    while sizes and time.perf_counter() - began < seconds:
        m = sizes.pop()
        host_times.append(server.step(m))
        for _ in range(STEPS_PER_KEY - 1):
            server.step(m)
        configs[m], busy_steps = server.tuner.best_config, busy_steps + (not smarttune.wait(0))
    busy_seconds = time.perf_counter() - began
    SESSION.background.cancel_all()
    dtypes = next(iter(server.tuner.cache))[3:]
    server.tuner.cache |= {(m, WIDTH, WIDTH, *dtypes): config for m, config in configs.items()}
    began = time.perf_counter()
    for m in configs:
        for _ in range(STEPS_PER_KEY):
            server.step(m)
    idle_seconds = time.perf_counter() - began
    for m in list(configs)[:50]:
        server.step(m, checks=True)
    p50, p99, worst = 1e3 * np.percentile(host_times, [50, 99, 100])
    print(torch.cuda.get_device_name() if ON_GPU else f"no GPU and no launches, on {os.cpu_count()} cores")
    print(f"{len(configs)} new keys in {busy_seconds:.1f} s; searches ran at {busy_steps / len(configs):.0%} of them")
    print(f"{len(stored_winners()) - len(tuned_first) - len(with_trial)} searches ended meanwhile")
    print(f"a new key's host time: median {p50:.1f} ms, 99th percentile {p99:.1f} ms, worst {worst:.1f} ms")
    if with_trial:
        print(f"if it waited for the trial of its guess: median {1e3 * np.median(with_trial):.0f} ms")
    print(f"throughput: {idle_seconds / busy_seconds:.1%} of idle")
    print(f"without the new keys' first launches: {idle_seconds / (busy_seconds - sum(host_times)):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=30.0, help="how long new keys keep coming")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(cache_variables(Path(folder)))
        run(options.seconds)


if __name__ == "__main__":
    main()
