"""The types to which a launch has rounded the values of each output. They set that output's tolerance.

They are worked out only when two outputs differ by more than their own dtype allows.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

from smarttune.core.backend import Binary
from smarttune.triton_compat.ttir import find_flows

# Stands for whatever code that could not be followed may have rounded to.
UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class Found:
    """Memory that nothing was seen to write: an argument, or the result of code that could not be followed."""

    address: int
    dtype: str


@dataclass(frozen=True, eq=False)
class Computed:
    """The result of one operation. `explain` gives the types that it rounds to, and what it has read."""

    explain: Callable[[], tuple[Collection[str], Iterable["Origin"]]]


Origin = Found | Computed


class Roundings:
    """A record of what one launch, or one call of a function, has computed from what."""

    def __init__(self) -> None:
        # By the identity of a piece of memory: an address in it, and its latest origin.
        self._latest: dict[Hashable, tuple[int, Origin]] = {}
        # What the host has read. Any later result may depend on it.
        self.read_by_host: list[Origin] = []

    def origin_of(self, memory: Hashable) -> Origin | None:
        return self._latest[memory][1] if memory in self._latest else None

    def note(self, memory: Hashable, address: int, origin: Origin) -> None:
        self._latest[memory] = address, origin

    def note_kernel(self, binary: Binary, tensors: Sequence[tuple[Hashable, Found]]) -> None:
        """Note what a launch writes. `tensors` has the memory of each tensor that the kernel gets, in order."""
        before = [self.origin_of(memory) or found for memory, found in tensors]
        writes = binary.access.writes if binary.access and len(binary.access.writes) == len(tensors) else None
        for place, (memory, found) in enumerate(tensors):
            if writes is None or writes[place]:
                explain = functools.partial(_stored_by, binary, place, before, self.origin_of(memory))
                self.note(memory, found.address, Computed(explain))

    def types_in(self, is_inside: Callable[[int], bool], is_argument: Callable[[int], bool]) -> set[str]:
        """The types that the values were rounded to, in all memory whose address `is_inside`."""
        pending = [origin for address, origin in self._latest.values() if is_inside(address)]
        types = set() if pending else {UNKNOWN}
        seen = set()
        pending += self.read_by_host
        while pending:
            origin = pending.pop()
            if origin in seen:
                continue
            seen.add(origin)
            if isinstance(origin, Computed):
                own, sources = origin.explain()
                types.update(own)
                pending += sources
            elif ("float" in origin.dtype or origin.dtype == "int8") and not is_argument(origin.address):
                types |= {UNKNOWN, origin.dtype}
        return types


def _stored_by(
    binary: Binary, place: int, tensors: Sequence[Origin], earlier: Origin | None
) -> tuple[Collection[str], list[Origin]]:
    path = next((path for path in binary.files.values() if path.endswith(".ttir")), None)
    flows = find_flows(path) if path and binary.access else None
    if flows is None or len(flows) != len(tensors):
        return {UNKNOWN}, list(tensors)
    return flows[place].types, [*(tensors[at] for at in flows[place].sources), *filter(None, [earlier])]
