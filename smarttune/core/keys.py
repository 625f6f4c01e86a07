"""What results are stored under, and how far apart two shapes are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from smarttune.core.config import Plain
from smarttune.core.trial import Trial


@dataclass(frozen=True)
class StoreKey:
    """The name of a stored result. Times are comparable if all of this is equal, so a space may grow or shrink."""

    kernel: str
    # A digest of the source of the kernel and its helpers.
    source: str
    device: str
    compiler: str
    timer: str
    # What counts of the untuned arguments, by name.
    key: Mapping[str, Plain]
    # What else a time depends on. It is no part of any file's name, but is kept with each result and compared.
    conditions: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    # The device's architecture, such as "sm_90", if it is known. It is no part of any file's name either.
    architecture: str = field(default="", kw_only=True)

    @property
    def has_variables(self) -> bool:
        """Whether a setting of this process changes the binaries, as TRITON_DEBUG does."""
        return "variables" in self.conditions


class DispatchKey(StoreKey):
    """The key of an autotuner's winner. It has the key arguments and the dtypes, so many launches share one."""


@dataclass(frozen=True)
class StudyKey(StoreKey):
    """The key of one search's trials. It has every argument's value, or its dtype, shape and strides."""

    # Studies of one kernel with the same specialisation share their binaries.
    specialisation: str
    # The dimensions of all tensors.
    sizes: tuple[int, ...]

    def distance(self, other: "PastSearch") -> float:
        """Another specialisation counts as one more doubling of every size."""
        if len(self.sizes) != len(other.sizes):
            return 10.0
        return shape_distance(self.sizes, other.sizes) + (self.specialisation != other.specialisation)


@dataclass(frozen=True)
class PastSearch:
    """An earlier search of the same kernel on the same device. Its configs are in plain form."""

    specialisation: str
    sizes: tuple[int, ...]
    trials: Sequence[Trial]


def shape_distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """How many doublings lie between the sizes of two shapes, as a root mean square."""
    squares = [math.log2((abs(a) or 1) / (abs(b) or 1)) ** 2 for a, b in zip(ours, theirs, strict=True)]
    return math.sqrt(sum(squares) / max(len(squares), 1))
