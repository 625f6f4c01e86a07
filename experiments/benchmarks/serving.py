"""A serving loop over the 1,500-config matmul in background mode, with a new M every few steps.

    python -m experiments.benchmarks.serving [--seconds 30]

A step is 32 launches and a wait for the GPU. One M of each specialisation is tuned first, from empty caches. The loop
then runs while searches go on. A second process repeats its steps with the same configs, and with no search.
"""

import random
import time
from typing import Any

import numpy as np
import torch
import triton

import smarttune
from experiments.processes import empty_caches, in_new_process
from experiments.reporting import make_parser, require_gpu
from smarttune.demo.matmul import SPACE, grid, matmul

LAUNCHES = 32
STEPS_PER_KEY = 4
WIDTH = 4096
# Triton specialises a kernel for 1, for multiples of 16 and for other sizes.
TUNED_FIRST = (1, 64, 100)


class Server:
    """The matmul under the decorator, with its weights."""

    def __init__(self) -> None:
        self.tuner: Any = smarttune.autotune(space=SPACE, key=["M", "N", "K"], mode="background")(matmul)
        self.weights = torch.randn(WIDTH, WIDTH, device="cuda", dtype=torch.float16)
        self.tokens = torch.randn_like(self.weights)
        for m in TUNED_FIRST:
            self.step(m, check=True)
            smarttune.wait()

    def step(self, m: int, *, check: bool = False) -> float:
        """Run one step, and give the host's seconds for its first launch."""
        tokens = self.tokens[:m].clone()
        times = []
        for _ in range(LAUNCHES):
            out = torch.empty_like(tokens)
            began = time.perf_counter()
            self.tuner[grid](tokens, self.weights, out, m, WIDTH, WIDTH)
            times.append(time.perf_counter() - began)
        torch.cuda.synchronize()
        if check:
            torch.testing.assert_close(out, tokens @ self.weights, rtol=2e-2, atol=0.5)
        return times[0]

    def serve(self, m: int) -> float:
        """Run all the steps of one key, and give the host's seconds for its first launch."""
        times = [self.step(m) for _ in range(STEPS_PER_KEY)]
        return times[0]


def with_searches(seconds: float) -> tuple[float, list[tuple[int, dict[str, int]]]]:
    """Serve new keys. Gives the elapsed time, and each M with the config that it was launched with."""
    server = Server()
    sizes = [m for m in range(1, WIDTH + 1) if m not in TUNED_FIRST]
    random.Random(0).shuffle(sizes)
    host_times = []
    configs = []
    began = time.perf_counter()
    while sizes and time.perf_counter() - began < seconds:
        m = sizes.pop()
        host_times.append(server.serve(m))
        configs.append((m, server.tuner.best_config.all_kwargs()))
    elapsed = time.perf_counter() - began
    median, p99, worst = 1e3 * np.percentile(host_times, [50, 99, 100])
    print(f"{len(configs)} new keys in {elapsed:.1f} s; {len(server.tuner.cache) - len(TUNED_FIRST)} searches ended")
    print(f"a new key's host time: median {median:.1f} ms, 99th percentile {p99:.1f} ms, worst {worst:.1f} ms")
    return elapsed, configs


def with_known_keys(configs: list[tuple[int, dict[str, int]]]) -> float:
    """The seconds of the same steps, after an untimed pass that loads each binary and checks its output."""
    server = Server()
    dtypes = next(iter(server.tuner.cache))[3:]
    for m, config in configs:
        options = {name: config.pop(name) for name in list(config) if name.startswith("num_")}
        server.tuner.cache[(m, WIDTH, WIDTH, *dtypes)] = triton.Config(config, **options)
        server.step(m, check=True)
    began = time.perf_counter()
    for m, _ in configs:
        server.serve(m)
    return time.perf_counter() - began


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=30.0, help="how long new keys keep coming")
    options = parser.parse_args()
    require_gpu()
    with empty_caches():
        busy_seconds, configs = in_new_process(with_searches, options.seconds)
        idle_seconds = in_new_process(with_known_keys, configs)
    print(f"throughput: {idle_seconds / busy_seconds:.1%} of that with known keys and no search")


if __name__ == "__main__":
    main()
