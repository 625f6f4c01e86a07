"""`check=`: how the user wants each output to be compared."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from smarttune.core.errors import InputError
from smarttune.core.fingerprints import fingerprint


@dataclass(frozen=True)
class Tolerance:
    """A rule by which each element may be off by `atol + rtol * abs(reference)`."""

    atol: float = 0.0
    rtol: float = 0.0


# An output is not compared, is compared within a tolerance, or is passed to a function whose result is compared.
Rule = Literal[False] | Tolerance | Callable[..., object]


@dataclass(frozen=True)
class Checks:
    """The user's rules by argument name. An output without one is compared in the built-in way."""

    rules: Mapping[str, Rule | None] = field(default_factory=dict)
    is_on: bool = True

    @classmethod
    def read(cls, check: object) -> "Checks":
        if check is None or isinstance(check, bool):
            return cls(is_on=check is not False)
        if not isinstance(check, Mapping) or not all(isinstance(name, str) for name in check):
            raise InputError(f'check must be False, or a dict by argument name such as {{"out": False}}; got {check!r}')
        return cls({name: _read_rule(name, rule) for name, rule in check.items()})

    @property
    def digest(self) -> str:
        """The name of these rules in the store, which is empty for the built-in check."""
        rules = sorted((name, rule) for name, rule in self.rules.items() if rule is not None)
        shown = tuple((name, repr(rule) if isinstance(rule, Tolerance) else rule) for name, rule in rules)
        return "off" if not self.is_on else fingerprint(shown) if shown else ""

    def without_functions(self) -> "Checks":
        return Checks({name: False if callable(rule) else rule for name, rule in self.rules.items()}, self.is_on)

    def rule_for(self, name: str) -> Rule | None:
        """The rule for a tuple or an object applies to each tensor in it that has no rule of its own."""
        if not self.is_on:
            return False
        return self.rules.get(max((whole for whole in self.rules if is_part(name, whole)), key=len, default=""))

    def check_names(self, tensors: Collection[str], absent: Collection[str]) -> None:
        """Refuse a rule that names no tensor. The `absent` arguments are None now, but may be tensors later."""
        for name in self.rules:
            if name not in absent and not any(is_part(each, name) for each in tensors):
                raise InputError(f"check names {name!r}, but the tensor arguments are {', '.join(tensors)}")


def is_part(name: str, whole: str) -> bool:
    """Whether the name is that of the whole, or of an item or an attribute inside it."""
    return name == whole or name.startswith((f"{whole}[", f"{whole}."))


def _read_rule(name: str, rule: object) -> Rule | None:
    if rule is None or isinstance(rule, bool):
        return False if rule is False else None
    if callable(rule):
        return rule
    if not isinstance(rule, Mapping) or not rule or rule.keys() - {"atol", "rtol"}:
        raise InputError(
            f'check[{name!r}] must be False, {{"atol": ..., "rtol": ...}} or a function of the tensor and the config; '
            f"got {rule!r}"
        )
    for kind, value in rule.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise InputError(f"check[{name!r}][{kind!r}] must be a number of at least 0, got {value!r}")
    return Tolerance(**{kind: float(value) for kind, value in rule.items()})
