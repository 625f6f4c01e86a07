"""A config is a dict from parameter names to values. This module gives it a stable, storable form."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from smarttune.core.errors import printable

Config = dict[str, Any]
Plain = bool | int | float | str | None

# The fields of `triton.Config`, with its defaults.
CONFIG_OPTIONS: Mapping[str, Any] = {
    "num_warps": 4,
    "num_stages": 3,
    "num_ctas": 1,
    "maxnreg": None,
    "ir_override": None,
}
# Triton's own options are the only names that the search may know.
TRITON_OPTIONS = frozenset({*CONFIG_OPTIONS, "waves_per_eu", "matrix_instr_nonkdim", "kpack"})


class LabelledConfig(Config):
    """A config of a space in which two values would have the same plain form, and so have labels in its place."""

    labels: Mapping[str, Plain]


def plain(value: Any) -> Plain:
    """The value itself if JSON can hold it, else a text that is the same in every process."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        result: Plain = value
        return result
    if isinstance(value, tuple):
        return "(" + ", ".join(str(plain(item)) for item in value) + ")"
    if callable(value) and hasattr(value, "__name__"):
        # Two jit functions from one factory share their name.
        return f"{value.__name__}#{value.cache_key[:8]}" if hasattr(value, "cache_key") else str(value.__name__)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


def python_value(value: Any) -> Any:
    """A numpy scalar as Python's own: neither Triton nor a journal takes numpy's."""
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () else value


def plain_config(config: Mapping[str, Any]) -> dict[str, Plain]:
    labels = config.labels if isinstance(config, LabelledConfig) else {}
    return {name: labels[name] if name in labels else plain(value) for name, value in config.items()}


def config_key(config: Mapping[str, Any]) -> str:
    """Equal for equal configs, whatever the order of their names, and for a config and its plain form."""
    return json.dumps(plain_config(config), sort_keys=True)


def format_config(config: Mapping[str, Any]) -> str:
    return printable(", ".join(f"{name}={value}" for name, value in plain_config(config).items()))


def digest(*parts: Any) -> str:
    """A short, stable name for data that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
