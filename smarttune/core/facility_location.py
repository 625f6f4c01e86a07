"""Choosing a few configs that serve many shapes well, which is the problem of facility location."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# A choice is changed only for this much of the mean log slowdown, which is about the noise.
LEAST_GAIN = 0.001


def least_slowdown(costs: NDArray[np.float64], count: int, present: Sequence[int] = ()) -> list[int]:
    """At most `count` columns, such that the rows' least costs among them have a low mean.

    They are chosen greedily, and then exchanged one at a time while that helps. The `present` ones stay if they are
    few enough and about as good.
    """

    def mean_with_each(columns: Sequence[int]) -> NDArray[np.float64]:
        least = costs[:, columns].min(axis=1, initial=math.inf, keepdims=True)
        return np.asarray(np.minimum(costs, least).mean(axis=0))

    def mean(columns: Sequence[int]) -> float:
        return float(costs[:, columns].min(axis=1, initial=math.inf).mean())

    def improved(columns: list[int]) -> list[int]:
        # Only means of one array are compared. `mean` rounds differently, so a column could seem to beat itself.
        while len(columns) < count:
            means = mean_with_each(columns)
            if means.min() >= (means[columns[0]] if columns else math.inf):
                break
            columns.append(int(means.argmin()))
        has_changed = True
        while has_changed:
            has_changed = False
            for place in range(len(columns)):
                means = mean_with_each(columns[:place] + columns[place + 1 :])
                if means.min() < means[columns[place]] - 1e-12:
                    columns[place] = int(means.argmin())
                    has_changed = True
        return columns

    kept = list(present) if 0 < len(present) <= count else []
    best = min(improved([]), improved(list(kept)), key=mean)
    return kept if kept and mean(kept) <= mean(best) + LEAST_GAIN else best
