"""What the user has said about outputs with `expected=` and `check=`, and comparing them by the user's functions."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from smarttune.bench.checking import inaccuracy
from smarttune.bench.compare import limits_for
from smarttune.bench.tensors import dtype_name, named_tensors, unwrap
from smarttune.core.backend import Measurement
from smarttune.core.checks import Checks
from smarttune.core.config import Config, format_config
from smarttune.core.errors import InputError, describe


@dataclass(frozen=True)
class Reduction:
    """An argument that `check=` gives a function for."""

    function: Callable[..., Any]
    # The caller's tensor, and the values that `expected` has for it.
    view: torch.Tensor
    expected: torch.Tensor | None = None


@dataclass(frozen=True)
class Reduced:
    """The results of the user's check functions for one launch, by argument name."""

    values: Mapping[str, list[torch.Tensor]]
    # The types that each argument's values were rounded to.
    roundings: Mapping[str, Collection[str]]


class Reducer:
    """The part of an output check that calls the user's functions, and so runs in the caller's process."""

    def __init__(self, reductions: Mapping[str, Reduction]) -> None:
        self._reductions = reductions

    def complete(
        self,
        measurement: Measurement,
        config: Config,
        precision: str,
        views: Mapping[str, torch.Tensor],
        references: Mapping[str, Reduced],
    ) -> tuple[Measurement, Reduced]:
        """Add the functions' findings to a measurement. `views` has tensors that this config's hooks have resized.

        `precision` is the coarsest type that the launch has, in which the expected values may have been computed.
        """
        anomalies = dict(measurement.anomalies)
        faults = [measurement.mismatch]
        unstable = dict(measurement.unstable)
        values = {}
        differences = {key: dict(found) for key, found in measurement.differences.items()}
        # The functions are called in the order of the arguments, so that one can build on what an earlier one has seen.
        for name in filter(measurement.contents.__contains__, self._reductions):
            contents = measurement.contents[name]
            reduction = self._reductions[name]
            view = views.get(name, reduction.view)
            types = {dtype_name(view), *measurement.roundings[name]}
            device = reduction.view.device
            first, *repeats = (self._reduce(name, _as_tensor(each, view, device), config) for each in contents)
            values[name] = first
            for repeat in repeats:
                if how := _difference(repeat, first, types):
                    unstable[name] = how
            if reduction.expected is None:
                for key, theirs in references.items():
                    if name not in theirs.values:
                        continue
                    if how := _difference(first, theirs.values[name], {*types, *theirs.roundings[name]}):
                        differences[key][name] = how
                continue
            known = reduction.expected
            wanted = self._reduce(name, known.clone(), config) if known.shape == view.shape else _numbers(known)
            is_far = _difference(first, wanted, types) is not None
            if is_far or _difference(first, wanted, types, share=0.25) is None:
                anomalies[inaccuracy(name)] = int(is_far)
            for each in (first, *repeats):
                if how := _difference(each, wanted, {*types, precision}):
                    faults.append(f"{name} is not as expected: {how}")
                    break
        needs_vote = any(self._reductions[name].expected is None for name in values)
        completed = replace(
            measurement,
            mismatch="; ".join(filter(None, faults)) or None,
            differences=differences,
            anomalies=anomalies,
            unstable=unstable,
            needs_no_vote=measurement.needs_no_vote and not needs_vote,
            contents={},
        )
        return completed, Reduced(values, measurement.roundings)

    def _reduce(self, name: str, tensor: torch.Tensor, config: Config) -> list[torch.Tensor]:
        try:
            with torch.no_grad():
                return _numbers(self._reductions[name].function(tensor, dict(config)))
        except Exception as error:
            raise InputError(
                f"check[{name!r}] must take the tensor and the config, and give tensors or numbers. "
                f"It fails for {format_config(config)}: {describe(error)}"
            ) from error


def _as_tensor(content: bytes, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    flat = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(device)
    return flat.view(like.dtype).as_strided(like.shape, like.stride())


def _numbers(result: object) -> list[torch.Tensor]:
    """The tensors and numbers in a possibly nested result, each as a CPU tensor."""
    if isinstance(result, Mapping | tuple | list):
        items = result.values() if isinstance(result, Mapping) else result
        return [leaf for item in items for leaf in _numbers(item)]
    return [torch.as_tensor(result, dtype=torch.float64 if isinstance(result, float) else None).detach().cpu()]


def _difference(
    ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor], roundings: Collection[str], share: float = 1.0
) -> str | None:
    """How two results differ by the rule of `Comparer.compare`, with this share of its limits. None if they agree."""
    shapes = [[tuple(each.squeeze().shape) for each in side] for side in (ours, theirs)]
    if shapes[0] != shapes[1]:
        return f"its check gives the shapes {shapes[0]} and {shapes[1]}"
    for actual, reference in zip(ours, theirs, strict=True):
        limits = max(limits_for(dtype_name(each), roundings) for each in (actual, reference))
        tolerance = share * limits.element
        # torch would use all cores, and wait for each that a compile worker keeps busy. NumPy lacks some short floats.
        pair = (
            each.float() if each.is_floating_point() and each.itemsize < 4 else each for each in (actual, reference)
        )
        x, y = (each.numpy(force=True).ravel() for each in pair)
        is_wrong = x != y
        if tolerance:
            x, y = x.astype(np.float64), y.astype(np.float64)
            with np.errstate(all="ignore"):
                sizes = np.where(np.abs(y) < 1e18, np.abs(y), 0.0)
                errors = np.where(is_wrong & ~(np.isnan(x) & np.isnan(y)), np.nan_to_num(np.abs(x - y), nan=np.inf), 0)
                size = np.sqrt(np.square(sizes).sum())
                is_wrong = errors > tolerance * (np.nan_to_num(np.abs(y), posinf=0.0) + size / math.sqrt(len(y) or 1))
                if np.sqrt(np.square(errors).sum()) > share * limits.overall * size > 0:
                    is_wrong = errors == errors.max()
        if is_wrong.any():
            at = int(is_wrong.argmax())
            return f"its check gives {x[at].item():.6g} against {y[at].item():.6g}"
    return None


@dataclass(frozen=True)
class OutputRules:
    """The values that some arguments must hold, and how each argument is compared."""

    expected: Mapping[str, torch.Tensor] = field(default_factory=dict)
    checks: Checks = field(default_factory=Checks)
    # The arguments that a function of the user's compares.
    reductions: Mapping[str, Reduction] = field(default_factory=dict)

    @classmethod
    def read(cls, given: Mapping[str, Any], expected: object, checks: Checks) -> "OutputRules":
        """`given` has the call's arguments by name."""
        tensors = dict(named_tensors(given))
        checks.check_names(tensors, [name for name, value in given.items() if value is None])
        known = _read_expected(tensors, expected, checks)
        rules = {name: checks.rule_for(name) for name in tensors}
        reductions = {
            name: Reduction(rule, unwrap(tensors[name]), known.get(name))
            for name, rule in rules.items()
            if callable(rule)
        }
        return cls({name: values for name, values in known.items() if rules[name] is not False}, checks, reductions)

    def with_expected(self, expected: Mapping[str, torch.Tensor]) -> "OutputRules":
        reductions = {name: replace(each, expected=expected.get(name)) for name, each in self.reductions.items()}
        return OutputRules(expected, self.checks, reductions)

    def without_functions(self) -> "OutputRules":
        expected = {name: values for name, values in self.expected.items() if name not in self.reductions}
        return OutputRules(expected, self.checks.without_functions())


def _read_expected(tensors: Mapping[str, Any], expected: object, checks: Checks) -> dict[str, torch.Tensor]:
    if expected is None:
        return {}
    if not isinstance(expected, Mapping):
        raise InputError(f"expected must map argument names to tensors, got {type(expected).__name__}")
    pairs: list[tuple[str, Any]] = []
    for name, values in expected.items():
        pairs += named_tensors({name: values}) if isinstance(values, tuple) else [(name, values)]
    for name, values in pairs:
        if name not in tensors:
            raise InputError(f"expected names {name!r}, but the tensor arguments are {', '.join(tensors)}")
        if not isinstance(values, torch.Tensor):
            raise InputError(f"expected[{name!r}] must be a tensor, got {type(values).__name__}")
        # A function's result may be given in place of the whole tensor.
        shape = tuple(unwrap(tensors[name]).shape)
        if values.shape != shape and not callable(checks.rule_for(name)):
            raise InputError(f"expected[{name!r}] has shape {tuple(values.shape)}, but {name} has {shape}")
    return dict(pairs)
