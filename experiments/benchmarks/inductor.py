"""Compile two decoder layers and a loss from empty caches, with Inductor's coordinate descent and with smarttune.

    python -m experiments.benchmarks.inductor [--tuners none smarttune again descent]

Each tuner gets a new process. "none" has the same graph and keeps Inductor's first configs, and "again" has the caches
that "smarttune" has left. A tuner's time is what it adds to the first forward and backward pass of "none".
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import smarttune
from experiments.processes import run_part
from experiments.timing import relative_error
from smarttune.engine.events import Listener
from smarttune.engine.result import Result
from smarttune.engine.session import SESSION

TUNERS = ("none", "smarttune", "again", "descent")
BATCH, TOKENS, WIDTH, HEAD, VOCABULARY, LAYERS = 4, 1024, 2048, 128, 32_000, 2
Weights = dict[str, torch.Tensor]


def make_weights(width: int, vocabulary: int, device: str) -> Weights:
    shapes = {"qkv": (3 * width, width), "out": (width, width), "up": (6 * width, width), "down": (width, 3 * width)}
    shapes = {f"{name}{layer}": shape for layer in range(LAYERS) for name, shape in shapes.items()}
    shapes |= {"embedding": (vocabulary, width), "head": (vocabulary, width)}
    weights = {name: torch.randn(shape, device=device) * shape[1] ** -0.5 for name, shape in shapes.items()}
    weights |= {f"norm{place}": torch.ones(width, device=device) for place in range(2 * LAYERS + 1)}
    return {name: weight.bfloat16().requires_grad_() for name, weight in weights.items()}


def normed(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def rotated(x: torch.Tensor) -> torch.Tensor:
    rates = 1e4 ** -torch.linspace(0, 1, HEAD // 2, device=x.device)
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * rates
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def loss_of(weights: Weights, tokens: torch.Tensor) -> torch.Tensor:
    x = functional.embedding(tokens, weights["embedding"])
    for layer in range(LAYERS):
        qkv = functional.linear(normed(x, weights[f"norm{2 * layer}"]), weights[f"qkv{layer}"])
        q, k, v = qkv.unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + functional.linear(mixed.transpose(1, 2).flatten(2), weights[f"out{layer}"])
        gate, up = functional.linear(normed(x, weights[f"norm{2 * layer + 1}"]), weights[f"up{layer}"]).chunk(2, -1)
        x = x + functional.linear(functional.silu(gate) * up, weights[f"down{layer}"])
    logits = functional.linear(normed(x, weights[f"norm{2 * LAYERS}"]), weights["head"])
    return functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(-1, 1).flatten())


def generated_ms(step: Any) -> float:
    """The GPU time of one step's generated kernels, by the profiler."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(5):
            step()
        torch.cuda.synchronize()
    return float(sum(each.device_time_total for each in profile.key_averages() if each.key[:7] == "triton_")) / 5e3


def log_search(phases: Mapping[str, float], result: Result | None) -> None:
    if result is not None:
        times = {"baseline_ms": result.baseline_ms, "ms": result.best_ms}
        counts = Counter("cached" if trial.cached and trial.ms else str(trial.status) for trial in result.trials)
        print(json.dumps({"seconds": sum(phases.values()), **times, "trials": counts, **phases}), file=sys.stderr)


def measure(tuner: str) -> dict[str, Any]:
    torch.manual_seed(0)
    weights, tokens = make_weights(WIDTH, VOCABULARY, "cuda"), torch.randint(VOCABULARY, (BATCH, TOKENS), device="cuda")

    def gradients(function: Any) -> tuple[torch.Tensor, ...]:
        return tuple(torch.autograd.grad(function(weights, tokens), list(weights.values())))

    eager = gradients(loss_of)
    installation = smarttune.install("frozen" if tuner == "none" else "tune", inductor=tuner != "descent")
    compiled = torch.compile(loss_of, options={"coordinate_descent_tuning": True})
    began = time.perf_counter()
    with SESSION.listening(Listener(on_search=log_search)):
        ours = gradients(compiled)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    errors = [relative_error(a, b) for a, b in zip(ours, eager, strict=True)]
    return {
        "seconds": seconds,
        "ms": statistics.median(generated_ms(lambda: gradients(compiled)) for _ in range(3)),
        "error": max(errors),
        "searches": installation.searches,
        "left": len(installation.left_to_inductor),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tuners", nargs="+", choices=TUNERS, default=TUNERS)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if options.child:
        print(json.dumps(measure(*options.tuners)))
        return
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores\n")
    headings = ["Tuner", "First step (s)", "Searches", "Left to Inductor", "Generated kernels (ms)", "Gradients' error"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for tuner in options.tuners:
            caches = Path(scratch, "smarttune" if tuner == "again" else tuner)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(caches / "inductor")
            (row,) = run_part(__spec__.name, ["--child", "--tuners", tuner], caches)
            figures = "{seconds:.1f} | {searches} | {left} | {ms:.3f} | {error:.4f}".format(**row)
            print(f"| {tuner} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
