"""A user's function with its arguments, ready to be called, and the results of a call."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from smarttune.bench.tensors import has_memory
from smarttune.bench.watching import is_wrapper
from smarttune.core.config import Config
from smarttune.tunables.function_variables import Overlay
from smarttune.tunables.reachable import Reached, reachable, with_tensors


@dataclass(frozen=True)
class Instance:
    """A function with arguments on the copies. Each trial gets a new one, without what other configs have cached."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The names of `args`.
    names: Sequence[str]
    tensors: Mapping[str, torch.Tensor]
    # The trial's own values for variables that it shares with its process.
    overlay: Overlay = field(default_factory=Overlay)
    # In the caller's process: the tensors in objects, which a call must not leave replaced.
    captured: Sequence[Reached] = ()
    # Whether the function can reach a tensor that wraps others, such as a `DTensor`.
    has_wrappers: bool = True

    def find_wrappers(self) -> dict[str, torch.Tensor]:
        holders = [*zip(self.names, self.args, strict=True), *self.kwargs.items(), ("self", self.function)]
        found = (each for name, value in holders for each in reachable(value, name))
        return {each.name: each.value for each in found if is_wrapper(type(each.value))}

    @functools.cached_property
    def _leaves(self) -> dict[str, torch.Tensor]:
        """The tensors in which a backward pass may leave gradients. A wrapper has its own."""
        wrappers = self.find_wrappers() if self.has_wrappers else {}
        return {name: tensor for name, tensor in {**wrappers, **self.tensors}.items() if tensor.is_leaf}

    def call(self, config: Config, watching: contextlib.AbstractContextManager[None] | None) -> list[Reached]:
        """Each call gets new lists and dicts, and the gradients that the caller had.

        `watching` goes around the function alone. Without it the call is only timed, and gives no results.
        """
        args, kwargs = with_tensors((self.args, self.kwargs), lambda tensor: tensor)
        leaves = self._leaves
        with contextlib.ExitStack() as stack:
            for tensor in leaves.values():
                stack.callback(setattr, tensor, "grad", tensor.grad)
            stack.enter_context(self.overlay.applied())
            for each in self.captured:
                stack.callback(each.put_back)
            with watching or contextlib.nullcontext():
                result = self.function(*args, **kwargs, **config)
            if watching is None:
                return []
            returned = reachable(result, "return", is_result=True)
            gradients = {f"{name}.grad": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
            made = [each for name, gradient in gradients.items() for each in reachable(gradient, name)]
            # A function that returns nothing may have assigned its result to an item or an attribute of an argument.
            for name, value in () if returned else [*zip(self.names, args, strict=True), *kwargs.items()]:
                made += [each for each in reachable(value, name) if "._" not in each.name]
            given = set(map(id, self.tensors.values()))
            dense = (each for each in made if not is_wrapper(type(each.value)) and has_memory(each.value))
            new = (each for each in dense if id(each.value) not in given)
            return returned + [each._replace(name=f"{'new ' * (each.name in self.tensors)}{each.name}") for each in new]
