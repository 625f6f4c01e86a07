"""Comparing outputs on the device. Copying them to the host would cost more than timing a config does.

They take the arguments of the comparison kernel, so that Triton 3.6 builds no further launcher for them.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from smarttune.bench.launch import INTEGER_BYTES, Device, Memory, Span, host_bytes, item_bytes
from smarttune.core.checks import Tolerance

# The relative tolerance, by the coarsest float type that a kernel computes in. The order of summation, TF32 products
# and rounded intermediates each move a result by a few of that type's rounding steps.
TOLERANCE = {"float64": 1e-9, "float32": 2e-4, "float16": 1e-2, "bfloat16": 4e-2}
_SMALLEST_STEP = {"float64": 0.0, "float32": 1.2e-38, "float16": 6e-8, "bfloat16": 1.2e-38}
# Mantissa bits and exponent bias.
_EIGHT_BIT = {"float8_e4m3fn": (3, 7), "float8_e4m3fnuz": (3, 8), "float8_e5m2": (2, 15), "float8_e5m2fnuz": (2, 16)}
# The share of a value by which it jumps, if an error in its last bits makes it round the other way to such a type.
_QUANTISATION_STEP = {name: 2.0**-bits for name, (bits, _) in _EIGHT_BIT.items()} | {"int8": 1 / 8, "uint8": 1 / 8}
# On a GPU, a program reads so many rows of 128 elements in each step.
GPU_ROWS = 8
_MAX_PROGRAMS = 1024
_FIELDS = 16
_REPORT_BYTES = _MAX_PROGRAMS * _FIELDS * 8
# So many launches can report at once.
_MAX_REPORTS = 8
POINTERS = ("actual", "reference", "initial", "mask", "report")


@triton.jit
def decode(bits: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "float64":
        value = bits.to(tl.float64, bitcast=True)
    elif KIND == "float32":
        value = bits.to(tl.float32, bitcast=True)
    elif KIND == "float16":
        value = bits.to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "bfloat16":
        value = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        # KIND is 100 times the mantissa's bits, plus the bias: newer Tritons cannot compare a tuple with a string.
        steps: tl.constexpr = 2 ** (KIND // 100)
        shift: tl.constexpr = KIND // 100 + KIND % 100
        exponent = (bits.to(tl.int32) & 127) // steps
        mantissa = bits.to(tl.int32) % steps
        value = tl.where(exponent > 0, mantissa + steps, 2 * mantissa) * tl.exp2(exponent - 1.0 * shift)
        magnitude = bits.to(tl.int32) & 127
        if KIND == 307:  # e4m3fn has no infinity.
            value = tl.where(magnitude == 127, float("nan"), value)
        elif KIND == 215:  # e5m2 follows IEEE 754.
            value = tl.where(magnitude > 124, float("nan"), tl.where(magnitude == 124, float("inf"), value))
        else:  # The "fnuz" formats have one NaN, in place of a negative zero.
            value = tl.where(bits == 128, float("nan"), value)
        value = tl.where(bits >= 128, -value, value)
    return value.to(tl.float64)


@triton.jit(do_not_specialize=[*POINTERS, "count"])
def _compare(
    actual: tl.tensor,
    reference: tl.tensor,
    initial: tl.tensor,
    mask: tl.tensor,
    report: tl.tensor,
    count: tl.int64,
    tolerance: tl.float32,
    step: tl.float32,
    KIND: tl.constexpr,
    MASKED: tl.constexpr,
    CLEARED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One kernel for floats and bytes, because Triton 3.6 spends 0.35 s in gcc on each signature."""
    first = count
    last = count * 0
    worst = tl.zeros((ROWS,), tl.float64)
    errors = worst
    squares = worst
    counted = worst
    holes = worst
    for start in range(tl.program_id(0).to(tl.int64) * ROWS * 128, count, tl.num_programs(0) * ROWS * 128):
        place = tl.arange(0, ROWS)[:, None] * 128 + tl.arange(0, 128)[None, :]
        at = place.to(tl.int64) + start
        inside = at < count
        if MASKED:
            inside = inside & (tl.load(mask + at, inside, 0) != 0)
        ours = tl.load(actual + at, inside, 0)
        theirs = tl.load(reference + at, inside, 0)
        differ = ours != theirs
        if KIND == "bytes":
            if CLEARED:
                holes += tl.sum((differ & (ours == 0)).to(tl.int32), 1)
                differ = differ & (ours != 0)
            if tl.max(differ.to(tl.int32)) > 0:
                first = tl.minimum(first, tl.min(tl.where(differ, at, count)))
                last = tl.maximum(last, tl.max(tl.where(differ, at + 1, 0)))
        else:
            x = decode(ours, KIND)
            y = decode(theirs, KIND)
            differ = differ & (x != y) & ((x == x) | (y == y))
            error = tl.where(differ, tl.maximum(tl.abs(x - y) - step, 0.0) / tolerance, 0.0)
            error = tl.where(differ & ~(tl.abs(x - y) < float("inf")), float("inf"), error)
            # Memory that the kernel left alone, and sentinels such as -1e30, say nothing of the result's scale.
            telling = (theirs != tl.load(initial + at, inside, 0)) & (tl.abs(y) < 1e18)
            if CLEARED:
                telling = telling & (ours != 0)
            row_squares = tl.sum(tl.where(telling, y * y, 0.0), 1)
            row_count = tl.sum(telling.to(tl.int32), 1)
            excess = error - tl.where(tl.abs(y) < float("inf"), tl.abs(y), 0.0)
            excess = tl.where((excess > 0) & (excess * excess * row_count[:, None] < row_squares[:, None]), 0.0, excess)
            if CLEARED:
                hole = (ours == 0) & differ
                holes += tl.sum((hole & (excess > 0)).to(tl.int32), 1)
                error = tl.where(hole, 0.0, error)
                excess = tl.where(hole, 0.0, excess)
            worst = tl.maximum(worst, tl.max(excess, 1))
            errors += tl.sum(tl.where(telling, error * error, 0.0), 1)
            squares += row_squares
            counted += row_count
    report += tl.program_id(0) * 16
    tl.store(report, first.to(tl.float64))
    tl.store(report + 1, last.to(tl.float64))
    tl.store(report + 2, tl.max(worst))
    tl.store(report + 3, tl.sum(errors))
    tl.store(report + 4, tl.sum(squares))
    tl.store(report + 5, tl.sum(counted))
    tl.store(report + 6, tl.sum(holes))


@triton.jit(do_not_specialize=[*POINTERS, "count"])
def _find_changes(
    actual: tl.tensor,
    reference: tl.tensor,
    initial: tl.tensor,
    mask: tl.tensor,
    report: tl.tensor,
    count: tl.int64,
    unused_1: tl.float32,
    unused_2: tl.float32,
    WIDTH: tl.constexpr,
    UNUSED_3: tl.constexpr,
    UNUSED_4: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Reports the first of so many bytes that differs, and the end of the last. It reads words of `WIDTH` bytes."""
    words = count // WIDTH
    firsts = tl.zeros((ROWS * 128,), tl.int64) + words
    lasts = tl.zeros((ROWS * 128,), tl.int64)
    for start in range(tl.program_id(0).to(tl.int64) * ROWS * 128, words, tl.num_programs(0) * ROWS * 128):
        at = tl.arange(0, ROWS * 128).to(tl.int64) + start
        differ = tl.load(actual + at, at < words, 0) != tl.load(reference + at, at < words, 0)
        firsts = tl.where(differ, tl.minimum(firsts, at), firsts)
        lasts = tl.where(differ, at, lasts)
    # The answer is among the bytes of the first and the last word that differ, and those after all whole words.
    place = tl.arange(0, 4 * WIDTH)
    word = tl.where(place < WIDTH, tl.min(firsts), tl.where(place < 2 * WIDTH, tl.max(lasts), words))
    byte = word * WIDTH + place % WIDTH
    ours = tl.load(actual.to(tl.pointer_type(tl.uint8)) + byte, byte < count, 0)
    differs = ours != tl.load(reference.to(tl.pointer_type(tl.uint8)) + byte, byte < count, 0)
    report += tl.program_id(0) * 16
    tl.store(report, tl.min(tl.where(differs, byte, count)).to(tl.float64))
    tl.store(report + 1, tl.max(tl.where(differs, byte + 1, 0)).to(tl.float64))


# The signature of `_compare`. A launcher treats all pointer types alike.
SIGNATURE = dict(zip(_compare.arg_names, ["*u8"] * 5 + ["i64", "fp32", "fp32"] + ["constexpr"] * 4, strict=True))


class Operands(NamedTuple):
    """The addresses that a comparison kernel reads. 0 stands for one that is not used."""

    actual: int
    reference: int = 0
    # What the actual values' memory held before the launch.
    initial: int = 0
    mask: int = 0


@dataclass(frozen=True)
class Difference:
    """The result of comparing an output with a reference."""

    # How the values differ, or None if they agree.
    fault: str | None
    # How many elements of a cleared output are still zero, though the reference is not.
    holes: int = 0
    # Whether the values agree with much room to spare.
    is_close: bool = False


class Limits(NamedTuple):
    """The relative errors within which floats agree. Both are 0 for values that must be equal."""

    element: float
    # For the root mean square of all errors.
    overall: float


def float_kind(dtype: str) -> str | int | None:
    """How `decode` reads the dtype, or None if it is no known float."""
    if dtype in _EIGHT_BIT:
        return 100 * _EIGHT_BIT[dtype][0] + _EIGHT_BIT[dtype][1]
    return dtype if dtype in TOLERANCE else None


def limits_for(dtype: str, roundings: Collection[str]) -> Limits:
    """The limits for an output whose values were rounded to these types on the way."""
    if dtype in _EIGHT_BIT:
        return Limits(_QUANTISATION_STEP[dtype], _QUANTISATION_STEP[dtype] / 2)
    if dtype not in TOLERANCE:
        return Limits(0.0, 0.0)
    tolerance = TOLERANCE[coarsest(dtype, *roundings)]
    # Where a value is quantised and then used, a share of about `tolerance / step` of its elements jump by a step.
    step = max((_QUANTISATION_STEP.get(name, 0.0) for name in roundings), default=0.0)
    return Limits(max(tolerance, 2 * step), max(tolerance / 2, 0.4 * math.sqrt(tolerance * step)))


def coarsest(*dtypes: str) -> str:
    return max((name for name in dtypes if name in TOLERANCE), key=TOLERANCE.__getitem__)


def coarsest_stored(dtypes: Iterable[str]) -> str:
    """The type that code may compute in if it has tensors of these dtypes. fp8 is multiplied about as bfloat16 is."""
    return coarsest("float64", *("bfloat16" if name.startswith("float8") else name for name in dtypes))


class Comparer:
    """The launcher of the comparison kernels. It owns the host buffer in which they report."""

    def __init__(self, device: Device, rows: int, launch: Callable[..., object], *, interprets: bool = False) -> None:
        """`launch` takes a kernel, its grid and its arguments. A program reads `rows` rows of 128 elements per step."""
        self._device = device
        self._rows = rows
        self._launch = launch
        self._interprets = interprets
        self._report = device.allocate(_MAX_REPORTS * _REPORT_BYTES, on_host=True)

    def changed_ranges(self, pairs: Sequence[tuple[int, int, int]]) -> list[Span | None]:
        """For each two addresses and a size, the bytes in which they differ. Several share one wait for the device."""
        spans: list[Span | None] = []
        for begin in range(0, len(pairs), _MAX_REPORTS):
            reports = []
            for place, (first, second, size) in enumerate(pairs[begin : begin + _MAX_REPORTS]):
                width = 1 if first % 8 or second % 8 else 8
                rest = 0.0, 0.0, width, 0, 0
                reports.append(
                    self._start(place, _find_changes, f"uint{8 * width}", size, Operands(first, second), *rest)
                )
            self._device.synchronize()
            for report in reports:
                end = int(report[:, 1].max())
                spans.append((int(report[:, 0].min()), end) if end else None)
        return spans

    def compare(
        self, operands: Operands, count: int, dtype: str, limits: Limits, *, cleared: bool = False, noise: float = 0.0
    ) -> Difference:
        """Floats agree if each error is within its limit, as a share of the value plus the typical value, and if all
        errors together are within theirs. NaN agrees with NaN. The first `noise` of each error does not count."""
        size = count * item_bytes(dtype)
        if self._interprets and self._device.changed_ranges([(operands.actual, operands.reference, size)]) == [None]:
            return Difference(None, is_close=True)  # This spares the interpreter a launch.
        tolerance = limits.element or 1.0
        step = _SMALLEST_STEP.get(dtype, 0.0)
        if dtype in _EIGHT_BIT:
            step = 2.0 ** (1 - sum(_EIGHT_BIT[dtype]))
        rest = tolerance, step + noise, float_kind(dtype) or "bytes", bool(operands.mask), cleared
        report = self.run(_compare, f"uint{8 * item_bytes(dtype)}", count, operands, *rest)
        worst = report[:, 2].max()
        (errors, squares, counted, holes) = report[:, 3:7].sum(axis=0)
        typical = math.sqrt(squares / counted) if counted else 0.0
        overall = math.sqrt(errors / squares) * tolerance if squares else 0.0
        fault = None
        if report[:, 1].max():
            fault = f"the values differ, first at byte {int(report[:, 0].min())}"
        elif not worst < math.inf:
            fault = "NaN or infinity on one side only"
        elif worst > typical:
            fault = f"errors of {worst * tolerance:.3g} and more where a typical value is {typical:.3g}"
        elif overall > limits.overall:
            fault = f"a relative error of {overall:.2g}, over {limits.overall:.2g}"
        return Difference(fault, int(holes), is_close=fault is None and 4 * overall <= limits.overall)

    def run(
        self, kernel: triton.JITFunction, bits: str, count: int, operands: Operands, *rest: object
    ) -> NDArray[np.float64]:
        """Launch a kernel with `_compare`'s signature, and return one row of results for each program."""
        report = self._start(0, kernel, bits, count, operands, *rest)
        self._device.synchronize()
        return report.copy()

    def _start(
        self, place: int, kernel: triton.JITFunction, bits: str, count: int, operands: Operands, *rest: object
    ) -> NDArray[np.float64]:
        """Queue a launch. Gives a view of its report, which is filled once the device has been waited for."""
        report = self._report + place * _REPORT_BYTES
        needed = max(triton.cdiv(count, 128), 1)
        # The interpreter pays for each element of a block. A GPU would pay for compiling each size of block.
        rows = min(self._rows, triton.next_power_of_2(needed)) if self._interprets else self._rows
        programs = min(triton.cdiv(needed, rows), _MAX_PROGRAMS)
        memory = *(Memory(address, bits) for address in operands[:3]), Memory(operands.mask)
        with np.errstate(all="ignore"):
            self._launch(kernel, (programs,), *memory, Memory(report, "float64"), count, *rest, rows)
        return host_bytes(report, programs * _FIELDS * 8).view(np.float64).reshape(programs, _FIELDS)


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
    total = written
    total_before = written
    squares = written
    reference_squares = written
    gap_squares = written
    shared_squares = written
    shared_gap_squares = written
    largest = written
    largest_gap = written
    excess = written
    weighted = written
    for start in range(tl.program_id(0).to(tl.int64) * ROWS * 128, count, tl.num_programs(0) * ROWS * 128):
        at = tl.arange(0, ROWS * 128).to(tl.int64) + start
        inside = at < count
        if MASKED:
            inside = inside & (tl.load(mask + at * MASK_STEP, inside, 0) != 0)
        ours = tl.load(actual + at, inside, 0)
        theirs = tl.load(reference + at, inside, 0)
        before = tl.load(initial + at, inside, 0)
        if KIND == "integer":
            x = ours.to(tl.float64)
            y = theirs.to(tl.float64)
            z = before.to(tl.float64)
            # Large integers may differ and still be one float.
            gap = tl.where(ours != theirs, tl.maximum(tl.abs(x - y), 1.0), 0.0)
        else:
            x = decode(ours, KIND)
            y = decode(theirs, KIND)
            z = decode(before, KIND)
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
    kind = float_kind(dtype)
    limits = tolerance or Tolerance()
    step = INTEGER_BYTES.get(dtype, 1)
    bits = dtype if dtype in INTEGER_BYTES else f"uint{8 * item_bytes(dtype)}"
    rest = limits.atol, limits.rtol, kind or "integer", bool(operands.mask), step
    report = comparer.run(_tally, bits, count // step, operands, *rest)
    return Tally(*report[:, :9].sum(axis=0).tolist(), *report[:, 9:12].max(axis=0).tolist())


def perturb(comparer: Comparer, address: int, count: int, dtype: str, bits: int, seed: int, *, shrinks: bool) -> None:
    words = f"uint{8 * item_bytes(dtype)}"
    comparer.run(_perturb, words, count, Operands(address), float(seed), float(shrinks), dtype, False, bits)
