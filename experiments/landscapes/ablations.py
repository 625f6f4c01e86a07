"""Replays with one part of smarttune taken out or swapped."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

import optuna

from smarttune.api.replay import Replay
from smarttune.calls.landscape import Landscape
from smarttune.core.settings import Settings, resolve_settings
from smarttune.search.constants import SearchConstants

SETTINGS = Settings(workers=15)


class _WithTpe(Replay):
    """A replay with Optuna's TPE in place of the default sampler."""

    def sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            return optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)


WHOLE, THOROUGH = "smarttune", "thorough"
VARIANTS: Mapping[str, Callable[[Landscape], Replay]] = {
    WHOLE: lambda landscape: Replay(landscape, SETTINGS),
    "no compile-time model": lambda landscape: Replay(landscape, SETTINGS, SearchConstants(fixed_compile_s=0.3)),
    "a fixed 15 s cutoff": lambda landscape: Replay(landscape, SETTINGS, SearchConstants(fixed_deadline_s=15.0)),
    "no overlap": lambda landscape: Replay(landscape, replace(SETTINGS, overlap=False)),
    THOROUGH: lambda landscape: Replay(landscape, resolve_settings(workers=SETTINGS.workers, effort="thorough")),
    "Optuna's TPE as the sampler": lambda landscape: _WithTpe(landscape, SETTINGS),
}
