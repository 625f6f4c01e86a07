"""Checking a launch's outputs: against `expected`, against reference configs, and against its own repeats."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from smarttune.bench.compare import TOLERANCE, Comparer, Difference, Operands, coarsest
from smarttune.bench.copies import allocate_anywhere
from smarttune.bench.false_alarms import FalseAlarms
from smarttune.bench.function_calls import FunctionFailed
from smarttune.bench.launch import Launch, Output, Problem, Source, host_bytes
from smarttune.bench.runner import Run, Runner
from smarttune.bench.tally import tally
from smarttune.core.backend import Measurement, Outlines

# If a user's function compares an output, repeated launches send at most this many distinct results to the caller.
MAX_CONTENTS = 4


@dataclass(frozen=True, eq=False)
class _Comparison:
    """An output, paired with the values that it is compared with."""

    output: Output
    # Where the values to compare with start. This is the output's first element, not its region's.
    address: int
    # The config that produced those values. None for expected values, and for the launch's own first result.
    reference: Launch | None = None
    # Whether a zero counts as an element left unwritten, and not as a wrong value.
    counts_holes: bool = False


class Checker:
    """The output checks of one search. It keeps the expected values and the reference outputs on the device."""

    def __init__(self, problem: Problem, runner: Runner, comparer: Comparer) -> None:
        self._problem, self._runner, self._comparer = problem, runner, comparer
        self._device, self._copies = runner.device, runner.copies
        self._false_alarms = FalseAlarms(runner, comparer, problem.contents)
        self._expected = {output: self._load(values, output.size) for output, values in problem.expected.items()}
        everything = (*problem.contents, *problem.outputs, *self._expected)
        self._masks = {each: self._load(each.mask, each.count) if each.mask else 0 for each in everything}
        # By reference config: the addresses of its saved outputs by region, and the regions that it changed.
        self._reference_outputs: dict[str, dict[int, int]] = {}
        self._changed_by: dict[str, set[int]] = {}
        self._returned_by: dict[str, Outlines] = {}
        self._has_launched = False

    def warm_up(self) -> None:
        outputs = {each.start.dtype: each for each in (*self._problem.outputs, *self._expected) if each.count}
        for dtype in outputs.keys() & TOLERANCE.keys():
            address = self._copies[outputs[dtype].region].address + outputs[dtype].start.offset
            self._comparer.compare(Operands(address, address, address), 1, dtype, dtype)

    def check(self, launch: Launch, references: Sequence[Launch], timeout: float) -> tuple[Run, Measurement]:
        """Launch once. The copies are left as that launch leaves them."""
        self._save_reference_outputs(references, timeout)
        run = self.launch(launch, timeout)
        returned = run.observed.returned
        contents = {each.name: [self._read(each)] for each in self._problem.reduced if self._is_given(each, returned)}
        misshapen = {
            name: f"{name} is not as expected: it is {_outline(returned, name)}, and not of shape {list(shape)}"
            for name, shape in self._problem.expected_shapes.items()
            if name not in returned or returned[name][1] != shape
        }
        expected = [
            # Elements that no config of a kernel writes are allowed. Not so for a function, which could do nothing.
            _Comparison(output, values, None, self._copies[output.region].content == "zeros" and not launch.is_function)
            for output, values in self._expected.items()
            if output.name not in misshapen
        ]
        voted = {reference.key: self._comparisons_with(reference, run) for reference in references}
        found = self._differences(run, [*expected, *itertools.chain(*voted.values())])
        faults = [
            f"{each.output.name} is not as expected: {found[each].fault}" for each in expected if found[each].fault
        ]
        faults += misshapen.values()
        if launch.binary.artifact is not None and self._problem.is_checked and not (run.changes or expected):
            faults = ["it changed no argument; it must write its result into one that does not hold it yet"]
        anomalies = {}
        for each in expected:
            name, shown = each.output.name, self._copies[each.output.region].region.shown
            start, end = run.changes.get(each.output.region, shown)
            anomalies[f"leaves elements of {name} unwritten"] = found[each].holes
            anomalies[f"writes outside {name}"] = start < shown[0] or end > shown[1]
        differences = {
            key: {each.output.name: fault for each in comparisons if (fault := found[each].fault)}
            for key, comparisons in voted.items()
        }
        names = [output.name for output in self._problem.outputs]
        for key in differences:
            theirs = self._returned_by[key]
            for name in (name for name in names if returned.get(name) != theirs.get(name)):
                one, other = sorted([_outline(returned, name), _outline(theirs, name)])
                differences[key][name] = f"it is {one} on one side and {other} on the other"
        to_vote_on = any(output.region in run.changes for output in self._problem.outputs)
        no_vote = bool(expected or run.changes) and not to_vote_on
        mismatch = "; ".join(faults) or None
        measurement = Measurement(run.ms, mismatch, differences, anomalies, needs_no_vote=no_vote, contents=contents)
        return run, replace(measurement, returned=returned, has_outputs=bool(run.changes or returned or expected))

    def check_repeats(self, run: Run, first: Measurement, count: int) -> Measurement:
        """Repeat a checked launch `count` times, and compare each result with the first."""
        compared = [each for each in (*self._problem.outputs, *self._expected) if each.region in run.changes]
        contents = {name: list(found) for name, found in first.contents.items()}
        unstable: dict[str, str] = {}
        with self._runner.snapshots({each.region for each in compared}) as kept:
            comparisons = [_Comparison(each, kept[each.region] + each.start.offset) for each in compared]
            for _ in range(count):
                self._runner.run_again(run)
                for output in (each for each in self._problem.reduced if each.name in contents):
                    seen = contents[output.name]
                    if len(seen) < MAX_CONTENTS and (content := self._read(output)) not in seen:
                        seen.append(content)
                found = self._differences(run, [each for each in comparisons if each.output.name not in unstable])
                unstable |= {each.output.name: how.fault for each, how in found.items() if how.fault}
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
        if launch.kernels is not None or (launch.is_function and run.changes):
            stale = {index for index in stale if self._fills_again(run, index)}
        self._runner.cleared = stale
        return self._runner.run(run.launch, timeout)

    def _fills_again(self, run: Run, index: int) -> bool:
        """Whether a function writes its answer into a cleared region. An input holds its answer too, but stays zero."""
        self._runner.cleared, copy = {index}, self._copies[index]
        try:
            if index not in self._runner.run(run.launch, run.timeout).changes:
                return False
        except FunctionFailed:
            return False  # It reads the region, and cannot do with zeros.
        finally:
            self._runner.cleared = set()
        contents = (each for each in self._problem.contents if each.region == index and run.launch.kernels is not None)
        comparisons = (_Comparison(each, copy.original + each.start.offset, counts_holes=True) for each in contents)
        return not any(self._compare(run, each).fault for each in comparisons)

    def _is_given(self, output: Output, returned: Outlines) -> bool:
        return output.name in returned or not self._copies[output.region].region.is_returned

    def _find_stale(self, run: Run) -> set[int]:
        """The regions that already held the answer, where a config that skips some elements would look right."""
        launch, runner = run.launch, self._runner
        if launch.kernels is not None:
            only_written = runner.regions_at(run.observed.written)
        elif launch.is_function:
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

    def _comparisons_with(self, reference: Launch, run: Run) -> list[_Comparison]:
        saved, changed = self._reference_outputs[reference.key], self._changed_by[reference.key]
        regions = run.changes.keys() | changed
        if reference.is_other_winner and any(each.region in changed for each in self._expected):
            # `expected` covers the result, and each implementation may have a workspace that the other leaves alone.
            regions = run.changes.keys() & changed
        return [
            _Comparison(each, saved.get(each.region, self._copies[each.region].original) + each.start.offset, reference)
            for each in self._problem.outputs
            if each.region in regions
            and run.observed.returned.get(each.name) == self._returned_by[reference.key].get(each.name)
        ]

    def _differences(self, run: Run, comparisons: Sequence[_Comparison]) -> dict[_Comparison, Difference]:
        found = {each: self._compare(run, each) for each in comparisons}
        disputed = [each for each in comparisons if found[each].fault and each.output.tolerance is None]
        if not disputed:
            return found
        # Measuring noise perturbs the inputs, which must never be done to the caller's own tensors.
        if not any(region.in_place for region in self._problem.regions):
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
        operands = Operands((region or copy.address) + offset, comparison.address, copy.initial + offset, mask)
        if self._device.changed_range(operands.actual, operands.reference, output.size) is None:
            return Difference(None)
        if (limits := output.tolerance) is not None:
            excess = tally(self._comparer, operands, output.count, dtype, limits).excess
            return Difference(
                f"an error of {excess:.3g}, with atol={limits.atol:g} and rtol={limits.rtol:g}" if excess else None
            )
        precision = coarsest(run.launch.binary.precision, (comparison.reference or run.launch).binary.precision)
        cleared = comparison.counts_holes
        return self._comparer.compare(operands, output.count, dtype, precision, cleared=cleared, noise=noise)

    def _save_reference_outputs(self, references: Sequence[Launch], timeout: float) -> None:
        for key in self._reference_outputs.keys() - {reference.key for reference in references}:
            for address in self._reference_outputs.pop(key).values():
                self._device.free(address)
        compared = {output.region for output in self._problem.outputs}
        for reference in references:
            if reference.key not in self._reference_outputs:
                run = self.launch(reference, timeout)
                changed = self._changed_by[reference.key] = set(run.changes)
                self._returned_by[reference.key] = run.observed.returned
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


def _outline(returned: Outlines, name: str) -> str:
    return f"{returned[name][0]}{list(returned[name][1])}" if name in returned else "missing"
