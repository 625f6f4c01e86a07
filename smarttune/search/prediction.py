"""Ranking configs for a shape that was never tuned, from the timings at other shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# The most shapes that one prediction reads.
MAX_KNOWN_SHAPES = 32


@dataclass(frozen=True)
class TimedShape:
    """What a search of the kernel measured at one shape. Configs are named by their `config_key`."""

    # By name, as in `KeyShape`.
    sizes: Mapping[str, float]
    winner: str
    # None for a config that failed there. An export has only its winner's time.
    ms: Mapping[str, float | None]
    # Empty where the grids were not stored.
    grids: Mapping[str, tuple[int, ...]]


def rank_configs(
    known: Sequence[TimedShape],
    sizes: Mapping[str, float],
    *,
    is_allowed: Callable[[str], bool],
    grid_of: Callable[[str], Sequence[int] | None],
    has_binary: Callable[[str], bool],
    processors: int | None = None,
) -> list[str]:
    """The keys of the allowed configs that were valid at a known shape, the best guess first.

    `known` has the nearest shape first.
    """
    keys = [shape.winner for shape in known]
    for shape in known:
        valid = {key: ms for key, ms in shape.ms.items() if ms}
        keys += sorted(valid, key=valid.__getitem__)
    return [key for key in dict.fromkeys(keys) if is_allowed(key)]
