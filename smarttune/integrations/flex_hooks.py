"""All of Inductor's private API that smarttune uses to tune FlexAttention.

Only a launch has the real mask. So Inductor lowers just its default config, with a mark in the kernel's source. When
the generated module is loaded, which also happens for a cached graph, smarttune's tuner takes that kernel's place.
"""

import contextlib
import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import triton.language as tl
from torch._inductor import async_compile, config, graph
from torch._inductor.kernel.flex.flex_attention import flex_attention_backward_grid, flex_attention_grid
from torch._inductor.virtualized import V

from smarttune.core.config import Config
from smarttune.core.errors import describe
from smarttune.integrations.ahead_hooks import MARK
from smarttune.integrations.takeover import PRIVATE_API_ERRORS, hooked
from smarttune.integrations.template_hooks import Template

FORWARD = "flex_attention"
BACKWARD = "flex_attention_backward"
DECODING = "flex_decoding"
# For each operator: the place of the block mask among its arguments, and the prefix of its own kernel options.
_OPERATORS = {
    torch.ops.higher_order.flex_attention: (4, "fwd_"),
    torch.ops.higher_order.flex_attention_backward: (9, "bwd_"),
}
# Elsewhere, Inductor has no Triton template for attention, or smarttune cannot time one.
DEVICES = ("cuda",)
_LISTS = ("get_flex_attention_fwd_configs", "get_flex_attention_bwd_configs", "get_flex_decode_configs")
# The mark begins with this if the user has asked Inductor for its large list of configs.
_THOROUGH = "thorough:"
_MARK_LINE = re.compile(rf"^ +{MARK} : tl.constexpr = '(.*)'$", re.MULTILINE)


class Attention(Template):
    """One of FlexAttention's kernels."""

    def __init__(self, name: str, source: str, mark: str) -> None:
        self._is_thorough = mark.startswith(_THOROUGH)
        listed = (dict(pair.split("=") for pair in each.split()) for each in mark.removeprefix(_THOROUGH).split(";"))
        # The configs that Inductor would have timed. They lack the options that the user has set.
        self.inductors: list[Config] = [{key: int(value) for key, value in each.items()} for each in listed]
        super().__init__(name, source, list(self.inductors[0]))
        self.kind = BACKWARD if "BLOCK_M1" in self.options else DECODING if "SPLIT_KV" in self.options else FORWARD
        # The first argument is the query, whatever its name if the same tensor is also the key.
        self.input_bytes: int = tl.str_to_ty(self.signature[self.parameters[0]][1:], None).itemsize
        self._places = {name: place for place, name in enumerate(self.parameters)}
        # Where the mask has its numbers of partial and of full blocks in each row.
        self.counts = [place for name, place in self._places.items() if name.endswith("KV_NUM_BLKS")]

    @property
    def is_thorough(self) -> bool:
        return self._is_thorough

    def has_known_grid(self, args: Sequence[Any]) -> bool:
        """Whether `grid` gives for the default config what Inductor has passed."""
        with contextlib.suppress(*PRIVATE_API_ERRORS):
            return self.grid(args, self.baseline) == tuple(args[-3:])
        return False

    def grid(self, args: Sequence[Any], config: Mapping[str, Any]) -> tuple[int, ...]:
        """The lengths are read from outputs. An input may be the whole buffer of which the kernel reads a view."""
        meta = {**self.options, **config}
        if self.kind == FORWARD:
            return tuple(flex_attention_grid(*args[self._places["arg_LSE"]].shape, None, meta))
        if self.kind == BACKWARD:
            queries, values = (args[self._places[name]].shape for name in ("arg_DQ", "arg_DV"))
            return tuple(flex_attention_backward_grid(*queries, *values[1:3], meta))
        return tuple(args[-3:])


class _Mark(list[Config]):
    """The configs that Inductor would have timed. It asks for them before it writes this into the source."""

    def __repr__(self) -> str:
        listed = ";".join(" ".join(f"{name}={value}" for name, value in each.items()) for each in self)
        return repr(_THOROUGH * (config.max_autotune_flex_search_space == "EXHAUSTIVE") + listed)


class _OnlyTheDefault:
    """A stand-in for Inductor's handler of choices. It offers the default config, and notes all that it withholds."""

    def __init__(self, handler: Any, mask_blocks: Sequence[Any], fixed: set[str]) -> None:
        self._handler = handler
        self._rows, self._columns = (V.graph.sizevars.guard_int(each) for each in mask_blocks)
        self._fixed = fixed
        self.mark = _Mark()

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._handler, name)
        return functools.partial(self._offer, found) if name in _LISTS else found

    def refine_flex_attention_fwd_configs(self, configs: list[Any], _: object) -> list[Any]:
        return configs

    def _offer(self, inductors_list: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
        with config.patch(max_autotune=False):
            default = inductors_list(*args, **kwargs)[-1]
        with config.patch(max_autotune_flex_search_space="DEFAULT"):
            offered = list(map(self._within_the_masks_blocks, [default, *inductors_list(*args, **kwargs)]))
        self.mark[:] = map(self._tuned_values, offered)
        return offered[:1]

    def _within_the_masks_blocks(self, own: Any) -> Any:
        own = copy.copy(own)
        for name in _tiles_of(own):
            block = self._rows if name.startswith("block_m") else self._columns
            setattr(own, name, min(getattr(own, name), block & -block))
        if hasattr(own, "block_m1"):
            own.block_m1 = min(own.block_m1, own.block_n1)
            own.block_n2 = min(own.block_n2, own.block_m2)
        return own

    def _tuned_values(self, own: Any) -> Config:
        values = {name.upper(): getattr(own, name) for name in _tiles_of(own)}
        values |= {"num_warps": own.num_warps, "num_stages": own.num_stages}
        return {name: value for name, value in values.items() if name not in self._fixed}


def _tiles_of(own: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(own) if each.name.startswith("block_")]


@contextlib.contextmanager
def in_place_of_attentions_tuner(
    leave: Callable[[str, str], None],
    take: Callable[[Attention, bool], Any],
) -> Iterator[None]:
    """Meanwhile, `take` gives the object whose `run` launches a kernel, and is told whether its graph is new.

    `leave` gets the name of each operator that smarttune cannot tune, and the reason.
    """

    def lower(inductors_lower: Callable[..., Any], owner: Any, target: Any, args: Any, kwargs: Any) -> Any:
        if target not in _OPERATORS or not config.max_autotune or config.deterministic:
            return inductors_lower(owner, target, args, kwargs)
        place, prefix = _OPERATORS[target]
        mask, scale, options = args[place : place + 3]
        is_tritons = options.get("BACKEND", "AUTO").startswith(("AUTO", "TRITON"))
        if args[0].get_device().type not in DEVICES or not is_tritons:
            return inductors_lower(owner, target, args, kwargs)
        if owner.cpp_wrapper or owner.fx_wrapper or config.triton.autotune_at_compile_time:
            leave(target.__name__, "its graph is compiled ahead of time, so no launch shows the mask")
            return inductors_lower(owner, target, args, kwargs)
        handler = _OnlyTheDefault(V.choices, mask[-3:-1], {name.removeprefix(prefix) for name in options})
        marked = *args[:place], mask, scale, {**options, MARK: handler.mark}, *args[place + 3 :]
        with V.set_choices_handler(handler):
            return inductors_lower(owner, target, marked, kwargs)

    def load(inductors_load: Callable[..., Any], owner: Any, name: str, source: str, *args: Any, **kwargs: Any) -> Any:
        mark = _MARK_LINE.search(source)
        # A kernel that Inductor only times, to decide on a fusion, has no name yet.
        if mark and "=" in mark[1] and "'kernel_name': 'Placeholder." not in source:
            try:
                return take(Attention(name, source, mark[1]), isinstance(V.graph, graph.GraphLowering))
            except PRIVATE_API_ERRORS as error:
                leave(name, describe(error))
        return inductors_load(owner, name, source, *args, **kwargs)

    with hooked(async_compile.AsyncCompile, "triton", load), hooked(graph.GraphLowering, "call_function", lower):
        yield
