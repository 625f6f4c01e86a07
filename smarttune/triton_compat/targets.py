"""What CPU tensors are compiled for, and which launch options a target lacks."""

import os
from dataclasses import dataclass

from triton.backends.compiler import GPUTarget

from smarttune.core.architectures import ARCHITECTURES
from smarttune.core.errors import SettingError


@dataclass(frozen=True)
class Target:
    """A GPU architecture to compile for, with its limit on shared memory in bytes."""

    backend: str
    arch: int | str
    warp_size: int
    shared_limit: int

    @property
    def name(self) -> str:
        return f"sm_{self.arch}" if self.backend == "cuda" else str(self.arch)

    @property
    def max_registers(self) -> int:
        """The limit for one thread. On AMD's CDNA, with its waves of 64, it includes the accumulation registers."""
        return 512 if self.warp_size == 64 else 255

    def as_seen_by(self, tritons: GPUTarget) -> "Target":
        """This target, unless Triton compiles for another, as it does under a driver of the program's own."""
        return Target(tritons.backend, tritons.arch, tritons.warp_size, self.shared_limit)

    def for_triton(self) -> GPUTarget:
        return GPUTarget(self.backend, self.arch, self.warp_size)


TARGETS = {
    name: Target(each.backend, each.arch, each.warp_size, each.shared_limit) for name, each in ARCHITECTURES.items()
}
DEFAULT_TARGET = TARGETS["sm_90"]
# The options that only some targets have, each with a value that is not its default.
UNEVEN_OPTIONS = {"waves_per_eu": 2, "matrix_instr_nonkdim": 16, "kpack": 2, "maxnreg": 128, "num_ctas": 2}


def stated_target() -> Target:
    name = os.environ.get("SMARTTUNE_TARGET", "").strip().lower() or DEFAULT_TARGET.name
    if name not in TARGETS:
        raise SettingError(f"SMARTTUNE_TARGET must be one of {', '.join(TARGETS)}, got {name!r}")
    return TARGETS[name]
