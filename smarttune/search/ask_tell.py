"""Ask and tell with any Optuna sampler, so that every proposal is inside the space and none comes twice."""

from collections.abc import Iterable

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.trial import TrialState

from smarttune.core.libraries import quiet_optuna
from smarttune.core.trial import Status, Trial
from smarttune.search.constants import SearchConstants
from smarttune.search.history import History
from smarttune.search.space import Point


class _Study(optuna.Study):
    """A study that a sampler cannot stop."""

    def stop(self) -> None:
        """Grid and brute-force samplers call this at their end, which Optuna allows only inside `optimize`."""


class AskTell:
    """A sampler with an in-memory study of its own, since the stored study may hold trials from other spaces."""

    def __init__(
        self, history: History, sampler: BaseSampler, rng: np.random.Generator, constants: SearchConstants
    ) -> None:
        self._history, self._rng, self._constants = history, rng, constants
        storage = optuna.storages.InMemoryStorage()
        with quiet_optuna():
            storage.create_new_study([optuna.study.StudyDirection.MINIMIZE], "search")
        self._study = _Study("search", storage, sampler)
        self._choices = {axis.name: axis.labels for axis in history.space.axes}
        self._distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(choices) for name, choices in self._choices.items()
        }
        self._open: dict[Point, optuna.Trial] = {}

    def ask(self) -> Point | None:
        history, space = self._history, self._history.space
        for _ in range(self._constants.max_asks):
            asked = self._study.ask(self._distributions)
            params = asked.params
            point = tuple(axis.index(params[axis.name]) or 0 for axis in space.axes)
            known = history.trials.get(point)
            if known is None and space.allows(point):
                self._open[point] = asked
                return point
            if known is not None and point in self._open:
                self._study.tell(asked, state=TrialState.FAIL)
            else:
                self._answer(asked, known)
        candidates = space.points or space.sample(self._rng, self._constants.nearest_among)
        fresh = [each for each in candidates if each not in history.trials]
        return space.nearest(point, fresh)[0] if fresh else None

    def tell(self, trial: Trial) -> None:
        asked = self._open.pop(self._history.points[trial], None)
        if asked is None:
            self.recall([trial])
        else:
            self._answer(asked, trial)

    def recall(self, trials: Iterable[Trial]) -> None:
        """Tell the sampler of results that it did not ask for."""
        for trial in trials:
            point = self._history.points[trial]
            params = {name: choices[at] for (name, choices), at in zip(self._choices.items(), point, strict=True)}
            state = TrialState.COMPLETE if trial.status is Status.OK else TrialState.PRUNED
            frozen = optuna.create_trial(state=state, value=trial.ms, params=params, distributions=self._distributions)
            self._study.add_trial(frozen)

    def _answer(self, asked: optuna.Trial, trial: Trial | None) -> None:
        if trial is not None and trial.status is Status.OK:
            self._study.tell(asked, trial.ms)
        else:
            # TPE learns from pruned trials and ignores failed ones.
            self._study.tell(asked, state=TrialState.PRUNED)
