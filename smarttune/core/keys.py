"""What identifies a study, and what earlier searches of a kernel can tell a new one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from smarttune.core.config import Plain
from smarttune.core.trial import Trial


@dataclass(frozen=True)
class StudyKey:
    """Timings are comparable if all of these are equal. The space is no part of it, so a space may grow."""

    kernel: str
    # A digest of the source of the kernel and its helpers.
    source: str
    device: str
    compiler: str
    timer: str
    # The untuned arguments: values, or a tensor's dtype and layout.
    key: Mapping[str, Plain]
    # Subjects of one kernel with the same specialisation share their binaries.
    specialisation: str
    # The sizes in the key, by which shapes are near or far.
    sizes: tuple[int, ...]
    # What else a time depends on. It is no part of any name in the store, but is kept with each result and compared.
    conditions: Mapping[str, str] = field(default_factory=dict)

    @property
    def has_variables(self) -> bool:
        """Whether a setting of this process changes the binaries, as TRITON_DEBUG does."""
        return "variables" in self.conditions

    def distance(self, other: "PastSearch") -> float:
        """In octaves: the root of the mean square over the sizes, and one more for another specialisation."""
        if len(self.sizes) != len(other.sizes):
            return 10.0
        squares = [math.log2(max(a, 1) / max(b, 1)) ** 2 for a, b in zip(self.sizes, other.sizes, strict=True)]
        return math.sqrt(sum(squares) / max(len(squares), 1)) + (self.specialisation != other.specialisation)


@dataclass(frozen=True)
class PastSearch:
    """An earlier search of the same kernel on the same device. Its configs are in plain form."""

    specialisation: str
    sizes: tuple[int, ...]
    trials: Sequence[Trial]
