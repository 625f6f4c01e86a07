"""All of torch's private API by which a launch that `torch.compile` has traced still reaches smarttune's tuner.

torch traces a stand-in: a plain autotuner over a copy of the kernel, whose source ends with a comment that names the
launch. The code that Inductor generates is therefore ordinary, and runs in any process. Where the name is known, the
kernel is not compiled when that code is loaded, and its launches go to the tuner.
"""

import copy
import functools
import inspect
import itertools
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from torch._guards import TracingContext
from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier
from triton import JITFunction
from triton.runtime import Autotuner, Heuristics

from smarttune.core.config import CONFIG_OPTIONS
from smarttune.core.errors import UnsupportedError, warn_or_log
from smarttune.dispatch.request import TunerOptions
from smarttune.dispatch.shortlist import is_torch_compiling
from smarttune.dispatch.traced import CallForm, Place, TableLauncher, TracedLaunch, names_read_by
from smarttune.integrations.takeover import check_torch_release
from smarttune.triton_compat.autotuner import keep_dynamo_out
from smarttune.triton_compat.functions import innermost

_COMMENT = "# smarttune launch "
# The attribute with the names of the launches in one compilation.
_NAMES = "smarttune_launches"
# With these settings Inductor needs the kernel's binary while it compiles, or rewrites the kernel.
_NEED_THE_BINARY = (
    "cpp_wrapper",
    "fx_wrapper",
    "triton.autotune_at_compile_time",
    "epilogue_fusion_user_defined_triton_kernel",
)
# By name, each launch and its copy of the kernel. They stay for good, as the kernels in torch's own table do.
_launches: dict[str, tuple[TracedLaunch, JITFunction]] = {}


@functools.cache
def hook_tracing(options_of: Callable[[object], TunerOptions | None]) -> None:
    """From now on, torch traces a stand-in for each kernel for which `options_of` has an answer."""
    try:
        check_torch_release(torch.__version__)
    except UnsupportedError as error:
        warn_or_log(f"under torch.compile, torch picks among a few of a tuner's configs: {error}")
        return
    torchs_call = TritonHOPifier.call_triton_kernel

    @functools.wraps(torchs_call)
    def call(tracer: Any, variable: Any, args: Sequence[Any], kwargs: dict[str, Any], tx: Any) -> Any:
        if (options := options_of(variable.kernel)) is not None and _may_stand_in(variable.kernel, options, kwargs, tx):
            traced = _trace(tracer, variable, options, args, kwargs)
            variable = copy.copy(variable)
            tracer.init_variable(variable, _stand_in_for(traced), None, variable.grid)
        # To apply heuristics, options or a pruner, torch makes a new autotuner, and comes here again.
        if type(variable.kernel) is Autotuner and _name_in(innermost(variable.kernel).src):
            variable.kernel.__class__ = _StandIn
        return torchs_call(tracer, variable, args, kwargs, tx)

    TritonHOPifier.call_triton_kernel = call


def _may_stand_in(tuner: Autotuner, options: TunerOptions, kwargs: Mapping[str, Any], tx: Any) -> bool:
    if not is_torch_compiling() or torch.compiler.is_exporting():
        return False
    kernel = tuner.fn
    while isinstance(kernel, Heuristics):
        kernel = kernel.fn
    has_choice = options.configs is None or len(options.configs) > 1 or options.baseline is not None
    # torch lets a launch override a config's options, which a tuner refuses.
    tuned = CONFIG_OPTIONS.keys() if options.space is None else options.space.space.labels.keys()
    settings: Mapping[str, Any] = getattr(tx and tx.output.compiler_fn, "get_compiler_config", dict)()
    return isinstance(kernel, JITFunction) and has_choice and not tuned & kwargs.keys() and not _needs_binary(settings)


def _needs_binary(settings: Mapping[str, Any]) -> bool:
    """The `settings` of this compilation may not be in force yet."""
    present = torch._inductor.config.get_config_copy()
    return any(settings.get(name) or present.get(name) for name in _NEED_THE_BINARY)


def _trace(
    tracer: Any, variable: Any, options: TunerOptions, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> TracedLaunch:
    tuner, grid = variable.kernel, variable.grid
    named = [name for name in kwargs if name in tuner.arg_names and name not in CONFIG_OPTIONS]
    launch_options = {name: tracer.get_value(value) for name, value in kwargs.items() if name not in named}
    form = CallForm((*tuner.arg_names[: len(args)], *named), len(args), launch_options)
    if not tracer.is_callable(grid):
        return TracedLaunch(tuner, options, form, set())
    is_method = isinstance(grid, torch._dynamo.variables.UserMethodVariable)
    code = grid.__code__ if inspect.isfunction(grid) else getattr(grid, "get_code", lambda: None)()
    return TracedLaunch(tuner, options, form, None if is_method or code is None else names_read_by(code))


def _stand_in_for(traced: TracedLaunch) -> Autotuner:
    _hook_inductor()
    tuner, inner, marked = traced.tuner, innermost(traced.tuner), _marked_kernel(traced)

    def around_marked(kernel: Any) -> Any:
        return Heuristics(around_marked(kernel.fn), kernel.arg_names, kernel.values) if kernel is not inner else marked

    made = Autotuner(
        around_marked(tuner.fn), tuner.arg_names, traced.to_show(), [], tuner.reset_to_zero, tuner.restore_value
    )
    for name in ("early_config_prune", "perf_model", "configs_top_k"):
        setattr(made, name, getattr(tuner, name))
    return made


def _marked_kernel(traced: TracedLaunch) -> JITFunction:
    """The name is the same in the next process, where Inductor's cache then has the graph."""
    kernel, stem = innermost(traced.tuner), traced.digest()
    names = (f"{stem}-{number}" for number in itertools.count())
    name = next(name for name in names if name not in _launches or _launches[name][0].tuner is traced.tuner)
    if name not in _launches:
        marked, function = copy.copy(kernel), kernel.fn
        marked._unsafe_update_src(f"{kernel.src.rstrip()}\n    {_COMMENT}{name}\n")
        # Within a graph, Inductor tells kernels apart by their functions' ids.
        marked.fn = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        marked.fn.__defaults__, marked.fn.__annotations__ = function.__defaults__, function.__annotations__
        _launches[name] = traced, marked
    if (context := TracingContext.try_get()) is not None:
        vars(context).setdefault(_NAMES, set()).add(name)
    return _launches[name][1]


def _name_in(source: str) -> str | None:
    found = re.search(rf"{_COMMENT}(\S+)", source)
    return found[1] if found and found[1] in _launches else None


class _StandIn(Autotuner):  # type: ignore[misc]
    """What the backends `eager` and `aot_eager` launch."""

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        launcher = self._launcher

        def grid_of(place: Place) -> Sequence[int]:
            return tuple(grid(launcher.table[place]) if callable(grid) else grid)

        return launcher.launch(dict(zip(self.arg_names, args, strict=False)) | kwargs, grid_of)

    @functools.cached_property
    def _launcher(self) -> TableLauncher:
        traced, _ = _launches[_name_in(innermost(self).src) or ""]
        return TableLauncher(traced, [config.all_kwargs() for config in self.configs])


class _InductorKernel:
    """What Inductor's code launches, in place of the `autotuner` that it has defined."""

    def __init__(self, traced: TracedLaunch, autotuner: Any) -> None:
        from torch._inductor.runtime import triton_heuristics

        meta, constants = autotuner.inductor_meta, autotuner.triton_meta["constants"]
        rows = meta.get("precomputed_grids") or [{"config": triton_heuristics.config_to_dict(autotuner.configs[0])}]
        self._launcher = TableLauncher(traced, [row["config"] for row in rows])
        given = [param for param in innermost(traced.tuner).params if param.name in traced.form.given]
        # Inductor passes the arguments that are no constexprs, with -1 for None, and then the sizes that grids need.
        self._passed = [param.name for param in given if not param.is_constexpr]
        self._fixed = {p.name: constants[p.name] for p in given if p.is_constexpr or constants.get(p.name, 0) is None}
        self._allocate = functools.partial(_allocate, autotuner.device_props.type)

        @functools.lru_cache(maxsize=4096)
        def grid_of(sizes: tuple[int, ...], place: Place) -> tuple[int, ...]:
            config = triton_heuristics.config_from_dict(self._launcher.table[place])
            named = dict(zip(meta["extra_launcher_args"], sizes, strict=True))
            return tuple(triton_heuristics.GridExpr.from_meta(meta, config).eval_slow(named))

        self._grid_of = grid_of

    def run(self, *args: Any, stream: int) -> None:
        """The `stream` is torch's current one, which Triton takes too."""
        # Dynamo drops the traced code's own call of this, since Inductor makes one before each launch.
        triton.set_allocator(self._allocate)
        arguments = dict(zip(self._passed, args, strict=False)) | self._fixed
        self._launcher.launch(arguments, functools.partial(self._grid_of, args[len(self._passed) :]))


def _allocate(device: str, size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device=device)


@functools.cache
def _hook_inductor() -> None:
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import PyCodeCache

    inductors_compile, make_key = AsyncCompile.triton, AOTAutogradCacheDetails.__init__

    @functools.wraps(make_key)
    def make_key_with_names(details: Any, *args: Any, **kwargs: Any) -> None:
        """Of a `triton_op`'s kernel, this key has only the source. It would find the graph of an earlier tuner."""
        make_key(details, *args, **kwargs)
        if names := getattr(TracingContext.try_get(), _NAMES, None):
            setattr(details, _NAMES, sorted(names))

    @functools.wraps(inductors_compile)
    def compile_or_route(compiler: Any, kernel_name: str, source_code: str, *args: Any, **kwargs: Any) -> Any:
        if (name := _name_in(source_code)) is not None and not _needs_binary({}):
            autotuner = getattr(PyCodeCache.load(source_code), kernel_name)
            if autotuner.device_props.type in ("cuda", "hip"):
                return _InductorKernel(_launches[name][0], autotuner)
        return inductors_compile(compiler, kernel_name, source_code, *args, **kwargs)

    AsyncCompile.triton, AOTAutogradCacheDetails.__init__ = compile_or_route, make_key_with_names


keep_dynamo_out(_StandIn.run, _InductorKernel.run)
