"""All of torch's private API by which a launch that `torch.compile` has traced still reaches smarttune's tuner.

torch traces a stand-in: a plain autotuner over a copy of the kernel, whose source ends with a comment that names the
launch. The code that Inductor generates for it is ordinary, has the grids of many configs, and lists only the first
config. It runs in any process, and times nothing. Where the name is known, the kernel is not compiled when that code is
loaded, and its launches go to the tuner.

A hook that is missing or fails costs only the search: torch then has one config to launch.
"""

import contextlib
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
from torch._higher_order_ops.triton_kernel_wrap import TritonHOPifier
from triton import JITFunction
from triton.runtime import Autotuner, Heuristics

from smarttune.core.config import CONFIG_OPTIONS
from smarttune.core.errors import UnsupportedError, describe, warn_once, warn_or_log
from smarttune.dispatch.keys import Keys
from smarttune.dispatch.lookup import TunerOptions
from smarttune.dispatch.traced import CallForm, Place, TableLauncher, TracedLaunch, names_read_by
from smarttune.integrations.takeover import PRIVATE_API_ERRORS, hooked
from smarttune.torch_compat.dynamo import is_torch_compiling
from smarttune.triton_compat.autotuner import keep_dynamo_out
from smarttune.triton_compat.functions import innermost
from smarttune.triton_compat.tuners import has_pruning

_COMMENT = "# smarttune launch "
# The list of configs in the code that Inductor generates.
_CONFIGS = re.compile(r"^( *configs=\[\{.*\}\]),$", re.MULTILINE)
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
# The hooks stay for good too.
_hooks = contextlib.ExitStack()


def hook_tracing(options_of: Callable[[object], TunerOptions | None]) -> None:
    """From now on, torch traces a stand-in for each kernel for which `options_of` has an answer."""

    def call(torchs_call: Callable[..., Any], tracer: Any, /, *passed: Any, **more: Any) -> Any:
        try:
            variable, args, kwargs, tx = passed[:4]
            options = options_of(variable.kernel)
            launch = _eager_launch(variable, kwargs, tx) if options is not None else None
        except PRIVATE_API_ERRORS as error:
            _report(error)
            return torchs_call(tracer, *passed, **more)
        if launch is not None:
            launch(*args, **kwargs)
            return None
        if options is not None and _has_choice(variable.kernel, options):
            variable = _with_stand_in(tracer, variable, options, args, kwargs, tx)
        # To apply heuristics, options or a pruner, torch makes a new autotuner, and comes here again.
        kernel = variable.kernel
        if type(kernel) is Autotuner and (name := _name_in(innermost(kernel).src)):
            kernel.__class__ = _StandIn
            if not has_pruning(kernel):
                kernel.configs = _launches[name][0].for_graph(kernel.configs)
        return torchs_call(tracer, variable, *passed[1:], **more)

    _hooks.enter_context(hooked(TritonHOPifier, "call_triton_kernel", call))


def _report(error: Exception) -> None:
    message = f"a hook does not fit this torch, so a kernel may get one config under torch.compile: {describe(error)}"
    warn_once("torch's hooks", message, warn_or_log)


def _eager_launch(variable: Any, kwargs: Mapping[str, Any], tx: Any) -> Callable[..., Any] | None:
    """The tuner's own launch, if `wrap_triton` is called while nothing is being traced."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    is_traced = tx is not None or is_torch_compiling() or get_proxy_mode() or torch._C._len_torch_dispatch_stack()
    if is_traced or variable.grid is None or CONFIG_OPTIONS.keys() & kwargs.keys():
        return None
    return functools.partial(variable.kernel.run, grid=variable.grid, warmup=False)


def _has_choice(tuner: Autotuner, options: TunerOptions) -> bool:
    kernel = tuner.fn
    while isinstance(kernel, Heuristics):
        kernel = kernel.fn
    has_several = options.configs is None or len(options.configs) > 1 or options.baseline is not None
    return isinstance(kernel, JITFunction) and has_several


def _needs_binary(settings: Mapping[str, Any]) -> bool:
    """Whether Inductor needs the binary, by its present settings or those of this compilation."""
    present = torch._inductor.config.get_config_copy()
    return any(settings.get(name) or present.get(name) for name in _NEED_THE_BINARY)


def _with_stand_in(
    tracer: Any, variable: Any, options: TunerOptions, args: Sequence[Any], kwargs: Mapping[str, Any], tx: Any
) -> Any:
    """A copy of torch's variable that holds a stand-in, or the variable itself if this torch does not allow that."""
    tuner = variable.kernel
    replaced = copy.copy(variable)
    try:
        given = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
        examples = {name: _example(value) for name, value in given.items()}
        settings: Mapping[str, Any] = getattr(tx and tx.output.compiler_fn, "get_compiler_config", dict)()
        has_tuner = _hook_inductor() and not _needs_binary(settings)
        key = None
        if not has_tuner or torch.compiler.is_exporting():
            key = Keys(tuner.arg_names, tuner.keys, options.strategies, in_call_order=False).named(examples)
        form = _call_form(tracer, tuner, args, kwargs)
        read = _read_by_grid(tracer, variable.grid)
        traced = TracedLaunch(tuner, options, form, read, key, has_tuner=has_tuner)
        tensors = [name for name, value in examples.items() if isinstance(value, torch.Tensor)]
        tuner.has_stand_in = True
        tracer.init_variable(replaced, _stand_in_for(traced, tensors), None, variable.grid)
    except PRIVATE_API_ERRORS as error:
        tuner.has_stand_in = False
        _report(error)
        return variable
    if not has_tuner:
        traced.warn_unless_checked()
    return replaced


def _example(value: Any) -> Any:
    """A traced argument as it is in the call that is being traced. A tensor has no memory."""
    if isinstance(value, torch._dynamo.variables.VariableTracker):
        if value.is_python_constant():
            return value.as_python_constant()
        node = getattr(getattr(value.realize(), "proxy", None), "node", None)
        value = node and node.meta.get("example_value")
    if isinstance(value, torch.Tensor):
        return torch.empty([_example(size) or 0 for size in value.shape], dtype=value.dtype, device="meta")
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def _call_form(tracer: Any, tuner: Autotuner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallForm:
    named = [name for name in kwargs if name in tuner.arg_names and name not in CONFIG_OPTIONS]
    launch_options = {name: tracer.get_value(value) for name, value in kwargs.items() if name not in named}
    return CallForm((*tuner.arg_names[: len(args)], *named), len(args), launch_options)


def _read_by_grid(tracer: Any, grid: Any) -> set[str] | None:
    if not tracer.is_callable(grid):
        return set()
    is_method = isinstance(grid, torch._dynamo.variables.UserMethodVariable)
    code = grid.__code__ if inspect.isfunction(grid) else getattr(grid, "get_code", lambda: None)()
    return None if is_method or code is None else names_read_by(code)


def _stand_in_for(traced: TracedLaunch, tensors: Sequence[str]) -> Autotuner:
    """A plain tuner around the marked kernel. If torch times its configs after all, it restores the `tensors`."""
    tuner = traced.tuner
    inner = innermost(traced.tuner)
    marked = _marked_kernel(traced)

    def around_marked(kernel: Any) -> Any:
        return Heuristics(around_marked(kernel.fn), kernel.arg_names, kernel.values) if kernel is not inner else marked

    made = Autotuner(around_marked(tuner.fn), tuner.arg_names, traced.to_show(), [], tuner.reset_to_zero, tensors)
    for name in ("early_config_prune", "perf_model", "configs_top_k"):
        setattr(made, name, getattr(tuner, name))
    return made


def _marked_kernel(traced: TracedLaunch) -> JITFunction:
    """A copy of the kernel that names the launch. The next process finds the same name, and so the cached graph."""
    kernel = innermost(traced.tuner)
    stem = traced.digest()
    names = (f"{stem}-{number}" for number in itertools.count())
    name = next(name for name in names if name not in _launches or _launches[name][0].tuner is traced.tuner)
    if name not in _launches:
        marked = copy.copy(kernel)
        function = kernel.fn
        marked._unsafe_update_src(f"{kernel.src.rstrip()}\n    {_COMMENT}{name}\n")
        # Within a graph, Inductor tells kernels apart by their functions' ids.
        marked.fn = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        marked.fn.__defaults__ = function.__defaults__
        marked.fn.__annotations__ = function.__annotations__
        _launches[name] = traced, marked
    if (context := _tracing_context()) is not None:
        vars(context).setdefault(_NAMES, set()).add(name)
    return _launches[name][1]


def _tracing_context() -> Any:
    return torch._guards.TracingContext.try_get()


def _name_in(source: str) -> str | None:
    found = re.search(rf"{_COMMENT}(\S+)", source)
    return found[1] if found and found[1] in _launches else None


class _StandIn(Autotuner):  # type: ignore[misc]
    """What the backends `eager` and `aot_eager` launch."""

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        launcher = self._launcher

        def grid_of(place: Place) -> Sequence[int]:
            return tuple(grid(launcher.table[place]) if callable(grid) else grid)

        launched = launcher.launch(dict(zip(self.arg_names, args, strict=False)) | kwargs, grid_of)
        # torch reads this when it saves an exported program.
        self.best_config = launcher.best_config
        return launched

    @functools.cached_property
    def _launcher(self) -> TableLauncher:
        traced, _ = _launches[_name_in(innermost(self).src) or ""]
        return TableLauncher(traced, [config.all_kwargs() for config in self.configs])


class _InductorKernel:
    """What Inductor's code launches, in place of the `autotuner` that it has defined."""

    def __init__(self, traced: TracedLaunch, autotuner: Any, compile_own: Callable[[], Any]) -> None:
        """`compile_own` gives what Inductor would have launched."""
        from torch._inductor.runtime import triton_heuristics

        self._autotuner = autotuner
        self._compile_own = compile_own
        meta = autotuner.inductor_meta
        constants = autotuner.triton_meta["constants"]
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
        self._count = len(self._passed) + len(meta["extra_launcher_args"])
        # If the private API has changed, this fails now and not at a launch.
        grid_of((1,) * len(meta["extra_launcher_args"]), next(iter(self._launcher.table)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._autotuner, name)

    @functools.cached_property
    def _inductors_own(self) -> Any:
        _report(UnsupportedError("Inductor passes other arguments than expected"))
        own = self._compile_own()
        return own.result() if hasattr(own, "result") else own

    def run(self, *args: Any, **options: Any) -> None:
        """Launch through the tuner. The only option is the `stream`: torch's current one, which Triton takes too."""
        if len(args) != self._count or len(options) != 1:
            self._inductors_own.run(*args, **options)
            return
        # Dynamo drops the traced code's own call of this, since Inductor makes one before each launch.
        triton.set_allocator(self._allocate)
        arguments = dict(zip(self._passed, args, strict=False)) | self._fixed
        self._launcher.launch(arguments, functools.partial(self._grid_of, args[len(self._passed) :]))


def _allocate(device: str, size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int8, device=device)


@functools.cache
def _hook_inductor() -> bool:
    """Whether all hooks are in place that let a graph have more than one config."""
    try:
        from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
        from torch._inductor.async_compile import AsyncCompile
        from torch._inductor.codegen.wrapper import PythonWrapperCodegen

        _hooks.enter_context(hooked(AOTAutogradCacheDetails, "__init__", _make_key_with_names))
        _hooks.enter_context(hooked(PythonWrapperCodegen, "define_kernel", _define_with_one_config))
        # Newer releases hand a kernel's source to this first.
        emit = "emit_triton_kernel_definition"
        if hasattr(PythonWrapperCodegen, emit):
            _hooks.enter_context(hooked(PythonWrapperCodegen, emit, _define_with_one_config))
        _hooks.enter_context(hooked(AsyncCompile, "triton", _compile_or_route))
    except PRIVATE_API_ERRORS as error:
        _report(error)
        return False
    return True


def _make_key_with_names(make_key: Callable[..., None], details: Any, /, *args: Any, **kwargs: Any) -> None:
    """Add the launches' names to a graph's cache key, which has only the source of a `triton_op`'s kernel."""
    make_key(details, *args, **kwargs)
    with contextlib.suppress(AttributeError):
        if names := getattr(_tracing_context(), _NAMES, None):
            setattr(details, _NAMES, sorted(names))


def _define_with_one_config(define: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def with_one_config(value: Any) -> Any:
        if not isinstance(value, str) or (name := _name_in(value)) is None:
            return value
        if _needs_binary({}):
            _launches[name][0].warn_unless_checked()
        return _CONFIGS.sub(r"\1[:1],", value, count=1)

    return define(*map(with_one_config, args), **{name: with_one_config(value) for name, value in kwargs.items()})


def _compile_or_route(inductors_compile: Callable[..., Any], compiler: Any, /, *args: Any, **kwargs: Any) -> Any:
    compile_own = functools.partial(inductors_compile, compiler, *args, **kwargs)
    try:
        kernel_name, source_code = args[:2]
        if (name := _name_in(source_code)) is not None and not _needs_binary({}):
            autotuner = getattr(torch._inductor.codecache.PyCodeCache.load(source_code), kernel_name)
            if autotuner.device_props.type in ("cuda", "hip"):
                return _InductorKernel(_launches[name][0], autotuner, compile_own)
    except PRIVATE_API_ERRORS as error:
        _report(error)
    return compile_own()


keep_dynamo_out(_StandIn.run, _InductorKernel.run)
