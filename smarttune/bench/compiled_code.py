"""Running the `torch.compile`d parts of a user's function in its trials, without a trace in the program's own."""

import contextlib
import importlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from smarttune.bench.watching import Watch
from smarttune.triton_compat.patches import patch

Pause = Callable[[], contextlib.AbstractContextManager[object]]


class CompiledCode:
    """What Dynamo compiles for the trials of one search."""

    def __init__(self) -> None:
        self._dynamo = importlib.import_module("torch._dynamo")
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
        if isinstance(_get_current_dispatch_mode(), Watch):
            return torch.empty_strided(size, stride, dtype=dtype, device=device)
        return inductors(size, stride, dtype)

    return allocate
