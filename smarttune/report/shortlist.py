"""A short list of configs that covers a kernel's keys. Only measured times count, so its slowdowns are upper bounds."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from smarttune.core.config import Plain
from smarttune.core.facility_location import LEAST_GAIN, least_slowdown
from smarttune.report.evidence import Evidence, Searched

# The list grows until no key is slower than its winner by more than this factor, or until it has so many configs.
GOOD_ENOUGH = 1.05
SHORT = 8
# It goes on to so many only for keys at which none of its configs was timed.
LONGEST = 16
# It is chosen from the configs that are good enough at the most keys.
MAX_CANDIDATES = 300
# A log slowdown counts this many times more beyond `GOOD_ENOUGH`, since the list is judged by its worst key.
_EXCESS_WEIGHT = 10
_UNTIMED_COST = 1000.0


@dataclass(frozen=True)
class Entry:
    """A config of the list, with the numbers of keys at which it is the list's best, and at which it has failed."""

    config: Mapping[str, Plain]
    best_at: int
    fails_at: int


@dataclass(frozen=True)
class Coverage:
    """How far a list of some length is behind the winners, at the keys where one of its configs was timed."""

    length: int
    worst_slowdown: float
    worst_key: Mapping[str, Plain]
    mean_slowdown: float
    untimed_keys: int


def shortlist(evidence: Evidence) -> tuple[list[Entry], list[Coverage]]:
    """The list, and the coverage of the best list of each length up to its own. Empty if every config was rejected."""
    searches = evidence.searches
    keys = _candidates(evidence)
    columns = {key: column for column, key in enumerate(keys)}
    slowdowns = np.full((len(searches), len(keys)), math.inf)
    for row, search in zip(slowdowns, searches, strict=True):
        for key in search.times.keys() & columns.keys():
            row[columns[key]] = _slowdown(search, key)
    logs = np.log(slowdowns)
    costs = np.minimum(logs + _EXCESS_WEIGHT * np.maximum(logs - math.log(GOOD_ENOUGH), 0.0), _UNTIMED_COST)
    for row, search in zip(costs, searches, strict=True):
        # A winner beats a config that ties with it.
        if search.best in columns:
            row[columns[search.best]] = -LEAST_GAIN
    chosen: list[int] = []
    steps: list[Coverage] = []
    for length in range(1, min(LONGEST, len(keys)) + 1):
        longer = least_slowdown(costs, length)
        if len(longer) < length:
            break
        chosen = longer
        steps.append(last := _coverage(searches, slowdowns[:, chosen].min(axis=1).tolist(), length))
        if not last.untimed_keys and (last.worst_slowdown <= GOOD_ENOUGH or length >= SHORT):
            break
    if not chosen:
        return [], []
    served = costs[:, chosen]
    best_at = Counter(served.argmin(axis=1)[served.min(axis=1) < _UNTIMED_COST].tolist())
    entries = [
        Entry(evidence.configs[key], best_at[place], sum(search.times.get(key, 0) is None for search in searches))
        for place, key in enumerate(keys[column] for column in chosen)
    ]
    return sorted(entries, key=lambda entry: -entry.best_at), steps


def _slowdown(search: Searched, key: str) -> float:
    ms = search.times[key]
    return 1.0 if key == search.best else max(ms / search.ms, 1.0) if ms else math.inf


def _candidates(evidence: Evidence) -> list[str]:
    """Triton's tuner checks no output, so a config that was wrong at one key must not be listed for any."""
    good: Counter[str] = Counter()
    timed: Counter[str] = Counter()
    for search in evidence.searches:
        times = {key: ms for key, ms in search.times.items() if ms and key not in evidence.rejected}
        limit = GOOD_ENOUGH * min(times.values(), default=0.0)
        good.update(key for key, ms in times.items() if ms <= limit or key == search.best)
        timed.update(times.keys())
    # A config that was timed nearly everywhere may be the only way to cover the last keys.
    widespread = [key for key, _ in timed.most_common(LONGEST)]
    return list(dict.fromkeys([*(key for key, _ in good.most_common(MAX_CANDIDATES)), *widespread]))


def _coverage(searches: Sequence[Searched], slowdowns: Sequence[float], length: int) -> Coverage:
    known = {row: slowdown for row, slowdown in enumerate(slowdowns) if slowdown < math.inf}
    worst = max(known, key=known.__getitem__)
    mean = statistics.geometric_mean(known.values())
    return Coverage(length, known[worst], searches[worst].winner.key, mean, len(slowdowns) - len(known))
