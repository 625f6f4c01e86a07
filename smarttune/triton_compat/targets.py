"""What CPU tensors are compiled for, and which launch options a target lacks."""

import functools
import os

from smarttune.core.errors import SettingError
from smarttune.triton_compat import private
from smarttune.triton_compat.private import Target

_KIB = 1024
TARGETS = {
    target.name: target
    for target in (
        Target("cuda", 80, 32, 163 * _KIB),
        Target("cuda", 86, 32, 99 * _KIB),
        Target("cuda", 89, 32, 99 * _KIB),
        Target("cuda", 90, 32, 227 * _KIB),
        Target("cuda", 100, 32, 227 * _KIB),
        Target("cuda", 120, 32, 99 * _KIB),
        Target("hip", "gfx90a", 64, 64 * _KIB),
        Target("hip", "gfx942", 64, 64 * _KIB),
        Target("hip", "gfx950", 64, 160 * _KIB),
    )
}
DEFAULT_TARGET = TARGETS["sm_90"]
# The options that only some targets have, each with a value that is not its default.
UNEVEN_OPTIONS = {"waves_per_eu": 2, "matrix_instr_nonkdim": 16, "kpack": 2, "maxnreg": 128, "num_ctas": 2}


def stated_target() -> Target:
    name = os.environ.get("SMARTTUNE_TARGET", "").strip().lower() or DEFAULT_TARGET.name
    if name not in TARGETS:
        raise SettingError(f"SMARTTUNE_TARGET must be one of {', '.join(TARGETS)}, got {name!r}")
    return TARGETS[name]


@functools.cache
def lacking_options(target: Target) -> frozenset[str]:
    return frozenset(name for name, value in UNEVEN_OPTIONS.items() if not private.takes_option(target, name, value))
