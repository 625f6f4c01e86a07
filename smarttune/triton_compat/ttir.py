"""A kernel's Triton IR as plain data, and what that says: which tensors it reads and writes, and how it rounds.

Loading a bfloat16 and widening it is exact. Only an operation that computes in a type, or narrows to it, rounds.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton._C.libtriton import ir
from triton.compiler import make_backend

from smarttune.core.backend import Access
from smarttune.triton_compat.targets import Target

_READS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_WRITES = {"tt.store", "tt.descriptor_store", "tt.descriptor_scatter"}
# Inline PTX and external functions can use an integer as an address.
_OPAQUE = {"tt.elementwise_inline_asm", "tt.extern_elementwise"}
_PASSES_ON = {
    *("arith.select", "tt.addptr", "tt.advance", "tt.bitcast", "tt.make_tensor_descriptor", "tt.make_tensor_ptr"),
    *("tt.broadcast", "tt.cat", "tt.expand_dims", "tt.join", "tt.reshape", "tt.splat", "tt.split", "tt.trans"),
    "tt.unsplat",
}
_TYPES = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16", "i8": "int8"}
_ELEMENT = re.compile(r"(?:tensor<(?:\d+x)*)?([!\w.]+)")
# These operations move or select values, and change none.
_EXACT = {
    *("tt.load", "tt.descriptor_load", "tt.descriptor_gather", "tt.gather", "tt.bitcast", "arith.bitcast"),
    *("tt.broadcast", "tt.cat", "tt.expand_dims", "tt.join", "tt.reshape", "tt.splat", "tt.split", "tt.trans"),
    *("tt.unsplat", "tt.reduce", "tt.scan", "scf.for", "scf.if", "scf.while", "ub.poison", "arith.constant"),
    *("arith.extf", "arith.select", "arith.negf", "math.absf", "arith.sitofp", "arith.uitofp", "tt.clampf"),
    *("arith.maxnumf", "arith.minnumf", "arith.maximumf", "arith.minimumf"),
}
_STORES = ("tt.store", "tt.atomic_", "tt.descriptor_store", "tt.descriptor_scatter", "tt.descriptor_reduce")
# Values are not followed through these.
_UNFOLLOWED = ("tt.call", "tt.int_to_ptr")


@dataclass(frozen=True)
class Operation:
    """One operation, with its values and regions as ids."""

    name: str
    operands: list[int]
    results: list[int]
    region: int
    inner_regions: list[int]


class Program:
    """The operations and the values in a TTIR file. A vendor's own operations can be read only with its `target`."""

    def __init__(self, path: str, target: Target | None = None) -> None:
        self.operations: list[Operation] = []
        # Each value's type, as text.
        self.types: dict[int, str] = {}
        # By region, the arguments of its first block.
        self.arguments: dict[int, list[int]] = {}
        # The arguments of the blocks that an early return makes, which branches jump to.
        self.jumped_to: set[int] = set()
        self._blocks: set[int] = set()
        context = ir.context()
        ir.load_dialects(context)
        if target is not None:
            make_backend(target.for_triton()).load_dialects(context)
        module = ir.parse_mlir_module(path, context)
        module.walk(self._read)
        entry = module.get_function(module.get_entry_func_name())
        # The kernel's parameters that are pointers or descriptors, in order.
        self.tensors = list(filter(self.is_pointer, self._values(entry.args, entry.get_num_args())))
        # By region, the operation that it is in.
        self.owners = {region: op for op in self.operations for region in op.inner_regions}

    def is_pointer(self, value: int) -> bool:
        return "!tt." in self.types[value]

    def carried_by(self, op: Operation) -> list[tuple[int, int]] | None:
        """For a loop, or the end of a loop or a branch: each value that it passes on, and what that becomes."""
        if op.name == "scf.for":
            carried = self.arguments[op.inner_regions[0]][1:]
            return [*zip(op.operands[3:], carried, strict=True), *zip(carried, op.results, strict=True)]
        owner = self.owners.get(op.region)
        if op.name == "scf.yield" and owner is not None and owner.name in ("scf.for", "scf.if"):
            targets = self.arguments[op.region][1:] if owner.name == "scf.for" else owner.results
            return list(zip(op.operands, targets, strict=True))
        return None

    def _read(self, op: ir.operation) -> None:
        block = op.get_block()
        if block is None:
            return
        region = block.get_parent().id()
        if block.id() not in self._blocks:
            self._blocks.add(block.id())
            arguments = self._values(block.get_argument, block.get_num_arguments())
            if region in self.arguments:
                self.jumped_to.update(arguments)
            else:
                self.arguments[region] = arguments
        operands = [op.get_operand(index).id() for index in range(op.get_num_operands())]
        results = self._values(op.get_result, op.get_num_results())
        regions = [op.get_region(index).id() for index in range(op.get_num_regions())]
        self.operations.append(Operation(op.get_name(), operands, results, region, regions))

    def _values(self, get: Callable[[int], Any], count: int) -> list[int]:
        types = {value.id(): str(value.get_type()) for value in map(get, range(count))}
        self.types |= types
        return list(types)


def ancestors(values: Iterable[int], sources_of: Callable[[int], Iterable[int]]) -> set[int]:
    """The values, and all that they are computed from."""
    found = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += sources_of(value)
    return found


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


@dataclass(frozen=True)
class Flow:
    """How the values come about that a kernel stores into one tensor."""

    # The types that they are rounded to, on the way and at the end.
    types: frozenset[str]
    # The tensors that they are computed from, by their place among the kernel's tensors.
    sources: frozenset[int]


@functools.lru_cache(maxsize=256)
def find_flows(path: str) -> tuple[Flow, ...] | None:
    """The flow into each tensor of the kernel in this TTIR file, or None if its values cannot be followed."""
    try:
        program = Program(path)
        text = Path(path).read_text()
    except (OSError, RuntimeError):
        return None  # The cache was cleared, or the IR has a vendor's own operations.
    if any(op.name.startswith(_UNFOLLOWED) for op in program.operations):
        return None
    return tuple(map(_Graph(program, text).flow_into, program.tensors))


class _Graph:
    """A kernel's values, each with those that it is computed from. A tensor is computed from what is stored in it."""

    def __init__(self, program: Program, text: str) -> None:
        self._program = program
        self._types = program.types
        # The bindings do not show a product's precision, so one that is reduced counts for all in the kernel.
        reduced = set(re.findall(r"inputPrecision = (tf32|bf16x3)\b", text))
        self._float32_products = "float32"
        if reduced:
            self._float32_products = "bfloat16" if "bf16x3" in reduced else "float16"
        self._makers = {result: op for op in program.operations for result in op.results}
        self._sources: dict[int, set[int]] = defaultdict(set)
        self._stored: dict[int, set[int]] = defaultdict(set)
        for op in program.operations:
            for source, target in self._edges(op):
                self._sources[target].add(source)
        for op in program.operations:
            if op.name.startswith(_STORES):
                for pointer in ancestors(filter(program.is_pointer, op.operands[:1]), self._pointers_behind):
                    self._stored[pointer].update(op.operands[1:], op.results)
        self._rounded_to = {value: self._roundings(value) for value in self._types}

    def flow_into(self, tensor: int) -> Flow:
        values = ancestors([tensor], self._values_behind)
        types = frozenset(name for value in values for name in self._rounded_to[value])
        sources = (place for place, each in enumerate(self._program.tensors) if each in values and each != tensor)
        return Flow(types, frozenset(sources))

    def _edges(self, op: Operation) -> list[tuple[int, int]]:
        """Pairs of a value and one that depends on it. Only a loop or a branch keeps its values apart."""
        program = self._program
        carried = program.carried_by(op)
        if carried is not None:
            return carried
        if op.name.startswith("cf."):
            return [(operand, target) for operand in op.operands for target in program.jumped_to]
        whole = program.owners.get(op.region, op) if op.name.endswith((".yield", ".return", ".condition")) else op
        inner = [value for region in whole.inner_regions for value in program.arguments.get(region, ())]
        return [(operand, target) for operand in op.operands for target in (*whole.results, *inner)]

    def _values_behind(self, value: int) -> set[int]:
        return self._sources[value] | self._stored[value]

    def _pointers_behind(self, value: int) -> list[int]:
        return list(filter(self._program.is_pointer, self._sources[value]))

    def _roundings(self, value: int) -> set[str]:
        op = self._makers.get(value)
        own = self._dtype(value)
        if op is None or op.name in _EXACT or not own:
            return set()
        given = {self._dtype(operand) for operand in op.operands} - {""}
        if op.name.startswith("tt.dot"):
            return {own, self._product_type(self._dtype(op.operands[0]))}
        if own == "int8":
            # A float may be rounded to a wider integer first.
            wide = self._makers.get(op.operands[0]) if op.name == "arith.trunci" else None
            if wide is not None:
                given |= {self._dtype(operand) for operand in wide.operands} - {""}
            return {own} if given - {own} else set()
        is_widening = op.name == "tt.fp_to_fp" and all(each.startswith("float8") for each in given)
        return set() if is_widening or (own.endswith("16") and self._is_fixed_scalar(value)) else {own}

    def _product_type(self, factor: str) -> str:
        """The precision of a product. Tensor cores truncate as they add, and for fp8 keep only about 13 bits."""
        types = {"float64": "float64", "float32": self._float32_products, "float16": "float16", "bfloat16": "float16"}
        return types.get(factor, "bfloat16")

    def _is_fixed_scalar(self, value: int) -> bool:
        """Whether it is computed from scalars alone, outside any accumulation. Every config rounds it alike."""
        if self._types[value].startswith("tensor"):
            return False
        earlier = ancestors(self._sources[value], self._values_behind)
        return value not in earlier and not any(self._types[each].startswith("tensor") for each in earlier)

    def _dtype(self, value: int) -> str:
        return _element_type(self._types[value])


@functools.cache
def _element_type(kind: str) -> str:
    """The dtype of an IR type's elements, if a float can be rounded to it."""
    element = (_ELEMENT.findall(kind) or [""])[0]
    if element.startswith("f8"):
        return "float8_e5m2" if "E5M2" in element else "float8_e4m3fn"
    return _TYPES.get(element, "")
