"""Running trials on copies: one launch whose output is checked, then timed launches."""

import pickle
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from smarttune.backends.triton.copies import Copy, Span, allocate_anywhere
from smarttune.backends.triton.device import Device, Memory, Shot
from smarttune.backends.triton.difference import TOLERANCE, Comparer, Difference, item_bytes
from smarttune.backends.triton.foreign import Functions
from smarttune.backends.triton.launch import Address, Expectation, Launch, Output, Pointer, Problem, Source, map_leaves
from smarttune.core.backend import Reading

# The GPU time that one reading may take, if a launch is long.
SEARCH_BUDGET_MS = 40.0
FINALS_BUDGET_MS = 125.0


class OutOfBounds(Exception):
    pass


@dataclass(frozen=True)
class _Run:
    """A config that has had its first launch."""

    launch: Launch
    call: Callable[[], None]
    first_ms: float
    changes: dict[int, Span]


class Bench:
    def __init__(self, problem: Problem, device: Device, comparer: Comparer) -> None:
        self.problem, self._device, self._comparer = problem, device, comparer
        self._copies = [
            Copy(device, region, index, in_place=problem.in_place) for index, region in enumerate(problem.regions)
        ]
        for copy in self._copies:
            copy.fill(self._locate)
        self._expected = {expectation: self._load_expectation(expectation) for expectation in problem.expectations}
        self._functions = Functions(on_gpu=problem.gpu is not None, can_abandon=not problem.in_place)
        # For each witness, its copy of the regions that it changed.
        self._witnessed: dict[str, dict[int, int]] = {}
        # Regions that held the answer before any launch, and are therefore cleared. None until the first launch.
        self._stale: set[int] | None = None

    def warm_up(self, *, floats_too: bool) -> None:
        """Compile the comparisons while the first configs compile."""
        for copy in self._copies[:1]:
            copy.changes()
        outputs = {each.start.dtype: each for each in self.problem.outputs if each.count and floats_too}
        for dtype in outputs.keys() & TOLERANCE.keys():
            address = self._resolve(outputs[dtype].start, "").address
            self._comparer.compare(address, address, address, 1, dtype, dtype)

    def trial(self, launch: Launch, witnesses: Sequence[Launch], timeout: float) -> Reading:
        self._keep_witnesses(witnesses, timeout)
        run = self._run(launch, timeout)
        mismatch, doubts = self._check_expected(run)
        if launch.is_function and not (run.changes or self._expected):
            mismatch = "it changed no argument; it must write its result into one that does not hold it yet"
        differences = {witness.key: self._check_against(run, witness) for witness in witnesses}
        # After the first, a launch this long is as good a reading as a series.
        rounds = min(self._device.search_rounds, int(SEARCH_BUDGET_MS / max(run.first_ms, 1e-6)))
        if rounds == 0 and run.first_ms > 10 * SEARCH_BUDGET_MS:
            return Reading(run.first_ms, mismatch, differences, doubts)
        times = self._device.time([self._shot(run, [run])] * max(rounds, 1), timeout)
        return Reading(_middle_mean(times), mismatch, differences, doubts)

    def finals(self, launches: Sequence[Launch], timeout: float) -> list[float]:
        runs = [self._run(launch, timeout) for launch in launches]
        shots = [self._shot(run, runs) for run in runs]
        # A round to size the series by, then rounds that bring the GPU up to its clocks and are not counted.
        slowest = max(self._device.time(shots, timeout))
        rounds = max(min(self._device.final_rounds, int(FINALS_BUDGET_MS / max(slowest, 1e-6))), 3)
        warm_up = rounds // 4
        # The order turns, so that drift and each config's predecessor touch all alike.
        order = [(turn + place) % len(shots) for turn in range(warm_up + rounds) for place in range(len(shots))]
        times = self._device.time([shots[index] for index in order], timeout)
        counted = list(zip(order, times, strict=True))[warm_up * len(shots) :]
        return [_middle_mean([ms for index, ms in counted if index == own]) for own in range(len(shots))]

    def put_back(self) -> None:
        for copy in self._copies:
            copy.put_back()
        self._device.synchronize()

    def close(self) -> None:
        self._functions.close()
        self._device.close()

    def _run(self, launch: Launch, timeout: float) -> _Run:
        written = self._regions(launch, "writes")
        for index in written:
            self._copies[index].protect()
        self._use_contents(launch)
        for copy in self._copies:
            copy.restore(copy.changes())
        arguments = {
            name: map_leaves(value, self._resolve, name) for name, value in pickle.loads(launch.arguments).items()
        }
        if launch.is_function:
            call = self._functions.bind(launch, arguments, timeout)
        else:
            call = self._device.bind(launch, arguments)
        first_ms = self._device.first_launch(call, timeout)
        changes = {index: span for index, copy in enumerate(self._copies) if (span := copy.changes())}
        for index, (start, end) in changes.items():
            region = self._copies[index].region
            if index not in written:
                raise OutOfBounds(f"wrote out of bounds, into {region.name}, which the kernel only reads")
            if start < 0 or end > region.size:
                where = f"{-start} bytes before" if start < 0 else f"{end - region.size} bytes past"
                raise OutOfBounds(f"wrote out of bounds, up to {where} the memory of {region.name}")
        run = _Run(launch, call, first_ms, changes)
        if self._stale is None:
            self._stale = self._find_stale(run)
            if self._stale:
                return self._run(launch, timeout)
        return run

    def _shot(self, run: _Run, all_runs: Sequence[_Run]) -> Shot:
        """What a launch may read back, it must find as it was: after any of `all_runs`."""
        spans = {}
        for index in self._regions(run.launch, "reads"):
            found = [other.changes[index] for other in all_runs if index in other.changes]
            if found:
                spans[index] = min(start for start, _ in found), max(end for _, end in found)

        def prepare() -> None:
            self._use_contents(run.launch)
            for index, span in spans.items():
                self._copies[index].restore(span)

        return Shot(prepare, run.call)

    def _use_contents(self, launch: Launch) -> None:
        patches = dict(launch.patches)
        cleared = self._stale & self._unread(launch) if self._stale else set()
        for index, copy in enumerate(self._copies):
            copy.use(patches.get(index) or ("zeros" if index in cleared else copy.region.source))

    def _regions(self, launch: Launch, use: str) -> set[int]:
        flags = getattr(launch.binary.access, use, ())
        if launch.binary.access is None or len(flags) != len(launch.regions):
            return set(range(len(self._copies)))
        return {region for region, flag in zip(launch.regions, flags, strict=True) if flag and region is not None}

    def _unread(self, launch: Launch) -> set[int]:
        """What a user's function reads is not known. It is taken not to read what holds the answer already."""
        everything = set(range(len(self._copies)))
        if not launch.is_function:
            return everything - self._regions(launch, "reads")
        outputs = {each.output.name for each in self._expected}
        return {index for index in everything if not outputs or self._copies[index].region.name in outputs}

    def _find_stale(self, run: _Run) -> set[int]:
        """Outputs that already hold the answer, where a config that skips some elements would look right."""
        if run.launch.is_function and not self._expected:
            return set()
        only_written = self._regions(run.launch, "writes") & self._unread(run.launch)
        stale = set()
        for index in only_written - dict(run.launch.patches).keys():
            copy = self._copies[index]
            if self._expected:
                found = [
                    self._compare(expectation.output, run, copy.initial, values, copy.initial, mask=mask)
                    for expectation, (values, mask) in self._expected.items()
                    if expectation.output.start.region == index
                ]
            else:
                found = [
                    self._compare(output, run, copy.initial, copy.address + output.start.offset, copy.initial)
                    for output in self.problem.outputs
                    if output.start.region == index
                ]
            if found and not any(difference.fault for difference in found):
                stale.add(index)
        return stale

    def _check_expected(self, run: _Run) -> tuple[str | None, dict[str, int]]:
        faults, doubts = [], {}
        for expectation, (values, mask) in self._expected.items():
            output = expectation.output
            assert output.start.region is not None
            copy = self._copies[output.start.region]
            # Elements that no config of a Triton kernel writes are excused. A function could pass by doing nothing.
            cleared = copy.content == "zeros" and not run.launch.is_function
            found = self._compare(output, run, copy.address, values, copy.initial, mask=mask, cleared=cleared)
            if found.fault:
                faults.append(f"{output.name} is not as expected: {found.fault}")
            doubts[f"leaves elements of {output.name} unwritten"] = found.holes
            start, end = run.changes.get(output.start.region, copy.region.shown)
            doubts[f"writes outside {output.name}"] = start < copy.region.shown[0] or end > copy.region.shown[1]
        return "; ".join(faults) or None, doubts

    def _check_against(self, run: _Run, witness: Launch) -> dict[str, str]:
        theirs, faults = self._witnessed[witness.key], {}
        precision = max(run.launch.binary.precision, witness.binary.precision, key=TOLERANCE.__getitem__)
        for output in self.problem.outputs:
            index = output.start.region
            if index is not None and (index in run.changes or index in theirs):
                copy = self._copies[index]
                reference = theirs.get(index, copy.original) + output.start.offset
                fault = self._compare(output, run, copy.address, reference, copy.initial, precision=precision).fault
                if fault:
                    faults[output.name] = fault
        return faults

    def _compare(
        self, output: Output, run: _Run, actual: int, reference: int, initial: int, **options: Any
    ) -> Difference:
        """`actual` and `initial` are addresses of whole regions, `reference` of the output alone."""
        offset, dtype = output.start.offset, output.start.dtype
        if self._device.changed_range(actual + offset, reference, output.count * item_bytes(dtype)) is None:
            return Difference(None)
        options.setdefault("precision", run.launch.binary.precision)
        return self._comparer.compare(actual + offset, reference, initial + offset, output.count, dtype, **options)

    def _keep_witnesses(self, witnesses: Sequence[Launch], timeout: float) -> None:
        for key in self._witnessed.keys() - {witness.key for witness in witnesses}:
            for address in self._witnessed.pop(key).values():
                self._device.free(address)
        for witness in witnesses:
            if witness.key not in self._witnessed:
                changes = self._run(witness, timeout).changes
                self._witnessed[witness.key] = {
                    index: self._snapshot(copy)
                    for index, copy in enumerate(self._copies)
                    if index in changes or copy.content != copy.region.source
                }

    def _snapshot(self, copy: Copy) -> int:
        address = allocate_anywhere(self._device, copy.region.size)
        self._device.copy(address, copy.address, copy.region.size)
        return address

    def _load_expectation(self, expectation: Expectation) -> tuple[int, int]:
        def load(source: Source, size: int) -> int:
            address = allocate_anywhere(self._device, size)
            self._device.load(address, source, size)
            return address

        count, mask = expectation.output.count, expectation.mask
        return load(expectation.values, count * item_bytes(expectation.output.start.dtype)), load(
            mask, count
        ) if mask else 0

    def _locate(self, address: Address) -> int:
        return self._copies[address.region].address + address.offset

    def _resolve(self, leaf: Any, name: str) -> Any:
        if isinstance(leaf, Pointer):
            address = 0 if leaf.region is None else self._locate(Address(leaf.region, leaf.offset))
            return Memory(address, leaf.dtype, leaf.view)
        return self._locate(leaf) if isinstance(leaf, Address) else leaf


def _middle_mean(times: Sequence[float]) -> float:
    """The mean of the middle half: as robust as a median, and finer than the 32 ns in which GPU events tick."""
    quarter = (len(times) + 1) // 4
    return statistics.fmean(sorted(times)[quarter : len(times) - quarter])
