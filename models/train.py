"""Train the compile-time models, and print the model card's tables: `python -m models.train`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import spearmanr
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from models.lists import read_lists
from models.train_source import fit_weights, print_scores
from smarttune.calls.landscape import read_landscape
from smarttune.core.trial import Status
from smarttune.search.compile_model import BEYOND_THE_KILL, CompileModel, Observation, Prior, Ramp
from smarttune.search.features import Encoder, Floats
from smarttune.search.space import Point, Space

MODELS = Path(__file__).parent
PRIOR_FILE = MODELS.parent / "smarttune" / "search" / "prior.json"
RAMPS = [
    *(Ramp("tile_per_warp", float(knot)) for knot in range(6, 15)),
    *(Ramp("volume_per_warp", float(knot)) for knot in range(8, 20)),
    *(Ramp("side_per_warp", float(knot)) for knot in (3, 5, 7, 9)),
    Ramp("warps", 0.0),
    Ramp("stages", 1.0),
]
OBSERVATIONS = 30


@dataclass(frozen=True)
class Recording:
    """The configs of one kernel that compiled to the end, or were killed."""

    name: str
    is_landscape: bool
    encode: Encoder
    points: list[Point]
    seconds: Floats
    killed: NDArray[np.bool_]

    @property
    def family(self) -> str:
        """The kernel's name without its dtype or target, since those do not make it a new kernel."""
        return "matmul" if self.name.startswith("matmul") else self.name.removesuffix("_gfx942")

    @property
    def tiles(self) -> Floats:
        return self.encode(self.points).tiles


class Score(NamedTuple):
    """How well a prior predicts one recording: the columns of the model card's table."""

    spearman: float
    auc: float
    median_error: float


def read_recordings() -> list[Recording]:
    recordings = []
    for path in sorted([*MODELS.glob("landscapes/*.csv"), *MODELS.glob("data/*.csv")]):
        rows = list(read_landscape(path).rows.values())
        space = Space.of_configs([row.config for row in rows])
        kept = [at for at, row in enumerate(rows) if row.status in (Status.OK, Status.COMPILE_TIMEOUT)]
        points = [(space.points or [])[at] for at in kept]
        seconds = np.array([rows[at].compile_s for at in kept])
        killed = np.array([rows[at].status is Status.COMPILE_TIMEOUT for at in kept])
        is_landscape = path.parent.name == "landscapes"
        recordings.append(Recording(path.stem, is_landscape, Encoder(space), points, seconds, killed))
    return recordings


def fit(recordings: Sequence[Recording]) -> Prior:
    """Ridge regression with a level and an equal weight for each recording. No ramp may fall as a config grows."""
    bases = [np.column_stack([ramp(each.tiles) for ramp in RAMPS]) for each in recordings]
    targets = [np.log(each.seconds) + BEYOND_THE_KILL * each.killed for each in recordings]
    regressor = Ridge(alpha=0.1, fit_intercept=False, positive=True).fit(
        np.vstack([basis - basis.mean(axis=0) for basis in bases]),
        np.concatenate([target - target.mean() for target in targets]),
        sample_weight=np.concatenate([np.full(len(target), 1 / len(target)) for target in targets]),
    )
    weights = regressor.coef_.round(3)
    level = np.median([np.median(target - basis @ weights) for basis, target in zip(bases, targets, strict=True)])
    ramps = tuple(ramp._replace(weight=float(weight)) for ramp, weight in zip(RAMPS, weights, strict=True) if weight)
    return Prior(round(float(level), 3), ramps)


def score(prior: Prior, recording: Recording) -> Score:
    predicted = prior.log_seconds(recording.tiles)
    slowest = recording.seconds >= np.quantile(recording.seconds, 0.9)
    errors = [_error_after_adapting(prior, recording, seed) for seed in range(10)]
    spearman, auc = spearmanr(predicted, recording.seconds).statistic, roc_auc_score(slowest, predicted)
    return Score(float(spearman), float(auc), float(np.mean(errors)))


def _error_after_adapting(prior: Prior, recording: Recording, seed: int) -> float:
    """The median relative error on the configs that were not observed."""
    order = np.random.default_rng(seed).permutation(len(recording.points))
    model = CompileModel(recording.encode, prior)
    for at in order[:OBSERVATIONS]:
        model.observe(Observation(recording.points[at], recording.seconds[at], recording.killed[at]))
    model.refit()
    rest = [at for at in order[OBSERVATIONS:] if not recording.killed[at]]
    predicted = model.predict(recording.encode([recording.points[at] for at in rest]))
    return float(np.median(np.abs(predicted / recording.seconds[rest] - 1)))


def leave_one_kernel_out(recordings: Sequence[Recording]) -> dict[str, Score]:
    return {
        each.name: score(fit([other for other in recordings if other.family != each.family]), each)
        for each in recordings
    }


def train(recordings: Sequence[Recording]) -> dict[str, Prior]:
    replayed = {each.family for each in recordings if each.is_landscape}
    return {"tuning": fit(recordings), "replay": fit([each for each in recordings if each.family not in replayed])}


def main() -> None:
    recordings = read_recordings()
    lists = read_lists()
    fitted = {name: asdict(prior) for name, prior in train(recordings).items()} | {"source": fit_weights(lists)}
    priors = (f'"{name}": {json.dumps(prior)}' for name, prior in fitted.items())
    PRIOR_FILE.write_text("{\n" + ",\n".join(priors) + "\n}\n")
    print_scores(lists)
    print()
    scores = leave_one_kernel_out(recordings)
    print(f"| Kernel | Configs | Spearman | AUC, slowest tenth | Median error after {OBSERVATIONS} |")
    print("|---|---|---|---|---|")
    for each in recordings:
        spearman, auc, error = scores[each.name]
        print(f"| {each.name} | {len(each.points)} | {spearman:.2f} | {auc:.3f} | {error:.0%} |")
    spearman, auc, error = np.mean(list(scores.values()), axis=0)
    print(f"| mean | | {spearman:.3f} | {auc:.3f} | {error:.0%} |")


if __name__ == "__main__":
    main()
