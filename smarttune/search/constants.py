"""Every tunable number of the search."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class SearchConstants:
    """The numbers that steer a search. Users never set them; experiments vary them.

    An improvement is a share of the best time so far. A search is warm if other shapes of its kernel have results.
    """

    # Scheduling
    always_exhaustive: int = 32  # A space this small is tried in full, since a model needs about as many results.
    exhaustive_per_worker: int = 2  # So is a space with at most this many configs for each worker.
    max_voters: int = 12  # Configs that vote on the reference output, unless the space is tried in full.
    backlog_per_worker: float = 1.0  # Binaries that may wait for the GPU. More would be chosen on stale results.
    min_backlog: int = 4  # So many may wait however few the workers.
    first_backlog: int = 0  # So many may wait while the timing worker starts.
    racers: int = 3  # A caller who waits gets so many of the cheapest configs first. Three can outvote a wrong one.
    max_unpaying: int = 20  # The search ends after so many proposals in a row that cannot repay their compile time.

    # The sampler
    initial_design: int = 15  # Configs chosen without regard to run time. They start the surrogate off, and they vote.
    warm_initial_design: int = 6  # The same in a warm search.
    max_design_factor: int = 2  # Configs of it that fail are replaced until it has grown by this factor.
    design_candidates: int = 200  # Each config of it is the pick of so many random ones.
    cheap_quantile: float = 0.6  # Candidates that cost more than this quantile are penalised.
    cost_penalty_power: int = 2  # The penalty is the ratio of the two costs, to this power.
    edge_penalty: float = 3.0  # In a corner of the space, where winners are rare, a score is divided by e to this.
    majority_penalty: float = 0.01  # Multiplies the score for each value that half of the voters would then have.
    fixed_cost: float = 1.0  # Added to each trial's cost, in median compile times. Less would favour tiny configs.
    shortlist: int = 60  # The top configs, which are scored again with the trials in flight taken into account.
    neighbours_below: float = 0.03  # The best config's neighbours come first once no config promises this much.
    min_relief: float = 0.15  # A step away from a best config that spills must cut log2(registers) by this much.
    max_asks: int = 4  # After so many repeated or disallowed proposals, the nearest untried config is taken.
    nearest_among: int = 1000  # Random configs in which that one is looked for, if the space is too large to list.

    # Warm starts
    warm_shapes: int = 3  # How many of the nearest shapes are used.
    warm_predicted: int = 4  # How many of the configs that the dispatcher would guess are tried first.
    warm_configs: int = 4  # How many of the fastest configs of each shape come next.
    shape_distance_offset: float = 0.5  # A shape's weight is 1 / (this + its distance) ** 2.
    trend_ridge: float = 0.2  # Pulls the slope of this shape's slowness against theirs towards 1.
    max_trend_slope: float = 1.5  # The upper limit of that slope.

    # The surrogate
    lag_per_trial_in_flight: float = 0.2  # The models are updated once this many results for each are new.
    knee: float = 0.35  # Slowness is log(1 + log(time / best) / knee), which plays down gaps among slow configs.
    min_observations: int = 3  # Timed configs before there is a posterior.
    max_observations: int = 250  # More are thinned out, since the posterior's cost grows with their cube.
    min_values_for_alignment: int = 5  # A size with so many values is also modelled by its factors of two.
    minor_scale: float = 0.2  # The range of a minor parameter among the Gaussian process's inputs, where others have 1.
    max_rows: int = 5000  # A larger space is scored through a table of candidates, which follows the best configs.
    first_rows: int = 1000  # Random configs in the first table.
    table_lifetime: int = 15  # The table is rebuilt after so many results, or when there is a new best config.
    kept_rows: int = 300  # A new table keeps so many of the configs with the highest expected improvement.
    mutated_configs: int = 5  # It adds mutations of so many of the fastest configs.
    mutations: int = 150  # The most mutations of each.
    random_rows: int = 500  # It also adds up to so many random configs.
    random_draws: int = 2000  # About how many draws are spent on finding those.

    # The success probability
    failure_window: int = 500  # How many of the latest results it learns from.
    correlation_power: int = 8  # A result's weight is its correlation with the config, to this power.
    pseudo_successes: float = 0.3  # The weight of imagined successes, which prevails far from all results.
    doubtful_failure_rate: float = 0.5  # Above this local rate of failures, the probability falls faster.
    hopeless_failure_rate: float = 0.8  # At this rate it is all but zero.

    # The Gaussian process, whose inputs have a range of about 1 and whose targets are standardised
    length_scale_median: float = 1.4  # The median of each length scale's log-normal prior.
    length_scale_sigma: float = 0.8  # The standard deviation of its logarithm.
    signal_median: float = 1.5  # The median of the signal variance's log-normal prior.
    signal_sigma: float = 1.0  # The standard deviation of its logarithm.
    noise_median: float = 0.01  # The median of the noise variance's log-normal prior.
    noise_sigma: float = 1.2  # The standard deviation of its logarithm.
    log_hyperparameter_range: tuple[float, float] = (-9.0, 5.0)  # A fit never leaves these bounds.
    min_target_std: float = 0.02  # Keeps standardising from magnifying the noise among nearly equal times.
    refit_growth: float = 1.25  # The hyperparameters are fitted again once the observations have grown by this factor.
    refit_margin: int = 4  # They must have grown by so many more besides.
    fit_steps: int = 8  # Rprop steps in each fit.
    warm_fit_steps: int = 6  # Rprop steps in the one fit to another shape's times.
    first_step: float = 0.2  # Rprop's initial step, in the logarithm of a hyperparameter.
    step_shrink: float = 0.5  # Multiplies a step when its gradient changes sign.
    step_growth: float = 1.2  # Multiplies it otherwise.

    # The compile-time model, which works in the natural logarithm of seconds
    min_compilations: int = 6  # With fewer observations, only the prior's level is corrected.
    compile_refit_divisor: int = 10  # It is fitted again once more than one observation in so many is new.
    beyond_the_kill: float = 0.4  # About how much longer a compilation that was killed would have taken.
    earlier_weight: float = 0.5  # The weight of an earlier search's observation, when the host may have been busier.
    compile_ridge: float = 1.0  # The regression's L2 penalty.
    parameter_scale: float = 2.0  # Scales the parameters' own terms, which weakens that penalty on them.
    huber_threshold: float = 0.25  # Larger residuals lose weight, so that one moment of a busy host cannot bend a fit.
    huber_rounds: int = 2  # Rounds of iteratively reweighted least squares.

    # The resource models, which work in log2 of registers and of bytes of shared memory
    base_registers: int = 20  # Registers that any kernel uses, whatever its tiles.
    min_tile_registers: int = 4  # The tiles are taken to use at least so many more.
    register_slope: float = 0.6  # The first guess at how these grow with the tile per warp.
    register_weight_offset: float = 3.5  # A binary weighs log2(registers) less this: small ones say little of slopes.
    register_weight_range: tuple[float, float] = (0.2, 3.0)  # Bounds that weight, before it is scaled to at most 1.
    shared_memory_slope: float = 0.8  # The first guess at how shared memory grows with the tile.
    resource_ridge: float = 1.0  # The L2 penalty of both regressions.
    pseudo_residuals: float = 2.0  # Imagined residuals of 1, which keep a few lucky points from making a fit sure.
    overflow_penalty: float = 0.97  # The share of expected improvement that a config loses if it needs too much memory.
    spill_discount: float = 0.05  # The share that a config keeps if it spills.
    results_to_accept_spills: int = 10  # Spills cost nothing if the best config has them after so many results.

    # Stopping
    progress: float = 0.02  # The least improvement that counts as progress.
    patience_per_parameter: int = 8  # The patience, in results without progress, for each parameter after the second.
    min_patience: int = 10  # The least patience, however few the parameters.
    warm_patience: float = 0.7  # Multiplies the patience of a warm search.
    other_sampler_patience: float = 2.0  # Multiplies it for any other sampler, which tries no neighbours at the end.
    cached_weight: float = 0.5  # How much a cached binary's result counts. It was chosen for another shape.
    worth_waiting: float = 0.006  # The patience grows in proportion while some expected improvement is above this.
    longest_patience: float = 5.0  # It grows by at most this factor.
    worth_finishing: float = 0.003  # A stalled search waits for a trial with this expected improvement.
    min_resource_probability: float = 0.4  # It also tries the best config's neighbours that are this likely to fit.
    tie: float = 0.0  # Of configs this close to the best, it is the first whose neighbours are tried.
    max_failures: int = 200  # With no valid config among so many, the kernel itself is probably at fault.

    # Compile deadlines, as multiples of what the top configs took to compile
    top_configs: int = 5  # The top configs are at most so many of the fastest.
    top_within: float = 1.10  # A top config runs for at most this many times the best time so far.
    improvement_per_factor: float = 0.003  # A config's multiple is its expected improvement divided by this.
    min_deadline_factor: float = 3.0  # The lower limit of that multiple.
    max_deadline_factor: float = 20.0  # Its upper limit, which a likely finalist always gets.
    finalist_improvement: float = 0.002  # A likely finalist promises this much, or is next to the best config.
    finalist_size: float = 1.5  # By the prior, it compiles at most this many times as long as a top config.
    min_deadline_s: float = 0.5  # A kill saves too little on a shorter compilation.
    retry_factor: float = 2.0  # A killed config is tried again only with a deadline this many times as long.

    # Pruning a list, by the compile times that are predicted from the kernel's source
    prunes: bool = True
    longest_list: int = 64  # A longer one has only the prior of its configs' values, since predictions cost time.
    quick_compile_s: float = 0.6  # Up to this prediction a config is no outlier. A matmul's best tiles are just below.
    costlier: float = 1.25  # An outlier costs this many medians, and a dropped config this many times the leader.
    as_fast: float = 1.03  # The leader is the costliest config that runs for at most this many times the best time.
    past_the_best: float = 1.1  # A config that costs this many times the leader shows that the times rise again.
    far_costlier: float = 3.0  # Up to this many times the leader, a config is dropped only if a neighbour is timed.
    spill_ratio: float = 1.5  # Any config that costs this many times the leader is dropped once a cheaper one spills.
    overrun: float = 1.5  # Other costlier configs may compile for this many times what the leader took,
    min_overrun_s: float = 1.0  # and for at least this long.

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
    "edge_penalty": 1.0,
    "length_scale_median": 0.8,
    "knee": 0.5,
    # It goes on for longer, even if the posterior promises nothing.
    "patience_per_parameter": 24,
    "min_patience": 120,
    "warm_patience": 0.4,
    "longest_patience": 3.0,
    "worth_waiting": 0.005,
    "progress": 0.005,
    "min_resource_probability": 0.2,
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
