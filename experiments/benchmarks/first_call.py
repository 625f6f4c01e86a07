"""A library's first forward and backward pass in background mode, beside stock Triton with nothing to tune.

    pip install fla-core liger-kernel && python -m experiments.benchmarks.first_call [--only chunk_gla] [--runs 2]

Each side starts in a new process with empty caches. For Triton's side, every list is cut to its first config. A last
process then times later calls in turns: with the winners of background mode, and with those of blocking mode, which
searches anew on the binaries that background mode has left. All processes import their libraries at once, and then take
turns. An operation takes about a minute.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import smarttune
from experiments.benchmarks import fla
from experiments.benchmarks.fla import seconds, tuners
from experiments.processes import run_part

OPERATIONS = [*fla.OPERATIONS, "liger_fused_moe"]
# An operation's processes, each with the name of its folder of caches.
PARTS = {"triton": "triton", "background": "ours", "later": "ours"}
TOKENS, EXPERTS, TOP_K, HIDDEN, WIDTH = 2048, 32, 4, 2048, 768
Call = Callable[[], list[torch.Tensor]]


def moe_calls(device: str = "cuda") -> list[Call]:
    """Liger's fused MoE and the same in PyTorch, each giving the output and all gradients."""
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    torch.manual_seed(0)
    x, upstream = (torch.randn(TOKENS, HIDDEN, device=device).bfloat16() for _ in range(2))
    up = (torch.randn(EXPERTS, 2 * WIDTH, HIDDEN, device=device) / HIDDEN**0.5).bfloat16()
    down = (torch.randn(EXPERTS, HIDDEN, WIDTH, device=device) / WIDTH**0.5).bfloat16()
    scores, chosen = torch.randn(TOKENS, EXPERTS, device=device).topk(TOP_K)
    weights, chosen = scores.softmax(-1).bfloat16(), chosen.int()
    inputs = [each.requires_grad_() for each in (x, up, down, weights)]

    def naive() -> torch.Tensor:
        out = torch.zeros(x.shape, device=device)
        for expert in range(EXPERTS):
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            gate, value = (x[rows].float() @ up[expert].float().T).chunk(2, dim=-1)
            result = (torch.nn.functional.silu(gate) * value) @ down[expert].float().T
            out = out.index_add(0, rows, result * weights[rows, places, None].float())
        return out

    def with_gradients(out: torch.Tensor) -> list[torch.Tensor]:
        return [out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype))]

    return [
        lambda: with_gradients(LigerFusedMoEFunction.apply(x, up, down, chosen, weights)),
        lambda: with_gradients(naive()),
    ]


def make_calls(name: str) -> list[Call]:
    return fla.make_calls(name) if name in fla.OPERATIONS else moe_calls()


def first_call(side: str, name: str) -> None:
    fast, naive = make_calls(name)
    if side == "triton":
        for tuner in tuners():
            tuner.configs = tuner.configs[:1]
    installation = None if side == "triton" else smarttune.install("background")
    began, results = time.perf_counter(), list[torch.Tensor]()
    row: dict[str, Any] = {"first": seconds(lambda: results.extend(fast()))}
    if installation is not None:
        smarttune.wait()
    row |= {"tuned": time.perf_counter() - began, "report": str(installation)}
    pairs = zip(results, naive(), strict=True)
    row["error"] = max(((ours.float() - true.float()).norm() / true.float().norm()).item() for ours, true in pairs)
    print(json.dumps(row), flush=True)


def later_calls(name: str) -> None:
    call, caches, searches = make_calls(name)[0], {}, {}
    all_tuners = tuners()
    # The first finds what background mode has stored, and the second replaces it.
    for mode in ("tune", "retune"):
        caches[mode] = [(tuner, dict[Any, Any]()) for tuner in all_tuners]
        for tuner, cache in caches[mode]:
            tuner.cache = cache
        with smarttune.install(mode) as installation:
            call()
        searches[mode] = installation.searches
    times: dict[str, list[Counter[str]]] = {mode: [] for mode in caches}
    for mode in [*caches] * 5:
        for tuner, cache in caches[mode]:
            tuner.cache = cache
        call()
        times[mode].append(kernel_microseconds(call))
    medians = {mode: statistics.median(each.total() for each in rounds) for mode, rounds in times.items()}
    by_kernel = {
        name: [round(statistics.median(each[name] for each in rounds), 1) for rounds in times.values()]
        for (tuner, ours), (_, theirs) in zip(*caches.values(), strict=True)
        if ours != theirs and (name := tuner.base_fn.__name__)
    }
    print(json.dumps(medians | {"missing": searches["tune"], "with other winners": by_kernel}), flush=True)


def kernel_microseconds(call: Call, repeats: int = 10) -> Counter[str]:
    """A call's GPU time by kernel. Events would include the host's time, since an operation may wait for the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(call, repeats)
    return Counter({each.key: each.self_device_time_total / repeats for each in profile.key_averages()})


def measure(names: list[str]) -> Iterator[str]:
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            rows = [
                run_part(__spec__.name, ["--part", part, name], Path(folder, own))[0] for part, own in PARTS.items()
            ]
        yield table_row(name, *rows)


def table_row(name: str, stock: dict[str, Any], ours: dict[str, Any], later: dict[str, Any]) -> str:
    print(name, json.dumps([stock, ours, later]), file=sys.stderr, flush=True)
    first, tuned = (f"{ours[each]:.1f} s, {ours[each] / stock['first']:.2f}x" for each in ("first", "tuned"))
    cells = [name, f"{stock['first']:.1f} s", first, tuned, f"{later['tune'] / later['retune']:.3f}", later["missing"]]
    return "| " + " | ".join(map(str, [*cells, f"{ours['error']:.4f} / {stock['error']:.4f}"])) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=OPERATIONS, action="append", help="measure just this operation")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        side, name = options.part
        later_calls(name) if side == "later" else first_call(side, name)
        return
    print(f"{torch.cuda.get_device_name()}\n")
    titles = "Untuned Triton | First call | Until `wait()` | Later, over blocking | Keys left | Error, ours / Triton's"
    print(f"| Operation | {titles} |\n{'|---' * 7}|")
    for _ in range(options.runs):
        for row in measure(options.only or OPERATIONS):
            print(row, flush=True)
    return


if __name__ == "__main__":
    main()
