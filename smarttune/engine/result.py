"""What an entry point asks of a search, and what it gets back."""

import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smarttune.core.backend import CompiledConfig
from smarttune.core.config import Config
from smarttune.core.errors import TuningError
from smarttune.core.keys import PastSearch, StoreKey
from smarttune.core.trial import Status, Timeline, Trial
from smarttune.report.sheet import draw_sheet
from smarttune.report.summary import data_frame, failures_by_cause, line_to_paste, result_html, spill_note, summary
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants
from smarttune.store.winner import Winner

if TYPE_CHECKING:
    import optuna

    from smarttune.search.search import PolicyFunction
    from smarttune.search.space import Point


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
    # With those, these stand in for the stored trials of the same study.
    resumed: Sequence[Trial] = ()
    # Configs to try before any other.
    first: Sequence[Config] = ()
    # If given, the search is hill climbing from those. This says whether it goes on from a round's best trial.
    climbs_on: Callable[[Trial], bool] | None = None
    # The initial design, if it was chosen ahead of the search, by `first_points`.
    design: "Sequence[Point]" = ()
    constants: SearchConstants = DEFAULT_CONSTANTS
    # In a sweep: the planners that search a space at several shapes together. The search adds its own if it is new.
    planners: dict[Hashable, Any] | None = None
    # If given, the winner is one of the configs with these keys, unless none of them is valid.
    only: Collection[str] | None = None
    # The time of another implementation, which bounds what this one could save.
    rival_ms: float | None = None
    # A config must be faster than the baseline by this share, and by the noise, to replace it.
    least_gain: float = 0.0
    # Raise `EmptyLaunch` if every config's grid is empty.
    needs_work: bool = False
    # For a background search: who hears of each result, and who waits for the first usable config.
    on_result: Callable[[Trial], None] | None = None
    on_usable: Callable[[Trial], None] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """The winner of a search and how it was found. `print(result)` gives a summary.

    Attributes
    ----------
    best_config : triton.Config
        The winner. Launch it with `kernel[grid](*args, **best_config.all_kwargs())`. For a function, a dict.
    best_ms : float
        Its time in the finals, in milliseconds.
    baseline_ms, speedup : float or None
        The baseline's time in the finals, and that divided by `best_ms`. None without a valid baseline.
    timed_by : str
        How `best_ms` was measured: "CUDA graph", "GPU events", "GPU events with host gaps" or "wall clock".
    trials : list of Trial
        Every config that was proposed, each once, those of earlier runs of the same study included.
    breakdown : dict of str to float
        The elapsed seconds, by phase.
    study : optuna.Study
        The stored study.
    device : str
        What the kernel ran on.
    is_gpu_timing : bool
        False if the launches were interpreted on the CPU, which says nothing about speed on a GPU.
    """

    best_config: Any
    best_ms: float
    baseline_ms: float | None = None
    timed_by: str = field(default="", repr=False)
    trials: list[Trial] = field(repr=False)
    breakdown: dict[str, float] = field(repr=False)
    study: "optuna.Study" = field(repr=False)
    device: str
    is_gpu_timing: bool
    _kernel: str = field(repr=False)
    _timeline: Timeline = field(repr=False)
    _spills: int | None = field(default=None, repr=False)
    notes: Sequence[str] = field(default=(), repr=False)

    @property
    def speedup(self) -> float | None:
        return self.baseline_ms / self.best_ms if self.baseline_ms and self.best_ms else None

    def plot(self, path: "str | os.PathLike[str] | None" = None) -> Any:
        """One sheet, as a matplotlib figure: the best time so far, what each worker did, and the compile times.

        It is also saved, if a `path` is given. Needs the extra `plots`.
        """
        return draw_sheet(self._title, self._timeline, self.trials, path)

    def to_dataframe(self) -> Any:
        """The trials as a pandas data frame, with a column for each parameter. Needs the extra `plots`."""
        return data_frame(self.trials)

    def __str__(self) -> str:
        timed_by = [f"timed by: {self.timed_by}"] if isinstance(self.best_config, dict) and self.timed_by else []
        notes = [*self._gain, *timed_by, *self.notes]
        return summary(self._kernel, self.where, self.line, self.best_ms, self.trials, self.breakdown, notes)

    def _repr_html_(self) -> str:
        title = "; ".join([self._title, *self._gain, *spill_note(self._spills)])
        return result_html(title, self.line, self.trials, self.breakdown)

    @property
    def line(self) -> str:
        config = self.best_config
        return repr(config) if isinstance(config, dict) else line_to_paste(config.all_kwargs())

    @property
    def _gain(self) -> list[str]:
        if self.speedup is None:
            return []
        kept = ", which is kept: no config is clearly faster" if self.speedup == 1 else ""
        return [f"speedup {self.speedup:.2f}x over the baseline's {self.baseline_ms:.4g} ms{kept}"]

    @property
    def where(self) -> str:
        return self.device if self.is_gpu_timing else f"{self.device}, which is no GPU timing"

    @property
    def _title(self) -> str:
        return f"{self._kernel}: {self.best_ms:.4g} ms on {self.where}"


@dataclass(frozen=True)
class Outcome:
    """How a search ends: with its result, and with the winner as a trial, as a binary and as a record for the store."""

    result: Result
    trial: Trial
    compiled: CompiledConfig
    winner: Winner


class NoValidConfigError(TuningError):
    """The error of a search in which no config works. It has the trials, and counts their causes."""

    def __init__(self, kernel: str, trials: Sequence[Trial], breakdown: Mapping[str, float] | None = None) -> None:
        super().__init__(kernel, list(trials))
        self.kernel = kernel
        self.trials = list(trials)
        self.breakdown = breakdown or {}
        if trials and all(trial.status is Status.LAUNCH_ERROR for trial in trials):
            self.__cause__ = trials[0].exception

    def __str__(self) -> str:
        return "\n".join(
            [f"no config of {self.kernel} works; {len(self.trials)} tried:", *failures_by_cause(self.trials)]
        )
