"""A config is a dict from parameter names to values. This module gives it a stable, storable form."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from smarttune.core.aliases import former_forms, note_alias
from smarttune.core.errors import printable

Config = dict[str, Any]
Plain = bool | int | float | str | None

# The fields of `triton.Config`, with its defaults.
CONFIG_OPTIONS: dict[str, Any] = {
    "num_warps": 4,
    "num_stages": 3,
    "num_ctas": 1,
    "maxnreg": None,
    "ir_override": None,
}
# The only parameters that the search may recognise by name. All others are named by the kernel's author.
TRITON_OPTIONS = frozenset({*CONFIG_OPTIONS, "waves_per_eu", "matrix_instr_nonkdim", "kpack"})
_SORTED_JSON = json.JSONEncoder(sort_keys=True)


class LabelledConfig(Config):
    """A config that is stored under labels, because two values in its space would have the same plain form."""

    labels: Mapping[str, Plain]


def plain(value: Any) -> Plain:
    """The plain form of a value: itself if JSON can hold it, or else a text that is the same in every process."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        result: Plain = value
        return result
    if isinstance(value, tuple):
        return "(" + ", ".join(str(plain(item)) for item in value) + ")"
    if callable(value) and hasattr(value, "__name__"):
        return function_label(value)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


@functools.singledispatch
def function_label(function: Any) -> str:
    """The plain form of a function. `triton_compat/sources.py` registers that of jit functions."""
    return f"{function.__name__}#{function.cache_key[:8]}" if hasattr(function, "cache_key") else str(function.__name__)


def python_value(value: Any) -> Any:
    """Convert a numpy scalar to a Python one, because neither Triton nor JSON accepts numpy's."""
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () else value


def plain_config(config: Mapping[str, object]) -> dict[str, Plain]:
    labels = config.labels if isinstance(config, LabelledConfig) else {}
    return {name: labels[name] if name in labels else plain(value) for name, value in config.items()}


def config_key(config: Mapping[str, object]) -> str:
    """A text that identifies a config. It ignores the order of the names, and is the same for the plain form."""
    return key_text(plain_config(config))


def key_text(values: Mapping[str, Plain]) -> str:
    """A text that identifies plain values by name, whatever their order."""
    return _SORTED_JSON.encode(values)


def format_config(config: Mapping[str, object]) -> str:
    return printable(", ".join(f"{name}={value}" for name, value in plain_config(config).items()))


def digest(*parts: object) -> str:
    """A short, stable name for data that JSON can hold. If digests in the data have aliases, so has the result."""
    text = _SORTED_JSON.encode(parts)
    return _with_aliases(text, former_forms(text))


def set_digest(texts: Iterable[str]) -> str:
    """The digest of the texts in sorted order, which may have been another under their aliases."""
    text = _SORTED_JSON.encode([sorted(texts)])
    return _with_aliases(text, [json.dumps([sorted(json.loads(form)[0])]) for form in former_forms(text)])


def stable_digest(*parts: object) -> str:
    """The same as `digest`, but it notes no aliases. It suits names of which there is one for every key."""
    return _hashed(_SORTED_JSON.encode(parts))


def _with_aliases(text: str, forms: list[str]) -> str:
    present = _hashed(text)
    for place, form in enumerate(forms):
        note_alias(present, _hashed(form), is_as_written=place == 0)
    return present


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
