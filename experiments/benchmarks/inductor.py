"""Compile two decoder layers from empty caches, with Inductor's own tuners and with smarttune.

    python -m experiments.benchmarks.inductor [--jobs training decoding descent] [--tuners default smarttune inductor]

"training" is a forward and backward pass with a loss, and "decoding" a step for 16 rows, both under max-autotune.
"descent" is the training step with only coordinate descent turned on. Each tuner gets a new process. "default" is plain
`torch.compile`, and "again" has the caches that "smarttune" has left. Tuning is what a first step takes beyond that of
"default", and a step's time is that of its kernels. cuBLAS's share of that varies with the GPU's temperature, so the
Triton kernels are also given by themselves.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

import smarttune
from experiments.processes import cache_variables, empty_caches, in_new_process
from experiments.reporting import after_each_search, log, make_parser, print_header, print_row, require_gpu
from experiments.timing import kernel_ms, largest_error

TUNERS = ("default", "smarttune", "again", "inductor")
JOBS: dict[str, dict[str, Any]] = {
    "training": {"mode": "max-autotune-no-cudagraphs"},
    "decoding": {"mode": "max-autotune-no-cudagraphs"},
    "descent": {"options": {"coordinate_descent_tuning": True}},
}
ROWS, CACHED = 16, 256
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
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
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


def next_logits(weights: Weights, tokens: torch.Tensor, caches: torch.Tensor) -> torch.Tensor:
    """One token for each row. `caches` has each layer's keys and values."""
    x = functional.embedding(tokens, weights["embedding"])
    for layer in range(LAYERS):
        qkv = functional.linear(normed(x, weights[f"norm{2 * layer}"]), weights[f"qkv{layer}"])
        q, k, v = qkv.unflatten(-1, (3, -1, 1, HEAD)).unbind(1)
        caches[layer, :, :, :, -1:] = torch.stack([k, v])
        mixed = functional.scaled_dot_product_attention(q, *caches[layer])
        x = x + functional.linear(mixed.flatten(1), weights[f"out{layer}"])
        gate, up = functional.linear(normed(x, weights[f"norm{2 * layer + 1}"]), weights[f"up{layer}"]).chunk(2, -1)
        x = x + functional.linear(functional.silu(gate) * up, weights[f"down{layer}"])
    return functional.linear(normed(x, weights[f"norm{2 * LAYERS}"]), weights["head"])


def step_of(job: str) -> tuple[Callable[..., torch.Tensor], Callable[[Any], Sequence[torch.Tensor]]]:
    """The function to compile, and what makes a step with it."""
    weights = make_weights(WIDTH, VOCABULARY, "cuda")
    if job != "decoding":
        tokens = torch.randint(VOCABULARY, (BATCH, TOKENS), device="cuda")
        return loss_of, lambda function: torch.autograd.grad(function(weights, tokens), list(weights.values()))
    tokens = torch.randint(VOCABULARY, (ROWS,), device="cuda")
    caches = torch.randn(LAYERS, 2, ROWS, WIDTH // HEAD, CACHED, HEAD, device="cuda").bfloat16()
    return next_logits, torch.no_grad()(lambda function: [function(weights, tokens, caches)])


def measure(job: str, tuner: str) -> dict[str, Any]:
    torch.manual_seed(0)
    function, step = step_of(job)
    eager = step(function)
    installation = smarttune.install(inductor=tuner in ("smarttune", "again"))
    compiled = torch.compile(function, **({} if tuner == "default" else JOBS[job]))
    began = time.perf_counter()
    with after_each_search():
        step(compiled)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    log({"job": job, "tuner": tuner, "report": str(installation)})
    return {
        "seconds": seconds,
        "ms": statistics.median(kernel_ms(lambda: step(compiled)) for _ in range(3)),
        "triton_ms": statistics.median(kernel_ms(lambda: step(compiled), "triton_") for _ in range(3)),
        "error": largest_error(step(compiled), eager),
        "searches": installation.searches,
        "left": len(installation.left_to_inductor),
    }


def by_each_tuner(measure: Callable[[str, str], Any], job: str, tuners: Sequence[str]) -> Iterator[tuple[str, Any]]:
    with empty_caches() as scratch:
        for tuner in tuners:
            os.environ |= cache_variables(scratch / ("smarttune" if tuner == "again" else tuner))
            yield tuner, in_new_process(measure, job, tuner)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--tuners", nargs="+", choices=TUNERS, default=TUNERS)
    options = parser.parse_args()
    require_gpu()
    times = "Step (ms)", "Its Triton kernels (ms)"
    print_header("Job", "Tuner", "First step (s)", "Searches", "Left to Inductor", *times, "Largest error")
    for job in options.jobs:
        for tuner, row in by_each_tuner(measure, job, options.tuners):
            cells = "{seconds:.1f} | {searches} | {left} | {ms:.3f} | {triton_ms:.3f} | {error:.4f}"
            print_row(job, tuner, cells.format(**row))


if __name__ == "__main__":
    main()
