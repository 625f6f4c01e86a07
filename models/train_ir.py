"""Train the IR model, and print the model card's table: `python -m models.train_ir`."""

import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby, permutations
from pathlib import Path
from statistics import fmean, median

import numpy as np
from sklearn.linear_model import LinearRegression

from smarttune.core.backend import IrForecast
from smarttune.search.compile_model import IrPace
from smarttune.search.constants import DEFAULT_CONSTANTS
from smarttune.triton_compat.ir_features import FEATURES
from smarttune.triton_compat.ir_model import IrModel

MODELS = Path(__file__).parent
MODEL_FILE = MODELS.parent / "smarttune" / "triton_compat" / "ir_model.json"
# The landscapes come from another host, and train nothing.
HELD_OUT = "landscape"
POWER, ROUNDS, HUBER_THRESHOLD = 1.2, 4, 0.2
# So many programs of a kernel, evenly spread, are scored against each other.
MAX_SCORED = 100


@dataclass(frozen=True)
class Compilation:
    """A row of the recorded data."""

    source: str
    kernel: str
    config: str
    before_llir_s: float
    compile_s: float
    killed: bool
    features: dict[str, int]

    def forecast(self, model: IrModel) -> IrForecast:
        return IrForecast(self.before_llir_s, model.seconds(self.features))


def config_text(config: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def read_compilations() -> list[Compilation]:
    found = []
    for path in sorted(MODELS.glob("ir/*.csv")):
        with path.open() as file:
            for row in csv.DictReader(file):
                # A landscape has no time until LLVM for a compilation that was killed.
                times = float(row["before_llir_s"] or 0), float(row["compile_s"])
                features = {name: int(row[name]) for name in FEATURES}
                found.append(
                    Compilation(path.stem, row["kernel"], row["config"], *times, row["killed"] == "1", features)
                )
    return found


def distinct(compilations: Sequence[Compilation]) -> list[Compilation]:
    """One for each program, since an equal program would predict it too easily."""
    return list({(each.source, each.kernel, *each.features.values()): each for each in compilations}.values())


def fit(compilations: Sequence[Compilation]) -> IrModel:
    """Non-negative least squares, reweighted so that it minimises a Huber loss of the relative error."""
    rows = distinct(compilations)
    inputs = np.array([[1, *each.features.values()] for each in rows], dtype=float)
    beyond = np.exp([DEFAULT_CONSTANTS.beyond_the_kill * each.killed for each in rows])
    targets = (beyond * [each.compile_s - each.before_llir_s for each in rows]) ** (1 / POWER)
    fitted = targets
    for _ in range(ROUNDS):
        weights = 1 / (targets * fitted * np.maximum(np.abs(np.log(fitted / targets)) / HUBER_THRESHOLD, 1))
        regressor = LinearRegression(positive=True, fit_intercept=False).fit(inputs, targets, weights)
        fitted = regressor.predict(inputs)
    intercept, *slopes = (float(f"{value:.3g}") for value in regressor.coef_)
    return IrModel(intercept, {name: slope for name, slope in zip(FEATURES, slopes, strict=True) if slope}, POWER)


def fit_without(source: str, compilations: Sequence[Compilation]) -> IrModel:
    """For the landscapes, the project's other matmuls are left out too."""
    rest = [each for each in compilations if each.source not in (source, HELD_OUT)]
    return fit([each for each in rest if source != HELD_OUT or not each.kernel.startswith("matmul")])


def median_error(model: IrModel, programs: Sequence[Compilation]) -> float:
    """Of one kernel: each program's whole compile time is predicted, with each other as the one earlier compilation."""
    errors, spread = [], programs[:: -(-len(programs) // MAX_SCORED)]
    for (earlier, known), (later, wanted) in permutations([(each, each.forecast(model)) for each in spread], 2):
        pace = IrPace()
        pace.observe(known, earlier.compile_s)
        errors.append(abs(pace.seconds(wanted) / later.compile_s - 1))
    return median(errors)


def errors_by_kernel(source: str, compilations: Sequence[Compilation]) -> dict[str, float]:
    model = fit_without(source, compilations)
    finished = distinct([each for each in compilations if each.source == source and not each.killed])
    kernels = {name: list(rows) for name, rows in groupby(finished, lambda each: each.kernel)}
    return {name: median_error(model, rows) for name, rows in kernels.items() if len(rows) > 1}


def train(compilations: Sequence[Compilation]) -> IrModel:
    return fit([each for each in compilations if each.source != HELD_OUT])


def main() -> None:
    compilations = read_compilations()
    MODEL_FILE.write_text(json.dumps(asdict(train(compilations)), indent=2) + "\n")
    print("| Left out | Kernels | Programs | Median error | On the worst kernel |\n|---|---|---|---|---|")
    everything: list[float] = []
    for source, rows in groupby(distinct(compilations), lambda each: each.source):
        errors = list(errors_by_kernel(source, compilations).values())
        everything += errors
        print(f"| {source} | {len(errors)} | {len(list(rows))} | {fmean(errors):.1%} | {max(errors):.0%} |")
    print(f"| all | {len(everything)} | | {fmean(everything):.1%} | {max(everything):.0%} |")


if __name__ == "__main__":
    main()
