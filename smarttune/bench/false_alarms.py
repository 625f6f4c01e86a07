"""Two harmless reasons for outputs to disagree: rounding noise where terms cancel, and per-block partial sums.

Both take further launches, so they are tested only after a plain comparison has failed. The tests alter the copies,
and the next `Runner.run` restores them.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence

from smarttune.bench.compare import TOLERANCE, Comparer, Operands, coarsest, tolerance_for
from smarttune.bench.launch import POISON, Launch, Output
from smarttune.bench.runner import Run, Runner
from smarttune.bench.tally import Tally, perturb, tally

# An output is near zero if its typical value is this far below the largest input.
NEAR_ZERO = 1 / 256
# By input type: how many low bits rounding may spoil, and how many more a probe flips so that its effect is clear.
NOISE_BITS = {"float64": 8, "float32": 6, "float16": 1, "bfloat16": 1}
HEADROOM_BITS = {"float64": 22, "float32": 10, "float16": 1, "bfloat16": 1}
# One probe is not enough, because a scalar output may by chance hardly move.
PROBES = 3


class FalseAlarms:
    """The tests that tell a harmless disagreement from a wrong result."""

    def __init__(self, runner: Runner, comparer: Comparer, contents: Sequence[Output]) -> None:
        """`contents` covers all regions, whether they are compared or not."""
        self._runner, self._comparer, self._contents = runner, comparer, contents

    def rounding_noise(self, run: Run, outputs: Sequence[Output], masks: Mapping[Output, int]) -> dict[Output, float]:
        """The error that rounding may cause, for each output that is near zero because its terms cancel.

        A small output need not be noise, so the launch is repeated on inputs whose last bits are flipped. If that moves
        the output by more than its own size, terms have cancelled, and the move shows how large they were.
        """
        runner, read = self._runner, self._runner.regions(run.launch, "reads")
        inputs = [each for each in self._contents if each.region in read and each.start.dtype in TOLERANCE]
        floats = [each for each in outputs if each.start.dtype in TOLERANCE and each.tolerance is None]
        if not (inputs and floats):
            return {}
        largest = max(self._tally(each, *[runner.copies[each.region].initial] * 3).largest for each in inputs)
        small = []
        for output in floats:
            copy = runner.copies[output.region]
            found = self._tally(output, copy.address, copy.address, copy.initial, masks[output])
            if found.squares <= found.written * (NEAR_ZERO * largest) ** 2:
                small.append(output)
        headroom = min(HEADROOM_BITS[each.start.dtype] for each in inputs)
        probes: dict[Output, list[Tally]] = {output: [] for output in small}
        regions = {output.region for output in small}
        with runner.snapshots(regions) as results:
            for seed in range(PROBES if small else 0):
                runner.reset(run.launch)
                for each in inputs:
                    address, dtype = runner.copies[each.region].address + each.start.offset, each.start.dtype
                    perturb(self._comparer, address, each.count, dtype, NOISE_BITS[dtype] + headroom, seed)
                with runner.snapshots(regions) as before:
                    runner.device.first_launch(run.call, run.timeout)
                    for output, moves in probes.items():
                        index = output.region
                        places = runner.copies[index].address, results[index], before[index]
                        moves.append(self._tally(output, *places, masks[output]))
        return {
            output: max(move.largest_gap for move in moves) / 2**headroom
            for output, moves in probes.items()
            if 4 * sum(move.reference_squares for move in moves) < sum(move.gap_squares for move in moves) < math.inf
        }

    def are_partial_sums(self, launches: tuple[Launch, Launch], output: Output, mask: int, timeout: float) -> bool:
        """Whether the two launches write different numbers of elements that add up to the same total.

        A config that skips a few elements has nearly the same total too, but it agrees on the elements that both write.
        """
        runner, index, copy = self._runner, output.region, self._runner.copies[output.region]
        # Poison shows what is written, even if that is what the memory held already.
        is_read = any(index in runner.regions(launch, "reads") for launch in launches)
        with contextlib.ExitStack() as stack:
            before, after = [], []
            for launch in launches:
                run = runner.run(launch, timeout)
                runner.reset(launch)
                if not is_read:
                    runner.device.fill(copy.address, POISON, copy.region.size)
                before.append(stack.enter_context(runner.snapshots({index}))[index])
                runner.device.first_launch(run.call, timeout)
                after.append(stack.enter_context(runner.snapshots({index}))[index])
            ours = self._tally(output, after[0], after[1], before[0], mask)
            theirs = self._tally(output, after[1], after[0], before[1], mask)
        tolerance = tolerance_for(output.start.dtype, coarsest(*(launch.binary.precision for launch in launches)))
        is_part_of_other = ours.shared_gap_squares <= tolerance**2 * ours.shared_squares
        if ours.written == theirs.written or not (ours.written and theirs.written) or is_part_of_other:
            return False
        noise = tolerance / 4 * math.sqrt(max(ours.squares, theirs.squares)) + tolerance / 8 * abs(theirs.total)
        stored = ours.total - theirs.total
        added = stored - (ours.total_before - theirs.total_before)
        return noise < math.inf and (abs(stored) <= noise or (is_read and abs(added) <= noise))

    def _tally(self, output: Output, actual: int, reference: int, initial: int, mask: int = 0) -> Tally:
        """The addresses are those of whole regions."""
        offset = output.start.offset
        operands = Operands(actual + offset, reference + offset, initial + offset, mask)
        return tally(self._comparer, operands, output.count, output.start.dtype)
