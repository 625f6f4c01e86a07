"""The caller's part in checking a launch: having it repeated on random inputs, if the call's own hide errors."""

import functools
import uuid
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from smarttune.bench import timing_worker
from smarttune.bench.blank_inputs import (
    ON_BLANK_INPUTS,
    Input,
    Replacement,
    choose_replacement,
    inputs_of,
    is_all_zero,
    is_informative,
)
from smarttune.bench.launch import Fill, Launch, Problem, RandomInputs
from smarttune.bench.output_rules import OutputRules, Reduced, Reducer
from smarttune.bench.planning import Planner
from smarttune.bench.sandbox import METADATA, Redirect, Snapshot
from smarttune.bench.tensors import Layout, has_memory
from smarttune.calls.function_variables import as_tensor, reachable
from smarttune.core.backend import Failure, Glimpse, Measurement, Task
from smarttune.core.config import Config
from smarttune.core.errors import LOGGER, describe

# Yields tasks for the timing worker, and is sent their answers.
Steps = Generator[Task, Any, Measurement | Failure]


class Harness(Protocol):
    """What the checks need of a call."""

    rules: OutputRules
    can_compute_expected: bool
    trusts_baseline: bool

    def compute_expected(self) -> Any: ...

    @property
    def problem(self) -> Problem: ...

    def shapes_of(self, config: Config, measurement: Measurement) -> Mapping[str, Any]: ...

    def timing_task(self, function: Callable[..., Any], *args: Any) -> Task: ...

    def planner(self, rules: OutputRules) -> Planner: ...


@dataclass(frozen=True)
class OtherWinner:
    """The winner of another implementation, whose outputs stand in for `expected`."""

    launch: Launch
    # What the user's check functions made of its outputs: on the call's inputs, and on random ones.
    reduced: tuple[Reduced | None, Reduced | None]
    # The regions that had random values when it was checked.
    random_regions: Collection[int]


@dataclass(frozen=True)
class Check:
    """One config's launch, and what it is compared with."""

    config: Config
    launch: Launch
    references: Sequence[Launch]
    timeout: float
    # Whether it is a finalist, which is launched several times.
    repeats: bool
    other_winner: OtherWinner | None


class OutputChecks:
    """The state of one search's checks in the caller's process. It holds no reference to its call."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # The regions that must keep their values, because they are the caller's own memory.
        self.fixed_regions: Collection[int] = ()
        self.has_chosen = False
        self._replacement: Replacement | None = None
        # The replaced regions that are updated in place.
        self._in_place: set[int] = set()
        # The random inputs as they were planned, with their rules and the id of the problem that they belong to.
        self._planned: tuple[RandomInputs, OutputRules, str] | None = None
        # What the user's check functions made of outputs on the call's inputs and on random ones, by config key.
        self._reduced: tuple[dict[str, Reduced], dict[str, Reduced]] = {}, {}
        # By the key of each finalist.
        self.doubts: dict[str, str] = {}
        # The keys of the configs of which `expected` has confirmed all outputs on the call's inputs.
        self.confirmed: set[str] = set()

    @property
    def keeps_the_inputs(self) -> bool:
        """Whether the call's own inputs have been found good enough for all checks."""
        return self.has_chosen and self._replacement is None

    def as_other_winner(self, launch: Launch, name: str) -> OtherWinner:
        reduced = self._reduced[0].get(launch.key), self._reduced[1].get(launch.key)
        regions = self._replacement.regions if self._replacement else ()
        return OtherWinner(replace(launch, key=name, is_other_winner=True), reduced, regions)

    def complete(self, harness: Harness, check: Check, measurement: Measurement) -> Task | Measurement | Failure:
        """Finish the check of a launch on the call's own inputs. That may take further tasks."""
        needed = {*self.doubts, *(reference.key for reference in check.references)}
        for known in self._reduced:
            for key in known.keys() - needed:
                del known[key]
        return _resume(self._steps(harness, check, measurement), None)

    @functools.cached_property
    def _inputs(self) -> list[Input]:
        return inputs_of(self._layout)

    def _steps(self, harness: Harness, check: Check, measurement: Measurement) -> Steps:
        real = self._reduce(harness, harness.rules, check, measurement, is_random=False)
        if real.needs_no_vote and harness.rules.expected and not harness.rules.reductions:
            self.confirmed.add(check.launch.key)
        random = None
        is_exempt = real.needs_no_vote and not (real.glimpse.samples or harness.rules.expected)
        is_checked = harness.rules.checks.is_on and not is_exempt and 0 not in check.launch.grid
        if is_checked and real.mismatch is None and (check.repeats or not harness.trusts_baseline):
            if not self.has_chosen and not (yield from self._choose(harness, check, real.glimpse)):
                return _judged(check, real)
            answer = yield from self._check_on_random(harness, check, real.glimpse)
            if isinstance(answer, Failure):
                return replace(answer, error=f"{self._where}: {answer.error}")
            random = answer
        if check.repeats:
            self.doubts[check.launch.key] = self._doubt(harness.rules, check, real, random) if is_checked else ""
        return _judged(check, real if random is None else _merged(real, random, self._where))

    def _choose(self, harness: Harness, check: Check, real: Glimpse) -> Generator[Task, Any, bool]:
        """Choose the random inputs. Says whether the worker has survived that."""
        self.has_chosen = True
        answer = None
        fixed = {*self.fixed_regions, *self._layout.workspaces}
        # The gaps of a strided tensor may hold another's indices.
        mixed = {at for at, block in enumerate(self._layout.blocks) if len({each.dtype for _, each in block.views}) > 1}
        inputs = [each for each in self._inputs if each.tensor.is_contiguous() or each.region not in mixed]
        trying = choose_replacement([each for each in inputs if each.region not in fixed], real)
        try:
            while True:
                tried = RandomInputs("", self._fills(harness, trying.send(answer)))
                answer = yield harness.timing_task(timing_worker.try_random_inputs, tried, check.launch, check.timeout)
                if isinstance(answer, Failure):
                    if answer.fatal:
                        return False
                    answer = None
        except StopIteration as end:
            found = end.value[0]
        # Implementations may read the same data from different arguments, which random values would set apart.
        if found is not None and (check.other_winner is None or check.other_winner.random_regions == found.regions):
            self._replacement = found
            self._in_place = found.regions & real.written
        return True

    def _check_on_random(
        self, harness: Harness, check: Check, real: Glimpse
    ) -> Generator[Task, Any, Measurement | Failure | None]:
        self._leave_out(real.written)
        while self._replacement is not None:
            inputs, rules = self._plan(harness, self._replacement)
            arguments = inputs, check.launch, check.references, check.timeout, check.repeats
            answer = yield harness.timing_task(timing_worker.check_on_random_inputs, *arguments)
            if isinstance(answer, Failure):
                return answer
            if not self._leave_out(answer.glimpse.written):
                return self._reduce(harness, rules, check, answer, is_random=True)
        return None

    def _leave_out(self, written: Collection[int]) -> bool:
        """Stop replacing inputs that turn out to be some config's workspace. Says whether there are any."""
        if self._replacement is None or not (regions := self._replacement.regions & set(written) - self._in_place):
            return False
        inputs = tuple(each for each in self._replacement.inputs if each.region not in regions)
        self._replacement = replace(self._replacement, inputs=inputs) if inputs else None
        self._planned = None
        self._reduced[1].clear()
        return True

    def _plan(self, harness: Harness, replacement: Replacement) -> tuple[RandomInputs, OutputRules]:
        problem_id = harness.problem.id
        if self._planned is None or self._planned[2] != problem_id:
            rules = harness.rules.with_expected(self._expected_on(harness, replacement))
            inputs = harness.planner(rules).random_inputs(uuid.uuid4().hex, self._fills(harness, replacement))
            self._planned = inputs, rules, problem_id
        return self._planned[:2]

    def _fills(self, harness: Harness, replacement: Replacement) -> dict[int, tuple[Fill, ...]]:
        planner = harness.planner(harness.rules)
        fills = dict[int, tuple[Fill, ...]]()
        for each in replacement.inputs:
            fill = planner.fill(each.bytes_in(each.tensor), each.region, each.random_bytes(replacement.lowest_share))
            fills[each.region] = (*fills.get(each.region, ()), fill)
        return fills

    def _expected_on(self, harness: Harness, replacement: Replacement) -> dict[str, torch.Tensor]:
        """What the user's function expects on the random inputs. Nothing, unless it has read all of them."""
        if not (harness.can_compute_expected and harness.rules.expected):
            return {}
        unread = replacement.regions

        def redirect(tensor: torch.Tensor, operation: str) -> torch.Tensor:
            if operation not in METADATA and has_memory(tensor):
                unread.discard(self._layout.block_of(tensor))
            return snapshot.counterpart(tensor)

        try:
            snapshot = Snapshot(self._layout, {}, keeps_grad=True)
            for each in replacement.inputs:
                content = each.bytes_in(snapshot.counterpart(each.tensor))
                pattern = each.random_bytes(replacement.lowest_share)
                content.copy_(pattern.to(content.device).repeat(-(-len(content) // len(pattern)))[: len(content)])
            with Redirect(redirect):
                found = harness.compute_expected()
            leaves = (each for name, value in found.items() for each in reachable(value, name, is_result=True))
            values = {each.name: redirect(as_tensor(each.value), "") for each in leaves}
            return {} if unread else {name: values[name] for name in harness.rules.expected}
        except Exception as error:
            LOGGER.debug("expected= fails on random inputs, so the configs vote on those: %s", describe(error))
            return {}

    def _reduce(
        self, harness: Harness, rules: OutputRules, check: Check, measurement: Measurement, *, is_random: bool
    ) -> Measurement:
        """Add the findings of the user's check functions."""
        if not measurement.contents:
            return measurement
        other = check.other_winner
        known = {other.launch.key: other.reduced[is_random]} if other else self._reduced[is_random]
        theirs = {each.key: found for each in check.references if (found := known.get(each.key))}
        shapes = harness.shapes_of(check.config, measurement)
        precision = check.launch.binary.precision
        completed, reduced = Reducer(rules.reductions).complete(measurement, check.config, precision, shapes, theirs)
        self._reduced[is_random][check.launch.key] = reduced
        return completed

    @property
    def _where(self) -> str:
        names = dict.fromkeys(each.name for each in self._replacement.inputs) if self._replacement else ()
        return f"with random values in place of {', '.join(names)}"

    def _doubt(self, rules: OutputRules, check: Check, real: Measurement, random: Measurement | None) -> str:
        """Why the checks of a finalist say little, if they do."""
        if check.launch.kernels is not None and not (random or real).has_outputs:
            nothing = "it returns no tensor or number and changes no argument, so nothing checks its configs"
            return nothing if check.launch.kernels and not rules.checks.rules else ""
        glimpse = real.glimpse
        read = [each for each in self._inputs if each.region in glimpse.read]
        sources = [each for each in read if each.region not in glimpse.written or not glimpse.samples]
        floats = [each for each in sources if each.is_float and each.count > 1]
        if is_informative(glimpse) and not (floats and all(each.is_blank for each in floats)):
            return ""
        if random is not None and is_informative(random.glimpse):
            if random.mismatch:
                return f"{self._where}, {random.mismatch}"
            # A warm-up's indices and lengths are as blank as its data, and have stayed so.
            indices = [each for each in sources if each.dtype in ("int32", "int64") and each.count > 1]
            return _about_blank(indices)
        if not glimpse.samples and False in rules.checks.rules.values():
            return ""
        replaced = self._replacement.inputs if self._replacement else ()
        if doubt := _about_blank([each for each in sources if each not in replaced]):
            return doubt
        shows_nothing = bool(sources) and is_all_zero((random or real).glimpse)
        return "its output is all zero or unchanged, so no error could show" if shows_nothing else ""


def _about_blank(inputs: Sequence[Input]) -> str:
    names = dict.fromkeys(each.name for each in inputs if each.is_blank)
    return ON_BLANK_INPUTS + ", ".join(names) if names else ""


def _resume(steps: Steps, answer: object) -> Task | Measurement | Failure:
    try:
        task = steps.send(answer)
    except StopIteration as end:
        result: Measurement | Failure = end.value
        return result
    go_on = functools.partial(_resume, steps)
    return replace(task, then=go_on, otherwise=go_on)


def _merged(real: Measurement, random: Measurement, where: str) -> Measurement:
    """`expected` may not hold for random inputs, so missing it there is a fault only if another config meets it."""

    def joined(ours: Mapping[str, str], theirs: Mapping[str, str]) -> dict[str, str]:
        return {**{name: f"{how}, {where}" for name, how in theirs.items()}, **ours}

    anomalies = {"the output is not as expected": int(random.mismatch is not None), **random.anomalies}
    return replace(
        real,
        differences={key: joined(found, random.differences[key]) for key, found in real.differences.items()},
        uncompared={*real.uncompared, *random.uncompared},
        unstable=joined(real.unstable, random.unstable),
        anomalies={**real.anomalies, **{f"{where}, {anomaly}": count for anomaly, count in anomalies.items()}},
        needs_no_vote=real.needs_no_vote and random.needs_no_vote,
    )


def _judged(check: Check, measurement: Measurement) -> Measurement:
    """A difference from another implementation's winner needs no vote."""
    if check.other_winner is None:
        return measurement
    other = check.other_winner.launch.key
    differences = measurement.differences[other]
    faults = "; ".join(f"{name} differs from {other}'s: {how}" for name, how in differences.items())
    return replace(
        measurement,
        mismatch="; ".join(filter(None, [measurement.mismatch, faults])) or None,
        unlike_other_winner=() if measurement.mismatch else tuple(differences),
        differences={},
        needs_no_vote=True,
    )
