"""The first step of one rank and of several, which share one GPU and start from empty caches.

    python -m experiments.benchmarks.ranks [--ranks 1 4] [--model kernels] [--one-store]

"kernels" has six serving kernels with large spaces, and a collective after each. The other models are those of
`cold_start`. Each rank has a store of its own, unless there is `--one-store`, and all share Triton's cache.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

import smarttune
from experiments.kernels.model import STEPS
from experiments.kernels.serving import SERVING_PROBLEMS
from experiments.processes import empty_caches, in_new_process, workers
from experiments.reporting import make_parser, print_header, print_row, require_gpu
from smarttune.engine.events import Decision, Listener
from smarttune.engine.session import SESSION

IDLE_SECONDS = 1.5


def kernels_step(device: str = "cuda") -> Callable[[], None]:
    launches = [(each, each.launch(each.shapes[0], device)) for each in SERVING_PROBLEMS.values()]

    def step() -> None:
        for problem, launch in launches:
            tuned = smarttune.autotune(space=problem.space, constraint=problem.allowed, key=[])(problem.kernel)
            tuned[launch.grid](*launch.args, **launch.fixed)
            dist.all_reduce(torch.ones(1))

    return step


MODELS: dict[str, Callable[[], Callable[[], Any]]] = {"kernels": kernels_step, **STEPS}


def first_step(model: str, rank: int, ranks: int, rendezvous: str, has_own_store: bool) -> dict[str, Any]:
    os.environ["SMARTTUNE_DIR"] += str(rank) * has_own_store
    step = MODELS[model]()
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=ranks)
    dist.barrier()
    decisions: list[Decision] = []
    began = time.perf_counter()
    with smarttune.install(), SESSION.listening(Listener(on_decision=decisions.append)):
        step()
    dist.barrier()
    seconds = time.perf_counter() - began
    time.sleep(IDLE_SECONDS)
    return {
        "seconds": seconds,
        "searches": sum(each.origin == "search" for each in decisions),
        "configs": [str(each.config) for each in decisions],
        "workers": len(workers()),
    }


def measure(model: str, ranks: int, *, has_own_store: bool) -> list[dict[str, Any]]:
    def run(rank: int) -> Any:
        return in_new_process(first_step, model, rank, ranks, str(caches / "rendezvous"), has_own_store)

    with empty_caches() as caches, ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(run, range(ranks)))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--model", choices=MODELS, default="kernels")
    parser.add_argument("--one-store", action="store_true")
    options = parser.parse_args()
    require_gpu()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", FLA_CACHE_RESULTS="0")
    print_header("Ranks", "First step (s)", "Searches by each", "Keys on which they differ", "Idle workers of each")
    for ranks in options.ranks:
        found = measure(options.model, ranks, has_own_store=not options.one_store)
        differing = sum(len(set(configs)) > 1 for configs in zip(*(each["configs"] for each in found), strict=True))
        searches, idle = ([each[name] for each in found] for name in ("searches", "workers"))
        print_row(ranks, f"{max(each['seconds'] for each in found):.1f}", searches, differing, idle)


if __name__ == "__main__":
    main()
