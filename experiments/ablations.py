"""Replays with one part of smarttune taken out or swapped."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import optuna

from smarttune.api.replay import Replay
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.scheduler.deadlines import Deadlines
from smarttune.search.compile_model import Prior
from smarttune.search.search import PriorKnowledge, Search
from smarttune.search.space import Space
from smarttune.tunables.landscape import Landscape

SETTINGS = Settings(workers=15)


class _SearchWithoutModel(Search):
    """Expects every config to compile in 0.3 s, and never learns better."""

    def __init__(self, space: Space, knowledge: PriorKnowledge, *rest: Any) -> None:
        super().__init__(space, replace(knowledge, prior=Prior(math.log(0.3), ())), *rest)

    def _learn_cost(self, *_: Any, **__: Any) -> None:
        return

    def is_contender(self, trial: Trial) -> bool:
        return False


class _WithoutModel(Replay):
    search_class = _SearchWithoutModel


class _FixedDeadlines(Deadlines):
    def _scaled(self, factor: float) -> float:
        return 15.0


class _WithFixedCutoff(Replay):
    deadlines_class = _FixedDeadlines


class _WithTpe(Replay):
    def sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            return optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)


WHOLE = "smarttune"
VARIANTS: Mapping[str, Callable[[Landscape], Replay]] = {
    WHOLE: lambda landscape: Replay(landscape, SETTINGS),
    "no compile-time model": lambda landscape: _WithoutModel(landscape, SETTINGS),
    "a fixed 15 s cutoff": lambda landscape: _WithFixedCutoff(landscape, SETTINGS),
    "no overlap": lambda landscape: Replay(landscape, replace(SETTINGS, overlap=False)),
    "Optuna's TPE as the sampler": lambda landscape: _WithTpe(landscape, SETTINGS),
}
