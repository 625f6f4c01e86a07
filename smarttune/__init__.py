"""smarttune: a fast, safe autotuner for Triton GPU kernels.

The names in `__all__` are the public interface. The modules below this package are not.
"""

# joblib needs these, and Python cannot import them once the main thread has ended. A tuning thread may outlive it.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401
import importlib
import os
from typing import TYPE_CHECKING, Any

from smarttune.core.errors import TuningError as TuningError
from smarttune.core.errors import TuningWarning as TuningWarning
from smarttune.core.libraries import explaining_missing_triton, once_imported

if TYPE_CHECKING:
    from smarttune.api.choose import Choice as Choice
    from smarttune.api.choose import choose as choose
    from smarttune.api.decorator import autotune as autotune
    from smarttune.api.implementation import Implementation as Implementation
    from smarttune.api.implementation import TritonImplementation as TritonImplementation
    from smarttune.api.install import install as install
    from smarttune.api.install import uninstall as uninstall
    from smarttune.api.optimize import optimize as optimize
    from smarttune.api.session import load_winners as load_winners
    from smarttune.api.session import wait as wait
    from smarttune.api.warmup import warmup as warmup
    from smarttune.dispatch.keys import register_strategy as register_strategy
    from smarttune.dispatch.policies import Policy as Policy
    from smarttune.dispatch.policies import register_policy as register_policy
    from smarttune.engine.result import Result as Result
    from smarttune.integrations.helion_entry import helion_autotuner as helion_autotuner
    from smarttune.sweeps.result import SweepResult as SweepResult
    from smarttune.sweeps.sweep import sweep as sweep

# Every worker imports this package, so the names that need torch or Optuna are imported on first use.
_LAZY = {
    "Choice": "smarttune.api.choose",
    "Implementation": "smarttune.api.implementation",
    "Policy": "smarttune.dispatch.policies",
    "Result": "smarttune.engine.result",
    "SweepResult": "smarttune.sweeps.result",
    "TritonImplementation": "smarttune.api.implementation",
    "autotune": "smarttune.api.decorator",
    "choose": "smarttune.api.choose",
    "helion_autotuner": "smarttune.integrations.helion_entry",
    "install": "smarttune.api.install",
    "load_winners": "smarttune.api.session",
    "optimize": "smarttune.api.optimize",
    "register_policy": "smarttune.dispatch.policies",
    "register_strategy": "smarttune.dispatch.keys",
    "sweep": "smarttune.sweeps.sweep",
    "uninstall": "smarttune.api.install",
    "wait": "smarttune.api.session",
    "warmup": "smarttune.api.warmup",
}
__all__ = sorted(["TuningError", "TuningWarning", *_LAZY])

if os.environ.get("HELION_AUTOTUNER", "").strip() == "smarttune":
    importlib.import_module("smarttune.integrations.helion_entry")
if os.environ.get("SMARTTUNE_WINNERS", "").strip():
    # A library may start Triton's driver as it is imported, before the program has called `install`.
    once_imported("triton", importlib.import_module("smarttune.api.launch_hooks").use_bundled_modules)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'smarttune' has no attribute {name!r}")
    with explaining_missing_triton():
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
