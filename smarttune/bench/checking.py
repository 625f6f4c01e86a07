"""Checking a launch's outputs: against `expected`, against reference configs, and against its own repeats."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from smarttune.bench.compare import TOLERANCE, Comparer, Difference, Operands, coarsest_stored, limits_for, tally
from smarttune.bench.false_alarms import FalseAlarms, differ_by_quantisation
from smarttune.bench.launch import FunctionFailed, Launch, Output, Problem, RandomInputs, Source
from smarttune.bench.runner import Run, Runner, allocate_anywhere
from smarttune.core.backend import Glimpse, Measurement, Outlines

# With more references than this, a launch is compared only with those whose sums are nearest to its own. If every
# config has another output, the launches and comparisons for each and the saved outputs then stay few.
MAX_COMPARED = 4
# For each output: its total, which partial sums have in common, and a total with a weight for each place.
Sums = Mapping[Output, tuple[float, float]]
# If a user's function compares an output, repeated launches send at most this many distinct results to the caller.
MAX_CONTENTS = 4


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
        self._runner = runner
        self._comparer = comparer
        self._masks = masks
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
            copy = self._runner.copies[output.region]
            offset = output.start.offset
            operands = Operands(
                copy.address + offset, copy.address + offset, copy.initial + offset, self._masks[output]
            )
            found = tally(self._comparer, operands, output.count, output.start.dtype)
            sums[output] = found.total if math.isfinite(found.total) else 0.0, found.weighted
        return sums


@dataclass(frozen=True, eq=False)
class _Comparison:
    """An output, paired with the values that it is compared with."""

    output: Output
    # Where the values to compare with start. This is the output's first element, not its region's.
    address: int
    # The config that produced those values. None for expected values, and for the launch's own first result.
    reference: Reference | None = None
    # Whether a zero counts as an element left unwritten, and not as a wrong value.
    counts_holes: bool = False


class Checker:
    """The output checks of one search. It keeps the expected values and the reference outputs on the device."""

    def __init__(self, problem: Problem, runner: Runner, comparer: Comparer) -> None:
        self._problem = problem
        self._runner = runner
        self._comparer = comparer
        self._device = runner.device
        self._copies = runner.copies
        self._expected = {output: self._load(values, output.size) for output, values in problem.expected.items()}
        # The regions that hold the result, going by what the user expects.
        self._results = {output.region for output in self._expected}
        everything = (*problem.contents, *problem.outputs, *self._expected)
        self._masks = {each: self._load(each.mask, each.count) if each.mask else 0 for each in everything}
        self._false_alarms = FalseAlarms(runner, comparer, problem.contents, self._masks)
        compared = {each: self._masks[each] for each in (*problem.outputs, *self._expected)}
        self._references = References(runner, comparer, compared)
        self._has_launched = False

    def for_inputs(self, inputs: RandomInputs) -> "Checker":
        """A checker for launches on random inputs."""
        problem = replace(
            self._problem, outputs=inputs.outputs, expected=inputs.expected, reduced=inputs.reduced, expected_shapes={}
        )
        other = Checker(problem, self._runner, self._comparer)
        other._results = self._results
        other._has_launched = True
        return other

    def free(self) -> None:
        self._references.keep_only(())
        for address in filter(None, [*self._expected.values(), *self._masks.values()]):
            self._device.free(address)

    def warm_up(self) -> None:
        outputs = {each.start.dtype: each for each in (*self._problem.outputs, *self._expected) if each.count}
        for dtype in outputs.keys() & TOLERANCE.keys():
            address = self._copies[outputs[dtype].region].address + outputs[dtype].start.offset
            self._comparer.compare(Operands(address, address, address), 1, dtype, limits_for(dtype, ()))

    def check(
        self, launch: Launch, references: Sequence[Launch], timeout: float, *, only_likely: bool = False
    ) -> tuple[Run, Measurement]:
        """Launch once. The copies are left as that launch leaves them.

        With `only_likely`, a long list of references is cut to those whose outputs may be like this launch's.
        """

        def run_once(each: Launch) -> Run:
            return self.launch(each, timeout)

        self._references.forget_if_outdated()
        if references and all(each.is_confirmed for each in references) and not self._runner.fills:
            # Two outputs that are both as expected need no comparison, which saves the references' launches.
            run, measurement = self.check(launch, (), timeout)
            if measurement.needs_no_vote:
                return run, replace(measurement, differences={each.key: {} for each in references})
            launch = run.launch
        chosen = self._references.likeliest(launch, references, run_once) if only_likely else references
        saved = self._references.saved(chosen, run_once)
        run = run_once(launch)
        if saved and (stale := self._left_unchanged(run, saved)):
            self._runner.cleared |= stale
            return self.check(launch, references, timeout, only_likely=only_likely)
        measurement, unconfirmed = self._check_alone(run)
        to_vote_on = [*self._problem.outputs, *unconfirmed]
        differences = self._compare_with(saved, run, to_vote_on)
        uncompared = [each.key for each in references if each.key not in differences]
        for key in uncompared:
            differences[key] = dict.fromkeys(differences[references[0].key], "the values differ")
        needs_vote = unconfirmed or any(output.region in run.changes for output in self._problem.outputs)
        no_vote = bool(self._expected or run.changes) and not needs_vote
        return run, replace(measurement, differences=differences, uncompared=uncompared, needs_no_vote=no_vote)

    def glimpse(self, run: Run) -> Glimpse:
        runner = self._runner
        problem = self._problem
        written = {*run.changes, *runner.regions_at(run.observed.written)}
        if run.launch.binary.access is not None:
            written |= runner.regions(run.launch, "writes")
        outputs = (each for each in (*problem.outputs, *self._expected, *problem.reduced) if each.region in run.changes)
        samples = [(each.start.dtype, runner.sample(each, run.changes[each.region])) for each in outputs]
        return Glimpse(frozenset(runner.regions(run.launch, "reads")), frozenset(written), tuple(samples))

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
                    if len(seen) < MAX_CONTENTS and (content := self._runner.read(output)) not in seen:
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

    def _left_unchanged(self, run: Run, references: Sequence[Reference]) -> set[int]:
        """The outputs that may hold the answer already, which a wrong first launch has not shown."""
        launch = run.launch
        runner = self._runner
        stale = {index for each in references for index in each.changed} - run.changes.keys() - runner.cleared
        if not stale or launch.is_function or runner.fills:
            return set()
        only_written = runner.regions(launch, "writes") - runner.regions(launch, "reads")
        return stale & only_written - self._results - dict(launch.patches).keys()

    def _fills_again(self, run: Run, index: int) -> bool:
        """Whether a function writes its answer into a cleared region. An input holds its answer too, but stays zero."""
        self._runner.cleared = {index}
        copy = self._copies[index]
        try:
            if index not in self._runner.run(run.launch, run.timeout).changes:
                return False
        except FunctionFailed:
            return False  # It reads the region, and cannot do with zeros.
        finally:
            self._runner.cleared = set()
        contents = (each for each in self._problem.contents if each.region == index and run.launch.kernels is not None)
        comparisons = (_Comparison(each, copy.original + each.start.offset, counts_holes=True) for each in contents)
        return not any(self._compare(each, {run.launch.binary.precision}).fault for each in comparisons)

    def _is_given(self, output: Output, returned: Outlines) -> bool:
        return output.name in returned or not self._copies[output.region].region.is_returned

    def _find_stale(self, run: Run) -> set[int]:
        """The regions that already held the answer, where a config that skips some elements would look right."""
        launch = run.launch
        runner = self._runner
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
            found = (self._compare(each, {launch.binary.precision}, copy.initial) for each in comparisons)
            if comparisons and not any(each.fault for each in found):
                stale.add(index)
        return stale

    def _check_alone(self, run: Run) -> tuple[Measurement, list[Output]]:
        """What needs no other config. Also gives the outputs that `expected` has and does not confirm."""
        launch = run.launch
        returned = run.observed.returned
        problem = self._problem
        reduced = [each for each in problem.reduced if self._is_given(each, returned)]
        misshapen = {
            name: f"{name} is not as expected: it is {_outline(returned, name)}, and not of shape {list(shape)}"
            for name, shape in problem.expected_shapes.items()
            if name not in returned or returned[name][1] != shape
        }
        comparisons = [
            # Elements that no config of a kernel writes are allowed. Not so for a function, which could do nothing.
            _Comparison(output, values, None, self._copies[output.region].content == "zeros" and not launch.is_function)
            for output, values in self._expected.items()
            if output.name not in misshapen
        ]
        faults = list(misshapen.values())
        anomalies = {}
        unconfirmed = []
        for each, found in self._differences(run, comparisons).items():
            name = each.output.name
            shown = self._copies[each.output.region].region.shown
            if found.is_close:
                anomalies[inaccuracy(name)] = 0
            elif found.fault:
                unconfirmed.append(each.output)
                # The expected values may have been computed in the type of any tensor that is more than a scalar.
                precision = coarsest_stored(content.start.dtype for content in problem.contents if content.count > 1)
                found = self._compare(each, {precision, *self._runner.roundings(run)(each.output.region)})
                if found.fault:
                    faults.append(f"{name} is not as expected: {found.fault}")
                else:
                    anomalies[inaccuracy(name)] = 1
            start, end = run.changes.get(each.output.region, shown)
            anomalies[f"leaves elements of {name} unwritten"] = found.holes
            anomalies[f"writes outside {name}"] = start < shown[0] or end > shown[1]
        if launch.binary.artifact is not None and problem.is_checked and not (run.changes or self._results):
            faults = ["it changed no argument; it must write its result into one that does not hold it yet"]
        measurement = Measurement(
            run.ms,
            "; ".join(faults) or None,
            anomalies=anomalies,
            contents={each.name: [self._runner.read(each)] for each in reduced},
            roundings={each.name: self._runner.roundings(run)(each.region) for each in reduced},
            returned=returned,
            has_outputs=bool(run.changes or returned or comparisons or self._runner.regions_at(run.observed.written)),
            glimpse=self.glimpse(run),
        )
        return measurement, unconfirmed

    def _compare_with(
        self, references: Sequence[Reference], run: Run, outputs: Sequence[Output]
    ) -> dict[str, dict[str, str]]:
        """By the key of each reference: the outputs that differ from its, and how."""
        differences: dict[str, dict[str, str]] = {}
        comparisons = []
        for reference in references:
            differences[reference.launch.key] = {}
            regions = run.changes.keys() | reference.changed
            if reference.launch.is_other_winner and self._results & reference.changed:
                # `expected` covers the result, and each implementation may have a workspace of its own.
                regions = run.changes.keys() & reference.changed | self._results
            for output in outputs:
                sides = run.observed.returned, reference.returned
                one, other = sorted(_outline(side, output.name) for side in sides)
                if one != other:
                    differences[reference.launch.key][output.name] = f"it is {one} on one side and {other} on the other"
                elif output.region in regions:
                    comparisons.append(_Comparison(output, self._references.address_of(reference, output), reference))
        for each, found in self._differences(run, comparisons).items():
            if found.fault and each.reference is not None:
                differences[each.reference.launch.key][each.output.name] = found.fault
        return differences

    def _differences(self, run: Run, comparisons: Sequence[_Comparison]) -> dict[_Comparison, Difference]:
        """Compare within the tolerance of each output's dtype, and look for a harmless cause of what exceeds that."""
        found = {each: self._compare(each, ()) for each in comparisons}
        if faulty := [each for each in comparisons if found[each].fault and each.output.tolerance is None]:
            roundings = self._runner.roundings(run)
            for each in faulty:
                found[each] = self._compare_with_excuses(run, each, roundings, found[each])
        return found

    def _compare_with_excuses(
        self, run: Run, comparison: _Comparison, roundings: Callable[[int], set[str]], found: Difference
    ) -> Difference:
        output = comparison.output
        reference = comparison.reference
        alarms = self._false_alarms
        dtype = output.start.dtype
        types = set[str]()
        # The reference's types are known already, and mostly enough. Finding this launch's means reading its IR.
        for side in [reference.roundings, roundings] if reference else [roundings]:
            earlier, types = types, types | side(output.region)
            if (
                limits_for(dtype, types) != limits_for(dtype, earlier)
                and not (found := self._compare(comparison, types)).fault
            ):
                return found
        if differ_by_quantisation(self._comparer, self._operands(comparison), output, types):
            return replace(found, fault=None)
        other = reference.launch if reference else None
        if noise := alarms.rounding_noise(run, other, output, types):
            found = self._compare(comparison, types, noise=noise)
        if found.fault and other and alarms.are_partial_sums(run, other, output, comparison.address, types):
            return Difference(None)
        return found

    def _operands(self, comparison: _Comparison, region: int | None = None) -> Operands:
        """`region` is the address to compare, if it is not the working memory."""
        output = comparison.output
        copy = self._copies[comparison.output.region]
        offset = output.start.offset
        return Operands(
            (region or copy.address) + offset, comparison.address, copy.initial + offset, self._masks[output]
        )

    def _compare(
        self, comparison: _Comparison, roundings: Collection[str], region: int | None = None, noise: float = 0.0
    ) -> Difference:
        output = comparison.output
        dtype = comparison.output.start.dtype
        operands = self._operands(comparison, region)
        if self._device.changed_ranges([(operands.actual, operands.reference, output.size)]) == [None]:
            return Difference(None, is_close=True)
        if (rule := output.tolerance) is not None:
            excess = tally(self._comparer, operands, output.count, dtype, rule).excess
            fault = f"an error of {excess:.3g}, with atol={rule.atol:g} and rtol={rule.rtol:g}"
            return Difference(fault if excess else None)
        limits = limits_for(dtype, roundings)
        cleared = comparison.counts_holes
        return self._comparer.compare(operands, output.count, dtype, limits, cleared=cleared, noise=noise)

    def _load(self, source: Source, size: int) -> int:
        address = allocate_anywhere(self._device, size)
        self._device.load(address, source, size)
        return address


def inaccuracy(name: str) -> str:
    """The anomaly of an output that meets `expected` only within the tolerance of a type that it was not rounded to."""
    return f"{name} is not as expected: another config is much closer, and rounding does not explain that"


def _outline(returned: Outlines, name: str) -> str:
    return f"{returned[name][0]}{list(returned[name][1])}" if name in returned else "missing"
