"""Tuned kernel configs, written by `smarttune export --format python`. Needs only Python 3.9 or newer.

    kernel[grid](*args, **select("matmul", M=m, N=n, K=k))

The winners are in `WINNERS`. To update them, export again.
"""

from __future__ import annotations

import functools
import hashlib
import math
import re
import sys
import warnings
from typing import Any

__all__ = ["OBJECTS", "WINNERS", "select"]


class Named(str):
    """The name of a config's value that is no plain data, such as a dtype or a function."""


# For each kernel, its sets of winners in the order of preference. A winner is a key and its config.
# A set may limit which keys it "serves", and list configs as "rejected" at some key, or under "has_hook".
WINNERS: dict[str, list[dict[str, Any]]] = {}

# What a `Named` value stands for. Dtypes need no entry. Fill it from your own code: `OBJECTS["relu"] = relu`.
OBJECTS: dict[str, Any] = {}

_FIELDS = ("device", "compiler", "timer", "source")
# That a size differs at all counts like two doublings, as the winners of the same layer are the better guess.
_ANY_DIFFERENCE = 4.0
_PLAIN = (int, bool, str, type(None))
_TENSOR = re.compile(r"(?:descriptor\[[\d, ]*\] of )?([\w.]+)\[([\d, ]*)\]((?: strides \[.*\])?)((?: unaligned)?)")
_BUCKET = re.compile(r"up to (\d+)( in steps of 16)?")
_TENSOR_BUCKET = re.compile(r"(\w+)\[up to (\d+)\]")
DIGEST = re.compile(r"(#[0-9a-f]{8})+$")
TRITON_DTYPE = re.compile(r"u?int(1|8|16|32|64)|bf16|fp(16|32|64)|fp8e(4nv|4b8|4b15|5|5b16)")
_REASONS = {
    "tuned keys": "it prunes its configs for each call. Give the whole key, and tune it before you export",
    "up to the tuned sizes": "its configs may depend on the size. Tune this size before you export",
}
_TORCH_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def select(kernel: str | None = None, /, *, calls_hook: bool = False, **key: Any) -> dict[str, Any]:
    """The config for a kernel's name and its key, as a new dict of keyword arguments for the launch.

    A value may be a number, a string, a dtype, a shape or a tensor. A tensor gives its dtype too, which can also be
    given as `**{"x.dtype": dtype}`. Entries may be left out. For a key that was never tuned, dtypes and other values
    that are no sizes match first, and then each size counts as the next one up that was tuned.

    If the kernel has several sets of winners, `device=`, `compiler=`, `timer=` and `source=` select among them.
    A config with a `pre_hook` is given only with `calls_hook=True`, which says that you call the hook yourself.

    Raises `KeyError` for an unknown kernel, `TypeError` for an unknown name in the key, and `LookupError` if the
    launch could be wrong with every config, as for a new key of a kernel that prunes its configs.
    """
    name = key.pop("kernel", None) if kernel is None else kernel
    config, has_names = _find(name, calls_hook, **{n: v if type(v) in _PLAIN else _frozen(v) for n, v in key.items()})
    return {n: _resolved(value) for n, value in config.items()} if has_names else dict(config)


def _frozen(value: Any) -> Any:
    """A value in the form in which keys are stored, so that the cache keeps no tensor alive."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_frozen, value))
    if type(value) in _PLAIN or (type(value) is float and math.isfinite(value)):
        return value
    if hasattr(value, "block_shape"):
        return _frozen(value.base)
    if callable(value) and hasattr(value, "__name__"):
        return f"{value.__name__}#{value.cache_key[:8]}" if hasattr(value, "cache_key") else value.__name__
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        if type(value).__module__ == "numpy" and value.shape == ():
            return _frozen(value.item())
        is_strided = hasattr(value, "is_contiguous") and not value.is_contiguous()
        return f"{value.dtype}{[*map(int, value.shape)]}" + (f" strides {[*value.stride()]}" if is_strided else "")
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


@functools.lru_cache(maxsize=4096, typed=True)
def _find(kernel: Any, calls_hook: bool, /, **key: Any) -> tuple[dict[str, Any], bool]:
    if kernel not in WINNERS:
        raise KeyError(f"there are no winners of {kernel!r}; the kernels are {sorted(WINNERS)}")
    sets = _sets_of(kernel)
    names = {name for each in sets for name in each.names}
    fields = {name: str(key.pop(name)) for name in _FIELDS if name in key and name not in names}
    # An argument that was always None has left no entry in any key.
    if unknown := [name for name, value in key.items() if name not in names and value is not None]:
        raise TypeError(f"the key of {kernel!r} has no {unknown[0]!r}; its names are {sorted(names)}")
    sets = _for_this_device(kernel, sets, fields)
    unknown_in = [sum(name not in each.names and value is not None for name, value in key.items()) for each in sets]
    sets = _for_this_compiler([each for place, each in enumerate(sets) if unknown_in[place] == min(unknown_in)])
    wanted = _features(key, is_given=True)
    # Of equally good sets, `min` takes the first.
    best = min(sets, key=lambda each: each.fit(wanted))
    config = best.config(wanted)
    if config is None:
        raise LookupError(f"no winner of {kernel!r} is known to be right for {key}: {_REASONS[best.about['serves']]}")
    if config in best.about.get("has_hook", ()) and not calls_hook:
        raise LookupError(f"this winner of {kernel!r} needs its pre_hook: call that yourself, and pass calls_hook=True")
    return config, any(isinstance(value, (Named, tuple)) for value in config.values())


def _for_this_device(kernel: str, sets: list[_Set], fields: dict[str, str]) -> list[_Set]:
    """The sets that the caller asks for, or else those of torch's current GPU, if torch is using one."""
    for name, text in fields.items():
        values = sorted({each.about[name] for each in sets})
        matching = [value for value in values if value == text] or [value for value in values if text in value]
        if not matching:
            raise KeyError(f"there are no winners of {kernel!r} for the {name} {text!r}, only for {values}")
        sets = [each for each in sets if each.about[name] in matching]
    if len({each.about["device"] for each in sets}) > 1:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        device = cuda.get_device_name() if cuda and cuda.is_initialized() else None
        if all(each.about["device"] != device for each in sets):
            device = sets[0].about["device"]
            warnings.warn(f"{kernel!r} uses its winners for {device!r}; pass device= to choose", stacklevel=4)
        sets = [each for each in sets if each.about["device"] == device]
    return sets


def _for_this_compiler(sets: list[_Set]) -> list[_Set]:
    """The sets of one compiler and timer. The Triton that is loaded comes first."""
    compiler = f"triton {getattr(sys.modules.get('triton'), '__version__', '')}"
    sets = [each for each in sets if each.about["compiler"] == compiler] or sets
    return [each for each in sets if all(each.about[name] == sets[0].about[name] for name in ("compiler", "timer"))]


@functools.cache
def _sets_of(kernel: str) -> list[_Set]:
    return list(map(_Set, WINNERS[kernel]))


class _Set:
    """The winners of one source of a kernel, on one device, with one compiler and timer."""

    def __init__(self, about: dict[str, Any]) -> None:
        self.about = about
        self._rows = [(_features(key, is_given=False), config) for key, config in about["winners"]]
        self._known = {feature for row, _ in self._rows for feature in row}
        entries = {name for key, _ in about["winners"] for name in key}
        dtypes = {name for name, kind in self._known if kind == "dtype"}
        self.names = {*entries, *dtypes, *(f"{name}.dtype" for name in dtypes), *(n.split("[")[0] for n in entries)}

    def fit(self, wanted: dict[Any, Any]) -> tuple[int, bool]:
        """How badly the best winner fits."""
        wanted = self._relevant(wanted)
        row, _ = _nearest(self._rows, wanted)
        return _mismatches(row, wanted), _distance(row, wanted) > 0

    def config(self, wanted: dict[Any, Any]) -> dict[str, Any] | None:
        """The config of the nearest winner that there is no reason to doubt for this key, if there is one."""
        serves, rejected = self.about.get("serves"), self.about.get("rejected", ())
        relevant = self._relevant(wanted)
        tuned = [config for row, config in self._rows if _is_tuned_for(row, relevant)]
        # If dtypes were left out, several keys may fit. A doubtful config must then be the winner of them all.
        if serves and tuned and all(config == tuned[0] for config in tuned):
            return dict(tuned[0])
        rows = [] if serves == "tuned keys" else [each for each in self._rows if each[1] not in rejected]
        if serves:
            fewest = min((_mismatches(row, relevant) for row, _ in rows), default=0)
            rows = [each for each in rows if _mismatches(each[0], relevant) == fewest and _covers(each[0], relevant)]
        return _nearest(rows, relevant)[1] if rows else None

    def _relevant(self, wanted: dict[Any, Any]) -> dict[Any, Any]:
        """The features that this set's keys have. Some keys hold the digest of a string in its place."""
        found = {feature: value for feature, value in wanted.items() if feature in self._known}
        for feature, value in found.items():
            if isinstance(value, str):
                digest = "str#" + hashlib.sha256(value.encode("utf-8", "surrogatepass")).hexdigest()[:16]
                found[feature] = digest if any(row.get(feature) == digest for row, _ in self._rows) else value
        return found


def _nearest(rows: list[Any], wanted: dict[Any, Any]) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The features and the config of the winner that fits best."""
    sizes = {feature: value for feature, value in wanted.items() if _is_size(value)}
    counts = [_mismatches(row, wanted) for row, _ in rows]
    fewest = min(counts)
    rows = [row for place, row in enumerate(rows) if counts[place] == fewest]
    # The sizes that the nearest key shares, such as a layer's widths, are kept. The others are rounded up.
    nearest = min(rows, key=lambda each: _distance(each[0], wanted, _ANY_DIFFERENCE))[0]
    shared = [feature for feature, size in sizes.items() if nearest.get(feature) == size]
    rows = [each for each in rows if all(each[0].get(feature) == sizes[feature] for feature in shared)]
    rounded = dict(wanted)
    for feature, size in sizes.items():
        tuned = [row[feature] for row, _ in rows if _is_size(row.get(feature))]
        rounded[feature] = min((each for each in tuned if each >= size), default=max(tuned, default=size))
    # Of ties, the last is the largest. The widest dtypes are safest: their config fits with narrower ones too.
    row, config = min(reversed(rows), key=lambda each: (_distance(each[0], rounded), -_bits(each[0])))
    return row, config


def _mismatches(row: dict[Any, Any], wanted: dict[Any, Any]) -> int:
    return sum(_differs(feature, value, row.get(feature)) for feature, value in wanted.items())


def _is_tuned_for(row: dict[Any, Any], wanted: dict[Any, Any]) -> bool:
    """Whether the key is the winner's own. Only dtypes, layouts and values that no key records may be left out."""
    for feature, stored in row.items():
        may_lack = feature[1] in ("dtype", "detail") or stored is None or stored in ("float", "address")
        if wanted.get(feature) != stored and not (may_lack and (feature not in wanted or _is_size(wanted[feature]))):
            return False
    # A tensor that the winner's call did not have makes another key.
    names = {name for name, _ in row}
    return all(name in names or value is None for (name, kind), value in wanted.items() if kind == "dtype")


def _covers(row: dict[Any, Any], wanted: dict[Any, Any]) -> bool:
    """Whether no size is larger than the winner's."""
    sizes = ((size, row.get(feature)) for feature, size in wanted.items() if type(size) is int)
    return all(size <= stored for size, stored in sizes if type(stored) is int)


def _features(key: dict[str, Any], *, is_given: bool) -> dict[Any, Any]:
    """A key's parts, by name and kind. A part of the kind "detail" matters no more than a doubling of a size."""
    found: dict[Any, Any] = {}
    for name, value in sorted(key.items(), key=lambda entry: entry[0].endswith(".dtype")):
        if name.endswith(".dtype"):
            found[name.removesuffix(".dtype"), "dtype"] = _dtype(value)
        else:
            _add(found, name, value, is_given)
    return found


def _add(found: dict[Any, Any], name: str, value: Any, is_given: bool) -> None:
    text = value if isinstance(value, str) else ""
    if tensor := _TENSOR.fullmatch(text):
        shape = tuple(map(int, re.findall(r"\d+", tensor[2])))
        _add(found, name, shape, is_given)
        found[name, "dtype"], found[name, "detail"] = _dtype(tensor[1]), (tensor[3] != "", tensor[4] != "")
    elif bucket := _TENSOR_BUCKET.fullmatch(text):
        found[name, "dtype"], found[name, "elements"] = _dtype(bucket[1]), int(bucket[2])
    elif bucket := _BUCKET.fullmatch(text):
        found[name, "value"], found[name, "detail"] = int(bucket[1]), bucket[2] is not None
    elif isinstance(value, tuple) or (text[:1], text[-1:]) == ("(", ")"):
        items = value if isinstance(value, tuple) else tuple_items(text)
        for place, item in enumerate(items):
            _add(found, f"{name}[{place}]", item, is_given)
        found[name, "length"] = str(len(items))
        if is_given and all(map(_is_size, items)):
            found[name, "elements"] = math.prod(items)
        elif dtypes := [dtype for place in range(len(items)) if (dtype := found.get((f"{name}[{place}]", "dtype")))]:
            found[name, "dtype"] = " ".join(dtypes)
    elif DIGEST.search(text):
        found[name, "value"], found[name, "detail"] = DIGEST.sub("", text), text
    else:
        found[name, "value"] = text.removeprefix("torch.") if text else value
        if is_given and type(value) is int:
            found[name, "detail"] = value % 16 == 0
        elif is_given and (text or value is None):
            found[name, "dtype"] = _dtype(value)


def tuple_items(text: str) -> list[Any]:
    """The items of a stored tuple. A comma inside brackets does not end one."""
    items, depth, start = [], 0, 1
    for place, character in enumerate(text):
        depth += (character in "([") - (character in ")]")
        if (character == "," and depth == 1) or (place == len(text) - 1 and place > start):
            items.append(text[start:place].strip())
            start = place + 1
    return list(map(_item, items))


def _item(text: str) -> Any:
    if re.fullmatch(r"-?\d{1,30}(\.\d+)?(e[+-]\d\d)?", text):
        return int(text) if text.lstrip("-").isdigit() else float(text)
    return {"True": True, "False": False, "None": None}.get(text, text)


def _dtype(value: Any) -> str | None:
    names = str(value).replace("torch.", "").split()
    return None if value is None else " ".join(_TORCH_NAMES.get(name, name) for name in names)


def _is_size(value: Any) -> bool:
    return type(value) in (int, float)


def _differs(feature: Any, wanted: Any, stored: Any) -> bool:
    """Some keys hold "float" or "address" in place of a number."""
    is_number = _is_size(wanted) and (_is_size(stored) or stored in ("float", "address"))
    return feature[1] != "detail" and not is_number and wanted != stored


def _distance(row: dict[Any, Any], wanted: dict[Any, Any], surcharge: float = 0.0) -> float:
    """The sum of the squared doublings between the sizes, with a surcharge for each size that differs."""
    total = 0.0
    for feature, value in wanted.items():
        stored = row.get(feature)
        if stored != value and feature[1] == "detail":
            total += stored is not None
        elif stored != value and _is_size(stored) and _is_size(value):
            total += surcharge + (_doublings(stored) - _doublings(value)) ** 2
    return total


def _doublings(size: Any) -> float:
    return math.copysign(math.log2(1 + abs(size)), -1 if size < 0 else 1)


def _bits(row: dict[Any, Any]) -> int:
    dtypes = " ".join(str(value) for (_, kind), value in row.items() if kind == "dtype")
    return sum(map(int, re.findall(r"(?:float|int|fp)(\d{1,3})", dtypes)))


def _resolved(value: Any) -> Any:
    """A dtype comes from the Triton or torch that the program has loaded. An unknown name stays a string."""
    if isinstance(value, tuple):
        return tuple(map(_resolved, value))
    if not isinstance(value, Named):
        return value
    name, language, torch = DIGEST.sub("", value), sys.modules.get("triton.language"), sys.modules.get("torch")
    if value in OBJECTS or name in OBJECTS:
        return OBJECTS[value if value in OBJECTS else name]
    if language and TRITON_DTYPE.fullmatch(name):
        return language.dtype(name)
    if torch and name.startswith("torch.") and isinstance(dtype := vars(torch).get(name[6:]), torch.dtype):
        return dtype
    return str(value)
