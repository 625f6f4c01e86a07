"""Serving many shapes with few configs: choosing them, and a search that picks its winner among them."""

import json
import math
from collections import deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from smarttune.core.facility_location import LEAST_GAIN, least_slowdown
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants
from smarttune.search.features import Encoder, Floats
from smarttune.search.joint_model import KNEE, JointModel
from smarttune.search.search import PriorKnowledge, Search
from smarttune.search.space import Space

K = TypeVar("K", bound=Hashable)
# In each round, a time that was never measured counts as its prediction plus so many standard deviations. The first
# rounds thus find out whether a promising config is as good as it looks. The last ones only finish the choice.
CAUTION = (-0.5, 0.0, 1.0, math.inf, math.inf)
# A config is timed at a shape if it could be faster than the other chosen ones by this many standard deviations.
PLAUSIBLE = 2.0
# The log slowdown that stands for a config which fails at a shape, and the most for one that has not been tried.
FAILED = 1000.0
UNTRIED = 5.0


class Timed(NamedTuple):
    """What a search has found at one shape. Configs are given by their keys."""

    sizes: Sequence[float]
    winner: str
    # None for a config that has failed.
    timings: Mapping[str, float | None]

    @property
    def slowdown(self) -> float:
        """The winner's time over the best that was measured."""
        best = min(filter(None, self.timings.values()), default=None)
        return (self.timings.get(self.winner) or 0.0) / best if best else 1.0


@dataclass
class Cover(Generic[K]):
    """The choice of at most `count` configs for the shapes of one kernel. It is made in rounds of searches."""

    count: int

    def __post_init__(self) -> None:
        self.chosen: frozenset[str] = frozenset()
        self._round = 0
        self._asked: dict[K, set[str]] = {}

    def next_round(self, shapes: Mapping[K, Timed]) -> dict[K, frozenset[str]]:
        """The shapes to search again, each with the configs that may win there. Empty once the choice is final."""
        keys = sorted({key for each in shapes.values() for key, ms in each.timings.items() if ms})
        winners = {each.winner for each in shapes.values()}
        if self._round == len(CAUTION) or not keys:
            return {}
        mean, std = self._log_slowdowns(shapes, keys)
        caution = CAUTION[self._round]
        self._round += 1
        guessed = np.minimum(np.maximum(mean + min(caution, 1e9) * std, 0.0), UNTRIED + mean)
        present = [keys.index(key) for key in self.chosen or winners if key in keys]
        columns = least_slowdown(np.where(std > 0, guessed, mean), self.count, present)
        self.chosen = frozenset(keys[column] for column in columns)
        again = {}
        for (name, shape), own_mean, own_std in zip(shapes.items(), mean[:, columns], std[:, columns], strict=True):
            bound = (own_mean + PLAUSIBLE * own_std).min() + LEAST_GAIN
            plausible = {keys[at] for at in np.array(columns)[own_mean - PLAUSIBLE * own_std <= bound]}
            if shape.winner not in plausible or plausible - shape.timings.keys() - self._asked.get(name, set()):
                again[name] = frozenset(plausible)
                self._asked.setdefault(name, set()).update(plausible)
        return again

    def _log_slowdowns(self, shapes: Mapping[K, Timed], keys: list[str]) -> tuple[Floats, Floats]:
        """For each shape and config, the mean and the standard deviation. That is 0 for a measurement."""
        configs = list(map(json.loads, keys))
        space = Space.of_configs(configs)
        model = JointModel(Encoder(space)([space.point(config) or () for config in configs]), DEFAULT_CONSTANTS)
        for shape in shapes.values():
            number = model.add_shape("", shape.sizes)
            for column, key in enumerate(keys):
                if ms := shape.timings.get(key):
                    model.observe(number, column, ms)
        means = np.ones((len(shapes), len(keys)))
        stds = np.ones_like(means)
        for number, (name, shape) in enumerate(shapes.items()):
            if (estimate := model.predict(number, np.arange(len(keys)))) is not None:
                means[number] = KNEE * np.expm1(np.maximum(estimate.mean, 0.0))
                stds[number] = (means[number] + KNEE) * estimate.std
            best = min(filter(None, shape.timings.values()), default=1.0)
            for column, key in enumerate(keys):
                # A config that was asked for and has no time is not in the shape's space.
                if key in shape.timings or key in self._asked.get(name, ()):
                    ms = shape.timings.get(key)
                    means[number, column] = math.log(ms / best) if ms else FAILED
                    stds[number, column] = 0.0
        return means, stds


class LimitedSearch(Search):
    """A search that tries only some configs, and takes its finalists from them unless none is valid."""

    def __init__(
        self,
        space: Space,
        knowledge: PriorKnowledge,
        settings: Settings,
        keys: Collection[str],
        constants: SearchConstants = DEFAULT_CONSTANTS,
    ) -> None:
        points = [point for key in sorted(keys) if (point := space.point(json.loads(key))) is not None]
        knowledge = replace(knowledge, past_searches=(), first=())
        super().__init__(space, knowledge, settings, constants=replace(constants, prunes=False))
        self._allowed = set(points)
        self._requested = deque(points)

    def likely_winners(self) -> list[Trial]:
        ranking = self.ranking()
        return [trial for trial in ranking if self._history.points[trial] in self._allowed] or ranking

    def is_settled(self) -> bool:
        while self._requested and self._requested[0] in self._history.trials:
            self._requested.popleft()
        return not self._requested and (not self.owes_initial_design() if self.ranking() else super().is_settled())

    def ask(self) -> Trial | None:
        return self._new_trial(self._requested.popleft(), blind=False) if self._requested else super().ask()

    def owes_initial_design(self) -> bool:
        """Only a search without its stored trials needs voters."""
        voters = sum(trial.blind for trial in self.trials)
        return voters < self.constants.warm_initial_design and super().owes_initial_design()

    def is_likely_finalist(self, trial: Trial) -> bool:
        return self._history.points[trial] in self._allowed

    def has_binary(self, trial: Trial) -> bool:
        """Another shape has compiled each of the configs, so none is put off as too slow."""
        return self._history.points[trial] in self._allowed

    def is_worth_waiting_for(self, trial: Trial) -> bool:
        return True
