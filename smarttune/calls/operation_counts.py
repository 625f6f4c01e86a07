"""Counting the operations in a kernel's source, with the size of the tile that each works on.

This is an abstract interpretation. Constants are computed, so that only the branches that they select are counted, and
of any other value only the shape is followed. What it does not understand counts as a scalar, which costs accuracy and
nothing else.
"""

import ast
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import triton.language as tl
from triton import JITFunction

from smarttune.triton_compat.functions import as_compilable, is_jit, source_text
from smarttune.triton_compat.sources import used_names

# Helpers are followed to this depth, which ends a recursion.
MAX_DEPTH = 6
KINDS = ("elementwise", "memory", "reduction", "scan", "dot")
_KIND_OF = {
    **dict.fromkeys(("load", "store", "atomic_add", "atomic_max", "atomic_min"), "memory"),
    **dict.fromkeys(("sum", "max", "min", "argmax", "argmin", "reduce", "xor_sum"), "reduction"),
    **dict.fromkeys(("cumsum", "cumprod", "associative_scan", "sort", "flip", "softmax", "gather"), "scan"),
    **dict.fromkeys(("dot", "dot_scaled"), "dot"),
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cdiv": lambda a, b: -(-a // b),
    "next_power_of_2": lambda n: 1 << (n - 1).bit_length(),
    "constexpr": lambda value: value,
    "min": min,
    "max": max,
}


class Tile:
    """A value that is known only at run time, or a block pointer to one. A scalar has no dimensions."""

    def __init__(self, shape: Sequence[Any] = ()) -> None:
        self.shape = tuple(side if type(side) is int and side > 0 else 1 for side in shape)


class Operation(NamedTuple):
    """A kind of operation on so many elements. For a dot those are the multiplications."""

    kind: str
    elements: int
    is_in_loop: bool


SCALAR = Tile()


def count_operations(function: JITFunction, constants: Mapping[str, Any]) -> Counter[Operation]:
    """How often each operation occurs in the code that these constants select, with static loops unrolled."""
    counts: Counter[Operation] = Counter()
    _Interpreter(function, dict(constants), counts).run()
    return counts


@functools.lru_cache(maxsize=1024)
def _parse(source: str) -> ast.FunctionDef:
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def _shape(value: object) -> tuple[int, ...]:
    return value.shape if isinstance(value, Tile) else ()


def _broadcast(values: Sequence[object]) -> Tile:
    """Shapes that do not fit each other have been misunderstood, so only the largest of them counts."""
    shapes = [value.shape for value in values if isinstance(value, Tile) and value.shape]
    if len(shapes) < 2:
        return Tile(shapes[0]) if shapes else SCALAR
    sides = [{1, *side} for side in zip_longest(*map(reversed, shapes), fillvalue=1)]
    return Tile(max(shapes, key=math.prod) if any(len(side) > 2 for side in sides) else list(map(max, sides))[::-1])


def _constant(function: Callable[..., Any] | None, values: Sequence[object]) -> Any:
    """The function's result, if all the values are whole numbers, strings or None, and it accepts them."""
    if function is None or not all(isinstance(value, int | str | None) for value in values):
        return SCALAR
    try:
        return function(*values)
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        return SCALAR


class _Interpreter(ast.NodeVisitor):
    """One call of a jit function. Visiting an expression gives its value."""

    def __init__(self, function: JITFunction, arguments: dict[str, Any], counts: Counter[Operation]) -> None:
        self._definition = _parse(source_text(function))
        self._names = used_names(as_compilable(function)) | arguments
        self._counts = counts
        self._returned: Any = SCALAR
        self.depth = 0
        self.copies = 1
        self.is_in_loop = False

    def run(self) -> Any:
        self._visit_all(self._definition.body)
        return self._returned

    def generic_visit(self, node: ast.AST) -> Any:
        return _broadcast(self._visit_all(list(ast.iter_child_nodes(node))))

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        value = self._names.get(node.id, SCALAR)
        return value.value if isinstance(value, tl.constexpr) else value

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        shape = _shape(self.visit(node.value))
        return {"shape": shape, "T": Tile(shape[::-1])}.get(node.attr, SCALAR)

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> Any:
        return tuple(self._visit_all(node.elts))

    visit_List = visit_Tuple

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        value = self.visit(node.value)
        index = self.visit(node.slice)
        if isinstance(value, tuple):
            return value[index] if type(index) is int and -len(value) <= index < len(value) else SCALAR
        sides = iter(_shape(value))
        return Tile([1 if each is None else next(sides, 1) for each in (index if type(index) is tuple else [index])])

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self._operate(node.op, self._visit_all([node.left, node.right]))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self._operate(node.op, [self.visit(node.operand)])

    def visit_Compare(self, node: ast.Compare) -> Any:
        left, right = self._visit_all([node.left, node.comparators[0]])
        if isinstance(node.ops[0], ast.Is | ast.IsNot):
            return (left is right) == isinstance(node.ops[0], ast.Is)
        return self._operate(node.ops[0], [left, right])

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        values = self._visit_all(node.values)
        decisive = isinstance(node.op, ast.Or)
        if any(isinstance(value, int | None) and bool(value) is decisive for value in values):
            return decisive
        return _broadcast(values) if any(isinstance(value, Tile) for value in values) else not decisive

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        test = self.visit(node.test)
        if isinstance(test, int | None):
            return self.visit(node.body if test else node.orelse)
        return _broadcast(self._visit_all([node.body, node.orelse]))

    def visit_If(self, node: ast.If) -> None:
        test = self.visit(node.test)
        self._visit_all(
            (node.body if test else node.orelse) if isinstance(test, int | None) else node.body + node.orelse
        )

    def visit_For(self, node: ast.For) -> None:
        copies: Any = SCALAR
        if isinstance(node.iter, ast.Call) and getattr(node.iter.func, "attr", "") == "static_range":
            copies = _constant(lambda *bounds: len(range(*bounds)), self._visit_all(node.iter.args))
        self._assign(node.target, SCALAR)
        self._visit_loop(node.body, None if copies is SCALAR else copies)

    def visit_While(self, node: ast.While) -> None:
        self._visit_loop(node.body, None)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._assign(node.target, self.visit(node.value) if node.value else SCALAR)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node.target, self._operate(node.op, self._visit_all([node.target, node.value])))

    def visit_Return(self, node: ast.Return) -> None:
        self._returned = self.visit(node.value) if node.value else None

    def visit_Call(self, node: ast.Call) -> Any:
        args = self._visit_all(node.args)
        keywords = {keyword.arg or "": self.visit(keyword.value) for keyword in node.keywords}
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if isinstance(node.func, ast.Name) and is_jit(helper := self._names.get(name)):
            return self._call_helper(helper, args, keywords)
        if isinstance(node.func, ast.Attribute) and _shape(owner := self.visit(node.func.value)):
            args = [owner, *args]
        if (value := _constant(_FUNCTIONS.get(name), args)) is not SCALAR:
            return value
        return self._call_builtin(name, [*args, *keywords.values()], keywords)

    def _call_helper(self, helper: JITFunction, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if self.depth >= MAX_DEPTH:
            return SCALAR
        names = [each.arg for each in _parse(source_text(helper)).args.args]
        inner = _Interpreter(helper, dict(zip(names, args, strict=False)) | keywords, self._counts)
        inner.depth = self.depth + 1
        inner.copies = self.copies
        inner.is_in_loop = self.is_in_loop
        return inner.run()

    def _call_builtin(self, name: str, values: Sequence[Any], keywords: Mapping[str, Any]) -> Tile:
        first, second = [*values, None, None][:2]
        shape = _shape(first)
        kind = _KIND_OF.get(name, "elementwise")
        if name == "arange":
            return Tile([_constant(operator.sub, [second, first])])
        if name in ("make_block_ptr", "make_tensor_descriptor", "zeros", "full", "reshape", "broadcast_to"):
            place = {"make_block_ptr": 4, "make_tensor_descriptor": 3, "zeros": 0, "full": 0}.get(name, 1)
            sides = keywords.get("block_shape") or [*values[place:], ()][0]
            return Tile(sides if isinstance(sides, tuple) else values[place:])
        if name in ("trans", "permute"):
            order = second if isinstance(second, tuple) else values[1:]
            is_order = len(order) == len(shape) and set(order) == set(range(len(shape)))
            return Tile([shape[at] for at in order] if is_order else shape[::-1])
        if name == "split":
            return Tile(shape[:-1])
        if name == "expand_dims" and type(second) is int:
            place = second % (len(shape) + 1)
            return Tile([*shape[:place], 1, *shape[place:]])
        if kind == "dot":
            self._count(kind, (*shape, *_shape(second)[-1:]))
            return Tile((*shape[:-1], *_shape(second)[-1:]))
        result = _broadcast(values)
        self._count(kind, result.shape)
        if kind == "reduction":
            axis = keywords.get("axis", second)
            kept = [side for at, side in enumerate(shape) if type(axis) is int and at != axis % len(shape)]
            return Tile(kept)
        return result

    def _operate(self, operation: ast.AST, values: Sequence[Any]) -> Any:
        if not any(isinstance(value, Tile) for value in values):
            return _constant(_OPERATORS.get(type(operation)), values)
        result = _broadcast(values)
        self._count("elementwise", result.shape)
        return result

    def _visit_loop(self, body: Sequence[ast.stmt], copies: int | None) -> None:
        """A static loop is unrolled into so many `copies`."""
        outside = self.copies, self.is_in_loop
        self.copies *= 1 if copies is None else copies
        self.is_in_loop |= copies is None
        self._visit_all(body)
        self.copies, self.is_in_loop = outside

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = value
        elif isinstance(target, ast.Tuple):
            values = value if isinstance(value, tuple) else [value] * len(target.elts)
            for each, item in zip(target.elts, values, strict=False):
                self._assign(each, item)

    def _count(self, kind: str, shape: Sequence[int]) -> None:
        self._counts[Operation(kind, math.prod(shape), self.is_in_loop)] += self.copies

    def _visit_all(self, nodes: Sequence[ast.AST]) -> list[Any]:
        return [self.visit(node) for node in nodes]
