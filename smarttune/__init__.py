"""smarttune: a fast, safe autotuner for Triton GPU kernels.

The names in `__all__` are the public interface. The modules below this package are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from smarttune.core.errors import TuningError, TuningWarning

if TYPE_CHECKING:
    from smarttune.result import Result
    from smarttune.tuning import optimize

__all__ = ["Result", "TuningError", "TuningWarning", "optimize"]

# Every worker imports this package, and none should pay for torch or Optuna.
_LAZY = {"Result": "smarttune.result", "optimize": "smarttune.tuning"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'smarttune' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
