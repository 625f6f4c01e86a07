"""When a search has found what there is to find."""

from collections.abc import Sequence

from smarttune.core.trial import Status, Trial

# A new leader counts as progress if it is this much faster.
PROGRESS = 0.01
# Results without progress, for each parameter, before the search may stop.
PATIENCE_PER_PARAMETER = 6
LEAST_PATIENCE = 20
# The share of that which is left when nearby shapes are known.
WARM_PATIENCE = 0.4
# How much a result counts if its binary was cached. Such configs were chosen for another shape, and prove less.
CACHED_COUNTS = 0.5
# While some config is expected to gain this share of the leader's time, patience lasts longer, by up to this factor.
WORTH_WAITING = 0.01
LONGEST_PATIENCE = 3
# A neighbour of the leader, or a config in flight, is waited for if it is expected to gain this much.
WORTH_A_LOOK = 0.0005
# A config of the leaders' size needs less, as its compilation is slow by chance and not by nature.
CONTENDS = 0.0002
# With no valid config among so many, the kernel itself is probably at fault.
MOST_FAILURES = 200


def results_since_progress(results: Sequence[Trial]) -> float:
    mark, count = None, 0.0
    for trial in results:
        count += CACHED_COUNTS if trial.cached else 1
        if trial.status is Status.OK and trial.ms and (mark is None or trial.ms < mark * (1 - PROGRESS)):
            mark, count = trial.ms, 0
    return count


def has_stalled(results: Sequence[Trial], parameters: int, best_gain: float, *, warm: bool) -> bool:
    patience = max(LEAST_PATIENCE, PATIENCE_PER_PARAMETER * parameters) * (WARM_PATIENCE if warm else 1.0)
    return results_since_progress(results) >= patience * min(max(best_gain / WORTH_WAITING, 1.0), LONGEST_PATIENCE)
