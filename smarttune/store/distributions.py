"""The distributions under which a stored study shows its parameters' real values."""

from collections.abc import Sequence

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from smarttune.core.config import Plain


def distribution_for(values: Sequence[Plain], stored: BaseDistribution | None) -> BaseDistribution:
    """Within a study, Optuna lets a range grow, but not a list of choices, nor the kind or the scale change."""
    whole = [value for value in values if type(value) is int]
    numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
    if isinstance(stored, IntDistribution | FloatDistribution):
        fitting = whole if isinstance(stored, IntDistribution) else numbers
        bounds = [stored.low, stored.high, *(value for value in fitting if value > 0 or not stored.log)]
        return type(stored)(min(bounds), max(bounds), log=stored.log)  # type: ignore[arg-type]
    if stored is not None:
        return stored
    if len(whole) == len(values):
        return IntDistribution(min(whole), max(whole), log=min(whole) > 0)
    if len(numbers) == len(values):
        return FloatDistribution(min(numbers), max(numbers))
    return CategoricalDistribution([False, True] if all(type(value) is bool for value in values) else values)


def holds(distribution: BaseDistribution, value: Plain) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    fits = type(value) is int or (type(value) is float and isinstance(distribution, FloatDistribution))
    return fits and isinstance(value, int | float) and distribution.low <= value <= distribution.high
