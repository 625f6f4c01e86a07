"""Which tensors a kernel may read and write, found from its IR. When in doubt, it may do both."""

import re
from collections import defaultdict

from smarttune.core.backend import Access
from smarttune.triton_compat.ttir import Operation, Program, ancestors

_READS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_WRITES = {"tt.store", "tt.descriptor_store", "tt.descriptor_scatter"}
# Inline PTX and external functions can use an integer as an address.
_OPAQUE = {"tt.elementwise_inline_asm", "tt.extern_elementwise"}
_PASSES_ON = {
    *("arith.select", "tt.addptr", "tt.advance", "tt.bitcast", "tt.make_tensor_descriptor", "tt.make_tensor_ptr"),
    *("tt.broadcast", "tt.cat", "tt.expand_dims", "tt.join", "tt.reshape", "tt.splat", "tt.split", "tt.trans"),
    "tt.unsplat",
}


def find_access(program: Program | None) -> Access | None:
    """What the kernel may do with each tensor, or None if it may touch any memory."""
    if program is None:
        return None
    sources: dict[int, set[int]] = defaultdict(set)
    read: set[int] = set()
    written: set[int] = set()
    for op in program.operations:
        carried = program.carried_by(op)
        if carried is not None:
            for source, target in carried:
                sources[target].add(source)
        elif op.name in _PASSES_ON:
            for result in op.results:
                sources[result].update(op.operands)
        elif _makes_addresses(program, op):
            return None
        else:
            if op.name not in _WRITES:
                read.update(op.operands)
            if op.name not in _READS:
                written.update(op.operands)
    read = ancestors(read, sources.__getitem__)
    written = ancestors(written, sources.__getitem__)
    return Access(tuple(each in read for each in program.tensors), tuple(each in written for each in program.tensors))


def _makes_addresses(program: Program, op: Operation) -> bool:
    """Whether the operation can reach memory that no pointer argument leads to."""
    if op.name in _OPAQUE:
        return any(re.search(r"(^|x)i64\b", program.types[operand]) for operand in op.operands)
    return op.name in ("tt.int_to_ptr", "tt.load") and any(map(program.is_pointer, op.results))
