"""A config is a dict from parameter names to values. This module gives it a stable, storable form."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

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
_DIGESTED_JSON = json.JSONEncoder(sort_keys=True, default=sorted)


class LabelledConfig(Config):
    """A config that is stored under labels, because two values in its space would have the same plain form."""

    labels: Mapping[str, Plain]


class Digest(str):
    """A digest that remembers its parts, so that the store can work out what earlier releases called them."""

    parts: tuple[object, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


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


def different_names(ours: Mapping[str, object], theirs: Mapping[str, object]) -> list[str]:
    """The names whose values differ. Unlike `==`, this tells 1, 1.0 and True apart."""
    return [name for name in {**ours, **theirs} if repr(ours.get(name)) != repr(theirs.get(name))]


def common_entries(keys: Sequence[Mapping[str, Plain]]) -> dict[str, Plain]:
    """The names and values that all of these keys share."""
    return {name: value for name, value in keys[0].items() if all(key.get(name) == value for key in keys)}


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 winner" or "2 winners"."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def stable_digest(*parts: object) -> str:
    """A short name, the same in every process, for data that JSON can hold."""
    return hashlib.sha256(_DIGESTED_JSON.encode(parts).encode()).hexdigest()[:16]


def digest(*parts: object) -> str:
    """`stable_digest` for parts that may hold digests of code."""
    found = Digest(stable_digest(*parts))
    found.parts = parts
    return found


def set_digest(texts: Iterable[str]) -> str:
    """The digest of some texts, whatever their order."""
    return digest(frozenset(texts))
