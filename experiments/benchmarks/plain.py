"""Time Liger-Kernel's operations, unchanged, with and without `smarttune.install(plain=True)`, from empty caches.

    pip install --no-deps liger-kernel
    python -m experiments.benchmarks.plain [--only softmax geglu]

Each operation is captured in a CUDA graph, tuned by one call under the installation, and captured again. The two graphs
are replayed in turns, with restored inputs and a cold L2 cache. An operation that waits for the GPU cannot be captured,
so it is timed between events with and without the installation in turns, and its time includes the host's.

The error is that of the worst output, relative to PyTorch in float32. The host's time is that of an uncaptured call.
"""

import functools
import importlib.metadata
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from triton.runtime import KernelInterface

import smarttune
from experiments.processes import empty_caches
from experiments.reporting import make_parser, print_header, print_row, require_gpu
from experiments.timing import Graphs, largest_error, time_in_turns

Tensors = Sequence[torch.Tensor]
EPSILON = 1e-6
ROUNDS, HOST_CALLS = 201, 51
HEADINGS = (
    *("Operation", "Size", "Before (us)", "After (us)", "Before / after", "Tuning (s)"),
    *("Error before", "Error after", "Host before (us)", "Host after (us)"),
)


@dataclass(frozen=True)
class Operation:
    """`make(*size)` gives the inputs of Liger's function and of PyTorch's."""

    size: tuple[int, ...]
    make: Callable[..., Tensors]
    liger: Callable[..., Any]
    pytorch: Callable[..., Any]
    backward: bool = False
    can_be_captured: bool = True


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def rope_inputs(batch: int, length: int, heads: int, dim: int) -> Tensors:
    """Queries, a quarter as many keys, and the tables of cosines and sines."""
    angles = normal(1, length, dim // 2).repeat(1, 1, 2)
    q, k = (normal(batch, length, count, dim).transpose(1, 2) for count in (heads, heads // 4))
    return q, k, angles.cos(), angles.sin()


def rope(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Tensors:
    def rotate(x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat((-high, low), -1) * sin

    return rotate(q), rotate(k)


FORWARD = {
    "softmax": Operation((8192, 5000), lambda m, n: [normal(m, n)], LigerSoftmaxFunction.apply, lambda x: x.softmax(1)),
    "geglu": Operation(
        (4096, 9216),
        lambda m, n: [normal(m, n), normal(m, n)],
        LigerGELUMulFunction.apply,
        lambda a, b: F.gelu(a, approximate="tanh") * b,
    ),
    "swiglu": Operation(
        (4096, 14336), lambda m, n: [normal(m, n), normal(m, n)], LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b
    ),
    "rms_norm": Operation(
        (8192, 4096),
        lambda m, n: [normal(m, n), normal(n)],
        lambda x, w: LigerRMSNormFunction.apply(x, w, EPSILON),
        lambda x, w: F.rms_norm(x, w.shape, w, EPSILON),
    ),
    "layer_norm": Operation(
        (8192, 4096),
        lambda m, n: [normal(m, n), normal(n), normal(n)],
        lambda x, w, b: LigerLayerNormFunction.apply(x, w, b, EPSILON),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPSILON),
    ),
    "rope": Operation((2, 4096, 32, 128), rope_inputs, LigerRopeFunction.apply, rope),
}
OPERATIONS = FORWARD | {
    "swiglu+backward": replace(FORWARD["swiglu"], size=(4096, 11008), backward=True),
    "rms_norm+backward": replace(FORWARD["rms_norm"], size=(8192, 5120), backward=True),
    "layer_norm+backward": replace(FORWARD["layer_norm"], size=(16384, 2048), backward=True),
    "cross_entropy+backward": Operation(
        (4096, 128256),
        lambda m, n: [normal(m, n), torch.randint(n, (m,), device="cuda")],
        lambda logits, labels: LigerCrossEntropyFunction.apply(logits, labels, None)[0],
        F.cross_entropy,
        backward=True,
        can_be_captured=False,
    ),
}


def outputs(function: Callable[..., Any], tensors: Tensors, backward: bool) -> Tensors:
    """For a backward pass, the last tensor is the output's gradient, and the inputs' gradients are outputs too."""
    if not backward:
        result = function(*tensors)
        return result if isinstance(result, tuple) else [result]
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors[:-1]]
    output = function(*inputs)
    gradients = torch.autograd.grad(output, [each for each in inputs if each.requires_grad], tensors[-1])
    return [output.detach(), *gradients]


class Case:
    """An operation with its tensors. Liger overwrites some of them, so it gets copies that can be restored."""

    def __init__(self, operation: Operation) -> None:
        torch.manual_seed(0)
        self._originals = list(operation.make(*operation.size))
        if operation.backward:
            self._originals.append(torch.randn_like(operation.pytorch(*self._originals)))
        widened = [each.float() if each.is_floating_point() else each for each in self._originals]
        self._references = outputs(operation.pytorch, widened, operation.backward)
        self._copies = [each.clone() for each in self._originals]
        self.call = functools.partial(outputs, operation.liger, self._copies, operation.backward)

    def restore(self) -> None:
        for copy, original in zip(self._copies, self._originals, strict=True):
            copy.copy_(original)

    def error(self) -> float:
        self.restore()
        return largest_error(self.call(), self._references)

    def host_seconds(self) -> float:
        self.restore()
        torch.cuda.synchronize()
        began = time.perf_counter()
        self.call()
        return time.perf_counter() - began

    def host_us(self) -> float:
        return 1e6 * statistics.median(self.host_seconds() for _ in range(HOST_CALLS))


def time_by_switching(case: Case) -> list[float]:
    """Milliseconds without the installation and with it, in turns. It reaches plain launches by this one method."""

    def call_with(getitem: Any) -> None:
        KernelInterface.__getitem__ = getitem
        case.call()

    without = KernelInterface.__getitem__
    with smarttune.install(plain=True):
        installed = KernelInterface.__getitem__
        try:
            return time_in_turns(
                [functools.partial(call_with, each) for each in (without, installed)], ROUNDS, case.restore
            )
        finally:
            KernelInterface.__getitem__ = installed


def measure(operation: Operation) -> list[str]:
    """The cells of the operation's row, after its name."""
    case = Case(operation)
    graphs = Graphs()

    def observe() -> tuple[float, float]:
        if operation.can_be_captured:
            graphs.add(case.call)
        return case.error(), case.host_us()

    error_before, host_before = observe()
    with smarttune.install(plain=True) as installation:
        tuning_seconds = case.host_seconds()
        error_after, host_after = observe()
        print(installation, file=sys.stderr)
    before, after = time_in_turns(graphs.replays, ROUNDS, case.restore) if graphs.replays else time_by_switching(case)
    return [
        "x".join(map(str, operation.size)),
        *(f"{1e3 * before:.1f}", f"{1e3 * after:.1f}", f"{before / after:.3f}", f"{tuning_seconds:.1f}"),
        *(f"{error_before:.3e}", f"{error_after:.3e}", f"{host_before:.0f}", f"{host_after:.0f}"),
    ]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    options = parser.parse_args()
    require_gpu()
    print(f"Liger-Kernel {importlib.metadata.version('liger-kernel')}")
    print_header(*HEADINGS)
    with empty_caches():
        for name in options.only:
            print_row(name, *measure(OPERATIONS[name]))


if __name__ == "__main__":
    main()
