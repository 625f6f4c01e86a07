"""Checking a launch's outputs: against `expected`, against references, and against its own repeats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from smarttune.bench.compare import TOLERANCE, Comparer, Difference
from smarttune.bench.copies import allocate_anywhere
from smarttune.bench.false_alarms import FalseAlarms
from smarttune.bench.launch import Launch, Output, Problem, Source, host_bytes
from smarttune.bench.runner import Run, Runner
from smarttune.bench.tally import tally
from smarttune.core.backend import Measurement

# Of an output that a user's function compares, so many different results of repeated launches go to the caller.
MOST_CONTENTS = 4


@dataclass(frozen=True, eq=False)
class _Comparison:
    """What an output is compared with."""

    output: Output
    # Of the output alone, not of its region.
    address: int
    # None for expected values, and for the launch's own first result.
    reference: Launch | None = None
    # Whether zeros are told apart as elements that were left unwritten.
    counts_holes: bool = False


class Checker:
    def __init__(self, problem: Problem, runner: Runner, comparer: Comparer) -> None:
        self._problem, self._runner, self._comparer = problem, runner, comparer
        self._device, self._copies = runner.device, runner.copies
        self._false_alarms = FalseAlarms(runner, comparer, problem.contents)
        self._expected = {each.output: self._load(each.values, each.output.size) for each in problem.expectations}
        everything = (*problem.contents, *problem.outputs, *self._expected)
        self._masks = {each: self._load(each.mask, each.count) if each.mask else 0 for each in everything}
        # For each reference, its copy of the compared regions that it changed.
        self._reference_outputs: dict[str, dict[int, int]] = {}
        self._changed_by: dict[str, set[int]] = {}
        self._has_launched = False

    def warm_up(self) -> None:
        outputs = {each.start.dtype: each for each in (*self._problem.outputs, *self._expected) if each.count}
        for dtype in outputs.keys() & TOLERANCE.keys():
            address = self._copies[outputs[dtype].region].address + outputs[dtype].start.offset
            self._comparer.compare(address, address, address, 1, dtype, dtype)

    def check(self, launch: Launch, references: Sequence[Launch], timeout: float) -> tuple[Run, Measurement]:
        """Launch once. The copies are left as that launch leaves them."""
        self._keep_references(references, timeout)
        run = self.launch(launch, timeout)
        contents = {output.name: [self._read(output)] for output in self._problem.reduced}
        expected = [
            # Elements that no config of a Triton kernel writes are excused. A function could pass by doing nothing.
            _Comparison(output, values, None, self._copies[output.region].content == "zeros" and not launch.is_function)
            for output, values in self._expected.items()
        ]
        against_references = [
            comparison for reference in references for comparison in self._comparisons(run, reference)
        ]
        found = self._differences(run, [*expected, *against_references])
        faults = [
            f"{each.output.name} is not as expected: {found[each].fault}" for each in expected if found[each].fault
        ]
        if launch.is_function and self._problem.is_checked and not (run.changes or expected):
            faults = ["it changed no argument; it must write its result into one that does not hold it yet"]
        anomalies = {}
        for each in expected:
            name, shown = each.output.name, self._copies[each.output.region].region.shown
            start, end = run.changes.get(each.output.region, shown)
            anomalies[f"leaves elements of {name} unwritten"] = found[each].holes
            anomalies[f"writes outside {name}"] = start < shown[0] or end > shown[1]
        differences = {
            reference.key: {
                r.output.name: how for r in against_references if r.reference is reference and (how := found[r].fault)
            }
            for reference in references
        }
        to_vote_on = any(output.region in run.changes for output in self._problem.outputs)
        needs_no_vote = bool(expected or run.changes) and not to_vote_on
        measurement = Measurement(
            run.ms, "; ".join(faults) or None, differences, anomalies, needs_no_vote=needs_no_vote
        )
        return run, replace(measurement, contents=contents)

    def check_repeats(self, run: Run, first: Measurement, count: int) -> Measurement:
        """Launch the checked run so many more times, and compare each result with the first."""
        compared = [each for each in (*self._problem.outputs, *self._expected) if each.region in run.changes]
        contents = {name: list(found) for name, found in first.contents.items()}
        kept = {index: self._runner.snapshot(index) for index in {each.region for each in compared}}
        comparisons = [_Comparison(each, kept[each.region] + each.start.offset) for each in compared]
        unstable: dict[str, str] = {}
        try:
            for _ in range(count):
                self._runner.run_again(run)
                for output in self._problem.reduced:
                    seen = contents[output.name]
                    if len(seen) < MOST_CONTENTS and (content := self._read(output)) not in seen:
                        seen.append(content)
                found = self._differences(run, [each for each in comparisons if each.output.name not in unstable])
                unstable |= {each.output.name: how.fault for each, how in found.items() if how.fault}
        finally:
            for address in kept.values():
                self._device.free(address)
        missed = [name for name in unstable if any(output.name == name for output in self._expected)]
        mismatch = "; ".join(f"{name} is as expected only on some launches: {unstable[name]}" for name in missed)
        return replace(first, mismatch=first.mismatch or mismatch or None, unstable=unstable, contents=contents)

    def launch(self, launch: Launch, timeout: float) -> Run:
        """The first launch of a search also finds the outputs that already hold the answer, and clears them."""
        run = self._runner.run(launch, timeout)
        if self._has_launched or not self._problem.is_checked:
            return run
        self._has_launched, stale = True, self._find_stale(run)
        if not stale:
            return run
        if launch.is_function and run.changes:
            # `expected` may name an input, which holds its answer too. The function does not fill that in again.
            for index in sorted(stale):
                self._runner.cleared = {index}
                if index not in self._runner.run(launch, timeout).changes:
                    stale = stale - {index}
        self._runner.cleared = stale
        return self._runner.run(launch, timeout)

    def _find_stale(self, run: Run) -> set[int]:
        """Outputs that already hold the answer, where a config that skips some elements would look right."""
        launch, runner = run.launch, self._runner
        if launch.is_function:
            only_written = {output.region for output in self._expected}
        else:
            only_written = runner.regions(launch, "writes") - runner.regions(launch, "reads")
        stale = set()
        for index in only_written - dict(launch.patches).keys():
            copy = self._copies[index]
            comparisons = [_Comparison(each, values) for each, values in self._expected.items() if each.region == index]
            contents = (each for each in self._problem.contents if each.region == index)
            comparisons = comparisons or [_Comparison(each, copy.address + each.start.offset) for each in contents]
            if comparisons and not any(self._compare(run, each, copy.initial).fault for each in comparisons):
                stale.add(index)
        return stale

    def _comparisons(self, run: Run, reference: Launch) -> list[_Comparison]:
        theirs = self._reference_outputs[reference.key]
        regions = run.changes.keys() | self._changed_by[reference.key]
        if reference.is_of_other_kernel and any(
            each.region in self._changed_by[reference.key] for each in self._expected
        ):
            # `expected` covers the result, and each implementation may have a workspace that the other leaves alone.
            regions = run.changes.keys() & self._changed_by[reference.key]
        return [
            _Comparison(
                each, theirs.get(each.region, self._copies[each.region].original) + each.start.offset, reference
            )
            for each in self._problem.outputs
            if each.region in regions
        ]

    def _differences(self, run: Run, comparisons: Sequence[_Comparison]) -> dict[_Comparison, Difference]:
        found = {each: self._compare(run, each) for each in comparisons}
        disputed = [each for each in comparisons if found[each].fault and each.output.tolerance is None]
        if not disputed:
            return found
        # The caller's own inputs are never altered, not even for a moment.
        if not self._problem.in_place:
            outputs = list(dict.fromkeys(each.output for each in disputed))
            noise = self._false_alarms.rounding_noise(run, outputs, self._masks)
            self._runner.run(run.launch, run.timeout)
            found |= {
                each: self._compare(run, each, noise=noise[each.output]) for each in disputed if each.output in noise
            }
        for each in disputed:
            if found[each].fault and each.reference is not None:
                pair = run.launch, each.reference
                if self._false_alarms.are_partial_sums(pair, each.output, self._masks[each.output], run.timeout):
                    found[each] = Difference(None)
        self._runner.run(run.launch, run.timeout)
        return found

    def _compare(self, run: Run, comparison: _Comparison, region: int | None = None, noise: float = 0.0) -> Difference:
        """`region` is the address to compare, if it is not the working memory."""
        output, copy = comparison.output, self._copies[comparison.output.region]
        offset, dtype, mask = output.start.offset, output.start.dtype, self._masks[output]
        places = (region or copy.address) + offset, comparison.address, copy.initial + offset
        if self._device.changed_range(places[0], places[1], output.size) is None:
            return Difference(None)
        if (limits := output.tolerance) is not None:
            excess = tally(self._comparer, places, output.count, dtype, mask, limits).excess
            return Difference(
                f"an error of {excess:.3g}, with atol={limits.atol:g} and rtol={limits.rtol:g}" if excess else None
            )
        launches = filter(None, (run.launch, comparison.reference))
        precision = max((launch.binary.precision for launch in launches), key=TOLERANCE.__getitem__)
        return self._comparer.compare(
            *places, output.count, dtype, precision, mask=mask, cleared=comparison.counts_holes, noise=noise
        )

    def _keep_references(self, references: Sequence[Launch], timeout: float) -> None:
        for key in self._reference_outputs.keys() - {reference.key for reference in references}:
            for address in self._reference_outputs.pop(key).values():
                self._device.free(address)
        compared = {output.region for output in self._problem.outputs}
        for reference in references:
            if reference.key not in self._reference_outputs:
                changed = self._changed_by[reference.key] = set(self.launch(reference, timeout).changes)
                patched = {index for index, copy in enumerate(self._copies) if copy.content != copy.region.source}
                self._reference_outputs[reference.key] = {
                    at: self._runner.snapshot(at) for at in (changed | patched) & compared
                }

    def _load(self, source: Source, size: int) -> int:
        address = allocate_anywhere(self._device, size)
        self._device.load(address, source, size)
        return address

    def _read(self, output: Output) -> bytes:
        address = self._device.allocate(output.size, on_host=True)
        self._device.copy(address, self._copies[output.region].address + output.start.offset, output.size)
        self._device.synchronize()
        content = host_bytes(address, output.size).tobytes()
        self._device.free(address)
        return content
