"""Ranking configs for a shape that was never tuned, for a guess or a warm start, from the timings at other shapes.

Its target is the logarithm of the time. A launch's inputs are its config, its sizes after padding to whole tiles, and
its waves. So 130 rows in tiles of 128 look like 256 rows, and in tiles of 16 like 144.

A call has no time to fit hyperparameters. These were fitted once, to the slowdown of the first guess on the data that
`docs/performance.md` names, and rounded.

This runs while a caller waits for a launch, so it must not import scikit-learn, SciPy or Optuna.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from smarttune.core.config import Config
from smarttune.core.keys import PastSearch, StudyKey
from smarttune.search.features import Floats, Rows
from smarttune.search.gaussian_process import one_blas_thread
from smarttune.search.space import Point, Space
from smarttune.search.tiling import Geometry, LaunchTable, Processors, TimedShape, by_position, geometry_of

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


class _Term(NamedTuple):
    """A Matern 3/2 term of the covariance: its standard deviation, and an inverse length scale for each input."""

    std: float
    # These three are per doubling.
    sizes: float
    waves: float
    parameters: float
    # Per doubling of the time that a last wave wastes by not being full.
    tail: float
    # The distance between any two configs, since similar ones may still compile to very different code.
    identity: float


_TERMS = (
    _Term(std=0.8, sizes=0.11, waves=0.13, parameters=0.1, tail=0.0, identity=0.15),
    _Term(std=0.2, sizes=0.12, waves=0.3, parameters=0.23, tail=0.7, identity=0.45),
)
# The noise of a time, and how it grows with the slowness. Slow configs are erratic, and matter little.
NOISE = 0.03
NOISE_PER_SLOWNESS = 0.15
# All times of a shape may be off together, as with another clock rate or dtype, or a size that is not known.
SHAPE_STD = 0.3
# The prior mean: the time grows with this power of the padded work, and of the share of the GPU that is idle.
WASTE_POWER = 0.35
# The most timings that are used. The time grows with their cube, and 220 gave no better guesses.
MAX_OBSERVATIONS = 180
# In choosing the nearest timings, a doubling of the blocks counts as so many doublings of a size.
BLOCKS_WEIGHT = 2.0


def predict_times(table: LaunchTable, geometry: Geometry, processors: Processors) -> tuple[Floats, Floats]:
    """Each config's log time at the new shape, up to a constant: the posterior mean and its standard deviation."""
    padded = np.log2(table.sizes)[table.shape] + geometry.grid_padding / np.log(2)
    observed = _nearest_timings(table, padded, geometry.blocks)
    count = len(observed)
    rows = np.append(observed, np.arange(len(table.log_ms), len(table.shape)))
    padded = padded[rows]
    blocks = geometry.blocks[rows]
    config = table.config[rows]
    shape = table.shape[rows]
    waves = processors.waves(blocks)
    tail = np.log2(waves * processors.number / blocks) * (waves > 1)

    # The constant 1 stands for the unknown level of all times.
    covariance = (shape[:, None] == shape) * np.float32(SHAPE_STD**2) + np.float32(1)
    for term in _TERMS:
        of_configs = np.hstack([table.inputs * term.parameters, np.eye(len(table.inputs)) * term.identity * 0.5**0.5])
        inputs = np.column_stack(
            [padded * term.sizes, np.log2(waves) * term.waves, tail * term.tail, of_configs[config]]
        )
        covariance += _matern(inputs, term.std)

    waste = (padded.sum(axis=1) + tail) * np.log(2) + geometry.loop_padding[rows] + np.log1p(processors.number / blocks)
    prior = WASTE_POWER * waste
    targets = table.log_ms[observed] - prior[:count]
    covariance[range(count), range(count)] += NOISE**2 + (NOISE_PER_SLOWNESS * table.slowness[observed]) ** 2
    weights = np.linalg.solve(covariance[:count, :count], covariance[:count, count:])
    posterior = covariance[count:, count:] - covariance[count:, :count] @ weights
    # What all configs have in common cannot change their order, so it is no part of the uncertainty.
    variance = posterior.diagonal() - 2 * posterior.mean(axis=1) + posterior.mean()
    return prior[count:] + (targets - targets.mean()) @ weights, np.sqrt(np.maximum(variance, 0))


def _nearest_timings(table: LaunchTable, padded: Floats, blocks: Floats) -> Rows:
    """The timed launches that are most like their own config's launch at the new shape."""
    count = len(table.log_ms)
    places = np.column_stack([padded, BLOCKS_WEIGHT * np.log2(blocks)])
    distances = np.linalg.norm(places[:count] - places[count:][table.config[:count]], axis=1)
    # Rounding leaves ties to the order of the shapes.
    return np.argsort(distances.round(2), kind="stable")[:MAX_OBSERVATIONS]


def _matern(inputs: Floats, std: float) -> Floats:
    """In single precision and in place, for speed. Centring keeps the rounding errors far below the noise."""
    centred = (inputs - inputs.mean(axis=0)).astype(np.float32)
    norms = np.square(centred).sum(axis=1)
    r = centred @ (-2 * centred.T)
    r += norms
    r += norms[:, None]
    np.sqrt(np.abs(r, out=r), out=r)
    decay = np.exp(np.float32(2 * np.log(std)) - r)
    r += 1
    r *= decay
    return np.asarray(r)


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
    found = set()
    nearest_failures = {key: rank for rank in reversed(range(len(known))) for key in known[rank].failed}
    for key, rank in nearest_failures.items():
        if not any(key in shape.slowness for shape in known[: rank // 2]):
            found.add(key)
    return found


def _in_order(costs: Mapping[str, float], has_binary: Callable[[str], bool]) -> list[str]:
    keys = sorted(costs, key=costs.__getitem__)
    leaders = [key for key in keys[:MAX_BINARY_CHECKS] if costs[key] <= costs[keys[0]] + BINARY_MARGIN]
    first = next(filter(has_binary, leaders), keys[0]) if len(leaders) > 1 else keys[0]
    return [first, *(key for key in keys if key != first)]


def predicted_fastest(
    space: Space,
    study_key: StudyKey,
    past_searches: Sequence[PastSearch],
    grid_of: Callable[[Config], Sequence[int] | None],
    processors: int | None,
) -> list[Point]:
    """The dispatcher's ranking of the configs that those searches found valid, for this search's shape."""
    known: list[TimedShape] = []
    points: dict[str, Point | None] = {}
    for past in sorted(past_searches, key=study_key.distance):
        if timed := [trial for trial in past.trials if trial.ms]:
            winner = min(timed, key=lambda trial: (trial.final_ms is None, trial.final_ms or trial.ms))
            known.append(TimedShape.of(past.sizes, past.trials, winner))
            points |= {trial.key: space.point(trial.config) for trial in timed if trial.key not in points}
    allowed = {key: point for key, point in points.items() if point is not None}
    ranking = rank_configs(
        known,
        by_position(study_key.sizes),
        is_allowed=allowed.__contains__,
        grid_of=lambda key: grid_of(space.config(allowed[key])),
        has_binary=lambda key: False,
        processors=processors,
    )
    return [allowed[key] for key in ranking]
