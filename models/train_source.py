"""Fitting the model that reads a kernel's source, and scoring it on kernels that it has not seen."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from models.lists import Binary, RecordedList
from smarttune.search.compile_model import load_prior
from smarttune.search.features import Encoder
from smarttune.search.space import Space

# A kernel's weight in the fit grows with the number of its binaries, to this power.
WEIGHT_POWER = 0.3
# Gives the seconds of each binary of a list.
Predictor = Callable[[RecordedList], Sequence[float]]


class Score(NamedTuple):
    """The columns of the model card's table."""

    binaries: int
    spearman: float
    median_error: float
    spearman_in_a_list: float


def _compiled(lists: Sequence[RecordedList]) -> list[tuple[RecordedList, int]]:
    """The place of each binary that compiled. One that several operations share counts once."""
    places = {
        (each.kernel, str(binary.config), binary.compile_s): (each, place)
        for each in lists
        for place, binary in enumerate(each.binaries)
        if binary.status == "ok"
    }
    return list(places.values())


def fit_weights(lists: Sequence[RecordedList]) -> dict[str, float]:
    """Least squares on the logarithm of the seconds. No weight is negative, and terms that add nothing are left out."""
    places = _compiled(lists)
    binaries: list[Binary] = [each.binaries[place] for each, place in places]
    terms = [each.workload.terms(*each.options) for each in binaries]
    basis = np.array([list(each.values()) for each in terms])
    scales = basis.mean(axis=0) + 1e-9
    basis /= scales
    targets = np.log([each.compile_s for each in binaries])
    counts = Counter(each.kernel for each, _ in places)
    roots = np.array([counts[each.kernel] for each, _ in places]) ** ((WEIGHT_POWER - 1) / 2)
    weights = least_squares(
        lambda weights: roots * (np.log(basis @ weights) - targets),
        np.full(len(scales), 0.05),
        jac=lambda weights: basis * (roots / (basis @ weights))[:, None],
        bounds=(1e-9, np.inf),
    ).x
    fitted = zip(terms[0], weights, scales, strict=True)
    return {name: float(f"{weight / scale:.3g}") for name, weight, scale in fitted if weight > 1e-4}


def with_weights(weights: Mapping[str, float]) -> Predictor:
    return lambda recorded: [each.workload.seconds(*each.options, weights) for each in recorded.binaries]


def leaving_out(lists: Sequence[RecordedList], group: str) -> Predictor:
    """Predicts each list with a model that has not seen its `group`, which is "family" or "library"."""
    groups = {getattr(each, group) for each in lists}
    fitted = {name: fit_weights([each for each in lists if getattr(each, group) != name]) for name in groups}
    return lambda recorded: with_weights(fitted[getattr(recorded, group)])(recorded)


def by_config_alone(recorded: RecordedList) -> list[float]:
    configs = [dict(each.config) for each in recorded.binaries]
    space = Space.of_configs(configs)
    features = Encoder(space)([space.point(config) or () for config in configs])
    return list(np.exp(load_prior().log_seconds(features.tiles)))


def score(predict: Predictor, lists: Sequence[RecordedList]) -> Score:
    """The last column is the mean over the lists whose compile times differ by a factor of two."""
    predictions = {id(each): predict(each) for each in lists}
    pairs: dict[int, list[tuple[float, float]]] = {}
    for each, place in _compiled(lists):
        pairs.setdefault(id(each), []).append((predictions[id(each)][place], each.binaries[place].compile_s))
    predicted, actual = np.vstack(list(pairs.values())).T
    uneven = [each for each in map(np.array, pairs.values()) if each[:, 1].max() > 2 * each[:, 1].min()]
    within = [spearmanr(*each.T).statistic if np.ptp(each[:, 0]) else 0.0 for each in uneven]
    error = np.median(np.abs(predicted / actual - 1))
    return Score(len(actual), float(spearmanr(predicted, actual).statistic), float(error), float(np.mean(within)))


def print_scores(lists: Sequence[RecordedList]) -> None:
    by_library = leaving_out(lists, "library")
    rows = {"all, each family left out": score(leaving_out(lists, "family"), lists)}
    for library in dict.fromkeys(each.library for each in lists):
        rows[f"{library}, left out"] = score(by_library, [each for each in lists if each.library == library])
    rows["all, by the config prior"] = score(by_config_alone, lists)
    print("| Kernels | Binaries | Spearman | Median error | Spearman within a list |")
    print("|---|---|---|---|---|")
    for name, (binaries, spearman, error, within) in rows.items():
        print(f"| {name} | {binaries} | {spearman:.2f} | {error:.0%} | {within:.2f} |")
