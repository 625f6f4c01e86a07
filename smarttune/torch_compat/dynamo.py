"""The private API of `torch.compile`: its state, its options, and running compiled code in a function's trials."""

import contextlib
import functools
import importlib
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import triton
from triton.runtime import Autotuner

from smarttune.torch_compat.objects import is_in_operator_mode
from smarttune.triton_compat.autotuner import keep_dynamo_out
from smarttune.triton_compat.patches import patch

Pause = Callable[[], contextlib.AbstractContextManager[object]]


def import_dynamo() -> Any:
    return importlib.import_module("torch._dynamo")


def is_torch_compiling() -> bool:
    """Whether this thread is inside the compiler. `torch.compiler.is_compiling` misses most of its stages."""
    with contextlib.suppress(AttributeError):
        return torch._guards.CompileContext.try_get() is not None or torch._guards.TracingContext.try_get() is not None
    return bool(torch.compiler.is_compiling())


def may_use_cuda_graphs() -> bool:
    """Whether Inductor may be recording or warming up CUDA graphs of its own."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def is_config_module(module: object) -> bool:
    """Whether it is one of torch's modules of options, such as Inductor's `config`."""
    return type(module).__name__ == "ConfigModuleInstance"


def changed_options(config_module: Any) -> dict[str, Any]:
    return dict(config_module._get_dict(skip_default=True))


def stance_variable() -> tuple[types.ModuleType, str] | None:
    """The module and the name of the global that `torch.compiler.set_stance` sets, once Dynamo has been imported."""
    module = sys.modules.get("torch._dynamo.eval_frame")
    return None if module is None else (module, "_stance")


def is_stance(value: object) -> bool:
    return type(value).__name__ == "DynamoStance"


class CompiledCode:
    """What Dynamo compiles for the trials of one search. It leaves no trace in the program's own compiled code."""

    def __init__(self) -> None:
        self._dynamo = import_dynamo()
        self._compiled: dict[int, types.CodeType] = {}

    @contextlib.contextmanager
    def around_call(self, pause: Pause) -> Iterator[None]:
        """Compile each config as if it were the program's only one. `pause` is entered around each compilation."""
        dynamo = self._dynamo
        thread = threading.get_ident()

        def note(code: types.CodeType, _: types.CodeType) -> None:
            if threading.get_ident() == thread:
                self._compiled[id(code)] = code

        with contextlib.ExitStack() as stack:
            # Past these limits, Dynamo would run the code eagerly for good.
            stack.enter_context(
                dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)
            )
            stack.enter_context(dynamo.convert_frame.register_bytecode_hook(note))
            stack.enter_context(_without_history(dynamo.pgo.get_code_state()))
            stack.enter_context(_during_compilations(dynamo.callback_handler, pause))
            for device in ("cpu", "cuda"):
                guards = torch._C._dynamo.guards
                name = f"_empty_strided_{device}"
                patch(stack, guards, name, _watched_allocator(getattr(guards, name), device))
            yield

    def close(self) -> None:
        """Drop the trials' versions of the code, which would use up the program's limit of recompilations."""
        while self._compiled:
            torch._C._dynamo.eval_frame.reset_code(self._compiled.popitem()[1])


@contextlib.contextmanager
def _without_history(history: dict[Any, Any]) -> Iterator[None]:
    """Dynamo makes a number dynamic once it has seen two values of it, as it would with two configs."""
    before = dict(history)
    history.clear()
    try:
        yield
    finally:
        history.clear()
        history.update(before)


@contextlib.contextmanager
def _during_compilations(handler: Any, pause: Pause) -> Iterator[None]:
    paused = contextlib.ExitStack()
    thread = threading.get_ident()

    def begin(*_: object) -> None:
        if threading.get_ident() == thread:
            paused.enter_context(pause())

    def end(*_: object) -> None:
        if threading.get_ident() == thread:
            paused.close()

    handler.register_start_callback(begin)
    handler.register_end_callback(end)
    try:
        with paused:
            yield
    finally:
        # `torch.compiler.reset` may have removed them.
        with contextlib.suppress(ValueError):
            handler.remove_start_callback(begin)
            handler.remove_end_callback(end)


def _watched_allocator(inductors: Callable[..., torch.Tensor], device: str) -> Callable[..., torch.Tensor]:
    """Inductor's code allocates past torch's dispatcher, so its tensors would get no poison and no guard bytes."""

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        if is_in_operator_mode():
            return torch.empty_strided(size, stride, dtype=dtype, device=device)
        return inductors(size, stride, dtype)

    return allocate


class TraceableTuner(Autotuner):  # type: ignore[misc]
    """An `Autotuner` that times configs in its own way, and whose pruner leaves torch nothing to time."""

    # Whether torch traces a stand-in, and so never chooses among this tuner's configs.
    has_stand_in = False

    def time_config(self, args: tuple[Any, ...], kwargs: dict[str, Any], config: triton.Config) -> list[float]:
        """A patch of `run` that has its own loop over the configs calls this to time each."""
        raise NotImplementedError

    def _bench(self, *args: Any, config: triton.Config, **kwargs: Any) -> list[float]:
        return self.time_config(args, kwargs, config)

    @property
    def is_pruned(self) -> bool:
        return bool(vars(self)["early_config_prune"] or self.perf_model)

    @property
    def early_config_prune(self) -> Callable[..., Any] | None:
        """The user's pruner. Without a stand-in, torch gets one that leaves it a single config."""
        prune: Callable[..., Any] | None = vars(self)["early_config_prune"]
        if self.is_pruned and not self.has_stand_in and (is_called_by_torch() or is_torch_compiling()):
            return _keeping_one(prune)
        return prune

    @early_config_prune.setter
    def early_config_prune(self, prune: Callable[..., Any] | None) -> None:
        self.__dict__["early_config_prune"] = prune


@functools.cache
def _keeping_one(prune: Callable[..., Any] | None) -> Callable[..., Any]:
    """A pruner that keeps the first config. It is cached, since torch checks at each call that it is the traced one."""

    def prune_to_one(configs: list[triton.Config], named: Mapping[str, Any], **kwargs: Any) -> Any:
        return list(configs if prune is None else prune(configs, named, **kwargs))[:1]

    return prune_to_one


def is_called_by_torch() -> bool:
    """Whether the function that asks was called by torch."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("torch.")


def is_called_by_wrap_triton() -> bool:
    """Whether the part of torch that called the asking function is what `torch.library.wrap_triton` gives."""
    return sys._getframe(2).f_code.co_name == "__call__"


keep_dynamo_out(TraceableTuner._bench)
