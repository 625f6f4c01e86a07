"""The model that predicts a compilation's later stages from its IR. It is plain data: a worker has no scikit-learn."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True)
class IrModel:
    """The seconds are a weighted sum of the IR's features, to a power above 1, since LLVM and ptxas are superlinear."""

    intercept: float
    weights: Mapping[str, float]
    power: float

    def seconds(self, features: Mapping[str, int]) -> float:
        work = self.intercept + sum(weight * features[name] for name, weight in self.weights.items())
        return float(work**self.power)


@functools.cache
def load_ir_model() -> IrModel:
    return IrModel(**json.loads(resources.files("smarttune.triton_compat").joinpath("ir_model.json").read_text()))
