"""Taking the place of Triton's own `Autotuner.run`, beneath any patches of it. Imports neither torch nor Triton.

A framework that patches `run` keeps the function that it replaced, and calls that. So the class is left alone, and the
code inside Triton's function is swapped: every such call then ends here, whether it was patched before or after.
"""

import contextlib
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

TUNER_MODULE = "triton.runtime.autotuner"
_JIT_CLASSES = frozenset({"JITFunction", "GluonJITFunction", "InterpretedFunction"})
Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
# Takes the tuner, the call's args and kwargs, and a config. Gives the median and two quantiles, in milliseconds.
TimeConfig = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], list[float] | None]


def _diverted(self: Any, *args: Any, **kwargs: Any) -> Any:
    # This code runs with the globals of Triton's module.
    return _smarttune_run(self, args, kwargs)  # type: ignore[name-defined]  # noqa: F821


class Interception:
    """The hook inside Triton's `run`. It routes calls to smarttune's own tuners, or to `installed` if that is set."""

    def __init__(self) -> None:
        module = vars(sys.modules[TUNER_MODULE])
        run = module["Autotuner"].run
        found = [run] if _is_tritons_run(run, module) else gc.get_referrers(module)
        # If a patch has dropped Triton's function, nothing can call it, and an empty one serves as well.
        self.function: Any = next((each for each in found if _is_tritons_run(each, module)), lambda: None)
        # The function as Triton wrote it.
        self.tritons_run = types.FunctionType(self.function.__code__, module)
        self.installed: Run | None = None
        module["_smarttune_run"] = self._run

    def begin(self) -> None:
        self.function.__code__ = _diverted.__code__

    def end(self) -> None:
        self.installed = None
        self.function.__code__ = self.tritons_run.__code__

    def _run(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if hasattr(tuner, "run_unpatched"):
            return tuner.run_unpatched(args, kwargs)
        if self.installed is not None:
            return self.installed(tuner, args, kwargs)
        return self.tritons_run(tuner, *args, **kwargs)


@functools.cache
def interception() -> Interception:
    """Triton's module must have been imported."""
    return Interception()


@contextlib.contextmanager
def tuners_diverted(run: Run, time_config: TimeConfig) -> Iterator[None]:
    """Meanwhile, Triton's tuners send their launches to `run`, and each config that they time to `time_config`.

    A subclass or a patch that never calls Triton's `run` still comes to `time_config`. If that gives None, Triton
    times the config itself.
    """
    owner = sys.modules[TUNER_MODULE].Autotuner
    tritons_bench = owner._bench

    @functools.wraps(tritons_bench, updated=())
    def bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        times = time_config(tuner, args, kwargs, config)
        return tritons_bench(tuner, *args, config=config, **kwargs) if times is None else times

    keep_dynamo_out(bench)
    owner._bench = bench
    interception().installed = run
    interception().begin()
    try:
        yield
    finally:
        interception().end()
        # If a library has wrapped ours meanwhile, it has to stay.
        if vars(owner).get("_bench") is bench:
            owner._bench = tritons_bench


def stop_storing_results(tuner: Any, undo: contextlib.ExitStack) -> None:
    """Keep a tuner from storing its winners on disk, until `undo` is closed."""
    if tuner.cache_results:
        tuner.cache_results = False
        undo.callback(setattr, tuner, "cache_results", True)


@contextlib.contextmanager
def plain_launches_to(launcher_of: Callable[[Any], Callable[..., Any] | None]) -> Iterator[None]:
    """Meanwhile, `kernel[grid](...)` goes to the jit function's launcher, unless it has a tuner or an unknown wrapper.

    So does `kernel.warmup(...)` with real tensors. A launcher takes the grid and the arguments. Heuristics are applied
    first, so it gets the options which they set.
    """
    jit = sys.modules["triton.runtime.jit"]
    heuristics = sys.modules[TUNER_MODULE].Heuristics
    owner = jit.KernelInterface
    tritons_getitem = owner.__getitem__
    tritons_warmup = owner.warmup

    def getitem(kernel: Any, grid: Any, otherwise: Callable[[Any, Any], Any] = tritons_getitem) -> Any:
        function = kernel
        while type(function) is heuristics:
            function = function.fn
        if type(function).__name__ not in _JIT_CLASSES or (launch := launcher_of(function)) is None:
            return otherwise(kernel, grid)
        if function is kernel:
            return functools.partial(launch, grid)
        return functools.partial(_through_heuristics, launch, kernel, grid)

    def warmup(kernel: Any, /, *args: Any, grid: Any, **kwargs: Any) -> Any:
        has_mocks = any(isinstance(jit.MockTensor.wrap_dtype(arg), jit.MockTensor) for arg in args)
        if has_mocks or (launch := getitem(kernel, grid, lambda *_: None)) is None:
            return tritons_warmup(kernel, *args, grid=grid, **kwargs)
        return launch(*args, warmup=True, **kwargs)

    owner.__getitem__ = getitem
    owner.warmup = warmup
    try:
        yield
    finally:
        # If a library has wrapped ours meanwhile, it has to stay.
        if owner.__getitem__ is getitem:
            owner.__getitem__ = tritons_getitem
        if owner.warmup is warmup:
            owner.warmup = tritons_warmup


def _through_heuristics(launch: Callable[..., Any], kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    heuristics = type(kernel)
    while type(kernel) is heuristics:
        # Unlike `strict=False`, leaving it out keeps `zip` on its quick path.
        positional = dict(zip(kernel.arg_names, args), grid=grid, warmup=False)  # noqa: B905
        for name, heuristic in kernel.values.items():
            kwargs[name] = heuristic(positional | kwargs)
        kernel = kernel.fn
    return launch(grid, *args, **kwargs)


def keep_dynamo_out(*functions: Callable[..., object]) -> None:
    """Have torch.compile break its graph at a call of these functions, and trace nothing that they run."""
    for function in functions:
        function._torchdynamo_disable = True  # type: ignore[attr-defined]
    if "torch" not in sys.modules:
        return
    # On a torch without these private names, Dynamo compiles what it can of the functions, which only costs time.
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

        for function in (_diverted, _through_heuristics, *functions):
            set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def _is_tritons_run(value: object, module: dict[str, Any]) -> bool:
    if not isinstance(value, types.FunctionType) or value.__globals__ is not module:
        return False
    return value.__qualname__ == "Autotuner.run" and value.__code__.co_filename == module["__file__"]
