"""Harmless reasons for outputs to disagree: quantisation, rounding noise where terms cancel, and partial sums.

They are tested only after a plain comparison has failed. Each needs evidence that a wrong config cannot give by itself.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from smarttune.bench.compare import TOLERANCE, Comparer, Operands, Tally, coarsest, limits_for, perturb, tally
from smarttune.bench.launch import POISON, Launch, Output
from smarttune.bench.runner import Run, Runner

MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}
# An output is near zero if its typical value is this far below the largest input.
NEAR_ZERO = 1 / 256
# By type: how many leading bits rounding leaves intact, and how many a probe does, so that its effect is clear.
SOUND_BITS = {"float64": 44, "float32": 17, "float16": 9, "bfloat16": 6}
UNPROBED_BITS = {"float64": 22, "float32": 7, "float16": 8, "bfloat16": 5}
# One probe is not enough, because a sum may by chance hardly move.
PROBES = 4
# At most this share of a quantised output may round the other way. Truncating in place of rounding changes half.
MAX_OFF_BY_ONE = 0.2


def differ_by_quantisation(comparer: Comparer, operands: Operands, output: Output, roundings: Collection[str]) -> bool:
    """Whether 8-bit integers that were rounded from floats are off by one, and no more often than rounding explains."""
    if output.start.dtype not in ("int8", "uint8") or not {"int8", "uint8"} & set(roundings):
        return False
    swapped = operands._replace(actual=operands.reference, reference=operands.actual)
    found = tally(comparer, operands, output.count, output.start.dtype)
    off_by_one = max(found.gap_squares, tally(comparer, swapped, output.count, output.start.dtype).gap_squares)
    # An element rounds the other way about as often as its float's error is large.
    likely = TOLERANCE[coarsest("float32", *roundings)] / 2 * math.sqrt(found.written * found.squares)
    return found.excess <= 1 and off_by_one <= min(2 + likely, MAX_OFF_BY_ONE * found.written)


class FalseAlarms:
    """The tests that take further launches. Each leaves the copies as the launch in question leaves them."""

    def __init__(
        self, runner: Runner, comparer: Comparer, contents: Sequence[Output], masks: Mapping[Output, int]
    ) -> None:
        """`contents` covers all regions, whether they are compared or not."""
        self._runner = runner
        self._comparer = comparer
        self._contents = contents
        self._masks = masks
        # By config key and output: its move for each share by which the inputs move, or 0 unless its terms cancel.
        self._sensitivities: dict[tuple[str, Output], float] = {}
        self._totals_follow_inputs: dict[tuple[str, Output], bool] = {}

    def rounding_noise(self, run: Run, other: Launch | None, output: Output, roundings: Collection[str]) -> float:
        """The error that rounding may cause in an output that is near zero because its terms cancel, or else 0.

        A small output need not be noise, so the launch is repeated on inputs whose last bits are flipped. If that moves
        the output by more than its own size, terms have cancelled, and the move shows how large they were. The other
        config's output must show the same, since a wrong config's may be small and erratic on its own.
        """
        inputs = self._float_inputs(run.launch)
        dtype = output.start.dtype
        if dtype not in TOLERANCE or not inputs:
            return 0.0
        copies = self._runner.copies
        largest = max(self._tally(each, *[copies[each.region].initial] * 3).largest for each in inputs)
        copy = copies[output.region]
        found = self._tally(output, copy.address, copy.address, copy.initial)
        if not found.squares <= found.written * (NEAR_ZERO * largest) ** 2:
            return 0.0
        launches = [run.launch] if other is None else [run.launch, other]
        unknown = [each for each in launches if (each.key, output) not in self._sensitivities]
        if unknown:
            for each in unknown:
                self._sensitivities[each.key, output] = self._sensitivity(each, output, run.timeout)
            self._runner.run(run.launch, run.timeout)
        kinds = coarsest(dtype, *roundings), coarsest(*(each.start.dtype for each in inputs))
        sensitivity = min(self._sensitivities[each.key, output] for each in launches)
        return sensitivity * 2.0 ** -max(SOUND_BITS[kind] for kind in kinds)

    def are_partial_sums(self, run: Run, other: Launch, output: Output, saved: int, roundings: Collection[str]) -> bool:
        """Whether the two launches write different numbers of elements that are the parts of one sum.

        Their totals must be the same. But a config that skips a few elements has nearly the same total too, so they
        must not simply agree where both write. And a normalised output, such as a softmax, has the same total whatever
        it covers, so the total must follow the inputs. `saved` is the address of the other launch's output.
        """
        copy = self._runner.copies[output.region]
        regions = copy.address, saved - output.start.offset
        if len({self._tally(output, region, region, copy.initial).written for region in regions}) == 1:
            return False
        tolerance = 2 * limits_for(output.start.dtype, roundings).overall
        is_read = any(output.region in self._runner.regions(launch, "reads") for launch in (run.launch, other))
        ours, theirs = self._tally_both((run.launch, other), output, run.timeout, ())
        is_part_of_other = ours.shared_gap_squares <= tolerance**2 * ours.shared_squares
        verdict = not is_part_of_other and _have_same_total(ours, theirs, tolerance, is_read=is_read)
        inputs = [each for each in self._float_inputs(other) if each.region != output.region]
        if verdict and inputs and output.start.dtype in TOLERANCE:
            verdict = self._total_follows(inputs, other, output, tolerance, run.timeout)
            if verdict:
                ours, theirs = self._tally_both((run.launch, other), output, run.timeout, inputs)
                verdict = _have_same_total(ours, theirs, tolerance, is_read=is_read)
        elif verdict:
            # A count's total is fixed, and integer inputs cannot be changed. Each program must write equally many.
            verdict = ours.written * math.prod(other.grid) == theirs.written * math.prod(run.launch.grid)
        self._runner.run(run.launch, run.timeout)
        return verdict

    def _float_inputs(self, launch: Launch) -> list[Output]:
        """The float inputs that a test may change. There are none if trials run on the caller's own tensors."""
        if any(copy.region.in_place for copy in self._runner.copies):
            return []
        read = self._runner.regions(launch, "reads")
        return [each for each in self._contents if each.region in read and each.start.dtype in TOLERANCE]

    def _sensitivity(self, launch: Launch, output: Output, timeout: float) -> float:
        inputs = self._float_inputs(launch)
        kept_bits = min((UNPROBED_BITS[each.start.dtype] for each in inputs), default=0)
        run = self._runner.run(launch, timeout)
        moves = []
        with self._runner.snapshots({output.region}) as results:
            for seed in range(PROBES):
                with self._outcome(run, output, self._perturbing(inputs, kept_bits, seed)) as (before, after):
                    moves.append(self._tally(output, after, results[output.region], before))
        cancels = 4 * sum(move.reference_squares for move in moves) < sum(move.gap_squares for move in moves) < math.inf
        return max(move.largest_gap for move in moves) * 2.0**kept_bits if cancels else 0.0

    def _total_follows(
        self, inputs: Sequence[Output], launch: Launch, output: Output, tolerance: float, timeout: float
    ) -> bool:
        """Whether some input moves the elements, and each that does so moves their total too."""
        if (launch.key, output) in self._totals_follow_inputs:
            return self._totals_follow_inputs[launch.key, output]
        run = self._runner.run(launch, timeout)
        findings = []
        with self._outcome(run, output, lambda: None) as (start, result):
            usual = self._tally(output, result, result, start)
            for each in inputs:
                for seed in range(PROBES):
                    with self._outcome(run, output, self._perturbing([each], 0, seed)) as (before, after):
                        found = self._tally(output, after, result, before)
                    if found.gap_squares <= tolerance**2 * usual.squares:
                        break
                    follows = 16 * abs(found.total - usual.total) > math.sqrt(found.gap_squares)
                    if follows or seed == PROBES - 1:
                        findings.append(follows)
                        break
        return self._totals_follow_inputs.setdefault((launch.key, output), bool(findings) and all(findings))

    def _tally_both(
        self, launches: tuple[Launch, Launch], output: Output, timeout: float, perturbed: Sequence[Output]
    ) -> tuple[Tally, Tally]:
        """Each launch's output, measured against the other's."""
        with contextlib.ExitStack() as stack:
            runs = (self._runner.run(launch, timeout) for launch in launches)
            ours, theirs = (
                stack.enter_context(self._outcome(run, output, self._perturbing(perturbed, 0, 0))) for run in runs
            )
            return self._tally(output, ours[1], theirs[1], ours[0]), self._tally(output, theirs[1], ours[1], theirs[0])

    def _perturbing(self, inputs: Sequence[Output], kept_bits: int, seed: int) -> Callable[[], None]:
        """A function that changes all but the leading bits of each float. With none kept, it shrinks by up to half."""

        def change() -> None:
            for each in inputs:
                address = self._runner.copies[each.region].address + each.start.offset
                dtype = each.start.dtype
                bits = MANTISSA_BITS[dtype] - kept_bits
                perturb(self._comparer, address, each.count, dtype, bits, seed, shrinks=not kept_bits)

        return change

    @contextlib.contextmanager
    def _outcome(self, run: Run, output: Output, change: Callable[[], None]) -> Iterator[tuple[int, int]]:
        """Launch again after a `change` to the inputs. Gives snapshots of the output's region from before and after."""
        runner = self._runner
        index = output.region
        runner.reset(run.launch)
        if index not in runner.regions(run.launch, "reads"):
            # Poison shows what is written, even if that is what the memory held already.
            runner.device.fill(runner.copies[index].address, POISON, runner.copies[index].region.size)
        change()
        with runner.snapshots({index}) as before:
            runner.device.first_launch(run.call, run.timeout)
            with runner.snapshots({index}) as after:
                yield before[index], after[index]

    def _tally(self, output: Output, actual: int, reference: int, initial: int) -> Tally:
        """The addresses are those of whole regions."""
        offset = output.start.offset
        operands = Operands(actual + offset, reference + offset, initial + offset, self._masks[output])
        return tally(self._comparer, operands, output.count, output.start.dtype)


def _have_same_total(ours: Tally, theirs: Tally, tolerance: float, *, is_read: bool) -> bool:
    """Whether different numbers of elements add up to the same. The launches may add to an output that `is_read`."""
    if ours.written == theirs.written or not (ours.written and theirs.written):
        return False
    noise = tolerance / 4 * math.sqrt(max(ours.squares, theirs.squares)) + tolerance / 8 * abs(theirs.total)
    stored = ours.total - theirs.total
    added = stored - (ours.total_before - theirs.total_before)
    return noise < math.inf and (abs(stored) <= noise or (is_read and abs(added) <= noise))
