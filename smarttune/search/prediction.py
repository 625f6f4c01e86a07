"""Ranking configs for a shape that was never tuned, from the timings at other shapes.

This runs while a caller waits for a launch, so it must not import scikit-learn, SciPy or Optuna.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from smarttune.search.libraries import one_blas_thread
from smarttune.search.shape_model import predict_times
from smarttune.search.tiling import Processors, geometry_of
from smarttune.search.timed_shapes import LaunchTable, TimedShape

__all__ = ["MAX_KNOWN_SHAPES", "TimedShape", "rank_configs"]

# The most shapes that one prediction reads. With 32, the guesses were no better.
MAX_KNOWN_SHAPES = 24
# With fewer shapes and no grids, the model was no better than the nearest shape's winner, so that comes first.
MIN_SHAPES_WITHOUT_GRIDS = 3
# So many configs with the most votes are modelled. With 20, guesses from a few distant shapes were 13% slower.
MAX_CANDIDATES = 32
# A config's vote from a shape falls by a factor of e for each such step in its slowness there.
VOTE_WIDTH = 0.04
# Every valid config starts with this vote, and smaller ones are not counted, which saves time.
LEAST_VOTE = 1e-3
# What the logarithm of the votes counts beside the predicted log time. It matters most where only winners are known.
VOTE_WEIGHT = 0.03
# So many standard deviations are added to a predicted time, which favours configs that were timed nearby.
CAUTION = 0.5
# A config with a binary wins if its predicted log time is within this of the best, which is about the model's error.
BINARY_MARGIN = 0.05
# The most configs that are asked for a binary.
MAX_BINARY_CHECKS = 4
# For a caller who does not know the GPU's. An A100 has 108, and an H100 has 132.
TYPICAL_PROCESSORS = Processors(128, is_exact=False)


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

    Parameters
    ----------
    known
        The tuned shapes, the nearest first.
    sizes
        Those of the new shape, by name.
    grid_of
        A config's grid at the new shape, if it is known.
    has_binary
        Whether a config can be launched without compiling. It is asked only of the leaders.
    processors
        The GPU's count of multiprocessors.
    """
    known = [_with_allowed_winner(shape, is_allowed) for shape in known[:MAX_KNOWN_SHAPES]]
    votes = _votes(known)
    allowed = sorted(filter(is_allowed, votes), key=votes.__getitem__, reverse=True)
    suspects = _suspects(known)
    trusted = [key for key in allowed if key not in suspects]
    keys = trusted[:MAX_CANDIDATES]
    if len(keys) > 1:
        costs = -VOTE_WEIGHT * np.log([votes[key] for key in keys])
        table = LaunchTable.of(known, sizes, keys, [grid_of(key) for key in keys])
        if len(table.log_ms):
            gpu = Processors(processors, is_exact=True) if processors and processors > 0 else TYPICAL_PROCESSORS
            # The matrices are small. With BLAS's threads, a new key took up to twice as long on a host with two cores.
            with one_blas_thread():
                mean, std = predict_times(table, geometry_of(table, gpu), gpu)
            costs += mean + CAUTION * std
        is_measured = np.array_equal(table.sizes[0], table.sizes[-1])
        knows_too_little = len(known) < MIN_SHAPES_WITHOUT_GRIDS and not table.has_grids
        if known[0].winner in keys and (is_measured or knows_too_little):
            costs[keys.index(known[0].winner)] = np.nextafter(costs.min(), -np.inf)
        keys = _in_order(dict(zip(keys, costs.tolist(), strict=True)), has_binary)
    return keys + trusted[MAX_CANDIDATES:] + [key for key in allowed if key in suspects]


def _with_allowed_winner(shape: TimedShape, is_allowed: Callable[[str], bool]) -> TimedShape:
    """If the winner is ruled out, the others are judged by the best of the rest. Else all would seem equally slow."""
    best = next(filter(is_allowed, shape.slowness), shape.winner)
    return shape if best == shape.winner else replace(shape, winner=best)


def _votes(known: Sequence[TimedShape]) -> dict[str, float]:
    """Each shape votes for the configs that came close to its winner, and a nearer shape has more weight."""
    votes = dict.fromkeys(itertools.chain.from_iterable(shape.slowness for shape in known), LEAST_VOTE)
    for rank, shape in enumerate(known):
        for key, slowness in shape.slowness.items():
            vote = math.exp(-slowness / VOTE_WIDTH) / (2 + rank)
            if vote < LEAST_VOTE:
                break
            votes[key] += vote
    return votes


def _suspects(known: Sequence[TimedShape]) -> set[str]:
    """The configs whose nearest failure is not much farther down the list than their nearest success."""
    found, nearest_failures = set(), {key: rank for rank in reversed(range(len(known))) for key in known[rank].failed}
    for key, rank in nearest_failures.items():
        if not any(key in shape.slowness for shape in known[: rank // 2]):
            found.add(key)
    return found


def _in_order(costs: Mapping[str, float], has_binary: Callable[[str], bool]) -> list[str]:
    keys = sorted(costs, key=costs.__getitem__)
    leaders = [key for key in keys[:MAX_BINARY_CHECKS] if costs[key] <= costs[keys[0]] + BINARY_MARGIN]
    first = next(filter(has_binary, leaders), keys[0]) if len(leaders) > 1 else keys[0]
    return [first, *(key for key in keys if key != first)]
