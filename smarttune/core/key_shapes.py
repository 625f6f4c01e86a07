"""Reading the sizes out of a stored key, in which tensors and tuples stand as text."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from smarttune.core.concealing import concealed_name, text_digest_of
from smarttune.core.config import Plain

_TENSOR = re.compile(r"(?:descriptor\[[\d, ]*\] of )?(\w+)\[([\d, ]*)\]( strides \[[\d, -]*\])?( unaligned)?")
_NUMBER = re.compile(r"(?<![\w.])\d{1,18}(?![\w.])")
_DIGEST = re.compile(r"#[0-9a-f]{8}")


@dataclass(frozen=True)
class KeyShape:
    """A key's sizes and its other values, each by name. An autotuner's key and a study's name a tensor's parts alike.

    Examples
    --------
    Both `{"x": "(511, 64)", "x.dtype": "float16"}` and `{"x": "float16[511, 64]"}` have the sizes
    `{"x[0]": 511, "x[1]": 64}`, and the value "float16" for "x.dtype".
    """

    sizes: Mapping[str, float]
    others: Mapping[str, Plain]

    @classmethod
    def of(cls, key: Mapping[str, Plain]) -> "KeyShape":
        sizes: dict[str, float] = {}
        others: dict[str, Plain] = {}
        for stored_name, value in key.items():
            name = concealed_name(stored_name) if "[" in stored_name else stored_name
            if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf:
                sizes[name] = value
            elif isinstance(value, str) and (tensor := _TENSOR.fullmatch(value)):
                sizes |= _numbers(name, tensor[2])
                others[f"{name}.dtype"] = tensor[1]
                others[f"{name}.layout"] = ("strided" if tensor[3] else "contiguous") + (tensor[4] or "")
            elif isinstance(value, str) and (value.startswith("(") or "up to " in value):
                sizes |= _numbers(name, value.removesuffix(" in steps of 16"))
                others[name] = _NUMBER.sub("#", value)
            else:
                others[name] = _comparable(name, value)
        return cls(sizes, others)


def _comparable(name: str, value: Plain) -> Plain:
    """A string counts by its digest, since one key may have it in clear and another concealed."""
    is_clear = isinstance(value, str) and not name.endswith(".dtype") and not _DIGEST.search(value)
    return text_digest_of(str(value)) if is_clear else value


def _numbers(name: str, text: str) -> dict[str, float]:
    return {f"{name}[{place}]": int(number) for place, number in enumerate(_NUMBER.findall(text))}
