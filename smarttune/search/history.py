"""What a search knows so far."""

from collections.abc import Sequence
from typing import NamedTuple

from smarttune.core.keys import PastSearch, StudyKey
from smarttune.core.trial import Status, Trial
from smarttune.search.space import Point, Space
from smarttune.workers.priority import give_way


class NearbyShape(NamedTuple):
    """The times that an earlier search of the kernel measured at another shape."""

    distance: float
    ms: dict[Point, float]

    def fastest(self, count: int) -> list[Point]:
        return sorted(self.ms, key=self.ms.__getitem__)[:count]


class History:
    """This search's trials, and what earlier searches of the kernel left."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.trials: dict[Point, Trial] = {}
        self.points: dict[Trial, Point] = {}
        self.passed_over: set[Point] = set()  # Proposals that were not in their normal form, or have none.
        self.in_flight: set[Trial] = set()  # Trials that are being compiled, or wait to be timed.
        self.results: list[Trial] = []  # Trials with a result, in the order in which the results came.
        self.binaries: dict[Point, Trial] = {}  # What compiling gave at other shapes that share this one's binaries.
        self._shares_binaries = True
        self.nearby_shapes: list[NearbyShape] = []  # The nearest comes first.
        self.version = 0  # Grows with every change that the models should see.
        self._ranking: tuple[int, list[Trial]] = (0, [])

    def add(self, point: Point, trial: Trial) -> None:
        self.trials[point], self.points[trial] = trial, point

    def is_spent(self, point: Point) -> bool:
        return point in self.trials or point in self.passed_over

    def ranking(self) -> list[Trial]:
        """The valid configs, the fastest first."""
        if self._ranking[0] != self.version:
            valid = (trial for trial in self.results if trial.status is Status.OK)
            self._ranking = self.version, sorted(valid, key=lambda trial: trial.ms or 0.0)
        return self._ranking[1]

    def best(self) -> Trial | None:
        return next(iter(self.ranking()), None)

    def first_as_fast(self, tie: float) -> Trial | None:
        """The earliest result that is within this share of the best."""
        best = self.best()
        limit = (1 + tie) * (best.ms or 0.0) if best else 0.0
        return next((trial for trial in self.results if trial.ms and trial.ms <= limit), None) if tie else best

    def recall(self, study_key: StudyKey, past_searches: Sequence[PastSearch], *, shares_binaries: bool) -> None:
        """Without `shares_binaries`, a search of the same specialisation is only likely to have had the same ones."""
        self._shares_binaries = shares_binaries
        for past in sorted(past_searches, key=study_key.distance, reverse=True):
            give_way()
            inside = {point: t for t in past.trials if (point := self.space.point(t.config)) is not None}
            if past.specialisation == study_key.specialisation:
                ended = {at: trial for at, trial in inside.items() if trial.is_instructive}
                self.binaries |= {at: trial for at, trial in ended.items() if not self.is_compiled(at)}
            times = {point: trial.ms for point, trial in inside.items() if trial.ms}
            if times:
                self.nearby_shapes.insert(0, NearbyShape(study_key.distance(past), times))

    def is_compiled(self, point: Point) -> bool:
        return point in self.binaries and self.binaries[point].built

    def is_too_large(self, point: Point) -> bool:
        known = self.binaries.get(point) if self._shares_binaries else None
        return known is not None and not known.built and known.status is Status.OUT_OF_RESOURCES
