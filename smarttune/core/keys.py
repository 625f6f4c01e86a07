"""What results are stored under, the sizes that such a key holds, and how far apart two shapes are."""

import functools
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from smarttune.core.concealing import concealed_name, text_digest_of
from smarttune.core.config import Plain, key_text
from smarttune.core.trial import Trial

_INTEGERS = r"(?:-?\d{1,18}(?:, -?\d{1,18})*)?"
_TENSOR = re.compile(
    rf"(?:descriptor\[(?P<outer>{_INTEGERS})\] of )?(?P<dtype>[\w.]+)\[(?P<shape>{_INTEGERS})\]"
    rf"(?: strides \[(?P<strides>{_INTEGERS})\])?(?P<unaligned> unaligned)?"
)
_NUMBER = re.compile(r"(?<![\w.])\d{1,18}(?![\w.])")
_DIGEST = re.compile(r"#[0-9a-f]{8}")


@dataclass(frozen=True)
class StoreKey:
    """The name of a stored result. Times are comparable if all of this is equal, so a space may grow or shrink."""

    kernel: str
    # A digest of the source of the kernel and its helpers.
    source: str
    device: str
    compiler: str
    timer: str
    # What counts of the untuned arguments, by name.
    key: Mapping[str, Plain]
    # What else a time depends on. It is no part of any file's name, but is kept with each result and compared.
    conditions: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    # The device's architecture, such as "sm_90", if it is known. It is no part of any file's name either.
    architecture: str = field(default="", kw_only=True)

    @property
    def has_variables(self) -> bool:
        """Whether a setting of this process changes the binaries, as TRITON_DEBUG does."""
        return "variables" in self.conditions


class DispatchKey(StoreKey):
    """The key of an autotuner's winner. It has the key arguments and the dtypes, so many launches share one."""


@dataclass(frozen=True)
class StudyKey(StoreKey):
    """The key of one search's trials. It has every argument's value, or its dtype, shape and strides."""

    # Studies of one kernel with the same specialisation share their binaries.
    specialisation: str
    # The dimensions of all tensors.
    sizes: tuple[int, ...]

    def distance(self, other: "PastSearch") -> float:
        """The doublings between the sizes. Another specialisation counts as one more."""
        if len(self.sizes) != len(other.sizes):
            return 10.0
        return shape_distance(self.sizes, other.sizes) + (self.specialisation != other.specialisation)


@dataclass(frozen=True)
class PastSearch:
    """An earlier search of the same kernel on the same device. Its configs are in plain form."""

    specialisation: str
    sizes: tuple[int, ...]
    trials: Sequence[Trial]


def key_name(keyed: Any) -> Hashable:
    """What tells a `StoreKey`, or that of a winner, from the others of a sweep."""
    return keyed.kernel, keyed.source, keyed.timer, key_text(keyed.key)


def shape_distance(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """How many doublings lie between the sizes of two shapes, as a root mean square."""
    squares = [math.log2((abs(a) or 1) / (abs(b) or 1)) ** 2 for a, b in zip(ours, theirs, strict=True)]
    return math.sqrt(sum(squares) / max(len(squares), 1))


class TensorEntry(NamedTuple):
    """A tensor as a study's key has it, such as "float16[511, 64] strides [1, 511] unaligned"."""

    dtype: str
    shape: tuple[int, ...]
    # Empty if it is contiguous.
    strides: tuple[int, ...] = ()
    is_aligned: bool = True
    # The shape of the descriptor through which it was passed, if there is one.
    descriptor: tuple[int, ...] = ()

    def __str__(self) -> str:
        """The entry, without its descriptor."""
        strides = f" strides {list(self.strides)}" if self.strides else ""
        return f"{self.dtype}{list(self.shape)}{strides}{'' if self.is_aligned else ' unaligned'}"


@functools.lru_cache(maxsize=1 << 14)
def parse_tensor(entry: Plain) -> TensorEntry | None:
    """The tensor that a key's entry describes, or None if it is something else."""
    found = _TENSOR.fullmatch(entry) if isinstance(entry, str) else None
    if found is None:
        return None
    shape, strides, outer = (_integers(found[part]) for part in ("shape", "strides", "outer"))
    if strides and len(strides) != len(shape):
        return None
    return TensorEntry(found["dtype"], shape, strides, not found["unaligned"], outer)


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
            elif tensor := parse_tensor(value):
                sizes |= {f"{name}[{place}]": size for place, size in enumerate(tensor.shape)}
                others[f"{name}.dtype"] = tensor.dtype
                layout = "strided" if tensor.strides else "contiguous"
                others[f"{name}.layout"] = layout if tensor.is_aligned else f"{layout} unaligned"
            elif isinstance(value, str) and (value.startswith("(") or "up to " in value):
                numbers = _NUMBER.findall(value.removesuffix(" in steps of 16"))
                sizes |= {f"{name}[{place}]": int(number) for place, number in enumerate(numbers)}
                others[name] = _NUMBER.sub("#", value)
            else:
                others[name] = _comparable(name, value)
        return cls(sizes, others)


def _comparable(name: str, value: Plain) -> Plain:
    """The value, or for a string its digest, since one key may have it in clear and another concealed."""
    is_clear = isinstance(value, str) and not name.endswith(".dtype") and not _DIGEST.search(value)
    return text_digest_of(str(value)) if is_clear else value


def _integers(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, text.split(", "))) if text else ()
