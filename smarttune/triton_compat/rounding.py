"""The types to which a kernel rounds values on their way into each tensor, found from its IR.

Loading a bfloat16 and widening it is exact. Only an operation that computes in a type, or narrows to it, rounds.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from triton._C.libtriton import ir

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


@dataclass(frozen=True)
class _Operation:
    """One TTIR operation, with its values and regions as ids."""

    name: str
    operands: list[int]
    results: list[int]
    region: int
    inner_regions: list[int]


@functools.lru_cache(maxsize=256)
def find_flows(path: str) -> tuple[Flow, ...] | None:
    """The flow into each tensor of the kernel in this TTIR file, or None if its values cannot be followed."""
    try:
        graph = _Graph(Path(path))
    except (OSError, RuntimeError):
        return None  # The cache was cleared, or the IR has a vendor's own operations.
    if any(operation.name.startswith(_OPAQUE) for operation in graph.operations):
        return None
    return tuple(map(graph.flow_into, graph.tensors))


class _Graph:
    """A kernel's values, each with those that it is computed from. A tensor is computed from what is stored in it."""

    def __init__(self, path: Path) -> None:
        self.operations: list[_Operation] = []
        self._types: dict[int, str] = {}
        self._blocks: set[int] = set()
        self._arguments: dict[int, list[int]] = {}
        # The arguments of the blocks that an early return makes, which branches jump to.
        self._jumped_to: set[int] = set()
        self._sources: dict[int, set[int]] = defaultdict(set)
        self._stored: dict[int, set[int]] = defaultdict(set)
        context = ir.context()
        ir.load_dialects(context)
        module = ir.parse_mlir_module(str(path), context)
        module.walk(self._read)
        entry = module.get_function(module.get_entry_func_name())
        self.tensors = list(filter(self._is_pointer, self._ids(map(entry.args, range(entry.get_num_args())))))
        # The bindings do not show a product's precision, so one that is reduced counts for all in the kernel.
        reduced = set(re.findall(r"inputPrecision = (tf32|bf16x3)\b", path.read_text()))
        self._float32_products = "bfloat16" if "bf16x3" in reduced else "float16" if reduced else "float32"
        self._owners = {region: each for each in self.operations for region in each.inner_regions}
        self._makers = {result: each for each in self.operations for result in each.results}
        for operation in self.operations:
            self._connect(operation)
        for store in (each for each in self.operations if each.name.startswith(_STORES)):
            for tensor in self._ancestors(store.operands[:1], only_pointers=True):
                self._stored[tensor].update(store.operands[1:], store.results)
        self._rounded_to = {value: self._roundings(value) for value in self._types}

    def flow_into(self, tensor: int) -> Flow:
        values = self._ancestors([tensor])
        types = frozenset(name for value in values for name in self._rounded_to[value])
        return Flow(types, frozenset(at for at, each in enumerate(self.tensors) if each in values and each != tensor))

    def _read(self, op: ir.operation) -> None:
        block = op.get_block()
        if block is None:
            return
        region = block.get_parent().id()
        if block.id() not in self._blocks:
            self._blocks.add(block.id())
            arguments = self._ids(map(block.get_argument, range(block.get_num_arguments())))
            if self._arguments.setdefault(region, arguments) is not arguments:
                self._jumped_to.update(arguments)
        operands = [op.get_operand(index).id() for index in range(op.get_num_operands())]
        results = self._ids(map(op.get_result, range(op.get_num_results())))
        regions = [op.get_region(index).id() for index in range(op.get_num_regions())]
        self.operations.append(_Operation(op.get_name(), operands, results, region, regions))

    def _ids(self, values: Iterable[ir.value]) -> list[int]:
        types = {value.id(): str(value.get_type()) for value in values}
        self._types |= types
        return list(types)

    def _connect(self, op: _Operation) -> None:
        """A loop or a branch keeps its values apart. In any other operation, each value may depend on all."""
        owner = self._owners.get(op.region)
        if op.name == "scf.for":
            carried = self._arguments[op.inner_regions[0]][1:]
            pairs = [*zip(op.operands[3:], carried, strict=True), *zip(carried, op.results, strict=True)]
        elif op.name == "scf.yield" and owner is not None and owner.name in ("scf.for", "scf.if"):
            targets = self._arguments[op.region][1:] if owner.name == "scf.for" else owner.results
            pairs = list(zip(op.operands, targets, strict=True))
        elif op.name.startswith("cf."):
            pairs = [(operand, target) for operand in op.operands for target in self._jumped_to]
        else:
            whole = owner if owner is not None and op.name.endswith((".yield", ".return", ".condition")) else op
            inner = [value for region in whole.inner_regions for value in self._arguments.get(region, ())]
            pairs = [(operand, target) for operand in op.operands for target in (*whole.results, *inner)]
        for source, target in pairs:
            self._sources[target].add(source)

    def _ancestors(self, values: Iterable[int], *, only_pointers: bool = False) -> set[int]:
        found = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in found and (not only_pointers or self._is_pointer(value)):
                found.add(value)
                pending += self._sources[value] | (set() if only_pointers else self._stored[value])
        return found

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
        ancestors = self._ancestors(self._sources[value])
        return value not in ancestors and not any(self._types[each].startswith("tensor") for each in ancestors)

    def _is_pointer(self, value: int) -> bool:
        return "!tt." in self._types[value]

    def _dtype(self, value: int) -> str:
        return _element_type(self._types[value])


@functools.cache
def _element_type(kind: str) -> str:
    """The dtype of an IR type's elements, if a float can be rounded to it."""
    element = (_ELEMENT.findall(kind) or [""])[0]
    if element.startswith("f8"):
        return "float8_e5m2" if "E5M2" in element else "float8_e4m3fn"
    return _TYPES.get(element, "")
