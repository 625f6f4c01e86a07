"""Inputs that hide errors, such as the zeros of a server's warm-up, and the choice of random values to replace them.

Only floats and 8-bit integers are replaced, since wider integers may be indices or lengths.
"""

import functools
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from smarttune.bench.compare import float_kind
from smarttune.bench.launch import INTEGER_BYTES, item_bytes
from smarttune.bench.tensors import Layout, dtype_name, has_memory, named_tensors, span_bytes, storage_bytes, unwrap
from smarttune.core.backend import Glimpse

# A winner's doubt may end with this and the names of the inputs.
ON_BLANK_INPUTS = "its output was checked only on constant or uninitialised values of "
# An input is judged by so many of its first bytes. If those may repeat, all are compared, in pieces of the second size.
_SAMPLE_BYTES = 1 << 12
_PIECE_BYTES = 1 << 22
# Real data lies between this and its inverse, or is zero.
_TINY = 1e-18
# The size of the values that replace zeros. Long sums and products of these stay within float16.
_DEFAULT_SIZE = 0.25
# Random values lie between such a share of their size and their size. Some kernels give NaN for the first range.
_LOWEST_SHARES = (-1.0, 0.25)
# Random values repeat after so many. It is a prime, so no two tiles get the same.
_PERIOD = 65521
# So many blank tensors that a launch writes are tried, to find those that it updates in place.
_MAX_IN_PLACE = 8


class Input:
    """A tensor that a launch gets. Its values are looked at when they are first asked about."""

    def __init__(self, name: str, tensor: Any, region: int = 0) -> None:
        self.name = name
        self.tensor = unwrap(tensor)
        self.region = region
        self.dtype = dtype_name(tensor)
        self.is_float = float_kind(self.dtype) is not None
        self._item_bytes = INTEGER_BYTES.get(self.dtype) or item_bytes(self.dtype)
        self.count = span_bytes(self.tensor) // self._item_bytes

    @functools.cached_property
    def is_blank(self) -> bool:
        """Whether it is constant, repeats one row, or looks like uninitialised memory. A scalar is blank if it is 0."""
        if self.count == 1:
            return not _is_ordinary(self._head).any()
        sizes = np.abs(self._head)
        is_odd = np.isnan(sizes) | ((sizes > 0) & (sizes < _TINY))
        return bool(is_odd.any() and _is_ordinary(sizes).mean() < 0.5) or self._repeats()

    @property
    def has_size(self) -> bool:
        return bool(_is_ordinary(self._head).mean() >= 0.5)

    def random_bytes(self, lowest_share: float) -> torch.Tensor:
        """The bytes to repeat in its place. The values are as large as its own, and negative if those all are."""
        own = self._head[_is_ordinary(self._head)]
        size = math.copysign(np.abs(own).mean(), own.max()) if self.has_size else _DEFAULT_SIZE
        generator = np.random.default_rng([self.region, self.tensor.storage_offset()])
        values = generator.uniform(lowest_share, 1.0, min(self.count, _PERIOD))
        if not self.is_float:
            values = np.abs(values) if self.dtype == "uint8" else values
            size = 16
        return torch.from_numpy(values * size).to(getattr(torch, self.dtype)).view(torch.uint8)

    def bytes_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """The bytes from the first element to the last, of this input's tensor or of a copy."""
        start = tensor.storage_offset() * tensor.element_size()
        return storage_bytes(tensor)[start : start + self.count * self._item_bytes]

    @functools.cached_property
    def _head(self) -> NDArray[np.float64]:
        return _values(self.dtype, _to_host(self.bytes_in(self.tensor)[:_SAMPLE_BYTES]))

    def _repeats(self) -> bool:
        tensor = self.tensor
        content = self.bytes_in(self.tensor)
        has_rows = tensor.is_contiguous() and tensor.dim() > 1 and tensor.numel() >= 4 * tensor.shape[-1]
        width = tensor.element_size() * (tensor.shape[-1] if has_rows else 1)
        rows = content.view(-1, math.lcm(width, self._item_bytes))
        last = _values(self.dtype, _to_host(rows[-1, :_SAMPLE_BYTES]))
        if not np.array_equal(last, self._head[: len(last)], equal_nan=True):
            return False
        if len(content) <= _PIECE_BYTES:
            rows = rows.cpu()
        return all(bool((piece == rows[0]).all()) for piece in rows.split(max(_PIECE_BYTES // rows.shape[1], 1)))


def _to_host(content: torch.Tensor) -> bytes:
    """A tensor's bytes. NumPy gets a copy, since a tensor that it has seen can never be resized again."""
    return bytes(content.to("cpu", copy=True).numpy())


def _values(dtype: str, content: bytes) -> NDArray[np.float64]:
    if not content:
        return np.zeros(0)
    is_known = float_kind(dtype) is not None or dtype in INTEGER_BYTES
    found = torch.frombuffer(bytearray(content), dtype=getattr(torch, dtype) if is_known else torch.uint8)
    return np.asarray(found.double().numpy())


def _is_ordinary(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (np.abs(values) > _TINY) & (np.abs(values) < 1 / _TINY)


def is_informative(glimpse: Glimpse) -> bool:
    """Whether some output varies, or is a single number other than 0, so that an error is likely to show in it."""
    for values in (_values(*sample) for sample in glimpse.samples):
        is_ordinary = _is_ordinary(values)
        if is_ordinary.any() and (len(values) == 1 or len(np.unique(values[is_ordinary | (values == 0)])) > 1):
            return True
    return False


def is_all_zero(glimpse: Glimpse) -> bool:
    return not any(_is_ordinary(_values(*sample)).any() for sample in glimpse.samples)


def _share_not_finite(glimpse: Glimpse) -> float:
    found = (_values(*sample) for sample in glimpse.samples)
    return max((float(np.mean(~np.isfinite(values))) for values in found if len(values)), default=0.0)


def inputs_of(layout: Layout) -> list[Input]:
    views = ((name, view, index) for index, block in enumerate(layout.blocks) for name, view in block.views)
    return [Input(*each) for each in views if unwrap(each[1]).numel()]


def can_be_checked_better(doubt: str, arguments: Mapping[str, Any]) -> bool:
    """Whether a winner with this doubt was checked on blank inputs, and one of those has real values in this call.

    For such a doubt it reads the tensors, and so waits for the GPU.
    """
    names = doubt.partition(ON_BLANK_INPUTS)[2].split(", ")
    tensors = ((name, each) for name, each in named_tensors(arguments) if name in names)
    return any(has_memory(unwrap(each)) and not Input(name, each).is_blank for name, each in tensors)


@dataclass(frozen=True)
class Replacement:
    """The inputs that get random values, and where the range of those starts."""

    inputs: tuple[Input, ...]
    lowest_share: float

    @property
    def regions(self) -> set[int]:
        return {each.region for each in self.inputs}


# Yields each replacement to try, and is sent what a launch on it did, or None if that launch failed.
Trying = Generator[Replacement, Glimpse | None, tuple[Replacement | None, Glimpse]]


def choose_replacement(inputs: Sequence[Input], real: Glimpse) -> Trying:
    """The replacement on which errors show, or None, and what a launch on it did. `real` is of the call's own inputs.

    It replaces as little as it can, since a kernel may rely on what its inputs are like. For ordinary inputs it tries
    nothing.
    """
    data = [each for each in inputs if each.region in real.read and (each.is_float or each.dtype.endswith("int8"))]
    tensors = [each for each in data if each.count > 1 and each.dtype != "uint8"]
    blank = [each for each in tensors if each.region not in real.written and each.is_blank]
    best, seen = yield from _first_sound(blank, real)
    # A tensor that is updated in place needs values too. An accumulator must stay zero, and shows nothing by itself.
    written = (each for each in tensors if each.region in real.written and each.is_blank)
    in_place = []
    for each in [each for each in written if each.has_size or not is_informative(seen)][:_MAX_IN_PLACE]:
        found, glimpse = yield from _first_sound([*blank, each], real)
        if found is not None and is_informative(glimpse) and glimpse.samples != seen.samples:
            in_place.append(each)
    if in_place:
        best, seen = yield from _first_sound(blank + in_place, real)
    if not is_informative(seen):
        # The cause may be a scale of 0, or values that the kernel discards, as a ReLU does negative ones.
        others = [each for each in data if each.region not in real.written or not each.is_blank]
        found, glimpse = yield from _first_sound(others if len(others) > len(blank) else [], real)
        if found is not None and is_informative(glimpse):
            return found, glimpse
    return best, seen


def _first_sound(inputs: Sequence[Input], real: Glimpse) -> Trying:
    """The first range of values that causes no more NaN or infinity than the call's own inputs do."""
    if not inputs:
        return None, real
    is_real_informative = is_informative(real)
    usable = []
    allowed = _share_not_finite(real) if is_real_informative else 0.0
    for share in _LOWEST_SHARES:
        replacement = Replacement(tuple(inputs), share)
        glimpse = yield replacement
        if glimpse is not None:
            if _share_not_finite(glimpse) <= allowed:
                return replacement, glimpse
            usable.append((replacement, glimpse))
    # The NaN may be the fault of the one config that was launched.
    return usable[0] if usable and not is_real_informative else (None, real)
