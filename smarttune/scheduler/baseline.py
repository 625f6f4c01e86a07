"""Deciding whether the fastest config is enough of a gain to replace the baseline."""

from collections.abc import Sequence

from smarttune.core.trial import Trial

# Two copies of one binary can differ by this share on a GPU, however steady each is.
LEAST_GAIN = 0.01
# The same for times that the host's clock has taken.
LEAST_GAIN_ON_HOST = 0.1


def with_ties_to_baseline(finalists: Sequence[Trial], least_gain: float) -> list[Trial]:
    """The finalists in their order, but with the baseline first if the fastest gains no more than the noise."""
    fastest, baseline = finalists[0], next((trial for trial in finalists if trial.is_baseline), finalists[0])
    baseline_ms = baseline.final_ms or 0.0
    noise_ms = max(baseline.noise_ms + fastest.noise_ms, least_gain * baseline_ms)
    is_tie = baseline_ms - (fastest.final_ms or 0.0) <= noise_ms
    return list(dict.fromkeys([baseline, *finalists] if is_tie else finalists))
