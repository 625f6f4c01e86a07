"""All of Inductor's private API that smarttune uses to tune matrix products.

Lowering keeps one of the template's configs, which stands for them all. When the scheduler first asks for the times of
a product's candidates, it gets those of ATen and of smarttune's winner. The fusions are then its own to decide.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch._inductor import choices as handlers
from torch._inductor import config, ir, scheduler, select_algorithm
from torch._inductor.utils import use_aten_gemm_kernels
from torch._inductor.virtualized import V

from smarttune.core.config import Config
from smarttune.core.errors import SettingError, UnsupportedError, describe
from smarttune.integrations.takeover import hooked
from smarttune.integrations.template_hooks import LAUNCH_OPTIONS, Template, current_stream

OPERATIONS = ("mm", "addmm", "bmm", "baddbmm", "scaled_mm")
# An operation's name in the store begins with this.
PREFIX = "inductor_"
TUNED = ("BLOCK_M", "BLOCK_N", "BLOCK_K", *LAUNCH_OPTIONS)
_TEMPLATES = ("triton::mm", "triton::bmm")
# The kernel does without masks along K only if that leaves it tiles at least this long.
_UNMASKED_FROM = 64
# Settings with which Inductor times in a way that smarttune cannot join.
_OTHER_WAYS = ("multi_kernel_hints", "pipeline_max_autotune_gemm", "distributed_max_autotune_gemm")


class Times(NamedTuple):
    """What is known of a product. Without a `config`, ATen is taken and nothing is fused."""

    aten_ms: float = 0.0
    config: Config | None = None
    triton_ms: float = 0.0


class Example(NamedTuple):
    """Made-up inputs of a product, with what ATen makes of them."""

    args: Sequence[Any]
    expected: Mapping[str, torch.Tensor]
    aten: Callable[[], Any]


class Gemm(Template):
    """One matrix product of the graph that is being compiled."""

    def __init__(self, operation: str, listed: Sequence[Any], inputs: Any, stand_in: Any, aten: Any) -> None:
        """`listed` has Inductor's own candidates, not yet rendered. Only the `stand_in` is."""
        request = stand_in.bmreq
        super().__init__(request.kernel_name, Path(request.module_path).read_text(), TUNED)
        self.operation = PREFIX + operation
        # For the tuner: what it has yet to settle in this graph.
        self.waiting: dict[str, Any] = vars(V.graph).setdefault("_smarttune_waiting", {})
        self.listed = listed
        self.stand_in = stand_in
        self.aten = aten
        self._inputs = inputs
        self.device: torch.device = stand_in.layout.device
        self.output_shape: tuple[int, ...] = tuple(request.output_tensor_meta.sizes)
        self.m, self.n, self.k = self._inputs.mnk_hinted()
        self.input_bytes: int = self._inputs.mat1mat2()[0].get_dtype().itemsize
        self.output_bytes: int = stand_in.layout.dtype.itemsize
        self.times: Times | None = None

    @property
    def is_thorough(self) -> bool:
        return bool(config.max_autotune_gemm_search_space == "EXHAUSTIVE")

    def allows_block_k(self, block_k: int) -> bool:
        return not self.options["EVEN_K"] or _divides_k(self._inputs, block_k)

    def grid(self, args: Sequence[Any], config: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple(self.stand_in.annotations["ktc"].template.grid(*self.output_shape, {**self.options, **config}))

    def example(self) -> Example:
        made = select_algorithm.AlgorithmSelectorCache.get_inputs(
            [self.aten, self.stand_in], self._inputs.nodes(), self.stand_in.layout, None
        )
        inputs, out = made.extern.unpack()
        aten = self.aten.bmreq.make_run_fn(*inputs, out=out)
        result = aten()
        args = *made.triton.input_tensors, torch.zeros_like(out), *self.stand_in.bmreq.extra_args
        expected = out if self.aten.has_out_variant else result
        return Example(args, {self.parameters[len(made.triton.input_tensors)]: expected}, aten)

    def launch(self, values: Config, args: Sequence[Any]) -> Callable[[], Any]:
        stream = current_stream(self.device)
        return functools.partial(self.launcher(values), *args[:-3], *self.grid(args, values), stream=stream)

    def rendered(self, values: Config) -> Any:
        """Inductor's candidate for the config. Raises unless it has the code that was checked."""
        own = self.stand_in.annotations["ktc"]
        params = type(own.params)({**own.params.to_kwargs(), **values})
        candidate = _render(type(own)(own.template, params, own.extra_kwargs, own.layout, own.inputs))
        if not self.is_rendered_in(Path(candidate.bmreq.module_path).read_text()):
            raise UnsupportedError("Inductor renders other code for the winner than for the config that was checked")
        return candidate


class GemmTuner(Protocol):
    def expect(self, gemm: Gemm) -> None:
        """The product has been lowered."""

    def settle(self, gemm: Gemm) -> None:
        """Set its `times`, or leave them None for Inductor to take."""

    def leave(self, name: str, reason: str) -> None: ...

    def may_time(self) -> bool: ...


def _divides_k(inputs: Any, block_k: int) -> bool:
    return bool(V.graph.sizevars.statically_known_multiple_of(inputs.mnk_symbolic()[2], block_k))


def _gemm_among(candidates: Sequence[Any]) -> Gemm | None:
    return next(filter(None, (each.annotations.get("smarttune gemm") for each in candidates)), None)


class _Hooks:
    """Each method takes the place of one of Inductor's, which it gets as its first argument."""

    def __init__(self, tuner: GemmTuner) -> None:
        self._tuner = tuner

    def list_configs(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Rendering takes 10 to 40 ms for each config, so all but one are left out."""
        listed = original(*args, **kwargs)
        inputs, _, operation = args[2:5]
        ours = [each for each in listed if each.template.uid in _TEMPLATES]
        if len(ours) < 2 or config.deterministic:
            return listed
        if reason := _why_not(operation):
            self._tuner.leave(operation, reason)
            return listed
        is_even = _divides_k(inputs, min(_UNMASKED_FROM, max(each.params.to_kwargs()["BLOCK_K"] for each in ours)))
        stand_in = next((each for each in ours if each.params.to_kwargs()["EVEN_K"] == is_even), ours[0])
        stand_in.annotations["smarttune"] = operation, ours, inputs
        return [each for each in listed if each is stand_in or each not in ours]

    def precompile(self, original: Callable[..., Any], cache: Any, candidates: Any, *args: Any, **kwargs: Any) -> Any:
        stand_in = next((each for each in candidates if "smarttune" in each.annotations), None)
        if stand_in is not None:
            operation, listed, inputs = stand_in.annotations.pop("smarttune")
            try:
                aten = [each for each in candidates if isinstance(each, select_algorithm.ExternKernelCaller)]
                gemm = Gemm(operation, listed, inputs, stand_in, aten[0])
                self._tuner.expect(gemm)
            except SettingError:
                raise
            except Exception as error:
                self._tuner.leave(operation, describe(error))
                # Inductor times this very list later.
                candidates += _others(listed, stand_in)
            else:
                stand_in.annotations["smarttune gemm"] = gemm
                candidates = [each for each in candidates if each is not stand_in]
        return original(cache, candidates, *args, **kwargs)

    def time_candidates(self, original: Callable[..., Any], cache: Any, *args: Any, **kwargs: Any) -> Any:
        *before, candidates, precompile = args
        if (gemm := _gemm_among(candidates)) is None:
            return original(cache, *args, **kwargs)
        self._tuner.settle(gemm)
        times = gemm.times
        try:
            ours = {gemm.rendered(times.config): times.triton_ms} if times and times.config else {}
        except Exception as error:
            self._tuner.leave(gemm.operation, describe(error))
            times = None
        if times is None:
            return original(cache, *before, [*candidates, *_others(gemm.listed, gemm.stand_in)], precompile, **kwargs)
        # Beside ATen, those are split-K subgraphs, templates with TMA, and CUTLASS. An `addmm` that comes second only
        # forgoes cuBLAS's fused bias.
        others = [
            each for each in candidates if each is gemm.aten or not (each is gemm.stand_in or each.name == "addmm")
        ]
        if len(others) == 1 or not self._tuner.may_time():
            return {gemm.aten: times.aten_ms} | ours
        theirs = original(cache, *before, others, precompile, **kwargs)
        # Both timers have timed ATen, so that makes their times comparable.
        scale = times.aten_ms / theirs[gemm.aten] if ours and 0 < theirs.get(gemm.aten, 0) < math.inf else 1.0
        return {each: scale * ms for each, ms in theirs.items()} | ours

    def can_fuse(
        self, original: Callable[..., Any], owner: Any, first: Any, second: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Inductor would compile and time the neighbour before it notices that only ATen is left."""
        answer = original(owner, first, second, *args, **kwargs)
        return answer and not any(_has_only_aten(each.get_template_node()) for each in (first, second))


def _has_only_aten(product: Any) -> bool:
    if not (isinstance(product, ir.MultiTemplateBuffer) and _gemm_among(product.choices)):
        return False
    return not any(isinstance(each, ir.TritonTemplateCallerBase) for each in product.choice_timings())


def _why_not(operation: str) -> str | None:
    if operation not in OPERATIONS:
        return f"smarttune searches only {', '.join(OPERATIONS)}"
    if not use_aten_gemm_kernels():
        return "ATen is not among its backends, so nothing gives the reference output"
    return next((f"{name} is set" for name in _OTHER_WAYS if getattr(config, name, None)), None)


def _others(listed: Sequence[Any], stand_in: Any) -> list[Any]:
    """Inductor's own candidates, but for the stand-in."""
    for each in listed:
        each.layout = stand_in.layout
    return [each for each in map(_render, listed) if each not in (None, stand_in)]


def _render(candidate: Any) -> Any:
    """As during lowering. A scheduler would look for the candidate's made-up output among the graph's buffers."""
    running, V.graph.scheduler = V.graph.scheduler, None
    try:
        return candidate.choice
    finally:
        V.graph.scheduler = running


@contextlib.contextmanager
def in_place_of_gemms_tuner(tuner: GemmTuner) -> Iterator[None]:
    """Entering it raises `UnsupportedError` if this torch lacks a hook."""
    hooks = _Hooks(tuner)
    cache = select_algorithm.AlgorithmSelectorCache
    with (
        hooked(cache, "do_autotuning", hooks.time_candidates),
        hooked(cache, "make_precompile_fn", hooks.precompile),
        hooked(scheduler.Scheduler, "can_fuse", hooks.can_fuse),
        hooked(handlers.InductorChoices, "_finalize_template_configs", hooks.list_configs),
    ):
        yield
