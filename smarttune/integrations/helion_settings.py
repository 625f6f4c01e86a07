"""Which of Helion's settings for autotuning smarttune can honour. One that is not listed here must have its default."""

import dataclasses
import functools
import inspect
import os
import re
from typing import Any

# These take effect in smarttune's search, or in the parts of Helion that stay around it.
_HONOURED = (
    *("effort", "budget_seconds", "compile_timeout", "precompile_jobs", "random_seed", "seed_configs"),
    *("config_overrides", "config_filter", "force_persistent", "search_acf", "cache"),
    *("accuracy_check", "baseline_fn", "baseline_atol", "baseline_rtol", "overlap_compilation"),
    # This one counts only for a kernel that is fused, which is left to Helion anyway.
    "with_torch_compile_fusion",
)
# These are about Helion's own processes and display, or count only beside `autotune_handoff`.
_WITHOUT_EFFECT = (
    *("precompile", "benchmark_subprocess", "worker_start_timeout", "log_level", "progress_bar"),
    *("handoff_agent", "handoff_budget_seconds", "ignore_errors"),
)
_KNOWN = {f"autotune_{name}" for name in (*_HONOURED, *_WITHOUT_EFFECT)}
_KNOWN |= {"autotuner_fn", "force_autotune", "disable_autotuner_heuristics"}
_IS_ABOUT_TUNING = re.compile("autotun|benchmark")
# Some of Helion's settings exist only as variables.
_IS_VARIABLE = re.compile("HELION_(AUTOTUNE|BENCHMARK)_")


def unhonoured_settings(settings: Any) -> list[str]:
    """The names of the settings and variables with which a user asks for something that only Helion's tuners do."""
    fields = {field.name: field for field in dataclasses.fields(settings)}
    names = (name for name in dir(settings) if _IS_ABOUT_TUNING.search(name) and not name.startswith("_"))
    changed = [
        name for name in names if name not in _KNOWN and _is_changed(getattr(settings, name, None), fields.get(name))
    ]
    judged = {f"HELION_{name.upper()}" for name in _KNOWN} | set(map(_variable_of, fields.values()))
    variables = (name for name in os.environ if _IS_VARIABLE.match(name) and os.environ.get(name, "").strip())
    return changed + sorted(set(variables) - judged)


def _is_changed(value: object, field: dataclasses.Field[Any] | None) -> bool:
    return bool(value and not inspect.ismethod(value) if field is None else value != _default_of(field))


def _variable_of(field: dataclasses.Field[Any]) -> str | None:
    """The environment variable that gives the setting its value."""
    factory = field.default_factory
    first = next(iter(factory.args), None) if isinstance(factory, functools.partial) else None
    return first if isinstance(first, str) and first.startswith("HELION_") else None


def _default_of(field: dataclasses.Field[Any]) -> Any:
    """The value that a setting has if neither the kernel nor the environment sets it."""
    factory: Any = field.default_factory
    if _variable_of(field) is not None:
        return factory.func("a variable that is never set", *factory.args[1:], **factory.keywords)
    return field.default if factory is dataclasses.MISSING else factory()
