"""smarttune: a fast, safe autotuner for Triton GPU kernels.

The names in `__all__` are the public interface. The modules below this package are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from smarttune.core.errors import TuningError, TuningWarning

if TYPE_CHECKING:
    from smarttune.dropin.decorator import autotune
    from smarttune.dropin.install import install, uninstall
    from smarttune.dropin.policies import Policy, register_policy
    from smarttune.dropin.strategies import register_strategy
    from smarttune.result import Result
    from smarttune.store.exports import load_winners
    from smarttune.tuning import optimize

__all__ = [
    "Policy",
    "Result",
    "TuningError",
    "TuningWarning",
    "autotune",
    "install",
    "load_winners",
    "optimize",
    "register_policy",
    "register_strategy",
    "uninstall",
]

# Every worker imports this package, and none should pay for torch or Optuna.
_LAZY = {
    "Policy": "smarttune.dropin.policies",
    "Result": "smarttune.result",
    "autotune": "smarttune.dropin.decorator",
    "install": "smarttune.dropin.install",
    "load_winners": "smarttune.store.exports",
    "optimize": "smarttune.tuning",
    "register_policy": "smarttune.dropin.policies",
    "register_strategy": "smarttune.dropin.strategies",
    "uninstall": "smarttune.dropin.install",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'smarttune' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
