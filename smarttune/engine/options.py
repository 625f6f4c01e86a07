"""What an entry point says about a search, besides its call and the user's settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from smarttune.core.config import Config
from smarttune.core.keys import PastSearch, StoreKey
from smarttune.core.trial import Trial
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants

if TYPE_CHECKING:
    import optuna

    from smarttune.search.search import PolicyFunction


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """How one search proposes configs, what it starts from, and where it is stored."""

    # When the user's call began, on `time.perf_counter`'s clock, if that was before the job did.
    began: float | None = None
    # The winner's `search`, which says how it was chosen, and its key, if that is not the study's.
    name: str = ""
    key: StoreKey | None = None
    sampler: "optuna.samplers.BaseSampler | None" = None
    # In the sampler's place: a function that asks for configs, and picks the winner.
    policy: "PolicyFunction | None" = None
    # Puts the finalists in a new order, by a timer of the user's. The search holds the GPU meanwhile.
    rerank: Callable[[list[Trial]], list[Trial]] | None = None
    storage: "optuna.storages.BaseStorage | Path | None" = None
    # Whether the stored trials of the same study count.
    resume: bool = True
    # If given, these stand in for the store, and the search reads, stores and shows nothing.
    past_searches: Sequence[PastSearch] | None = None
    # Configs to try before any other.
    first: Sequence[Config] = ()
    constants: SearchConstants = DEFAULT_CONSTANTS
    # The time of another implementation, which bounds what this one could save.
    rival_ms: float | None = None
    # A config must be faster than the baseline by this share, and by the noise, to replace it.
    least_gain: float = 0.0
    # Raise `EmptyLaunch` if every config's grid is empty.
    needs_work: bool = False
    # For a background search: who hears of each result, and who waits for the first usable config.
    on_result: Callable[[Trial], None] | None = None
    on_usable: Callable[[Trial], None] | None = None
