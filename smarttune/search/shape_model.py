"""A Gaussian process over shapes and configs together, which predicts the configs' times at a new shape.

Its target is the logarithm of the time. A launch's inputs are its config, its sizes after padding to whole tiles, and
its waves. So 130 rows in tiles of 128 look like 256 rows, and in tiles of 16 like 144.

A call has no time to fit hyperparameters. These were fitted once, to the slowdown of the first guess on the data that
`docs/performance.md` names, and rounded.
"""

from typing import NamedTuple

import numpy as np

from smarttune.search.features import Floats, Rows
from smarttune.search.tiling import Geometry, Processors
from smarttune.search.timed_shapes import LaunchTable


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
NOISE, NOISE_PER_SLOWNESS = 0.03, 0.15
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
    count, rows = len(observed), np.append(observed, np.arange(len(table.log_ms), len(table.shape)))
    padded, blocks, config, shape = padded[rows], geometry.blocks[rows], table.config[rows], table.shape[rows]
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
