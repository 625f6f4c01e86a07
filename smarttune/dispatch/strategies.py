"""Key strategies: functions from a key argument to its bucket. Calls in one bucket share a winner."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from smarttune.core.config import python_value
from smarttune.core.errors import InputError

Strategy = Callable[[Any], Any]
S = TypeVar("S", bound=Strategy)


def _on_sizes(bucket: Callable[[Any], int]) -> Strategy:
    """One strategy may serve all keys, so it passes over flags and names, and reaches into shapes."""

    def strategy(value: Any) -> Any:
        value = python_value(value)
        if isinstance(value, tuple):
            return tuple(map(strategy, value))
        is_size = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
        return bucket(math.ceil(value)) if is_size else value

    return strategy


_REGISTRY: dict[str, Strategy | None] = {
    "exact": None,
    "default": None,
    "log": _on_sizes(lambda size: 1 << (size - 1).bit_length()),
    "align32": _on_sizes(lambda size: -(-size // 32) * 32),
}
_BUILT_IN = frozenset(_REGISTRY)


def is_built_in(strategy: Strategy | None) -> bool:
    return strategy is not None and any(strategy is _REGISTRY[name] for name in _BUILT_IN)


def register_strategy(name: str) -> Callable[[S], S]:
    """A decorator that lets `autotune(strategy=name)` choose a function from a key argument to its bucket.

    Examples
    --------
    >>> @smarttune.register_strategy("decode_or_prefill")
    ... def decode_or_prefill(tokens):
    ...     return tokens > 16
    """
    if not isinstance(name, str) or name in _BUILT_IN:
        raise InputError(f"a strategy's name must be a string other than {', '.join(sorted(_BUILT_IN))}; got {name!r}")

    def register(strategy: S) -> S:
        if not callable(strategy):
            raise InputError(f"a strategy must be a function of one value, got {strategy!r}")
        _REGISTRY[name] = strategy
        return strategy

    return register


def resolve_strategies(strategy: Any, keys: Sequence[str]) -> dict[str, Strategy]:
    """For each key that is not exact, its strategy."""
    if isinstance(strategy, Mapping):
        for name in strategy.keys() - set(keys):
            raise InputError(f"strategy names {name!r}, but the keys are {list(keys)}")
        chosen = dict(strategy)
    elif isinstance(strategy, list | tuple):
        if len(strategy) != len(keys):
            raise InputError(f"strategy has {len(strategy)} entries for the {len(keys)} keys {list(keys)}")
        chosen = dict(zip(keys, strategy, strict=True))
    else:
        _resolve(strategy)
        chosen = dict.fromkeys(keys, strategy)
    return {name: found for name, each in chosen.items() if (found := _resolve(each)) is not None}


def _resolve(strategy: Any) -> Strategy | None:
    if isinstance(strategy, str) and strategy in _REGISTRY:
        return _REGISTRY[strategy]
    if strategy is None or callable(strategy):
        found: Strategy | None = strategy
        return found
    raise InputError(f"a strategy must be a function or one of {', '.join(_REGISTRY)}; got {strategy!r}")
