"""The saved outputs of the configs that a launch is compared with."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from smarttune.bench.compare import Comparer, Operands
from smarttune.bench.launch import Launch, Output
from smarttune.bench.runner import Run, Runner
from smarttune.bench.tally import tally
from smarttune.core.backend import Outlines

# With more references than this, a launch is compared only with those whose sums are nearest to its own. If every
# config has another output, the launches and comparisons for each and the saved outputs then stay few.
MAX_COMPARED = 4
# For each output: its total, which partial sums have in common, and a total with a weight for each place.
Sums = Mapping[Output, tuple[float, float]]


@dataclass(frozen=True, eq=False)
class Reference:
    """A config's launch, with what it has left in the regions."""

    launch: Launch
    # The addresses of its saved outputs, by region.
    saved: Mapping[int, int]
    changed: frozenset[int]
    returned: Outlines
    roundings: Callable[[int], set[str]]


class References:
    """The keeper of the reference outputs on the device."""

    def __init__(self, runner: Runner, comparer: Comparer, masks: Mapping[Output, int]) -> None:
        """`masks` has each output that may be compared, with the address of its mask or 0."""
        self._runner, self._comparer, self._masks = runner, comparer, masks
        self._saved: dict[str, Reference] = {}
        self._sums: dict[str, Sums] = {}
        # The regions that launches started from zeros when these were saved.
        self._cleared: frozenset[int] = frozenset()

    def forget_if_outdated(self) -> None:
        """Outputs can be compared only if their launches started from the same memory."""
        if self._cleared != self._runner.cleared:
            self.keep_only(())
            self._sums.clear()
            self._cleared = frozenset(self._runner.cleared)

    def likeliest(self, launch: Launch, references: Sequence[Launch], run: Callable[[Launch], Run]) -> Sequence[Launch]:
        """The first reference, and for each output those whose sums are nearest to the launch's."""
        if len(references) <= MAX_COMPARED:
            return references
        for each in (launch, *references):
            if each.key not in self._sums:
                self._sums[each.key] = self._sums_of(run(each))
        nearest = [references[0]]
        for output, ours in self._sums[launch.key].items():
            for kind, value in enumerate(ours):
                gaps = [abs(self._sums[each.key][output][kind] - value) for each in references]
                nearest.append(references[gaps.index(min(gaps))])
        return list({each.key: each for each in nearest}.values())

    def saved(self, launches: Sequence[Launch], run: Callable[[Launch], Run]) -> list[Reference]:
        """These references, each launched unless its outputs are at hand. Those of any other are freed."""
        self.keep_only({launch.key for launch in launches})
        for launch in launches:
            if launch.key not in self._saved:
                self._saved[launch.key] = self._save(run(launch))
        return [self._saved[launch.key] for launch in launches]

    def address_of(self, reference: Reference, output: Output) -> int:
        copy = self._runner.copies[output.region]
        untouched = copy.initial if isinstance(copy.content, tuple) else copy.original
        return reference.saved.get(output.region, untouched) + output.start.offset

    def keep_only(self, keys: Collection[str]) -> None:
        for key in self._saved.keys() - keys:
            for address in self._saved.pop(key).saved.values():
                self._runner.device.free(address)

    def _save(self, run: Run) -> Reference:
        runner = self._runner
        # Random values are the same for every config, unlike what its hooks write.
        patched = {
            at
            for at, copy in enumerate(runner.copies)
            if copy.content not in (copy.region.source, runner.fills.get(at))
        }
        regions = (run.changes.keys() | patched) & {output.region for output in self._masks}
        saved = {index: runner.snapshot(index) for index in regions}
        return Reference(run.launch, saved, frozenset(run.changes), run.observed.returned, runner.roundings(run))

    def _sums_of(self, run: Run) -> Sums:
        sums = dict.fromkeys(self._masks, (0.0, 0.0))
        for output in (each for each in self._masks if each.region in run.changes):
            copy, offset = self._runner.copies[output.region], output.start.offset
            operands = Operands(
                copy.address + offset, copy.address + offset, copy.initial + offset, self._masks[output]
            )
            found = tally(self._comparer, operands, output.count, output.start.dtype)
            sums[output] = found.total if math.isfinite(found.total) else 0.0, found.weighted
        return sums
