"""A user's function with its arguments, ready to be called, and the results of a call."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from smarttune.bench.tensors import has_memory
from smarttune.core.config import Config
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
    # In the caller's process: the tensors in the caller's own objects, which a call must not leave replaced.
    captured: Sequence[Reached] = ()

    def call(self, config: Config, *, wants_results: bool) -> list[Reached]:
        """Each call gets new lists and dicts, and the gradients that the caller had."""
        args, kwargs = with_tensors((self.args, self.kwargs), lambda tensor: tensor)
        leaves = {name: each for name, each in self.tensors.items() if each.is_leaf}
        with contextlib.ExitStack() as stack:
            for tensor in leaves.values():
                stack.callback(setattr, tensor, "grad", tensor.grad)
            for each in self.captured:
                stack.callback(each.put_back)
            result = self.function(*args, **kwargs, **config)
            if not wants_results:
                return []
            returned = reachable(result, "return", is_result=True)
            made = [Reached(f"{name}.grad", each.grad, True) for name, each in leaves.items() if each.grad is not None]
            # A function that returns nothing may have assigned its result to an item or an attribute of an argument.
            for name, value in () if returned else [*zip(self.names, args, strict=True), *kwargs.items()]:
                made += [each for each in reachable(value, name) if "._" not in each.name]
            given = set(map(id, self.tensors.values()))
            new = (each for each in made if id(each.value) not in given and has_memory(each.value))
            return returned + [each._replace(name=f"{'new ' * (each.name in self.tensors)}{each.name}") for each in new]

    def held_tensors(self) -> list[torch.Tensor]:
        """The tensors that the function and its arguments can reach now."""
        return [each.value for each in reachable((self.function, self.args, self.kwargs), "")]
