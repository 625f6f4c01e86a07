"""What the user has said about a call's outputs, with `expected=` and `check=`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from smarttune.bench.reducing import Reduction
from smarttune.bench.tensors import named_tensors, unwrap
from smarttune.core.checks import Checks
from smarttune.core.errors import InputError


@dataclass(frozen=True)
class OutputRules:
    """The values that some arguments must hold, and how each argument is compared."""

    expected: Mapping[str, Any] = field(default_factory=dict)
    checks: Checks = field(default_factory=Checks)
    # The arguments that a function of the user's compares.
    reductions: Mapping[str, Reduction] = field(default_factory=dict)

    @classmethod
    def read(cls, given: Mapping[str, Any], expected: Any, checks: Checks) -> "OutputRules":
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

    def without_functions(self) -> "OutputRules":
        expected = {name: values for name, values in self.expected.items() if name not in self.reductions}
        return OutputRules(expected, self.checks.without_functions())


def _read_expected(tensors: Mapping[str, Any], expected: Any, checks: Checks) -> dict[str, Any]:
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
