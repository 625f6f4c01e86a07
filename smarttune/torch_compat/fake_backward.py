"""A backward pass without autograd's engine, which needs the GPU's streams and refuses to run in a fork."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

Gradient: TypeAlias = torch.Tensor | None


def run_backward(
    outputs: Sequence[torch.Tensor | GradientEdge],
    gradients: Sequence[Gradient],
    keep_graph: bool,
    create_graph: bool,
    inputs: Sequence[torch.Tensor | GradientEdge] = (),
    *_: object,
    accumulate_grad: bool,
    **__: object,
) -> tuple[Gradient, ...]:
    """Stands in for the engine's `run_backward`. The nodes run in its order, but their hooks are left out."""
    roots = list(map(_edge_of, outputs))
    wanted = list(map(_edge_of, inputs))
    parents = _parents_of([edge.node for edge in roots])
    # Where only some gradients are asked for, just the nodes on the way to them run.
    ends = [edge.node for edge in wanted]
    needed = _above(ends, parents) | set(ends if accumulate_grad else ()) if wanted else set(parents)
    arrived: dict[Any, dict[int, torch.Tensor]] = defaultdict(dict)
    for edge, gradient in zip(roots, gradients, strict=True):
        _deliver(arrived, edge.node, edge.output_nr, gradient)
    waiting = {node: len(above) for node, above in parents.items()}
    ready = sorted(_in_line(node) for node, count in waiting.items() if not count)
    with torch.set_grad_enabled(create_graph):
        while ready:
            node = heapq.heappop(ready)[-1]
            for (child, number), result in _call(node, arrived[node]) if node in needed else ():
                _deliver(arrived, child, number, result)
            for child in _children_of(node):
                waiting[child] -= 1
                if not waiting[child]:
                    heapq.heappush(ready, _in_line(child))
    return tuple(arrived[edge.node].get(edge.output_nr) for edge in wanted)


def _edge_of(value: torch.Tensor | GradientEdge) -> GradientEdge:
    return value if isinstance(value, GradientEdge) else get_gradient_edge(value)


def _children_of(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _in_line(node: Any) -> tuple[int, int, Any]:
    """The node that was made last runs first."""
    return -node._sequence_nr(), id(node), node


def _parents_of(roots: list[Any]) -> dict[Any, list[Any]]:
    parents: dict[Any, list[Any]] = {root: [] for root in roots}
    nodes = list(parents)
    for node in nodes:
        for child in _children_of(node):
            if child not in parents:
                nodes.append(child)
            parents.setdefault(child, []).append(node)
    return parents


def _above(ends: list[Any], parents: dict[Any, list[Any]]) -> set[Any]:
    found: set[Any] = set()
    nodes = list(ends)
    for node in nodes:
        new = set(parents.get(node, ())) - found
        found |= new
        nodes += new
    return found


def _deliver(arrived: dict[Any, dict[int, torch.Tensor]], node: Any, number: int, gradient: Gradient) -> None:
    """Add a gradient to those of a node, with the shape and the dtype that the node expects."""
    if node is None or gradient is None:
        return
    expected = node._input_metadata[number]
    if list(gradient.shape) != list(expected.shape):
        gradient = gradient.sum_to_size(expected.shape)
    if gradient.dtype != expected.dtype:
        gradient = gradient.to(expected.dtype)
    known = arrived[node]
    known[number] = known[number] + gradient if number in known else gradient


def _call(node: Any, gradients: dict[int, torch.Tensor]) -> Iterable[tuple[tuple[Any, int], Gradient]]:
    """Run a node. Gives its results, each with the edge along which it goes."""
    expected = node._input_metadata
    given: list[Gradient] = [gradients.get(number) for number in range(len(expected))]
    if not isinstance(node, BackwardCFunction):
        return zip(node.next_functions, _as_tuple(node(*given)), strict=False)
    if not gradients:
        return ()
    if vars(node).get("fills_gradients", True):
        like = next(iter(gradients.values()))
        for number in range(len(given)):
            if given[number] is None:
                given[number] = like.new_zeros(expected[number].shape, dtype=expected[number].dtype)
    # `backward` gives a value for every argument, but only those that need a gradient lead to a node.
    results = itertools.compress(_as_tuple(node.apply(*given)), node.needs_input_grad)
    return zip((edge for edge in node.next_functions if edge[0] is not None), results, strict=False)


def _as_tuple(results: Any) -> tuple[Gradient, ...]:
    return results if isinstance(results, tuple) else (results,)


def replace_engine() -> None:
    """From now on this process's backward passes go through `run_backward`."""
    torch.autograd._engine_run_backward = run_backward
    FunctionCtx = torch.autograd.function.FunctionCtx
    FunctionCtx.set_materialize_grads = lambda node, value: setattr(node, "fills_gradients", value)
