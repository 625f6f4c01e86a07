"""A kernel's Triton IR as plain data, for the analyses of what it reads, writes and rounds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from triton._C.libtriton import ir
from triton.compiler import make_backend

from smarttune.triton_compat.targets import Target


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
