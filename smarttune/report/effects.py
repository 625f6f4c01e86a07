"""What each parameter does to a kernel's time, and whether the winners lie at the edge of its values.

A search tries few configs, and picks each by the times before it, so an average over a value's configs would mostly
show where the search has looked. Effects are therefore read from matched pairs: two configs, timed at one key, that
differ in one parameter alone. No model fills the gaps, and without pairs the verdict is that the data cannot tell.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeGuard

from smarttune.core.config import Plain
from smarttune.report.evidence import Evidence, Searched

# A pair counts if its faster config is within this factor of the key's best. Slower ones are timed by one launch.
NEAR = 1.5
# A pair differs clearly at this many times the noise, which is itself only an estimate.
CLEAR = 3
# A parameter matters if this share of its pairs differ by more than the noise, and one clearly, or else if most do.
OFTEN = 0.2
MOSTLY = 0.7
# It has no effect if at most this share do, and none clearly.
BY_CHANCE = 0.05
# Without a clear pair, a verdict takes this many pairs, and noise of at most this share.
ENOUGH_PAIRS = 4
MOST_NOISE = 0.1
# The values beyond which there are none to try.
_LOWEST = 1
_HIGHEST = {"num_warps": 32}

Verdict = Literal["matters", "seldom", "none", "unknown"]
# In words, from the weightiest.
VERDICTS = {"matters": "matters", "seldom": "seldom matters", "unknown": "cannot tell", "none": "does nothing"}


@dataclass(frozen=True)
class Value:
    """One value of a parameter.

    Its slowdown at a key is the best time that was found with it, over the best of all. That is an upper bound on what
    the value costs, and a loose one where the search has hardly tried it.
    """

    value: Plain
    wins: int
    # At how many keys some config with it was timed.
    keys: int
    median_slowdown: float | None
    worst_slowdown: float | None
    # The time of the winner with this value in place of its own, over the winner's. It is the median of the keys.
    swapped_slowdown: float | None


@dataclass(frozen=True)
class Edge:
    """The keys whose winners have a parameter's least or greatest value."""

    parameter: str
    side: Literal["least", "greatest"]
    value: Plain
    # False if the space is not stored, so that this is only the edge of what was tried.
    is_of_space: bool
    keys: int
    # At how many of them the winner was also timed with another value, and every config with another value was slower
    # by more than the noise. `lead` is the median factor at those.
    clear_keys: int
    lead: float | None


@dataclass(frozen=True)
class Effect:
    """What changing one parameter alone does. The ratios are the slower time of a pair over the faster."""

    name: str
    verdict: Verdict
    # Why the verdict is "unknown".
    reason: str
    pairs: int
    median_ratio: float | None
    largest_ratio: float | None
    # How often the change made a config fail.
    failures: int
    values: Sequence[Value]


class Parameter:
    """One parameter, with the value that each config has for it. That is None where a config leaves it out."""

    def __init__(self, name: str, evidence: Evidence) -> None:
        self.name = name
        self._searches = evidence.searches
        found = {repr(config.get(name)): config.get(name) for config in evidence.configs.values()}
        self.values = sorted(found.values(), key=lambda each: (0, each) if _is_number(each) else (1, repr(each)))
        places = {repr(value): place for place, value in enumerate(self.values)}
        self._place_of = {key: places[repr(config.get(name))] for key, config in evidence.configs.items()}
        # Configs that differ in this parameter alone get the same number.
        lines: dict[Hashable, int] = {}
        self._line_of = {
            key: lines.setdefault(repr(sorted(item for item in config.items() if item[0] != name)), len(lines))
            for key, config in evidence.configs.items()
        }
        # For each key, and by the place of each value that was timed there, the best time with it.
        self._profiles = list(map(self._profile, self._searches))
        # Likewise, the time of the winner with that value in place of its own.
        self._swaps = list(map(self._swapped, self._searches))

    def _slowdowns(self) -> list[list[float]]:
        """For each value, its slowdown at each key where it was timed beside other configs."""
        found: list[list[float]] = [[] for _ in self.values]
        for search, profile in zip(self._searches, self._profiles, strict=True):
            best = min(profile.values(), default=0.0)
            for place, ms in profile.items() if len(search.times) > 1 else ():
                found[place].append(ms / best)
        return found

    def effect(self) -> Effect:
        ratios: list[float] = []
        # Each pair's difference in units of its key's noise.
        sizes: list[float] = []
        noises: list[float] = []
        compared = set()
        failures = 0
        for search in self._searches:
            for faster, slower, ratio in self._pairs(search):
                if ratio is None:
                    failures += 1
                else:
                    ratios.append(ratio)
                    sizes.append((ratio - 1) / search.noise)
                    noises.append(search.noise)
                    compared |= {self._place_of[faster], self._place_of[slower]}
        wins = Counter(self._place_of[search.best] for search in self._searches)
        swapped = defaultdict(list)
        for search, swaps in zip(self._searches, self._swaps, strict=True):
            for place, ms in swaps.items():
                swapped[place].append(ms / search.ms)
        values = [
            Value(value, wins[place], len(each), _median(each), max(each, default=None), _median(swapped[place]))
            for place, (value, each) in enumerate(zip(self.values, self._slowdowns(), strict=True))
        ]
        unpaired = [each.value for place, each in enumerate(values) if each.keys and place not in compared]
        verdict, reason = _verdict(sizes, noises, unpaired)
        largest = max(ratios, default=None)
        return Effect(self.name, verdict, reason, len(ratios), _median(ratios), largest, failures, values)

    def edges(self) -> Iterator[Edge]:
        leads: dict[tuple[Literal["least", "greatest"], Plain, bool], list[tuple[float | None, float]]]
        leads = defaultdict(list)
        for search, profile, swaps in zip(self._searches, self._profiles, self._swaps, strict=True):
            place = self._place_of[search.best]
            value = self.values[place]
            if not _is_number(value):
                continue
            low, high = search.ranges.get(self.name) or self._tried_range(search)
            is_least = _LOWEST < value == low < high
            if is_least or low < high == value != _HIGHEST.get(self.name):
                lead = min(ms / search.ms for other, ms in profile.items() if other != place) if swaps else None
                edge = leads["least" if is_least else "greatest", value, self.name in search.ranges]
                edge.append((lead, search.noise))
        for (side, bound, is_of_space), found in leads.items():
            clear = [lead for lead, noise in found if lead and lead > 1 + noise]
            yield Edge(self.name, side, bound, is_of_space, len(found), len(clear), _median(clear))

    def _tried_range(self, search: Searched) -> tuple[float, float]:
        tried = (self.values[place] for place in {self._place_of[key] for key in search.times})
        numbers = list(filter(_is_number, tried))
        return min(numbers), max(numbers)

    def _profile(self, search: Searched) -> Mapping[int, float]:
        best: dict[int, float] = {}
        for key, ms in search.times.items():
            if ms and ms < best.get(place := self._place_of[key], math.inf):
                best[place] = ms
        return best

    def _swapped(self, search: Searched) -> Mapping[int, float]:
        line = self._line_of[search.best]
        alike = ((key, ms) for key, ms in search.times.items() if self._line_of[key] == line and key != search.best)
        return {self._place_of[key]: ms for key, ms in alike if ms}

    def _pairs(self, search: Searched) -> Iterator[tuple[str, str, float | None]]:
        """The fastest config of each line with each of the others, and their ratio. It is None after a failure."""
        lines = defaultdict(list)
        for key, ms in search.times.items():
            lines[self._line_of[key]].append((ms or math.inf, key))
        limit = NEAR * search.ms
        for line in lines.values():
            if len(line) > 1:
                (least, fastest), *others = sorted(line)
                if least <= limit:
                    yield from ((fastest, key, ms / least if ms < math.inf else None) for ms, key in others)


def _verdict(sizes: Sequence[float], noises: Sequence[float], unpaired: Sequence[Plain]) -> tuple[Verdict, str]:
    if not sizes:
        return "unknown", "never changed alone near the winner"
    beyond = sum(size > 1 for size in sizes)
    if max(sizes) > CLEAR:
        return ("matters" if beyond >= OFTEN * len(sizes) else "seldom"), ""
    if statistics.median(noises) > MOST_NOISE:
        return "unknown", "the times are too noisy"
    if len(sizes) < ENOUGH_PAIRS:
        return "unknown", "too few pairs"
    if beyond >= MOSTLY * len(sizes):
        return "matters", ""
    if beyond > BY_CHANCE * len(sizes):
        return "unknown", "the effect is about as large as the noise"
    if unpaired:
        return "unknown", f"no effect so far, but no pair has {' or '.join(map(str, unpaired))}"
    return "none", ""


def _median(numbers: Sequence[float]) -> float | None:
    return statistics.median(numbers) if numbers else None


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)
