"""How long a binary will take to compile, so that the binaries of different kernels can be put in order."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from triton import JITFunction

from smarttune.search.compile_model import load_prior
from smarttune.triton_compat.compiler import Specialisation


def predicted_seconds(function: JITFunction, spec: Specialisation) -> float:
    """The seconds that one binary is predicted to compile for."""
    sizes = sorted([0.0, *(math.log2(value) for value in spec.constexprs.values() if type(value) is int and value > 0)])
    warps = math.log2(spec.options["num_warps"])
    tile = min(sum(sizes[-2:]), 14.0)
    features = [tile - warps, tile - warps, sizes[-1] - warps, warps, spec.options["num_stages"]]
    return math.exp(load_prior().log_seconds(np.array([features]))[0])


def outliers(seconds: Sequence[float]) -> list[bool]:
    """Which configs of one list a search would defer, given their predicted seconds."""
    return [each > max(1.5 * statistics.median(seconds), 0.5) for each in seconds]
