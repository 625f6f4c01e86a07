"""Compile FlexAttention for five masks from empty caches, with Inductor's own tuner and with smarttune.

    python -m experiments.benchmarks.flex [--masks causal window] [--tuners default smarttune inductor]

Each tuner gets a new process. "default" is plain `torch.compile`, and the others have max-autotune without coordinate
descent. "again" has the caches that "smarttune" has left. The kernels' times are the profiler's, in bfloat16.
"""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import smarttune
from experiments.benchmarks.inductor import TUNERS, by_each_tuner
from experiments.reporting import after_each_search, log, make_parser, print_header, print_row, require_gpu
from experiments.timing import kernel_ms, relative_error


class Shape(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    head_size: int


SHAPES = {
    "causal": Shape(4, 16, 16, 4096, 4096, 128),
    "window": Shape(4, 16, 16, 4096, 4096, 64),
    "documents": Shape(1, 32, 8, 16384, 16384, 128),
    "soft_cap": Shape(2, 16, 8, 4096, 4096, 256),
    "decoding": Shape(16, 32, 8, 1, 8192, 128),
}
WINDOW, DOCUMENT, CAP = 256, 400, 50.0
# The output is compared with eager mode's for the first so many queries.
COMPARED = 512


def options_for(name: str, queries: int) -> dict[str, Any]:
    shape = SHAPES[name]
    generator = torch.Generator("cuda").manual_seed(0)
    document = (torch.rand(shape.keys, device="cuda", generator=generator) < 1 / DOCUMENT).cumsum(0)
    lengths = torch.randint(shape.keys // 2, shape.keys, (shape.batch,), device="cuda", generator=generator)
    rule = {
        "window": lambda b, h, i, j: (i >= j) & (i - j < WINDOW),
        "documents": lambda b, h, i, j: (i >= j) & (document[i] == document[j]),
        "decoding": lambda b, h, i, j: j < lengths[b],
    }.get(name, lambda b, h, i, j: i >= j)
    return {
        "block_mask": create_block_mask(rule, shape.batch if name == "decoding" else None, None, queries, shape.keys),
        "score_mod": (lambda score, b, h, i, j: CAP * torch.tanh(score / CAP)) if name == "soft_cap" else None,
        "enable_gqa": shape.heads != shape.key_heads,
    }


def measure(name: str, tuner: str) -> dict[str, Any]:
    def forward() -> torch.Tensor:
        return compiled(q, k, v, **options)

    def backward() -> Sequence[torch.Tensor]:
        return torch.autograd.grad(out, (q, k, v), weights, retain_graph=True) if q.requires_grad else ()

    def microseconds(call: Any) -> float:
        return 1e3 * statistics.median(kernel_ms(call, "triton_tem") for _ in range(3))

    shape = SHAPES[name]
    sizes = (shape.heads, shape.queries), *[(shape.key_heads, shape.keys)] * 2
    q, k, v = (
        torch.randn(shape.batch, *each, shape.head_size, device="cuda").bfloat16().requires_grad_(name != "decoding")
        for each in sizes
    )
    weights = torch.randn_like(q)
    options = options_for(name, shape.queries)
    installation = smarttune.install(inductor=tuner in ("smarttune", "again"))
    torch._functorch.config.donated_buffer = False
    compiled = torch.compile(flex_attention, dynamic=False, options={"max_autotune": tuner != "default"})
    began = time.perf_counter()
    with after_each_search():
        out = forward()
        backward()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    log({"mask": name, "tuner": tuner, "report": str(installation)})
    compared = min(COMPARED, shape.queries)
    with torch.no_grad():
        eager = flex_attention(q[:, :, :compared], k, v, **options_for(name, compared))
    return {
        "seconds": seconds,
        "searches": installation.searches,
        "forward": microseconds(forward),
        "backward": microseconds(backward),
        "error": relative_error(out[:, :, :compared], eager),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--masks", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tuners", nargs="+", choices=TUNERS, default=TUNERS)
    options = parser.parse_args()
    require_gpu()
    print_header("Mask", "Tuner", "First step (s)", "Searches", "Forward (us)", "Backward (us)", "Error")
    for name in options.masks:
        for tuner, row in by_each_tuner(measure, name, options.tuners):
            print_row(
                name, tuner, "{seconds:.1f} | {searches} | {forward:.1f} | {backward:.1f} | {error:.4f}".format(**row)
            )


if __name__ == "__main__":
    main()
