"""Which tensors a kernel may read and write, found from its IR. When in doubt, it may do both."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from smarttune.core.backend import Access

# A value's id if it is a pointer or a descriptor, else None.
Value = int | None

_READS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_WRITES = {"tt.store", "tt.descriptor_store", "tt.descriptor_scatter"}
# Inline PTX and external functions can use an integer as an address.
_OPAQUE = {"tt.elementwise_inline_asm", "tt.extern_elementwise"}
_PASSES_ON = {
    *("arith.select", "tt.addptr", "tt.advance", "tt.bitcast", "tt.make_tensor_descriptor", "tt.make_tensor_ptr"),
    *("tt.broadcast", "tt.cat", "tt.expand_dims", "tt.join", "tt.reshape", "tt.splat", "tt.split", "tt.trans"),
    "tt.unsplat",
}


@dataclass(frozen=True)
class Operation:
    """One TTIR operation, reduced to the pointers that it takes and returns."""

    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    region: int
    inner_regions: tuple[int, ...]
    # Whether some operand is a 64-bit integer, which may be an address.
    takes_words: bool = False


@dataclass(frozen=True)
class Program:
    """A kernel's TTIR, reduced to how pointers flow through it."""

    parameters: tuple[int, ...]
    operations: tuple[Operation, ...]
    region_arguments: Mapping[int, tuple[Value, ...]]


def find_access(program: Program | None) -> Access | None:
    """None if any tensor may be touched, as when the kernel makes pointers from integers."""
    if program is None:
        return None
    sources: dict[Value, set[Value]] = defaultdict(set)
    read: set[Value] = set()
    written: set[Value] = set()
    owners = {region: op for op in program.operations for region in op.inner_regions}

    def flow(origins: Iterable[Value], targets: Iterable[Value]) -> None:
        for origin, target in zip(origins, targets, strict=True):
            sources[target].add(origin)

    for op in program.operations:
        owner = owners.get(op.region)
        if op.name in _PASSES_ON:
            for result in op.results:
                sources[result].update(op.operands)
        elif op.name == "scf.for":
            carried = program.region_arguments[op.inner_regions[0]][1:]
            flow(op.operands[3:], carried)
            flow(carried, op.results)
        elif op.name == "scf.yield" and owner is not None and owner.name in ("scf.for", "scf.if"):
            flow(op.operands, program.region_arguments[op.region][1:] if owner.name == "scf.for" else owner.results)
        elif (op.name in ("tt.int_to_ptr", "tt.load") and any(op.results)) or (op.name in _OPAQUE and op.takes_words):
            return None
        else:
            if op.name not in _WRITES:
                read.update(op.operands)
            if op.name not in _READS:
                written.update(op.operands)
    read = _with_sources(read, sources)
    written = _with_sources(written, sources)
    return Access(tuple(p in read for p in program.parameters), tuple(p in written for p in program.parameters))


def _with_sources(values: set[Value], sources: Mapping[Value, set[Value]]) -> set[Value]:
    found: set[Value] = {None}
    frontier = values - found
    while frontier:
        found |= frontier
        frontier = {source for value in frontier for source in sources.get(value, ())} - found
    return found
