"""The numbers in which one kind of search differs from another. All others stand beside their formulas."""

from dataclasses import dataclass, replace
from typing import Any

# A caller who waits gets so many of the cheapest configs first. Three can outvote a wrong one.
RACERS = 3


@dataclass(frozen=True)
class SearchConstants:
    """The numbers that a preset or an experiment varies. Users never set them.

    An improvement is a share of the best time so far. A search is warm if other shapes of its kernel have results.
    """

    # Scheduling
    always_exhaustive: int = 32  # A space this small is tried in full, since a model needs about as many results.
    exhaustive_per_worker: int = 2  # So is a space with at most this many configs for each worker.
    first_backlog: int = 0  # So many binaries may wait while the timing worker starts.
    prunes: bool = True  # Whether the configs of a list that cannot win are dropped.

    # The sampler
    initial_design: int = 15  # Configs chosen without regard to run time. They start the surrogate off, and they vote.
    warm_initial_design: int = 6  # The same in a warm search.
    edge_penalty: float = 5.0  # In a corner of the space, where winners are rare, a score is divided by e to this.
    majority_penalty: float = 0.01  # Multiplies the score for each value that half of the voters would then have.
    neighbours_below: float = 0.015  # The best config's neighbours come first once no config promises this much.
    knee: float = 0.35  # Slowness is log(1 + log(time / best) / knee), which plays down gaps among slow configs.
    length_scale_median: float = 1.1  # The median of each length scale's prior in the Gaussian process.

    # Stopping
    progress: float = 0.02  # The least improvement that counts as progress.
    patience_per_parameter: int = 4  # The patience, in results without progress, for each parameter after the second.
    min_patience: int = 14  # The least patience, however few the parameters.
    warm_patience: float = 0.7  # Multiplies the patience of a warm search.
    cached_weight: float = 0.5  # How much a cached binary's result counts. It was chosen for another shape.
    patience_per_promise: float = 500.0  # The patience grows by this for each unit of the surrogate's `promise`.
    longest_patience: float = 16.0  # It grows by at most this factor.
    worth_finishing: float = 0.003  # A stalled search waits for a trial with this expected improvement.
    min_success_probability: float = 0.4  # It also tries the best config's neighbours that are this likely to work.
    worth_a_step: float = 0.0005  # They must have this expected improvement.
    tie: float = 0.01  # Of configs this close to the best, it is the first whose neighbours are tried.

    # Compile deadlines, as multiples of what the top configs took to compile
    improvement_per_factor: float = 0.003  # A config's multiple is its expected improvement divided by this.
    max_deadline_factor: float = 20.0  # The upper limit of that multiple, which a likely finalist always gets.
    finalist_improvement: float = 0.002  # A likely finalist promises this much, or is next to the best config.
    finalist_size: float = 1.5  # By the prior, it compiles at most this many times as long as a top config.

    # Switches for the ablations
    fixed_compile_s: float | None = None  # Predict this for every config, in place of the compile-time model.
    fixed_deadline_s: float | None = None  # Give every compilation this long, in place of the multiples above.

    def for_effort(self, effort: str) -> "SearchConstants":
        return replace(self, **THOROUGH) if effort == "thorough" else self


# What a thorough search changes.
THOROUGH: dict[str, Any] = {
    # It looks more widely, and assumes a rougher landscape.
    "initial_design": 30,
    "warm_initial_design": 15,
    "edge_penalty": 2.0,
    "length_scale_median": 0.8,
    "knee": 0.5,
    # It goes on for longer, even if the posterior promises nothing.
    "patience_per_parameter": 24,
    "min_patience": 120,
    "warm_patience": 0.4,
    "longest_patience": 3.0,
    "patience_per_promise": 1000.0,
    "progress": 0.005,
    "min_success_probability": 0.2,
    "worth_a_step": 0.0,
    "tie": 0.0,
    # It waits for slower compilations.
    "prunes": False,
    "worth_finishing": 0.001,
    "improvement_per_factor": 0.001,
    "finalist_improvement": 0.0005,
    "finalist_size": 2.0,
}
DEFAULT_CONSTANTS = SearchConstants()


def turn_off_compile_model() -> None:
    """For benchmarks: from now on, this process predicts the same compile time for every binary."""
    object.__setattr__(DEFAULT_CONSTANTS, "fixed_compile_s", 0.3)


# For a `SeededSpace`, where most parameters do little.
HIGH_DIMENSIONAL = SearchConstants(
    # Most configs share their seed's minor values, and the baseline's output is the reference.
    majority_penalty=1.0,
    initial_design=24,
    # The timing worker imports torch, which leaves the compile workers time for about so many configs.
    first_backlog=36,
    # The model combines small gains on several parameters, so the dozens of neighbours wait until it has stalled.
    neighbours_below=0.0,
    patience_per_parameter=0,
    min_patience=40,
    longest_patience=3.0,
    progress=0.01,
    # Dozens of neighbours are equal but for the noise, and each would have dozens more.
    tie=0.005,
)
