"""The types to which a kernel rounds values on their way into each tensor, found from its IR.

Loading a bfloat16 and widening it is exact. Only an operation that computes in a type, or narrows to it, rounds.
"""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from smarttune.triton_compat.ttir import Operation, Program, ancestors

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
_OPAQUE = ("tt.call", "tt.int_to_ptr")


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
    if any(op.name.startswith(_OPAQUE) for op in program.operations):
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
