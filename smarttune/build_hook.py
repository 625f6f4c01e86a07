"""Asks pip for Triton only where torch has come without one.

A GPU build of torch brings its own Triton. For ROCm and XPU that package has another name but the same files, so a
plain dependency on `triton` would overwrite it. A CPU build of torch brings none.
"""

import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def lacks_triton(folders: Sequence[str]) -> bool:
    """Whether these folders of installed packages have torch and no Triton."""
    has_torch, has_triton = (any(Path(each, name).is_dir() for each in folders) for name in ("torch", "triton"))
    return has_torch and not has_triton


class TritonIfMissing(BuildHookInterface[Any]):
    """The Hatch build hook that adds Triton to the wheel's dependencies if it is missing."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # pip hides the environment's packages from a build, but runs it with the environment's Python.
        if lacks_triton([*sys.path, sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]):
            build_data.setdefault("dependencies", []).append("triton>=3.6")
