"""By how much two times of one binary can differ, however steady each is."""

# Two copies of one binary can differ by this share on a GPU.
LEAST_GAIN = 0.01
# The same for times that the host's clock has taken.
LEAST_GAIN_ON_HOST = 0.1
# The timer and a CUDA graph over rotating inputs can disagree on a gain by this share, but by no more than this time,
# since they differ only in what the caches hold at the start.
BIAS = 0.025
MAX_BIAS_MS = 0.002


def least_difference_ms(ms: float, *, is_gpu_timing: bool) -> float:
    """The difference from this time that may be only noise."""
    return max(LEAST_GAIN * ms, min(BIAS * ms, MAX_BIAS_MS)) if is_gpu_timing else LEAST_GAIN_ON_HOST * ms
