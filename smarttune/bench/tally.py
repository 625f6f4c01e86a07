"""The kernels that apply a user's tolerances, and that look for false alarms when outputs disagree.

They take the arguments of the comparison kernel, so that Triton 3.6 builds no further launcher for them.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from smarttune.bench.compare import POINTERS, Comparer, Operands, decode, float_kind
from smarttune.bench.launch import INTEGER_BYTES, item_bytes
from smarttune.core.checks import Tolerance


@triton.jit(do_not_specialize=[*POINTERS, "count"])
def _tally(
    actual: tl.tensor,
    reference: tl.tensor,
    initial: tl.tensor,
    mask: tl.tensor,
    report: tl.tensor,
    count: tl.int64,
    atol: tl.float32,
    rtol: tl.float32,
    KIND: tl.constexpr,
    MASKED: tl.constexpr,
    MASK_STEP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Reports the fields of `Tally`, in their order."""
    written = tl.zeros((), tl.float64)
    total, total_before, squares, reference_squares, gap_squares = written, written, written, written, written
    shared_squares, shared_gap_squares, largest, largest_gap, excess = written, written, written, written, written
    weighted = written
    for start in range(tl.program_id(0).to(tl.int64) * ROWS * 128, count, tl.num_programs(0) * ROWS * 128):
        at = tl.arange(0, ROWS * 128).to(tl.int64) + start
        inside = at < count
        if MASKED:
            inside = inside & (tl.load(mask + at * MASK_STEP, inside, 0) != 0)
        ours, theirs = tl.load(actual + at, inside, 0), tl.load(reference + at, inside, 0)
        before = tl.load(initial + at, inside, 0)
        if KIND == "integer":
            x, y, z = ours.to(tl.float64), theirs.to(tl.float64), before.to(tl.float64)
            # Large integers may differ and still be one float.
            gap = tl.where(ours != theirs, tl.maximum(tl.abs(x - y), 1.0), 0.0)
        else:
            x, y, z = decode(ours, KIND), decode(theirs, KIND), decode(before, KIND)
            gap = tl.where(tl.abs(x - y) < float("inf"), tl.abs(x - y), float("inf"))
            gap = tl.where((x == y) | ((x != x) & (y != y)), 0.0, gap)
        is_ours = ours != before
        is_shared = is_ours & (theirs != before)
        written += tl.sum(is_ours.to(tl.int32))
        total += tl.sum(tl.where(is_ours, x, 0.0))
        total_before += tl.sum(tl.where(is_ours, z, 0.0))
        squares += tl.sum(tl.where(is_ours, x * x, 0.0))
        reference_squares += tl.sum(tl.where(is_ours, y * y, 0.0))
        gap_squares += tl.sum(tl.where(is_ours, gap * gap, 0.0))
        shared_squares += tl.sum(tl.where(is_shared, y * y, 0.0))
        shared_gap_squares += tl.sum(tl.where(is_shared, gap * gap, 0.0))
        weight = (((at + 1) * 2654435761 >> 11) & 1023).to(tl.float64) - 511.5
        weighted += tl.sum(tl.where(is_ours & (tl.abs(x) < 1e18), x * weight, 0.0))
        largest = tl.maximum(largest, tl.max(tl.where(tl.abs(x) < 1e18, tl.abs(x), 0.0)))
        largest_gap = tl.maximum(largest_gap, tl.max(tl.where(is_ours, gap, 0.0)))
        allowed = atol + rtol * tl.where(tl.abs(y) < float("inf"), tl.abs(y), 0.0)
        excess = tl.maximum(excess, tl.max(tl.where(gap > allowed, gap, 0.0)))
    report += tl.program_id(0) * 16
    tl.store(report, written)
    tl.store(report + 1, total)
    tl.store(report + 2, total_before)
    tl.store(report + 3, squares)
    tl.store(report + 4, reference_squares)
    tl.store(report + 5, gap_squares)
    tl.store(report + 6, shared_squares)
    tl.store(report + 7, shared_gap_squares)
    tl.store(report + 8, weighted)
    tl.store(report + 9, largest)
    tl.store(report + 10, largest_gap)
    tl.store(report + 11, excess)


@triton.jit(do_not_specialize=[*POINTERS, "count"])
def _perturb(
    actual: tl.tensor,
    reference: tl.tensor,
    initial: tl.tensor,
    mask: tl.tensor,
    report: tl.tensor,
    count: tl.int64,
    seed: tl.float32,
    shrinks: tl.float32,
    KIND: tl.constexpr,
    MASKED: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Flips the lowest bits of each float at random, or subtracts them. Zeros, infinities and NaN stay as they are."""
    for start in range(tl.program_id(0).to(tl.int64) * ROWS * 128, count, tl.num_programs(0) * ROWS * 128):
        at = tl.arange(0, ROWS * 128).to(tl.int64) + start
        bits = tl.load(actual + at, at < count, 0)
        size = tl.abs(decode(bits, KIND))
        mixed = (at + 1 + count * (seed + 0.0 * size).to(tl.int64)) * 0x2545F4914F6CDD1D
        mixed = (mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D
        flips = (((mixed ^ (mixed >> 32)) >> 8) & (2**BITS - 1)).to(bits.dtype)
        changed = tl.where(shrinks > 0, bits - flips, bits ^ flips)
        # A subtraction from the smallest numbers would reach the sign.
        is_valid = (size > 0) & (size < float("inf")) & (tl.abs(decode(changed, KIND)) <= 2 * size)
        tl.store(actual + at, changed, (at < count) & is_valid)


@dataclass(frozen=True)
class Tally:
    """Sums over the elements that a launch has written, meaning those whose value has changed."""

    written: float
    total: float
    total_before: float
    squares: float
    # The squares of the reference at the same places, and of the gaps between the two.
    reference_squares: float
    gap_squares: float
    # The same, only where the reference is written too.
    shared_squares: float
    shared_gap_squares: float
    # A total with a pseudorandom weight for each place, which tells most outputs apart.
    weighted: float
    # The largest of all elements, written or not, other than sentinels such as -1e30.
    largest: float
    largest_gap: float
    # The largest gap that is beyond the tolerance, among all elements.
    excess: float


def tally(comparer: Comparer, operands: Operands, count: int, dtype: str, tolerance: Tolerance | None = None) -> Tally:
    kind, limits = float_kind(dtype), tolerance or Tolerance()
    step = INTEGER_BYTES.get(dtype, 1)
    bits = dtype if dtype in INTEGER_BYTES else f"uint{8 * item_bytes(dtype)}"
    rest = limits.atol, limits.rtol, kind or "integer", bool(operands.mask), step
    report = comparer.run(_tally, bits, count // step, operands, *rest)
    return Tally(*report[:, :9].sum(axis=0).tolist(), *report[:, 9:12].max(axis=0).tolist())


def perturb(comparer: Comparer, address: int, count: int, dtype: str, bits: int, seed: int, *, shrinks: bool) -> None:
    words = f"uint{8 * item_bytes(dtype)}"
    comparer.run(_perturb, words, count, Operands(address), float(seed), float(shrinks), dtype, False, bits)
