"""Policies: how a tuner goes through its configs."""

import abc
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from smarttune.core.errors import InputError
from smarttune.engine.session import SESSION

# Presets of the sampler.
BUILT_IN = ("bayesian", "exhaustive", "random")
P = TypeVar("P")


class Bench:
    """The timer that a policy gets. It gives milliseconds, or infinity for a failure, and times no config twice."""

    def __init__(self, measure: Callable[[list[Any]], list[float | None]]) -> None:
        self._measure = measure

    def __call__(self, config: Any) -> float:
        return self.many([config])[config]

    def many(self, configs: Iterable[Any]) -> dict[Any, float]:
        """Each config's time. They compile in parallel."""
        configs = list(configs)
        return {config: ms or math.inf for config, ms in zip(configs, self._measure(configs), strict=True)}


class Policy(abc.ABC):
    """A way to go through the configs. Pass a subclass or its instance as `policy=`, or register it by name."""

    @abc.abstractmethod
    def choose(
        self, bench: Bench, configs: list[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Mapping[Any, float]]:
        """The best of `configs`, and the times that were taken.

        `bench(config)` gives a time, and `bench.many(configs)` a dict of them. `args` and `kwargs` are the launch's.
        """


def register_policy(name: str) -> Callable[[P], P]:
    """A decorator that lets `autotune(policy=name)` choose a `Policy` subclass, or a function like its `choose`.

    Examples
    --------
    >>> @smarttune.register_policy("every_other")
    ... def every_other(bench, configs, args, kwargs):
    ...     timings = bench.many(configs[::2])
    ...     return min(timings, key=timings.get), timings
    """
    if not isinstance(name, str) or name in BUILT_IN:
        raise InputError(f"a policy's name must be a string other than {', '.join(BUILT_IN)}; got {name!r}")

    def register(policy: P) -> P:
        _check(policy)
        SESSION.policies[name] = policy
        return policy

    return register


def resolve_policy(policy: Any) -> str | Callable[..., Any]:
    """A built-in's name, or the function to call."""
    if policy is None or (isinstance(policy, str) and policy in BUILT_IN):
        return policy or BUILT_IN[0]
    if isinstance(policy, str):
        policy = SESSION.policies.get(policy, policy)
    _check(policy)
    made = policy() if isinstance(policy, type) else policy
    function: Callable[..., Any] = made.choose if isinstance(made, Policy) else made
    return function


def _check(policy: Any) -> None:
    if not (issubclass(policy, Policy) if isinstance(policy, type) else isinstance(policy, Policy) or callable(policy)):
        names = ", ".join([*BUILT_IN, *SESSION.policies])
        raise InputError(f"a policy must be a smarttune.Policy, a function or one of {names}; got {policy!r}")
